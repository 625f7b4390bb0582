//! Sends a layer's parts, unseen.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use forebay_origin::{Error, Meta, PartId, Result, Stamp, UploadId};
use forebay_tier::ObjectId;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::SemaphorePermit;
use tokio::time::Instant;

use crate::core::{Core, Failure, Stop};
use crate::cuts::TICK;
use crate::job::{Order, Writers, decode};
use crate::model::{Change, File, FileId, Layer, Piece, Record, Seq, locate};
use crate::reading::Reading;
use crate::{Drain, MEMORY_BYTES_MAX, blocking};

const PARTS_AT_ONCE: usize = 16;
/// How often a sender with room looks for parts that have become whole.
const TOP_UP_PERIOD: Duration = Duration::from_millis(5);
/// In a cut, a smaller file goes in one request when its turn comes.
const AHEAD_BYTES_MIN: u64 = 1 << 20;

/// How a layer gets to the origin.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Route {
    Symlink,
    /// Only its time or mode has changed.
    Meta,
    /// Into the file that is there.
    Patch,
    /// As a new file, in one request or in parts.
    Whole,
}

/// Holds a file's place among the senders, of which it has one at a time.
struct Sender<'a>(&'a Drain, FileId);

impl Drop for Sender<'_> {
    fn drop(&mut self) {
        self.0.core.lock().senders.remove(&self.1);
        self.0.wake.notify_one();
        self.0.progress.notify_waiters();
    }
}

impl Core {
    /// What a layer's version gets beside its bytes.
    pub(super) fn meta(&self, file: &File, layer: &Layer) -> Meta {
        // Only a directory origin passes a file's mode on to its replacement.
        let inherits = file.diverted.is_none() && file.base.as_ref().is_some_and(|base| base.attr.ownership.is_some());
        let mode = layer.meta.mode.or(file.attr.mode.filter(|_| !inherits));
        Meta { mode, stamp: Some(Stamp(self.model.salt.wrapping_add(layer.id))), ..layer.meta }
    }

    /// A range of a file's oldest layer, which lies directly on the base.
    pub(super) fn reading(&self, file: &File, layer: &Layer, range: std::ops::Range<u64>) -> Reading {
        let pieces = locate([layer].into_iter(), range.clone());
        Reading::new(self.journal.as_ref().map(|journal| &journal.segments), range, pieces, file.base.clone())
    }
}

impl Drain {
    pub(super) fn route(&self, file: &File, layer: &Layer) -> Route {
        let base =
            file.base.as_ref().filter(|base| file.diverted.as_ref().is_none_or(|diverted| *diverted == base.path));
        let Some(base) = base else { return if file.target.is_some() { Route::Symlink } else { Route::Whole } };
        // Replacing a file would part it from its other names.
        let is_linked = base.attr.ownership.is_some_and(|ownership| ownership.links > 1);
        if layer.extents.bytes == 0
            && (base.attr.kind != forebay_origin::Kind::File || [layer.keep, layer.size] == [base.attr.size; 2])
        {
            Route::Meta
        } else if self.origin.in_place().is_some() && layer.upload.is_none() && (layer.keep > 0 || is_linked) {
            Route::Patch
        } else {
            Route::Whole
        }
    }

    /// Where a file's oldest layer is bound, if it has parts to send and nothing must land there first.
    ///
    /// For a swap, even a small one is sent ahead of its turn.
    pub(crate) fn sendable(&self, core: &Core, id: FileId, is_swap: bool) -> Option<PathBuf> {
        let ahead_bytes_min = if is_swap { 0 } else { AHEAD_BYTES_MIN };
        let file = core.model.files.get(&id)?;
        let layer = file
            .layers
            .front()
            .filter(|layer| !layer.ready.is_empty() || (layer.frozen && layer.size > ahead_bytes_min))?;
        let (path, before) = match core.model.queue.get(&layer.last).filter(|_| layer.frozen) {
            Some(op) => (op.change.path(), layer.last),
            None if layer.frozen => return None,
            None => (Path::new(file.path.as_ref()?), Seq::MAX),
        };
        let is_sent = layer.is_sent(&core.model.parts);
        let is_one_request = layer.size <= core.model.parts.first_bytes
            && core.runs.get(&layer.last).is_some_and(|run| run.alone || run.routine);
        let makes = |op: Seq| matches!(core.model.queue[&op].change, Change::MakeDirectory { .. });
        let hinders = |op: Seq| match self.origin.in_place() {
            // A bucket needs no directory to put things in.
            None => !makes(op),
            // A job's payload waits for its directory only if that need not wait for the old checkpoint to go.
            Some(_) if core.is_head() => makes(op) && core.model.prerequisites(op).all(makes),
            Some(_) => true,
        };
        let is_hindered =
            core.model.ops_over(path, before).any(hinders) || file.ops.first().is_some_and(|first| *first < before);
        let is_wanted =
            !is_sent && (layer.upload.is_some() || !is_one_request) && self.route(file, layer) == Route::Whole;
        (is_wanted && !is_hindered).then(|| file.diverted.as_ref().map_or(path, Path::new).into())
    }

