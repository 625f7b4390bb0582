//! Chooses where the cache goes, and how large it is.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use forebay_cache::Policy;
use forebay_config::{Durability, Settings, Tier as TierKind};
use forebay_origin::{FileSystem, Medium};
use forebay_tier::{Cuda, DirectoryTier, GlobalTier, GpuTier, Tier};

use crate::{human_bytes, machine};

/// Where schedulers and sites say that a node's scratch space is, then where it usually is.
const SCRATCH_VARIABLES: [&str; 4] = ["SLURM_TMPDIR", "LOCAL_SCRATCH", "PBS_JOBFS", "TMPDIR"];
const SCRATCH_DIRECTORIES: [&str; 7] =
    ["/mnt/localssd", "/opt/dlami/nvme", "/local", "/scratch/local", "/scratch", "/var/tmp", "/tmp"];
const MEMORY_DIRECTORY: &str = "/dev/shm";
/// Under the 5 GiB that Kubernetes sidecars commonly get.
const CONTAINER_BYTES: u64 = 4 << 30;
/// A disk with less free than this is passed over.
const CANDIDATE_FREE_BYTES_MIN: u64 = 256 << 20;

/// An open tier, and how it came to be chosen.
pub struct Storage {
    /// The tier.
    pub tier: Arc<dyn Tier>,
    /// What it is on.
    pub kind: TierKind,
    /// The directory that the user gave, or that was chosen.
    pub directory: PathBuf,
    /// Whether Forebay chose the directory.
    pub chosen: bool,
    annex: Option<Annex>,
}

/// A second tier, which has the blocks in the first one's place.
enum Annex {
    Gpu(Arc<dyn Tier>),
    /// With its directory. It has what is written too.
    BurstBuffer(Arc<dyn Tier>, PathBuf),
}

pub(crate) fn policy(settings: &Settings) -> Policy {
    use forebay_config::Policy::*;
    match settings.policy {
        Lru => Policy::Lru,
        Lfu => Policy::Lfu,
        Fifo => Policy::Fifo,
        Lifo => Policy::Lifo,
        Epoch => Policy::Epoch,
    }
}

