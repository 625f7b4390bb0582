//! What the origin said of each name, and when it was asked.
//!
//! A key is a directory, a zero byte and a name, so a directory's names lie together. The empty name records a
//! complete listing: a name whose record is older than that was not in it.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::ops::ControlFlow;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use forebay_origin::{Attr, Entry};
use serde::{Deserialize, Serialize};

use crate::pages::{FIELD_BYTES_MAX, Forgotten, Pages};

/// Records are not dropped to keep to the limit while a listing is being read this actively.
const READER_PATIENCE: Duration = Duration::from_secs(10);

/// Microseconds since the catalog began. No two are equal.
pub(super) type Moment = u64;

#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    pub asked: Moment,
    /// Whether the origin must be asked again.
    pub outdated: bool,
    pub attr: Option<Attr>,
}

/// Whose records some work depends on.
#[derive(PartialEq, Eq)]
pub(super) enum Reach {
    Directory,
    Tree,
}

/// Work that is under way. It is void once records within its reach have been dropped.
struct Watch {
    directory: PathBuf,
    reach: Reach,
    listing_used: Option<Instant>,
}

pub(super) struct Records {
    pages: Pages,
    pub bytes_max: Option<u64>,
    began: Instant,
    last_moment: Moment,
    watches: HashMap<Moment, Watch>,
}

impl Records {
    pub fn new(pages: Pages, bytes_max: Option<u64>) -> Self {
        Self { pages, bytes_max, began: Instant::now(), last_moment: 0, watches: HashMap::new() }
    }

    pub fn now(&mut self) -> Moment {
        self.last_moment = (self.began.elapsed().as_micros() as u64).max(self.last_moment + 1);
        self.last_moment
    }

    pub fn watch(&mut self, directory: &Path, reach: Reach) -> Moment {
        let now = self.now();
        self.watches.insert(now, Watch { directory: directory.into(), reach, listing_used: None });
        now
    }

    pub fn unwatch(&mut self, watch: Moment) {
        self.watches.remove(&watch);
    }

    pub fn is_watched(&self, watch: Moment) -> bool {
        self.watches.contains_key(&watch)
    }

    /// Says that a listing depends on the watched directory's records, and whether they are still whole.
    pub fn rely_on(&mut self, watch: Moment) -> bool {
        self.watches.get_mut(&watch).map(|watch| watch.listing_used = Some(Instant::now())).is_some()
    }

    pub fn get(&mut self, directory: &Path, name: &OsStr) -> Option<Record> {
        self.pages.get(&key(directory, name), decode).unwrap_or_else(|forgotten| {
            self.check(Err(forgotten));
            None
        })
    }

    /// When the directory's last complete listing began.
    pub fn listed(&mut self, directory: &Path) -> Option<Moment> {
        self.get(directory, OsStr::new("")).filter(|record| !record.outdated).map(|record| record.asked)
    }

    /// Keeps `record` unless a later one is there.
    pub fn put(&mut self, directory: &Path, name: &OsStr, record: &Record) {
        let key = key(directory, name);
        let Some(value) = postcard::to_vec(record).ok().filter(|value| key.len() + value.len() < FIELD_BYTES_MAX)
        else {
            return self.forget_tree(directory);
        };
        let is_later = |old: &[u8]| postcard::take_from_bytes::<Moment>(old).is_ok_and(|(old, _)| old > record.asked);
        let updated = self.pages.update(&key, |old| (!old.is_some_and(is_later)).then_some(value));
        self.check(updated);

        let over = self.pages.is_overfull() || self.bytes_max.is_some_and(|max| self.pages.total_bytes() > max);
        let in_use = |watch: &Watch| watch.listing_used.is_some_and(|used| used.elapsed() < READER_PATIENCE);
        if over && !self.watches.values().any(in_use) {
            self.forget_tree(Path::new(""));
        }
    }

    /// Up to `count` names after `after` that existed at `since` or later.
    pub fn entries(&mut self, directory: &Path, after: &OsStr, since: Moment, count: usize) -> Vec<Entry> {
        let (start, mut entries) = (key(directory, after), Vec::new());
        let prefix = &start[..start.len() - after.len()];
        let scanned = self.pages.scan(&start, |key, value| {
            let Some(name) = key.strip_prefix(prefix).filter(|_| entries.len() < count) else {
                return ControlFlow::Break(());
            };
            let attr =
                decode(value).filter(|record| key != start && record.asked >= since).and_then(|record| record.attr);
            entries.extend(attr.map(|attr| Entry { name: OsStr::from_bytes(name).into(), attr }));
            ControlFlow::Continue(())
        });
        self.check(scanned);
        entries
    }

    /// Drops the records of all that is inside a directory.
    pub fn forget_tree(&mut self, directory: &Path) {
        let reaches_in = |watch: &Watch| watch.reach == Reach::Tree && directory.starts_with(&watch.directory);
        self.watches.retain(|_, watch| !watch.directory.starts_with(directory) && !reaches_in(watch));
        let bytes = directory.as_os_str().as_bytes();
        if bytes.is_empty() {
            return self.pages.clear();
        }
        for separator in [0, b'/'] {
            let removed = self.pages.remove(&[bytes, &[separator]].concat()..&[bytes, &[separator + 1]].concat());
            self.check(removed);
        }
    }

    fn check(&mut self, result: Result<(), Forgotten>) {
        if result.is_err() {
            self.watches.clear();
        }
    }
}

fn key(directory: &Path, name: &OsStr) -> Vec<u8> {
    [directory.as_os_str().as_bytes(), &[0], name.as_bytes()].concat()
}

fn decode(value: &[u8]) -> Option<Record> {
    postcard::from_bytes(value).ok()
}
