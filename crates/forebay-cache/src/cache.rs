//! Reads files through the buffers and the tier, fetching what neither has.

mod fetching;
mod file;
mod filling;
mod reading;

use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use forebay_origin::Attr;
use forebay_tier::{BlockId, ObjectId};

pub use self::file::CachedFile;
use crate::blocks::is_code;
use crate::{BLOCK_BYTES, BlockSource, Blocks, Pool};

/// Which files are cached, and when.
#[derive(Clone, Default)]
pub struct CacheOptions {
    /// Fetches all of a file as soon as any of it is missed.
    pub whole_files: bool,
    /// Whether the tier should keep a file. Others pass through the buffers.
    pub filter: Option<Arc<PathFilter>>,
}

type PathFilter = dyn Fn(&Path) -> bool + Send + Sync;

/// The bytes that readers have been given.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Served {
    /// From the tier.
    pub hit_bytes: u64,
    /// Fresh from the source.
    pub miss_bytes: u64,
}

/// The bytes of one source's files.
pub struct Cache {
    pool: Arc<Pool>,
    source: Box<dyn BlockSource>,
    filter: Option<Arc<PathFilter>>,
    whole_files: AtomicBool,
    /// Files whose first blocks were fetched for a reader that has not come for them.
    vain_openings: AtomicU32,
    hit_bytes: AtomicU64,
    miss_bytes: AtomicU64,
}

impl Cache {
    /// A cache of `source` that keeps its blocks in `pool`.
    pub fn new(pool: Arc<Pool>, source: impl BlockSource, options: CacheOptions) -> Arc<Self> {
        let (filter, whole_files) = (options.filter, options.whole_files.into());
        Arc::new(Self {
            pool,
            source: Box::new(source),
            filter,
            whole_files,
            vain_openings: 0.into(),
            hit_bytes: 0.into(),
            miss_bytes: 0.into(),
        })
    }

    /// Changes [`CacheOptions::whole_files`].
    pub fn set_whole_files(&self, is_on: bool) {
        self.whole_files.store(is_on, Relaxed);
    }

    /// Whether the job has other nodes.
    pub fn is_shared(&self) -> bool {
        self.source.is_shared()
    }

    /// Where the blocks are kept.
    pub fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    /// What readers have been given so far.
    pub fn served(&self) -> Served {
        Served { hit_bytes: self.hit_bytes.load(Relaxed), miss_bytes: self.miss_bytes.load(Relaxed) }
    }

    /// The version of `path` that `attr` describes.
    pub fn file(&self, path: &Path, attr: &Attr) -> Arc<CachedFile> {
        let name = self.name(path, attr, attr.state());
        let object = self.pool.resolve(name);
        // An unsettled version is trusted only where this node made it. No later look at the origin repeats any
        // other, so storing that would only waste room.
        let is_adopted = object != name;
        let is_trusted = attr.is_settled() || is_adopted;
        let object = if is_trusted { object } else { self.name(path, attr, &attr.version.0) };
        let is_worth_keeping = is_trusted && self.passes_filter(path);
        let is_sparse = self.is_shared() && is_code(path);
        let blocks = if self.is_shared() && !is_adopted { Blocks::shared(path, attr) } else { Blocks::usual(attr) };
        CachedFile::new((path.into(), attr.clone()), object, blocks, is_worth_keeping, is_sparse)
    }

    /// Whether the tier should keep the file at `path`.
    pub fn admits(&self, path: &Path) -> bool {
        self.pool.tier().is_some() && self.passes_filter(path)
    }

    fn passes_filter(&self, path: &Path) -> bool {
        self.filter.as_ref().is_none_or(|filter| filter(path))
    }

    fn keeps(&self, file: &CachedFile) -> bool {
        file.is_worth_keeping && self.pool.tier().is_some()
    }

    /// Records that a version which this job made, by writing or renaming, has the bytes of `content`. Blocks.
    ///
    /// The caller vouches that any later change would give the file another version.
    pub fn adopt(&self, path: &Path, attr: &Attr, content: ObjectId) {
        let (name, blocks) = (self.name(path, attr, attr.state()), attr.size.div_ceil(BLOCK_BYTES) as u32);
        if name != content {
            // Each miss is a system call, and a huge file has millions of blocks.
            let cached = (0..blocks.min(4096)).any(|index| self.pool.contains(BlockId { object: content, index }));
            self.pool.alias(name, content, cached);
        }
    }

    /// Stores whole blocks, or the last, of a file that this job is writing. Blocks.
    pub fn store(&self, path: &Path, object: ObjectId, offset: u64, bytes: &[u8]) {
        let blocks = bytes.chunks(BLOCK_BYTES as usize).zip((offset / BLOCK_BYTES) as u32..);
        if offset.is_multiple_of(BLOCK_BYTES) && self.admits(path) {
            blocks.for_each(|(bytes, index)| self.pool.replace(BlockId { object, index }, bytes));
        }
    }

    /// Stores what was fetched for another node, if it is a block that the tier lacks. Blocks.
    pub fn keep(&self, file: &CachedFile, range: Range<u64>, bytes: &[u8]) {
        let index = file.blocks.covering(range.clone()).start;
        if file.span(index) == range && self.keeps(file) && !self.pool.contains(file.block(index)) {
            self.pool.store(file.block(index), bytes, true, false);
        }
    }

    /// Copies to `object` the cached blocks of `file` that lie wholly within `range`. Blocks.
    pub fn carry(&self, file: &CachedFile, object: ObjectId, range: Range<u64>) {
        for index in range.start.div_ceil(BLOCK_BYTES) as u32..range.end.div_ceil(BLOCK_BYTES) as u32 {
            let span = Blocks::usual(&file.attr).span(index);
            if let Some(bytes) = (span.end <= range.end).then(|| self.stored(file, span.clone())).flatten() {
                self.store(&file.path, object, span.start, &bytes);
            }
        }
    }

    /// Bytes of one block, if the tier has it. Blocks.
    pub fn stored(&self, file: &CachedFile, range: Range<u64>) -> Option<Bytes> {
        let (index, mut bytes) = (file.blocks.covering(range.clone()).start, Vec::new());
        let span = Some(file.span(index)).filter(|span| !range.is_empty() && range.end <= span.end)?;
        let part = (range.start - span.start) as usize..(range.end - span.start) as usize;
        self.pool.load(file.block(index), (span.end - span.start) as usize, part, &mut bytes).then(|| bytes.into())
    }

    /// Whether reading the start of a file would not wait for the source.
    pub fn has_start(&self, file: &CachedFile) -> bool {
        file.attr.size == 0 || self.pool.contains(file.block(0))
    }

    /// What a version's blocks are kept under, unless it has been adopted.
    fn name(&self, path: &Path, attr: &Attr, version: &[u8]) -> ObjectId {
        let (origin, path) = (self.source.identity().as_bytes(), path.as_os_str().as_bytes());
        ObjectId::of(&[origin, path, version, &attr.size.to_le_bytes()])
    }
}
