//! Fetches whole files, or parts of them, into the tier.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use forebay_origin::{Error, Result};
use futures::stream::{self, StreamExt, TryStreamExt};

use super::{Cache, CachedFile};
use crate::BLOCK_BYTES;
use crate::buffers::Need;
use crate::readahead::QUIET_PERIOD;

/// A whole file is filled in requests of this size, with this many at once.
const FILL_RANGE_BYTES: u64 = 4 * BLOCK_BYTES;
const FILL_RANGES_MAX: usize = 12;

impl Cache {
    /// Fetches into the tier all of a file that it lacks, telling `progress` of each stretch that is dealt with.
    ///
    /// False if the tier did not take it all.
    pub async fn fill(self: &Arc<Self>, file: &Arc<CachedFile>, progress: impl Fn(u64)) -> Result<bool> {
        self.fill_for(file, Need::Stored, progress).await
    }

    /// Fetches the blocks of some `ranges` as [`Cache::fill`] does. Unless `is_wanted`, they take only spare room.
    pub async fn fill_ranges(
        self: &Arc<Self>,
        file: &Arc<CachedFile>,
        ranges: &[Range<u64>],
        is_wanted: bool,
    ) -> Result<bool> {
        self.fill_parts(file, ranges, if is_wanted { Need::Stored } else { Need::Perhaps }, |_| ()).await
    }

    pub(crate) async fn fill_for(
        self: &Arc<Self>,
        file: &Arc<CachedFile>,
        need: Need,
        progress: impl Fn(u64),
    ) -> Result<bool> {
        self.fill_parts(file, std::slice::from_ref(&(0..file.attr.size)), need, progress).await
    }

    async fn fill_parts(
        self: &Arc<Self>,
        file: &Arc<CachedFile>,
        ranges: &[Range<u64>],
        need: Need,
        progress: impl Fn(u64),
    ) -> Result<bool> {
        if !self.keeps(file) {
            return Ok(false);
        }
        let cut = |Range::<u64> { start, end }| {
            (start..end).step_by(FILL_RANGE_BYTES as usize).map(move |start| start..end.min(start + FILL_RANGE_BYTES))
        };
        let ranges: Vec<_> = ranges
            .iter()
            .cloned()
            .flat_map(cut)
            .map(|range| file.blocks.covering(range))
            .filter(|blocks| !blocks.is_empty())
            .collect();
        let ranges = ranges.into_iter().map(|blocks| self.clone().fill_range(file.clone(), blocks, need));
        let mut filled = stream::iter(ranges).buffer_unordered(FILL_RANGES_MAX);
        while let Some(stretch) = filled.try_next().await? {
            let Some(bytes) = stretch else { return Ok(false) };
            progress(bytes);
        }
        Ok(true)
    }

    async fn fill_range(self: Arc<Self>, file: Arc<CachedFile>, blocks: Range<u32>, need: Need) -> Result<Option<u64>> {
        // What is fetched just ahead of a reader reaches it from memory, and not by way of the tier.
        while need == Need::Perhaps && file.readers.lock().readahead.is_busy() {
            tokio::time::sleep(QUIET_PERIOD).await;
        }
        for arrival in self.request(&file, blocks.clone(), need).await {
            arrival.bytes.wait().await.as_ref().map_err(Error::clone)?;
            if !*arrival.stored.wait().await {
                return Ok(None);
            }
        }
        Ok(Some(file.span(blocks.end - 1).end - file.span(blocks.start).start))
    }

    pub(super) fn fill_behind(self: &Arc<Self>, file: &Arc<CachedFile>) {
        let fits = || self.pool.tier().is_some_and(|tier| file.attr.size < tier.usage().capacity_bytes);
        if self.whole_files.load(Relaxed) && file.attr.size > BLOCK_BYTES && fits() && !file.filling.swap(true, Relaxed)
        {
            let (cache, file) = (self.clone(), file.clone());
            // A failure shows when a reader gets there.
            tokio::spawn(async move { cache.fill_for(&file, Need::Perhaps, |_| ()).await });
        }
    }
}
