//! Answers reads, and fetches what their pattern says will follow.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use forebay_origin::{Error, Result};

use super::{Cache, CachedFile};
use crate::BLOCK_BYTES;
use crate::blocks::{FILE_BYTES_MAX, SMALL_BYTES_MAX};
use crate::buffers::Need;
use crate::glances::PATCH_BYTES;

/// How far ahead of even a slow reader blocks are fetched. With peers, several in a row may have one owner, and the
/// origin should not idle while that one hands them round.
const WINDOW_BYTES_MIN: u64 = 8 << 20;
const SHARED_WINDOW_BYTES_MIN: u64 = 24 << 20;

/// Fetched with a large file's first read, to keep a link busy until its reader has shown that it goes on.
const OPENING_BLOCKS: u32 = (SMALL_BYTES_MAX / BLOCK_BYTES) as u32;
/// That stops while so many files' readers have not come for those blocks.
const VAIN_OPENINGS_MAX: u32 = 4;

impl Cache {
    /// Up to `length` bytes from `offset`; fewer only at the end of the file.
    pub async fn read(self: &Arc<Self>, file: &Arc<CachedFile>, offset: u64, length: usize) -> Result<Bytes> {
        let range = offset..offset.saturating_add(length as u64).min(file.attr.size);
        if range.is_empty() {
            return Ok(Bytes::new());
        } else if file.attr.size > FILE_BYTES_MAX {
            return Err(rustix::io::Errno::FBIG.into());
        }
        let in_pieces = if file.attr.size > BLOCK_BYTES { self.follow(file, &range) } else { None };
        self.gather(in_pieces.as_ref().unwrap_or(file), range).await
    }

    /// Notes a read and fetches ahead of it. Gives the file in small pieces, if those serve this read better.
    fn follow(self: &Arc<Self>, file: &Arc<CachedFile>, read: &Range<u64>) -> Option<Arc<CachedFile>> {
        // A bucket takes hardly longer over a block than over a page, and peers deal only in blocks.
        let may_glance = file.attr.ownership.is_some() && !self.is_shared() && !self.whole_files.load(Relaxed);
        let mut readers = file.readers.lock();
        let is_glance = may_glance && readers.glances.note(read);
        let pieces = is_glance.then(|| file.in_pieces()).flatten();
        let has_block = |bytes: &Range<u64>| {
            let mut blocks = file.blocks.covering(bytes.clone()).map(|index| file.block(index));
            blocks.all(|block| self.pool.buffers.get(block).is_some() || self.pool.contains(block))
        };
        let gap_min = if may_glance { PATCH_BYTES / 2 } else { BLOCK_BYTES };
        let steps = readers.strides.note(read, gap_min, file.attr.size);
        for coming in steps.into_iter().filter(|coming| !file.is_sparse && !has_block(coming)) {
            let file = pieces.as_ref().unwrap_or(file);
            // Little of each will be read, so no buffer may wait for the rest to be.
            self.start(file, file.blocks.covering(coming), Need::Perhaps, &mut Vec::new());
        }
        if pieces.is_some() || self.comes_whole(file) {
            return pieces.filter(|_| !has_block(read));
        }

        let window_max = self.pool.buffers.capacity_bytes / 3 * 2;
        let window_min = match self.is_shared() {
            true => SHARED_WINDOW_BYTES_MIN,
            // None of it can be wasted.
            false if file.filling.load(Relaxed) => window_max,
            false => WINDOW_BYTES_MIN,
        };
        if read.start == 0 && !self.is_shared() && !has_block(read) && self.risks_opening() {
            readers.awaits_proof = true;
            self.prefetch(file, 0..OPENING_BLOCKS);
            self.fill_behind(file);
        } else if readers.awaits_proof && (BLOCK_BYTES / 4..BLOCK_BYTES).contains(&read.start) {
            readers.awaits_proof = false;
            self.vain_openings.fetch_sub(1, Relaxed);
        }
        readers
            .readahead
            .note(read.clone(), file.attr.size, window_min..window_max, |blocks| self.prefetch(file, blocks));
        None
    }

    /// Whether a miss fetches all the rest of a file, in one request.
    fn comes_whole(&self, file: &CachedFile) -> bool {
        file.attr.size <= SMALL_BYTES_MAX && !file.is_sparse && !self.is_shared()
    }

    fn risks_opening(&self) -> bool {
        self.vain_openings.try_update(Relaxed, Relaxed, |vain| (vain < VAIN_OPENINGS_MAX).then_some(vain + 1)).is_ok()
    }

    /// Starts on blocks of the usual size that a reader is heading for, and returns the first that there was no room for.
    fn prefetch(self: &Arc<Self>, file: &Arc<CachedFile>, usual: Range<u32>) -> u32 {
        let blocks = file.blocks.covering(u64::from(usual.start) * BLOCK_BYTES..u64::from(usual.end) * BLOCK_BYTES);
        let reached = self.start(file, blocks.clone(), Need::Soon, &mut Vec::new());
        if reached == blocks.end { usual.end } else { (file.span(reached).start / BLOCK_BYTES) as u32 }
    }

    async fn gather(self: &Arc<Self>, file: &Arc<CachedFile>, range: Range<u64>) -> Result<Bytes> {
        let mut out = Vec::new();
        let wanted = file.blocks.covering(range.clone());
        if wanted.len() > 1 && file.is_sparse {
            // Small blocks are waited for together.
            self.start(file, wanted.clone(), Need::Soon, &mut Vec::new());
        }
        for index in wanted {
            let (block, span) = (file.block(index), file.span(index));
            let block_bytes = (span.end - span.start) as usize;
            let part = range.start.saturating_sub(span.start) as usize..(range.end.min(span.end) - span.start) as usize;
            let arrival = match self.pool.buffers.get(block) {
                Some(arrival) => arrival,
                None if self.pool.load(block, block_bytes, part.clone(), &mut out) => {
                    self.hit_bytes.fetch_add(part.len() as u64, Relaxed);
                    continue;
                }
                None => {
                    let wanted =
                        file.blocks.covering(span.start..if self.comes_whole(file) { u64::MAX } else { span.end });
                    let arrival = self.request(file, wanted, Need::Now).await.remove(0);
                    self.fill_behind(file);
                    arrival
                }
            };
            let bytes = arrival.bytes.wait().await.as_ref().map_err(Error::clone)?.slice(part.clone());
            let served = if arrival.is_hit.load(Relaxed) { &self.hit_bytes } else { &self.miss_bytes };
            served.fetch_add(part.len() as u64, Relaxed);
            self.pool.buffers.note_read(block, part.len() as u64);
            if bytes.len() as u64 == range.end - range.start {
                return Ok(bytes);
            }
            out.extend_from_slice(&bytes);
        }
        Ok(out.into())
    }
}
