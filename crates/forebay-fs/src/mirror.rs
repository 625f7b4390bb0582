//! Keeps the cache and the catalog in step with what the job does to the origin.

use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use forebay_cache::{BLOCK_BYTES, Cache, CachedFile, Catalog};
use forebay_drain::{Content, Lineage, Mirror};
use forebay_origin::{Attr, Origin, Result};
use forebay_tier::ObjectId;
use futures::StreamExt;
use rustix::fs::{Mode, OFlags};

use crate::Errno;

/// The most files of a renamed directory whose cached bytes are carried over.
const CARRIED_FILES_MAX: usize = 20_000;

/// An origin's caches, as its drain needs them.
#[derive(Clone)]
pub struct CacheMirror {
    /// The origin.
    pub origin: Arc<dyn Origin>,
    /// The bytes.
    pub cache: Arc<Cache>,
    /// The names.
    pub catalog: Arc<Catalog>,
}

struct Cached(Arc<Cache>, Arc<CachedFile>);

#[async_trait]
impl Content for Cached {
    async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        self.0.read(&self.1, range.start, (range.end - range.start) as usize).await
    }
}

struct Open(Arc<File>);

#[async_trait]
impl Content for Open {
    async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        Ok(crate::direct::read(self.0.clone(), range.start, (range.end - range.start) as usize).await?)
    }
}

#[async_trait]
impl Mirror for CacheMirror {
    fn version(&self, path: &Path, attr: &Attr) -> Arc<dyn Content> {
        Arc::new(Cached(self.cache.clone(), self.cache.file(path, attr)))
    }

    /// A directory keeps a file for whoever has it open. A bucket's has to be cached, and may be evicted.
    async fn rescue(&self, path: &Path, attr: &Attr) -> Arc<dyn Content> {
        let (origin, at, expected) = (self.origin.clone(), path.to_owned(), attr.clone());
        let open = move || {
            let origin = origin.in_place().ok_or(Errno::NOTSUP)?;
            let file = origin.open(&at, OFlags::RDONLY, Mode::empty())?;
            if origin.file_attr(&file)?.has_content_of(&expected) { Ok(file) } else { Err(Errno::STALE) }
        };
        if let Ok(file) = crate::direct::blocking(open).await {
            return Arc::new(Open(file.into()));
        }
        let file = self.cache.file(path, attr);
        // If it fails, so do the reads that needed it.
        let _ = self.cache.fill(&file, |_| ()).await;
        Arc::new(Cached(self.cache.clone(), file))
    }

    fn store(&self, path: &Path, object: ObjectId, offset: u64, bytes: &[u8], is_end: bool) {
        let whole_blocks = bytes.len() - bytes.len() % BLOCK_BYTES as usize;
        self.cache.store(path, object, offset, if is_end { bytes } else { &bytes[..whole_blocks] });
    }

    fn carry(&self, path: &Path, attr: &Attr, object: ObjectId, range: Range<u64>) {
        self.cache.carry(&self.cache.file(path, attr), object, range);
    }

    fn landed(&self, path: &Path, now: Option<(&Attr, Lineage<'_>)>) {
        match now.filter(|(attr, _)| attr.is_settled()) {
            Some((attr, Lineage::Written(object))) => self.cache.adopt(path, attr, object),
            Some((attr, Lineage::Same(old_path, old))) => {
                self.cache.adopt(path, attr, self.cache.file(old_path, old).object)
            }
            _ => {}
        }
        self.catalog.record(path, now.map(|(attr, _)| attr.clone()));
        self.catalog.outdate(path.parent().unwrap_or(path));
        if now.is_none() {
            self.catalog.forget_tree(path);
        }
    }

    async fn tree_moved(&self, from: &Path, to: &Path, as_one: bool) {
        self.catalog.forget_tree(from);
        self.catalog.forget_tree(to);
        let mut files = self.catalog.walk(to.into(), usize::MAX).take(if as_one { CARRIED_FILES_MAX } else { 0 });
        while let Some((path, attr)) = files.next().await {
            let (Ok(attr), Ok(inside)) = (attr, path.strip_prefix(to)) else { continue };
            let old = self.cache.file(&from.join(inside), &attr);
            if attr.size > 0 && self.cache.has_start(&old) {
                self.cache.adopt(&path, &attr, old.object);
            }
        }
    }

    fn doubt(&self, path: &Path) {
        self.catalog.forget_name(path);
    }
}
