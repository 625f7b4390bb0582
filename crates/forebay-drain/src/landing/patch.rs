//! Changes a file of a directory origin in place, as the program would have without us.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use forebay_origin::{Attr, Error, InPlace, Result};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use super::publish::Job;
use crate::job::{Order, Writers};
use crate::model::{Base, Record, Seq};
use crate::reading::Reading;
use crate::{Drain, blocking, in_place};

/// Bytes read from the journal and written at a time.
const WINDOW_BYTES: u64 = 8 << 20;

impl Drain {
    pub(super) async fn patch(self: &Arc<Self>, job: &Job) -> Result<Attr> {
        let base = job.base.clone().ok_or(Error::Changed)?;
        let was_begun = self.core.lock().model.queue.get(&job.op).is_some_and(|op| op.begun);
        let target = in_place(&self.origin, move |origin| open_base(origin, &base, was_begun)).await?;
        if !was_begun {
            self.core.lock().record(Record::Begun { op: job.op, begun: true })?;
            self.secure().await;
        }
        let (&Job { op, keep, size, meta, .. }, target) = (job, Arc::new(target));
        let file = target.clone();
        blocking(move || if keep < file.metadata()?.len() { file.set_len(keep) } else { Ok(()) }).await?;
        let windows = std::iter::successors(self.next_window(op, 0), |(last, _)| self.next_window(op, last.range.end));
        let write = async |(reading, runs): (Reading, Vec<Range<u64>>)| {
            if self.writers.is_some() {
                return self.send_by_member(&reading, |plan| Order::Patch { plan, runs }).await.map(drop);
            }
            let target = target.clone();
            blocking(move || write_runs(&target, reading.range.start, &reading.local_bytes()?, &runs)).await
        };
        let at_once = self.writers.as_ref().map_or(1, Writers::limit);
        stream::iter(windows).map(write).buffer_unordered(at_once).try_collect::<()>().boxed().await?;
        in_place(&self.origin, move |origin| {
            // Other nodes may have written to it.
            if origin.file_attr(&target)?.size != size {
                target.set_len(size)?;
            }
            target.sync_data()?;
            if let Some(mode) = meta.mode {
                rustix::fs::fchmod(&target, Mode::from_raw_mode(mode.into()))?;
            }
            // Only the owner may choose the time; for anyone else it is that of these writes.
            let _ = meta.modified.map(|modified| target.set_modified(modified));
            Ok(origin.file_attr(&target)?)
        })
        .await
    }

    /// The next stretch at or after `from` that has written bytes, and their unbroken runs.
    fn next_window(&self, op: Seq, from: u64) -> Option<(Reading, Vec<Range<u64>>)> {
        let core = self.core.lock();
        let (file, layer) = core.model.published_by(op)?;
        let start = layer.extents.within(from..layer.size).next()?.0.start;
        let runs = layer.extents.runs(start..layer.size.min(start + WINDOW_BYTES));
        let (window, segments) = (start..runs.last()?.end, core.journal.as_ref().map(|journal| &journal.segments));
        Some((Reading::new(segments, window.clone(), layer.extents.within(window).collect(), file.base.clone()), runs))
    }

    /// A member's share of a change in place that the head has begun.
    pub(crate) async fn write_runs(&self, base: Base, offset: u64, bytes: Bytes, runs: Vec<Range<u64>>) -> Result<()> {
        in_place(&self.origin, move |origin| {
            let target = open_base(origin, &base, true)?;
            write_runs(&target, offset, &bytes, &runs)?;
            target.sync_data()?;
            // Or this node's client may report the time of these writes after the head has noted the version.
            let _ = target.set_modified(std::time::SystemTime::now());
            Ok(())
        })
        .await
    }
}

/// Writes `runs` of a file, out of its `bytes` from `offset` on.
fn write_runs(target: &File, offset: u64, bytes: &[u8], runs: &[Range<u64>]) -> Result<()> {
    let write = |run: &Range<u64>| {
        target.write_all_at(&bytes[(run.start - offset) as usize..(run.end - offset) as usize], run.start)
    };
    Ok(runs.iter().try_for_each(write)?)
}

/// Opens the file, if it is still the version that the changes were made to, or one that we have begun on.
fn open_base(origin: &dyn InPlace, base: &Base, was_begun: bool) -> Result<File> {
    let path = base.path.as_ref();
    let check = |attr: Attr| {
        let is_same_file = attr.inode() == base.attr.inode();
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
