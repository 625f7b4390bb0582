//! What every tier must do, checked on a disk and on tmpfs.

use std::fs;
use std::io::IoSlice;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use forebay_tier::{BlockId, DirectoryTier, Displace, Lifetime, ObjectId, Tier};

const MIB: u64 = 1 << 20;

struct Medium(tempfile::TempDir);

impl Medium {
    fn root(&self) -> PathBuf {
        self.0.path().join("tier")
    }

    fn open(&self, capacity_bytes: u64) -> impl Tier {
        DirectoryTier::open(&self.root(), capacity_bytes, |history| history.used).unwrap()
    }
}

fn on_each_medium(check: impl Fn(&Medium)) {
    for parent in [env!("CARGO_TARGET_TMPDIR"), "/dev/shm"] {
        check(&Medium(tempfile::tempdir_in(parent).unwrap()));
    }
}

fn space_taken(path: &Path) -> u64 {
    let inside: u64 = fs::read_dir(path).into_iter().flatten().map(|entry| space_taken(&entry.unwrap().path())).sum();
    inside + fs::metadata(path).unwrap().blocks() * 512
}

fn block(object: u64, index: u32) -> BlockId {
    BlockId { object: ObjectId::of(&[&object.to_le_bytes()]), index }
}

fn put(tier: &impl Tier, block: BlockId, size: u64, displace: Displace) -> bool {
    tier.put(block, &[IoSlice::new(&vec![block.index as u8 + 1; size as usize])], displace)
}

fn reads_back(tier: &impl Tier, block: BlockId) -> bool {
    let mut bytes = [0; 10];
    tier.read(block, 5, &mut bytes) && bytes == [block.index as u8 + 1; 10]
}

#[test]
fn blocks_outlive_the_process_and_the_ledger() {
    on_each_medium(|medium| {
        let stored = [block(1, 0), block(1, 3), block(1, 20), block(2, 0)];
        let tier = medium.open(16 * MIB);
        assert!(stored.iter().all(|block| put(&tier, *block, MIB, Displace::Nothing)));
        let usage = tier.usage();
        drop(tier);
        for ledger in [None, Some(&b""[..]), Some(&[0xAB; 100])] {
            ledger.inspect(|bytes| fs::write(medium.root().join("ledger"), bytes).unwrap());
            let tier = medium.open(16 * MIB);
            assert!(stored.iter().all(|block| reads_back(&tier, *block)));
            assert!(!tier.contains(block(1, 2)));
            assert!(tier.usage().cached_bytes.abs_diff(usage.cached_bytes) <= 4096);
        }
    });
}

#[test]
fn any_damage_to_the_ledger_leaves_the_books_right() {
    let (medium, mut random) = (Medium(tempfile::tempdir_in("/dev/shm").unwrap()), fastrand::Rng::with_seed(1));
    let tier = medium.open(MIB);
    assert!((0..20).all(|object| put(&tier, block(object, 0), 1000, Displace::Nothing)));
    for _ in 0..200 {
        let mut ledger = fs::read(medium.root().join("ledger")).unwrap();
        let at = random.usize(..ledger.len());
        match random.bool() {
            true => ledger[at] ^= 1 << random.u8(..8),
            false => random.fill(&mut ledger[at..]),
        }
        fs::write(medium.root().join("ledger"), ledger).unwrap();
        assert_eq!(medium.open(MIB).usage(), tier.usage());
        assert_eq!(tier.usage().cached_bytes / 4096, 21);
    }
}

#[test]
fn one_budget_holds_for_all_who_share_it() {
    on_each_medium(|medium| {
        std::thread::scope(|scope| {
            for seed in 0..3 {
                scope.spawn(move || {
                    let (tier, mut random) = (medium.open(4 * MIB), fastrand::Rng::with_seed(seed));
                    for _ in 0..800 {
                        let block = block(random.u64(..300), random.u32(..10));
                        put(&tier, block, 20 + block.object.0[0] % 100_000, Displace::Anything);
                        assert!(tier.usage().cached_bytes <= 4 * MIB);
                    }
                });
            }
        });
        assert!((3 * MIB..=4 * MIB).contains(&space_taken(&medium.root())));
    });
}

