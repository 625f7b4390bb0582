//! System calls beneath the root.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::buffer::spare_capacity;
use rustix::fs::{self, AtFlags, Dev, FileType, Gid, Mode, OFlags, RenameFlags, Timestamps, Uid, XattrFlags};
use rustix::io::{Errno, Result};

use super::root::{Place, Root};
use super::staging::Slot;
use super::version::Status;
use crate::{Attr, InPlace, Kind};

/// Linux's limit on a value, and on a list of names.
const XATTR_SIZE_MAX: usize = 64 << 10;

impl Root {
    fn call<T>(&self, path: &Path, call: impl FnOnce(&Place<'_>) -> Result<T>) -> Result<T> {
        self.meter.requests.add(1);
        call(&self.place(path)?)
    }

    /// Notes are acted on, so they count only in a directory that nobody else can write to.
    fn notes_directory(&self) -> Result<std::os::fd::OwnedFd> {
        let staging = self.staging(&Slot::at_root(""))?;
        let directory = fs::openat(staging, ".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        let status = Status::of(directory.as_fd(), "", AtFlags::empty())?;
        let is_ours = status.uid == rustix::process::geteuid().as_raw() && status.mode & 0o022 == 0;
        if is_ours { Ok(directory) } else { Err(Errno::ACCESS) }
    }
}

/// A path to what a descriptor holds, for the calls that have no `*at` form.
pub(super) fn through_proc(descriptor: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", descriptor.as_fd().as_raw_fd()).into()
}

fn xattr_path(place: &Place<'_>) -> PathBuf {
    through_proc(place.parent()).join(place.name)
}

pub(super) fn xattr_names(directory: impl AsFd, name: &OsStr) -> Result<Vec<OsString>> {
    let mut names = Vec::with_capacity(XATTR_SIZE_MAX);
    fs::llistxattr(through_proc(directory).join(name), spare_capacity(&mut names))?;
    let names = names.split(|byte| *byte == 0).filter(|name| !name.is_empty());
    Ok(names.map(|name| OsStr::from_bytes(name).into()).collect())
}

impl InPlace for Root {
    fn open(&self, path: &Path, flags: OFlags, mode: Mode) -> Result<File> {
        self.call(path, |place| place.open(flags | OFlags::NOCTTY, mode)).map(File::from)
    }

    fn file_attr(&self, file: &File) -> Result<Attr> {
        Ok(self.describe(&Status::of(file.as_fd(), "", AtFlags::STATX_FORCE_SYNC)?))
    }

    fn attr(&self, path: &Path) -> Result<Attr> {
        self.meter.requests.add(1);
        Ok(self.describe(&self.current_status(path, None)?))
    }

    fn notes(&self) -> Result<Vec<(String, std::time::SystemTime)>> {
        let directory = match self.notes_directory() {
            Err(Errno::NOENT | Errno::STALE | Errno::ACCESS | Errno::NOTDIR) => return Ok(Vec::new()),
            directory => directory?,
        };
        let note = |entry: fs::DirEntry| {
            let name = entry.file_name().to_str().ok().filter(|name| !name.starts_with('.'))?;
            let status = Status::of(directory.as_fd(), name, AtFlags::STATX_FORCE_SYNC).ok()?;
            Some((name.to_owned(), self.describe(&status).modified))
        };
        Ok(fs::Dir::read_from(&directory)?.flatten().filter_map(note).collect())
    }

    fn open_note(&self, name: &str, is_new: bool) -> Result<File> {
        let flags = OFlags::RDWR | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let create = |staging: std::os::fd::BorrowedFd<'_>| {
            fs::openat(staging, name, flags | OFlags::CREATE | OFlags::TRUNC, Mode::RUSR | Mode::WUSR)
        };
        let opened = match is_new {
            true => self.enter(&Slot::at_root(name), create),
            false => fs::openat(self.notes_directory()?, name, flags, Mode::empty()),
        };
        opened.map(File::from)
    }

    fn rename_note(&self, from: &str, to: &str) -> Result<()> {
        let directory = self.notes_directory()?;
        fs::renameat(&directory, from, &directory, to)?;
        // Not every file system has such a call.
        fs::fsync(directory).or_else(|errno| {
            if matches!(errno, Errno::INVAL | Errno::NOTSUP | Errno::NOSYS) { Ok(()) } else { Err(errno) }
        })
    }

    fn remove_note(&self, name: &str) -> Result<()> {
        self.discard(&Slot::at_root(name))
    }

    fn mkdir(&self, path: &Path, mode: Mode) -> Result<()> {
        self.call(path, |place| fs::mkdirat(place.parent(), place.name, mode))
    }

    fn mknod(&self, path: &Path, file_type: FileType, mode: Mode, device: Dev) -> Result<()> {
        self.call(path, |place| fs::mknodat(place.parent(), place.name, file_type, mode, device))
    }

    fn link(&self, from: &Path, to: &Path) -> Result<()> {
        let to = self.place(to)?;
        self.call(from, |from| fs::linkat(from.parent(), from.name, to.parent(), to.name, AtFlags::empty()))
    }

    fn symlink(&self, path: &Path, target: &Path) -> Result<()> {
        self.call(path, |place| fs::symlinkat(target, place.parent(), place.name))
    }

    fn unlink(&self, path: &Path) -> Result<()> {
        self.lingering.close();
        self.call(path, |place| fs::unlinkat(place.parent(), place.name, AtFlags::empty()))
    }

    fn rmdir(&self, path: &Path) -> Result<()> {
        self.lingering.close();
        self.call(path, |place| fs::unlinkat(place.parent(), place.name, AtFlags::REMOVEDIR))
    }

    fn rename(&self, from: &Path, to: &Path, flags: RenameFlags) -> Result<()> {
        self.lingering.close();
        let to = self.place(to)?;
        self.call(from, |from| match flags.is_empty() {
            true => fs::renameat(from.parent(), from.name, to.parent(), to.name),
            false => fs::renameat_with(from.parent(), from.name, to.parent(), to.name, flags),
        })
    }

    fn chmod(&self, path: &Path, mode: Mode) -> Result<()> {
        // `fchmodat` follows symlinks, so the file is pinned first.
        let file = self.call(path, |place| place.open(OFlags::PATH, Mode::empty()))?;
        if Status::of(file.as_fd(), "", AtFlags::STATX_DONT_SYNC)?.kind() == Kind::Symlink {
            return Err(Errno::OPNOTSUPP);
        }
        fs::chmod(through_proc(&file), mode)
    }

    fn chown(&self, path: &Path, owner: Option<Uid>, group: Option<Gid>) -> Result<()> {
        self.call(path, |place| fs::chownat(place.parent(), place.name, owner, group, AtFlags::SYMLINK_NOFOLLOW))
    }

    fn utimens(&self, path: &Path, times: &Timestamps) -> Result<()> {
        self.call(path, |place| fs::utimensat(place.parent(), place.name, times, AtFlags::SYMLINK_NOFOLLOW))
    }

    fn get_xattr(&self, path: &Path, name: &OsStr) -> Result<Vec<u8>> {
        let mut value = Vec::with_capacity(XATTR_SIZE_MAX);
        self.call(path, |place| fs::lgetxattr(xattr_path(place), name, spare_capacity(&mut value)))?;
        value.shrink_to_fit();
        Ok(value)
    }

    fn set_xattr(&self, path: &Path, name: &OsStr, value: &[u8], flags: XattrFlags) -> Result<()> {
        self.call(path, |place| fs::lsetxattr(xattr_path(place), name, value, flags))
    }

    fn list_xattrs(&self, path: &Path) -> Result<Vec<OsString>> {
        self.call(path, |place| xattr_names(place.parent(), place.name))
    }

    fn remove_xattr(&self, path: &Path, name: &OsStr) -> Result<()> {
        self.call(path, |place| fs::lremovexattr(xattr_path(place), name))
    }
}
