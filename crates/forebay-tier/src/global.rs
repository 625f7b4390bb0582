//! Blocks and vaults on a file system that all nodes see, which need offer neither locks nor coherent caches.
//!
//! A block is a file that is renamed into place. A job evicts its own blocks only to make room for its writes.

mod shares;
mod vault;

use std::fs::{self, File};
use std::io::{self, IoSlice, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use parking_lot::Mutex;

use self::shares::{SHARE_BYTES, Shares};
use self::vault::GlobalVault;
use crate::directory::{lasts_with, make_private, private_file, write_all_at};
use crate::{BlockId, Displace, Lifetime, Tier, Usage, Vault};

/// A burst buffer.
pub struct GlobalTier {
    shares: Arc<Shares>,
    /// The share being filled, and what is left of it.
    share: Mutex<(u64, u64)>,
    stored_bytes: AtomicU64,
    is_full: AtomicBool,
}

impl GlobalTier {
    /// Opens the tier in `root`, making it if need be.
    pub fn open(root: &Path, capacity_bytes: u64) -> io::Result<Self> {
        if capacity_bytes < SHARE_BYTES {
            return Err(io::Error::other("it needs a --cache-size of at least 17MiB"));
        }
        make_private(root)?;
        let root = root.join("v1");
        fs::create_dir_all(root.join("shares"))?;
        let (share, stored_bytes, is_full) = Default::default();
        Ok(Self {
            shares: Arc::new(Shares { root, capacity_bytes, opened: SystemTime::now() }),
            share,
            stored_bytes,
            is_full,
        })
    }

    /// Lists a block in a share that has room for it, and gives that share.
    fn charge(&self, block: BlockId, bytes: u64) -> io::Result<u64> {
        let mut share = self.share.lock();
        if share.1 < bytes {
            *share = (self.shares.take(None)?, SHARE_BYTES);
        }
        share.1 -= bytes;
        let mut list = private_file().append(true).open(self.shares.path(share.0))?;
        list.write_all(format!("{} {}\n", block.object, block.index).as_bytes()).map(|()| share.0)
    }

    fn try_put(&self, block: BlockId, bytes: &[IoSlice<'_>]) -> io::Result<()> {
        let size = bytes.iter().map(|slice| slice.len() as u64).sum::<u64>().next_multiple_of(4096);
        let path = self.shares.block_path(block);
        let draft = path.with_extension(self.charge(block, size)?.to_string());
        let create = || private_file().truncate(true).open(&draft);
        let file = create().or_else(|_| fs::create_dir_all(path.parent().unwrap_or(&path)).and_then(|()| create()))?;
        write_all_at(&file, bytes, 0)?;
        // Closing is what shows the bytes to other nodes.
        drop(file);
        fs::rename(draft, path)?;
        self.stored_bytes.fetch_add(size, Relaxed);
        Ok(())
    }
}

impl Tier for GlobalTier {
    fn put(&self, block: BlockId, bytes: &[IoSlice<'_>], _: Displace) -> bool {
        self.contains(block) || {
            let complain = |error: &io::Error| {
                if !self.is_full.swap(true, Relaxed) {
                    let root = self.shares.root.display();
                    tracing::warn!("cannot add to the burst buffer in {root}: {error}. Reads go on without that");
                }
            };
            !self.is_full.load(Relaxed) && self.try_put(block, bytes).inspect_err(complain).is_ok()
        }
    }

    fn has_room(&self, _: u64, _: Displace) -> bool {
        !self.is_full.load(Relaxed)
    }

    fn contains(&self, block: BlockId) -> bool {
        self.shares.block_path(block).exists()
    }

    fn read(&self, block: BlockId, offset: usize, buffer: &mut [u8]) -> bool {
        File::open(self.shares.block_path(block)).and_then(|file| file.read_exact_at(buffer, offset as u64)).is_ok()
    }

    fn discard(&self, block: BlockId) {
        let _ = fs::remove_file(self.shares.block_path(block));
    }

    fn leftovers_reused(&self) -> u64 {
        0
    }

    /// Counts only what this process has stored.
    fn usage(&self) -> Usage {
        Usage {
            capacity_bytes: self.shares.capacity_bytes,
            cached_bytes: self.stored_bytes.load(Relaxed),
            pinned_bytes: 0,
        }
    }

    fn share_uses(&self) {}

    fn is_global(&self) -> bool {
        true
    }

    fn has_held_vault(&self, label: Option<u64>) -> bool {
        vault::any_held(&self.shares.root, lasts_with(label))
    }

    fn create_vault(&self, lifetime: Lifetime) -> io::Result<Arc<dyn Vault>> {
        Ok(Arc::new(GlobalVault::create(&self.shares, lifetime)?))
    }

    fn abandoned_vaults(&self, label: Option<u64>) -> io::Result<Vec<Arc<dyn Vault>>> {
        Ok(GlobalVault::abandoned(&self.shares, lasts_with(label))?.into_iter().map(|it| Arc::new(it) as _).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::BLOCK_BYTES_MAX;
    use crate::ObjectId;

    #[test]
    fn vaults_push_blocks_out_and_keep_their_shares_until_they_are_emptied() {
        let folder = tempfile::tempdir().unwrap();
        let (node, lasting) =
            (|| GlobalTier::open(folder.path(), 3 * SHARE_BYTES).unwrap(), Lifetime::Lasting { label: 1 });
        let (first, second, block) = (node(), node(), BlockId { object: ObjectId([1, 1]), index: 0 });
        assert!(first.put(block, &[IoSlice::new(b"x")], Displace::Anything));
        let (ours, theirs) = (first.create_vault(lasting).unwrap(), second.create_vault(lasting).unwrap());
        assert!(ours.reserve(2 * SHARE_BYTES) && first.contains(block));
        assert!(!theirs.reserve(SHARE_BYTES + 1) && theirs.reserve(1) && !first.contains(block));
        ours.open(1).unwrap().write_at(&[IoSlice::new(b"kept")], 0).unwrap();
        drop(ours);
        assert!(!theirs.reserve(SHARE_BYTES + 1) && second.has_held_vault(Some(1)));

        let [found] = &node().abandoned_vaults(Some(1)).unwrap()[..] else { panic!("one of them is held") };
        assert_eq!(found.open(1).unwrap().size().unwrap(), 4);
        found.remove(1).unwrap();
        assert!(!theirs.reserve(SHARE_BYTES + 1));
        fs::remove_dir_all(found.location()).unwrap();
        assert!(theirs.reserve(3 * SHARE_BYTES));
    }

    #[test]
    fn nodes_share_one_budget_and_evict_only_earlier_jobs() {
        let folder = tempfile::tempdir().unwrap();
        let node = || GlobalTier::open(&folder.path().join("global"), 2 * SHARE_BYTES).unwrap();
        let (block, bytes) = (|job, index| BlockId { object: ObjectId([job, 0]), index }, vec![7; BLOCK_BYTES_MAX]);
        let held = |job| (0..40).filter(|index| node().contains(block(job, *index))).count();
        for job in [1, 2] {
            // A file's time may lag the clock by a tick.
            let pause = || std::thread::sleep(std::time::Duration::from_millis(20));
            let (_, nodes, _) = (pause(), [node(), node()], pause());
            let put = |index: &u32| {
                nodes[*index as usize % 2].put(block(job, *index), &[IoSlice::new(&bytes)], Displace::Anything)
            };
            assert_eq!(((0..40).filter(put).count(), held(job), held(job - 1)), (32, 32, 0));
        }
        let mut read = [0; 2];
        assert!(node().read(block(2, 3), 9, &mut read) && read == [7, 7]);
    }
}
