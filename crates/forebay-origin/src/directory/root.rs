//! Blocking calls beneath the origin's root.
//!
//! All go through one descriptor, since the root's path may come to name our own mount. None follows a symlink, which
//! could lead out of the origin or into that mount.

use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Component, Path};

use rustix::fs::{AtFlags, Mode, OFlags, ResolveFlags, StatVfsMountFlags};
use rustix::io::Errno;

use super::version::Status;
use crate::traffic::Meter;
use crate::{Attr, FileSystem, Kind, is_staging};

/// Opens for reading without waiting on a FIFO or adopting a terminal.
pub(super) const READ: OFlags = OFlags::RDONLY.union(OFlags::NONBLOCK).union(OFlags::NOCTTY);

pub(super) struct Root {
    descriptor: OwnedFd,
    device: u64,
    has_openat2: bool,
    /// The mount refuses to open devices, so we need not look before opening.
    is_nodev: bool,
    /// What `statx` needs after `open` to be current: NFS has just asked its server, and FUSE has not.
    sync_after_open: AtFlags,
    pub meter: Meter,
}

/// A name in an open directory.
pub(super) struct Place<'a> {
    root: &'a Root,
    parent: Option<OwnedFd>,
    pub name: &'a OsStr,
}

impl Place<'_> {
    pub fn parent(&self) -> BorrowedFd<'_> {
        self.parent.as_ref().unwrap_or(&self.root.descriptor).as_fd()
    }

    pub fn open(&self, flags: OFlags, mode: Mode) -> Result<OwnedFd, Errno> {
        rustix::fs::openat(self.parent(), self.name, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, mode)
    }

    pub fn status(&self, sync: AtFlags) -> Result<Status, Errno> {
        Status::of(self.parent(), self.name, sync)
    }
}

impl Root {
    pub fn open(path: &Path) -> Result<Self, Errno> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let descriptor = rustix::fs::open(path, flags, Mode::empty())?;
        let device = Status::of(descriptor.as_fd(), ".", AtFlags::STATX_FORCE_SYNC)?.device;
        let is_nfs = FileSystem::from_statfs(&rustix::fs::fstatfs(&descriptor)?).name == "nfs";
        Ok(Self {
            device,
            has_openat2: rustix::fs::openat2(&descriptor, ".", flags, Mode::empty(), ResolveFlags::NO_SYMLINKS).is_ok(),
            is_nodev: rustix::fs::fstatvfs(&descriptor)?.f_flag.contains(StatVfsMountFlags::NODEV),
            sync_after_open: if is_nfs { AtFlags::empty() } else { AtFlags::STATX_FORCE_SYNC },
            descriptor,
            meter: Meter::default(),
        })
    }

    pub fn attr(&self, status: &Status) -> Attr {
        status.attr(self.device)
    }

    /// Opens the directory that `path` is in. The root is `.` in itself.
    pub fn place<'a>(&'a self, path: &'a Path) -> Result<Place<'a>, Errno> {
        if !path.components().all(|part| matches!(part, Component::Normal(name) if !is_staging(name))) {
            return Err(Errno::NOENT);
        }
        let mut place = Place { root: self, parent: None, name: path.file_name().unwrap_or(".".as_ref()) };
        let Some(parent) = path.parent().filter(|parent| !parent.as_os_str().is_empty()) else { return Ok(place) };
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let no_directory = |errno| if matches!(errno, Errno::LOOP | Errno::NOTDIR) { Errno::NOENT } else { errno };
        if self.has_openat2 && parent.as_os_str().len() < 4096 {
            let opened = rustix::fs::openat2(place.parent(), parent, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS);
            place.parent = Some(opened.map_err(no_directory)?);
        } else {
            for name in parent {
                let opened = rustix::fs::openat(place.parent(), name, flags, Mode::empty());
                place.parent = Some(opened.map_err(no_directory)?);
            }
        }
        Ok(place)
    }

    /// The status at the server, not the one that this node has cached.
    pub fn current_status(&self, path: &Path, expected: Option<Kind>) -> Result<Status, Errno> {
        let look = || self.revalidate(&self.place(path)?, expected);
        match look() {
            Err(Errno::NOENT | Errno::STALE) => {
                self.forget_misses(path);
                look().map_err(|errno| if errno == Errno::STALE { Errno::NOENT } else { errno })
            }
            found => found,
        }
    }

    /// Network file systems promise fresh attributes only to one who opens the file.
    fn revalidate(&self, place: &Place<'_>, expected: Option<Kind>) -> Result<Status, Errno> {
        let may_open = (self.is_nodev && expected == Some(Kind::File))
            || matches!(place.status(AtFlags::STATX_DONT_SYNC)?.kind(), Kind::File | Kind::Directory);
        match may_open.then(|| place.open(READ, Mode::empty())) {
            Some(Ok(file)) => Status::of(file.as_fd(), "", self.sync_after_open),
            Some(Err(Errno::NOENT)) => Err(Errno::NOENT),
            _ => place.status(AtFlags::STATX_FORCE_SYNC),
        }
    }

    /// NFS remembers that a name is missing until it sees that the directory changed, which asking for the directory's
    /// attributes makes it do.
    fn forget_misses(&self, path: &Path) {
        for ancestor in path.ancestors() {
            if let Ok(place) = self.place(ancestor) {
                // A failure here shows again in the look-up that follows.
                let _ = Status::of(place.parent(), "", AtFlags::STATX_FORCE_SYNC);
                return;
            }
        }
    }

    /// Opens what was a regular file when last seen.
    pub fn open_file(&self, path: &Path) -> Result<OwnedFd, Errno> {
        let place = self.place(path)?;
        if !self.is_nodev && place.status(AtFlags::STATX_DONT_SYNC)?.kind() != Kind::File {
            return Err(Errno::NOENT);
        }
        // Without O_NONBLOCK's refusal, the open waits for a lease's holder to let go.
        let opened = match place.open(READ, Mode::empty()) {
            Err(Errno::AGAIN) => place.open(OFlags::RDONLY, Mode::empty()),
            opened => opened,
        };
        opened.map_err(|errno| if matches!(errno, Errno::LOOP | Errno::NXIO) { Errno::NOENT } else { errno })
    }
}
