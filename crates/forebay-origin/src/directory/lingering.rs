//! Keeps files open for a moment, so that a check of a version and the reads that follow it share one `open`.
//!
//! On a network file system an `open` and a `close` are round trips, and each descriptor reads ahead for itself.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::version::Status;
use crate::Version;

/// A file is closed between one and two of these after its last use.
const PERIOD: Duration = Duration::from_millis(20);
/// Another closes the one that has been unused longest.
const FILES_MAX: usize = 64;

struct Kept {
    path: PathBuf,
    status: Status,
    file: Arc<OwnedFd>,
    used: Instant,
}

#[derive(Default)]
struct Files {
    /// The last used is last.
    kept: VecDeque<Kept>,
    has_closer: bool,
}

#[derive(Default)]
pub(super) struct Lingering {
    pub is_allowed: AtomicBool,
    files: Arc<Mutex<Files>>,
}

impl Lingering {
    /// Keeps a file that has just been seen to have `status`. Blocks.
    pub fn keep(&self, path: &Path, status: Status, file: Arc<OwnedFd>) {
        // Another's change might not show in the status, and only a new `open` would then drop the kernel's pages.
        if status.is_recent() || !self.is_allowed.load(Relaxed) {
            return;
        }
        let mut files = self.files.lock();
        let same = files.kept.iter().position(|kept| kept.path == path);
        let _displaced = same.or((files.kept.len() == FILES_MAX).then_some(0)).and_then(|at| files.kept.remove(at));
        files.kept.push_back(Kept { path: path.into(), status, file, used: Instant::now() });
        if !std::mem::replace(&mut files.has_closer, true) {
            tokio::spawn(close_unused(Arc::downgrade(&self.files)));
        }
        // Closing may be a round trip.
        drop(files);
    }

    /// The open file that had `version` at `path`.
    pub fn find(&self, path: &Path, version: &Version) -> Option<Arc<OwnedFd>> {
        let files = self.files.lock();
        files.kept.iter().rfind(|kept| kept.path == path && kept.status.is(version)).map(|kept| kept.file.clone())
    }

    /// Closes them all, before a name goes. NFS would leave a hidden name in place of an open file's. Blocks.
    pub fn close(&self) {
        let kept = std::mem::take(&mut self.files.lock().kept);
        drop(kept);
    }
}

async fn close_unused(files: Weak<Mutex<Files>>) {
    let mut has_more = true;
    while has_more {
        tokio::time::sleep(PERIOD).await;
        let Some(files) = files.upgrade() else { return };
        let mut files = files.lock();
        let count = files.kept.partition_point(|kept| kept.used.elapsed() >= PERIOD);
        let unused: Vec<_> = files.kept.drain(..count).collect();
        has_more = !files.kept.is_empty();
        files.has_closer = has_more;
        tokio::task::spawn_blocking(move || drop(unused));
    }
}
