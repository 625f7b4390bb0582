//! Turns what `stat` says into an [`Attr`].

use std::os::fd::BorrowedFd;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::fs::{AtFlags, FileType, StatxFlags};
use rustix::io::Errno;

use crate::{Attr, Kind, Ownership, Version};

const SECOND: i128 = 1_000_000_000;

/// A file's status. Times are nanoseconds since 1970.
#[derive(Clone, Copy, Debug)]
pub(super) struct Status {
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub links: u32,
    pub device: u64,
    pub inode: u64,
    pub size: u64,
    pub modified: i128,
    pub changed: i128,
    /// Our clock just before asking.
    pub asked: i128,
}

impl Status {
    /// Of `name` in `directory`, or of the descriptor itself if `name` is empty.
    pub fn of(directory: BorrowedFd<'_>, name: impl rustix::path::Arg + Copy, sync: AtFlags) -> Result<Self, Errno> {
        let asked = nanoseconds(SystemTime::now());
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH;
        match rustix::fs::statx(directory, name, flags | sync, StatxFlags::BASIC_STATS) {
            Ok(stat) => Ok(Self {
                mode: stat.stx_mode.into(),
                uid: stat.stx_uid,
                gid: stat.stx_gid,
                links: stat.stx_nlink,
                device: rustix::fs::makedev(stat.stx_dev_major, stat.stx_dev_minor),
                inode: stat.stx_ino,
                size: stat.stx_size,
                modified: i128::from(stat.stx_mtime.tv_sec) * SECOND + i128::from(stat.stx_mtime.tv_nsec),
                changed: i128::from(stat.stx_ctime.tv_sec) * SECOND + i128::from(stat.stx_ctime.tv_nsec),
                asked,
            }),
            // Kernels before 4.11, and some sandboxes.
            Err(Errno::NOSYS) => rustix::fs::statat(directory, name, flags).map(|stat| Self {
                mode: stat.st_mode,
                uid: stat.st_uid,
                gid: stat.st_gid,
                links: stat.st_nlink as _,
                device: stat.st_dev,
                inode: stat.st_ino,
                size: stat.st_size as u64,
                modified: i128::from(stat.st_mtime) * SECOND + i128::from(stat.st_mtime_nsec),
                changed: i128::from(stat.st_ctime) * SECOND + i128::from(stat.st_ctime_nsec),
                asked,
            }),
            Err(errno) => Err(errno),
        }
    }

    pub fn kind(&self) -> Kind {
        match FileType::from_raw_mode(self.mode) {
            FileType::Directory => Kind::Directory,
            FileType::Symlink => Kind::Symlink,
            FileType::Fifo => Kind::Fifo,
            FileType::Socket => Kind::Socket,
            FileType::CharacterDevice => Kind::CharDevice,
            FileType::BlockDevice => Kind::BlockDevice,
            FileType::RegularFile | FileType::Unknown => Kind::File,
        }
    }

    /// `root_device` keeps apart the inode numbers of file systems that are mounted inside the origin.
    pub fn attr(&self, root_device: u64) -> Attr {
        let kind = self.kind();
        let mut version = if kind == Kind::Directory { Vec::new() } else { self.fingerprint() };
        if kind != Kind::Directory && self.is_recent(self.changed) {
            version.extend(fastrand::u64(..).to_le_bytes());
        }
        let inode = self.inode ^ (self.device ^ root_device).reverse_bits();
        let Self { uid, gid, links, .. } = *self;
        Attr {
            kind,
            size: self.size,
            modified: system_time(self.modified),
            version: Version(version.into()),
            ownership: Some(Ownership { mode: (self.mode & 0o7777) as u16, uid, gid, links, inode }),
        }
    }

    /// Whether `version` was taken from a file in this state, with a nonce or without.
    pub fn is(&self, version: &Version) -> bool {
        version.0.starts_with(&self.fingerprint())
    }

    /// Whether a change made now could still be stamped with `time`.
    fn is_recent(&self, time: i128) -> bool {
        let granularity = if self.changed % SECOND == 0 { 2 * SECOND } else { SECOND / 10 };
        self.asked - time < granularity
    }

    /// Four variable-length numbers, so that no fingerprint is the start of another.
    fn fingerprint(&self) -> Vec<u8> {
        let zigzag = |number: i128| ((number << 1) ^ (number >> 127)) as u128;
        let mut bytes = Vec::with_capacity(40);
        for mut number in
            [self.inode.into(), self.size.into(), zigzag(self.changed), zigzag(self.changed - self.modified)]
        {
            while number >= 0x80 {
                bytes.push(number as u8 | 0x80);
                number >>= 7;
            }
            bytes.push(number as u8);
        }
        bytes
    }
}

pub(super) fn nanoseconds(time: SystemTime) -> i128 {
    match time.duration_since(UNIX_EPOCH) {
        Ok(after) => after.as_nanos() as i128,
        Err(before) => -(before.duration().as_nanos() as i128),
    }
}

fn system_time(nanoseconds: i128) -> SystemTime {
    let span = Duration::new((nanoseconds.abs() / SECOND) as u64, (nanoseconds.abs() % SECOND) as u32);
    if nanoseconds < 0 { UNIX_EPOCH.checked_sub(span) } else { UNIX_EPOCH.checked_add(span) }.unwrap_or(UNIX_EPOCH)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(changed: i128, asked: i128) -> Status {
        Status { mode: 0o100644, uid: 0, gid: 0, links: 1, device: 0, inode: 7, size: 9, modified: -5, changed, asked }
    }

    #[test]
    fn only_a_settled_version_repeats() {
        let whole = 1_700_000_000 * SECOND;
        for (changed, age, repeats) in [
            (whole + 1, SECOND / 20, false),
            (whole + 1, SECOND / 5, true),
            (whole, SECOND * 3 / 2, false),
            (whole, SECOND * 3, true),
            (whole + 1, -3600 * SECOND, false),
        ] {
            let status = file(changed, changed + age);
            assert_eq!(status.attr(0) == status.attr(0), repeats, "{changed} {age}");
            assert!(status.is(&status.attr(0).version));
            assert!(!file(changed + 1, changed + age).is(&status.attr(0).version));
        }
    }
}
