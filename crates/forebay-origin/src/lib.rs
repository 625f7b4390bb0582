//! The slow store behind the cache: a directory, or a bucket on S3, GCS or Azure.
//!
//! Every path is relative to the origin's root, which is the empty path. Names are bytes.

mod attr;
mod azure;
mod bucket;
mod buckets;
mod credentials;
mod directory;
mod error;
mod file_system;
mod gcs;
mod http;
mod in_place;
mod location;
mod options;
mod s3;
mod stored;
#[cfg(feature = "testing")]
pub mod testing;
mod time;
mod traffic;
mod writable;
mod xml;

use std::ffi::{OsStr, OsString};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;

pub use attr::{Attr, Entry, Kind, Ownership, Version};
pub use error::{Error, Result};
pub use file_system::{FileSystem, Medium};
pub use gcs::google_machine_type;
pub use in_place::InPlace;
pub use location::{Cloud, EVERY_BUCKET, Location};
pub use options::{Environment, OriginOptions};
pub use time::past_second;
pub use traffic::Traffic;
pub use writable::{Expect, Meta, PartId, PartLimits, Space, Stamp, UploadId, Writable};

/// Connects to an origin, and checks that it exists and that the credentials work.
///
/// It answers within seconds. An error is one line with the cause and the cure, never [`Error::NotFound`].
pub async fn open(location: &Location, options: &OriginOptions) -> Result<Arc<dyn Origin>> {
    match location {
        Location::Directory(path) => Ok(Arc::new(directory::Directory::open(path).await?)),
        Location::Bucket { cloud: Cloud::Gcs, bucket, prefix } if bucket == EVERY_BUCKET => {
            Ok(Arc::new(buckets::Buckets::new(location, prefix, options)?))
        }
        Location::Bucket { cloud, bucket, prefix } => {
            Ok(Arc::new(bucket::Bucket::open(*cloud, bucket, prefix, options).await?))
        }
    }
}

/// Starts the names that hold unfinished uploads. They are left out of listings and look-ups at any depth.
const STAGING: &str = ".forebay-staging";

fn is_staging(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(STAGING.as_bytes())
}

fn reserved_name() -> Error {
    let message = format!("names that start with {STAGING} are reserved, as are . and ..: choose another");
    Error::refused(rustix::io::Errno::INVAL, message)
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|error| Err(Error::Unavailable(error.to_string())))
}

/// A store of files. Its methods that change them are those of [`Writable`].
#[async_trait]
pub trait Origin: Writable {
    /// Tells this origin from every other, the same way in every process. Holds no secret.
    fn identity(&self) -> &str;

    /// What is at `path` now, past any cache between here and the store. Symlinks are not followed:
    /// a path through one is [`Error::Changed`], since the caller took that for a directory.
    ///
    /// If it is still of the `expected` kind, a bucket answers in one request.
    async fn stat(&self, path: &Path, expected: Option<Kind>) -> Result<Attr>;

    /// The entries of a directory, a page at a time, in any order and each name once.
    fn list(&self, directory: &Path) -> BoxStream<'static, Result<Vec<Entry>>>;

    /// The whole listings of those directories, at or under `directory`, that one request shows. There may be none.
    async fn survey(&self, _directory: &Path) -> Result<Vec<(PathBuf, Vec<Entry>)>> {
        Ok(Vec::new())
    }

    /// Exactly the bytes `range` of the file that `attr` describes, in order, as they arrive.
    ///
    /// No byte of another version is ever yielded: the stream ends with [`Error::Changed`] instead.
    fn read(&self, path: &Path, attr: &Attr, range: Range<u64>) -> BoxStream<'static, Result<Bytes>>;

    /// Where a symlink points.
    async fn read_link(&self, path: &Path) -> Result<PathBuf>;

    /// Whether this process may use `path` in the ways given. A bucket decides only when it is asked to act.
    async fn access(&self, path: &Path, access: rustix::fs::Access) -> Result<()>;

    /// Those names in a directory that have no extended attributes, security labels aside. It may leave any out.
    fn names_without_xattrs(&self, _directory: &Path) -> BoxStream<'static, Result<Vec<OsString>>> {
        Box::pin(futures::stream::empty())
    }

    /// What has been asked of the store so far, and whether it is in trouble now.
    fn traffic(&self) -> Traffic;

    /// Lets a directory's files stay open for a moment after use. The caller vouches that names are removed through it.
    fn let_files_linger(&self) {}

    /// Changes whether a bucket's prefix with no marker object is a directory.
    fn set_implicit_dirs(&self, _is_on: bool) {}

    /// Changes [`OriginOptions::confirm_listings`].
    fn set_confirm_listings(&self, _is_on: bool) {}
}
