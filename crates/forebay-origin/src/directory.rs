//! A directory as an origin: NFS, Lustre, GPFS or any other mounted file system.

mod in_place;
mod lingering;
mod root;
mod scan;
mod sparse;
mod staging;
mod upload;
mod version;
mod writable;

use std::ffi::OsString;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::{self, BoxStream, StreamExt};
use rustix::fs::{Access, Advice, AtFlags};
use rustix::io::Errno;

use self::root::Root;
use self::scan::scan;
use self::version::Status;
pub(crate) use self::version::nonce_bytes;
use crate::{Attr, Entry, Error, Kind, Origin, Result, Traffic, blocking};

/// Long enough for an automounter.
const OPEN_TIMEOUT: Duration = Duration::from_secs(15);
/// The most that is read between two checks of the version. Each check may be a round trip.
const CHUNK_SIZE_MAX: u64 = 8 << 20;
/// Whoever asks for so little, or for a whole file at once, has no use for the kernel's read-ahead.
const EXACT_BYTES_MAX: usize = 256 << 10;

pub(crate) struct Directory {
    root: Arc<Root>,
    identity: String,
}

impl Directory {
    pub async fn open(path: &Path) -> Result<Self> {
        let typed = path.to_owned();
        let opening = blocking(move || {
            let opened = std::fs::canonicalize(&typed).and_then(|real| Ok((Root::new(&real)?, real)));
            let (root, real) = opened.map_err(|error| explain(&typed, &error))?;
            Ok(Self {
                root: Arc::new(root),
                identity: format!("file://{}", real.as_os_str().as_bytes().escape_ascii()),
            })
        });
        tokio::time::timeout(OPEN_TIMEOUT, opening).await.unwrap_or_else(|_| {
            Err(Error::Unavailable(format!("the origin {path:?} does not answer: check its file server")))
        })
    }

    /// Does one operation on `path`, on the blocking pool.
    async fn at<T: Send + 'static>(
        &self,
        path: &Path,
        operation: impl FnOnce(&Root, &Path) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (root, path) = (self.root.clone(), path.to_owned());
        root.meter.requests.add(1);
        blocking(move || operation(&root, &path)).await
    }
}

fn explain(path: &Path, error: &std::io::Error) -> Error {
    let errno = Errno::from_io_error(error).unwrap_or(Errno::INVAL);
    let problem = match errno {
        Errno::NOENT => "does not exist: check the path, and that its file system is mounted on this node".into(),
        Errno::NOTDIR => "is not a directory: give the directory that holds the files".into(),
        Errno::ACCESS => "may not be entered by this user: check its permissions and those above it".into(),
        _ => format!("cannot be opened: {error}"),
    };
    Error::refused(errno, format!("the origin {path:?} {problem}"))
}

#[async_trait]
impl Origin for Directory {
    fn identity(&self) -> &str {
        &self.identity
    }

    async fn stat(&self, path: &Path, expected: Option<Kind>) -> Result<Attr> {
        let look = move |root: &Root, path: &Path| match root.look(path, expected) {
            Err(Errno::NOENT) if root.is_behind_symlink(path) => Err(Error::Changed),
            Err(errno) => Err(errno.into()),
            Ok((status, opened)) => {
                if let Some(file) = opened.filter(|_| status.kind() == Kind::File) {
                    root.lingering.keep(path, status, file.into());
                }
                Ok(root.describe(&status))
            }
        };
        self.at(path, look).await
    }

