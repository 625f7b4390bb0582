//! Mounts a [`forebay_fs::Fs`], and translates the kernel's requests for it. No FUSE type leaves this crate.

mod adapter;
mod crew;
mod descriptors;
mod dispatch;
mod mounting;
mod translate;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use forebay_fs::{Fs, Stale};
use fuser::{Config, INodeNo, Session, SessionACL};
use tokio::runtime::Handle;
use tokio::sync::mpsc::UnboundedReceiver;

pub use self::mounting::{MountOptions, mount, mount_directly, unmount};

/// Answers the kernel's requests on `device` from threads of its own, and calls `ended` once it is unmounted.
pub fn serve(
    fs: Arc<Fs>,
    mut corrections: UnboundedReceiver<Stale>,
    device: OwnedFd,
    runtime: Handle,
    ended: impl FnOnce() + Send + 'static,
) -> io::Result<()> {
    let mut config = Config::default();
    // The threads read the local disk, so there are more of them than cores.
    let cores = std::thread::available_parallelism()?.get();
    let threads = 2 * cores.clamp(4, 16);
    config.n_threads = Some(threads);
    let crew = crew::Crew::new(device.try_clone()?, threads, cores);
    let shared_notifier = Arc::new(std::sync::OnceLock::new());
    let adapter = adapter::Adapter::new(fs, runtime, crew, Arc::clone(&shared_notifier));
    // The kernel has already decided who may use the mount.
    let session = Session::from_fd(adapter, device, SessionACL::All, config)?;
    let notifier = shared_notifier.get_or_init(|| session.notifier()).clone();
    // A correction takes locks that a request in flight may hold, so it cannot be sent from one.
    std::thread::Builder::new().name("corrections".into()).spawn(move || {
        while let Some(stale) = corrections.blocking_recv() {
            // It fails when the kernel has forgotten the thing already.
            let _ = match stale {
                Stale::Name(parent, name) => notifier.inval_entry(INodeNo(parent.0), &name),
                Stale::Attributes(node) => notifier.inval_inode(INodeNo(node.0), -1, 0),
                Stale::Content(node, _known) => notifier.inval_inode(INodeNo(node.0), 0, 0),
            };
        }
    })?;
    std::thread::Builder::new().name("session".into()).spawn(move || {
        if let Err(error) = session.run() {
            tracing::error!("the kernel's connection failed: {error}");
        }
        ended();
    })?;
    Ok(())
}
