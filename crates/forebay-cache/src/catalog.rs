//! An origin's names and attributes, remembered for as long as the user allows.

mod records;
mod walk;

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use forebay_origin::{Attr, Entry, Error, Kind, Origin, Result};
use forebay_tier::Tier;
use futures::future::OptionFuture;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use self::records::{Moment, Reach, Record, Records};
use crate::{Hearsay, Pages};

/// Records past this much spill to the tier.
const RESIDENT_BYTES_MAX: usize = 16 << 20;
/// A directory is listed once this many of its names have been asked for one by one, and again at each multiple
/// of four, each time up to so many names for each.
const MISSES_BEFORE_LISTING: u32 = 4;
const NAMES_LISTED_PER_MISS: usize = 1000;
/// Directories whose misses are counted. More start the count again.
const COUNTED_DIRECTORIES_MAX: usize = 1 << 14;

/// How long answers are trusted. [`Duration::MAX`] is forever.
#[derive(Clone, Copy, Debug, Default)]
pub struct CatalogOptions {
    /// For attributes and listings.
    pub ttl: Duration,
    /// For names that do not exist.
    pub negative_ttl: Duration,
    /// The most that is remembered, in memory and spilled together.
    pub bytes_max: Option<u64>,
}

/// What is at a path.
#[derive(Clone, Debug)]
pub struct Known {
    /// `None` if nothing is.
    pub attr: Option<Attr>,
    /// How much longer this may be believed.
    pub trust: Duration,
}

/// The metadata of one origin.
pub struct Catalog {
    origin: Arc<dyn Origin>,
    options: Mutex<CatalogOptions>,
    records: Mutex<Records>,
    /// One listing of a directory runs at a time, and those who wait for it may then need none.
    listing: Mutex<HashMap<PathBuf, Weak<tokio::sync::Mutex<()>>>>,
    misses: Mutex<HashMap<PathBuf, u32>>,
    hearsay: OnceLock<Arc<dyn Hearsay>>,
}

/// The root is recorded in itself, under a name that nothing else can have.
fn split(path: &Path) -> (&Path, &OsStr) {
    path.parent().zip(path.file_name()).unwrap_or((path, OsStr::new("/")))
}

fn before(moment: Moment, span: Duration) -> Moment {
    moment.saturating_sub(span.as_micros().try_into().unwrap_or(u64::MAX))
}

impl Catalog {
    /// A catalog of `origin` that spills to `tier`.
    pub fn new(origin: Arc<dyn Origin>, tier: Option<Arc<dyn Tier>>, options: CatalogOptions) -> Arc<Self> {
        let records = Mutex::new(Records::new(Pages::new(RESIDENT_BYTES_MAX, tier), options.bytes_max));
        let (listing, misses, hearsay) = Default::default();
        Arc::new(Self { origin, options: Mutex::new(options), records, listing, misses, hearsay })
    }

    /// From now on, asks `hearsay` before the origin wherever a remembered answer would do.
    pub fn listen_to(&self, hearsay: Arc<dyn Hearsay>) {
        self.hearsay.get_or_init(|| hearsay);
    }

    /// How long answers are trusted.
    pub fn options(&self) -> CatalogOptions {
        *self.options.lock()
    }

    /// Changes that, for what is remembered already too.
    pub fn set_options(&self, options: CatalogOptions) {
        *self.options.lock() = options;
        self.records.lock().bytes_max = options.bytes_max;
    }

    /// What is at `path`, as recently as the options demand. `expected` is what it was last seen to be.
    pub async fn stat(self: &Arc<Self>, path: &Path, expected: Option<Kind>) -> Result<Known> {
        if self.options().ttl.is_zero() && self.options().negative_ttl.is_zero() {
            return Ok(Known { attr: self.ask(path, expected).await?, trust: Duration::ZERO });
        }
        if let Some(known) = self.recall(path) {
            return Ok(known);
        }
        self.note_miss(split(path).0);
        self.learn(path, expected, self.hearsay.get()).await
    }

    /// What is at `path` now, whatever is remembered.
    pub async fn check(self: &Arc<Self>, path: &Path, expected: Option<Kind>) -> Result<Known> {
        self.learn(path, expected, None).await
    }

