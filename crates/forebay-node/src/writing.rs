//! Decides how a volume's changes reach its origin, and waits for them to.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use forebay_config::{Durability, Settings};
use forebay_drain::{Abandoned, Drain, Reach};
use forebay_fs::{CacheMirror, Writing};
use forebay_origin::{Location, Origin};
use serde::{Deserialize, Serialize};

use crate::{Storage, Volume, human_bytes};

const PART_BYTES: u64 = 8 << 20;
/// A daemon that was just killed takes a moment to let go of its journal.
const DYING_PATIENCE: Duration = Duration::from_millis(100);
const WATCH_PERIOD: Duration = Duration::from_millis(500);
/// How long a mount waits on an origin that makes no progress with an old journal.
const RECOVERY_PATIENCE: Duration = Duration::from_secs(30);

/// How to reach an origin again, as a journal keeps it. Credentials come from whoever recovers it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Directions {
    pub origin: OsString,
    pub endpoint: Option<String>,
    pub anonymous: bool,
    pub key_file: Option<OsString>,
    pub billing_project: Option<String>,
}

impl Directions {
    fn new(location: &Location, settings: &Settings) -> Self {
        Self {
            origin: if let Location::Directory(path) = location { path.into() } else { location.to_string().into() },
            endpoint: settings.custom_endpoint.clone(),
            anonymous: settings.anonymous_access,
            key_file: settings.key_file.clone().map(Into::into),
            billing_project: settings.billing_project.clone(),
        }
    }

    /// `settings`, with these where it says nothing.
    pub fn complete(&self, settings: &Settings) -> Settings {
        Settings {
            custom_endpoint: settings.custom_endpoint.clone().or(self.endpoint.clone()),
            anonymous_access: settings.anonymous_access || self.anonymous,
            key_file: settings.key_file.clone().or(self.key_file.clone().map(PathBuf::from)),
            billing_project: settings.billing_project.clone().or(self.billing_project.clone()),
            only_dir: None,
            ..settings.clone()
        }
    }
}

/// Starts a drain, with what a dead one left if there is any.
pub(crate) fn start_drain(
    (location, origin): (&Location, &Arc<dyn Origin>),
    mirror: CacheMirror,
    settings: &Settings,
    storage: &Storage,
    abandoned: Option<Abandoned>,
) -> Result<Arc<Drain>> {
    for path in abandoned.iter().flat_map(|abandoned| &abandoned.unfinished) {
        tracing::warn!(
            "{path:?} was still being written when its daemon died, so it stays as it was last closed or synced"
        );
    }
    let options = forebay_drain::Options {
        durability: match settings.durability {
            Durability::Store => forebay_drain::Durability::Store,
            Durability::Node => forebay_drain::Durability::Node,
        },
        deadline: settings.deadline,
        rename_objects_max: settings.rename_dir_limit,
        part_bytes: PART_BYTES,
        directions: serde_json::to_vec(&Directions::new(location, settings))?,
    };
    Ok(Drain::start(origin.clone(), Arc::new(mirror), storage.tier.clone(), options, abandoned)?)
}

/// How a volume's changes are to reach its origin. It takes over what dead daemons left for that origin.
pub(crate) async fn start(
    location: &Location,
    origin: &Arc<dyn Origin>,
    mirror: CacheMirror,
    settings: &Settings,
    storage: Option<&Storage>,
) -> Result<Writing> {
    let is_direct = settings.durability == Durability::Store && origin.in_place().is_some();
    let Some(storage) = storage else {
        return Ok(match () {
            () if settings.read_only => Writing::Refused,
            () if is_direct => Writing::Direct,
            () if settings.durability == Durability::Node => {
                bail!("--durability node needs a cache; give a --cache-dir with room")
            }
            // Writes to a bucket pass through the tier. The warning about that has said so.
            () => Writing::Refused,
        });
    };
    if Abandoned::any_in_use(&*storage.tier, Some(origin.identity())) {
        tokio::time::sleep(DYING_PATIENCE).await;
    }
    let claimed = Abandoned::claim(&*storage.tier, Some(origin.identity()))?.into_iter();
    let mut journals: Vec<_> =
        claimed.filter_map(|journal| journal.inspect_err(|error| tracing::error!("{error}")).ok()).collect();
    let recover = format!("forebay recover --cache-dir {}", storage.directory.display());
    if settings.read_only {
        if !journals.is_empty() {
            tracing::warn!(
                "an earlier job left writes for {location} that have not drained, and are not shown; run `{recover}`"
            );
        }
        return Ok(Writing::Refused);
    }
    if !journals.is_empty() {
        tracing::warn!("finishing the drain of an earlier job to {location}");
    }
    // One journal is served from while it drains. Any older must land first.
    let latest = journals.pop();
    for journal in journals {
        let drain = start_drain((location, origin), mirror.clone(), settings, storage, Some(journal))?;
        let drained = wait(&drain, &**origin, "".as_ref(), Reach::All, RECOVERY_PATIENCE).await;
        drain.close_down().await;
        drained.map_err(|error| anyhow!("{error}; finish that with `{recover}`"))?;
    }
    if is_direct && latest.is_none() {
        return Ok(Writing::Direct);
    }
    let drain = start_drain((location, origin), mirror, settings, storage, latest)?;
    if !is_direct {
        return Ok(Writing::Drained(drain));
    }
    // Writes in place would overtake the journal's.
    let drained = wait(&drain, &**origin, "".as_ref(), Reach::All, RECOVERY_PATIENCE).await;
    drain.close_down().await;
    drained.map(|_| Writing::Direct).map_err(|error| anyhow!("{error}; finish that with `{recover}`"))
}

/// Waits for a drain, unless the origin fails, or has kept failing for `patience` with no progress.
pub(crate) async fn wait(
    drain: &Drain,
    origin: &dyn Origin,
    path: &Path,
    reach: Reach,
    patience: Duration,
) -> Result<Vec<String>> {
    let watch = async {
        let (mut last, mut since) = (None, Instant::now());
        loop {
            tokio::time::sleep(WATCH_PERIOD).await;
            let (report, trouble) = (drain.report(), origin.traffic().retrying);
            let now = Some((report.unsent_bytes, report.pending_changes));
            match trouble {
                Some(trouble) if last <= now && since.elapsed() >= patience => {
                    let (left, place) = (human_bytes(report.pending_bytes), drain.location().unwrap_or_default());
                    return format!(
                        "the origin keeps failing: {trouble}. {left} has not reached it, and is kept in {}",
                        place.display()
                    );
                }
                Some(_) if last <= now => {}
                _ => since = Instant::now(),
            }
            last = now;
        }
    };
    let synced = tokio::select! {
        synced = drain.sync(path, reach) => synced,
        reason = watch => Err(reason),
    };
    let is_left_behind = reach == Reach::All && drain.report().pending_changes > 0;
    synced.map_err(|reason| {
        anyhow!(
            "{reason}{}",
            if is_left_behind { ". `forebay recover`, or the next mount, finishes the drain" } else { "" }
        )
    })
}

impl Volume {
    /// Waits until the origin has what has been written under `path`. Gives remarks on what is left open.
    pub(crate) async fn sync(&self, path: &Path, reach: Reach, patience: Duration) -> Result<Vec<String>> {
        match self.fs.drain() {
            Some(drain) => wait(drain, &*self.origin, path, reach, patience).await,
            None => self
                .fs
                .flush_open_files(path)
                .await
                .map(|()| Vec::new())
                .map_err(|(path, errno)| anyhow!("{path:?} has not reached the origin: {errno}")),
        }
    }
}
