//! A tier in memory whose process can die at any step, and whose machine can lose what was not synced.

use std::collections::BTreeMap;
use std::io::{self, IoSlice};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use forebay_tier::{Blob, BlockId, Displace, Lifetime, Tier, Usage, Vault};
use parking_lot::Mutex;

#[derive(Default)]
struct Contents {
    now: Vec<u8>,
    synced: Vec<u8>,
}

type Shared = Arc<Mutex<Contents>>;

#[derive(Default)]
struct Folder {
    now: BTreeMap<u64, Shared>,
    synced: BTreeMap<u64, Shared>,
}

#[derive(Default)]
struct Machine {
    folders: Vec<Folder>,
    boot: u64,
    /// Which process may act.
    process: u64,
    steps: u64,
    fatal_step: Option<u64>,
    on_death: Option<Box<dyn Fn() + Send>>,
    /// How long the next large write takes.
    stall: Option<Duration>,
}

/// One process's view of the machine.
#[derive(Clone)]
pub struct CrashingTier {
    machine: Arc<Mutex<Machine>>,
    process: u64,
    capacity_bytes: u64,
}

impl CrashingTier {
    pub fn new(capacity_bytes: u64) -> Self {
        Self { machine: Arc::default(), process: 0, capacity_bytes }
    }

    pub fn steps(&self) -> u64 {
        self.machine.lock().steps
    }

    pub fn die_at(&self, step: u64, on_death: impl Fn() + Send + 'static) {
        let mut machine = self.machine.lock();
        (machine.fatal_step, machine.on_death) = (Some(step), Some(Box::new(on_death) as _));
    }

    pub fn stall_next_large_write(&self, span: Duration) {
        self.machine.lock().stall = Some(span);
    }

    pub fn is_dead(&self) -> bool {
        self.machine.lock().process != self.process
    }

    pub fn kill(&self) {
        self.machine.lock().process = self.process + 1;
    }

    pub fn is_empty(&self) -> bool {
        self.machine.lock().folders.iter().all(|folder| folder.now.is_empty())
    }

    /// The next process. After a power cut, each page and each name that was not synced may or may not be there.
    pub fn restart(&self, power_cut: Option<&mut fastrand::Rng>) -> Self {
        self.kill();
        let mut machine = self.machine.lock();
        machine.fatal_step = None;
        if let Some(random) = power_cut {
            machine.boot += 1;
            for folder in &mut machine.folders {
                let mut names = folder.synced.clone();
                names.retain(|number, _| folder.now.contains_key(number) || random.bool());
                names.extend(folder.now.clone().into_iter().filter(|_| random.bool()));
                for contents in names.values() {
                    let Contents { now, synced } = &mut *contents.lock();
                    let mut kept = synced.clone();
                    kept.resize(random.usize(synced.len()..=now.len()), 0);
                    kept.chunks_mut(512)
                        .zip(now.chunks(512))
                        .filter(|_| random.bool())
                        .for_each(|(old, new)| old.copy_from_slice(&new[..old.len()]));
                    (*now, *synced) = (kept.clone(), kept);
                }
                (folder.now, folder.synced) = (names.clone(), names);
            }
        }
        Self { process: machine.process, ..self.clone() }
    }

    /// Does one step, unless the process has died. In its fatal step, `work` is told to do half.
    fn step<T>(&self, work: impl FnOnce(&mut Machine, bool) -> T) -> io::Result<T> {
        let mut machine = self.machine.lock();
        let dead = || Err(io::Error::other("the process has died"));
        if machine.process != self.process {
            return dead();
        }
        machine.steps += 1;
        let is_fatal = machine.fatal_step == Some(machine.steps);
        let result = work(&mut machine, is_fatal);
        if is_fatal {
            machine.process += 1;
            machine.on_death.take().unwrap()();
            return dead();
        }
        Ok(result)
    }
}

