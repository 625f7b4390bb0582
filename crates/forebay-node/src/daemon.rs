//! The daemon's life: it starts at its first client's word, answers each on a thread, and ends once unused.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use forebay_client::{Address, Connection, Plan, Progress, Purpose, Reply, Request, Status};
use forebay_config::LogSeverity;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::signal::unix::{SignalKind, signal};

use crate::{Node, Volume, logging};

const PROGRESS_PERIOD: Duration = Duration::from_millis(200);
/// A client that does not read what it is sent is given up on.
const SEND_PATIENCE: Duration = Duration::from_secs(2);
const REMEMBERED_WARNINGS: usize = 5;

/// Puts a node's volumes where programs can reach them.
pub trait Mounter: Send + Sync + 'static {
    /// Mounts each volume. `ended` is to be called when one has been unmounted, by anyone.
    fn mount(&self, node: &Node, runtime: &Handle, ended: Arc<dyn Fn() + Send + Sync>) -> Result<Mounted>;

    /// Unmounts what anyone else can see. Unless `lazily`, that fails while it is in use.
    fn unmount(&self, lazily: bool) -> Result<()>;
}

/// Where a node's volumes are.
pub struct Mounted {
    /// One directory for each.
    pub places: Vec<OsString>,
    /// The namespaces in which they are there, in the order of entering.
    pub namespaces: Vec<OwnedFd>,
}

struct Running {
    node: Node,
    mounted: Mounted,
}

#[derive(Default)]
struct Clients {
    /// Those who have joined. They hear warnings, and keep a daemon of `run` alive.
    joined: Vec<Arc<Connection>>,
    ending: bool,
    warnings: VecDeque<String>,
}

struct Daemon {
    address: Address,
    runtime: Handle,
    mounter: Box<dyn Mounter>,
    running: OnceLock<Result<Running, String>>,
    clients: Arc<Mutex<Clients>>,
    /// Asks the main thread to see whether it is time to end; `true` if the mounts are gone or must go.
    wake: Sender<bool>,
}

/// Serves clients until nobody needs the daemon. With a `plan` it starts at once; otherwise its first client has one.
///
/// The process should exit when this returns, which is how its last client learns that all is done.
pub fn serve(listener: UnixListener, plan: Option<Plan>, mounter: impl Mounter) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().max_blocking_threads(128).build()?;
    let (wake, woken) = mpsc::channel();
    let daemon = Arc::new(Daemon {
        address: Address::of_listener(&listener)?,
        runtime: runtime.handle().clone(),
        mounter: Box::new(mounter),
        running: OnceLock::new(),
        clients: Arc::default(),
        wake,
    });
    for kind in [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::hangup()] {
        let (mut signals, daemon) = (runtime.block_on(async { signal(kind) })?, daemon.clone());
        runtime.spawn(async move {
            // A scheduler signals every process of a job, and the tasks of `run` may still need their files.
            while signals.recv().await.is_some() {
                let _ =
                    daemon.wake.send(daemon.running().is_ok_and(|running| running.node.plan.purpose == Purpose::Mount));
            }
        });
    }
    if let Some(plan) = plan {
        daemon.start(plan, None)?;
    }
    let acceptor = daemon.clone();
    std::thread::Builder::new().name("clients".into()).spawn(move || {
        for connection in listener.incoming().filter_map(|stream| Connection::new(stream.ok()?).ok()) {
            let daemon = acceptor.clone();
            let _ =
                std::thread::Builder::new().name("client".into()).spawn(move || daemon.attend(Arc::new(connection)));
        }
    })?;
    while !daemon.should_end(woken.recv()?) {}
    runtime.shutdown_background();
    daemon.mounter.unmount(true)
}

impl Daemon {
    fn running(&self) -> Result<&Running> {
        self.running.get().context("the daemon is still starting")?.as_ref().map_err(|reason| anyhow!("{reason}"))
    }

    fn should_end(&self, unmounted: bool) -> bool {
        let mut clients = self.clients.lock();
        let stays_mounted = self.running().is_ok_and(|running| running.node.plan.purpose == Purpose::Mount);
        clients.ending = unmounted || (clients.joined.is_empty() && !stays_mounted);
        clients.ending
    }

    fn start(&self, plan: Plan, client: Option<&Connection>) -> Result<&Running> {
        let start = || {
            let clients = self.clients.clone();
            logging::start(&plan.settings, move |warning| clients.lock().warn(warning))?;
            let node = self.runtime.block_on(Node::start(plan, &self.address))?;
            let wake = self.wake.clone();
            let mounted = self.mounter.mount(&node, &self.runtime, Arc::new(move || wake.send(true).unwrap_or(())))?;
            let settings = &node.plan.settings;
            if let Some(storage) = node.storage.as_ref().filter(|_| settings.cache_size != Some(0)) {
                tracing::info!("{}", storage.describe());
                let is_wanted =
                    !matches!(settings.log_severity, LogSeverity::Warning | LogSeverity::Error | LogSeverity::Off);
                if let Some(client) = client.filter(|_| storage.chosen && is_wanted) {
                    client.send(&Reply::Notice(storage.describe()), &[])?;
                }
            }
            anyhow::Ok(Running { node, mounted })
        };
        self.running.get_or_init(|| start().map_err(|error| format!("{error:#}")));
        self.running()
    }

