//! When to ask, how long to wait for an answer, and when to ask again.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use super::failure::Remedy;
use super::{Failure, Link, Pace};
use crate::OriginOptions;
use crate::credentials::Signer;

const PAUSE_FIRST: Duration = Duration::from_millis(50);
const RETRY_TIME_OPENING: Duration = Duration::from_secs(2);
/// Stands for "no limit" where an instant is needed.
const DAY: Duration = Duration::from_secs(86_400);

/// One request's run of failures.
pub(super) struct Retry {
    link: Arc<Link>,
    stalls: u32,
    failures: u32,
    failing_since: Option<Instant>,
    pause: Duration,
    has_renewed: bool,
}

impl Retry {
    pub fn new(link: &Arc<Link>) -> Self {
        Self { link: link.clone(), stalls: 0, failures: 0, failing_since: None, pause: PAUSE_FIRST, has_renewed: false }
    }

    /// Waits until the try that `started` then should be repeated, or gives its failure back.
    pub async fn after(
        &mut self,
        failure: Failure,
        started: Instant,
        signer: Option<&dyn Signer>,
    ) -> Result<(), Failure> {
        match (failure.remedy, signer) {
            (Remedy::Renew, Some(signer)) if !self.has_renewed => {
                self.has_renewed = true;
                signer.distrust(started);
                self.link.meter.retries.add(1);
                return Ok(());
            }
            (Remedy::None | Remedy::Renew, _) => return Err(failure),
            (Remedy::Reissue, _) => self.stalls += 1,
            (Remedy::Wait, _) => {}
        }
        let (options, meter) = (&self.link.options, &self.link.meter);
        meter.note_failure(failure.error.to_string(), self.failing_since.is_none());
        self.failing_since.get_or_insert_with(Instant::now);
        let left = self.time_left();
        self.failures = self.failures.saturating_add(1);
        if left.is_zero() || options.retry_attempts.is_some_and(|attempts| self.failures >= attempts.get()) {
            return Err(failure);
        }
        meter.retries.add(1);
        if failure.remedy == Remedy::Wait {
            let pause = self.pause.min(options.retry_sleep_max).min(DAY);
            self.pause = pause.mul_f64(options.retry_multiplier.min(1e6));
            sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0).min(left)).await;
        }
        Ok(())
    }

    fn time_left(&self) -> Duration {
        let allowed =
            if self.link.is_opening.load(Relaxed) { Some(RETRY_TIME_OPENING) } else { self.link.options.retry_time };
        allowed.zip(self.failing_since).map_or(DAY, |(allowed, since)| allowed.saturating_sub(since.elapsed()))
    }

    /// The silence that counts as a stall. It doubles with each one, so that a slow store is waited for in the end.
    pub fn silence(&self, pace: Pace) -> Duration {
        let first = self.link.latency.silence(&self.link.options, pace);
        let doubled = first.saturating_mul(1 << self.stalls.min(20)).min(self.time_left()).max(first);
        doubled.min(self.link.options.stall_timeout_max).clamp(Duration::from_millis(1), DAY)
    }

    /// Bytes arrived, so the next failure is a first one.
    pub fn note_progress(&mut self) {
        if self.failing_since.is_some() || self.has_renewed {
            let stalls = self.stalls;
            *self = Self::new(&self.link);
            self.stalls = stalls;
        }
    }
}

impl Drop for Retry {
    fn drop(&mut self) {
        if self.failing_since.is_some() {
            self.link.meter.note_end_of_failure();
        }
    }
}

/// How slowly the store has answered of late.
#[derive(Default)]
pub(super) struct Latency(Mutex<Samples>);

#[derive(Default)]
struct Samples {
    count: u64,
    /// The slowest answer, fading by half over 70 others: near the 99th percentile.
    slowest: Duration,
}

impl Latency {
    const SAMPLES_MIN: u64 = 8;

    pub fn record(&self, latency: Duration) {
        let mut samples = self.0.lock();
        samples.count += 1;
        samples.slowest = latency.max(samples.slowest - samples.slowest / 100);
    }

    /// The silence that counts as a request's first stall.
    fn silence(&self, options: &OriginOptions, pace: Pace) -> Duration {
        let samples = self.0.lock();
        let usual = samples.slowest * 4;
        match pace {
            Pace::Prompt if samples.count >= Self::SAMPLES_MIN => usual.max(options.stall_timeout_min),
            Pace::Prompt | Pace::Steady => usual.max(options.stall_timeout_initial),
            Pace::Working => usual.max(options.stall_timeout_initial).saturating_mul(15),
        }
    }
}

/// A limit on units a second.
pub(super) struct Rate {
    per_second: f64,
    /// When all that was admitted has been paid for.
    paid: Mutex<Instant>,
}

impl Rate {
    /// How much unused time is made up for.
    const BURST: Duration = Duration::from_millis(100);

    pub fn new(per_second: f64) -> Self {
        Self { per_second, paid: Mutex::new(Instant::now()) }
    }

    pub async fn admit(&self, units: usize) {
        let turn = {
            let mut paid = self.paid.lock();
            let turn = (*paid).max(Instant::now() - Self::BURST);
            *paid = turn + Duration::from_secs_f64(units as f64 / self.per_second);
            turn
        };
        if turn > Instant::now() {
            sleep_until(turn).await;
        }
    }
}
