//! What happens when someone outside the job got there first: both versions are kept, and it is an error.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use forebay_origin::{Attr, Error, Expect, Result};

use super::publish::Job;
use crate::Drain;
use crate::core::Conflict;
use crate::model::{Base, FileId, Piece, Record, Seq};

const CONFLICTS_MAX: usize = 1000;
/// Leaves room for the ending within a name's 255 bytes.
const STEM_BYTES_MAX: usize = 220;

impl Drain {
    /// Changes the model so that the next try at a publish gets past what has changed.
    pub(super) async fn settle_publish(self: &Arc<Self>, job: &Job, only_meta: bool) -> Result<()> {
        let (op, file, path) = (job.op, job.file, &*job.path);
        if only_meta {
            // There are no bytes of ours to keep.
            self.note_conflict(op, path, "did not get its new time or mode, since someone else has replaced it".into());
            return self.conclude(op, Vec::new());
        }
        let theirs = self.find(path).await?;
        let (needs_base, was_diverted, holed) = {
            let core = self.core.lock();
            let Some((file, layer)) = core.model.published_by(op) else { return Ok(()) };
            let needs_base =
                file.base.is_some() && core.reading(file, layer, 0..layer.size).has(|piece| piece == Piece::Base);
            (needs_base, file.diverted.is_some(), file.holed)
        };
        let rebase = |base, diverted: Option<&Path>, holed| {
            Ok(self.core.lock().record(Record::Rebase { file, base, diverted: diverted.map(Into::into), holed })?)
        };
        let aside = self.aside(op, path);
        match theirs {
            // Writing again what another has removed overwrites nothing.
            None if !needs_base && job.base.as_ref().is_some_and(|base| base.path == path) => {
                rebase(None, was_diverted.then_some(path), holed)
            }
            // Some of our bytes exist only in an upload that is bound to this name.
            Some(theirs) if job.has_evicted => {
                self.origin.rename(path, &theirs, &aside, &Expect::Absent).await?;
                self.mirror.doubt(&aside);
                self.note_conflict(
                    op,
                    path,
                    format!("was also written by someone else, whose version is kept as {aside:?}"),
                );
                rebase(None, was_diverted.then_some(path), holed || needs_base)
            }
            None if job.has_evicted && job.base.is_some() => rebase(None, was_diverted.then_some(path), true),
            // The old bytes that ours lay over were not in the cache either.
            None if was_diverted && needs_base => {
                self.note_conflict(
                    op,
                    path,
                    "holds only the bytes that this job wrote, at their offsets; the rest were replaced".into(),
                );
                rebase(None, Some(path), true).and(self.restart(job))
            }
            _ if path == aside => Err(Error::Changed),
            _ => {
                self.note_conflict(
                    op,
                    path,
                    format!("was changed by someone else meanwhile; this job's version is kept as {aside:?}"),
                );
                rebase(job.base.clone(), Some(&aside), holed).and(self.restart(job))
            }
        }
    }

    /// Where the file of a rename that was refused has gone instead, if anywhere.
    pub(super) async fn settle_rename(
        &self,
        op: Seq,
        file: FileId,
        source: &Base,
        to: &Path,
    ) -> Result<Option<(PathBuf, Attr)>> {
        let from = Path::new(&source.path);
        self.mirror.doubt(from);
        if self.find(from).await?.is_none_or(|found| !found.has_content_of(&source.attr)) {
            return self
                .give_way(op, to, &format!("was not made by renaming {from:?}, since someone else has changed that"))
                .map(|()| None);
        }
        let mut to = to.to_owned();
        if self.find(&to).await?.is_some() {
            let aside = self.aside(op, &to);
            self.give_way(
                op,
                &to,
                &format!("was written by someone else meanwhile; this job's version is kept as {aside:?}"),
            )?;
            self.core.lock().record(Record::Rebase {
                file,
                base: Some(source.clone()),
                diverted: Some(aside.clone().into()),
                holed: false,
            })?;
            to = aside;
        }
        let attr = self.origin.rename(from, &source.attr, &to, &Expect::Absent).await?;
        Ok(Some((to, attr)))
    }

    /// Notes a conflict over a change of names. A caller who is still waiting just looks again and tries again.
    pub(super) fn give_way(&self, op: Seq, path: &Path, what: &str) -> Result<()> {
        if self.core.lock().model.queue.get(&op).is_some_and(|op| !op.shown) {
            self.mirror.doubt(path);
            return Err(Error::Changed);
        }
        self.note_conflict(op, path, what.into());
        Ok(())
    }

    pub(super) fn note_conflict(&self, op: Seq, path: &Path, what: String) {
        let message = format!("conflict: {path:?} {what}");
        tracing::error!("{message}");
        self.mirror.doubt(path);
        let conflicts = &mut self.core.lock().conflicts;
        if conflicts.len() == CONFLICTS_MAX {
            conflicts.remove(0);
        }
        conflicts.push(Conflict { op, path: path.into(), message, reported: false });
    }

    /// A name beside `path` that is the same in each try at an op.
    pub(super) fn aside(&self, op: Seq, path: &Path) -> PathBuf {
        let ending = format!(".forebay-conflict-{:08x}", self.core.lock().model.salt.wrapping_add(op) as u32);
        let name = path.file_name().unwrap_or_default().as_bytes();
        let name = name.strip_suffix(ending.as_bytes()).unwrap_or(name);
        let length = str::from_utf8(name)
            .map_or(name.len().min(STEM_BYTES_MAX), |name| name.floor_char_boundary(STEM_BYTES_MAX));
        path.with_file_name(OsStr::from_bytes(&[&name[..length], ending.as_bytes()].concat()))
    }
}
