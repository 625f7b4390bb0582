//! Turns what `stat` says into an [`Attr`].

use std::os::fd::BorrowedFd;
use std::time::SystemTime;

use rustix::fs::{AtFlags, FileType, StatxFlags, Timespec, Timestamps, UTIME_OMIT};
use rustix::io::Errno;

use crate::time::{SECOND, nanoseconds, split, system_time};
use crate::writable::unique;
use crate::{Attr, Kind, Meta, Ownership, Version};

/// How many numbers a version holds before any nonce.
const NUMBERS: usize = 4;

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
    pub special: u64,
    pub accessed: i128,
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
                special: rustix::fs::makedev(stat.stx_rdev_major, stat.stx_rdev_minor),
                accessed: i128::from(stat.stx_atime.tv_sec) * SECOND + i128::from(stat.stx_atime.tv_nsec),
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
                special: stat.st_rdev,
                accessed: i128::from(stat.st_atime) * SECOND + i128::from(stat.st_atime_nsec),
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
    pub fn attr(&self, root_device: u64, with_nonce: bool) -> Attr {
        let kind = self.kind();
        let mut version = Vec::with_capacity(48);
        if kind != Kind::Directory {
            for mut number in self.numbers() {
                while number >= 0x80 {
                    version.push(number as u8 | 0x80);
                    number >>= 7;
                }
                version.push(number as u8);
            }
            version.extend(with_nonce.then(|| unique().to_le_bytes()).into_iter().flatten());
        }
        let inode = self.inode ^ (self.device ^ root_device).reverse_bits();
        let Self { uid, gid, links, .. } = *self;
        Attr {
            kind,
            size: self.size,
            modified: system_time(self.modified),
            version: Version(version.as_slice().into()),
            mode: Some((self.mode & 0o7777) as u16),
            ownership: Some(Ownership {
                uid,
                gid,
                links,
                inode,
                device: self.special as u32,
                accessed: system_time(self.accessed),
                changed: system_time(self.changed),
            }),
        }
    }

    /// The inode, the size, mtime, and ctime's distance from it.
    fn numbers(&self) -> [u128; NUMBERS] {
        let zigzag = |number: i128| ((number << 1) ^ (number >> 127)) as u128;
        [self.inode.into(), self.size.into(), zigzag(self.modified), zigzag(self.changed - self.modified)]
    }

    fn agrees(&self, version: &Version, count: usize) -> bool {
        decode(version).is_some_and(|(numbers, _)| numbers[..count] == self.numbers()[..count])
    }

    /// Whether a change made now could still get the same ctime.
    pub fn is_recent(&self) -> bool {
        let granularity = if self.changed % SECOND == 0 { 2 * SECOND } else { SECOND / 10 };
        self.asked - self.changed < granularity
    }

    /// Whether `version` was taken from a file in this state, with a nonce or without.
    pub fn is(&self, version: &Version) -> bool {
        self.agrees(version, NUMBERS)
    }

    /// Whether a change may go ahead that expects `version`. A new ctime alone is no conflict: a link, a chmod or a
    /// rename gives one, and a network file system may report it late.
    pub fn has_content(&self, version: &Version) -> bool {
        if self.kind() == Kind::Directory { version.0.is_empty() } else { self.is_touched(version) }
    }

    /// Whether at most ctime differs from `version`, as after a rename or a chmod.
    pub fn is_touched(&self, version: &Version) -> bool {
        self.agrees(version, 3)
    }

    /// Whether at most the times differ from `version`.
    pub fn is_redated(&self, version: &Version) -> bool {
        self.agrees(version, 2)
    }

    pub fn has_content_of(&self, other: &Self) -> bool {
        self.numbers()[..3] == other.numbers()[..3]
    }

    /// Whether mtime is any that `meta` gives, as far as the file system keeps it.
    pub fn is_dated(&self, meta: &Meta) -> bool {
        let granularity = if self.modified % SECOND == 0 { SECOND } else { 1000 };
        meta.modified.is_none_or(|time| (0..granularity).contains(&(nanoseconds(time) - self.modified)))
    }
}

/// A version's numbers, and its nonce or nothing.
fn decode(version: &Version) -> Option<([u128; NUMBERS], &[u8])> {
    let (mut numbers, mut rest) = ([0; NUMBERS], &version.0[..]);
    for number in &mut numbers {
        let digits;
        (digits, rest) = rest.split_at(rest.iter().position(|byte| *byte < 0x80)? + 1);
        *number = digits.iter().rev().fold(0, |number, digit| number << 7 | u128::from(digit & 0x7f));
    }
    Some((numbers, rest))
}

pub(crate) fn nonce_bytes(version: &Version) -> usize {
    decode(version).map_or(0, |(_, nonce)| nonce.len())
}

/// Sets mtime if it is given, and nothing else.
pub(super) fn timestamps(modified: Option<SystemTime>) -> Timestamps {
    let omit = Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT };
    let given = modified.map(split).map(|(tv_sec, nanoseconds)| Timespec { tv_sec, tv_nsec: nanoseconds.into() });
    Timestamps { last_access: omit, last_modification: given.unwrap_or(omit) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(changed: i128, asked: i128) -> Status {
        Status {
            mode: 0o100644,
            uid: 0,
            gid: 0,
            links: 1,
            device: 0,
            inode: 7,
            size: 9,
            special: 0,
            accessed: 0,
            modified: -5,
            changed,
            asked,
        }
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
            let attr = || status.attr(0, status.is_recent());
            assert_eq!(attr() == attr(), repeats, "{changed} {age}");
            assert_eq!((attr().is_settled(), attr().state()), (repeats, &*status.attr(0, false).version.0));
            assert!(status.is(&attr().version));
            assert!(!file(changed + 1, changed + age).is(&attr().version));
        }
    }
}
