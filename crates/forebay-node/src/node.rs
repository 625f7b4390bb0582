//! A plan's volumes, and the storage that they share.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use forebay_cache::Pool;
use forebay_client::{ADDRESS_ATTRIBUTE, Address, Plan, Purpose, Status};
use forebay_config::Settings;
use forebay_fs::Owners;
use parking_lot::Mutex;

use crate::sharing::Sharing;
use crate::{Storage, Volume, machine, metrics, open_origin, storage};

/// A file that has been read takes about 700 bytes while the kernel remembers it, so they get a twelfth of memory.
const MEMORY_BYTES_PER_OPENED_FILE: u64 = 8 << 10;

/// How long a daemon that is ending waits for its last blocks to be stored.
const STORE_PATIENCE: std::time::Duration = std::time::Duration::from_secs(1);

/// What one daemon serves.
pub struct Node {
    /// What it was asked for.
    pub plan: Plan,
    /// Its tier, unless there was room for none.
    pub storage: Option<Storage>,
    /// One for each mount of the plan.
    pub volumes: Vec<Arc<Volume>>,
    /// The plan's settings, with the profile that is now in force.
    pub(crate) current: Mutex<Settings>,
    sharing: Option<Sharing>,
}

impl Node {
    /// Opens the origins and the tier.
    pub async fn start(plan: Plan, address: &Address) -> Result<Self> {
        let settings = &plan.settings;
        let origins =
            futures::future::try_join_all(plan.mounts.iter().map(|mount| open_origin(&mount.origin, settings))).await?;
        // A daemon stays outside the namespace of `run`, so those mounts hide nothing from it.
        let covered = plan.mounts.iter().filter(|_| plan.purpose == Purpose::Mount).map(|mount| Path::new(&mount.at));
        let storage = Storage::open(settings, &covered.collect::<Vec<_>>())?;
        // A tier that cannot be trimmed takes nothing more either.
        let _ = storage.as_ref().map(|storage| storage.tier.trim());
        let tier = storage.as_ref().and_then(|storage| storage.blocks(settings));
        let pool = Pool::new(tier, storage::policy(settings), settings.buffer_size);
        let identities: Vec<_> = origins.iter().map(|(_, origin)| origin.identity()).collect();
        let sharing = Sharing::start(settings, plan.purpose != Purpose::Mount, &identities).await?;
        let mut volumes = Vec::new();
        for (number, origin) in origins.into_iter().enumerate() {
            // A library's program removes files by itself. With peers, one descriptor would read ahead into their blocks.
            if plan.purpose != Purpose::Library && sharing.is_none() {
                origin.1.let_files_linger();
            }
            let address = Some((ADDRESS_ATTRIBUTE.into(), address.attribute_prefix(number).into()));
            let spill = storage.as_ref().map(|storage| storage.tier.clone());
            let options = forebay_fs::Options { address, spill, ..fs_options(&plan) };
            volumes.push(Arc::new(
                Volume::new(origin, settings, &pool, storage.as_ref(), sharing.as_ref(), options).await?,
            ));
        }
        metrics::start(settings, &volumes, storage.as_ref().map(|storage| storage.tier.clone())).await?;
        Ok(Self { current: Mutex::new(settings.clone()), plan, storage, volumes, sharing })
    }

    /// The state of each volume, but for where it is mounted.
    pub fn status(&self) -> Vec<Status> {
        let (settings, storage) = (&self.plan.settings, self.storage.as_ref());
        let cache = storage.map(Storage::block_tier);
        let usage = cache.map_or_default(|(_, tier, _)| tier.usage());
        let peers = self.sharing.as_ref().map_or_default(|sharing| sharing.exchange.report());
        let status = |volume: &Arc<Volume>| Status {
            pid: std::process::id(),
            profile: self.current.lock().profile.map(|profile| profile.to_string()),
            durability: if settings.read_only { "read-only" } else { settings.durability.as_str() }.into(),
            tier: cache.map_or("none", |(kind, ..)| kind.as_str()).into(),
            cache_dir: cache.and_then(|(.., directory)| directory).map_or_default(|path| path.display().to_string()),
            peers: peers.peers,
            peers_unreachable: peers.unreachable,
            capacity_bytes: usage.capacity_bytes,
            cached_bytes: usage.cached_bytes,
            ..volume.status()
        };
        self.volumes.iter().map(status).collect()
    }

    /// Serves the job's other nodes for as long as they read, within the limit.
    pub async fn linger(&self) {
        if let Some(sharing) = &self.sharing {
            sharing.linger().await;
        }
    }

    /// Says that the job is being ended, so that there is no time to linger.
    pub fn stop_lingering(&self) {
        self.sharing.iter().for_each(Sharing::hurry);
    }

    /// Stops the drains, and lets the tier's other users know what was read.
    pub async fn close_down(&self) {
        futures::future::join_all(
            self.volumes.iter().filter_map(|volume| volume.fs.drain()).map(|drain| drain.close_down()),
        )
        .await;
        if let Some(volume) = self.volumes.first() {
            let _ = tokio::time::timeout(STORE_PATIENCE, volume.cache.pool().settle()).await;
        }
        self.storage.iter().for_each(|storage| storage.tier.share_uses());
    }

    /// Whether the kernel must check permissions. Without that, other users would act with the daemon's rights.
    pub fn kernel_checks_permissions(plan: &Plan) -> bool {
        let shares = |option: &String| ["allow_other", "allow_root", "default_permissions"].contains(&option.as_str());
        plan.settings.fuse_options.iter().any(shares)
    }
}

fn fs_options(plan: &Plan) -> forebay_fs::Options {
    let settings = &plan.settings;
    let for_all = !machine::maps_all_users() || (plan.purpose == Purpose::Run && !machine::may_mount());
    let owners = Owners {
        uid: settings.uid.filter(|_| !for_all).unwrap_or(rustix::process::geteuid().as_raw()),
        gid: settings.gid.filter(|_| !for_all).unwrap_or(rustix::process::getegid().as_raw()),
        file_mode: settings.file_mode as u16,
        directory_mode: settings.dir_mode as u16,
        for_all,
        fixed_modes: !settings.keep_modes,
    };
    forebay_fs::Options {
        owners,
        kernel_checks_permissions: Node::kernel_checks_permissions(plan),
        kernel_list_ttl: settings.kernel_list_cache_ttl,
        checks_opens: settings.strong_consistency_on_open,
        opened_files_max: (machine::memory_bytes() / MEMORY_BYTES_PER_OPENED_FILE).try_into().ok(),
        ..Default::default()
    }
}
