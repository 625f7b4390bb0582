//! Fetches small files ahead of a job that is reading its way through them.
//!
//! A few readers that wait for one small file each cannot fill a link. Once several files of a directory have been
//! read, or of several directories side by side, their neighbours of the same type are fetched in parallel. Each
//! file that the job reads pays for a fixed amount of this, which bounds the waste when the guess is wrong.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use forebay_origin::Attr;
use futures::StreamExt;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::blocks::{SMALL_BYTES_MAX, is_code};
use crate::buffers::Need;
use crate::descents::Descents;
use crate::{Cache, CachedFile, Catalog};

/// Files fetched ahead for each that is read, counted in units of this size.
const CREDIT_PER_UNIT: usize = 16;
const UNIT_BYTES: u64 = 256 << 10;
const CREDIT_MAX: usize = 1 << 14;
/// Names listed ahead for each directory that the job lists, and how far down.
const NAMES_PER_LISTING: usize = 4000;
const WALK_DEPTH_MAX: usize = 4;
const FETCHES_MAX: usize = 48;
/// Reads that show a sweep of a directory, of its parent, and so on up.
const READS_BY_HEIGHT: [u32; 4] = [4, 12, 32, 96];
/// The different children that those reads must have been in.
const SPREAD_MIN: usize = 3;
/// Bounds on what is followed. Past them, counting starts again, and further sweeps wait.
const DIRECTORIES_MAX: usize = 1 << 14;
const SWEEPS_MAX: usize = 64;

/// Watches a job's reads, and fetches ahead of them.
pub struct Sweeper {
    cache: Arc<Cache>,
    catalog: Arc<Catalog>,
    seen: Mutex<Seen>,
    credit: Semaphore,
    listing_credit: Semaphore,
    fetches: Arc<Semaphore>,
    sweeps: Arc<Semaphore>,
}

#[derive(Default)]
struct Seen {
    /// By directory, and by how far below it the files were.
    activity: HashMap<(PathBuf, usize), Activity>,
    extensions: HashSet<OsString>,
    /// By the parent of the directories that were listed.
    listed: HashMap<PathBuf, Activity>,
    descents: Descents,
}

#[derive(Default)]
struct Activity {
    reads: u32,
    children: Vec<OsString>,
    swept: bool,
}

impl Activity {
    /// Notes a child, and says whether there have been enough different ones.
    fn spreads_to(&mut self, child: &OsStr) -> bool {
        if self.children.len() < SPREAD_MIN && !self.children.iter().any(|known| known == child) {
            self.children.push(child.into());
        }
        self.children.len() == SPREAD_MIN
    }
}

fn units(attr: &Attr) -> u32 {
    1 + (attr.size / UNIT_BYTES) as u32
}

/// Numbered endings, as in `data.17`, are all one type.
fn extension(path: &Path) -> &OsStr {
    path.extension().filter(|ending| !ending.as_encoded_bytes().iter().all(u8::is_ascii_digit)).unwrap_or_default()
}

impl Sweeper {
    /// A sweeper that finds files in `catalog` and puts them in `cache`.
    pub fn new(cache: Arc<Cache>, catalog: Arc<Catalog>) -> Arc<Self> {
        let (fetches, sweeps) = (Semaphore::new(FETCHES_MAX).into(), Semaphore::new(SWEEPS_MAX).into());
        Arc::new(Self {
            cache,
            catalog,
            seen: Mutex::default(),
            credit: Semaphore::new(0),
            listing_credit: Semaphore::new(0),
            fetches,
            sweeps,
        })
    }

