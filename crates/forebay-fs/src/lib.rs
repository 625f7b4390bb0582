//! What a program sees of an origin: nodes, names, attributes and bytes, with no kernel in sight.
//!
//! A file's node stands for one version, and for those that this job makes of it. A version made elsewhere gets a
//! new node, so the kernel may keep a node's pages and attributes for as long as it likes, and an open file never
//! meets its replacement. Freshness is then only a matter of how long a name may be trusted to lead to a node.
//!
//! Changes go one of two [ways](Writing): through a [drain](Outlet), or [directly](direct) to a directory origin.

mod attributes;
mod changes;
mod creation;
mod direct;
mod directories;
mod errors;
mod files;
mod job;
mod mirror;
mod moving;
mod names;
mod nodes;
mod reading;
mod stat;
mod xattrs;

use std::collections::HashMap;
use std::ffi::OsString;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use forebay_cache::{Cache, Catalog, Sweeper};
use forebay_drain::Outlet;
pub use forebay_drain::{Lock, LockKind};
use forebay_origin::Origin;
pub use forebay_origin::Space;
use forebay_tier::Tier;
use parking_lot::Mutex;
pub use rustix::io::Errno;
use tokio::sync::{RwLock, mpsc, oneshot};

pub use self::attributes::{Alteration, Time};
pub use self::creation::New;
pub use self::directories::Listed;
pub use self::files::{Closer, Opened, Opener};
pub use self::mirror::CacheMirror;
pub use self::names::Lookup;
pub use self::nodes::NodeId;
use self::nodes::Nodes;
pub use self::stat::{Kind, Owners, Stat};

/// What a program is told.
pub type Result<T> = std::result::Result<T, Errno>;

/// An open file or directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Handle(pub u64);

/// Who asks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Caller {
    /// The thread's id, or 0 if it cannot be seen from here.
    pub thread: u32,
    /// Its user.
    pub uid: u32,
    /// Its group.
    pub gid: u32,
}

/// How changes reach the origin.
#[derive(Clone, Default)]
pub enum Writing {
    /// They are refused.
    #[default]
    Refused,
    /// Each is made at once, in place. Only a directory origin can.
    Direct,
    /// Through a journal.
    Drained(Outlet),
}

/// How a file system behaves.
#[derive(Clone, Default)]
pub struct Options {
    /// How changes reach the origin.
    pub writing: Writing,
    /// Who files are shown to belong to.
    pub owners: Owners,
    /// Whether the kernel checks permissions, as it must where other users are let in.
    pub kernel_checks_permissions: bool,
    /// How long the kernel may keep a directory's listing.
    pub kernel_list_ttl: Duration,
    /// Whether every open asks the origin, whatever the TTL.
    pub checks_opens: bool,
    /// The most files that the kernel may remember, with their pages, once they have been opened and closed.
    pub opened_files_max: Option<usize>,
    /// Where what is remembered of directories goes, past a few mebibytes.
    pub spill: Option<Arc<dyn Tier>>,
    /// An attribute that every file has, and the start of its value; the file's path follows.
    pub address: Option<(OsString, Vec<u8>)>,
}

/// Something that the kernel believes and should not.
#[derive(Debug)]
pub enum Stale {
    /// A name in a directory.
    Name(NodeId, OsString),
    /// A node's attributes.
    Attributes(NodeId),
    /// Its attributes and pages. The sender is dropped once the kernel knows.
    Content(NodeId, oneshot::Sender<()>),
}

/// One origin as a file system.
pub struct Fs {
    origin: Arc<dyn Origin>,
    cache: Arc<Cache>,
    catalog: Arc<Catalog>,
    sweeper: Arc<Sweeper>,
    options: Options,
    /// [`Options::kernel_list_ttl`], as it is now.
    kernel_list_ttl: Mutex<Duration>,
    nodes: Mutex<Nodes>,
    /// Held alone to rename a directory, and shared by each change that goes by a path.
    tree: RwLock<()>,
    moving: moving::Moving,
    maps_uncached: AtomicBool,
    directories: Mutex<HashMap<Handle, directories::OpenDirectory>>,
    writers: Mutex<HashMap<Handle, Arc<files::Writer>>>,
    locks: direct::Locks,
    holds: job::Holds,
    last_handle: AtomicU64,
    complaints: errors::Complaints,
    stale: mpsc::UnboundedSender<Stale>,
}

impl Fs {
    /// A file system, and the corrections that the kernel will need.
    pub async fn new(
        origin: Arc<dyn Origin>,
        cache: Arc<Cache>,
        catalog: Arc<Catalog>,
        options: Options,
    ) -> forebay_origin::Result<(Arc<Self>, mpsc::UnboundedReceiver<Stale>)> {
        let (stale, corrections) = mpsc::unbounded_channel();
        let root = origin.stat("".as_ref(), Some(Kind::Directory)).await?;
        let fs = Self {
            nodes: Mutex::new(Nodes::new(root, options.opened_files_max, options.spill.clone())),
            kernel_list_ttl: Mutex::new(options.kernel_list_ttl),
            sweeper: Sweeper::new(cache.clone(), catalog.clone()),
            origin,
            cache,
            catalog,
            options,
            tree: RwLock::default(),
            moving: moving::Moving::default(),
            maps_uncached: true.into(),
            directories: Mutex::default(),
            writers: Mutex::default(),
            locks: direct::Locks::default(),
            holds: job::Holds::default(),
            last_handle: AtomicU64::default(),
            complaints: errors::Complaints::default(),
            stale,
        };
        Ok((Arc::new(fs), corrections))
    }

    /// How it behaves.
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// Says whether a file can be mapped for writing though it was opened past the kernel's cache, as since Linux 6.6.
    pub fn set_maps_uncached(&self, is_able: bool) {
        self.maps_uncached.store(is_able, Relaxed);
    }

    /// The drain, if changes go through one.
    pub fn drain(&self) -> Option<&Outlet> {
        if let Writing::Drained(drain) = &self.options.writing { Some(drain) } else { None }
    }

    /// Whether any name has been looked up, or any directory opened.
    pub fn was_used(&self) -> bool {
        self.last_handle.load(Relaxed) > 0 || self.nodes.lock().was_used
    }

    /// How much room the origin has.
    pub async fn space(&self) -> Result<Space> {
        self.told("".as_ref(), self.origin.space().await)
    }

    fn new_handle(&self) -> Handle {
        Handle(self.last_handle.fetch_add(1, Relaxed) + 1)
    }
}