impl Tier for CrashingTier {
    fn put(&self, _: BlockId, _: &[IoSlice<'_>], _: Displace) -> bool {
        false
    }

    fn has_room(&self, _: u64, _: Displace) -> bool {
        false
    }

    fn contains(&self, _: BlockId) -> bool {
        false
    }

    fn read(&self, _: BlockId, _: usize, _: &mut [u8]) -> bool {
        false
    }

    fn discard(&self, _: BlockId) {}

    fn leftovers_reused(&self) -> u64 {
        0
    }

    fn usage(&self) -> Usage {
        Usage { capacity_bytes: self.capacity_bytes, ..Usage::default() }
    }

    fn share_uses(&self) {}

    fn has_held_vault(&self, _: Option<u64>) -> bool {
        false
    }

    fn create_vault(&self, _: Lifetime) -> io::Result<Arc<dyn Vault>> {
        self.step(|machine, _| {
            machine.folders.push(Folder::default());
            Arc::new(CrashingVault(self.clone(), machine.folders.len() - 1)) as _
        })
    }

    fn abandoned_vaults(&self, _: Option<u64>) -> io::Result<Vec<Arc<dyn Vault>>> {
        let count = self.machine.lock().folders.len();
        Ok((0..count).map(|index| Arc::new(CrashingVault(self.clone(), index)) as _).collect())
    }
}

struct CrashingVault(CrashingTier, usize);

impl Vault for CrashingVault {
    fn location(&self) -> &Path {
        Path::new("memory")
    }

    fn boot(&self) -> u64 {
        self.0.machine.lock().boot
    }

    fn reserve(&self, total_bytes: u64) -> bool {
        total_bytes <= self.0.capacity_bytes
    }

    fn make_room(&self, _: u64) -> bool {
        false
    }

    fn blobs(&self) -> io::Result<Vec<u64>> {
        Ok(self.0.machine.lock().folders[self.1].now.keys().copied().collect())
    }

    fn open(&self, number: u64) -> io::Result<Arc<dyn Blob>> {
        let contents = self.0.step(|machine, _| machine.folders[self.1].now.entry(number).or_default().clone())?;
        Ok(Arc::new(CrashingBlob(self.0.clone(), contents)))
    }

    fn remove(&self, number: u64) -> io::Result<()> {
        self.0.step(|machine, _| drop(machine.folders[self.1].now.remove(&number)))
    }

    fn sync(&self) -> io::Result<()> {
        self.0.step(|machine, is_fatal| {
            let folder = &mut machine.folders[self.1];
            folder.synced = if is_fatal { folder.synced.clone() } else { folder.now.clone() };
        })
    }
}

struct CrashingBlob(CrashingTier, Shared);

impl Blob for CrashingBlob {
    fn write_at(&self, slices: &[IoSlice<'_>], offset: u64) -> io::Result<()> {
        let bytes = slices.iter().map(|slice| &slice[..]).collect::<Vec<_>>().concat();
        let stall = self.0.machine.lock().stall.take_if(|_| bytes.len() >= 64 << 10);
        stall.into_iter().for_each(std::thread::sleep);
        self.0.step(|_, is_fatal| {
            let (bytes, now) = (&bytes[..bytes.len() >> u8::from(is_fatal)], &mut self.1.lock().now);
            let end = offset as usize + bytes.len();
            now.resize(now.len().max(end), 0);
            now[offset as usize..end].copy_from_slice(bytes);
        })
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let contents = self.1.lock();
        buffer.copy_from_slice(
            contents.now.get(offset as usize..offset as usize + buffer.len()).ok_or(io::ErrorKind::UnexpectedEof)?,
        );
        Ok(())
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.1.lock().now.len() as u64)
    }

    fn start_sync(&self, _: Range<u64>) {}

    fn sync(&self) -> io::Result<()> {
        self.0.step(|_, is_fatal| {
            let Contents { now, synced } = &mut *self.1.lock();
            if !is_fatal {
                synced.clone_from(now);
            }
        })
    }
}
