//! Changes to a directory origin. It has no conditional calls, so each checks just before it acts.

use std::ops::Range;
use std::path::Path;

use async_trait::async_trait;
use bytes::Bytes;
use rustix::fs::{self, AtFlags, Mode, RenameFlags};
use rustix::io::Errno;

use super::root::Root;
use super::staging::temporary_name;
use super::upload::Upload;
use super::version::{Status, timestamps};
use super::{Directory, sparse};
use crate::{
    Attr, Error, Expect, InPlace, Kind, Meta, PartId, PartLimits, Result, Space, Stamp, UploadId, Version, Writable,
};

const LIMITS: PartLimits = PartLimits { size_min: 1, size_max: i64::MAX as u64, count_max: u32::MAX };

impl Directory {
    async fn on_upload<T: Send + 'static>(
        &self,
        id: &UploadId,
        operation: impl FnOnce(&Root, Upload<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let id = id.clone();
        self.at(Path::new(""), move |root, _| operation(root, Upload::resume(root, &id)?)).await
    }
}

#[async_trait]
impl Writable for Directory {
    async fn put(&self, path: &Path, content: Bytes, meta: &Meta, expect: &Expect) -> Result<Attr> {
        let (meta, expect) = (*meta, expect.clone());
        self.at(path, move |root, path| {
            let (upload, file) = Upload::start(root, path, &meta)?;
            root.meter.bytes_out.add(content.len());
            upload.whole(file, content.len() as u64, None, &expect, |file| Ok(sparse::write(file, 0, &content)?))
        })
        .await
    }

    fn check_name(&self, path: &Path) -> Result<()> {
        self.root.check_name(path)
    }

    fn part_limits(&self) -> PartLimits {
        LIMITS
    }

    async fn start_upload(&self, path: &Path, meta: &Meta) -> Result<UploadId> {
        let meta = *meta;
        self.at(path, move |root, path| Ok(Upload::start(root, path, &meta)?.0.into_id())).await
    }

    async fn put_part(&self, upload: &UploadId, number: u32, offset: u64, content: Bytes) -> Result<PartId> {
        let part = LIMITS.part(number, offset, content.len() as u64)?;
        self.root.meter.bytes_out.add(content.len());
        self.on_upload(upload, move |_, upload| upload.add_part(|file| Ok(sparse::write(file, offset, &content)?)))
            .await?;
        Ok(part)
    }

    async fn copy_part(
        &self,
        upload: &UploadId,
        number: u32,
        offset: u64,
        source: &Path,
        source_attr: &Attr,
        range: Range<u64>,
    ) -> Result<PartId> {
        let part = LIMITS.copied_part(number, offset, source_attr, &range)?;
        let (source, attr) = (source.to_owned(), source_attr.clone());
        self.on_upload(upload, move |root, upload| {
            upload.add_part(|file| root.copy_range(&source, &attr, range, file, offset))
        })
        .await?;
        Ok(part)
    }

    async fn finish_upload(&self, upload: &UploadId, parts: &[PartId], expect: &Expect) -> Result<Attr> {
        let (size, expect) = (LIMITS.assemble(parts)?.1, expect.clone());
        self.on_upload(upload, move |_, upload| upload.finish(size, &expect)).await
    }

    async fn abort_upload(&self, upload: &UploadId) -> Result<()> {
        self.on_upload(upload, |_, upload| upload.abort()).await
    }

    async fn find_stamp(&self, _path: &Path, _stamp: Stamp) -> Result<Option<Attr>> {
        Ok(None)
    }

    async fn copy(&self, from: &Path, from_attr: &Attr, to: &Path, expect: &Expect) -> Result<Attr> {
        let (from, attr, expect) = (from.to_owned(), from_attr.clone(), expect.clone());
        self.at(to, move |root, to| root.copy(&from, &attr, to, &expect)).await
    }

    async fn rename(&self, from: &Path, from_attr: &Attr, to: &Path, expect: &Expect) -> Result<Attr> {
        let (from, attr, expect) = (from.to_owned(), from_attr.clone(), expect.clone());
        self.at(to, move |root, to| root.rename_file(&from, &attr, to, &expect)).await
    }

    fn renames_directories_atomically(&self) -> bool {
        true
    }

