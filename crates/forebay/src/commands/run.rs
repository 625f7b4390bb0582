//! `forebay run`: a command that sees directories through the cache.

use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Result, bail};
use forebay_client::{MountPlan, Plan, Purpose, Reply, Request};
use forebay_config::Options;
use forebay_origin::Location;
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, Signal};
use signal_hook::consts::*;
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::WithOrigin;
use signal_hook::low_level::siginfo::Cause;

use super::mount::{mount_point, origin_argument};
use crate::daemon::{self, Membership};
use crate::process;
use crate::terminal::say;

/// Run a command that sees each DIR, at the same path, through the cache
#[derive(clap::Args)]
#[command(
    override_usage = "forebay run [OPTIONS] DIR... -- CMD...\n       forebay run [OPTIONS] --at DIR ORIGIN -- CMD...",
    after_help = "Examples:\n  forebay run /shared/data -- python train.py\n  \
                  srun forebay run --profile aiml-training --at /tmp/data s3://bucket/set -- python train.py"
)]
pub struct Run {
    /// Show ORIGIN, which may be a bucket, at this directory
    #[arg(long, value_name = "DIR")]
    at: Option<PathBuf>,

    /// The directories to cache, or with --at one origin
    #[arg(value_name = "DIR", required = true)]
    origins: Vec<OsString>,

    /// The command and its arguments
    #[arg(value_name = "CMD", last = true, required = true)]
    command: Vec<OsString>,

    #[command(flatten)]
    options: Options,
}

impl Run {
    pub fn run(self) -> Result<ExitCode> {
        self.refuse_launcher()?;
        let resolved = super::config::resolve(&self.options, &self.origins)?;
        let (provenance, settings) = (resolved.provenance(), resolved.settings);
        let plan = Plan { purpose: Purpose::Run, mounts: self.mounts()?, settings, provenance };
        let start_directory = std::env::current_dir();
        let mut membership = daemon::join(&daemon::address(&plan)?, &plan)?;
        membership.enter(&plan.settings)?;

        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).env("FOREBAY_DIR", &membership.places[0]);
        for (planned, place) in plan.mounts.iter().zip(&membership.places) {
            if let Some(inside) = start_directory.as_ref().ok().and_then(|start| start.strip_prefix(&planned.at).ok()) {
                let directory: PathBuf = place.iter().chain(inside).collect();
                if *place != planned.at {
                    command.env("PWD", &directory);
                }
                command.current_dir(directory);
            }
        }
        let status = supervise(&mut command, &membership)?;
        let places = membership.places.clone();
        match membership.leave() {
            Ok(()) => return Ok(ExitCode::from(status)),
            Err(error) if daemon::is_gone(&error) => {
                places.iter().for_each(|place| drop(forebay_fuse::unmount(place, true)));
                say("the daemon died; if anything was being written, finish that with `forebay recover`");
            }
            Err(error) => say(&error.to_string()),
        }
        Ok(ExitCode::from(status.max(1)))
    }

    /// A launcher starts its tasks from a daemon of its own, where our mounts are not.
    fn refuse_launcher(&self) -> Result<()> {
        let program = Path::new(&self.command[0]).file_name().and_then(OsStr::to_str).unwrap_or_default();
        let is_flux_job =
            program == "flux" && self.command.get(1).is_some_and(|verb| verb == "run" || verb == "submit");
        if ["srun", "sbatch", "jsrun", "aprun", "qsub"].contains(&program) || is_flux_job {
            let launcher = if is_flux_job {
                "flux run"
            } else if program.ends_with("run") {
                program
            } else {
                "srun"
            };
            let ours: Vec<_> = std::env::args_os().skip(1).take_while(|argument| argument != "--").collect();
            let ours = ours.join(" ".as_ref());
            bail!(
                "the tasks of `{program}` would not see the cache; put it first: {launcher} forebay {} -- PROGRAM",
                ours.display()
            );
        }
        Ok(())
    }

    fn mounts(&self) -> Result<Vec<MountPlan>> {
        if let Some(at) = &self.at {
            let [origin] = &self.origins[..] else { bail!("--at takes one origin; nest `forebay run` for more") };
            let origin = origin_argument(origin)?;
            // A mount point that cannot be made is explained below.
            let _ = std::fs::create_dir_all(at);
            return Ok(vec![MountPlan { origin, at: mount_point(at)? }]);
        }
        let mut directories = Vec::new();
        for origin in &self.origins {
            if let bucket @ Location::Bucket { .. } = Location::parse(origin)? {
                bail!("a bucket needs a place to appear: forebay run --at DIR {bucket} -- CMD");
            }
            directories.push(PathBuf::from(origin_argument(origin)?));
        }
        directories.sort_unstable();
        directories.dedup_by(|inner, outer| inner.starts_with(outer));
        if directories[0].parent().is_none() {
            bail!("cannot cache all of /; name the directories that hold the data");
        }
        // The first one named comes first, since it is $FOREBAY_DIR.
        let first = PathBuf::from(origin_argument(&self.origins[0])?);
        directories.sort_by_key(|directory| !first.starts_with(directory));
        Ok(directories.into_iter().map(|path| MountPlan { origin: path.clone().into(), at: path.into() }).collect())
    }
}

/// Runs the command, passing signals on to it and the daemon's warnings to the user. Gives a shell's status.
fn supervise(command: &mut Command, membership: &Membership) -> Result<u8> {
    let passed = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU];
    let (reader, writer) = std::os::unix::net::UnixStream::pair()?;
    let watched = passed.into_iter().filter(|signal| !process::ignores(*signal)).chain([SIGCHLD]);
    let mut signals = SignalDelivery::with_pipe(reader, writer, WithOrigin::default(), watched)?;
    let mut child = match process::end_with_parent(command).spawn() {
        Ok(child) => child,
        Err(error) => {
            say(&format!("cannot run {}: {error}", command.get_program().display()));
            return Ok(if error.kind() == ErrorKind::NotFound { 127 } else { 126 });
        }
    };
    let mut daemon = Some(membership.connection());
    loop {
        if let Some(status) = child.try_wait()? {
            // Ctrl-C may end the wait for the drain, which the daemon finishes anyway.
            signal_hook::flag::register_conditional_default(SIGINT, std::sync::Arc::new(true.into()))?;
            return Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8);
        }
        let mut waits = vec![PollFd::new(signals.get_read(), PollFlags::IN)];
        waits.extend(daemon.map(|connection| PollFd::new(connection.socket(), PollFlags::IN)));
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut waits, None))?;
        if waits.get(1).is_some_and(|wait| !wait.revents().is_empty()) {
            match daemon.map(|connection| connection.receive()) {
                Some(Ok((Reply::Notice(text), _))) => say(&text),
                Some(Ok(_)) => {}
                _ => daemon = None,
            }
        }
        // What the terminal sends reaches the command by itself.
        let is_from_terminal = |signal, cause| cause == Cause::Kernel && [SIGINT, SIGQUIT].contains(&signal);
        for origin in signals.pending().filter(|it| it.signal != SIGCHLD && !is_from_terminal(it.signal, it.cause)) {
            if let Some(signal) = Signal::from_named_raw(origin.signal) {
                let _ = rustix::process::kill_process(Pid::from_child(&child), signal);
            }
            if origin.signal == SIGTERM {
                // A daemon that has gone is noticed above.
                let _ = membership.connection().send(&Request::Hurry, &[]);
            }
        }
    }
}
