//! Blocking calls beneath the origin's root.
//!
//! All go through one descriptor, since the root's path may come to name our own mount. None follows a symlink, which
//! could lead out of the origin or into that mount.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Component, Path, PathBuf};

use parking_lot::RwLock;
use rustix::fs::{AtFlags, Mode, OFlags, ResolveFlags, StatVfsMountFlags};
use rustix::io::Errno;

use super::lingering::Lingering;
use super::version::{Status, nonce_bytes};
use crate::traffic::Meter;
use crate::{Attr, Error, FileSystem, Kind, Medium, Version, is_staging};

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
    pub is_remote: bool,
    /// Shared while a file enters a staging directory, and exclusive while one is removed.
    pub staging_use: RwLock<()>,
    pub lingering: Lingering,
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

    /// Makes a change to this name durable, so that later ones cannot outlive it.
    pub fn sync(&self) -> crate::Result<()> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        match rustix::fs::openat(self.parent(), ".", flags, Mode::empty()).and_then(rustix::fs::fsync) {
            // We may not read the directory, or its file system has no such call.
            Ok(()) | Err(Errno::ACCESS | Errno::INVAL | Errno::NOTSUP | Errno::NOSYS) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }
}

impl Root {
    pub fn new(path: &Path) -> Result<Self, Errno> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let descriptor = rustix::fs::open(path, flags, Mode::empty())?;
        let device = Status::of(descriptor.as_fd(), ".", AtFlags::STATX_FORCE_SYNC)?.device;
        let file_system = FileSystem::from_statfs(&rustix::fs::fstatfs(&descriptor)?);
        Ok(Self {
            device,
            has_openat2: rustix::fs::openat2(&descriptor, ".", flags, Mode::empty(), ResolveFlags::NO_SYMLINKS).is_ok(),
            is_nodev: rustix::fs::fstatvfs(&descriptor)?.f_flag.contains(StatVfsMountFlags::NODEV),
            sync_after_open: if file_system.name == "nfs" { AtFlags::empty() } else { AtFlags::STATX_FORCE_SYNC },
            descriptor,
            is_remote: file_system.medium == Medium::Network,
            staging_use: RwLock::new(()),
            lingering: Lingering::default(),
            meter: Meter::default(),
        })
    }

    pub fn describe(&self, status: &Status) -> Attr {
        status.attr(self.device, status.is_recent())
    }

    /// For a file whose bytes we wrote. Any later write makes mtime equal ctime, so if they differ, it will show.
    pub fn describe_own(&self, status: &Status) -> Attr {
        status.attr(self.device, status.is_recent() && status.modified == status.changed)
    }

    /// For a file that we renamed or touched, to which the caller will carry over the bytes that it has of `known`.
    pub fn describe_moved(&self, before: &Status, after: &Status, known: Option<&Version>) -> Attr {
        if !after.has_content_of(before) {
            // Someone wrote to it meanwhile, and their version must not pass for ours.
            before.attr(self.device, true)
        } else if known.is_some_and(|known| nonce_bytes(known) > 0) {
            after.attr(self.device, true)
        } else {
            self.describe_own(after)
        }
    }

    pub fn check_name(&self, path: &Path) -> crate::Result<()> {
        let is_plain = path.components().all(|part| matches!(part, Component::Normal(name) if !is_staging(name)));
        if is_plain { Ok(()) } else { Err(crate::reserved_name()) }
    }

    /// The place for a name that is about to land.
    pub fn new_place<'a>(&'a self, path: &'a Path) -> crate::Result<Place<'a>> {
        self.check_name(path)?;
        self.place(path).map_err(|errno| match errno {
            Errno::NOENT => Error::refused(errno, "its directory is missing at the origin: make it again"),
            _ => errno.into(),
        })
    }

    pub fn sync_parent(&self, path: &Path) -> crate::Result<()> {
        self.place(path)?.sync()
    }

    /// Holds a directory, to make calls relative to it.
    pub fn directory(&self, path: &Path) -> Result<OwnedFd, Errno> {
        self.place(path)?.open(OFlags::PATH | OFlags::DIRECTORY, Mode::empty()).map_err(no_directory)
    }

    pub fn read_link(&self, path: &Path) -> Result<PathBuf, Errno> {
        let place = self.place(path)?;
        let target = rustix::fs::readlinkat(place.parent(), place.name, Vec::new())?;
        Ok(OsString::from_vec(target.into_bytes()).into())
    }

    /// The current status of what is at `path`, if anything.
    pub fn find(&self, path: &Path) -> Result<Option<Status>, Errno> {
        match self.current_status(path, None) {
            Err(Errno::NOENT) => Ok(None),
            found => found.map(Some),
        }
    }

    /// Opens the directory that `path` is in. The root is `.` in itself.
    pub fn place<'a>(&'a self, path: &'a Path) -> Result<Place<'a>, Errno> {
        self.check_name(path).map_err(|_| Errno::NOENT)?;
        let mut place = Place { root: self, parent: None, name: path.file_name().unwrap_or(".".as_ref()) };
        let Some(parent) = path.parent().filter(|parent| !parent.is_empty()) else { return Ok(place) };
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;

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

    /// Whether what a caller took for a directory above `path` is a symlink.
    pub fn is_behind_symlink(&self, path: &Path) -> bool {
        let reached = path.ancestors().enumerate().find_map(|(height, above)| Some((height, self.place(above).ok()?)));
        let is_symlink =
            |place: &Place<'_>| place.status(AtFlags::STATX_DONT_SYNC).is_ok_and(|it| it.kind() == Kind::Symlink);
        reached.is_some_and(|(height, place)| height > 0 && is_symlink(&place))
    }

    /// The status at the server, not the one that this node has cached.
    pub fn current_status(&self, path: &Path, expected: Option<Kind>) -> Result<Status, Errno> {
        self.look(path, expected).map(|(status, _)| status)
    }

    /// The same, with the descriptor if that took one.
    pub fn look(&self, path: &Path, expected: Option<Kind>) -> Result<(Status, Option<OwnedFd>), Errno> {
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
    fn revalidate(&self, place: &Place<'_>, expected: Option<Kind>) -> Result<(Status, Option<OwnedFd>), Errno> {
        // A directory has no version, and a listing opens it anyway.
        if expected == Some(Kind::Directory)
            && let Ok(status) = place.status(AtFlags::STATX_FORCE_SYNC)
            && status.kind() == Kind::Directory
        {
            return Ok((status, None));
        }
        let may_open = (self.is_nodev && expected == Some(Kind::File))
            || matches!(place.status(AtFlags::STATX_DONT_SYNC)?.kind(), Kind::File | Kind::Directory);
        match may_open.then(|| place.open(READ, Mode::empty())) {
            Some(Ok(file)) => Ok((Status::of(file.as_fd(), "", self.sync_after_open)?, Some(file))),
            Some(Err(Errno::NOENT)) => Err(Errno::NOENT),
            _ => Ok((place.status(AtFlags::STATX_FORCE_SYNC)?, None)),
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

fn no_directory(errno: Errno) -> Errno {
    if matches!(errno, Errno::LOOP | Errno::NOTDIR) { Errno::NOENT } else { errno }
}
