//! Reading directories.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use forebay_cache::Listing;
use forebay_drain::Overlay;
use forebay_origin::{Entry, Error};
use rustix::fs::Access;

use crate::names::Found;
use crate::nodes::{Node, UNOPENED_MAX};
use crate::xattrs::XattrSurvey;
use crate::{Errno, Fs, Handle, Kind, Lookup, NodeId, Opened, Result, Stale};

const BATCH_NAMES: usize = 1024;
/// `ls -l` reads a whole directory and then asks about each name. For this long, the listing answers; an open still
/// checks. A directory of more than a batch takes longer to go through.
const STAT_GRACE: Duration = Duration::from_secs(1);
pub(crate) const LARGE_STAT_GRACE: Duration = Duration::from_secs(10);

/// One name of a directory.
#[derive(Clone, Copy, Debug)]
pub struct Listed<'a> {
    /// The name.
    pub name: &'a OsStr,
    /// The offset from which to read the names after it.
    pub next_offset: u64,
    /// Its inode number.
    pub node: NodeId,
    /// Its type.
    pub kind: Kind,
    /// What a lookup would give, reference included.
    pub lookup: Option<Lookup>,
}

pub(crate) struct OpenDirectory {
    pub node: NodeId,
    /// When it was checked, until the `fstat` that follows every `opendir` has used that.
    checked: Option<Instant>,
    cursor: Arc<tokio::sync::Mutex<Cursor>>,
    pub xattrs: XattrSurvey,
}

#[derive(Default)]
struct Cursor {
    /// When the names were gathered; `None` until they are.
    began: Option<Instant>,
    listing: Option<Listing>,
    /// The origin's directory that the listing is of, and the job's changes to it.
    overlay: Overlay,
    /// The entries that the kernel was last given, which it may ask for again, and those that follow.
    window: VecDeque<Entry>,
    /// How many entries come before the window.
    passed: u64,
    /// `None` at the end.
    last_name: Option<OsString>,
    is_large: bool,
}

impl Cursor {
    async fn begin(fs: &Fs, directory: &Path) -> forebay_origin::Result<Self> {
        loop {
            let began = Some(Instant::now());
            let overlay = match fs.drain() {
                Some(drain) => drain.overlay(directory).await?,
                None => Overlay { source: Some(directory.into()), ..Overlay::default() },
            };
            let mut listing = Ok(None);
            if let Some(source) = &overlay.source {
                listing = fs.catalog.list_afresh_if(source, fs.is_contested(directory)).await.map(Some);
                if let Some(drain) = fs.drain().filter(|_| source != directory) {
                    drain.steady().await;
                    if drain.source(directory).await?.as_ref() != Some(source) {
                        continue;
                    }
                }
            }
            // A bucket's directory goes with its last object.
            let listing = if listing.as_ref().is_err_and(|error| *error == Error::NotFound) { None } else { listing? };
            return Ok(Self { began, listing, overlay, last_name: Some(OsString::new()), ..Self::default() });
        }
    }

    /// Moves the window to start at entry `index`, and fills it.
    async fn seek(&mut self, index: u64) -> forebay_origin::Result<()> {
        if index < self.passed {
            (self.passed, self.last_name, self.window) = (0, Some(OsString::new()), VecDeque::new());
        }
        loop {
            let skipped = (index - self.passed).min(self.window.len() as u64);
            self.window.drain(..skipped as usize);
            self.passed += skipped;
            let Some(after) = self.last_name.as_ref().filter(|_| self.window.is_empty()) else { return Ok(()) };
            let mut entries = match &mut self.listing {
                Some(listing) => listing.after(after, BATCH_NAMES).await?,
                None => Vec::new(),
            };
            let last = entries.last().filter(|_| entries.len() == BATCH_NAMES).map(|entry| entry.name.clone());
            entries.retain(|entry| !self.overlay.names.contains_key(&entry.name));
            let ours =
                self.overlay.names.range::<OsString, _>((Excluded(after), last.as_ref().map_or(Unbounded, Included)));
            entries.extend(ours.filter_map(|(name, attr)| Some(Entry { name: name.clone(), attr: attr.clone()? })));
            self.is_large |= last.is_some();
            (self.window, self.last_name) = (entries.into(), last);
        }
    }
}

impl Fs {
    /// Opens a directory. `ESTALE` if it is gone, upon which the kernel looks its name up again.
    pub async fn open_directory(&self, node: NodeId) -> Result<Opened> {
        self.access(node, Access::READ_OK).await?;
        let (handle, ttl) = (self.new_handle(), self.kernel_trust(*self.kernel_list_ttl.lock()));
        let mut nodes = self.nodes.lock();
        let listed = &mut nodes.get(node)?.listed;
        let keep_cache = listed.is_some_and(|listed| listed.elapsed() < ttl);
        if !keep_cache {
            *listed = Some(Instant::now());
        }
        let (cursor, xattrs) = Default::default();
        self.directories.lock().insert(handle, OpenDirectory { node, checked: Some(Instant::now()), cursor, xattrs });
        self.sweeper.note_listing(nodes.get(node)?.path());
        Ok(Opened { handle, keep_cache, use_cache: !ttl.is_zero(), needs_flush: false })
    }

