//! The user and mount namespaces that a node's tasks share.
//!
//! A short-lived helper makes them and mounts in them, since a process with threads cannot, and a refusal halfway
//! would leave it stranded. The daemon then holds them open from outside, and hands them to each task.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, anyhow};
use forebay_client::Connection;
use forebay_fuse::MountOptions;
use forebay_node::machine;
use nix::sched::{CloneFlags, setns, unshare};
use rustix::mount::MountPropagationFlags;

/// Namespaces with mounts in them.
pub struct Built {
    /// In the order of entering.
    pub namespaces: Vec<OwnedFd>,
    /// One for each mount.
    pub devices: Vec<OwnedFd>,
}

/// Has a helper make the namespaces, with these mounts in them.
pub fn create(mounts: &[(OsString, MountOptions)]) -> Result<Built> {
    let (ours, theirs) = UnixStream::pair()?;
    let mut helper = super::internal_command("namespace", theirs)?.spawn()?;
    let connection = Connection::new(ours)?;
    let answer = connection.send(&mounts, &[]).and_then(|()| connection.receive::<Result<(), String>>());
    helper.wait()?;
    let (outcome, mut namespaces) = answer?;
    outcome.map_err(|reason| anyhow!(reason))?;
    let devices = namespaces.split_off(namespaces.len().saturating_sub(mounts.len()));
    Ok(Built { namespaces, devices })
}

/// The helper's work.
pub(super) fn build(socket: UnixStream) -> Result<()> {
    let connection = Connection::new(socket)?;
    let (mounts, _) = connection.receive::<Vec<(OsString, MountOptions)>>()?;
    let descriptors = isolate().and_then(|mut descriptors| {
        for (at, options) in mounts {
            descriptors.push(forebay_fuse::mount_directly(at.as_ref(), &options)?);
        }
        Ok(descriptors)
    });
    let outcome = descriptors.as_ref().map(drop).map_err(|error| format!("{error:#}"));
    Ok(connection.send(&outcome, &descriptors.iter().flatten().map(AsFd::as_fd).collect::<Vec<_>>())?)
}

fn isolate() -> Result<Vec<OwnedFd>> {
    let mut kinds = vec!["mnt"];
    if !machine::may_mount() {
        let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        let map_self = || {
            unshare(CloneFlags::CLONE_NEWUSER)?;
            fs::write("/proc/self/setgroups", "deny")?;
            fs::write("/proc/self/uid_map", format!("{uid} {uid} 1"))?;
            fs::write("/proc/self/gid_map", format!("{gid} {gid} 1"))
        };
        map_self().map_err(|error: io::Error| anyhow!("user namespaces are not allowed here ({})", error.kind()))?;
        kinds.insert(0, "user");
    }
    unshare(CloneFlags::CLONE_NEWNS).context("mount namespaces are not allowed here")?;
    // Later mounts outside, such as an automounter's, still arrive, and ours stay in.
    rustix::mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)
        .context("mounting in a namespace is not allowed here")?;
    kinds.into_iter().map(|kind| Ok(File::open(format!("/proc/self/ns/{kind}"))?.into())).collect()
}

/// Enters namespaces, and then the working directory again, which would otherwise be the one under the mount.
pub(super) fn enter(namespaces: Vec<OwnedFd>) -> Result<()> {
    if namespaces.is_empty() {
        return Ok(());
    }
    let directory = std::env::current_dir().context("the working directory is gone")?;
    namespaces.iter().try_for_each(|namespace| setns(namespace, CloneFlags::empty()))?;
    std::env::set_current_dir(&directory).with_context(|| format!("cannot enter {} again", directory.display()))
}
