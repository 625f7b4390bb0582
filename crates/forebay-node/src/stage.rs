//! Copies an origin to a plain local directory, through the peers.
//!
//! A file grows under a name that stands for its version, and is renamed when whole. So a run that was cut short
//! leaves no partial file in sight, and the next one carries on where it stopped.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, anyhow, ensure};
use forebay_cache::{BLOCK_BYTES, BlockSource, CacheOptions, Catalog, CatalogOptions, Pool};
use forebay_client::Progress;
use forebay_config::Settings;
use forebay_origin::{Attr, Kind, Location, Origin};
use forebay_tier::ObjectId;
use futures::channel::mpsc;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use crate::sharing::{Sharing, is_common};
use crate::{Storage, logging, open_origin, storage};

/// Holds the files that are not whole yet, and goes at the end.
const DRAFTS: &str = ".forebay-stage";
const FILES_AT_ONCE: usize = 64;
const RANGE_BYTES: u64 = 4 * BLOCK_BYTES;
const IN_FLIGHT_BYTES: u64 = 32 << 20;
/// The coarsest timestamps. A copy made this soon after a change may have missed another.
const SETTLING: Duration = Duration::from_secs(2);

/// What a staging did.
#[derive(Clone, Copy, Debug, Default)]
pub struct Staged {
    /// The regular files that are now there.
    pub files: usize,
    /// Their size.
    pub bytes: u64,
    /// Read from the origin, for this node or for others.
    pub origin_bytes: u64,
    /// Received from peers.
    pub peer_bytes: u64,
}

struct Stage {
    origin: Arc<dyn Origin>,
    source: Box<dyn BlockSource>,
    target: PathBuf,
    in_flight: Arc<Semaphore>,
    progress: Mutex<Progress>,
}

/// Makes `target` hold all that `origin` does. Whatever else is there stays.
pub async fn stage(
    origin: &OsStr,
    target: &Path,
    settings: &Settings,
    warn: fn(&str),
    mut show: impl FnMut(Progress),
) -> Result<Staged> {
    let log_file = settings.log_file.clone().or(Some("/dev/null".into()));
    logging::start(&Settings { log_file, ..settings.clone() }, move |warning| warn(&warning))?;
    let (location, origin) = open_origin(origin, settings).await?;
    let (target, _turn) = claim(&location, target)?;
    // Nothing that was learnt before this run is believed, and nothing needs learning twice.
    let (ttl, negative_ttl) = (Duration::MAX, Duration::ZERO);
    let settings = &Settings {
        metadata_cache_ttl: ttl,
        metadata_cache_negative_ttl: negative_ttl,
        read_only: true,
        ..settings.clone()
    };
    let ttls = CatalogOptions { ttl, negative_ttl, bytes_max: None };
    let catalog = Catalog::new(origin.clone(), None, ttls);
    let sharing = Sharing::start(settings, true, &[origin.identity()]).await?;
    let mut served = None;
    if let Some(sharing) = &sharing {
        // The cache holds only this node's part of the blocks, for peers that are behind.
        let tier = Storage::open(settings, &[])?.and_then(|storage| storage.blocks(settings));
        let pool = Pool::new(tier, storage::policy(settings), settings.buffer_size);
        let (_, shared) = served.insert(sharing.cache(&origin, &pool, settings, (ttls, CacheOptions::default())));
        if is_common(&location) {
            catalog.listen_to(Arc::new(shared.clone()));
        }
    }
    let source: Box<dyn BlockSource> = match &served {
        Some((_, shared)) => Box::new(shared.clone()),
        None => Box::new(origin.clone()),
    };
    let in_flight = Arc::new(Semaphore::new(IN_FLIGHT_BYTES as usize));
    let stage = Stage { origin, source, target, in_flight, progress: Mutex::default() };
    let outcome = crate::with_reports(stage.run(&catalog), || {
        show(*stage.progress.lock());
        Ok(())
    })
    .await;
    if let Some(sharing) = &sharing {
        sharing.linger().await;
    }
    let (bytes, peer_bytes) =
        (stage.progress.lock().total_bytes, served.map_or(0, |(_, shared)| shared.traffic().read_bytes));
    Ok(Staged { files: outcome?, bytes, origin_bytes: stage.origin.traffic().bytes_in, peer_bytes })
}

/// Makes the target, and waits for any other task of this node that is filling it.
fn claim(location: &Location, target: &Path) -> Result<(PathBuf, File)> {
    let explain = || format!("cannot make {}; give a directory that you can write to", target.display());
    let absolute = std::path::absolute(target).with_context(explain)?;
    let resolve = |base: &Path| Some(base.canonicalize().ok()?.join(absolute.strip_prefix(base).ok()?));
    let target = absolute.ancestors().find_map(resolve).with_context(explain)?;
    if let Location::Directory(origin) = location {
        let overlap = target.starts_with(origin) || origin.starts_with(&target);
        ensure!(!overlap, "{} and the origin lie one inside the other; stage to another directory", target.display());
    }
    let turn = fs::create_dir_all(&target).and_then(|()| File::open(&target)).with_context(explain)?;
    turn.lock().with_context(|| format!("cannot lock {}; stage to a local disk", target.display()))?;
    make_directory(&target.join(DRAFTS), 0o700).with_context(explain)?;
    Ok((target, turn))
}