    /// Sends what there is of a file whose place among the senders has been taken for this.
    pub(crate) async fn send_behind(self: Arc<Self>, file: FileId) {
        let sender = Sender(&self, file);
        let path = self.sendable(&self.core.lock(), file, false);
        let Some(path) = path else { return };
        let failure = self.send(&sender, &path).await.err().map(|error| Failure { error, at: Instant::now() });
        let mut core = self.core.lock();
        match failure.filter(|_| core.model.files.contains_key(&file)) {
            Some(failure) => {
                let message = core.describe(path.as_os_str(), &failure.error);
                // A closed file, like a change at the origin, is dealt with when its turn comes to land.
                let is_plain =
                    !matches!(failure.error, Error::Changed | Error::NotFound) && core.activity.contains_key(&file);
                if core.send_failures.insert(file, failure).is_none() && is_plain {
                    tracing::warn!("{message}");
                }
            }
            None => drop(core.send_failures.remove(&file)),
        }
    }

    /// Sends the payload of an op in a cut, as far as that can be done before its turn.
    pub(super) async fn send_ahead(self: Arc<Self>, op: Seq, is_swap: bool) -> Result<()> {
        let file = self.core.lock().model.queue.get(&op).and_then(|op| op.change.files().next());
        let Some(file) = file else { return Ok(()) };
        let sender = self.become_sender(file).await?;
        let path = {
            let core = self.core.lock();
            let is_ours =
                core.model.files.get(&file).and_then(|file| file.layers.front()).is_some_and(|layer| layer.last == op);
            self.sendable(&core, file, is_swap).filter(|_| is_ours)
        };
        let Some(path) = path else { return Ok(()) };
        match self.send(&sender, &path).await {
            Ok(()) | Err(Error::Changed | Error::NotFound) => Ok(()),
            Err(error) => {
                self.core.lock().fail(op, error.clone());
                Err(error)
            }
        }
    }

    /// Sends all that is left of a file's oldest layer.
    pub(super) async fn send_rest(self: &Arc<Self>, file: FileId, path: &Path) -> Result<()> {
        self.send(&self.become_sender(file).await?, path).await
    }

    pub(super) async fn wait_for_sender(&self, file: FileId) -> Result<()> {
        self.become_sender(file).await.map(drop)
    }