    /// Notes that the job is about to read a file for the first time.
    pub fn note(self: &Arc<Self>, file: &CachedFile) {
        if file.attr.size > SMALL_BYTES_MAX || file.is_sparse || !self.cache.admits(&file.path) {
            return;
        }
        if self.credit.available_permits() < CREDIT_MAX {
            self.credit.add_permits(CREDIT_PER_UNIT * units(&file.attr) as usize);
        }
        // A sweep of cached files is still worth its listings, where those are remembered.
        if self.catalog.options().ttl.is_zero() && self.cache.has_start(file) {
            return;
        }
        let mut seen = self.seen.lock();
        if seen.activity.len() + seen.extensions.len() > DIRECTORIES_MAX {
            *seen = Seen::default();
        }
        if !seen.extensions.contains(extension(&file.path)) {
            seen.extensions.insert(extension(&file.path).into());
        }
        // An import lists its way down too, and uses little of what it passes.
        if !is_code(&file.path)
            && let Some((top, descent)) = seen.descents.note_read(&file.path)
        {
            descent.is_read_ahead = descent.is_read_ahead || self.begin(self.clone().sweep(top.into(), usize::MAX));
        }
        let levels = file.path.ancestors().skip(1).zip(file.path.iter().rev()).zip(READS_BY_HEIGHT).enumerate();
        for (height, ((directory, child), reads_min)) in levels.collect::<Vec<_>>().into_iter().rev() {
            let activity = seen.activity.entry((directory.into(), height)).or_default();
            if activity.swept {
                return;
            }
            activity.reads += 1;
            if activity.spreads_to(child) && activity.reads >= reads_min {
                activity.swept = self.begin(self.clone().sweep(directory.into(), height));
                return;
            }
        }
    }

    /// Notes that the job is listing a directory. After a few side by side, it is taken to be walking their parent.
    pub fn note_listing(self: &Arc<Self>, directory: &Path) {
        let mut seen = self.seen.lock();
        let descent = seen.descents.note_listing(directory);
        // A listing made ahead is of no use unless it may be remembered.
        let Some(parent) = directory.parent().filter(|_| !self.catalog.options().ttl.is_zero()) else { return };
        if self.listing_credit.available_permits() < CREDIT_MAX {
            self.listing_credit.add_permits(NAMES_PER_LISTING);
        }
        if let Some((top, descent)) = descent {
            descent.is_listed_ahead =
                descent.is_listed_ahead || self.begin(self.clone().list_ahead(top.into(), usize::MAX));
            return;
        }
        if seen.listed.len() > DIRECTORIES_MAX {
            seen.listed.clear();
        }
        if parent
            .ancestors()
            .take(WALK_DEPTH_MAX)
            .any(|above| seen.listed.get(above).is_some_and(|activity| activity.swept))
        {
            return;
        }
        let activity = seen.listed.entry(parent.into()).or_default();
        if activity.spreads_to(directory.file_name().unwrap_or_default()) {
            activity.swept = self.begin(self.clone().list_ahead(parent.into(), WALK_DEPTH_MAX));
        }
    }

    /// Starts a sweep, unless there are too many.
    fn begin(&self, sweep: impl Future<Output = Option<()>> + Send + 'static) -> bool {
        let turn = self.sweeps.clone().try_acquire_owned();
        turn.map(|turn| tokio::spawn(async move { (sweep.await, turn) })).is_ok()
    }

    async fn list_ahead(self: Arc<Self>, directory: PathBuf, depth: usize) -> Option<()> {
        let mut names = self.catalog.walk_names(directory, depth);
        loop {
            let _name = names.next().await?;
            self.listing_credit.acquire().await.ok()?.forget();
        }
    }

    async fn sweep(self: Arc<Self>, directory: PathBuf, depth: usize) -> Option<()> {
        let mut files = self.catalog.walk(directory, depth);
        // Files that are passed over cost a little too, for their share of the listings.
        let mut passed = 0_u32;
        while let Some((path, attr)) = files.next().await {
            let likely =
                |attr: &Attr| attr.size <= SMALL_BYTES_MAX && self.seen.lock().extensions.contains(extension(&path));
            let file = attr.ok().filter(likely).map(|attr| self.cache.file(&path, &attr));
            let Some(file) = file.filter(|file| !self.cache.has_start(file)) else {
                passed += 1;
                self.credit.acquire_many(passed.is_multiple_of(16).into()).await.ok()?.forget();
                continue;
            };
            let turn = loop {
                self.credit.acquire_many(units(&file.attr)).await.ok()?.forget();
                let turn = self.fetches.clone().acquire_owned().await.ok()?;
                // Those in flight need room too. What cannot be kept would be fetched twice.
                let in_flight = (FETCHES_MAX - self.fetches.available_permits()) as u64;
                if self.cache.pool().has_spare_room(file.attr.size * in_flight) {
                    break turn;
                }
                self.credit.forget_permits(usize::MAX);
            };
            let cache = self.cache.clone();
            // A failure shows when a reader gets there.
            tokio::spawn(async move { (cache.fill_for(&file, Need::Perhaps, |_| ()).await, turn) });
        }
        Some(())
    }
}
