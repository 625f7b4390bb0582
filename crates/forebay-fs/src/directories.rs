//! Reading directories.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use forebay_cache::Listing;
use forebay_origin::Entry;
use rustix::fs::Access;

use crate::{Errno, Fs, Handle, Kind, Lookup, NodeId, Opened, Result};

const BATCH_NAMES: usize = 1024;
/// `ls -l` reads a whole directory and then asks about each name. For this long, the listing answers; an open still
/// checks. A directory of more than a batch takes longer to go through.
const STAT_GRACE: Duration = Duration::from_secs(1);
const LARGE_STAT_GRACE: Duration = Duration::from_secs(10);
/// Past this many nodes, listings give names alone, so that a walk of a huge tree does not fill memory.
const LISTED_NODES_MAX: usize = 200_000;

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
    node: NodeId,
    /// When it was checked, until the `fstat` that follows every `opendir` has used that.
    checked: Option<Instant>,
    cursor: Arc<tokio::sync::Mutex<Cursor>>,
}

#[derive(Default)]
struct Cursor {
    listing: Option<Listing>,
    /// The entries that the kernel was last given, which it may ask for again, and those that follow.
    window: VecDeque<Entry>,
    /// How many entries come before the window.
    passed: u64,
    last_name: OsString,
    is_large: bool,
}

impl Cursor {
    /// Moves the window to start at entry `index`, and fills it.
    async fn seek(&mut self, fs: &Fs, path: &Path, index: u64) -> forebay_origin::Result<Duration> {
        if index < self.passed {
            *self = Self { listing: self.listing.take(), ..Self::default() };
        }
        let listing = match &mut self.listing {
            Some(listing) => listing,
            none => none.insert(fs.catalog.list(path).await?),
        };
        loop {
            let skipped = (index - self.passed).min(self.window.len() as u64);
            self.window.drain(..skipped as usize);
            self.passed += skipped;
            if !self.window.is_empty() {
                return Ok(listing.trust());
            }
            self.window = listing.after(&self.last_name, BATCH_NAMES).await?.into();
            let Some(last) = self.window.back() else { return Ok(Duration::ZERO) };
            self.last_name.clone_from(&last.name);
            self.is_large |= self.window.len() == BATCH_NAMES;
        }
    }
}

impl Fs {
    /// Opens a directory. `ESTALE` if it is gone, upon which the kernel looks its name up again.
    pub async fn open_directory(&self, node: NodeId) -> Result<Opened> {
        self.access(node, Access::READ_OK).await?;
        let (handle, ttl) = (self.new_handle(), self.options.kernel_list_ttl);
        let mut nodes = self.nodes.lock();
        let listed = &mut nodes.get(node)?.listed;
        let keep_cache = listed.is_some_and(|listed| listed.elapsed() < ttl);
        if !keep_cache {
            *listed = Some(Instant::now());
        }
        self.directories
            .lock()
            .insert(handle, OpenDirectory { node, checked: Some(Instant::now()), cursor: Arc::default() });
        Ok(Opened { handle, keep_cache, use_cache: !ttl.is_zero() })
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
        if offset == 0 {
            *cursor = Cursor::default();
        }
        let parent = directory.parent().and_then(|parent| self.nodes.lock().at(parent).map(|(id, _)| id));
        let dots = [(".", node), ("..", parent.unwrap_or(node))];
        let index = offset.saturating_sub(dots.len() as u64);
        let trust =
            cursor.seek(self, &directory, index).await.map_err(|error| self.complaints.errno(&directory, &error))?;
        for ((name, node), next_offset) in dots.into_iter().zip(1..).filter(|(_, next_offset)| *next_offset > offset) {
            if !take(Listed { name: name.as_ref(), next_offset, node, kind: Kind::Directory, lookup: None }) {
                return Ok(());
            }
        }
        let grace = if cursor.is_large { LARGE_STAT_GRACE } else { STAT_GRACE };
        for (Entry { name, attr }, next_offset) in cursor.window.iter().zip(index + dots.len() as u64 + 1..) {
            let path = directory.join(name);
            let (known, has_room) = {
                let nodes = self.nodes.lock();
                (nodes.at(&path).map(|(id, node)| (id, self.is_same(node, attr))), nodes.len() < LISTED_NODES_MAX)
            };
            // A listing may be older than the lookup that found another version, so it replaces no node.
            let enters = attr.is_settled() && known.map_or(has_room, |(_, is_same)| is_same);
            let lookup = enters.then(|| {
                let unchecked = trust < grace && attr.kind != Kind::Directory;
                self.enter(&path, attr.clone(), trust.max(grace), |node| {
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

    pub(crate) fn was_just_opened(&self, node: NodeId) -> bool {
        let mut directories = self.directories.lock();
        let checked = directories.values_mut().filter(|open| open.node == node).find_map(|open| open.checked.take());
        checked.is_some_and(|checked| checked.elapsed() < Duration::from_millis(10))
    }
}
