//! Changing a file's content.

use std::ffi::OsString;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use forebay_origin::{Attr, Error, Meta, Result};
use rustix::io::Errno;
use tokio::time::Instant;

use crate::core::{Activity, Attempt, Buffer, Core, Stop, refusal};
use crate::model::{Base, FileId, Record, Sight, Style};
use crate::{Draft, Drain, Durability, Standing};

/// Smaller writes are gathered, up to this much for a file and that much in all.
const DIRECT_BYTES_MIN: usize = 64 << 10;
const BUFFER_BYTES_MAX: usize = 512 << 10;
const BUFFERED_BYTES_MAX: u64 = 16 << 20;

/// Who makes a change.
#[derive(Clone, Copy, Debug, Default)]
pub struct Writer {
    /// The thread's id, or 0.
    pub thread: u32,
    /// Whether the file was opened to append.
    pub appends: bool,
}

impl Core {
    pub(crate) fn attr(&self, file: FileId) -> Option<Attr> {
        let mut attr = self.model.files.get(&file)?.attr.clone();
        if let Some(buffer) = self.buffers.get(&file) {
            (attr.size, attr.modified) = (attr.size.max(buffer.offset + buffer.bytes.len() as u64), buffer.modified);
        }
        Some(attr)
    }

    /// The file that a draft stands for, which is followed from now on if it was not.
    pub(crate) fn track(&mut self, draft: &Arc<Draft>, path: &Path) -> Attempt<FileId> {
        let (attr, path) = match draft.standing() {
            Standing::Changed(id) => return Ok(FileId(id)),
            Standing::Clean { attr, moved, .. } => (attr, moved.unwrap_or_else(|| path.into())),
            Standing::Lost(_) => return Err(Error::Changed.into()),
        };
        let Sight::Origin(source) = self.model.look(&path) else { return Err(Error::Changed.into()) };
        let attr = self.copies.successor(&source, &attr).unwrap_or(attr);
        self.follow(draft, path.into(), attr.clone(), Some(Base { path: source.into(), attr }), None)
    }

    pub(crate) fn follow(
        &mut self,
        draft: &Arc<Draft>,
        path: OsString,
        attr: Attr,
        base: Option<Base>,
        target: Option<OsString>,
    ) -> Attempt<FileId> {
        let file = FileId(self.model.tick());
        self.record(Record::Track { file, path, attr, base, target })?;
        draft.set(Standing::Changed(file.0));
        self.drafts.insert(file, draft.clone());
        Ok(file)
    }

    pub(crate) fn note_activity(&mut self, file: FileId, thread: u32) {
        let now = self.last_change;
        let activity = self.activity.entry(file).or_insert(Activity { since: now, latest: now, thread });
        (activity.latest, activity.thread) = (now, thread);
    }

    /// An evicted part cannot be changed, so a layer with one in the way is published, and the next builds on that.
    pub(crate) fn make_changeable(&mut self, file: FileId, bytes: Range<u64>) -> Attempt<()> {
        let layer = self.model.files.get(&file).and_then(|file| file.open_layer());
        if layer.is_some_and(|layer| layer.has_evicted(bytes, &self.model.parts)) {
            self.freeze(file, false)?;
        }
        Ok(())
    }

    fn check_size(&self, size: Option<u64>) -> Attempt<()> {
        let size_max = self.model.parts.file_bytes_max();
        match size.is_some_and(|size| size <= size_max) {
            true => Ok(()),
            false => Err(refusal(Errno::FBIG, format!("a file holds at most {size_max} bytes")).into()),
        }
    }

    /// Gathers a small write.
    fn buffer(&mut self, file: FileId, offset: u64, bytes: &[u8], style: Style) -> Attempt<()> {
        let follows = |buffer: &Buffer| {
            buffer.offset + buffer.bytes.len() as u64 == offset && buffer.bytes.len() < BUFFER_BYTES_MAX
        };
        if self.buffered_bytes > BUFFERED_BYTES_MAX {
            self.flush_all()?;
        } else if !self.buffers.get(&file).is_some_and(follows) {
            self.flush(file)?;
        }
        let (at, modified) = (self.model.tick(), SystemTime::now());
        let empty = || Buffer { offset, bytes: Vec::new(), first: at, last: at, style: Style::default(), modified };
        let buffer = self.buffers.entry(file).or_insert_with(empty);
        buffer.bytes.extend_from_slice(bytes);
        buffer.style.add(style);
        (buffer.last, buffer.modified) = (at, modified);
        self.buffered_bytes += bytes.len() as u64;
        Ok(())
    }
}

