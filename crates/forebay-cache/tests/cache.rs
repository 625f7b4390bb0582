//! The cache, the catalog and the sweeper over an origin in memory.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use forebay_cache::{Cache, CacheOptions, Catalog, CatalogOptions, Policy, Pool, Sweeper};
use forebay_origin::testing::MemoryOrigin;
use forebay_origin::{Attr, Error, Origin};
use forebay_tier::{DirectoryTier, Tier};

const MIB: usize = 1 << 20;

struct Rig {
    origin: Arc<MemoryOrigin>,
    folder: tempfile::TempDir,
}

impl Rig {
    fn new() -> Self {
        Self { origin: Arc::new(MemoryOrigin::new()), folder: tempfile::tempdir().unwrap() }
    }

    fn mount(&self, capacity: usize, policy: Policy) -> Arc<Cache> {
        let tier = DirectoryTier::open(self.folder.path(), capacity as u64, policy.ranking()).unwrap();
        let pool = Pool::new(Some(Arc::new(tier) as Arc<dyn Tier>), policy, 16 << 20);
        Cache::new(pool, self.origin.clone() as Arc<dyn Origin>, CacheOptions::default())
    }

    fn catalog(&self, ttl: Duration, negative_ttl: Duration, bytes_max: Option<u64>) -> Arc<Catalog> {
        Catalog::new(self.origin.clone(), None, CatalogOptions { ttl, negative_ttl, bytes_max })
    }

    fn file(&self, name: &str, size: usize) -> (String, Attr, Vec<u8>) {
        let mut bytes = vec![0; size];
        fastrand::Rng::with_seed(size as u64).fill(&mut bytes);
        (name.into(), self.origin.put_file(name, bytes.clone()), bytes)
    }

    /// Reads a whole file, waits for the tier to have dealt with it, and returns the bytes fetched.
    async fn read(&self, cache: &Arc<Cache>, (name, attr, bytes): &(String, Attr, Vec<u8>)) -> usize {
        let (before, file) = (self.origin.counts().bytes_read, cache.file(name.as_ref(), attr));
        for (index, expected) in bytes.chunks(300_000).enumerate() {
            assert!(cache.read(&file, index as u64 * 300_000, 300_000).await.unwrap() == expected);
        }
        // With the clock paused, this returns once no blocking work is left.
        tokio::time::sleep(Duration::from_secs(1)).await;
        (self.origin.counts().bytes_read - before) as usize
    }
}