    async fn rename_directory(&self, from: &Path, to: &Path) -> Result<Attr> {
        let from = from.to_owned();
        self.at(to, move |root, to| {
            let destination = root.new_place(to)?;
            match root.find(&from)?.map(|found| found.kind()) {
                Some(Kind::Directory) => root.rename(&from, to, RenameFlags::empty()).map_err(not_empty)?,
                Some(_) => return Err(Errno::NOTDIR.into()),
                None => {}
            }
            destination.sync()?;
            let moved = root.find(to)?.filter(|moved| moved.kind() == Kind::Directory);
            Ok(root.describe(&moved.ok_or(Error::NotFound)?))
        })
        .await
    }

    async fn remove(&self, path: &Path, expect: &Expect) -> Result<()> {
        let expect = expect.clone();
        self.at(path, move |root, path| match root.find(path)? {
            Some(found) if !expect.allows(Some(&found), Status::has_content) => Err(Error::Changed),
            _ => root.finish_removal(path, root.unlink(path)),
        })
        .await
    }

    async fn make_directory(&self, path: &Path, meta: &Meta) -> Result<Attr> {
        let meta = *meta;
        self.at(path, move |root, path| root.make_directory(path, &meta)).await
    }

    async fn remove_directory(&self, path: &Path) -> Result<()> {
        let remove = |root: &Root, path: &Path| match root.rmdir(path).map_err(not_empty) {
            Err(Errno::NOTEMPTY) if root.sweep_temporaries(path).is_ok() => root.rmdir(path).map_err(not_empty),
            removed => removed,
        };
        self.at(path, move |root, path| root.finish_removal(path, remove(root, path))).await
    }

    async fn symlink(&self, path: &Path, target: &Path, meta: &Meta, expect: &Expect) -> Result<Attr> {
        let (target, meta, expect) = (target.to_owned(), *meta, expect.clone());
        self.at(path, move |root, path| root.put_symlink(path, &target, &meta, &expect)).await
    }

    async fn set_meta(&self, path: &Path, meta: &Meta, expect: &Expect) -> Result<Attr> {
        let (meta, expect) = (*meta, expect.clone());
        self.at(path, move |root, path| root.set_meta(path, &meta, &expect)).await
    }

    async fn space(&self) -> Result<Space> {
        self.at(Path::new(""), |root, path| {
            let space = fs::fstatvfs(root.directory(path)?)?;
            let [bytes, bytes_free, bytes_available] =
                [space.f_blocks, space.f_bfree, space.f_bavail].map(|blocks| blocks.saturating_mul(space.f_frsize));
            Ok(Space { bytes, bytes_free, bytes_available, files: space.f_files, files_free: space.f_ffree })
        })
        .await
    }

    fn in_place(&self) -> Option<&dyn InPlace> {
        Some(&*self.root)
    }
}

/// POSIX allows either errno.
fn not_empty(errno: Errno) -> Errno {
    if errno == Errno::EXIST { Errno::NOTEMPTY } else { errno }
}

