//! What a full cache gives up.

use forebay_tier::Ranking;

/// An order of eviction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policy {
    /// The least recently used goes.
    Lru,
    /// The least often used goes; of equals, the least recently used.
    Lfu,
    /// The oldest goes.
    Fifo,
    /// The newest goes.
    Lifo,
    /// Nothing that is in use goes. Shuffled epochs then hit at cache size ÷ data size, which no order beats.
    Epoch,
}

impl Policy {
    /// What to open a tier with.
    pub fn ranking(self) -> Ranking {
        match self {
            Self::Lru | Self::Epoch => |history| history.used,
            Self::Lfu => |history| u64::from(history.uses.min(0xFFFF)) << 48 | history.used,
            Self::Fifo => |history| history.stored,
            Self::Lifo => |history| u64::MAX - history.stored,
        }
    }
}