#[tokio::test(start_paused = true)]
async fn concurrent_readers_and_a_remount_fetch_each_byte_once() {
    let rig = Rig::new();
    let (file, cache) = (rig.file("big", 9 * MIB + 17), rig.mount(64 * MIB, Policy::Lru));
    futures::future::join_all((0..4).map(|_| rig.read(&cache, &file))).await;
    assert_eq!(rig.origin.counts().bytes_read as usize, file.2.len());
    assert_eq!(rig.read(&rig.mount(64 * MIB, Policy::Lru), &file).await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_file_larger_than_the_cache_streams_once_under_every_policy() {
    for policy in [Policy::Lru, Policy::Lfu, Policy::Fifo, Policy::Lifo, Policy::Epoch] {
        let rig = Rig::new();
        let file = rig.file("big", 40 * MIB);
        assert_eq!(rig.read(&rig.mount(4 * MIB, policy), &file).await, 40 * MIB, "{policy:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn each_policy_gives_up_what_its_name_says() {
    for (policy, gone) in [(Policy::Fifo, 0), (Policy::Lru, 1), (Policy::Lfu, 2), (Policy::Lifo, 3), (Policy::Epoch, 4)]
    {
        let rig = Rig::new();
        let files: Vec<_> = (0..5).map(|index| rig.file(&index.to_string(), MIB - index)).collect();
        let cache = rig.mount(9 * MIB / 2, policy);
        for index in [0, 1, 2, 3, 1, 1, 2, 0, 0, 3, 3, 4] {
            rig.read(&cache, &files[index]).await;
        }
        let absent = |index: &usize| !cache.has_start(&cache.file(files[*index].0.as_ref(), &files[*index].1));
        assert_eq!((0..5).filter(absent).collect::<Vec<_>>(), [gone], "{policy:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn epoch_keeps_an_earlier_jobs_files_only_while_they_are_read() {
    let rig = Rig::new();
    let set = |name: &str| (0..600).map(|index| rig.file(&format!("{name}{index}"), 100_000)).collect::<Vec<_>>();
    let (mut first, mut second, mut random) = (set("a"), set("b"), fastrand::Rng::with_seed(1));
    let mut epoch = async |files: &mut Vec<_>| {
        let (cache, mut fetched) = (rig.mount(30 * MIB, Policy::Epoch), 0);
        random.shuffle(files);
        for file in files.iter() {
            fetched += rig.read(&cache, file).await;
        }
        fetched as f64 / 60e6
    };
    assert_eq!(epoch(&mut first).await, 1.0);
    assert!(epoch(&mut first).await < 0.52);
    assert_eq!(epoch(&mut second).await, 1.0);
    assert!(epoch(&mut second).await < 0.52);
}

#[tokio::test(start_paused = true)]
async fn damage_costs_a_fetch_and_no_wrong_byte() {
    let rig = Rig::new();
    let file = rig.file("big", 7 * MIB);
    let damages: [fn(&mut Vec<u8>); 3] =
        [|bytes| bytes[MIB + 9000] ^= 1, |bytes| bytes.fill(0), |bytes| bytes.truncate(5000)];
    for damage in damages {
        rig.read(&rig.mount(64 * MIB, Policy::Lru), &file).await;
        for folder in std::fs::read_dir(rig.folder.path().join("blocks")).unwrap() {
            for segment in std::fs::read_dir(folder.unwrap().path()).unwrap().map(|entry| entry.unwrap().path()) {
                let mut bytes = std::fs::read(&segment).unwrap();
                damage(&mut bytes);
                std::fs::write(segment, bytes).unwrap();
            }
        }
        assert!(rig.read(&rig.mount(64 * MIB, Policy::Lru), &file).await >= MIB);
    }
}

#[tokio::test(start_paused = true)]
async fn a_replaced_file_is_an_error_and_a_renamed_one_is_still_cached() {
    let rig = Rig::new();
    let (file, cache) = (rig.file("old", 8 * MIB), rig.mount(64 * MIB, Policy::Lru));
    let open = cache.file("old".as_ref(), &file.1);
    assert!(cache.read(&open, 0, 10).await.unwrap() == file.2[..10]);
    let replacement = rig.file("old", 8 * MIB + 1);
    assert_eq!(cache.read(&open, 5 << 20, 10).await, Err(Error::Changed));

    rig.read(&cache, &replacement).await;
    let renamed = rig.file("new", 8 * MIB + 1);
    cache.adopt("new".as_ref(), &renamed.1, cache.file("old".as_ref(), &replacement.1).object);
    assert_eq!(rig.read(&rig.mount(64 * MIB, Policy::Lru), &renamed).await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_sweep_across_directories_fetches_their_other_files_of_that_type() {
    let rig = Rig::new();
    let files: Vec<_> = (0..200).map(|index| rig.file(&format!("train/{}/{index}.jpg", index % 50), 1000)).collect();
    let others = [rig.file("train/0/labels.csv", 1000), rig.file("test/0/0.jpg", 1000)];
    let cache = rig.mount(64 * MIB, Policy::Lru);
    let sweeper = Sweeper::new(cache.clone(), rig.catalog(Duration::ZERO, Duration::ZERO, None));
    for file in &files[..20] {
        sweeper.note(&cache.file(file.0.as_ref(), &file.1));
        rig.read(&cache, file).await;
    }
    let cached = |file: &(String, Attr, Vec<u8>)| cache.has_start(&cache.file(file.0.as_ref(), &file.1));
    assert!(files.iter().all(cached) && !others.iter().any(cached));
    assert_eq!(rig.origin.counts().bytes_read, 200_000);
}

#[tokio::test(start_paused = true)]
async fn a_job_that_reads_as_it_lists_its_way_down_is_fetched_ahead_of() {
    for (lists_first, is_swept) in [(false, true), (true, false)] {
        let rig = Rig::new();
        let leaf = |number: usize| format!("top/{}/{}/{}/file", number >> 2, number >> 1 & 1, number & 1);
        let files: Vec<_> = (0..8).map(|number| rig.file(&leaf(number), 1000)).collect();
        let cache = rig.mount(64 * MIB, Policy::Lru);
        let sweeper = Sweeper::new(cache.clone(), rig.catalog(Duration::ZERO, Duration::ZERO, None));
        let list_down_to = |file: &str| {
            let above = Path::new(file).ancestors().skip(1).collect::<Vec<_>>();
            above.iter().rev().for_each(|directory| sweeper.note_listing(directory));
        };
        files.iter().filter(|_| lists_first).for_each(|file| list_down_to(&file.0));
        for file in &files[..3] {
            if !lists_first {
                list_down_to(&file.0);
            }
            sweeper.note(&cache.file(file.0.as_ref(), &file.1));
            rig.read(&cache, file).await;
        }
        assert_eq!(cache.has_start(&cache.file(files[7].0.as_ref(), &files[7].1)), is_swept);
    }
}

#[tokio::test(start_paused = true)]
async fn readers_of_headers_soon_get_no_more_than_a_block() {
    let rig = Rig::new();
    let cache = rig.mount(64 * MIB, Policy::Lru);
    for number in 0..10 {
        let (name, attr, bytes) = rig.file(&number.to_string(), 5 * MIB);
        assert!(cache.read(&cache.file(name.as_ref(), &attr), 0, 10).await.unwrap() == bytes[..10]);
        tokio::time::sleep(Duration::from_secs(20)).await;
    }
    assert_eq!(rig.origin.counts().bytes_read as usize, (4 * 4 + 6) * MIB);
}

#[tokio::test]
async fn answers_last_as_long_as_their_ttl_and_never_hide_our_own_changes() {
    let rig = Rig::new();
    let (fresh, endless) =
        (rig.catalog(Duration::ZERO, Duration::ZERO, None), rig.catalog(Duration::MAX, Duration::MAX, None));
    let size = async |catalog: &Arc<Catalog>, path: &str| {
        catalog.stat(path.as_ref(), None).await.unwrap().attr.map(|a| a.size)
    };
    rig.file("d/a", 1);
    for catalog in [&fresh, &endless] {
        catalog.list("d".as_ref()).await.unwrap();
    }
    let (_, b) = (rig.file("d/a", 2), rig.file("d/b", 3));
    assert_eq!([size(&fresh, "d/a").await, size(&fresh, "d/b").await], [Some(2), Some(3)]);
    assert_eq!([size(&endless, "d/a").await, size(&endless, "d/b").await], [Some(1), None]);
    endless.record("d/b".as_ref(), Some(b.1));
    endless.outdate("d/a".as_ref());
    assert_eq!([size(&endless, "d/a").await, size(&endless, "d/b").await], [Some(2), Some(3)]);
}

#[tokio::test]
async fn a_listing_is_whole_though_it_exceeds_the_limit_or_is_forgotten_midway() {
    let rig = Rig::new();
    let names: Vec<_> = (0..1000).map(|index| format!("{index:04}")).collect();
    names.iter().for_each(|name| drop(rig.file(name, 0)));
    let catalog = rig.catalog(Duration::MAX, Duration::ZERO, Some(2000));
    catalog.stat(Path::new(""), None).await.unwrap();
    let mut listing = catalog.list(Path::new("")).await.unwrap();
    let mut entries = listing.after(OsStr::new(""), 400).await.unwrap();
    catalog.forget_tree(Path::new(""));
    entries.extend(listing.after(OsStr::new("0399"), 5000).await.unwrap());
    assert_eq!(entries.iter().map(|entry| entry.name.to_str().unwrap()).collect::<Vec<_>>(), names);
}
