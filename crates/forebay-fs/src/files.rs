//! Opening and reading files.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use forebay_cache::CachedFile;
use forebay_origin::Error;
use rustix::fs::Access;

use crate::{Errno, Fs, Handle, Kind, NodeId, Result};

/// How the kernel should treat what has been opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Opened {
    /// What to call it by.
    pub handle: Handle,
    /// Whether what the kernel has cached of it is still good.
    pub keep_cache: bool,
    /// Whether the kernel may cache it at all.
    pub use_cache: bool,
}

impl Fs {
    /// Whether an open has nothing to check or to record, so that the kernel need not report it.
    pub fn skips_opens(&self) -> bool {
        self.options.read_only && self.catalog.options().ttl == Duration::MAX
    }

    /// Opens a file to read. `ESTALE` if it has been replaced, upon which the kernel looks its name up again.
    pub async fn open(&self, id: NodeId) -> Result<Opened> {
        let (listed, readable) = self.nodes.lock().get(id).map(|node| (node.listed.is_some(), node.readable))?;
        if listed {
            let path = self.path(id)?;
            let known = self.catalog.stat(&path, Some(Kind::File)).await;
            let attr = known.map_err(|error| self.complaints.errno(&path, &error))?.attr;
            let mut nodes = self.nodes.lock();
            let node = nodes.get(id)?;
            if attr.is_none_or(|attr| attr.version != node.attr.version) {
                return Err(Errno::STALE);
            }
        }
        if !readable {
            self.access(id, Access::READ_OK).await?;
        }
        let mut nodes = self.nodes.lock();
        let node = nodes.get(id)?;
        node.readable = true;
        Ok(Opened { handle: Handle(0), keep_cache: !std::mem::take(&mut node.pages_doubtful), use_cache: true })
    }

    /// Up to `length` bytes from `offset`; fewer only at the end of the file.
    pub async fn read(&self, node: NodeId, offset: u64, length: usize) -> Result<Bytes> {
        let file = self.cached_file(node)?;
        self.cache.read(&file, offset, length).await.map_err(|error| {
            if error == Error::Changed {
                self.distrust(&file.path);
            }
            self.complaints.errno(&file.path, &error)
        })
    }

    fn cached_file(&self, id: NodeId) -> Result<Arc<CachedFile>> {
        let (path, attr) = match self.nodes.lock().get(id)? {
            crate::nodes::Node { file: Some(file), .. } => return Ok(file.clone()),
            node => (node.path().to_owned(), node.attr.clone()),
        };
        let file = self.cache.file(&path, &attr);
        self.sweeper.note(&file);
        let mut nodes = self.nodes.lock();
        let node = nodes.get(id)?;
        Ok(if node.attr.version == attr.version { node.file.get_or_insert(file).clone() } else { file })
    }
}