    async fn learn(
        self: &Arc<Self>,
        path: &Path,
        expected: Option<Kind>,
        hearsay: Option<&Arc<dyn Hearsay>>,
    ) -> Result<Known> {
        let (directory, name) = split(path);
        let watch = Watch::new(self, directory, Reach::Directory);
        let heard = OptionFuture::from(hearsay.map(|hearsay| hearsay.stat(path, expected))).await.flatten();
        // What this node has seen for itself is never taken back by an older answer.
        let is_news = |(attr, age): &(Option<Attr>, Duration)| {
            let (ttl, mut records) = (self.ttl_of(attr.as_ref()), self.records.lock());
            let seen = records.get(directory, name).map(|record| record.asked).max(records.listed(directory));
            *age <= ttl && seen <= Some(before(watch.began, *age))
        };
        let (attr, age) = match heard.filter(is_news) {
            Some(heard) => heard,
            None => (self.ask(path, expected).await?, Duration::ZERO),
        };
        let (trust, asked) = (self.ttl_of(attr.as_ref()).saturating_sub(age), before(watch.began, age));
        let mut records = self.records.lock();
        let record = Record { asked, outdated: false, attr };
        let earlier = records.get(directory, name);
        let overtaken = !records.is_watched(watch.began) || earlier.as_ref().is_some_and(|other| other.asked > asked);
        if !overtaken && (!trust.is_zero() || earlier.is_some() || record.attr.is_some()) {
            records.put(directory, name, &record);
        }
        drop(records);
        Ok(Known { attr: record.attr, trust: if overtaken { Duration::ZERO } else { trust } })
    }

    /// The names in a directory, as recently as the options demand.
    pub async fn list(self: &Arc<Self>, directory: &Path) -> Result<Listing> {
        self.list_afresh_if(directory, false).await
    }

    /// The same, or if it `is_doubtful` the names as they are now.
    pub async fn list_afresh_if(self: &Arc<Self>, directory: &Path, is_doubtful: bool) -> Result<Listing> {
        self.list_no_older_than(directory, if is_doubtful { Duration::ZERO } else { self.options().ttl }).await
    }

    fn was_listed_within(&self, directory: &Path, age_max: Duration) -> bool {
        let mut records = self.records.lock();
        records.listed(directory) >= Some(before(records.now(), age_max))
    }

    async fn list_no_older_than(self: &Arc<Self>, directory: &Path, age_max: Duration) -> Result<Listing> {
        loop {
            if let Some(listing) = self.list_within(directory, age_max, usize::MAX).await? {
                return Ok(listing);
            }
        }
    }

    /// Notes what this job has made of `path` at the origin.
    pub fn record(&self, path: &Path, attr: Option<Attr>) {
        self.note_change();
        let (directory, name) = split(path);
        let mut records = self.records.lock();
        let asked = records.now();
        records.put(directory, name, &Record { asked, outdated: false, attr });
    }

    /// Notes that the attributes of `path` are no longer those remembered.
    pub fn outdate(&self, path: &Path) {
        self.note_change();
        let (directory, name) = split(path);
        let mut records = self.records.lock();
        if let Some(record) = records.get(directory, name).filter(|record| !record.outdated) {
            records.put(directory, name, &Record { outdated: true, ..record });
        }
    }

    /// Notes that someone else has changed `path`, so that neither it nor its directory's listing is believed.
    pub fn forget_name(&self, path: &Path) {
        self.note_change();
        let (directory, name) = split(path);
        let mut records = self.records.lock();
        let (asked, attr) = (records.now(), records.get(directory, name).and_then(|record| record.attr));
        records.put(directory, name, &Record { asked, outdated: true, attr });
        records.put(directory, OsStr::new(""), &Record { asked, outdated: true, attr: None });
    }

    /// Drops all that is remembered of what is inside a directory.
    pub fn forget_tree(&self, directory: &Path) {
        self.note_change();
        self.records.lock().forget_tree(directory);
    }

    fn note_change(&self) {
        self.hearsay.get().inspect(|hearsay| hearsay.changed());
    }

    async fn ask(&self, path: &Path, expected: Option<Kind>) -> Result<Option<Attr>> {
        match self.origin.stat(path, expected).await {
            Err(Error::NotFound) => Ok(None),
            answer => answer.map(Some),
        }
    }

    fn ttl_of(&self, attr: Option<&Attr>) -> Duration {
        match attr {
            Some(attr) if attr.is_settled() => self.options().ttl,
            Some(_) => Duration::ZERO,
            None => self.options().negative_ttl,
        }
    }

    fn recall(&self, path: &Path) -> Option<Known> {
        let (directory, name) = split(path);
        let mut records = self.records.lock();
        let listed = records.listed(directory).filter(|_| directory != path);
        let (asked, attr) = match records.get(directory, name).filter(|record| Some(record.asked) >= listed) {
            Some(record) if record.outdated => return None,
            Some(record) => (record.asked, record.attr),
            None => (listed?, None),
        };
        let trust = self.ttl_of(attr.as_ref()).saturating_sub(Duration::from_micros(records.now() - asked));
        (!trust.is_zero()).then_some(Known { attr, trust })
    }

