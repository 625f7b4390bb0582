//! Takes a job's changes at local speed, and lands them at the origin in an order that keeps checkpoints whole.
//!
//! A change becomes a record in the [journal](journal), and each record is applied to the [model](model), both as it
//! happens and when a dead daemon's journal is replayed. The model says what the job sees, and holds the queue of
//! what the origin has yet to be told. The [scheduler](schedule) takes [cuts] from that queue, and [landing](landing)
//! carries them out.
//!
//! A file's writes collect in a layer. Closing the file freezes the layer and queues it. Parts of a layer are sent,
//! unseen, as soon as they are whole, so that a close has little to wait for and a full tier has something to drop.
//!
//! Several nodes can share one drain: see [job].

mod core;
mod cuts;
mod draft;
mod files;
mod job;
mod journal;
mod landing;
mod model;
mod names;
mod outlet;
mod reading;
mod recovery;
mod report;
mod salvage;
mod schedule;
mod upkeep;
mod waiting;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;
use bytes::Bytes;
use forebay_origin::{Attr, Origin, Result};
use forebay_tier::{ObjectId, Tier};
use parking_lot::Mutex;
use tokio::sync::{Notify, RwLock, Semaphore};

use self::core::Core;
pub use self::draft::{Draft, Standing};
pub use self::files::Writer;
use self::job::{Courier, Writers};
pub use self::job::{
    Desk, Hold, Lock, LockKind, Member, Post, SILENCE_MAX, Team, finish_swaps, has_swaps, recover_job,
};
use self::model::Role;
pub use self::names::{Overlay, Resolved};
pub use self::outlet::Outlet;
pub use self::recovery::Abandoned;
pub use self::report::{Burst, Report};
pub use self::waiting::Reach;

/// When a change counts as done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    /// When the origin has it. Callers wait for their own changes, so those need no further ordering.
    Store,
    /// When the journal has it.
    Node,
}

/// How a drain behaves.
#[derive(Clone, Debug)]
pub struct Options {
    /// When a change counts as done.
    pub durability: Durability,
    /// When all must have landed. Writers are held to what can.
    pub deadline: Option<SystemTime>,
    /// The most objects that renaming a directory of a flat bucket may move.
    pub rename_objects_max: Option<u64>,
    /// The size of an upload's first parts.
    pub part_bytes: u64,
    /// Kept in the journal, for whoever has to reach the origin again. Holds no secret.
    pub directions: Vec<u8>,
}

/// Where a version that the job made got its bytes.
#[derive(Clone, Copy, Debug)]
pub enum Lineage<'a> {
    /// They were offered to [`Mirror::store`] under this object.
    Written(ObjectId),
    /// They are those of this version at this path.
    Same(&'a Path, &'a Attr),
    /// The mirror has not seen them.
    Unknown,
}

/// The bytes of one version of a file.
#[async_trait]
pub trait Content: Send + Sync + 'static {
    /// Exactly the bytes `range`.
    async fn read(&self, range: Range<u64>) -> Result<Bytes>;
}

