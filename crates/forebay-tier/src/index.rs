//! One process's picture of what a tier holds, kept in eviction order.

use std::collections::{BTreeSet, HashMap};

use crate::{BlockId, History, ObjectId, Ranking};

/// Blocks are stored and evicted in segments, which keeps the index and the number of files small.
pub(crate) const SEGMENT_BLOCKS: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct SegmentId {
    pub object: ObjectId,
    pub number: u32,
}

impl SegmentId {
    pub fn of(block: BlockId) -> Self {
        Self { object: block.object, number: block.index / SEGMENT_BLOCKS }
    }
}

/// A block's place in its segment's masks.
pub(crate) fn block_bit(block: BlockId) -> u8 {
    1 << (block.index % SEGMENT_BLOCKS)
}

/// What a segment holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Contents {
    /// The blocks that the budget has been charged for, which happens before they are written.
    pub charged: u8,
    /// The blocks that have been written.
    pub present: u8,
    pub bytes: u32,
}

/// A step of the history that all processes share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Change {
    Hold(SegmentId, Contents),
    Use(SegmentId, u32),
    Drop(SegmentId),
    /// A vault's whole reservation.
    Pin(ObjectId, u64),
}

#[derive(Clone, Copy)]
pub(crate) struct Segment {
    pub contents: Contents,
    pub history: History,
}

pub(crate) struct Index {
    ranking: Ranking,
    segments: HashMap<SegmentId, Segment>,
    by_rank: BTreeSet<(u64, SegmentId)>,
    pub pins: HashMap<ObjectId, u64>,
    pub cached_bytes: u64,
    tick: u64,
    /// What was last used at or before this tick is left over from earlier processes.
    pub opened: u64,
}

impl Index {
    pub fn new(ranking: Ranking) -> Self {
        let (segments, by_rank, pins) = Default::default();
        Self { ranking, segments, by_rank, pins, cached_bytes: 0, tick: 0, opened: 0 }
    }

    pub fn get(&self, id: SegmentId) -> Option<&Segment> {
        self.segments.get(&id)
    }

    pub fn has(&self, block: BlockId) -> bool {
        self.get(SegmentId::of(block)).is_some_and(|segment| segment.contents.present & block_bit(block) != 0)
    }

    pub fn len(&self) -> usize {
        self.segments.len()
    }

    pub fn pinned_bytes(&self) -> u64 {
        self.pins.values().fold(0, |sum, bytes| sum.saturating_add(*bytes))
    }

    pub fn mark_opened(&mut self) {
        self.opened = self.tick;
    }

    /// Segments in the order in which they should go.
    pub fn victims(&self) -> impl Iterator<Item = (SegmentId, &Segment)> {
        self.by_rank.iter().map(|(_, id)| (*id, &self.segments[id]))
    }

    pub fn apply(&mut self, change: Change) {
        self.tick += 1;
        let used = self.tick;
        match change {
            Change::Hold(id, contents) => {
                let history = self.take(id).map_or(History { stored: used, used, uses: 0 }, |old| old.history);
                self.insert(id, Segment { contents, history: History { used, ..history } });
            }
            Change::Use(id, count) => {
                if let Some(Segment { contents, history }) = self.take(id) {
                    let history = History { used, uses: history.uses.saturating_add(count), ..history };
                    self.insert(id, Segment { contents, history });
                }
            }
            Change::Drop(id) => drop(self.take(id)),
            Change::Pin(vault, 0) => drop(self.pins.remove(&vault)),
            Change::Pin(vault, bytes) => drop(self.pins.insert(vault, bytes)),
        }
    }

    /// The fewest changes that give another process this picture.
    pub fn summary(&self) -> Vec<Change> {
        let mut segments: Vec<_> = self.segments.iter().collect();
        segments.sort_unstable_by_key(|(_, segment)| segment.history.stored);
        let mut changes: Vec<_> = segments.iter().map(|(id, segment)| Change::Hold(**id, segment.contents)).collect();
        segments.sort_unstable_by_key(|(_, segment)| segment.history.used);
        changes.extend(segments.iter().map(|(id, segment)| Change::Use(**id, segment.history.uses)));
        changes.extend(self.pins.iter().map(|(vault, bytes)| Change::Pin(*vault, *bytes)));
        changes
    }

    /// Starts again from another account of the tier, keeping what this process knows of each segment's use.
    pub fn replace(&mut self, changes: Vec<Change>) {
        let old = std::mem::replace(self, Self { tick: self.tick, opened: self.opened, ..Self::new(self.ranking) });
        changes.into_iter().for_each(|change| self.apply(change));
        for (id, Segment { history, .. }) in old.segments {
            if let Some(segment) = self.take(id) {
                self.insert(id, Segment { history, ..segment });
            }
        }
    }

    fn take(&mut self, id: SegmentId) -> Option<Segment> {
        let segment = self.segments.remove(&id)?;
        self.by_rank.remove(&((self.ranking)(&segment.history), id));
        self.cached_bytes -= u64::from(segment.contents.bytes);
        Some(segment)
    }

    fn insert(&mut self, id: SegmentId, segment: Segment) {
        self.by_rank.insert(((self.ranking)(&segment.history), id));
        self.cached_bytes += u64::from(segment.contents.bytes);
        self.segments.insert(id, segment);
    }
}