    /// One listing answers for a thousand names, so a directory in demand is listed.
    fn note_miss(self: &Arc<Self>, directory: &Path) {
        let mut misses = self.misses.lock();
        if misses.len() >= COUNTED_DIRECTORIES_MAX {
            misses.clear();
        }
        let count = misses.entry(directory.into()).or_default();
        *count += 1;
        let is_due = *count >= MISSES_BEFORE_LISTING && count.is_power_of_two() && count.ilog2().is_multiple_of(2);
        if is_due {
            let (catalog, directory, names_max) =
                (self.clone(), directory.to_owned(), *count as usize * NAMES_LISTED_PER_MISS);
            tokio::spawn(async move {
                let listed_before = catalog.records.lock().listed(&directory);
                let lasts = catalog.options().ttl.max(catalog.options().negative_ttl);
                let listed = catalog.list_within(&directory, lasts, names_max).await;
                if listed.is_ok_and(|listing| listing.is_some_and(|listing| Some(listing.since) != listed_before)) {
                    catalog.misses.lock().remove(&directory);
                }
            });
        }
    }

    /// `None` if there are too many names, or the records were dropped on the way.
    async fn list_within(
        self: &Arc<Self>,
        directory: &Path,
        age_max: Duration,
        names_max: usize,
    ) -> Result<Option<Listing>> {
        let watch = Watch::new(self, directory, Reach::Directory);
        let oldest = before(watch.began, age_max);
        let turn = self.turn_to_list(directory);
        let _turn = turn.lock().await;
        let listed = self.records.lock().listed(directory).filter(|listed| *listed >= oldest);
        let since = match listed {
            Some(listed) => listed,
            None => {
                let (now, mut names) = (self.records.lock().now(), 0);
                let heard = self.hearsay.get().map(|hearsay| hearsay.list(directory, age_max, names_max));
                let (asked, mut pages) = match OptionFuture::from(heard).await.flatten() {
                    Some((entries, age)) => (before(now, age), stream::iter([Ok(entries)]).boxed()),
                    None => (now, self.origin.list(directory)),
                };
                while let Some(page) = pages.try_next().await? {
                    names += page.len();
                    let page = page.into_iter().map(|entry| (entry.name, Some(entry.attr)));
                    if !self.put_listed(&watch, directory, asked, page) || names > names_max {
                        return Ok(None);
                    }
                }
                if !self.put_listed(&watch, directory, asked, [(OsString::new(), None)]) {
                    return Ok(None);
                }
                asked
            }
        };
        Ok(Some(Listing { watch, since }))
    }

    fn put_listed(
        &self,
        watch: &Watch,
        directory: &Path,
        asked: Moment,
        names: impl IntoIterator<Item = (OsString, Option<Attr>)>,
    ) -> bool {
        names.into_iter().all(|(name, attr)| {
            let mut records = self.records.lock();
            let is_whole = records.rely_on(watch.began);
            if is_whole {
                records.put(directory, &name, &Record { asked, outdated: false, attr });
            }
            is_whole
        })
    }

    fn turn_to_list(&self, directory: &Path) -> Arc<tokio::sync::Mutex<()>> {
        let mut listing = self.listing.lock();
        listing.retain(|_, turn| turn.strong_count() > 0);
        listing.get(directory).and_then(Weak::upgrade).unwrap_or_else(|| {
            let turn = Arc::default();
            listing.insert(directory.into(), Arc::downgrade(&turn));
            turn
        })
    }
}

/// Lets work that began before a directory's records were dropped find that out.
struct Watch {
    catalog: Arc<Catalog>,
    directory: PathBuf,
    began: Moment,
}

impl Watch {
    fn new(catalog: &Arc<Catalog>, directory: &Path, reach: Reach) -> Self {
        let began = catalog.records.lock().watch(directory, reach);
        Self { catalog: catalog.clone(), directory: directory.into(), began }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.catalog.records.lock().unwatch(self.began);
    }
}

/// A directory's names, read from the catalog a few at a time so that no directory is too large.
pub struct Listing {
    watch: Watch,
    since: Moment,
}

impl Listing {
    /// How much longer the attributes in this listing may be believed.
    pub fn trust(&self) -> Duration {
        let catalog = &self.watch.catalog;
        catalog.options().ttl.saturating_sub(Duration::from_micros(catalog.records.lock().now() - self.since))
    }

    /// Up to `count` entries whose names follow `after`, in byte order. None at the end.
    pub async fn after(&mut self, after: &OsStr, count: usize) -> Result<Vec<Entry>> {
        loop {
            let Watch { catalog, directory, began } = &self.watch;
            let entries = {
                let mut records = catalog.records.lock();
                let mut entries = records.entries(directory, after, self.since, count + 1);
                entries.retain(|entry| entry.name != "/");
                entries.truncate(count);
                records.rely_on(*began).then_some(entries)
            };
            match entries {
                Some(entries) => return Ok(entries),
                None => *self = catalog.list(directory).await?,
            }
        }
    }
}