    fn attend(&self, client: Arc<Connection>) {
        let _ = client.socket().set_write_timeout(Some(SEND_PATIENCE));
        while let Ok((request, _)) = client.receive() {
            let is_last_word = matches!(request, Request::Leave | Request::Unmount);
            let sent = match self.answer(&client, request) {
                Ok(None) => break,
                Ok(Some(reply @ Reply::Joined { .. })) => {
                    let namespaces = self.running().into_iter().flat_map(|running| &running.mounted.namespaces);
                    client.send(&reply, &namespaces.map(AsFd::as_fd).collect::<Vec<_>>())
                }
                Ok(Some(reply)) => client.send(&reply, &[]),
                Err(error) => client.send(&Reply::Failed(format!("{error:#}")), &[]),
            };
            if sent.is_err() || is_last_word {
                break;
            }
        }
        let mut clients = self.clients.lock();
        clients.joined.retain(|other| !Arc::ptr_eq(other, &client));
        let is_run = self.running().is_ok_and(|running| running.node.plan.purpose == Purpose::Run);
        if is_run && clients.joined.is_empty() {
            clients.ending = true;
        }
        if clients.ending {
            // Left open, so that this client sees it close only when the process has gone.
            std::mem::forget(client);
        }
        let _ = self.wake.send(clients.ending);
    }

    /// `None` sends the client to look for another daemon.
    fn answer(&self, client: &Arc<Connection>, request: Request) -> Result<Option<Reply>> {
        Ok(Some(match request {
            Request::Join(plan) => {
                let mut clients = self.clients.lock();
                if clients.ending {
                    return Ok(None);
                }
                clients.joined.push(client.clone());
                drop(clients);
                Reply::Joined { places: self.start(*plan, Some(client))?.mounted.places.clone() }
            }
            Request::Leave => {
                let node = &self.running()?.node;
                let unused = node.volumes.iter().zip(&node.plan.mounts).filter(|(volume, _)| !volume.fs.was_used());
                for (_, mount) in unused.filter(|_| self.clients.lock().joined.len() == 1) {
                    let notice = format!("the command never touched {}, so nothing was cached", mount.at.display());
                    client.send(&Reply::Notice(notice), &[])?;
                }
                Reply::Done
            }
            Request::Status => Reply::Status(self.status()?),
            Request::Warm { mount, path } => {
                let (volume, progress) = (self.volume(mount)?, Mutex::default());
                self.report(client, volume.warm(Path::new(&path), &progress), || *progress.lock())?;
                Reply::Done
            }
            Request::Sync { .. } => Reply::Done,
            Request::Unmount if self.running()?.node.plan.purpose == Purpose::Run => {
                bail!("that is a mount of `forebay run`, which goes when its command ends")
            }
            Request::Unmount => {
                self.mounter.unmount(false)?;
                self.clients.lock().ending = true;
                Reply::Done
            }
        }))
    }

    fn volume(&self, number: usize) -> Result<&Volume> {
        Ok(self.running()?.node.volumes.get(number).context("the daemon has no such mount")?)
    }

    fn status(&self) -> Result<Vec<Status>> {
        let Running { node, mounted } = self.running()?;
        let mut statuses = node.status();
        for ((status, planned), place) in statuses.iter_mut().zip(&node.plan.mounts).zip(&mounted.places) {
            status.mountpoint = place.display().to_string();
            status.places = vec![place.clone(), planned.at.clone()];
            status.warnings = self.clients.lock().warnings.clone().into();
        }
        Ok(statuses)
    }

    /// Does `work`, telling the client how it goes, and gives it up if the client has gone.
    fn report(
        &self,
        client: &Connection,
        work: impl Future<Output = Result<()>>,
        progress: impl Fn() -> Progress,
    ) -> Result<()> {
        let tell = || -> io::Result<()> { client.send(&Reply::Progress(progress()), &[]) };
        self.runtime.block_on(async {
            let mut work = std::pin::pin!(work);
            loop {
                match tokio::time::timeout(PROGRESS_PERIOD, &mut work).await {
                    Ok(result) => return result.and(tell().map_err(Into::into)),
                    Err(_) => tell()?,
                }
            }
        })
    }
}

impl Clients {
    fn warn(&mut self, warning: String) {
        // One task says it for the node.
        self.joined.iter().any(|client| client.send(&Reply::Notice(warning.clone()), &[]).is_ok());
        if self.warnings.len() == REMEMBERED_WARNINGS {
            self.warnings.pop_front();
        }
        self.warnings.push_back(warning);
    }
}