impl Storage {
    /// Opens the tier that the settings ask for, or else the best there is. None may lie under `covered` directories.
    ///
    /// With no room anywhere it warns and gives `None`, since reads do not need a cache.
    pub fn open(settings: &Settings, covered: &[&Path]) -> Result<Option<Self>> {
        if settings.tier == Some(TierKind::Gpu) {
            let (gpu, free_bytes) =
                Cuda::open().map_err(|error| anyhow!("cannot cache on a GPU: {error}; choose another tier"))?;
            let local = Self::open(&Settings { tier: None, cache_size: None, ..settings.clone() }, covered)?;
            // The job needs most of it.
            let (bytes, ranking) = (settings.cache_size.unwrap_or(free_bytes / 4), policy(settings).ranking());
            return Ok(local.map(|local| {
                let tier = Arc::new(GpuTier::new(gpu, bytes, ranking, local.tier.clone()));
                Self { annex: Some(Annex::Gpu(tier)), ..local }
            }));
        }
        let is_covered = |directory: &Path| {
            let existing = directory.ancestors().find_map(|ancestor| ancestor.canonicalize().ok());
            existing.is_some_and(|existing| covered.iter().any(|mountpoint| existing.starts_with(mountpoint)))
        };
        let Some(directory) = &settings.cache_dir else {
            ensure!(
                settings.tier != Some(TierKind::BurstBuffer),
                "--tier burst-buffer needs a --cache-dir, on a file system that all nodes see"
            );
            let mut usable = candidates(settings.tier).into_iter().filter(|directory| !is_covered(directory));
            let storage = usable.find_map(|directory| Self::open_in(&directory, settings).ok());
            if storage.is_none() && settings.tier == Some(TierKind::Ssd) {
                bail!("found no local disk with room for --tier ssd; give one with --cache-dir, or use --tier memory");
            } else if storage.is_none() {
                tracing::warn!(
                    "found no local disk or memory with room for a cache, so a bucket is read-only; give one with --cache-dir"
                );
            }
            return Ok(storage);
        };
        if is_covered(directory) {
            bail!("the mount would hide the cache directory {}; give a --cache-dir outside it", directory.display());
        }
        let shown = directory.display();
        if settings.tier == Some(TierKind::BurstBuffer) {
            let own = Settings { tier: None, cache_dir: None, cache_size: None, ..settings.clone() };
            let Some(local) = Self::open(&own, covered)? else { return Ok(None) };
            return local
                .with_global(directory, settings)
                .map(Some)
                .with_context(|| format!("cannot cache in {shown}"));
        }
        match Self::open_in(directory, settings) {
            Ok(storage) if settings.tier == Some(TierKind::Memory) && storage.kind != TierKind::Memory => {
                bail!(
                    "--tier memory needs a tmpfs, and {shown} is not one; leave out --cache-dir, or give one in {MEMORY_DIRECTORY}"
                )
            }
            Ok(storage) => Ok(Some(storage)),
            Err(error) if matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) => {
                tracing::warn!(
                    "cannot cache in {shown}: {error}. Going on without, so a bucket is read-only; free some space or give another --cache-dir"
                );
                Ok(None)
            }
            Err(error) => bail!("cannot cache in {shown}: {error}; give a --cache-dir that you can write to"),
        }
    }

    /// Where blocks are kept, unless the cache is off.
    pub fn blocks(&self, settings: &Settings) -> Option<Arc<dyn Tier>> {
        (settings.cache_size != Some(0)).then(|| self.block_tier().1.clone())
    }

    /// The kind of tier that blocks go to, that tier, and its directory if it has one.
    pub(crate) fn block_tier(&self) -> (TierKind, &Arc<dyn Tier>, Option<&Path>) {
        match &self.annex {
            None => (self.kind, &self.tier, Some(&self.directory)),
            Some(Annex::Gpu(tier)) => (TierKind::Gpu, tier, None),
            Some(Annex::BurstBuffer(tier, directory)) => (TierKind::BurstBuffer, tier, Some(directory)),
        }
    }

    /// Recovers HDF5 files, after any other process of this node that is doing so. That one may hold ours.
    pub fn recover_spools(&self, into: Option<&Path>) -> io::Result<Vec<Result<String, forebay_spool::Unrecovered>>> {
        let turn = match std::fs::File::open(Self::tier_root(&self.directory).join("vaults")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            turn => turn?,
        };
        turn.lock()?;
        let outcomes = forebay_spool::recover(&*self.tier, into);
        // A forked child would otherwise keep it.
        turn.unlock().and(outcomes)
    }

    /// Where written bytes wait. Those that the writer waits for gain nothing from a burst buffer.
    pub(crate) fn journal_tier(&self, settings: &Settings) -> &Arc<dyn Tier> {
        self.burst_buffer().filter(|_| settings.durability == Durability::Node).map_or(&self.tier, |(tier, _)| tier)
    }

    /// Each tier that may hold journals, and its directory.
    pub(crate) fn tiers(&self) -> impl Iterator<Item = (&Arc<dyn Tier>, &PathBuf)> {
        [(&self.tier, &self.directory)].into_iter().chain(self.burst_buffer())
    }

    fn burst_buffer(&self) -> Option<(&Arc<dyn Tier>, &PathBuf)> {
        if let Some(Annex::BurstBuffer(tier, directory)) = &self.annex { Some((tier, directory)) } else { None }
    }

    /// Where a user's tier is inside a cache directory, which others may share.
    pub fn tier_root(directory: &Path) -> PathBuf {
        directory.join(format!("forebay-{}", rustix::process::geteuid().as_raw()))
    }

    /// The tiers that exist in `directory`, or with none wherever one may have been put. Nothing in them is evicted.
    pub(crate) fn existing(directory: Option<&Path>) -> Result<Vec<Self>> {
        let mut directories = directory.map_or_else(|| candidates(None), |directory| vec![directory.into()]);
        let mut seen = std::collections::HashSet::new();
        directories.retain(|directory| Self::tier_root(directory).canonicalize().is_ok_and(|root| seen.insert(root)));
        let global = directory.filter(|directory| global_root(directory).exists()).map(|directory| {
            let tier = Arc::new(GlobalTier::open(&global_root(directory), u64::MAX)?);
            Ok(Self { tier, kind: TierKind::BurstBuffer, directory: directory.into(), chosen: false, annex: None })
        });
        let open = |directory: PathBuf| {
            let settings = Settings { cache_size: Some(u64::MAX), ..Settings::default() };
            Self::open_in(&directory, &settings)
                .with_context(|| format!("cannot open the cache in {}", directory.display()))
        };
        directories.into_iter().map(open).chain(global).collect()
    }

    /// What the journal outlives, for the user to know before relying on it.
    pub(crate) fn describe_survival(&self) -> String {
        if let Some((_, directory)) = self.burst_buffer() {
            return format!(
                "writes wait in {} until they drain. That outlives the job and its nodes",
                global_root(directory).display()
            );
        }
        let fate = match self.kind {
            TierKind::Memory => "is in memory: it survives the daemon's death, but not a reboot",
            TierKind::Ssd | TierKind::BurstBuffer | TierKind::Gpu => {
                "survives the daemon's death and, once synced, a reboot"
            }
        };
        format!(
            "writes wait in {} until they drain. That {fate}; the job's end only if this site keeps it",
            Self::tier_root(&self.directory).display()
        )
    }

    /// One line for the user.
    pub fn describe(&self) -> String {
        let medium = if self.kind == TierKind::Memory { "memory" } else { "disk" };
        let place = match &self.annex {
            None => format!("on {medium}, in {}", Self::tier_root(&self.directory).display()),
            Some(Annex::Gpu(_)) => "on the GPU".into(),
            Some(Annex::BurstBuffer(_, directory)) => format!("for all nodes, in {}", global_root(directory).display()),
        };
        format!("caching up to {} {place}", human_bytes(self.block_tier().1.usage().capacity_bytes))
    }

    fn with_global(self, directory: &Path, settings: &Settings) -> io::Result<Self> {
        std::fs::create_dir_all(directory)?;
        // Unlike the free space, this is the same for every node and job.
        let half = rustix::fs::statvfs(directory).map(|space| space.f_blocks.saturating_mul(space.f_frsize) / 2)?;
        let capacity_bytes = settings.cache_size.filter(|size| *size > 0).unwrap_or(half);
        let tier = GlobalTier::open(&global_root(directory), capacity_bytes)?;
        Ok(Self { annex: Some(Annex::BurstBuffer(Arc::new(tier), directory.into())), chosen: false, ..self })
    }

    fn open_in(directory: &Path, settings: &Settings) -> io::Result<Self> {
        std::fs::create_dir_all(directory)?;
        let in_memory = FileSystem::of(directory)?.medium == Medium::Memory;
        let tier = DirectoryTier::open(&Self::tier_root(directory), u64::MAX, policy(settings).ranking())?;
        let usage = tier.usage();
        let available = free_bytes(directory) + usage.cached_bytes + usage.pinned_bytes;
        let fitting = match () {
            () if in_memory => (available / 2).min(machine::memory_bytes() / 4),
            () if machine::is_container() => (available / 2).min(CONTAINER_BYTES),
            () => available / 2,
        };
        // With the cache off, writes still pass through the tier.
        let capacity_bytes = settings.cache_size.filter(|size| *size > 0).unwrap_or(fitting);
        if available < 1 << 20 && usage.pinned_bytes == 0 {
            return Err(rustix::io::Errno::NOSPC.into());
        }
        tier.set_capacity(capacity_bytes);
        let kind = if in_memory { TierKind::Memory } else { TierKind::Ssd };
        Ok(Self {
            tier: Arc::new(tier),
            kind,
            directory: directory.into(),
            chosen: settings.cache_dir.is_none(),
            annex: None,
        })
    }
}

