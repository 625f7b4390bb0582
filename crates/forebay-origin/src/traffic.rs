//! Counts what is asked of a store.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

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
    retries: Counter,
}

impl Meter {
    pub fn traffic(&self) -> Traffic {
        Traffic {
            requests: self.requests.0.load(Relaxed),
            bytes_in: self.bytes_in.0.load(Relaxed),
            bytes_out: self.bytes_out.0.load(Relaxed),
            retries: self.retries.0.load(Relaxed),
            retrying: None,
        }
    }
}
