//! The calls that wait: for room, and for the origin.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use forebay_origin::{Error, Result};
use rustix::io::Errno;
use tokio::time::Instant;

use crate::core::{Attempt, Core, Stop, refusal};
use crate::journal::Journal;
use crate::model::{FileId, Record, Seq};
use crate::{Draft, Drain, Durability};

/// Room may also come from another process, which does not say so.
const POLL_PERIOD: Duration = Duration::from_millis(50);
/// How long a writer waits for room that nothing is making; longer if other processes hold some.
const ROOM_PATIENCE: Duration = Duration::from_secs(3);
const SHARED_ROOM_PATIENCE: Duration = Duration::from_secs(300);
/// Another thread's file counts as written ahead of a marker once it has been still for this long.
const STILL: Duration = Duration::from_millis(20);

/// Which files a sync takes in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Reach {
    /// Those that have been closed.
    Closed,
    /// Open ones too, unless that would tear an older version.
    Open,
    /// All of them.
    All,
}

/// Counts one more waiter of some kind for as long as it lives.
struct Waiter<'a>(&'a Drain, fn(&mut Core) -> &mut usize);

impl<'a> Waiter<'a> {
    fn new(drain: &'a Drain, count: fn(&mut Core) -> &mut usize) -> Self {
        *count(&mut drain.core.lock()) += 1;
        drain.wake.notify_one();
        Self(drain, count)
    }

    /// One who keeps the scheduler from waiting for quiet.
    fn hurrying(drain: &'a Drain) -> Self {
        drain.core.lock().urge();
        Self::new(drain, |core| &mut core.hurry)
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        *self.1(&mut self.0.core.lock()) -= 1;
    }
}

impl Drain {
    /// Tries until the attempt is no longer told to wait.
    pub(crate) async fn persist<T>(&self, attempt: impl FnMut() -> Attempt<T>) -> Result<T> {
        self.keep_trying(true, attempt).await
    }

    /// The same for one who does not wait for anything to land.
    pub(crate) async fn persist_calmly<T>(&self, attempt: impl FnMut() -> Attempt<T>) -> Result<T> {
        self.keep_trying(false, attempt).await
    }

    async fn keep_trying<T>(&self, hurries: bool, mut attempt: impl FnMut() -> Attempt<T>) -> Result<T> {
        let mut hurry = None;
        loop {
            let progress = self.progress.notified();
            match attempt() {
                Ok(value) => return Ok(value),
                Err(Stop::Failed(error)) => return Err(error),
                Err(Stop::Full) => self.press()?,
                Err(Stop::Busy) => {}
            }
            hurry.get_or_insert_with(|| hurries.then(|| Waiter::hurrying(self)));
            let _ = tokio::time::timeout(POLL_PERIOD, progress).await;
        }
    }

    /// Makes one of the job's changes, once the journal has room for it.
    pub(crate) async fn change<T>(&self, mut change: impl FnMut(&mut Core) -> Attempt<T>) -> Result<T> {
        let attempt = || {
            let mut core = self.core.lock();
            core.admit(0).and_then(|()| change(&mut core))
        };
        let result = self.persist(attempt).await;
        self.wake.notify_one();
        result
    }

    /// Asks for room, and fails if none can come.
    fn press(&self) -> Result<()> {
        let (mut core, now) = (self.core.lock(), Instant::now());
        let since = core.pressure.map_or(now, |(since, _)| since);
        if core.pressure.replace((since, now)).is_none() {
            self.wake.notify_one();
        }
        // One who would wait for the origin at close anyway is better told now.
        let refused =
            core.failures().map(|(_, failure)| &failure.error).find(|error| matches!(error, Error::Refused { .. }));
        if let Some(error) = refused.filter(|_| self.options.durability == Durability::Store) {
            return Err(error.clone());
        }
        let ours = core.journal.as_ref().map_or(0, Journal::reserved_bytes);
        let patience = if self.tier.usage().pinned_bytes > ours { SHARED_ROOM_PATIENCE } else { ROOM_PATIENCE };
        let is_hopeless = now - since > patience && core.model.queue.is_empty();
        match core.pressure.take_if(|_| is_hopeless).is_some() {
            true => Err(refusal(
                Errno::NOSPC,
                "the cache has no room for this write, and nothing in it can drain: give a larger --cache-size, or free its disk",
            )),
            false => Ok(()),
        }
    }

