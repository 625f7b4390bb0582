//! A job that is cut short at each step of its journal and of its drain, by a death or by a power cut.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use forebay_drain::Durability;
use forebay_fs::{NodeId, Result};
use forebay_origin::Error;
use forebay_origin::testing::{MemoryOrigin, Moment};
use parking_lot::Mutex;
use rustix::fs::OFlags;

use crate::crashing_tier::CrashingTier;
use crate::program::{PART_BYTES, Program, bucket, files_of, noise};

type Files = BTreeMap<PathBuf, Vec<u8>>;

#[derive(Debug)]
enum Step {
    Save(PathBuf, Vec<u8>),
    Append(PathBuf, Vec<u8>),
    Rename(PathBuf, PathBuf),
    Unlink(PathBuf),
    Mkdir(PathBuf),
    Fsync,
    Pause,
}

impl Step {
    async fn run(&self, program: &Program) -> Result<()> {
        match self {
            Self::Save(path, bytes) => program.save(path, bytes).await,
            Self::Append(path, bytes) => {
                let file = program.open(path, OFlags::WRONLY).await?;
                program.write(file, program.stat(path).await?.size as usize, bytes).await?;
                program.close(file).await
            }
            Self::Rename(from, to) => program.rename(from, to).await,
            Self::Unlink(path) => program.unlink(path).await,
            Self::Mkdir(path) => program.mkdir(path).await,
            Self::Fsync => program.fs.fsync(NodeId::ROOT, forebay_fs::Handle(0), false).await,
            Self::Pause => {
                tokio::time::sleep(Duration::from_millis(1500)).await;
                Ok(())
            }
        }
    }

    fn after(&self, files: &Files) -> Files {
        let mut files = files.clone();
        match self {
            Self::Save(path, bytes) => drop(files.insert(path.clone(), bytes.clone())),
            Self::Append(path, bytes) => files.get_mut(path).unwrap().extend(bytes),
            Self::Rename(from, to) => {
                let moved: Vec<_> = files.extract_if(.., |path, _| path.starts_with(from)).collect();
                files.extend(
                    moved
                        .into_iter()
                        .map(|(path, bytes)| (to.iter().chain(path.strip_prefix(from).unwrap()).collect(), bytes)),
                );
            }
            Self::Unlink(path) => drop(files.remove(path)),
            Self::Mkdir(_) | Self::Fsync | Self::Pause => {}
        }
        files
    }
}

/// Three checkpoints, each saved in one of the usual ways, with other work in between.
fn job(random: &mut fastrand::Rng) -> Vec<Step> {
    let mut steps = vec![Step::Save("notes".into(), noise(random, 5000))];
    for number in 0..3 {
        let done = PathBuf::from(format!("step{number}"));
        let directory = if random.bool() { done.clone() } else { PathBuf::from("partial") };
        steps.push(Step::Mkdir(directory.clone()));
        for shard in ["x", "y"] {
            let size = random.usize(5000..3 * PART_BYTES);
            steps.push(Step::Save(directory.join(shard), noise(random, size)));
        }
        steps.extend((directory != done).then_some(Step::Rename(directory, done)));
        let name = format!("\0step{number}").into_bytes();
        match random.bool() {
            true => steps.push(Step::Save("latest".into(), name)),
            false => steps.extend([Step::Save("next".into(), name), Step::Rename("next".into(), "latest".into())]),
        }
        steps.extend(
            ["x", "y"]
                .iter()
                .filter(|_| number > 0)
                .map(|shard| Step::Unlink(format!("step{}/{shard}", number - 1).into())),
        );
    }
    for _ in 0..8 {
        let extra = match random.u8(..5) {
            0 => Step::Save("notes".into(), noise(random, 9000)),
            1 => Step::Append("notes".into(), noise(random, 9000)),
            2 => Step::Pause,
            _ => Step::Fsync,
        };
        steps.insert(random.usize(1..=steps.len()), extra);
    }
    steps
}

/// Whether the origin shows the job at some step, or on its way to the next.
///
/// A file that the job went on to replace or delete may lag, since that work need not be sent.
fn is_on_the_way(origin: &Files, history: &[Files]) -> bool {
    let paths: Vec<_> = history.iter().flat_map(|files| files.keys()).chain(origin.keys()).collect();
    (0..history.len()).any(|step| {
        paths.iter().all(|path| {
            let shows = |files: &Files| files.get(*path) == origin.get(*path);
            let is_overtaken = history[step..].iter().any(|later| later.get(*path) != history[step].get(*path));
            history[step..].iter().take(2).any(shows) || (is_overtaken && history[..step].iter().any(shows))
        })
    })
}

