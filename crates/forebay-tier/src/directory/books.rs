//! Keeps a directory tier inside its budget, in step with the other processes that use it.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::segment_files::SegmentFiles;
use crate::index::{Change, Index, SegmentId, block_bit};
use crate::ledger::{Ledger, News};
use crate::{BlockId, Displace, ObjectId, Ranking, Usage};

/// Bounds the index, which takes about 130 bytes of memory a segment. More evict as a full tier does.
const SEGMENTS_MAX: usize = 1 << 24;
/// The directories and an almost empty ledger.
const FIXED_COST_BYTES: u64 = 128 << 10;
/// Uses are shared in batches of this many.
const UNSHARED_USES_MAX: usize = 256;

/// What a block takes from the budget: whole pages, a directory entry and its share of the ledger.
pub(super) fn cost(block_bytes: usize) -> u32 {
    block_bytes.next_multiple_of(4096) as u32 + 384
}

pub(crate) struct Books {
    root: PathBuf,
    pub capacity_bytes: u64,
    pub index: Index,
    pub leftovers_reused: u64,
    ledger: Ledger,
    files: Arc<SegmentFiles>,
    /// In the index, and not yet in the ledger.
    unshared: Vec<Change>,
}

impl Books {
    pub fn open(
        root: &Path,
        boot: u64,
        capacity_bytes: u64,
        ranking: Ranking,
        files: Arc<SegmentFiles>,
    ) -> io::Result<Self> {
        let (index, ledger) = (Index::new(ranking), Ledger::new(root, boot)?);
        let mut books =
            Self { root: root.into(), capacity_bytes, index, leftovers_reused: 0, ledger, files, unshared: Vec::new() };
        books.transaction(|_| Ok(()))?;
        books.index.mark_opened();
        Ok(books)
    }

    /// Runs `work` on an index that is up to date, while no other process can change the tier.
    pub fn transaction<T>(&mut self, work: impl FnOnce(&mut Self) -> io::Result<T>) -> io::Result<T> {
        let result = self.catch_up().and_then(|()| {
            let result = work(self);
            self.share().and(result)
        });
        self.ledger.unlock();
        result
    }

    pub fn record(&mut self, change: Change) {
        self.index.apply(change);
        self.unshared.push(change);
    }

    pub fn has(&mut self, block: BlockId) -> bool {
        self.index.has(block) || (self.refresh() && self.index.has(block))
    }

    /// Notes a read at `offset` of a block, if the tier has that block.
    pub fn note_use(&mut self, block: BlockId, offset: usize) -> bool {
        if !self.has(block) {
            return false;
        }
        let id = SegmentId::of(block);
        let Some(segment) = self.index.get(id) else { return false };
        self.leftovers_reused += u64::from(segment.history.used <= self.index.opened);
        // One pass over a segment is one use, however many reads it takes.
        let starts_pass = offset == 0 && segment.contents.present & (block_bit(block) - 1) == 0;
        if starts_pass || !matches!(self.unshared.last(), Some(Change::Use(last, _)) if *last == id) {
            self.record(Change::Use(id, starts_pass.into()));
        }
        if self.unshared.len() >= UNSHARED_USES_MAX && self.transaction(|_| Ok(())).is_err() {
            self.unshared.clear();
        }
        true
    }

    pub fn usage(&mut self) -> Usage {
        self.refresh();
        let (cached_bytes, pinned_bytes) = (self.index.cached_bytes, self.index.pinned_bytes());
        Usage { capacity_bytes: self.capacity_bytes, cached_bytes, pinned_bytes }
    }