impl Drain {
    /// What the job sees of a draft that has changes.
    pub fn attr(&self, draft: &Draft) -> Option<Attr> {
        let core = self.core.lock();
        core.attr(draft.id()?)
    }

    /// Writes, unless that would mean waiting for room; then it says so with `false`.
    pub fn try_write(
        &self,
        draft: &Arc<Draft>,
        path: &Path,
        offset: u64,
        bytes: &[u8],
        writer: Writer,
    ) -> Result<bool> {
        match self.attempt_write(draft, path, offset, bytes, writer) {
            Ok(()) => Ok(true),
            Err(Stop::Failed(error)) => Err(error),
            Err(Stop::Full | Stop::Busy) => Ok(false),
        }
    }

    /// Writes, at the drain's pace if the tier is full or the deadline near.
    pub async fn write(
        &self,
        draft: &Arc<Draft>,
        path: &Path,
        offset: u64,
        bytes: &[u8],
        writer: Writer,
    ) -> Result<()> {
        self.persist(|| self.attempt_write(draft, path, offset, bytes, writer)).await
    }

    pub(crate) fn attempt_write(
        &self,
        draft: &Arc<Draft>,
        path: &Path,
        offset: u64,
        bytes: &[u8],
        writer: Writer,
    ) -> Attempt<()> {
        let (length, style) = (bytes.len() as u64, Style::of(bytes, writer.appends));
        let mut core = self.core.lock();
        core.check_size(offset.checked_add(length))?;
        if bytes.is_empty() {
            return Ok(());
        }
        let began = Instant::now();
        core.admit(length)?;
        core.hold_to_deadline(self.options.deadline)?;
        let file = core.track(draft, path)?;
        core.make_changeable(file, offset..offset + length)?;
        // A file with no open layer may be retired at any moment, and a buffer would go with it.
        let is_news = !core.activity.contains_key(&file)
            || core.model.files[&file].open_layer().is_none()
            || core.model.parts.numbers(offset..offset + length + 1).len() > 1;
        core.note_activity(file, writer.thread);
        if bytes.len() < DIRECT_BYTES_MIN {
            core.buffer(file, offset, bytes, style)?;
            if is_news {
                core.flush(file)?;
            }
        } else {
            core.flush(file)?;
            let place = core.place(Some(file), bytes.len())?;
            let eagerly = self.options.durability == Durability::Node;
            let written = parking_lot::MutexGuard::unlocked(&mut core, || place.write(bytes, eagerly));
            if written.is_err() {
                core.with_journal(|_| place.write(bytes, eagerly))?;
            }
            // While the lock was free, the file may have landed, or lost the part that this changes.
            let file = core.track(draft, path)?;
            core.flush(file)?;
            core.make_changeable(file, offset..offset + length)?;
            core.note_activity(file, writer.thread);
            let at = core.model.tick();
            core.record_write(
                file,
                &place,
                &Buffer { offset, bytes: Vec::new(), first: at, last: at, style, modified: SystemTime::now() },
            )?;
        }
        core.pace.unsent_bytes += length;
        let at = core.model.seq;
        core.bursts.note(began, length, at);
        if is_news {
            self.wake.notify_one();
        }
        Ok(())
    }

    /// Sets those of a file's size, time and mode that are given. A new size with no time dates it now.
    pub async fn alter(
        &self,
        draft: &Arc<Draft>,
        path: &Path,
        size: Option<u64>,
        meta: Meta,
        writer: Writer,
    ) -> Result<()> {
        let dated = meta.modified.is_some();
        let meta = Meta { modified: meta.modified.or(size.map(|_| SystemTime::now())), ..meta };
        self.change(|core| {
            core.check_size(size.or(Some(0)))?;
            let file = core.track(draft, path)?;
            core.flush(file)?;
            let is_shrinking = |size: &u64| core.attr(file).is_some_and(|attr| (1..attr.size).contains(size));
            if size.filter(is_shrinking).is_some() {
                core.make_changeable(file, 0..core.model.parts.file_bytes_max())?;
            }
            core.note_activity(file, writer.thread);
            let at = core.model.tick();
            core.record(Record::Alter { file, at, size, meta, dated, thread: writer.thread })
        })
        .await
    }
}
