//! The slow store behind the cache: a directory, or a bucket on S3, GCS or Azure.
//!
//! Every path is relative to the origin's root, which is the empty path. Names are bytes.

mod attr;
mod error;

use std::ops::Range;
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;

pub use attr::{Attr, Entry, Kind, Ownership, Version};
pub use error::{Error, Result};

/// A store that files are read from.
#[async_trait]
pub trait Origin: Send + Sync + 'static {
    /// Tells this origin from every other, the same way in every process. Holds no secret.
    fn identity(&self) -> &str;

    /// What is at `path` now, past any cache between here and the store. Symlinks are not followed.
    ///
    /// If it is still of the `expected` kind, a bucket answers in one request.
    async fn stat(&self, path: &Path, expected: Option<Kind>) -> Result<Attr>;

    /// The entries of a directory, a page at a time, in any order and each name once.
    fn list(&self, directory: &Path) -> BoxStream<'static, Result<Vec<Entry>>>;

    /// Exactly the bytes `range` of the file that `attr` describes, in order, as they arrive.
    ///
    /// No byte of another version is ever yielded: the stream ends with [`Error::Changed`] instead.
    fn read(&self, path: &Path, attr: &Attr, range: Range<u64>) -> BoxStream<'static, Result<Bytes>>;

    /// Where a symlink points.
    async fn read_link(&self, path: &Path) -> Result<PathBuf>;

    /// Whether this process may use `path` in the ways given. A bucket decides only when it is asked to act.
    async fn access(&self, path: &Path, access: rustix::fs::Access) -> Result<()>;
}
