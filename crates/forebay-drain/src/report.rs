//! How the drain is getting on: for users, and for holding writers to a deadline.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::time::{Duration, SystemTime};

use forebay_origin::Error;
use tokio::time::Instant;

use crate::Drain;
use crate::core::{Attempt, Core, Failure, Stop};
use crate::model::{Model, Seq};

/// A longer pause between writes ends a burst.
const BURST_GAP: Duration = Duration::from_secs(1);
const BURSTS_MAX: usize = 10;
/// Less is a log's chatter, and is listed only until the next burst.
const NOTABLE_BURST_BYTES: u64 = 64 << 10;
const ERRORS_MAX: usize = 20;
/// The speed assumed until one has been measured.
const CAUTIOUS_BYTES_PER_SECOND: f64 = 1e6;
const WINDOW_BYTES_MIN: u64 = 8 << 20;
/// The share of the time left that the drain is planned to take.
const DEADLINE_SHARE: f64 = 0.7;

/// What the origin has yet to be given.
#[derive(Clone, Debug, Default)]
pub struct Report {
    /// Written, and not yet visible at the origin.
    pub pending_bytes: u64,
    /// Those of them that have not been sent either.
    pub unsent_bytes: u64,
    /// Changes in the queue, and open files with changes.
    pub pending_changes: u64,
    /// The latest bursts, oldest first.
    pub bursts: Vec<Burst>,
    /// What is failing, and the conflicts so far.
    pub errors: Vec<String>,
}

/// Writes with no long pause between them.
#[derive(Clone, Debug)]
pub struct Burst {
    /// When it began.
    pub started: SystemTime,
    /// Its size.
    pub bytes: u64,
    /// From its first write until its last write, `fsync` or `close` returned.
    pub blocked: Duration,
    /// From its first write until the origin had it all.
    pub landed: Option<Duration>,
    began: Instant,
    last: Seq,
}

#[derive(Default)]
pub(crate) struct Bursts(VecDeque<Burst>);

impl Bursts {
    /// Notes a write that `began` then and has just returned.
    pub fn note(&mut self, began: Instant, bytes: u64, last: Seq) {
        if self.current(began).is_none() {
            self.0.pop_back_if(|burst| burst.bytes < NOTABLE_BURST_BYTES && burst.landed.is_some());
            if self.0.len() == BURSTS_MAX {
                self.0.pop_front();
            }
            self.0.push_back(Burst {
                started: SystemTime::now(),
                bytes: 0,
                blocked: Duration::ZERO,
                landed: None,
                began,
                last,
            });
        }
        if let Some(burst) = self.current(began) {
            *burst = Burst { bytes: burst.bytes + bytes, blocked: burst.began.elapsed(), landed: None, last, ..*burst };
        }
    }

    /// Notes a wait that `began` then and has just ended.
    pub fn extend(&mut self, began: Instant) {
        if let Some(burst) = self.current(began) {
            burst.blocked = burst.began.elapsed();
        }
    }

    /// Whether the latest burst began less than `age` ago.
    pub fn is_young(&self, age: Duration) -> bool {
        self.0.back().is_some_and(|burst| burst.began.elapsed() < age)
    }

    /// Whether a job's members are writing, as far as their deliveries tell.
    pub fn is_being_delivered(&self, model: &Model) -> bool {
        !model.job.writing.is_empty()
            && self.0.back().is_some_and(|burst| burst.began.elapsed() < burst.blocked + BURST_GAP)
    }

    fn current(&mut self, at: Instant) -> Option<&mut Burst> {
        self.0.back_mut().filter(|burst| at < burst.began + burst.blocked + BURST_GAP)
    }
}

/// How fast the origin takes things, weighted to the recent past.
#[derive(Default)]
pub(crate) struct Pace {
    pub unsent_bytes: u64,
    sent_bytes: f64,
    sending_seconds: f64,
    counted: Option<Instant>,
    seconds_per_change: f64,
}

impl Pace {
    /// Notes a transfer that `began` then and has just ended. Time that it shared with others counts once.
    pub fn note_sent(&mut self, began: Instant, bytes: u64) {
        self.sending_seconds +=
            self.counted.replace(Instant::now()).map_or(began, |counted| counted.max(began)).elapsed().as_secs_f64();
        self.sent_bytes += bytes as f64;
        self.unsent_bytes = self.unsent_bytes.saturating_sub(bytes);
        if self.sending_seconds > 20.0 {
            (self.sent_bytes, self.sending_seconds) = (self.sent_bytes / 2.0, self.sending_seconds / 2.0);
        }
    }

    pub fn note_landed(&mut self, changes: usize, took: Duration) {
        self.seconds_per_change += (took.as_secs_f64() / changes.max(1) as f64 - self.seconds_per_change) / 4.0;
    }

    /// How much to have on its way: enough to fill the link, and no more.
    pub fn window_bytes(&self) -> u64 {
        (self.bytes_per_second() as u64).max(WINDOW_BYTES_MIN)
    }