    /// Makes a file's changes so far count as done: at the origin, or in the journal.
    pub async fn close(self: &Arc<Self>, draft: &Draft) -> Result<()> {
        if draft.id().is_none() {
            return Ok(());
        }
        let began = Instant::now();
        if self.options.durability == Durability::Store {
            self.land_what_is_ahead(draft.id()).await?;
        }
        let last_op = |core: &mut Core| {
            let Some(file) = draft.id() else { return Ok(None) };
            core.freeze(file, false)?;
            Ok(core.model.files[&file].ops.last().copied())
        };
        let op = self.change(last_op).await?;
        if let Some(op) = op.filter(|_| self.options.durability == Durability::Store) {
            self.outcome(op).await?;
        }
        self.reach_tier().await?;
        self.core.lock().bursts.extend(began);
        Ok(())
    }

    /// A tier on another machine has what has been written only once that has been synced.
    pub(crate) async fn reach_tier(self: &Arc<Self>) -> Result<()> {
        if self.options.durability == Durability::Node && self.tier.is_global() {
            self.sync_journal().await
        } else {
            Ok(())
        }
    }

    /// The same as [`Drain::close`] for a file, if one is given, and then puts the journal on its medium.
    pub async fn fsync(self: &Arc<Self>, draft: Option<&Draft>) -> Result<()> {
        let (began, _waiter) = (Instant::now(), Waiter::new(self, |core| &mut core.fsyncs));
        if let Some(draft) = draft {
            self.close(draft).await?;
        }
        if self.options.durability == Durability::Node {
            self.sync_journal().await?;
        }
        self.core.lock().bursts.extend(began);
        Ok(())
    }

    /// Waits until the origin has all that has been written under `path`, and reports the conflicts there.
    ///
    /// The open files that [`Reach::Open`] leaves behind are named in what is returned.
    pub async fn sync(&self, path: &Path, reach: Reach) -> std::result::Result<Vec<String>, String> {
        let landed = self.land_under(path, true, reach).await;
        let mut core = self.core.lock();
        let news = core
            .conflicts
            .iter_mut()
            .filter(|it| Path::new(&it.path).starts_with(path) && (reach != Reach::Open || !it.reported));
        let conflicts = news.map(|conflict| {
            conflict.reported = true;
            conflict.message.clone()
        });
        let problems: Vec<_> = conflicts.chain(landed.as_ref().err().map(Error::to_string)).collect();
        landed.ok().filter(|_| problems.is_empty()).ok_or_else(|| problems.join("; "))
    }

    /// Lands all that concerns `path`, and with `inside` what is in it, so that it can be changed directly.
    pub async fn catch_up(self: &Arc<Self>, path: &Path, inside: bool) -> Result<()> {
        self.land_under(path, inside, Reach::All).await?;
        // A replay after a reboot must not meet what is done next.
        if self.core.lock().landed_unsynced.is_empty() { Ok(()) } else { self.sync_journal().await }
    }

    async fn land_under(&self, path: &Path, inside: bool, reach: Reach) -> Result<Vec<String>> {
        let (began, since) = (Instant::now(), self.core.lock().model.seq);
        let covers = |name: &OsString| if inside { Path::new(name).starts_with(path) } else { name == path };
        let gather = || {
            let (mut core, mut left_open, mut files) = (self.core.lock(), Vec::new(), Vec::new());
            core.kicked = began;
            core.flush_all()?;
            for id in core.activity.keys().copied().filter(|_| reach != Reach::Closed).collect::<Vec<_>>() {
                let file = &core.model.files[&id];
                let Some((name, layer)) = file.path.as_ref().filter(|name| covers(name)).zip(file.open_layer()) else {
                    continue;
                };
                if reach == Reach::Open && file.is_replaced_by(layer) && !layer.is_log(true) {
                    left_open.push(format!("{name:?} is being rewritten, and lands when it is closed"));
                } else {
                    files.push(id);
                }
            }
            core.freeze_all(files, since)?;
            // What waits under an earlier name comes before the rename, which is among these.
            let under = core.model.ops_under(path).filter(|_| inside);
            let with_file = |op| (op, core.model.queue[&op].change.files().next());
            Ok((core.model.ops_over(path, Seq::MAX).chain(under).map(with_file).collect::<BTreeMap<_, _>>(), left_open))
        };
        let (mut ops, left_open) = self.persist(gather).await?;
        let wait = || {
            let core = self.core.lock();
            while let Some(last) = ops.last_entry().filter(|last| !core.model.queue.contains_key(last.key())) {
                let (gone, file) = last.remove_entry();
                ops.extend(file.and_then(|file| core.successor(file, gone)).map(|op| (op, file)));
            }
            let Some(last) = ops.keys().next_back() else { return Ok(()) };
            // In a cut, whatever fails holds up all that follows.
            let holds_up = |op: &Seq| op <= last && (!core.runs[op].alone || ops.contains_key(op));
            let is_failing =
                |op: &&Seq| core.runs[op].failure.as_ref().is_some_and(|it| it.at >= began) && holds_up(op);
            let failed = core.failing.iter().find(is_failing);
            let explained = failed.and_then(|op| Some(refusal(core.first_failure([*op])?.errno(), core.explain(*op)?)));
            Err(explained.map_or(Stop::Busy, Stop::Failed))
        };
        self.persist(wait).await.map(|()| left_open)
    }

