//! Blocks on a file system that all nodes see, which need offer neither locks nor coherent caches.
//!
//! A block is a file that is renamed into place. The budget is cut into numbered shares. A node takes one by creating
//! its file, in which it then lists the blocks that it stores. When none is free, it empties one that an earlier job
//! filled, so that a job never evicts its own blocks.

use std::fs::{self, File};
use std::io::{self, IoSlice, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use parking_lot::Mutex;

use crate::directory::{make_private, private_file, write_all_at};
use crate::{BLOCK_BYTES_MAX, BlockId, Displace, Lifetime, ObjectId, Tier, Usage, Vault};

const SHARE_BYTES: u64 = 16 * BLOCK_BYTES_MAX as u64;
/// How many shares are looked at for a free one, or an old one.
const PROBES_MAX: u64 = 64;

/// A burst buffer. Vaults stay in the node's own tier.
pub struct GlobalTier {
    root: PathBuf,
    capacity_bytes: u64,
    local: Arc<dyn Tier>,
    opened: SystemTime,
    /// The share being filled, and what is left of it.
    share: Mutex<(u64, u64)>,
    stored_bytes: AtomicU64,
    is_full: AtomicBool,
}

impl GlobalTier {
    /// Opens the tier in `root`, making it if need be.
    pub fn open(root: &Path, capacity_bytes: u64, local: Arc<dyn Tier>) -> io::Result<Self> {
        if capacity_bytes < SHARE_BYTES {
            return Err(io::Error::other("it needs a --cache-size of at least 17MiB"));
        }
        make_private(root)?;
        let root = root.join("v1");
        fs::create_dir_all(root.join("shares"))?;
        let (share, stored_bytes, is_full) = Default::default();
        Ok(Self { root, capacity_bytes, local, opened: SystemTime::now(), share, stored_bytes, is_full })
    }

    fn path(&self, block: BlockId) -> PathBuf {
        let folder = (block.object.0[0] as u8).wrapping_add(block.index as u8);
        self.root.join(format!("{folder:02x}/{}-{}", block.object, block.index))
    }

    fn share_path(&self, share: u64) -> PathBuf {
        self.root.join(format!("shares/{share}"))
    }

    /// Lists a block in a share that has room for it, and gives that share.
    fn charge(&self, block: BlockId, bytes: u64) -> io::Result<u64> {
        let mut share = self.share.lock();
        if share.1 < bytes {
            *share = (self.take_share()?, SHARE_BYTES);
        }
        share.1 -= bytes;
        let mut list = private_file().append(true).open(self.share_path(share.0))?;
        list.write_all(format!("{} {}\n", block.object, block.index).as_bytes()).map(|()| share.0)
    }

    fn take_share(&self) -> io::Result<u64> {
        let count = self.capacity_bytes / SHARE_BYTES;
        let first = ObjectId::unique().0[0] % count;
        let probed = || (first..first + count.min(PROBES_MAX)).map(|share| share % count);
        let take = |share: &u64| private_file().create_new(true).open(self.share_path(*share)).is_ok();
        let free = probed().find(take).or_else(|| {
            let filled = |share| Some((fs::metadata(self.share_path(share)).ok()?.modified().ok()?, share));
            let mut old: Vec<_> = probed().filter_map(filled).filter(|(filled, _)| *filled < self.opened).collect();
            old.sort_unstable();
            old.into_iter().map(|(_, share)| share).find(|share| self.empty(*share).is_ok() && take(share))
        });
        free.ok_or_else(|| io::ErrorKind::StorageFull.into())
    }

    fn empty(&self, share: u64) -> io::Result<()> {
        // Of the nodes that try this at once, one succeeds.
        let list = self.share_path(share).with_extension(ObjectId::unique().to_string());
        fs::rename(self.share_path(share), &list)?;
        for line in String::from_utf8_lossy(&fs::read(&list)?).lines() {
            let Some((object, index)) = line.split_once(' ') else { continue };
            if let (Ok(object), Ok(index)) = (object.parse(), index.parse()) {
                let path = self.path(BlockId { object, index });
                let _ = (fs::remove_file(path.with_extension(share.to_string())), fs::remove_file(path));
            }
        }
        fs::remove_file(list)
    }

    fn try_put(&self, block: BlockId, bytes: &[IoSlice<'_>]) -> io::Result<()> {
        let size = bytes.iter().map(|slice| slice.len() as u64).sum::<u64>().next_multiple_of(4096);
        let path = self.path(block);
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
                    let root = self.root.display();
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
        self.path(block).exists()
    }

    fn read(&self, block: BlockId, offset: usize, buffer: &mut [u8]) -> bool {
        File::open(self.path(block)).and_then(|file| file.read_exact_at(buffer, offset as u64)).is_ok()
    }

    fn expect_reads(&self, _: ObjectId, _: Range<u32>) {}

    fn discard(&self, block: BlockId) {
        let _ = fs::remove_file(self.path(block));
    }

    fn leftovers_reused(&self) -> u64 {
        0
    }

    /// Counts only what this process has stored.
    fn usage(&self) -> Usage {
        Usage { capacity_bytes: self.capacity_bytes, cached_bytes: self.stored_bytes.load(Relaxed), pinned_bytes: 0 }
    }

    fn share_uses(&self) {}

    fn has_held_vault(&self, label: Option<u64>) -> bool {
        self.local.has_held_vault(label)
    }

    fn create_vault(&self, lifetime: Lifetime) -> io::Result<Arc<dyn Vault>> {
        self.local.create_vault(lifetime)
    }

    fn abandoned_vaults(&self, label: Option<u64>) -> io::Result<Vec<Arc<dyn Vault>>> {
        self.local.abandoned_vaults(label)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DirectoryTier;

    #[test]
    fn nodes_share_one_budget_and_evict_only_earlier_jobs() {
        let folder = tempfile::tempdir().unwrap();
        let local = Arc::new(DirectoryTier::open(&folder.path().join("local"), 1 << 20, |_| 0).unwrap());
        let node = || GlobalTier::open(&folder.path().join("global"), 2 * SHARE_BYTES, local.clone()).unwrap();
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
