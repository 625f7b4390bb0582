//! `forebay mount`: an origin at a directory, for every program, until it is unmounted.

use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use forebay_client::{Address, MountPlan, Plan, Purpose};
use forebay_config::{HelperLine, Options, Resolved};
use forebay_origin::Location;
use forebay_tier::ObjectId;

use crate::daemon;

/// Mount an origin, and return once it is ready
#[derive(clap::Args)]
#[command(after_help = "Example:\n  forebay mount --profile aiml-serving gs://bucket/models ~/models")]
pub struct Mount {
    /// A directory, gs://BUCKET/PREFIX, s3://BUCKET/PREFIX or az://CONTAINER/PREFIX
    origin: OsString,

    /// A directory, or /dev/fd/N for a FUSE device that is already mounted
    mountpoint: PathBuf,

    #[command(flatten)]
    options: Options,
}

impl Mount {
    pub fn run(self) -> Result<ExitCode> {
        mount(&self.origin, &self.mountpoint, super::config::resolve(&self.options, [&self.origin])?)?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Does what `mount` asks of its helper, as for a line of fstab.
pub fn help_mount(arguments: impl Iterator<Item = OsString>) -> Result<ExitCode> {
    let line = HelperLine::parse("mount.forebay", arguments)?
        .context("usage: mount.forebay ORIGIN MOUNTPOINT [-o LIST]; `forebay mount --help` lists the options")?;
    let resolved = super::config::resolve(&line.options, [&line.source])?;
    if !line.is_rehearsal {
        mount(&line.source, line.at.as_ref(), resolved)?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Returns once the origin is mounted; in the foreground, once it no longer is.
pub fn mount(origin: &OsStr, mountpoint: &Path, resolved: Resolved) -> Result<()> {
    let at = match daemon::handed_descriptor(mountpoint.as_os_str()) {
        Some(_) => mountpoint.into(),
        None => mount_point(mountpoint)?,
    };
    let origin = origin_argument(origin)?;
    let is_taken = |found: &forebay_client::Found| found.is_inside && found.path.is_empty();
    if forebay_client::find(at.as_ref()).is_ok_and(|found| found.iter().any(is_taken)) {
        bail!("{} is already a Forebay mount; `forebay unmount` it first", at.display());
    }
    let mount = MountPlan { origin, at };
    daemon::check_outside_origin(&mount)?;
    let (provenance, settings) = (resolved.provenance(), resolved.settings);
    let plan = Plan { purpose: Purpose::Mount, mounts: vec![mount], settings, provenance };
    let address = Address::of(ObjectId::unique());
    if plan.settings.foreground {
        daemon::serve(address.listen()?, Some(plan))?;
    } else {
        daemon::join(&address, &plan)?;
    }
    Ok(())
}

/// An origin as a daemon needs it: a directory's path is made absolute, with no symlinks.
pub fn origin_argument(text: &OsStr) -> Result<OsString> {
    let Location::Directory(path) = Location::parse(text)? else { return Ok(text.into()) };
    let resolved =
        path.canonicalize().with_context(|| format!("cannot use {} as an origin; check its path", path.display()))?;
    Ok(resolved.into())
}

/// A directory to mount on, absolute and with no symlinks. A mount whose daemon has died is cleared away.
pub fn mount_point(path: &Path) -> Result<OsString> {
    if rustix::fs::statfs(path).is_err_and(|errno| errno.kind() == ErrorKind::NotConnected) {
        forebay_fuse::unmount(path, true)
            .with_context(|| format!("cannot clear the dead mount at {}", path.display()))?;
    }
    let resolved =
        path.canonicalize().with_context(|| format!("cannot mount on {}; make that directory", path.display()))?;
    ensure!(resolved.is_dir(), "cannot mount on {}, which is not a directory", path.display());
    Ok(resolved.into())
}
