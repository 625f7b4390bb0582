//! Fills a staged file and renames it into place.

use std::ffi::OsStr;
use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use rustix::fs::{self, AtFlags, Gid, Mode, RenameFlags, Uid, XattrFlags};
use rustix::io::Errno;

use super::root::Root;
use super::sparse;
use super::staging::Slot;
use super::version::{Status, timestamps};
use crate::writable::{Handle, foreign_upload};
use crate::{Attr, Error, Expect, InPlace, Kind, Meta, Result, UploadId};

const ACLS: [&str; 2] = ["system.posix_acl_access", "system.nfs4_acl"];

/// A file on its way to `path`.
pub(super) struct Upload<'a> {
    root: &'a Root,
    path: &'a Path,
    meta: Meta,
    slot: Slot,
    inode: u64,
}

impl<'a> Upload<'a> {
    pub fn start(root: &'a Root, path: &'a Path, meta: &Meta) -> Result<(Self, File)> {
        root.check_name(path)?;
        let replaced = || root.place(path).and_then(|place| place.status(AtFlags::STATX_DONT_SYNC)).ok();
        let mode = meta.mode.map(u32::from).or_else(|| Some(replaced().filter(|old| old.kind() == Kind::File)?.mode));
        let (slot, file) =
            root.stage(path, Mode::from_raw_mode(mode.map_or(0o666, |mode| mode & 0o777 | 0o600)), meta.stamp)?;
        let inode = Status::of(file.as_fd(), "", AtFlags::STATX_DONT_SYNC)?.inode;
        Ok((Self { root, path, meta: meta.dated(), slot, inode }, file))
    }

    pub fn resume(root: &'a Root, id: &'a UploadId) -> Result<Self> {
        let Handle::DirectoryV1 { path, home, staging, name, inode } = &id.handle else { return Err(foreign_upload()) };
        let slot = Slot { home: home.into(), staging: staging.clone(), name: name.clone() };
        Ok(Self { root, path: path.as_ref(), meta: id.meta, slot, inode: *inode })
    }

    pub fn into_id(self) -> UploadId {
        let Slot { home, staging, name } = self.slot;
        let handle =
            Handle::DirectoryV1 { path: self.path.into(), home: home.into(), staging, name, inode: self.inode };
        UploadId { meta: self.meta, handle }
    }

    /// Makes a whole file in one go. It takes after `model`, or else after the file that it replaces.
    pub fn whole(
        self,
        file: File,
        size: u64,
        model: Option<&Path>,
        expect: &Expect,
        fill: impl FnOnce(&File) -> Result<()>,
    ) -> Result<Attr> {
        let landed = fill(&file).and_then(|()| self.land(file, size, model, expect));
        if landed.is_err() {
            // The first failure is the one to report.
            let _ = self.abort();
        }
        landed
    }

    pub fn add_part(&self, fill: impl FnOnce(&File) -> Result<()>) -> Result<()> {
        let file = self.root.reopen(&self.slot, self.inode)?;
        fill(&file)?;
        file.sync_data()?;
        // A client may report the time of its writes later, unless it sets one. Another node may have landed it by then.
        if self.root.is_remote {
            fs::futimens(&file, &timestamps(self.meta.modified))?;
        }
        Ok(())
    }

    pub fn finish(&self, size: u64, expect: &Expect) -> Result<Attr> {
        match self.root.reopen(&self.slot, self.inode) {
            Err(Errno::NOENT | Errno::STALE) => {
                let is_ours = |it: &Status| it.inode == self.inode && it.size == size && it.is_dated(&self.meta);
                let landed = self.root.find(self.path)?.filter(is_ours).ok_or(Error::NotFound)?;
                self.root.tidy(&self.slot);
                self.root.sync_parent(self.path)?;
                Ok(self.root.describe_own(&landed))
            }
            file => self.land(file?, size, None, expect),
        }
    }

    pub fn abort(&self) -> Result<()> {
        Ok(self.root.discard(&self.slot)?)
    }

    fn land(&self, file: File, size: u64, model: Option<&Path>, expect: &Expect) -> Result<Attr> {
        let root = self.root;
        file.set_len(size)?;
        let model = model.or((*expect != Expect::Absent).then_some(self.path));
        let inherited = model.map(|model| self.take_after(&file, model)).transpose()?.flatten();
        if let Some(mode) = self.meta.mode.map(u32::from).or(inherited) {
            tolerate_no_modes(fs::fchmod(&file, Mode::from_raw_mode(mode)))?;
        }
        // Some network file systems date a file when its last bytes arrive, so those go first.
        if root.is_remote {
            file.sync_data()?;
        }
        fs::futimens(&file, &timestamps(self.meta.modified))?;
        file.sync_all()?;
        let staged = Status::of(file.as_fd(), "", AtFlags::empty())?;

        let found = root.find(self.path)?;
        if !expect.allows(found.as_ref(), Status::has_content) {
            let ours = found.filter(|found| self.is_repeat(found, &staged, &file)).ok_or(Error::Changed)?;
            drop(file);
            self.abort()?;
            return Ok(root.describe_own(&ours));
        }
        root.rename_onto(root.staging(&self.slot)?.as_fd(), self.slot.name.as_ref(), self.path, expect)?;
        root.tidy(&self.slot);
        let landed = Status::of(file.as_fd(), "", AtFlags::STATX_FORCE_SYNC)?;
        // A descriptor of a network file system may not know yet that the rename moved its ctime.
        let by_name = root.is_remote.then(|| root.find(self.path).ok().flatten()).flatten();
        Ok(root.describe_moved(&staged, &by_name.filter(|found| found.inode == landed.inode).unwrap_or(landed), None))
    }