/// The caches of an origin, which the drain reads through and keeps informed.
#[async_trait]
pub trait Mirror: Send + Sync + 'static {
    /// A way to read a version.
    fn version(&self, path: &Path, attr: &Attr) -> Arc<dyn Content>;

    /// The same for a version that is about to go while it is still open, as far as it can be kept.
    async fn rescue(&self, path: &Path, attr: &Attr) -> Arc<dyn Content>;

    /// Offers bytes of a file that is on its way to `path`; `is_end` if they are its last. Blocks.
    fn store(&self, path: &Path, object: ObjectId, offset: u64, bytes: &[u8], is_end: bool);

    /// Offers those blocks of a version which a file on its way keeps unchanged. Blocks.
    fn carry(&self, path: &Path, attr: &Attr, object: ObjectId, range: Range<u64>);

    /// Says what the job has made of a name. Blocks.
    fn landed(&self, path: &Path, now: Option<(&Attr, Lineage<'_>)>);

    /// Says that a directory has been renamed; `as_one` if its files have not been reported one by one.
    async fn tree_moved(&self, from: &Path, to: &Path, as_one: bool);

    /// Says that a name is not what it was believed to be.
    fn doubt(&self, path: &Path);
}

/// What a drain works with.
#[derive(Clone)]
pub struct Site {
    /// Where changes land.
    pub origin: Arc<dyn Origin>,
    /// That origin's caches.
    pub mirror: Arc<dyn Mirror>,
    /// Where the journal goes.
    pub tier: Arc<dyn Tier>,
    /// How it behaves.
    pub options: Options,
}

/// One origin's undrained changes.
pub struct Drain {
    origin: Arc<dyn Origin>,
    mirror: Arc<dyn Mirror>,
    tier: Arc<dyn Tier>,
    options: Options,
    /// [`Options::rename_objects_max`], as it is now.
    rename_limit: Mutex<Option<u64>>,
    /// Names this drain's objects in the mirror.
    instance: ObjectId,
    core: Mutex<Core>,
    /// Tells the scheduler to look again.
    wake: Notify,
    /// Tells waiters that something has landed, failed or made room.
    progress: Notify,
    /// Shared by each change while it moves things at the origin. A reader that misses waits here, then looks again.
    landing: RwLock<()>,
    /// Syncs and compactions take turns.
    syncing: Mutex<()>,
    /// Bounds the memory of bytes on their way, in KiB.
    memory: Semaphore,
    tasks: Mutex<Option<tokio::task::JoinSet<()>>>,
    runtime: tokio::runtime::Handle,
    /// In a job, the way to its members.
    courier: Option<Arc<Courier>>,
    /// Only a job's head has these.
    writers: Option<Writers>,
}

/// Memory for bytes on their way. One part may be larger, and then goes alone.
const MEMORY_BYTES_MAX: u64 = 96 << 20;

impl Drain {
    /// A drain with nothing to do yet, or with what a dead one left. It works behind its callers until it is stopped.
    pub fn start(site: Site, abandoned: Option<Abandoned>) -> Result<Arc<Self>> {
        Self::start_as(site, Role::Alone, abandoned, None, None)
    }

    fn start_as(
        Site { origin, mirror, tier, options }: Site,
        role: Role,
        abandoned: Option<Abandoned>,
        courier: Option<Arc<Courier>>,
        writers: Option<Writers>,
    ) -> Result<Arc<Self>> {
        let mut core = Core::new(&*origin, tier.clone(), &options, abandoned)?;
        core.model.job.role = role;
        core.model.salt = courier.as_ref().map_or(core.model.salt, |courier| courier.job);
        let core = Mutex::new(core);
        let drain = Arc::new(Self {
            origin,
            mirror,
            tier,
            rename_limit: Mutex::new(options.rename_objects_max),
            options,
            instance: ObjectId::unique(),
            core,
            wake: Notify::new(),
            progress: Notify::new(),
            landing: RwLock::new(()),
            syncing: Mutex::new(()),
            memory: Semaphore::new((MEMORY_BYTES_MAX >> 10) as usize),
            tasks: Mutex::new(Some(tokio::task::JoinSet::new())),
            runtime: tokio::runtime::Handle::current(),
            courier,
            writers,
        });
        drain.spawn(drain.clone().schedule());
        Ok(drain)
    }

    /// Ends all work at once, as a crash would. What has not landed stays in the journal.
    pub async fn stop(&self) {
        let tasks = self.tasks.lock().take();
        if let Some(mut tasks) = tasks {
            tasks.shutdown().await;
        }
    }

    fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        if let Some(tasks) = &mut *self.tasks.lock() {
            while tasks.try_join_next().is_some() {}
            tasks.spawn_on(work, &self.runtime);
        }
    }
}

/// Runs blocking work where it holds up no other.
/// Makes a blocking call on a directory origin.
async fn in_place<T: Send + 'static>(
    origin: &Arc<dyn Origin>,
    call: impl FnOnce(&dyn forebay_origin::InPlace) -> forebay_origin::Result<T> + Send + 'static,
) -> forebay_origin::Result<T> {
    let origin = origin.clone();
    blocking(move || call(origin.in_place().ok_or(rustix::io::Errno::NOTSUP)?)).await
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(value) => value,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down, and this task with it.
        Err(_) => std::future::pending().await,
    }
}

/// `path`, with the `from` that it starts with replaced by `to`.
fn transplant(path: impl AsRef<Path>, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Option<PathBuf> {
    Some(to.as_ref().iter().chain(path.as_ref().strip_prefix(from).ok()?).collect())
}
