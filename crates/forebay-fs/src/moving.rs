//! The names that are being renamed or removed. For that long, the origin may be ahead of the nodes.

use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use tokio::sync::Notify;

#[derive(Default)]
pub(crate) struct Moving {
    paths: Mutex<Vec<PathBuf>>,
    ended: Notify,
}

/// Counts a name as moving for as long as it lives.
pub(crate) struct Move<'a>(&'a Moving, PathBuf);

impl Moving {
    pub fn begin(&self, path: &Path) -> Move<'_> {
        self.paths.lock().push(path.into());
        Move(self, path.into())
    }

    /// Whether this very name is moving.
    pub fn has(&self, path: &Path) -> bool {
        self.paths.lock().iter().any(|moving| moving == path)
    }

    /// Whether this name is moving, or a directory above it.
    pub fn covers(&self, path: &Path) -> bool {
        self.paths.lock().iter().any(|moving| path.starts_with(moving))
    }

    pub async fn wait(&self, path: &Path) {
        loop {
            let ended = self.ended.notified();
            if !self.covers(path) {
                return;
            }
            ended.await;
        }
    }
}

impl Drop for Move<'_> {
    fn drop(&mut self) {
        let mut paths = self.0.paths.lock();
        if let Some(index) = paths.iter().position(|path| *path == self.1) {
            paths.swap_remove(index);
        }
        self.0.ended.notify_waiters();
    }
}