    fn list(&self, directory: &Path) -> BoxStream<'static, Result<Vec<Entry>>> {
        scan(&self.root, directory, |root, directory, name| {
            match Status::of(directory, &name, AtFlags::STATX_FORCE_SYNC) {
                Ok(status) => Ok(Some(Entry { name, attr: root.describe(&status) })),
                Err(Errno::NOENT | Errno::STALE) => Ok(None),
                Err(errno) => Err(errno.into()),
            }
        })
    }

    fn names_without_xattrs(&self, directory: &Path) -> BoxStream<'static, Result<Vec<OsString>>> {
        scan(&self.root, directory, |_, directory, name| {
            let is_label = |xattr: &OsString| xattr.as_bytes().starts_with(b"security.");
            Ok(in_place::xattr_names(directory, &name).is_ok_and(|all| all.iter().all(is_label)).then_some(name))
        })
    }

    fn read(&self, path: &Path, attr: &Attr, range: Range<u64>) -> BoxStream<'static, Result<Bytes>> {
        let range = range.start..range.end.min(attr.size);
        let reading = Reading { root: self.root.clone(), path: path.to_owned(), attr: attr.clone(), range, file: None };
        stream::try_unfold(reading, |mut reading| async {
            if reading.range.is_empty() {
                return Ok(None);
            }
            blocking(move || Ok(Some((reading.next_chunk().map_err(Error::gone_is_changed)?, reading)))).await
        })
        .boxed()
    }

    async fn read_link(&self, path: &Path) -> Result<PathBuf> {
        self.at(path, |root, path| Ok(root.read_link(path)?)).await
    }

    async fn access(&self, path: &Path, access: Access) -> Result<()> {
        self.at(path, move |root, path| {
            let place = root.place(path)?;
            if place.status(AtFlags::STATX_DONT_SYNC)?.kind() != Kind::Symlink {
                rustix::fs::accessat(place.parent(), place.name, access, AtFlags::EACCESS)?;
            }
            Ok(())
        })
        .await
    }

    fn traffic(&self) -> Traffic {
        self.root.meter.traffic()
    }

    fn let_files_linger(&self) {
        self.root.lingering.is_allowed.store(true, Relaxed);
    }
}

struct Reading {
    root: Arc<Root>,
    path: PathBuf,
    attr: Attr,
    range: Range<u64>,
    file: Option<Arc<OwnedFd>>,
}

impl Reading {
    fn next_chunk(&mut self) -> Result<Bytes> {
        self.root.meter.requests.add(1);
        let file = match self.file.take().or_else(|| self.root.lingering.find(&self.path, &self.attr.version)) {
            Some(file) => file,
            None => self.root.open_file(&self.path)?.into(),
        };
        let length = (self.range.end - self.range.start).min(CHUNK_SIZE_MAX) as usize;
        let is_exact = length <= EXACT_BYTES_MAX || self.attr.size == length as u64;
        // Only speed is at stake.
        let _ = rustix::fs::fadvise(&file, 0, None, if is_exact { Advice::Random } else { Advice::Normal });
        let mut chunk = Vec::with_capacity(length);
        let mut outcome = Ok(1);
        while chunk.len() < length && matches!(outcome, Ok(1..) | Err(Errno::INTR)) {
            let offset = self.range.start + chunk.len() as u64;
            outcome = rustix::io::pread(&file, rustix::buffer::spare_capacity(&mut chunk), offset);
        }
        chunk.truncate(length);
        // A change of any kind moves ctime, so if the version holds now, it held throughout.
        match Status::of(file.as_fd(), "", AtFlags::STATX_FORCE_SYNC) {
            Ok(status) if status.is(&self.attr.version) => {
                outcome?;
                // Pages that were read while the version was unsettled may be another's.
                if self.attr.is_settled() {
                    self.root.lingering.keep(&self.path, status, file.clone());
                }
            }
            Ok(_) | Err(Errno::STALE) => return Err(Error::Changed),
            Err(errno) => return Err(errno.into()),
        }
        if chunk.len() < length {
            return Err(Error::Changed);
        }
        self.root.meter.bytes_in.add(length);
        self.range.start += length as u64;
        // Closing may be a round trip too, so it happens here and not on the caller's thread.
        self.file = (!self.range.is_empty()).then_some(file);
        Ok(chunk.into())
    }
}