    /// Whether `found` is what an earlier try at this write left. If it only looks so, nothing is lost either.
    fn is_repeat(&self, found: &Status, staged: &Status, file: &File) -> bool {
        let has_same_bytes = || {
            let theirs = File::from(self.root.open_file(self.path).ok()?);
            let is_same = sparse::is_same(&theirs, file, staged.size).ok()?;
            Some(is_same && Status::of(theirs.as_fd(), "", AtFlags::STATX_FORCE_SYNC).ok()?.has_content_of(found))
        };
        self.meta.stamp.is_some()
            && (found.kind(), found.size, found.modified) == (Kind::File, staged.size, staged.modified)
            && has_same_bytes() == Some(true)
    }

    /// Gives `file` the owner, group, ACL and extended attributes of `model`, and returns the mode to go with them.
    fn take_after(&self, file: &File, model: &Path) -> Result<Option<u32>> {
        let Some(old) = self.root.find(model)?.filter(|old| old.kind() == Kind::File) else { return Ok(None) };
        // Writing to a file clears its set-id bits.
        let mut mode = old.mode & 0o1777;
        let new = Status::of(file.as_fd(), "", AtFlags::empty())?;
        if new.gid != old.gid && fs::fchown(file, None, Some(Gid::from_raw(old.gid))).is_err() {
            // Our group must not get what was meant for another.
            mode &= !0o070 | mode << 3;
        }
        if new.uid != old.uid {
            // Only root may give a file away.
            let _ = fs::fchown(file, Some(Uid::from_raw(old.uid)), None);
        }
        let mut names = self.root.list_xattrs(model).unwrap_or_default();
        names.retain(|name| name.as_encoded_bytes().starts_with(b"user."));
        // Not every file system lists its ACLs.
        for name in names.into_iter().chain(ACLS.map(Into::into)) {
            let copied = match self.root.get_xattr(model, &name) {
                Ok(value) => fs::fsetxattr(file, &name, &value, XattrFlags::empty()),
                // The new file may have inherited an ACL that the old one did not have.
                Err(Errno::NODATA) => fs::fremovexattr(file, &name),
                Err(errno) => Err(errno),
            };
            match copied {
                Ok(()) | Err(Errno::NODATA | Errno::NOENT | Errno::ACCESS | Errno::PERM | Errno::NOTSUP) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(Some(mode))
    }
}

/// SMB and some FUSE mounts have one mode for all files, and refuse to set another.
fn tolerate_no_modes(outcome: rustix::io::Result<()>) -> rustix::io::Result<()> {
    outcome.or_else(|errno| if matches!(errno, Errno::NOTSUP | Errno::NOSYS) { Ok(()) } else { Err(errno) })
}

impl Root {
    /// Copies `range` of the file that `attr` describes to `offset` in `target`.
    pub fn copy_range(&self, path: &Path, attr: &Attr, range: Range<u64>, target: &File, offset: u64) -> Result<()> {
        let source = File::from(self.open_file(path).map_err(|errno| Error::from(errno).gone_is_changed())?);
        let copied = sparse::copy(&source, range, target, offset);
        match Status::of(source.as_fd(), "", AtFlags::STATX_FORCE_SYNC) {
            Ok(status) if status.has_content(&attr.version) => Ok(copied?),
            Ok(_) | Err(Errno::STALE) => Err(Error::Changed),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Renames onto `path` durably, once `expect` has been checked.
    pub fn rename_onto(&self, directory: BorrowedFd<'_>, name: &OsStr, path: &Path, expect: &Expect) -> Result<()> {
        let to = self.new_place(path)?;
        self.lingering.close();
        let plainly = || fs::renameat(directory, name, to.parent(), to.name);
        if *expect != Expect::Absent {
            plainly()?;
        } else {
            match fs::renameat_with(directory, name, to.parent(), to.name, RenameFlags::NOREPLACE) {
                Err(Errno::EXIST) => return Err(Error::Changed),
                // NFS and Lustre take no flags.
                Err(Errno::INVAL | Errno::NOSYS | Errno::NOTSUP) => plainly()?,
                outcome => outcome?,
            }
        }
        to.sync()
    }
}