/// Whether the checkpoint that the marker names is there, whole.
fn has_a_checkpoint(origin: &Files, history: &[Files]) -> bool {
    let Some(marker) = origin.get(Path::new("latest")) else { return true };
    ["x", "y"].map(|shard| Path::new(str::from_utf8(&marker[1..]).unwrap()).join(shard)).iter().all(|path| {
        origin.get(path).is_some_and(|bytes| history.iter().find_map(|files| files.get(path)) == Some(bytes))
    })
}

#[derive(Clone, Copy, Debug)]
enum Crash {
    Never,
    InTier(u64),
    AtOrigin(u64, Moment),
}

/// Runs the job, crashes it and recovers it. Gives the steps that its tier and its origin took.
async fn trial(seed: u64, durability: Durability, crash: Crash, cuts_power: bool) -> (u64, u64) {
    let context = format!("seed {seed}, {durability:?}, {crash:?}, power cut {cuts_power}");
    let mut random = fastrand::Rng::with_seed(seed);
    let (steps, mut history) = (job(&mut random), vec![Files::new()]);
    steps.iter().for_each(|step| history.push(step.after(history.last().unwrap())));
    let (origin, tier, seen) = (bucket(), CrashingTier::new(4 << 20), Arc::new(Mutex::new(Vec::new())));
    let observed = seen.clone();
    origin.observe(move |snapshot| observed.lock().push(files_of(snapshot)));
    let program = Program::start(origin.clone(), Arc::new(tier.clone()), Some(durability), Duration::ZERO).await;
    let gone = || Error::Unavailable("the process has died".into());
    match crash {
        Crash::Never => {}
        Crash::InTier(step) => {
            let origin: MemoryOrigin = (*origin).clone();
            tier.die_at(step, move || origin.fail(Some(gone())));
        }
        Crash::AtOrigin(passing, moment) => origin.fail_change(passing, moment, gone()),
    }

    let (mut done, mut safe) = (0, 0);
    for step in &steps {
        // A process that has died may be waiting for an origin that it will never reach.
        if !matches!(tokio::time::timeout(Duration::from_secs(20), step.run(&program)).await, Ok(Ok(())))
            || tier.is_dead()
        {
            break;
        }
        done += 1;
        safe = if !cuts_power || durability == Durability::Store || matches!(step, Step::Fsync) { done } else { safe };
    }
    if done == steps.len() {
        assert!(program.finish().await.is_ok() || !matches!(crash, Crash::Never), "{context}");
    }
    let counts = (tier.steps(), origin.changes());
    tier.kill();
    program.drain().stop().await;

    origin.fail(None);
    let (Crash::InTier(salt) | Crash::AtOrigin(salt, _)) = crash else { return counts };
    let tier = tier.restart(cuts_power.then_some(&mut fastrand::Rng::with_seed(salt)));
    let program = Program::start(origin.clone(), Arc::new(tier.clone()), Some(durability), Duration::ZERO).await;
    let shown: Files =
        program.tree().await.unwrap().into_iter().filter_map(|(path, bytes)| Some((path, bytes?))).collect();
    program.finish().await.unwrap_or_else(|error| panic!("{context}: {error}"));
    let landed = files_of(origin.snapshot());

    // Under `store` the journal is not synced, so a power cut may leave the last, unacknowledged step half done.
    let is_whole = history[safe..].iter().take(done - safe + 2).any(|files| *files == landed);
    assert!(
        is_whole || (cuts_power && durability == Durability::Store && is_on_the_way(&landed, &history[done..])),
        "{context}: lost work"
    );
    assert!(shown == landed, "{context}: the next mount showed something else");
    assert!(tier.is_empty(), "{context}: the journal is left");
    for files in seen.lock().iter() {
        assert!(is_on_the_way(files, &history), "{context}: the job never passed through {:?}", files.keys());
        assert!(has_a_checkpoint(files, &history), "{context}: the marker is ahead of {:?}", files.keys());
    }
    counts
}

async fn crash_everywhere(durability: Durability, cuts_power: bool) {
    for seed in crate::seeds(1) {
        let (tier_steps, origin_steps) = trial(seed, durability, Crash::Never, false).await;
        let at_origin =
            (0..origin_steps).flat_map(|step| [Moment::Before, Moment::After].map(|when| Crash::AtOrigin(step, when)));
        for crash in (1..=tier_steps).map(Crash::InTier).chain(at_origin) {
            trial(seed, durability, crash, cuts_power).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn node_survives_a_death_at_every_step() {
    crash_everywhere(Durability::Node, false).await;
}

#[tokio::test(start_paused = true)]
async fn node_keeps_what_was_synced_through_a_power_cut_at_every_step() {
    crash_everywhere(Durability::Node, true).await;
}

#[tokio::test(start_paused = true)]
async fn store_survives_a_death_at_every_step() {
    crash_everywhere(Durability::Store, false).await;
}

#[tokio::test(start_paused = true)]
async fn store_survives_a_power_cut_at_every_step() {
    crash_everywhere(Durability::Store, true).await;
}