impl Root {
    fn finish_removal(&self, path: &Path, removed: rustix::io::Result<()>) -> Result<()> {
        match removed {
            Ok(()) => self.sync_parent(path),
            Err(Errno::NOENT) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    fn copy(&self, from: &Path, attr: &Attr, to: &Path, expect: &Expect) -> Result<Attr> {
        let meta = Meta { modified: Some(attr.modified), mode: None, stamp: Some(Stamp::random()) };
        match attr.kind {
            Kind::File => {
                let mode = attr.mode.map(|mode| mode & 0o777);
                let (upload, file) = Upload::start(self, to, &Meta { mode, ..meta })?;
                let fill = |file: &_| self.copy_range(from, attr, 0..attr.size, file, 0);
                upload.whole(file, attr.size, Some(from), expect, fill)
            }
            Kind::Symlink => {
                let target = self.read_link(from).map_err(|_| Error::Changed)?;
                self.find(from)?.filter(|found| found.has_content(&attr.version)).ok_or(Error::Changed)?;
                self.put_symlink(to, &target, &meta, expect)
            }
            _ => Err(Error::refused(Errno::INVAL, "only files and symlinks can be copied")),
        }
    }

    fn rename_file(&self, from: &Path, attr: &Attr, to: &Path, expect: &Expect) -> Result<Attr> {
        if attr.kind == Kind::Directory {
            return Err(Errno::ISDIR.into());
        }
        let (source, replaced) = (self.find(from)?, self.find(to)?);
        let Some(source) = source.filter(|source| source.has_content(&attr.version)) else {
            let moved = replaced.filter(|moved| moved.is_touched(&attr.version)).ok_or(Error::Changed)?;
            self.sync_parent(to)?;
            return Ok(self.describe_moved(&moved, &moved, Some(&attr.version)));
        };
        if from != to && !expect.allows(replaced.as_ref(), Status::has_content) {
            return Err(Error::Changed);
        }
        let place = self.place(from)?;
        self.rename_onto(place.parent(), place.name, to, if from == to { &Expect::Anything } else { expect })?;
        let moved = self.find(to)?.unwrap_or(source);
        Ok(self.describe_moved(&source, &moved, Some(&attr.version)))
    }

    fn make_directory(&self, path: &Path, meta: &Meta) -> Result<Attr> {
        let place = self.new_place(path)?;
        let is_new =
            match fs::mkdirat(place.parent(), place.name, Mode::from_raw_mode(meta.mode.unwrap_or(0o777).into())) {
                Err(Errno::EXIST) => false,
                made => made.map(|()| true)?,
            };
        let mut status = self.current_status(path, None)?;
        if status.kind() != Kind::Directory {
            return Err(Error::Changed);
        }
        // It keeps the set-group-id bit that it inherited.
        let mode = meta.mode.map(|mode| mode | (status.mode & 0o2000) as u16);
        if is_new && self.apply(path, &status, &Meta { mode, ..*meta })? {
            status = self.current_status(path, None)?;
        }
        place.sync()?;
        Ok(self.describe(&status))
    }

    fn put_symlink(&self, path: &Path, target: &Path, meta: &Meta, expect: &Expect) -> Result<Attr> {
        let found = self.find(path)?;
        if !expect.allows(found.as_ref(), Status::has_content) {
            let is_same = || self.read_link(path).is_ok_and(|found| found.as_os_str() == target.as_os_str());
            let ours = found.filter(|found| meta.stamp.is_some() && found.is_dated(meta) && is_same());
            return Ok(self.describe_own(&ours.ok_or(Error::Changed)?));
        }
        let (place, name) = (self.new_place(path)?, temporary_name());
        fs::symlinkat(target, place.parent(), &name)?;
        let land = || {
            fs::utimensat(place.parent(), &name, &timestamps(meta.modified), AtFlags::SYMLINK_NOFOLLOW)?;
            let made = Status::of(place.parent(), &name, AtFlags::STATX_FORCE_SYNC)?;
            self.rename_onto(place.parent(), name.as_ref(), path, expect)?;
            Ok(self.describe_moved(&made, &self.find(path)?.unwrap_or(made), None))
        };
        land().inspect_err(|_| {
            // The first failure is the one to report.
            let _ = fs::unlinkat(place.parent(), &name, AtFlags::empty());
        })
    }

    fn set_meta(&self, path: &Path, meta: &Meta, expect: &Expect) -> Result<Attr> {
        let version = if let Expect::Version(version) = expect { Some(version) } else { None };
        let before = self.find(path)?.ok_or(if version.is_some() { Error::Changed } else { Error::NotFound })?;
        // An earlier try may have set the mode, or both.
        let is_repeat = |version: &Version| {
            let has_mode = meta.mode.is_none_or(|mode| before.mode & 0o7777 == u32::from(mode));
            let has_time = meta.modified.is_some() && before.is_dated(meta) && before.is_redated(version);
            has_mode && (has_time || (meta.mode.is_some() && before.is_touched(version)))
        };
        if !expect.allows(Some(&before), |before, version| before.has_content(version) || is_repeat(version)) {
            return Err(Error::Changed);
        }
        let after = if self.apply(path, &before, meta)? { self.current_status(path, None)? } else { before };
        let modified = if meta.modified.is_some() && after.is_dated(meta) { after.modified } else { before.modified };
        Ok(self.describe_moved(&Status { modified, ..before }, &after, version))
    }

    /// Sets what differs, and tells whether anything did.
    fn apply(&self, path: &Path, status: &Status, meta: &Meta) -> Result<bool> {
        let mode =
            meta.mode.map(u32::from).filter(|mode| *mode != status.mode & 0o7777 && status.kind() != Kind::Symlink);
        if let Some(mode) = mode {
            self.chmod(path, Mode::from_raw_mode(mode))?;
        }
        let modified = meta.modified.filter(|time| crate::time::nanoseconds(*time) != status.modified);
        if modified.is_some() {
            self.utimens(path, &timestamps(modified))?;
        }
        Ok(mode.is_some() || modified.is_some())
    }
}
