//! Counts what is asked of a store.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

/// Totals since an origin was opened.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// HTTP requests, repeats included; on a directory, operations.
    pub requests: u64,
    /// Bytes of files received.
    pub bytes_in: u64,
    /// Bytes of files sent.
    pub bytes_out: u64,
    /// Requests that were made again after a failure or a stall.
    pub retries: u64,
    /// The last passing failure, for as long as any request is being retried.
    pub retrying: Option<String>,
}

#[derive(Debug, Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, count: usize) {
        self.0.fetch_add(count as u64, Relaxed);
    }
}

/// The live counters behind [`Traffic`].
#[derive(Debug, Default)]
pub(crate) struct Meter {
    pub requests: Counter,
    pub bytes_in: Counter,
    pub bytes_out: Counter,
    pub retries: Counter,
    /// How many requests are being retried, and the last failure of any.
    failing: Mutex<(usize, String)>,
}

impl Meter {
    pub fn note_failure(&self, message: String, is_first: bool) {
        let mut failing = self.failing.lock();
        *failing = (failing.0 + usize::from(is_first), message);
    }

    pub fn note_end_of_failure(&self) {
        self.failing.lock().0 -= 1;
    }

    pub fn traffic(&self) -> Traffic {
        let (failing, message) = &*self.failing.lock();
        Traffic {
            requests: self.requests.0.load(Relaxed),
            bytes_in: self.bytes_in.0.load(Relaxed),
            bytes_out: self.bytes_out.0.load(Relaxed),
            retries: self.retries.0.load(Relaxed),
            retrying: (*failing > 0).then(|| message.clone()),
        }
    }
}
