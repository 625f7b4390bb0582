//! Changes a file of a directory origin in place, as the program would have without us.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use forebay_origin::{Attr, Error, InPlace, Result};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use super::publish::Job;
use crate::model::{Base, Record};
use crate::{Drain, blocking};

/// Bytes read from the journal and written at a time.
const RUN_BYTES_MAX: u64 = 8 << 20;

impl Drain {
    pub(super) async fn patch(self: &Arc<Self>, job: &Job) -> Result<Attr> {
        let (drain, base) = (self.clone(), job.base.clone().ok_or(Error::Changed)?);
        let was_begun = self.core.lock().model.queue.get(&job.op).is_some_and(|op| op.begun);
        let target =
            blocking(move || open_base(drain.origin.in_place().ok_or(Errno::NOTSUP)?, &base, was_begun)).await?;
        if !was_begun {
            self.core.lock().record(Record::Begun { op: job.op, begun: true })?;
            self.secure().await;
        }
        let (drain, &Job { op, keep, size, meta, .. }) = (self.clone(), job);
        blocking(move || {
            if keep < target.metadata()?.len() {
                target.set_len(keep)?;
            }
            let mut done = 0;
            while let Some(reading) = drain.next_run(op, done) {
                target.write_all_at(&reading.local_bytes()?, reading.range.start)?;
                done = reading.range.end;
            }
            if target.metadata()?.len() != size {
                target.set_len(size)?;
            }
            target.sync_data()?;
            if let Some(mode) = meta.mode {
                rustix::fs::fchmod(&target, Mode::from_raw_mode(mode.into()))?;
            }
            // Only the owner may choose the time; for anyone else it is that of these writes.
            let _ = meta.modified.map(|modified| target.set_modified(modified));
            Ok(drain.origin.in_place().ok_or(Errno::NOTSUP)?.file_attr(&target)?)
        })
        .await
    }

    /// The next unbroken run of written bytes at or after `from`.
    fn next_run(&self, op: crate::model::Seq, from: u64) -> Option<crate::files::Reading> {
        let core = self.core.lock();
        let (file, layer) = core.model.published_by(op)?;
        let mut extents = layer.extents.within(from..layer.size).map(|(range, _)| range);
        let mut run = extents.next()?;
        while let Some(next) =
            extents.next().filter(|next| next.start == run.end && run.end - run.start < RUN_BYTES_MAX)
        {
            run.end = next.end;
        }
        Some(core.reading(file, layer, run))
    }
}

/// Opens the file, if it is still the version that the changes were made to, or one that we have begun on.
fn open_base(origin: &dyn InPlace, base: &Base, was_begun: bool) -> Result<File> {
    let path = base.path.as_ref();
    let check = |attr: Attr| {
        let is_same_file = attr.ownership.map(|it| it.inode) == base.attr.ownership.map(|it| it.inode);
        attr.mode.filter(|_| is_same_file && (was_begun || attr.has_content_of(&base.attr))).ok_or(Error::Changed)
    };
    let gone_is_changed = |errno: Errno| if errno == Errno::NOENT { Error::Changed } else { errno.into() };
    let open = || origin.open(path, OFlags::WRONLY, Mode::empty());
    match open() {
        // The program opened it before it was made read-only.
        Err(Errno::ACCESS) => {
            let mode = Mode::from_raw_mode(check(origin.attr(path).map_err(gone_is_changed)?)?.into());
            origin.chmod(path, mode | Mode::WUSR).map_err(|_| Errno::ACCESS)?;
            let file = open();
            origin.chmod(path, mode)?;
            Ok(file?)
        }
        file => {
            let file = file.map_err(gone_is_changed)?;
            check(origin.file_attr(&file)?).map(|_| file)
        }
    }
}