    /// Stops, and removes the journal unless something in it has not landed.
    pub async fn close_down(self: &Arc<Self>) {
        // A depot's files are parcels, which only the head can let go of.
        let drafts = Some(self.core.lock()).filter(|core| core.model.job.labels.is_empty());
        let drafts: Vec<_> = drafts.map_or_default(|core| core.drafts.values().cloned().collect());
        drafts.iter().for_each(|draft| self.release(draft));
        // A sender may be about to come back with an upload that nothing needs.
        let is_idle = || if self.core.lock().senders.is_empty() { Ok(()) } else { Err(Stop::Busy) };
        let _ =
            tokio::time::timeout(ROOM_PATIENCE, async { (self.persist(is_idle).await, self.abort_unwanted().await) })
                .await;
        self.stop().await;
        self.tidy(true).await;
    }

    /// Where the journal is, while there is one.
    pub fn location(&self) -> Option<PathBuf> {
        self.core.lock().journal.as_ref().map(|journal| journal.location().into())
    }

    /// From now on, drains without waiting for quiet.
    pub fn hurry(&self) {
        std::mem::forget(Waiter::hurrying(self));
    }

    /// Waits for an op that lands alone, or for the next failure of it or of one that it needs.
    pub(crate) async fn outcome(&self, op: Seq) -> Result<()> {
        let began = Instant::now();
        self.core.lock().kicked = began;
        self.wake.notify_one();
        let outcome = self.persist(|| {
            let mut core = self.core.lock();
            let Some(shown) = core.model.queue.get(&op).map(|op| op.shown) else { return Ok(()) };
            let needed = core.model.prerequisites(op).chain([op]);
            let is_recent = |op: &Seq| core.runs[op].failure.as_ref().is_some_and(|failure| failure.at >= began);
            let Some(error) = core.first_failure(needed.filter(is_recent).collect::<Vec<_>>()) else {
                return Err(Stop::Busy);
            };
            // A change of names that the job is told has failed must not happen later.
            if !shown && !core.runs[&op].committed {
                for file in core.model.queue[&op].change.files() {
                    core.rescued.remove(&file);
                    core.record(Record::Hold { file, held: false })?;
                }
                core.record(Record::Cancel { op })?;
            }
            Err(error.into())
        });
        outcome.await?;
        let core = self.core.lock();
        match core.conflicts.iter().rev().find(|conflict| conflict.op == op) {
            Some(conflict) => Err(refusal(Errno::STALE, &conflict.message)),
            None => Ok(()),
        }
    }

    /// Under `store`, lands the open files that were written before a marker, or before a change of names.
    pub(crate) async fn land_what_is_ahead(&self, marker: Option<FileId>) -> Result<()> {
        let freeze = |core: &mut Core| {
            core.flush_all()?;
            let marker_file = marker.and_then(|file| core.model.files.get(&file));
            if marker.is_some()
                && !marker_file
                    .is_some_and(|file| file.open_layer().is_some_and(|layer| crate::cuts::may_mark(file, layer)))
            {
                return Ok(Vec::new());
            }
            let own =
                marker.and_then(|file| core.activity.get(&file)).map(|activity| (activity.since, activity.thread));
            let mut ops = Vec::new();
            for id in core.activity.keys().copied().filter(|id| Some(*id) != marker).collect::<Vec<_>>() {
                let (file, activity) = (&core.model.files[&id], &core.activity[&id]);
                let is_ahead = own.is_none_or(|(since, _)| activity.latest <= since);
                let is_still =
                    activity.latest.elapsed() >= STILL || own.is_some_and(|(_, thread)| thread == activity.thread);
                let is_data = |layer: &crate::model::Layer| {
                    layer.first.is_some() && !file.is_replaced_by(layer) && !layer.is_log(false)
                };
                if is_ahead && is_still && file.open_layer().is_some_and(is_data) {
                    ops.extend(core.freeze(id, false)?);
                }
            }
            Ok(ops)
        };
        let ops = if self.core.lock().activity.len() > usize::from(marker.is_some()) {
            self.change(freeze).await?
        } else {
            Vec::new()
        };
        futures::future::try_join_all(ops.into_iter().map(|op| self.outcome(op))).await.map(drop)
    }
}
