//! Starts daemons, and joins them.

mod address;
mod mounter;
pub mod namespace;

use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use forebay_client::{Address, Connection, Plan, Reply, Request};
use forebay_config::Settings;
use rustix::process::{Resource, Rlimit};
use rustix::thread::CpuSet;

pub use self::address::address;
use self::mounter::FuseMounter;
pub use self::mounter::{check_outside_origin, handed_descriptor};
use crate::process;
use crate::terminal::{Meter, say};

/// A daemon that is ending turns a task away, and the task then starts the next.
const JOIN_TRIES: u32 = 50;
const JOIN_PAUSE: Duration = Duration::from_millis(20);

/// A daemon with a thread stuck in the origin cannot end, though it has nothing left to do.
const EXIT_PATIENCE: Duration = Duration::from_secs(2);

/// What Forebay starts itself as.
#[derive(clap::Subcommand)]
pub enum Internal {
    /// Serves the socket that is its standard input.
    Daemon,
    /// Mounts in new namespaces, for whoever holds the other end of its standard input.
    Namespace,
    /// Joins a daemon for the library that holds the other end of its standard input.
    Join,
}

impl Internal {
    pub fn run(self) -> Result<ExitCode> {
        let socket = io::stdin().as_fd().try_clone_to_owned()?;
        match self {
            Self::Daemon => {
                rustix::process::setsid()?;
                serve(socket.into(), None)?;
            }
            Self::Namespace => namespace::build(socket.into())?,
            Self::Join => join_for(&Connection::new(socket.into())?)?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn internal_command(name: &str, socket: impl Into<OwnedFd>) -> io::Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg0("forebay").args(["internal", name]).stdin(socket.into()).stdout(Stdio::null()).stderr(Stdio::null());
    Ok(command)
}

/// Makes this process the daemon.
pub fn serve(listener: UnixListener, plan: Option<Plan>) -> Result<()> {
    // The first task may be bound to one core. The kernel narrows this to what the job's cgroup allows.
    let mut all_cores = CpuSet::new();
    (0..CpuSet::MAX_CPU).for_each(|core| all_cores.set(core));
    let _ = rustix::thread::sched_setaffinity(None, &all_cores);
    let files = rustix::process::getrlimit(Resource::Nofile);
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
    process::keep_heap_small();
    std::env::set_current_dir("/")?;
    forebay_node::serve(listener, plan, FuseMounter::default())
}

/// A place among a daemon's clients.
pub struct Membership {
    connection: Connection,
    /// Where each mount is.
    pub places: Vec<PathBuf>,
    namespaces: Vec<OwnedFd>,
}

/// Joins the daemon at `address`, starting it if there is none.
pub fn join(address: &Address, plan: &Plan) -> Result<Membership> {
    for _ in 0..JOIN_TRIES {
        let answer = connect_or_start(address, plan).and_then(|connection| {
            Ok((connection.ask(&Request::Join(Box::new(plan.clone())), say, |_| ())?, connection))
        });
        match answer {
            Ok(((Reply::Joined { places }, namespaces), connection)) => {
                return Ok(Membership {
                    connection,
                    places: places.into_iter().map(PathBuf::from).collect(),
                    namespaces,
                });
            }
            Ok(((other, _), _)) => bail!("the daemon answered {other:?}"),
            Err(error) if is_gone(&error) || error.kind() == ErrorKind::AddrInUse => std::thread::sleep(JOIN_PAUSE),
            Err(error) => return Err(error.into()),
        }
    }
    bail!("the daemon keeps ending as it starts; `forebay mount --foreground` shows why")
}

/// Hands a library its place among a daemon's clients. The daemon then is no child of the library's program.
fn join_for(library: &Connection) -> Result<()> {
    let plan: Plan = library.receive()?.0;
    let joined = address(&plan).and_then(|address| Ok((join(&address, &plan)?, address)));
    Ok(match joined {
        Ok((membership, address)) => library.send(&Ok::<_, String>(address), &[membership.connection.socket().as_fd()]),
        Err(error) => library.send(&Err::<Address, _>(format!("{error:#}")), &[]),
    }?)
}

/// Whether an error means that the daemon's end of a connection has closed.
pub fn is_gone(error: &io::Error) -> bool {
    use ErrorKind::*;
    matches!(error.kind(), UnexpectedEof | ConnectionReset | ConnectionRefused | BrokenPipe)
}

fn connect_or_start(address: &Address, plan: &Plan) -> io::Result<Connection> {
    match address.connect() {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
            // Connected first, so that the daemon has a client whose end it will notice.
            let (listener, connection) = (address.listen()?, address.connect()?);
            let mut command = internal_command("daemon", listener)?;
            process::inherit_only(&mut command, handed_descriptor(&plan.mounts[0].at))?;
            command.spawn().map(|_| connection)
        }
        connection => connection,
    }
}

impl Membership {
    /// Moves this process to where the mounts are. It must have one thread.
    pub fn enter(&mut self, settings: &Settings) -> Result<()> {
        let is_private = !self.namespaces.is_empty();
        namespace::enter(std::mem::take(&mut self.namespaces)).context("cannot join the job's namespace")?;
        for place in self.places.iter().filter(|_| is_private) {
            mounter::introduce(place, settings).unwrap_or_else(|error| say(&error.to_string()));
        }
        Ok(())
    }

    /// The connection, on which the daemon sends warnings.
    pub fn connection(&self) -> &Connection {
        &self.connection
    }

    /// Leaves, once the origin has everything. The last to leave waits for the daemon to end.
    pub fn leave(self) -> io::Result<()> {
        finish(&self.connection, &Request::Leave)
    }
}

/// Makes a last request, which waits for the drain, then waits until the daemon hangs up.
pub fn finish(connection: &Connection, request: &Request) -> io::Result<()> {
    let mut meter = Meter::new("draining");
    let result = connection.ask(request, say, |progress| meter.show(progress));
    let _ = connection.socket().set_read_timeout(Some(EXIT_PATIENCE));
    let _ = connection.socket().read_to_end(&mut Vec::new());
    result.map(drop)
}