fn global_root(directory: &Path) -> PathBuf {
    Storage::tier_root(directory).with_extension("global")
}

fn free_bytes(directory: &Path) -> u64 {
    rustix::fs::statvfs(directory).map_or(0, |space| space.f_bavail.saturating_mul(space.f_frsize))
}

/// Local disks, then memory.
fn candidates(wanted: Option<TierKind>) -> Vec<PathBuf> {
    let named =
        SCRATCH_VARIABLES.iter().filter_map(std::env::var_os).map(PathBuf::from).filter(|path| path.is_absolute());
    let all: Vec<_> = named.chain(SCRATCH_DIRECTORIES.map(PathBuf::from)).collect();
    let is_on = |directory: &Path, medium| FileSystem::of(directory).is_ok_and(|found| found.medium == medium);
    let has_room =
        |directory: &Path| free_bytes(directory) >= CANDIDATE_FREE_BYTES_MIN || Storage::tier_root(directory).exists();
    let disks =
        all.iter().filter(|path| wanted != Some(TierKind::Memory) && is_on(path, Medium::Disk) && has_room(path));
    let memory = [MEMORY_DIRECTORY.into()].into_iter().chain(all.clone());
    disks.cloned().chain(memory.filter(|path| wanted != Some(TierKind::Ssd) && is_on(path, Medium::Memory))).collect()
}
