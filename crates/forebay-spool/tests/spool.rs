//! Random work on a spool beside a plain copy of the file, with a death at the end.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use forebay_spool::{Claims, Options, Spool, recover};
use forebay_tier::{DirectoryTier, Tier};

struct Scene(tempfile::TempDir);

impl Scene {
    fn new(content: &[u8]) -> Self {
        let scene = Self(tempfile::tempdir_in("/dev/shm").unwrap());
        fs::write(scene.path("file"), content).unwrap();
        scene
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn origin(&self) -> File {
        File::options().read(true).write(true).open(self.path("file")).unwrap()
    }

    fn tier(&self, name: &str) -> Arc<dyn Tier> {
        Arc::new(DirectoryTier::open(&self.path(name), 64 << 20, |_| 0).unwrap())
    }

    fn spool(&self, bytes_max: u64, claims: Option<Claims>) -> Spool {
        let options = Options { path: self.path("file"), bytes_max, returns_early: true, claims };
        Spool::new(Arc::new(self.origin()), self.tier("tier"), options).unwrap()
    }

    fn paused_spool(&self) -> Spool {
        let spool = self.spool(u64::MAX, None);
        spool.set_paused(true);
        spool
    }

    fn read(&self, spool: &Spool, offset: usize, length: usize) -> Vec<u8> {
        let (range, mut bytes) = (offset as u64..(offset + length) as u64, vec![0; length]);
        spool.await_others(range.clone()).unwrap();
        let overlay = spool.overlay(range).unwrap();
        self.origin().read_at(&mut bytes, offset as u64).unwrap();
        overlay.apply(&mut bytes).unwrap();
        bytes
    }

    /// The vault as a kill would leave it now, in a tier of its own. The spool must be paused.
    fn left_behind(&self) -> (Arc<dyn Tier>, PathBuf) {
        self.abandon(&fs::read_dir(self.path("tier/vaults")).unwrap().next().unwrap().unwrap().path())
    }

    fn abandon(&self, blobs: &Path) -> (Arc<dyn Tier>, PathBuf) {
        let vault = self.path(&format!("left/vaults/{:032x}.spool", 1));
        fs::create_dir_all(&vault).unwrap();
        for blob in fs::read_dir(blobs).unwrap().map(Result::unwrap) {
            fs::copy(blob.path(), vault.join(blob.file_name())).unwrap();
        }
        (self.tier("left"), vault)
    }
}

fn scribble(random: &mut fastrand::Rng, spool: &Spool, truth: &mut Vec<u8>, end: usize) {
    let length_max = [50, 5000, 700_000][random.usize(..3)].min(end);
    let length = random.usize(1..=length_max);
    let (offset, bytes) = (random.usize(..=end - length), vec![random.u8(1..); length]);
    spool.write(offset as u64, &[&bytes]).unwrap();
    truth.resize(truth.len().max(offset + length), 0);
    truth[offset..][..length].copy_from_slice(&bytes);
}

#[test]
fn reads_and_the_origin_agree_with_a_plain_file() {
    for seed in 0..12 {
        let (mut random, mut truth) = (fastrand::Rng::with_seed(seed), vec![9; 100_000]);
        let scene = Scene::new(&truth);
        let spool = scene.spool([1000, 1 << 20, u64::MAX][seed as usize % 3], None);
        for _ in 0..60 {
            match random.u8(..12) {
                0 => spool.flush().unwrap(),
                1 => spool.set_paused(random.bool()),
                2 => spool.catch_up().unwrap(),
                3 => {
                    truth.resize(random.usize(1..2 << 20), 0);
                    spool.resize(truth.len() as u64).unwrap();
                }
                _ => scribble(&mut random, &spool, &mut truth, 2 << 20),
            }
            let offset = random.usize(..truth.len());
            assert!(scene.read(&spool, offset, truth.len() - offset) == truth[offset..], "seed {seed}");
        }
        spool.close(false).unwrap();
        assert!(fs::read(scene.path("file")).unwrap() == truth, "seed {seed}");
        assert_eq!(scene.tier("tier").usage().pinned_bytes, 0);
    }
}

#[test]
fn a_recovery_gives_the_last_flush() {
    for seed in 0..12 {
        let (mut random, mut truth) = (fastrand::Rng::with_seed(seed), vec![9; 1 << 20]);
        let (scene, mut flushed) = (Scene::new(&truth), truth.clone());
        let spool = scene.paused_spool();
        for step in 0..30 {
            match random.u8(..8) {
                0 => flushed = spool.flush().map(|()| truth.clone()).unwrap(),
                1 if step < 10 => spool.catch_up().unwrap(),
                _ => scribble(&mut random, &spool, &mut truth, 1 << 20),
            }
        }
        let outcomes = recover(&*scene.left_behind().0, None).unwrap();
        assert!(matches!(outcomes[..], [Ok(_)]) && fs::read(scene.path("file")).unwrap() == flushed, "seed {seed}");
    }
}

#[test]
fn a_damaged_spool_changes_nothing_unless_it_can_be_read() {
    for seed in 0..100 {
        let (mut random, scene) = (fastrand::Rng::with_seed(seed), Scene::new(b"old"));
        let spool = scene.paused_spool();
        spool.write(0, &[b"new"]).and_then(|()| spool.write(3, &[b" and more"])).and_then(|()| spool.flush()).unwrap();
        let (tier, vault) = scene.left_behind();
        let mut blobs: Vec<_> = fs::read_dir(&vault).unwrap().map(|blob| blob.unwrap().path()).collect();
        blobs.sort();
        let blob: &Path = &blobs[random.usize(..blobs.len())];
        let mut bytes = fs::read(blob).unwrap();
        let place = random.usize(..bytes.len());
        bytes[place] ^= 1 << random.u8(..8);
        fs::write(blob, bytes).unwrap();
        let outcomes = recover(&*tier, None).unwrap();
        let expected = if matches!(outcomes[..], [Ok(_)]) { "new and more" } else { "old" };
        assert_eq!(fs::read_to_string(scene.path("file")).unwrap(), expected, "seed {seed}");
        assert_eq!(vault.exists(), expected == "old", "seed {seed}");
        // A hundred open spools would use up the usual 1,024 descriptors.
        spool.close(false).unwrap();
    }
}

#[test]
fn paused_writers_take_turns_on_the_same_bytes() {
    let (mut random, mut truth) = (fastrand::Rng::with_seed(1), vec![0; 100_000]);
    let scene = Scene::new(&truth);
    let spools = [0, 1, 2].map(|rank| scene.spool(u64::MAX, Some(Claims::new(scene.origin(), false, rank).unwrap())));
    spools.iter().for_each(|spool| spool.set_paused(true));
    for _ in 0..60 {
        let (writer, reader) = (&spools[random.usize(..3)], &spools[random.usize(..3)]);
        scribble(&mut random, writer, &mut truth, 100_000);
        let offset = random.usize(..90_000);
        assert!(scene.read(reader, offset, 10_000) == truth[offset..][..10_000]);
    }
    spools.iter().for_each(|spool| spool.close(false).unwrap());
    assert!(fs::read(scene.path("file")).unwrap() == truth);
}

#[test]
fn version_1_is_still_recovered() {
    let scene = Scene::new(b"");
    let (tier, _) = scene.abandon(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/spool-1"));
    // The sample's file is long gone, so its copy is made here.
    fs::create_dir(scene.path("39322")).and_then(|()| fs::write(scene.path("39322/file"), "")).unwrap();
    assert!(matches!(recover(&*tier, Some(scene.0.path())).unwrap()[..], [Ok(_)]));
    assert_eq!(fs::read_to_string(scene.path("39322/file")).unwrap(), "new and more");
}

#[test]
fn a_backup_that_has_been_put_in_its_place_is_left_alone() {
    let scene = Scene::new(b"old");
    let spool = scene.paused_spool();
    spool.write(0, &[b"new"]).and_then(|()| spool.flush()).unwrap();
    scene.origin().set_modified(std::time::SystemTime::now() - std::time::Duration::from_secs(60)).unwrap();
    let outcomes = recover(&*scene.left_behind().0, None).unwrap();
    assert!(matches!(&outcomes[..], [Err(kept)] if kept.incomplete == Some(scene.path("file"))));
    assert_eq!(fs::read_to_string(scene.path("file")).unwrap(), "old");
}

#[test]
fn many_flushes_hold_few_descriptors() {
    let scene = Scene::new(b"");
    let spool = scene.paused_spool();
    (0..500).try_for_each(|offset| spool.write(offset, &[b"x"]).and_then(|()| spool.flush())).unwrap();
    assert!(fs::read_dir(scene.left_behind().1).unwrap().count() < 500);
    spool.close(false).unwrap();
    assert!(fs::read(scene.path("file")).unwrap() == [b'x'; 500]);
}

#[test]
fn a_flush_that_meets_a_landing_leaves_no_empty_manifest() {
    let scene = Scene::new(b"");
    let spool = scene.spool(u64::MAX, None);
    (0..3000).try_for_each(|offset| spool.write(offset, &[b"x"]).and_then(|()| spool.flush())).unwrap();
    spool.settle().unwrap();
    assert_eq!(fs::read_dir(scene.left_behind().1).unwrap().count(), 1);
}