    async fn become_sender(&self, file: FileId) -> Result<Sender<'_>> {
        self.persist_calmly(|| {
            if self.core.lock().senders.insert(file) { Ok(Sender(self, file)) } else { Err(Stop::Busy) }
        })
        .await
    }

    /// Sends the parts that are whole, until there are none. All of a frozen layer's are.
    async fn send(self: &Arc<Self>, &Sender(_, file): &Sender<'_>, path: &Path) -> Result<()> {
        let oldest = |core: &Core| {
            let file = core.model.files.get(&file)?;
            let layer = file.layers.front()?;
            Some((layer.id, layer.upload.as_ref().map(|upload| upload.id.clone()), core.meta(file, layer)))
        };
        let Some((layer, upload, meta)) = oldest(&self.core.lock()) else { return Ok(()) };
        let upload = match upload {
            Some(upload) => upload,
            None => {
                let upload = self.origin.start_upload(path, &meta).await?;
                self.core.lock().record(Record::Upload { file, layer, upload: upload.clone(), meta })?;
                upload
            }
        };
        let (mut running, mut in_flight, mut outcome) = (FuturesUnordered::new(), Vec::new(), Ok(()));
        let (mut has_listed, mut follows) = (false, None);
        loop {
            // A job's writers are shared out among its files.
            let share = |writers: &Writers| writers.limit().div_ceil(self.core.lock().senders.len().max(1)) + 1;
            let (at_once, period) =
                self.writers.as_ref().map_or((PARTS_AT_ONCE, TOP_UP_PERIOD), |it| (share(it), 2 * TICK));
            while outcome.is_ok()
                && in_flight.len() < at_once
                && let Some(number) = self.take_part((file, layer), &in_flight, follows.take(), &mut has_listed)
            {
                in_flight.push(number);
                let part = self.send_part(file, layer, number, path, &upload);
                running.push(async move { (number, part.await) });
            }
            let Ok(next) = tokio::time::timeout(period, running.next()).await else { continue };
            let Some((number, sent)) = next else { return outcome };
            in_flight.retain(|other| *other != number);
            follows = Some(number);
            let mut core = self.core.lock();
            let Some(current) = core.model.layer(file, layer) else { continue };
            let is_unspoilt = current.sending.remove(&number);
            match sent {
                Ok(part) if is_unspoilt => {
                    outcome =
                        outcome.and(part.map_or(Ok(()), |part| Ok(core.record(Record::Part { file, layer, part })?)))
                }
                Err(error) if is_unspoilt => {
                    current.ready.insert(number);
                    current.is_resent = true;
                    outcome = outcome.and(Err(error));
                }
                _ => has_listed = false,
            }
            self.progress.notify_waiters();
            self.wake.notify_one();
        }
    }

    /// The next part to send. One that is `in_flight` waits, or the older bytes might arrive last.
    fn take_part(
        &self,
        (file, layer): (FileId, Seq),
        in_flight: &[u32],
        follows: Option<u32>,
        has_listed: &mut bool,
    ) -> Option<u32> {
        let mut core = self.core.lock();
        let (parts, is_bound) = (core.model.parts, core.model.files.get(&file).is_some_and(File::is_bound));
        let layer = core.model.layer(file, layer).filter(|_| is_bound)?;
        let count = parts.numbers(0..layer.size).end;
        let is_wanted = |number: &u32| {
            !in_flight.contains(number) && layer.upload.as_ref().is_some_and(|it| !it.parts.contains_key(number))
        };
        if layer.frozen && !std::mem::replace(has_listed, true) {
            layer.ready = (0..count).filter(is_wanted).collect();
        }
        // A job's file may lie on many nodes, so each writer starts in a stretch of its own and goes on from there.
        let stretch = || (u64::from((in_flight.len() as u32).reverse_bits()) * u64::from(count)) >> 32;
        let from = if self.writers.is_some() { follows.unwrap_or_else(|| stretch() as u32) } else { 0 };
        let number = layer.ready.range(from..).chain(layer.ready.range(..from)).copied().find(is_wanted)?;
        layer.ready.remove(&number);
        layer.sending.insert(number);
        Some(number)
    }

    /// `None` if the layer has gone.
    async fn send_part(
        self: &Arc<Self>,
        file: FileId,
        layer: Seq,
        number: u32,
        path: &Path,
        upload: &UploadId,
    ) -> Result<Option<PartId>> {
        let range = self.core.lock().model.parts.range(number);
        let _memory = self.take_memory(if self.writers.is_some() { 0 } else { range.end - range.start }).await;
        let plan = |core: &Core| {
            let file = core.model.files.get(&file)?;
            let layer = file.layers.front().filter(|it| it.id == layer)?;
            Some((
                core.reading(file, layer, range.start..range.end.min(layer.size)),
                layer.is_log(false),
                file.diverted.is_some(),
                layer.frozen && range.end >= layer.size,
            ))
        };
        let Some((reading, is_log, is_diverted, is_end)) = plan(&self.core.lock()) else { return Ok(None) };
        let (range, object) = (reading.range.clone(), self.object(layer));
        if let Some(hole) = upload.hole(number, range.clone()).filter(|_| !reading.has(|_| true)) {
            return Ok(Some(hole));
        }
        if let Some(base) = reading.base.clone().filter(|_| reading.is_unchanged() && !is_diverted) {
            let part = self
                .origin
                .copy_part(upload, number, range.start, base.path.as_ref(), &base.attr, range.clone())
                .await?;
            // Each refresh of a long log would push other things out of the cache.
            if !is_log {
                let mirror = self.mirror.clone();
                blocking(move || mirror.carry(base.path.as_ref(), &base.attr, object, range)).await;
            }
            return Ok(Some(part));
        }
        if reading.has(|piece| piece.parcel().is_some()) {
            let order =
                |plan| Order::PutPart { plan, upload: upload.clone(), number, path: path.into(), object, is_end };
            return Ok(Some(decode(self.send_by_member(&reading, order).await?)?.0));
        }
        let _memory = self.take_memory(if self.writers.is_some() { range.end - range.start } else { 0 }).await;
        let bytes = self.gather(reading).await?;
        let began = Instant::now();
        let (part, ()) = tokio::join!(
            self.origin.put_part(upload, number, range.start, bytes.clone()),
            self.offer(path, object, range.start, bytes, is_end)
        );
        let part = part?;
        self.core.lock().pace.note_sent(began, part.size);
        Ok(Some(part))
    }

    pub(crate) async fn gather(&self, reading: Reading) -> Result<Bytes> {
        let is_small = reading.range.end - reading.range.start <= 64 << 10
            || !reading.has(|piece| matches!(piece, Piece::Local(..)));
        let read = move || (reading.local_bytes(), reading);
        let (bytes, reading) = if is_small { read() } else { blocking(read).await };
        Ok(self.fill(&reading, bytes?).await?.into())
    }

    pub(crate) async fn offer(&self, path: &Path, object: ObjectId, offset: u64, bytes: Bytes, is_end: bool) {
        let (mirror, path) = (self.mirror.clone(), path.to_owned());
        blocking(move || mirror.store(&path, object, offset, &bytes, is_end)).await;
    }

    pub(super) fn object(&self, layer: Seq) -> ObjectId {
        ObjectId::of(&[self.instance.to_string().as_bytes(), &layer.to_le_bytes()])
    }

    pub(crate) async fn take_memory(&self, bytes: u64) -> Option<SemaphorePermit<'_>> {
        self.memory.acquire_many((bytes.min(MEMORY_BYTES_MAX) >> 10) as u32).await.ok()
    }

    pub(crate) async fn abort_unwanted(&self) {
        let unwanted = self.core.lock().model.unwanted.clone();
        for upload in unwanted {
            // Parts that we may not remove are left to the bucket's own rules.
            if !matches!(self.origin.abort_upload(&upload).await, Err(Error::Unavailable(_))) {
                let _ = self.core.lock().record(Record::Aborted { upload });
            }
        }
    }
}