impl Stage {
    /// Gives the number of files.
    async fn run(&self, catalog: &Arc<Catalog>) -> Result<usize> {
        let place = async |(path, attr): (PathBuf, Attr)| {
            let placed = if attr.kind == Kind::File { self.copy(&path, &attr).await } else { self.link(&path).await };
            placed.map_err(|error| {
                anyhow!("cannot stage {path:?}: {error:#}; once that is mended, run this again to carry on")
            })
        };
        let (found, files) = mpsc::unbounded();
        let copying = files.map(Ok).try_for_each_concurrent(FILES_AT_ONCE, place);
        let (count, ()) = futures::try_join!(self.list(catalog, found), copying)?;
        fs::remove_dir_all(self.target.join(DRAFTS))?;
        Ok(count)
    }

    /// Makes the directories, hands on the files and links, and gives the number of files.
    async fn list(&self, catalog: &Arc<Catalog>, found: mpsc::UnboundedSender<(PathBuf, Attr)>) -> Result<usize> {
        let (mut names, mut held, mut count) = (catalog.walk_names(PathBuf::new(), usize::MAX), Vec::new(), 0);
        while let Some((path, attr)) = names.next().await {
            if path.starts_with(DRAFTS) {
                continue;
            }
            let (attr, place) = (attr.with_context(|| format!("cannot list {path:?}"))?, self.target.join(&path));
            if attr.kind == Kind::File {
                count += 1;
                self.progress.lock().total_bytes += attr.size;
            }
            match attr.kind {
                Kind::Directory => {
                    make_directory(&place, attr.mode.unwrap_or(0o777)).with_context(|| cannot_write(&place))?;
                }
                Kind::File | Kind::Symlink if self.source.is_shared() => held.push((path, attr)),
                Kind::File | Kind::Symlink => found.unbounded_send((path, attr))?,
                _ => tracing::warn!("leaving out {path:?}, which is not a file, a directory or a link"),
            }
        }
        // Peers that keep to one order want each block at about the same time.
        held.sort_unstable_by(|(left, _), (right, _)| left.as_os_str().cmp(right.as_os_str()));
        for file in held {
            found.unbounded_send(file)?;
        }
        Ok(count)
    }

    fn draft(&self, path: &Path, version: &[u8]) -> PathBuf {
        let name = ObjectId::of(&[self.origin.identity().as_bytes(), path.as_os_str().as_bytes(), version]);
        self.target.join(DRAFTS).join(name.to_string())
    }

    async fn link(&self, path: &Path) -> Result<()> {
        let draft = self.draft(path, ObjectId::unique().to_string().as_bytes());
        std::os::unix::fs::symlink(self.origin.read_link(path).await?, &draft)?;
        Ok(fs::rename(draft, self.target.join(path))?)
    }

    async fn copy(&self, path: &Path, attr: &Attr) -> Result<()> {
        let (place, draft) = (self.target.join(path), self.draft(path, &attr.version.0));
        if is_current(&place, attr) {
            self.progress.lock().done_bytes += attr.size;
            return Ok(());
        }
        let mut file = File::options().append(true).create(true).open(&draft)?;
        if let Some(mode) = attr.mode {
            // Its owner must be able to carry on with it.
            file.set_permissions(Permissions::from_mode(u32::from(mode) & 0o777 | 0o600))?;
        }
        let start = file.metadata()?.len().min(attr.size) / BLOCK_BYTES * BLOCK_BYTES;
        file.set_len(start)?;
        self.progress.lock().done_bytes += start;
        let fetch = async |start: u64| {
            let end = (start + RANGE_BYTES).min(attr.size);
            let room = self.in_flight.clone().acquire_many_owned((end - start) as u32).await?;
            let chunks = tokio::spawn(self.source.fetch(path, attr, start..end).try_collect::<Vec<_>>()).await??;
            anyhow::Ok((chunks, end - start, room))
        };
        let ranges = stream::iter((start..attr.size).step_by(RANGE_BYTES as usize)).map(fetch);
        let mut ranges = ranges.buffered((IN_FLIGHT_BYTES / RANGE_BYTES) as usize);
        while let Some((chunks, bytes, _room)) = ranges.try_next().await? {
            file = spawn_blocking(move || chunks.iter().try_for_each(|it| file.write_all(it)).map(|()| file)).await??;
            self.progress.lock().done_bytes += bytes;
        }
        file.set_modified(attr.modified)?;
        fs::rename(draft, place)?;
        if let Some(mode) = attr.mode.filter(|mode| mode & 0o600 != 0o600) {
            file.set_permissions(Permissions::from_mode(u32::from(mode) & 0o777))?;
        }
        Ok(())
    }
}

fn cannot_write(place: &Path) -> String {
    format!("cannot make the directory {}; move what is in its way", place.display())
}

/// A link in its place is not followed, since it could lead out of the target.
fn make_directory(place: &Path, mode: u16) -> io::Result<()> {
    use std::os::unix::fs::DirBuilderExt;
    match fs::DirBuilder::new().mode(u32::from(mode) & 0o777 | 0o700).create(place) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists && fs::symlink_metadata(place)?.is_dir() => Ok(()),
        made => made,
    }
}

/// Whether `place` has the size and time of the origin's file, and was finished after that last changed.
fn is_current(place: &Path, attr: &Attr) -> bool {
    fs::symlink_metadata(place).is_ok_and(|copy| {
        let finished = UNIX_EPOCH + Duration::new(copy.ctime().max(0) as u64, copy.ctime_nsec() as u32);
        let is_later = finished.duration_since(attr.changed()).is_ok_and(|after| after >= SETTLING);
        is_later && copy.is_file() && copy.len() == attr.size && copy.modified().is_ok_and(|time| time == attr.modified)
    })
}
