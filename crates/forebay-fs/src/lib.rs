//! What a program sees of an origin: nodes, names, attributes and bytes, with no kernel in sight.
//!
//! A file's node stands for one version. A version made elsewhere gets a new node, so the kernel may keep a node's
//! pages and attributes for as long as it likes, and an open file never meets its replacement. Freshness is then
//! only a matter of how long a name may be trusted to lead to a node.

mod directories;
mod errors;
mod files;
mod names;
mod nodes;
mod stat;

use std::collections::HashMap;
use std::ffi::OsString;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use forebay_cache::{Cache, Catalog, Sweeper};
use forebay_origin::Origin;
use parking_lot::Mutex;
pub use rustix::io::Errno;
use tokio::sync::mpsc;

pub use self::directories::Listed;
pub use self::files::Opened;
pub use self::names::Lookup;
pub use self::nodes::NodeId;
use self::nodes::Nodes;
pub use self::stat::{Kind, Owners, Stat};

/// What a program is told.
pub type Result<T> = std::result::Result<T, Errno>;

/// An open file or directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Handle(pub u64);

/// How a file system behaves.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Whether all changes are refused.
    pub read_only: bool,
    /// Who files are shown to belong to.
    pub owners: Owners,
    /// Whether the kernel checks permissions, for which it needs the attributes of each directory in a path.
    pub kernel_checks_permissions: bool,
    /// How long the kernel may keep a directory's listing.
    pub kernel_list_ttl: Duration,
    /// An attribute that every file has, and the start of its value; the file's path follows.
    pub address: Option<(OsString, Vec<u8>)>,
}

/// Something that the kernel believes and should not.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stale {
    /// A name in a directory.
    Name(NodeId, OsString),
}

/// One origin as a file system.
pub struct Fs {
    origin: Arc<dyn Origin>,
    cache: Arc<Cache>,
    catalog: Arc<Catalog>,
    sweeper: Arc<Sweeper>,
    options: Options,
    nodes: Mutex<Nodes>,
    directories: Mutex<HashMap<Handle, directories::OpenDirectory>>,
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
        let nodes = Mutex::new(Nodes::new(origin.stat("".as_ref(), Some(Kind::Directory)).await?));
        let sweeper = Sweeper::new(cache.clone(), catalog.clone());
        let (stale, corrections) = mpsc::unbounded_channel();
        let (directories, last_handle, complaints) = Default::default();
        let fs = Self { origin, cache, catalog, sweeper, options, nodes, directories, last_handle, complaints, stale };
        Ok((Arc::new(fs), corrections))
    }

    /// Whether any name has been looked up, or any directory opened.
    pub fn was_used(&self) -> bool {
        self.last_handle.load(Relaxed) > 0 || self.nodes.lock().was_used
    }

    fn new_handle(&self) -> Handle {
        Handle(self.last_handle.fetch_add(1, Relaxed) + 1)
    }
}
