//! Where cached and journalled bytes sit, under one budget that holds across processes.
//!
//! A [`Tier`] keeps blocks, which it may evict at any time, and hands out [`Vault`]s, whose bytes are pinned. It
//! promises nothing about what it reads back: callers [`seal`] what they store.

mod directory;
mod global;
mod gpu;
mod index;
mod ledger;
pub mod seal;
mod vault;

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use directory::DirectoryTier;
pub use global::GlobalTier;
pub use gpu::{Cuda, Device, GpuTier};

/// The most bytes that one block may hold: a mebibyte, and a page for its checksums.
pub const BLOCK_BYTES_MAX: usize = (1 << 20) + 4096;

/// Names a sequence of blocks that never changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ObjectId(pub [u64; 2]);

impl ObjectId {
    /// The same id for the same `parts`, in every process.
    pub fn of(parts: &[&[u8]]) -> Self {
        let mut framed = Vec::with_capacity(256);
        for part in parts {
            framed.extend((part.len() as u64).to_le_bytes());
            framed.extend(*part);
        }
        let hash = twox_hash::XxHash3_128::oneshot(&framed);
        Self([(hash >> 64) as u64, hash as u64])
    }

    /// An id that nothing else has.
    pub fn unique() -> Self {
        // The generator is seeded from a clock and a thread's number, which two processes can share.
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        Self::of(&[&now.to_le_bytes(), &std::process::id().to_le_bytes(), &fastrand::u64(..).to_le_bytes()])
    }
}

impl std::fmt::Display for ObjectId {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{:016x}{:016x}", self.0[0], self.0[1])
    }
}

impl std::str::FromStr for ObjectId {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        u128::from_str_radix(text, 16).map(|id| Self([(id >> 64) as u64, id as u64]))
    }
}

/// One block of an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BlockId {
    /// Whose block it is.
    pub object: ObjectId,
    /// Its place in the object, from 0.
    pub index: u32,
}

/// How a unit of eviction has been used. Times are ticks of a counter that each store and use advances.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct History {
    /// When it was first stored.
    pub stored: u64,
    /// When it was last stored to or read.
    pub used: u64,
    /// How often it has been returned to.
    pub uses: u32,
}

/// Orders units for eviction: the lowest rank goes first.
pub type Ranking = fn(&History) -> u64;

/// What a new block may push out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Displace {
    /// Whatever ranks lowest.
    Anything,
    /// Only what nobody has used since this process opened the tier.
    Leftovers,
    /// Nothing: it takes free room or none.
    Nothing,
}

/// How a tier's budget is spent, by all the processes that share it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// The budget.
    pub capacity_bytes: u64,
    /// Held by blocks.
    pub cached_bytes: u64,
    /// Reserved by vaults.
    pub pinned_bytes: u64,
}

/// Fast storage with a hard budget. Calls block for as long as the medium takes.
pub trait Tier: Send + Sync + 'static {
    /// Stores a block of at most [`BLOCK_BYTES_MAX`], if there is room for it.
    fn put(&self, block: BlockId, bytes: &[IoSlice<'_>], displace: Displace) -> bool;

    /// The same for a block that is unlikely to be read again soon.
    fn put_cold(&self, block: BlockId, bytes: &[IoSlice<'_>], displace: Displace) -> bool {
        self.put(block, bytes, displace)
    }

    /// Whether `bytes` more are likely to fit.
    fn has_room(&self, bytes: u64, displace: Displace) -> bool;

    /// Whether a block is stored.
    fn contains(&self, block: BlockId) -> bool;

    /// Fills `buffer` from `offset` within a block, and counts that as a use.
    fn read(&self, block: BlockId, offset: usize, buffer: &mut [u8]) -> bool;

    /// The same for several buffers, one after another.
    fn read_vectored(&self, block: BlockId, offset: usize, buffers: &mut [IoSliceMut<'_>]) -> bool {
        let mut bytes = vec![0; buffers.iter().map(|buffer| buffer.len()).sum()];
        self.read(block, offset, &mut bytes) && bytes.as_slice().read_vectored(buffers).is_ok()
    }

    /// The same for all of a block that is unlikely to be read again soon.
    fn read_cold(&self, block: BlockId, buffers: &mut [IoSliceMut<'_>]) -> bool {
        self.read_vectored(block, 0, buffers)
    }

    /// Drops a block that proved damaged.
    fn discard(&self, block: BlockId);

    /// How many blocks left over from earlier processes have been used again.
    fn leftovers_reused(&self) -> u64;

    /// How the budget is spent.
    fn usage(&self) -> Usage;

    /// Evicts what earlier processes have left over this one's budget.
    fn trim(&self) -> io::Result<()> {
        Ok(())
    }

    /// Tells the other processes, and later ones, what this one has used.
    fn share_uses(&self);

    /// Whether its vaults are on another machine, which has their bytes only once they have been synced.
    fn is_global(&self) -> bool {
        false
    }

    /// Whether a living process holds a lasting vault with this label; with none, any but a scratch one.
    fn has_held_vault(&self, label: Option<u64>) -> bool;

    /// Makes an empty vault that this process holds.
    fn create_vault(&self, lifetime: Lifetime) -> io::Result<Arc<dyn Vault>>;

    /// Takes over each lasting vault whose holder has ended, or each with this label.
    fn abandoned_vaults(&self, label: Option<u64>) -> io::Result<Vec<Arc<dyn Vault>>>;

    /// Takes over each spool's vault whose holder has ended, oldest first. Only a node's own tier has any.
    fn abandoned_spools(&self) -> io::Result<Vec<Arc<dyn Vault>>> {
        Ok(Vec::new())
    }
}

/// What becomes of a vault's bytes when its holder ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lifetime {
    /// They go.
    Scratch,
    /// They stay until the vault is emptied.
    Lasting {
        /// Lets a later process take over this vault without disturbing others.
        label: u64,
    },
    /// They stay too, and are no journal, so that a release which knows only journals leaves them alone.
    Spool,
}

/// Numbered blobs that are never evicted. One process holds a vault at a time; dropping an empty one removes it.
pub trait Vault: Send + Sync + 'static {
    /// Where to tell a user that the bytes are.
    fn location(&self) -> &Path;

    /// Differs after anything that may have lost unsynced bytes.
    fn boot(&self) -> u64;

    /// Sets aside `total_bytes` of the budget in all, evicting blocks as needed. False if they do not fit.
    fn reserve(&self, total_bytes: u64) -> bool;

    /// Evicts about `bytes` of blocks because the medium is full, whatever the budget says. False if there were none.
    fn make_room(&self, bytes: u64) -> bool;

    /// The numbers of the blobs, ascending.
    fn blobs(&self) -> io::Result<Vec<u64>>;

    /// Opens a blob, making it if need be.
    fn open(&self, number: u64) -> io::Result<Arc<dyn Blob>>;

    /// Removes a blob.
    fn remove(&self, number: u64) -> io::Result<()>;

    /// Puts on the medium which blobs exist.
    fn sync(&self) -> io::Result<()>;
}

/// A run of pinned bytes.
pub trait Blob: Send + Sync + 'static {
    /// Writes all of `bytes` at `offset`.
    fn write_at(&self, bytes: &[IoSlice<'_>], offset: u64) -> io::Result<()>;

    /// Fills `buffer` from `offset`.
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;

    /// The length in bytes.
    fn size(&self) -> io::Result<u64>;

    /// Starts moving the bytes to the medium, so that a later [`Blob::sync`] has little to wait for.
    fn start_sync(&self, range: Range<u64>);

    /// Puts the bytes on the medium.
    fn sync(&self) -> io::Result<()>;
}
