//! Brings blocks from the source to the buffers, and on to the tier.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::{Bytes, BytesMut};
use forebay_origin::{Error, Result};
use forebay_tier::BlockId;
use futures::stream::{BoxStream, StreamExt};

use super::{Cache, CachedFile};
use crate::BLOCK_BYTES;
use crate::buffers::{Arrival, Claim, Need};

impl Cache {
    /// Asks for blocks, waiting for room in the buffers.
    pub(super) async fn request(
        self: &Arc<Self>,
        file: &Arc<CachedFile>,
        mut blocks: Range<u32>,
        need: Need,
    ) -> Vec<Arc<Arrival>> {
        let mut arrivals = Vec::new();
        loop {
            let eased = self.pool.buffers.eased.notified();
            blocks.start = self.start(file, blocks.clone(), need, &mut arrivals);
            if blocks.is_empty() {
                return arrivals;
            }
            eased.await;
        }
    }

    /// Fetches each run of missing blocks in one request, and returns the first block that there was no room for.
    pub(super) fn start(
        self: &Arc<Self>,
        file: &Arc<CachedFile>,
        blocks: Range<u32>,
        need: Need,
        arrivals: &mut Vec<Arc<Arrival>>,
    ) -> u32 {
        let (mut run, mut stored) = (Vec::new(), Vec::new());
        let launch = |run: &mut Vec<_>| {
            if !run.is_empty() {
                tokio::spawn(self.clone().download(file.clone(), std::mem::take(run), need));
            }
        };
        let reached = blocks.clone().find(|&index| {
            let is_stored = need != Need::Now && self.pool.contains(file.block(index));
            if is_stored {
                launch(&mut run);
                if need != Need::Soon || file.is_sparse {
                    return false;
                }
            }
            let span = file.span(index);
            match self.pool.buffers.claim(file.block(index), span.end - span.start, need) {
                Claim::New(arrival) => {
                    arrivals.push(arrival.clone());
                    if is_stored { &mut stored } else { &mut run }.push((index, arrival));
                }
                Claim::Existing(arrival) => {
                    arrivals.push(arrival);
                    launch(&mut run);
                }
                Claim::NoRoom => return true,
            }
            false
        });
        launch(&mut run);
        if !stored.is_empty() {
            let (cache, file) = (self.clone(), file.clone());
            tokio::task::spawn_blocking(move || stored.into_iter().for_each(|block| cache.reload(&file, block)));
        }
        reached.unwrap_or(blocks.end)
    }

    /// Brings a block from the tier, or from the source if it has gone meanwhile. Blocks.
    fn reload(self: &Arc<Self>, file: &Arc<CachedFile>, (index, arrival): (u32, Arc<Arrival>)) {
        let span = file.span(index);
        let Some(bytes) = self.pool.load_ahead(file.block(index), (span.end - span.start) as usize) else {
            return drop(tokio::spawn(self.clone().download(file.clone(), vec![(index, arrival)], Need::Soon)));
        };
        arrival.is_hit.store(true, Relaxed);
        let _ = arrival.bytes.set(Ok(bytes.into()));
        self.pool.buffers.settle(file.block(index), &arrival, true);
    }

    async fn download(self: Arc<Self>, file: Arc<CachedFile>, run: Vec<(u32, Arc<Arrival>)>, need: Need) {
        let range = file.span(run[0].0).start..file.span(run[run.len() - 1].0).end;
        let mut body = Body { chunks: self.source.fetch(&file.path, &file.attr, range), rest: Ok(Bytes::new()) };
        for (index, arrival) in run {
            let (cache, file, block, span) = (self.clone(), file.clone(), file.block(index), file.span(index));
            let bytes = body.take((span.end - span.start) as usize).await;
            let _ = arrival.bytes.set(bytes.clone());
            match bytes {
                Ok(bytes) if self.keeps(&file) => drop(tokio::task::spawn_blocking(move || {
                    let stored = cache.store_fetched(&file, block, &bytes, need);
                    cache.pool.buffers.settle(block, &arrival, stored);
                })),
                _ => self.pool.buffers.settle(block, &arrival, false),
            }
        }
        // Reaching the end lets the source reuse its connection.
        if body.rest.is_ok() {
            body.chunks.next().await;
        }
    }

    fn store_fetched(&self, file: &CachedFile, block: BlockId, bytes: &[u8], need: Need) -> bool {
        let Some(tier) = self.pool.tier() else { return false };
        if self.is_shared() && self.pool.contains(block) {
            return true;
        }
        let is_cold = need == Need::Soon;
        match self.source.deserves_copy(&file.attr, bytes.len() as u64, tier.usage().capacity_bytes) {
            Some(deserved) if need != Need::Stored => deserved && self.pool.store(block, bytes, false, is_cold),
            _ => self.pool.store(block, bytes, need != Need::Perhaps, is_cold),
        }
    }
}

/// Cuts a source's chunks into blocks.
struct Body {
    chunks: BoxStream<'static, Result<Bytes>>,
    rest: Result<Bytes>,
}

impl Body {
    async fn take(&mut self, length: usize) -> Result<Bytes> {
        let mut block = BytesMut::new();
        loop {
            let rest = self.rest.as_mut().map_err(|error| error.clone())?;
            // Only a whole chunk is kept as it is: a slice of one would hold more memory than is counted.
            if block.is_empty() && rest.len() == length && length as u64 == BLOCK_BYTES {
                return Ok(std::mem::take(rest));
            }
            if !rest.is_empty() {
                block.reserve(length - block.len());
                block.extend_from_slice(&rest.split_to(rest.len().min(length - block.len())));
            }
            if block.len() == length {
                return Ok(block.freeze());
            }
            self.rest = self.chunks.next().await.unwrap_or(Err(Error::Changed));
        }
    }
}