#[test]
fn each_process_sees_what_another_stores_and_evicts() {
    on_each_medium(|medium| {
        let (one, other) = (medium.open(3 * MIB), medium.open(3 * MIB));
        assert!(put(&one, block(1, 0), MIB, Displace::Anything) && put(&one, block(2, 0), MIB, Displace::Anything));
        assert!(reads_back(&other, block(1, 0)));
        assert!(put(&other, block(3, 0), MIB, Displace::Anything));
        assert_eq!([1, 2, 3].map(|object| reads_back(&one, block(object, 0))), [true, false, true]);
    });
}

#[test]
fn a_block_displaces_only_what_it_may() {
    on_each_medium(|medium| {
        let earlier = medium.open(3 * MIB);
        assert!([1, 2].iter().all(|object| put(&earlier, block(*object, 0), MIB, Displace::Nothing)));
        let tier = medium.open(3 * MIB);
        assert!(reads_back(&tier, block(1, 0)));
        assert!(!put(&tier, block(3, 0), MIB, Displace::Nothing));
        assert!(put(&tier, block(3, 0), MIB, Displace::Leftovers));
        assert!(!put(&tier, block(4, 0), MIB, Displace::Leftovers));
        assert_eq!([1, 2, 3].map(|object| tier.contains(block(object, 0))), [true, false, true]);
    });
}

#[test]
fn a_tier_that_is_deleted_starts_again() {
    on_each_medium(|medium| {
        let tier = medium.open(3 * MIB);
        assert!(put(&tier, block(1, 0), MIB, Displace::Anything));
        fs::remove_dir_all(medium.root()).unwrap();
        assert!(!reads_back(&tier, block(1, 0)));
        assert!(put(&tier, block(2, 0), MIB, Displace::Nothing) && put(&tier, block(3, 0), MIB, Displace::Nothing));
        assert!(reads_back(&tier, block(2, 0)));
        assert_eq!(fs::metadata(medium.root()).unwrap().mode() & 0o777, 0o700);
    });
}

#[test]
fn pinned_bytes_push_out_blocks_and_wait_for_a_new_holder() {
    on_each_medium(|medium| {
        let tier = medium.open(3 * MIB);
        assert!(put(&tier, block(1, 0), MIB, Displace::Anything));
        let vault = tier.create_vault(Lifetime::Lasting { label: 1 }).unwrap();
        assert!(!vault.reserve(3 * MIB) && tier.contains(block(1, 0)));
        assert!(vault.reserve(2 * MIB) && !tier.contains(block(1, 0)));
        assert!(!put(&tier, block(1, 0), MIB, Displace::Anything));
        vault.open(7).unwrap().write_at(&[IoSlice::new(b"kept")], 0).unwrap();
        assert!(tier.abandoned_vaults(None).unwrap().is_empty());
        drop(vault);

        let later = medium.open(3 * MIB);
        assert!(later.abandoned_vaults(Some(2)).unwrap().is_empty());
        let vault = later.abandoned_vaults(Some(1)).unwrap().pop().unwrap();
        let mut bytes = [0; 4];
        vault.open(7).unwrap().read_at(&mut bytes, 0).unwrap();
        assert_eq!((&bytes, vault.blobs().unwrap(), later.usage().pinned_bytes), (b"kept", vec![7], 2 * MIB));
        vault.remove(7).unwrap();
        drop(vault);
        assert_eq!(tier.usage().pinned_bytes, 0);
    });
}

#[test]
fn a_link_in_the_place_of_the_tier_is_refused() {
    on_each_medium(|medium| {
        std::os::unix::fs::symlink(medium.0.path(), medium.root()).unwrap();
        let error = DirectoryTier::open(&medium.root(), MIB, |_| 0).err().unwrap();
        assert!(error.to_string().contains("is a link"));
    });
}