    /// Takes a block's cost from the budget. Within a transaction, as are the calls below.
    pub fn charge(&mut self, block: BlockId, block_bytes: usize, displace: Displace) -> io::Result<bool> {
        let id = SegmentId::of(block);
        let mut contents = self.index.get(id).map_or_default(|segment| segment.contents);
        if contents.charged & block_bit(block) == 0 {
            if !self.make_room(cost(block_bytes).into(), displace, Some(id))? {
                return Ok(false);
            }
            contents.charged |= block_bit(block);
            contents.bytes += cost(block_bytes);
            self.record(Change::Hold(id, contents));
            // Before the file exists, so that a process killed now leaves nothing unaccounted for.
            self.share()?;
        }
        Ok(true)
    }

    pub fn pin(&mut self, vault: ObjectId, total_bytes: u64) -> io::Result<bool> {
        let growth = total_bytes.saturating_sub(self.index.pins.get(&vault).copied().unwrap_or(0));
        let fits = growth == 0 || self.make_room(growth, Displace::Anything, None)?;
        if fits {
            self.record(Change::Pin(vault, total_bytes));
        }
        Ok(fits)
    }

    /// Evicts until `bytes` more fit, sparing one segment.
    pub fn make_room(&mut self, bytes: u64, displace: Displace, spare: Option<SegmentId>) -> io::Result<bool> {
        if self.evictable_limit(bytes).is_none() {
            return Ok(false);
        }
        while !self.fits(bytes) {
            let Some(victim) = self.victim(displace, spare) else { return Ok(false) };
            self.evict(victim)?;
        }
        Ok(true)
    }

    pub fn fits(&self, bytes: u64) -> bool {
        self.evictable_limit(bytes).is_some_and(|limit| self.index.cached_bytes <= limit)
            && self.index.len() < SEGMENTS_MAX
    }

    pub fn victim(&self, displace: Displace, spare: Option<SegmentId>) -> Option<SegmentId> {
        let (id, segment) = self.index.victims().find(|(id, _)| Some(*id) != spare)?;
        match displace {
            Displace::Anything => Some(id),
            Displace::Leftovers => (segment.history.used <= self.index.opened).then_some(id),
            Displace::Nothing => None,
        }
    }

    /// How much may stay cached beside `bytes` more.
    fn evictable_limit(&self, bytes: u64) -> Option<u64> {
        self.capacity_bytes.checked_sub(FIXED_COST_BYTES)?.checked_sub(self.index.pinned_bytes())?.checked_sub(bytes)
    }

    /// Evicts about `bytes`, and says whether there was anything to evict.
    pub fn shed(&mut self, bytes: u64) -> io::Result<bool> {
        let before = self.index.cached_bytes;
        while before - self.index.cached_bytes < bytes {
            let Some((victim, _)) = self.index.victims().next() else { break };
            self.evict(victim)?;
        }
        Ok(self.index.cached_bytes < before)
    }

    pub fn evict(&mut self, id: SegmentId) -> io::Result<()> {
        self.files.remove(id)?;
        self.record(Change::Drop(id));
        Ok(())
    }

    /// Reads the other processes' changes, and says whether there were any.
    fn refresh(&mut self) -> bool {
        !self.ledger.is_current() && self.transaction(|_| Ok(())).is_ok()
    }

    fn catch_up(&mut self) -> io::Result<()> {
        match self.ledger.lock()? {
            News::Changes(changes) => {
                for change in changes {
                    if let Change::Drop(id) = change {
                        self.files.close(id);
                    }
                    self.index.apply(change);
                }
                return Ok(());
            }
            News::Restart(changes) => self.index.replace(changes),
            News::Lost => {
                let mut changes = self.files.survey();
                changes.extend(crate::vault::survey(&self.root, &self.index.pins));
                self.index.replace(changes);
                self.ledger.rewrite(&self.index.summary())?;
            }
        }
        self.files.close_all();
        Ok(())
    }

    fn share(&mut self) -> io::Result<()> {
        let changes = std::mem::take(&mut self.unshared);
        if changes.is_empty() {
            Ok(())
        } else if self.ledger.records() > 5 * self.index.len() + 1024 {
            self.ledger.rewrite(&self.index.summary())
        } else {
            self.ledger.append(&changes)
        }
    }
}
