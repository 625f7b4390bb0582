//! Where unfinished files wait.
//!
//! A file is born in the directory that it is meant for, so that it inherits that one's group, default ACL and Lustre
//! layout. It moves at once to a hidden directory, as near to the root as we may write, where no program scans.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, CWD, Mode, OFlags};
use rustix::io::{Errno, Result};

use super::in_place::through_proc;
use super::root::Root;
use super::version::Status;
use crate::STAGING;
use crate::writable::unique;

/// How often another process may remove the empty staging directory just as we enter it.
const RACES_MAX: usize = 100;

/// Where a staged file is.
pub(super) struct Slot {
    /// The directory that holds the staging directory.
    pub home: PathBuf,
    pub staging: String,
    pub name: String,
}

/// A hidden name that nobody else uses.
pub(super) fn temporary_name() -> String {
    format!("{STAGING}-{:016x}", unique())
}

impl Root {
    /// Creates a file for `path`, whose directory need not exist yet.
    pub fn stage(&self, path: &Path, mode: Mode) -> Result<(Slot, File)> {
        let mut nearest = path.ancestors().skip(1).map(|above| self.directory(above).map(|opened| (above, opened)));
        let (above, birthplace) = nearest.find(|found| !matches!(found, Err(Errno::NOENT))).ok_or(Errno::ISDIR)??;
        let (name, flags) = (temporary_name(), OFlags::RDWR | OFlags::CLOEXEC);
        let nameless = fs::openat(&birthplace, ".", flags | OFlags::TMPFILE, mode).ok();
        let nameless = nameless.filter(|file| fs::access(through_proc(file), fs::Access::EXISTS).is_ok());
        let (is_nameless, file) = match nameless {
            Some(file) => (true, file),
            None => (false, fs::openat(&birthplace, &name, flags | OFlags::CREATE | OFlags::EXCL, mode)?),
        };
        let move_to = |staging: BorrowedFd<'_>| match is_nameless {
            true => fs::linkat(CWD, through_proc(&file), staging, &name, AtFlags::SYMLINK_FOLLOW),
            false => fs::renameat(&birthplace, &name, staging, &name),
        };

        // Each user has one, which others cannot enter: the file may be meant for a private directory.
        let staging = format!("{STAGING}.{}", rustix::process::geteuid().as_raw());
        let mut slot = Slot { home: PathBuf::new(), staging, name: name.clone() };
        let mut deeper = above.iter();
        while let Err(errno) = self.enter(&slot, move_to) {
            self.tidy(&slot);
            let may_go_deeper = [Errno::ACCESS, Errno::PERM, Errno::ROFS, Errno::XDEV, Errno::DQUOT, Errno::NOTDIR];
            let Some(next) = deeper.next().filter(|_| may_go_deeper.contains(&errno)) else {
                drop(file);
                // The first failure is the one to report.
                let _ = fs::unlinkat(&birthplace, &name, AtFlags::empty());
                return Err(errno);
            };
            slot.home.push(next);
        }
        Ok((slot, file.into()))
    }

    fn enter(&self, slot: &Slot, move_to: impl Fn(BorrowedFd<'_>) -> Result<()>) -> Result<()> {
        let _in_use = self.staging_use.read();
        let attempt = || move_to(self.staging(slot)?.as_fd());
        for _ in 0..RACES_MAX {
            match attempt() {
                Err(Errno::NOENT | Errno::STALE) => {}
                outcome => return outcome,
            }
            match fs::mkdirat(self.directory(&slot.home)?, &slot.staging, Mode::RWXU) {
                Ok(()) | Err(Errno::EXIST) => {}
                Err(errno) => return Err(errno),
            }
        }
        Err(Errno::AGAIN)
    }

    pub fn staging(&self, slot: &Slot) -> Result<OwnedFd> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        fs::openat(self.directory(&slot.home)?, &slot.staging, flags, Mode::empty())
    }

    /// Opens a staged file again, if it is still the one with this inode.
    pub fn reopen(&self, slot: &Slot, inode: u64) -> Result<File> {
        let staging = self.staging(slot)?;
        let open =
            || fs::openat(&staging, &slot.name, OFlags::RDWR | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty());
        let file = match open() {
            // A try at finishing gave it its final mode.
            Err(Errno::ACCESS) => {
                let mode = Mode::from_raw_mode(Status::of(staging.as_fd(), &slot.name, AtFlags::empty())?.mode);
                fs::chmodat(&staging, &slot.name, mode | Mode::RUSR | Mode::WUSR, AtFlags::empty())?;
                open()
            }
            opened => opened,
        }?;
        let is_ours = Status::of(file.as_fd(), "", AtFlags::STATX_DONT_SYNC)?.inode == inode;
        if is_ours { Ok(file.into()) } else { Err(Errno::NOENT) }
    }

    pub fn discard(&self, slot: &Slot) -> Result<()> {
        let removed = self.staging(slot).and_then(|staging| fs::unlinkat(staging, &slot.name, AtFlags::empty()));
        self.tidy(slot);
        if removed == Err(Errno::NOENT) { Ok(()) } else { removed }
    }

    /// Removes the staging directory if it is empty. Whoever is entering it now will do so later.
    pub fn tidy(&self, slot: &Slot) {
        if let (Some(_unused), Ok(home)) = (self.staging_use.try_write(), self.directory(&slot.home)) {
            // It stays while it holds other uploads.
            let _ = fs::unlinkat(home, &slot.staging, AtFlags::REMOVEDIR);
        }
    }
}
