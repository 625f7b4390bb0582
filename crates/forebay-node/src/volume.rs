//! One origin, with all that stands in front of it.

use std::ffi::OsStr;
use std::num::{NonZeroU32, NonZeroU64, NonZeroUsize};
use std::path::Path;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result};
use forebay_cache::{Cache, CacheOptions, Catalog, CatalogOptions, Pool};
use forebay_client::{Burst, Status};
use forebay_config::Settings;
use forebay_fs::{CacheMirror, Fs, Stale};
use forebay_origin::{Location, Origin, OriginOptions};
use forebay_peers::SharedOrigin;
use parking_lot::Mutex;
use tokio::sync::mpsc::UnboundedReceiver;

use crate::sharing::{Sharing, is_common};
use crate::{Storage, writing};

/// One origin as a file system.
pub struct Volume {
    /// The origin's address.
    pub location: Location,
    /// The file system.
    pub fs: Arc<Fs>,
    /// What the kernel must be told, for whoever mounts it to take.
    pub corrections: Mutex<Option<UnboundedReceiver<Stale>>>,
    pub(crate) origin: Arc<dyn Origin>,
    pub(crate) cache: Arc<Cache>,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) shared: Option<SharedOrigin>,
}

/// Connects to the origin that `text` and the settings name.
pub async fn open_origin(text: &OsStr, settings: &Settings) -> Result<(Location, Arc<dyn Origin>)> {
    let mut location = Location::parse(text)?;
    match (&mut location, &settings.only_dir) {
        (_, None) => {}
        (Location::Directory(path), Some(inner)) => path.push(inner),
        (Location::Bucket { prefix, .. }, Some(inner)) => {
            let joined = Path::new(prefix).join(inner);
            *prefix = joined.to_str().context("names in a bucket are UTF-8, and --only-dir is not")?.into();
        }
    }
    let options = OriginOptions {
        endpoint: settings.custom_endpoint.clone(),
        anonymous: settings.anonymous_access,
        key_file: settings.key_file.clone(),
        token_url: settings.token_url.clone(),
        reuse_token: settings.reuse_token_from_url,
        billing_project: settings.billing_project.clone(),
        app_name: settings.app_name.clone(),
        implicit_dirs: settings.implicit_dirs,
        confirm_listings: confirms_listings(settings),
        uses_folders: settings.enable_hns,
        standard_symlinks: settings.enable_standard_symlinks,
        stall_timeout_initial: settings.read_stall_initial_timeout,
        stall_timeout_min: settings.read_stall_min_timeout,
        stall_timeout_max: settings.read_stall_max_timeout,
        retry_attempts: settings.max_retry_attempts.and_then(NonZeroU32::new),
        retry_sleep_max: settings.max_retry_sleep,
        retry_multiplier: settings.retry_multiplier,
        http_timeout: settings.http_client_timeout,
        connections_per_host: settings.max_conns_per_host.and_then(|count| NonZeroUsize::new(count as usize)),
        ops_per_second: settings.limit_ops_per_sec,
        bytes_per_second: settings.limit_bytes_per_sec.and_then(|rate| NonZeroU64::new(rate.ceil() as u64)),
        ..OriginOptions::default()
    };
    let origin = forebay_origin::open(&location, &options).await?;
    Ok((location, origin))
}