    pub fn measured(&self) -> Option<f64> {
        (self.sending_seconds > 0.0).then(|| self.sent_bytes / self.sending_seconds)
    }

    /// Goes by a speed that was measured elsewhere.
    pub fn assume(&mut self, bytes_per_second: f64) {
        (self.sent_bytes, self.sending_seconds) = (bytes_per_second, 1.0);
    }

    fn bytes_per_second(&self) -> f64 {
        self.measured().unwrap_or(CAUTIOUS_BYTES_PER_SECOND)
    }

    fn seconds_needed(&self, changes: usize) -> f64 {
        self.unsent_bytes as f64 / self.bytes_per_second() + changes as f64 * self.seconds_per_change
    }
}

impl Core {
    /// Refuses a write while what is waiting could not drain by the deadline.
    pub(crate) fn hold_to_deadline(&self, deadline: Option<SystemTime>) -> Attempt<()> {
        let Some(deadline) = deadline else { return Ok(()) };
        let left = deadline.duration_since(SystemTime::now()).unwrap_or_default().as_secs_f64();
        // Each open file must be able to fill a part, or nothing would move.
        let least_bytes = (self.activity.len() as u64 + 1) * self.model.parts.first_bytes;
        let is_little = self.pace.unsent_bytes < least_bytes && self.model.queue.is_empty();
        if is_little || self.pace.seconds_needed(self.model.queue.len()) < left * DEADLINE_SHARE {
            Ok(())
        } else {
            Err(Stop::Full)
        }
    }

    /// Brings the running totals up to date, and returns the bytes that are pending.
    pub(crate) fn take_stock(&mut self) -> u64 {
        let is_depot = matches!(self.model.job.role, crate::model::Role::Depot { .. });
        let layers =
            || self.model.files.values().filter(|file| file.is_bound() || is_depot).flat_map(|file| &file.layers);
        self.pace.unsent_bytes = self.buffered_bytes + layers().map(|layer| layer.unsent_bytes()).sum::<u64>();
        let oldest =
            layers().filter_map(|layer| layer.first).chain(self.buffers.values().map(|buffer| buffer.first)).min();
        for burst in self.bursts.0.iter_mut().filter(|burst| oldest.is_none_or(|oldest| burst.last < oldest)) {
            burst.landed.get_or_insert(burst.began.elapsed());
        }
        self.buffered_bytes + layers().map(|layer| layer.extents.bytes).sum::<u64>()
    }

    pub(crate) fn failures(&self) -> impl Iterator<Item = (&OsStr, &Failure)> {
        let of_ops = self.failing.iter().filter_map(|op| {
            Some((self.model.queue.get(op)?.change.path().as_os_str(), self.runs.get(op)?.failure.as_ref()?))
        });
        of_ops.chain(
            self.send_failures
                .iter()
                .filter_map(|(file, failure)| Some((self.model.files.get(file)?.path.as_deref()?, failure))),
        )
    }

    pub(crate) fn errors(&self) -> Vec<String> {
        let failures = self
            .stoppage()
            .into_iter()
            .chain(self.failures().map(|(path, failure)| self.describe(path, &failure.error)));
        let mut errors: Vec<_> =
            failures.chain(self.conflicts.iter().rev().map(|it| it.message.clone())).take(ERRORS_MAX).collect();
        errors.dedup();
        errors
    }

    pub(crate) fn pending_changes(&self) -> u64 {
        let open = self.activity.keys().filter(|id| self.model.files.get(id).is_some_and(|file| file.path.is_some()));
        (self.model.queue.len() + open.count()) as u64
    }

    pub(crate) fn first_failure(&self, ops: impl IntoIterator<Item = Seq>) -> Option<Error> {
        ops.into_iter().find_map(|op| Some(self.runs.get(&op)?.failure.as_ref()?.error.clone()))
    }

    pub(crate) fn explain(&self, op: Seq) -> Option<String> {
        Some(self.describe(self.model.queue.get(&op)?.change.path().as_os_str(), &self.first_failure([op])?))
    }

    pub(crate) fn describe(&self, path: &OsStr, error: &Error) -> String {
        let place = self.journal.as_ref().map_or_default(|journal| journal.location().display().to_string());
        let place = if self.is_head() { "the journals of the nodes that wrote them".into() } else { place };
        format!("{path:?} has not reached the origin: {error}. Its bytes are kept in {place}")
    }
}

impl Drain {
    /// What the origin has yet to be given.
    pub fn report(&self) -> Report {
        let mut core = self.core.lock();
        let pending_bytes = core.take_stock();
        Report {
            pending_bytes,
            unsent_bytes: core.pace.unsent_bytes,
            pending_changes: core.pending_changes(),
            bursts: core.bursts.0.iter().cloned().collect(),
            errors: core.errors(),
        }
    }
}