    /// Offers `take` the names from `offset` on, until it refuses one. It is offered none at the end.
    pub async fn read_directory(
        &self,
        handle: Handle,
        offset: u64,
        mut take: impl FnMut(Listed<'_>) -> bool,
    ) -> Result<()> {
        let (node, cursor) =
            self.directories.lock().get(&handle).map(|it| (it.node, it.cursor.clone())).ok_or(Errno::BADF)?;
        let (directory, mut cursor) = (self.path(node)?, cursor.lock().await);
        if offset == 0 || cursor.began.is_none() {
            *cursor = self.told(&directory, Cursor::begin(self, &directory).await)?;
            self.directories.lock().entry(handle).and_modify(|open| open.xattrs = XattrSurvey::of_listing());
        }
        let parent = directory.parent().and_then(|parent| self.nodes.lock().at(parent).map(|(id, _)| id));
        let dots = [(".", node), ("..", parent.unwrap_or(node))];
        let index = offset.saturating_sub(dots.len() as u64);
        self.told(&directory, cursor.seek(index).await)?;
        let trust = cursor.listing.as_ref().map_or(Duration::ZERO, Listing::trust);
        for ((name, node), next_offset) in dots.into_iter().zip(1..).filter(|(_, next_offset)| *next_offset > offset) {
            if !take(Listed { name: name.as_ref(), next_offset, node, kind: Kind::Directory, lookup: None }) {
                return Ok(());
            }
        }
        let grace = if cursor.is_large { LARGE_STAT_GRACE } else { STAT_GRACE };
        let asked = cursor.began.unwrap_or_else(Instant::now);
        // Once the job has changed the directory, the listing may hold what is no longer there.
        let is_current = !self.nodes.lock().get(node)?.was_touched_since(asked)
            && cursor.overlay.source.as_ref() == Some(&directory);
        for (Entry { name, attr }, next_offset) in cursor.window.iter().zip(index + dots.len() as u64 + 1..) {
            let (path, found) = (directory.join(name), Found { asked, ..Found::new(attr.clone()) });
            let (known, has_room) = {
                let mut nodes = self.nodes.lock();
                let is_same = |node: &Node| {
                    node.attr.version == attr.version && node.attr.kind == attr.kind && node.live().is_none()
                };
                // In a full table, listings give names alone.
                (nodes.at(&path).map(|(id, node)| (id, is_same(node))), nodes.len() < UNOPENED_MAX)
            };
            // A listing may be older than the lookup that found another version, so it replaces no node.
            let is_plain = is_current && attr.is_settled() && !cursor.overlay.names.contains_key(name);
            let lookup = (is_plain && known.map_or(has_room, |(_, is_same)| is_same)).then(|| {
                let unchecked = trust < grace && attr.kind != Kind::Directory;
                self.enter(&path, found, trust.max(grace), |node| {
                    if unchecked {
                        node.listed = Some(Instant::now());
                    }
                })
            });
            let entered = lookup.and_then(|lookup| lookup.stat).map(|stat| stat.node);
            let node = entered.or(known.map(|(id, _)| id)).unwrap_or_else(|| NodeId::natural(&path, attr));
            if !take(Listed { name, next_offset, node, kind: attr.kind, lookup }) {
                entered.inspect(|node| self.forget(*node, 1));
                break;
            }
        }
        Ok(())
    }

    /// Closes a directory.
    pub fn close_directory(&self, handle: Handle) {
        let closed = self.directories.lock().remove(&handle);
        drop(closed);
    }

    /// Changes how long the kernel may keep a directory's listing.
    pub fn set_kernel_list_ttl(&self, ttl: Duration) {
        *self.kernel_list_ttl.lock() = ttl;
    }

    /// Has the kernel ask again about every name and listing. The future ends once it knows.
    pub fn doubt_all(&self) -> impl Future<Output = ()> + use<> {
        let (known, told) = tokio::sync::oneshot::channel();
        let stale = self.nodes.lock().doubt_all();
        stale.into_iter().chain([Stale::Content(NodeId::ROOT, known)]).for_each(|stale| drop(self.stale.send(stale)));
        async { told.await.unwrap_or(()) }
    }

    /// Fails unless the job sees nothing in a directory.
    pub(crate) async fn check_empty(&self, directory: &Path) -> Result<()> {
        let mut cursor = self.told(directory, Cursor::begin(self, directory).await)?;
        self.told(directory, cursor.seek(0).await)?;
        if cursor.window.is_empty() { Ok(()) } else { Err(Errno::NOTEMPTY) }
    }

    pub(crate) fn was_just_opened(&self, node: NodeId) -> bool {
        let mut directories = self.directories.lock();
        let checked = directories.values_mut().filter(|open| open.node == node).find_map(|open| open.checked.take());
        checked.is_some_and(|checked| checked.elapsed() < Duration::from_millis(10))
    }
}