impl Volume {
    pub(crate) async fn new(
        (location, origin): (Location, Arc<dyn Origin>),
        settings: &Settings,
        pool: &Arc<Pool>,
        storage: Option<&Storage>,
        sharing: Option<&Sharing>,
        options: forebay_fs::Options,
    ) -> Result<Self> {
        let cache_options = cache_options(&location, settings)?;
        let (cache, shared) = match sharing {
            Some(sharing) => {
                let (cache, shared) =
                    sharing.cache(&origin, pool, settings, (catalog_options(settings), cache_options));
                (cache, Some(shared))
            }
            None => (Cache::new(pool.clone(), origin.clone(), cache_options), None),
        };
        // Metadata spills even with the file cache off.
        let catalog = Catalog::new(origin.clone(), storage.map(|it| it.tier.clone()), catalog_options(settings));
        let mirror = CacheMirror { origin: origin.clone(), cache: cache.clone(), catalog: catalog.clone() };
        let writing = writing::start(&location, mirror, settings, storage, sharing).await?;
        let options = forebay_fs::Options { writing, ..options };
        let (fs, corrections) = Fs::new(origin.clone(), cache.clone(), catalog.clone(), options).await?;
        // Only now, so that mounting waits for no peer.
        if let Some(shared) = shared.clone().filter(|_| is_common(&location)) {
            catalog.listen_to(Arc::new(shared));
        }
        Ok(Self { shared, location, fs, corrections: Mutex::new(Some(corrections)), origin, cache, catalog })
    }

    /// The part of the status that is this origin's own.
    pub(crate) fn status(&self) -> Status {
        let (served, traffic) = (self.cache.served(), self.origin.traffic());
        let read_bytes = served.hit_bytes + served.miss_bytes;
        let peers = self.shared.as_ref().map_or_default(SharedOrigin::traffic);
        let report = self.fs.drain().map_or_default(|drain| drain.report());
        let burst = |burst: forebay_drain::Burst| Burst {
            started: burst.started.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs(),
            bytes: burst.bytes,
            blocked_secs: burst.blocked.as_secs_f64(),
            landed_secs: burst.landed.map(|landed| landed.as_secs_f64()),
        };
        Status {
            pending_bytes: report.pending_bytes,
            pending_changes: report.pending_changes,
            drain_writers: self.fs.drain().and_then(|drain| drain.member()?.writers()),
            bursts: report.bursts.into_iter().map(burst).collect(),
            origin: self.location.to_string(),
            hit_bytes: served.hit_bytes,
            miss_bytes: served.miss_bytes,
            hit_rate: (read_bytes > 0).then(|| served.hit_bytes as f64 / read_bytes as f64),
            origin_requests: traffic.requests,
            origin_retries: traffic.retries,
            origin_read_bytes: traffic.bytes_in,
            origin_written_bytes: traffic.bytes_out,
            peer_read_bytes: peers.read_bytes,
            peer_served_bytes: peers.served_bytes,
            peer_saved_bytes: peers.saved_bytes,
            errors: traffic
                .retrying
                .map(|reason| format!("retrying: {reason}"))
                .into_iter()
                .chain(report.errors)
                .collect(),
            ..Status::default()
        }
    }
}

pub(crate) fn confirms_listings(settings: &Settings) -> bool {
    settings.metadata_cache_ttl != std::time::Duration::MAX
}

pub(crate) fn catalog_options(settings: &Settings) -> CatalogOptions {
    CatalogOptions {
        ttl: settings.metadata_cache_ttl,
        negative_ttl: settings.metadata_cache_negative_ttl,
        bytes_max: settings.stat_cache_max_size,
    }
}

fn cache_options(location: &Location, settings: &Settings) -> Result<CacheOptions> {
    let compile = |pattern: &Option<String>| pattern.as_deref().map(regex::Regex::new).transpose();
    let (include, exclude) =
        (compile(&settings.file_cache_include_regex)?, compile(&settings.file_cache_exclude_regex)?);
    // As in gcsfuse, the patterns see `bucket/object`.
    let root = match location {
        Location::Directory(path) => path.clone(),
        Location::Bucket { bucket, prefix, .. } => Path::new(bucket).join(prefix),
    };
    let filters = include.is_some() || exclude.is_some();
    let filter = move |path: &Path| {
        let matches = |pattern: &regex::Regex| pattern.is_match(&root.join(path).to_string_lossy());
        include.as_ref().is_none_or(matches) && !exclude.as_ref().is_some_and(matches)
    };
    Ok(CacheOptions {
        whole_files: settings.file_cache_cache_file_for_range_read,
        filter: filters.then(|| Arc::new(filter) as _),
    })
}
