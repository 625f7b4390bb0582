//! The storage that one process's caches share: a tier, if there is one, and memory for blocks in flight.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use forebay_tier::seal::Seal;
use forebay_tier::{BlockId, Displace, ObjectId, Tier};
use parking_lot::Mutex;

use crate::buffers::Buffers;
use crate::{BLOCK_BYTES, Policy};

/// `epoch` evicts what earlier jobs left once this many blocks have arrived without any of it being reused.
const LEFTOVER_PATIENCE_BLOCKS: u64 = 32;
/// Aliases kept in memory, for files that are open and not cached. More start the table again.
const RECENT_ALIASES_MAX: usize = 1 << 18;

/// Checked blocks in a tier, and buffers.
pub struct Pool {
    tier: OnceLock<Arc<dyn Tier>>,
    policy: Mutex<Policy>,
    pub(crate) buffers: Buffers,
    patience: Mutex<Patience>,
    recent_aliases: Mutex<HashMap<ObjectId, ObjectId>>,
}

#[derive(Default)]
struct Patience {
    leftovers_reused: u64,
    blocks_since: u64,
}

impl Pool {
    /// The tier must have been opened with the policy's ranking. With none, blocks pass through the buffers only.
    pub fn new(tier: Option<Arc<dyn Tier>>, policy: Policy, buffer_bytes: u64) -> Arc<Self> {
        let (patience, recent_aliases) = Default::default();
        Arc::new(Self {
            tier: tier.map_or_default(OnceLock::from),
            policy: Mutex::new(policy),
            buffers: Buffers::new(buffer_bytes),
            patience,
            recent_aliases,
        })
    }

    /// Changes the policy to one with the same ranking, as `lru` and `epoch` have.
    pub fn set_policy(&self, policy: Policy) {
        *self.policy.lock() = policy;
    }

    /// Gives a pool that has no tier this one.
    pub fn set_tier(&self, tier: Arc<dyn Tier>) {
        self.tier.get_or_init(|| tier);
    }

    /// The tier, if there is one.
    pub fn tier(&self) -> Option<&Arc<dyn Tier>> {
        self.tier.get()
    }

    /// Waits until the blocks that have arrived are in the tier.
    pub async fn settle(&self) {
        loop {
            let eased = self.buffers.eased.notified();
            if !self.buffers.is_storing() {
                return;
            }
            eased.await;
        }
    }

    pub(crate) fn contains(&self, block: BlockId) -> bool {
        self.tier().is_some_and(|tier| tier.contains(block))
    }

    /// Whether a block that nobody has asked for yet would be stored.
    pub(crate) fn has_spare_room(&self, bytes: u64) -> bool {
        self.tier().is_some_and(|tier| tier.has_room(bytes, self.displace(false)))
    }

    /// Stores a block, which may push out others if it is `wanted`. It `is_cold` if a reader is being given it now.
    pub(crate) fn store(&self, block: BlockId, bytes: &[u8], wanted: bool, is_cold: bool) -> bool {
        let Some(tier) = self.tier() else { return false };
        if *self.policy.lock() == Policy::Epoch {
            let (leftovers_reused, mut patience) = (tier.leftovers_reused(), self.patience.lock());
            let blocks_since =
                if leftovers_reused == patience.leftovers_reused { patience.blocks_since + 1 } else { 0 };
            *patience = Patience { leftovers_reused, blocks_since };
        }
        let put = if is_cold { Tier::put_cold } else { Tier::put };
        seal(block, bytes.len()).write(bytes, |sealed| put(&**tier, block, sealed, self.displace(wanted)))
    }

    /// Stores a block that may have been stored with other bytes. Those go, even if these are refused.
    pub(crate) fn replace(&self, block: BlockId, bytes: &[u8]) {
        self.tier().into_iter().filter(|tier| tier.contains(block)).for_each(|tier| tier.discard(block));
        self.store(block, bytes, true, false);
    }

    /// Appends `range` of a block of `block_bytes` to `out`, if the tier has it undamaged.
    pub(crate) fn load(&self, block: BlockId, block_bytes: usize, range: Range<usize>, out: &mut Vec<u8>) -> bool {
        let Some(tier) = self.tier().filter(|tier| tier.contains(block)) else { return false };
        let intact = seal(block, block_bytes).read(range, out, |offset, buffer| tier.read(block, offset, buffer));
        if !intact {
            tier.discard(block);
        }
        intact
    }

    /// Fills `out` from `offset` of an object of `size`, if the tier has the one block that this lies in undamaged.
    pub fn load_into(&self, object: ObjectId, size: u64, offset: u64, out: &mut [u8]) -> bool {
        let (block, start) = (BlockId { object, index: (offset / BLOCK_BYTES) as u32 }, offset % BLOCK_BYTES);
        let Some(tier) = self.tier().filter(|tier| tier.contains(block)) else { return false };
        let seal = seal(block, (size - (offset - start)).min(BLOCK_BYTES) as usize);
        let intact = seal.read_into(start as usize, out, |offset, buffers| tier.read_vectored(block, offset, buffers));
        if !intact {
            tier.discard(block);
        }
        intact
    }

    /// All of a block that a reader is heading for, if the tier has it undamaged.
    pub(crate) fn load_ahead(&self, block: BlockId, block_bytes: usize) -> Option<Vec<u8>> {
        let (tier, mut bytes) = (self.tier()?, vec![0; block_bytes]);
        let intact = seal(block, block_bytes).read_into(0, &mut bytes, |_, buffers| tier.read_cold(block, buffers));
        if !intact {
            tier.discard(block);
        }
        intact.then_some(bytes)
    }

    /// Records that `name` has the bytes of `content`; `lasting` if later processes should know too.
    pub(crate) fn alias(&self, name: ObjectId, content: ObjectId, lasting: bool) {
        let mut recent = self.recent_aliases.lock();
        if recent.len() >= RECENT_ALIASES_MAX {
            recent.clear();
        }
        recent.insert(name, content);
        drop(recent);
        if let Some(tier) = self.tier().filter(|_| lasting) {
            let (block, text) = (alias_block(name), content.to_string());
            seal(block, text.len()).write(text.as_bytes(), |sealed| tier.put(block, sealed, Displace::Anything));
        }
    }

    /// The object under which the bytes of `name` are kept.
    pub(crate) fn resolve(&self, name: ObjectId) -> ObjectId {
        let recent = self.recent_aliases.lock().get(&name).copied();
        let stored = || {
            let mut text = Vec::new();
            self.load(alias_block(name), ALIAS_BYTES, 0..ALIAS_BYTES, &mut text);
            str::from_utf8(&text).ok()?.parse().ok()
        };
        recent.or_else(stored).unwrap_or(name)
    }

    fn displace(&self, wanted: bool) -> Displace {
        let policy = *self.policy.lock();
        match policy {
            Policy::Epoch if self.patience.lock().blocks_since < LEFTOVER_PATIENCE_BLOCKS => Displace::Nothing,
            Policy::Epoch => Displace::Leftovers,
            _ if wanted => Displace::Anything,
            _ => Displace::Leftovers,
        }
    }
}

/// An object's id in hexadecimal.
const ALIAS_BYTES: usize = 32;

fn alias_block(name: ObjectId) -> BlockId {
    BlockId { object: ObjectId([name.0[0], !name.0[1]]), index: 0 }
}

fn seal(block: BlockId, plain_bytes: usize) -> Seal {
    Seal { page_bytes: 4096, salt: block.object.0[1].wrapping_add(block.index.into()), plain_bytes }
}
