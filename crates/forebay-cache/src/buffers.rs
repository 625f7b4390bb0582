//! Blocks in memory, from the moment they are asked for until they are stored and read.
//!
//! A block has one slot however many want it, which is what makes concurrent misses one fetch.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use bytes::Bytes;
use forebay_origin::Result;
use forebay_tier::BlockId;
use parking_lot::Mutex;
use tokio::sync::{Notify, SetOnce};
use tokio::time::Instant;

/// How long a block that was fetched ahead is kept from making way for others like it: if the tier refused it, and if
/// it has it, for now.
const UNREAD_PATIENCE: Duration = Duration::from_secs(10);
const STORED_UNREAD_PATIENCE: Duration = Duration::from_secs(2);
/// How many blocks further on a reader is taken to have left one behind.
const PASSED_BLOCKS: u32 = 3;

/// A block that has been asked for.
#[derive(Default)]
pub(crate) struct Arrival {
    pub bytes: SetOnce<Result<Bytes>>,
    pub stored: SetOnce<bool>,
    /// Whether it came from the tier.
    pub is_hit: AtomicBool,
}

/// Why a block is fetched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Need {
    /// A reader is waiting.
    Now,
    /// A reader is heading for it.
    Soon,
    /// A user asked for it to be cached.
    Stored,
    /// Somebody may read it some time.
    Perhaps,
}

pub(crate) enum Claim {
    /// The caller must fetch the block, then [`Buffers::settle`] it.
    New(Arc<Arrival>),
    Existing(Arc<Arrival>),
    NoRoom,
}

/// Settled slots make way in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Turn {
    kept_until: Instant,
    serial: u64,
}

struct Slot {
    arrival: Arc<Arrival>,
    bytes: u64,
    /// What a reader is still expected to take.
    awaited_bytes: u64,
    turn: Option<Turn>,
}

#[derive(Default)]
struct Slots {
    by_block: HashMap<BlockId, Slot>,
    settled: BTreeMap<Turn, BlockId>,
    used_bytes: u64,
    serial: u64,
}

pub(crate) struct Buffers {
    pub capacity_bytes: u64,
    slots: Mutex<Slots>,
    /// Told whenever a claim that found no room might find some.
    pub eased: Notify,
}

impl Buffers {
    pub fn new(capacity_bytes: u64) -> Self {
        Self { capacity_bytes, slots: Mutex::default(), eased: Notify::new() }
    }

    pub fn get(&self, block: BlockId) -> Option<Arc<Arrival>> {
        self.slots.lock().by_block.get(&block).map(|slot| slot.arrival.clone())
    }

    pub fn claim(&self, block: BlockId, bytes: u64, need: Need) -> Claim {
        let mut slots = self.slots.lock();
        if let Some(slot) = slots.by_block.get(&block) {
            return Claim::Existing(slot.arrival.clone());
        }
        let awaited_bytes = if matches!(need, Need::Now | Need::Soon) { bytes } else { 0 };
        // A page's worth pays for the slot, so that tiny files are bounded in number too.
        let bytes = bytes.max(4096);
        let limit = match need {
            Need::Now => self.capacity_bytes,
            Need::Soon => self.capacity_bytes / 8 * 7,
            Need::Stored | Need::Perhaps => self.capacity_bytes / 2,
        };
        while slots.used_bytes + bytes > limit {
            let Some((turn, &oldest)) = slots.settled.first_key_value() else { return Claim::NoRoom };
            if need == Need::Soon && Instant::now() < turn.kept_until {
                return Claim::NoRoom;
            }
            slots.remove(oldest);
        }
        let arrival = Arc::new(Arrival::default());
        slots.by_block.insert(block, Slot { arrival: arrival.clone(), bytes, awaited_bytes, turn: None });
        slots.used_bytes += bytes;
        Claim::New(arrival)
    }

    /// Ends a fetch, whether the block was stored, refused or never came.
    pub fn settle(&self, block: BlockId, arrival: &Arrival, stored: bool) {
        let mut slots = self.slots.lock();
        let _ = arrival.stored.set(stored);
        slots.requeue(block);
        drop(slots);
        self.eased.notify_waiters();
    }

    /// Whether any block has arrived and is still on its way to the tier.
    pub fn is_storing(&self) -> bool {
        let is_storing = |slot: &Slot| slot.arrival.bytes.initialized() && !slot.arrival.stored.initialized();
        self.slots.lock().by_block.values().any(is_storing)
    }

    /// Says that a reader has taken `bytes` of a block. They come in any order: `memcpy` touches its last page first.
    pub fn note_read(&self, block: BlockId, bytes: u64) {
        let mut slots = self.slots.lock();
        slots.expect_less(block, bytes);
        // What it has skipped this far back, it will not return for.
        if let Some(index) = block.index.checked_sub(PASSED_BLOCKS) {
            slots.expect_less(BlockId { index, ..block }, u64::MAX);
        }
    }
}

impl Slots {
    fn expect_less(&mut self, block: BlockId, bytes: u64) {
        let Some(slot) = self.by_block.get_mut(&block) else { return };
        slot.awaited_bytes = slot.awaited_bytes.saturating_sub(bytes);
        if slot.awaited_bytes == 0 {
            self.requeue(block);
        }
    }

    fn requeue(&mut self, block: BlockId) {
        let Some(slot) = self.by_block.get_mut(&block) else { return };
        let Some(&stored) = slot.arrival.stored.get() else { return };
        let awaits_reader = slot.awaited_bytes > 0;
        if (stored && !awaits_reader) || !matches!(slot.arrival.bytes.get(), Some(Ok(_))) {
            return self.remove(block);
        }
        self.serial += 1;
        let patience = if stored { STORED_UNREAD_PATIENCE } else { UNREAD_PATIENCE };
        let turn = Turn { kept_until: Instant::now() + patience * awaits_reader.into(), serial: self.serial };
        if let Some(old) = slot.turn.replace(turn) {
            self.settled.remove(&old);
        }
        self.settled.insert(turn, block);
    }

    fn remove(&mut self, block: BlockId) {
        if let Some(slot) = self.by_block.remove(&block) {
            self.used_bytes -= slot.bytes;
            slot.turn.and_then(|turn| self.settled.remove(&turn));
        }
    }
}
