//! Decides where and how a daemon's volumes are mounted.

use std::ffi::{OsStr, OsString};
use std::os::fd::{OwnedFd, RawFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use forebay_client::{MountPlan, Purpose};
use forebay_config::Settings;
use forebay_fs::Writing;
use forebay_fuse::MountOptions;
use forebay_node::{Mounted, Mounter, Node, Volume};
use parking_lot::Mutex;
use rustix::fs::{major, minor};
use tokio::runtime::Handle;

use super::namespace;
use crate::process;

/// The number in a mount point of the form `/dev/fd/N`, which is a device that somebody else has mounted.
pub fn handed_descriptor(at: &OsStr) -> Option<RawFd> {
    at.to_str()?.strip_prefix("/dev/fd/")?.parse().ok().filter(|number| *number >= 0)
}

/// Until it has asked, the kernel takes a mount's root for root's. In a user namespace that is nobody, whose files
/// it lets nobody write. Only after that does a change of its read-ahead last; the error says why there was none.
pub fn introduce(place: &Path, settings: &Settings) -> Result<()> {
    // A failure shows again when the mount is used.
    let (Ok(root), Some(kibibytes)) = (rustix::fs::stat(place), settings.max_read_ahead_kb) else { return Ok(()) };
    // Whoever hands a device over also sets its read-ahead, as the Kubernetes driver does.
    if handed_descriptor(place.as_ref()).is_some() {
        return Ok(());
    }
    let control = format!("/sys/class/bdi/{}:{}/read_ahead_kb", major(root.st_dev), minor(root.st_dev));
    std::fs::write(&control, kibibytes.to_string()).map_err(|error| {
        anyhow!("max-read-ahead-kb has no effect, since only root can write {control} ({error}); Forebay still fetches ahead")
    })
}

#[derive(Default)]
pub struct FuseMounter {
    /// The mounts that others can see, and that so do not go by themselves.
    public: Arc<Mutex<Vec<PathBuf>>>,
    /// The directories that were made for them.
    made: Mutex<Vec<PathBuf>>,
}

impl Mounter for FuseMounter {
    fn mount(&self, node: &Node, runtime: &Handle, ended: Arc<dyn Fn() + Send + Sync>) -> Result<Mounted> {
        let planned = node.plan.mounts.iter().zip(&node.volumes);
        let mounts: Vec<_> = planned.map(|(mount, volume)| (mount.at.clone(), options(node, volume))).collect();
        let serve = |volume: &Volume, place: &OsStr, device| {
            let corrections = volume.corrections.lock().take().context("a volume is mounted once")?;
            let (ended, public, place) = (ended.clone(), self.public.clone(), place.to_owned());
            let ended = move || {
                // Whatever is mounted there next is not ours to unmount.
                public.lock().retain(|other| *other != place);
                ended();
            };
            forebay_fuse::serve(volume.fs.clone(), corrections, device, runtime.clone(), ended)
                .context("cannot start FUSE")
        };
        let refusal = match (node.plan.purpose == Purpose::Run).then(|| namespace::create(&mounts)) {
            Some(Ok(built)) => {
                for ((volume, (at, _)), device) in node.volumes.iter().zip(&mounts).zip(built.devices) {
                    serve(volume, at, device)?;
                }
                return Ok(Mounted {
                    places: mounts.into_iter().map(|(at, _)| at).collect(),
                    namespaces: built.namespaces,
                });
            }
            refusal => refusal.and_then(Result::err),
        };
        let mut places = Vec::new();
        for ((planned, volume), (_, options)) in node.plan.mounts.iter().zip(&node.volumes).zip(&mounts) {
            let place = if refusal.is_some() { self.stand_in(node, planned)? } else { planned.at.clone() };
            serve(volume, &place, self.mount_publicly(&place, options)?)?;
            introduce(place.as_ref(), &node.plan.settings).unwrap_or_else(|error| tracing::warn!("{error}"));
            if let Some(refusal) = refusal.as_ref().filter(|_| place != planned.at) {
                let (at, place) = (planned.at.display(), place.display());
                tracing::warn!(
                    "{refusal:#}, so {at} is mounted at {place} instead: use relative paths or $FOREBAY_DIR, since \
                     its own path is not cached"
                );
            }
            places.push(place);
        }
        Ok(Mounted { places, namespaces: Vec::new() })
    }

    fn unmount(&self, lazily: bool) -> Result<()> {
        let mut public = self.public.lock();
        if public.is_empty() && !lazily {
            bail!("this mount was handed over, so whoever made it must unmount it");
        }
        while let Some(place) = public.last() {
            forebay_fuse::unmount(place, lazily).with_context(|| {
                format!("cannot unmount {}; end the programs that use it, and leave it in each shell", place.display())
            })?;
            public.pop();
        }
        self.made.lock().drain(..).try_for_each(std::fs::remove_dir).context("cannot remove the mount point")
    }
}

/// For a mount that its own daemon will see.
pub fn check_outside_origin(MountPlan { origin, at }: &MountPlan) -> Result<()> {
    if at != origin && Path::new(at).starts_with(origin) {
        bail!("the mount would contain itself; choose a mount point outside {}", origin.display());
    }
    Ok(())
}

impl FuseMounter {
    /// Where a mount of `run` goes without a namespace. It cannot go over its origin, for all to see.
    fn stand_in(&self, node: &Node, planned: &MountPlan) -> Result<OsString> {
        if planned.at != planned.origin {
            check_outside_origin(planned)?;
            let cache = node.storage.as_ref().and_then(|storage| storage.directory.canonicalize().ok());
            if cache.is_some_and(|cache| cache.starts_with(&planned.at)) {
                bail!("the mount would hide the cache directory; give a --cache-dir outside {}", planned.at.display());
            }
            return Ok(planned.at.clone());
        }
        // `fusermount3` refuses to mount on most network file systems, which is where $TMPDIR may be.
        let made =
            tempfile::Builder::new().prefix("forebay-").tempdir_in("/tmp").context("cannot make a mount point")?.keep();
        self.made.lock().push(made.clone());
        Ok(made.into())
    }

    fn mount_publicly(&self, place: &OsStr, options: &MountOptions) -> Result<OwnedFd> {
        if let Some(number) = handed_descriptor(place) {
            return process::inherited(number).with_context(|| format!("descriptor {number} was not handed over"));
        }
        let device = forebay_fuse::mount(Path::new(place), options)?;
        self.public.lock().push(place.into());
        Ok(device)
    }
}

fn options(node: &Node, volume: &Volume) -> MountOptions {
    let settings = &node.plan.settings;
    let mut mount =
        MountOptions { source: volume.location.to_string(), subtype: "forebay".into(), options: Vec::new() };
    for option in &settings.fuse_options {
        match option.split_once('=').unwrap_or((option, "")) {
            ("fsname", name) => mount.source = name.into(),
            ("subtype", name) => mount.subtype = name.into(),
            // The kernel has no way to let in root alone, so the files' modes do the rest.
            ("allow_root", _) => mount.options.push("allow_other".into()),
            ("auto_unmount" | "default_permissions", _) => {}
            _ => mount.options.push(option.clone()),
        }
    }
    mount.options.extend(Node::kernel_checks_permissions(&node.plan).then(|| "default_permissions".into()));
    mount.options.extend(matches!(volume.fs.options().writing, Writing::Refused).then(|| "ro".into()));
    mount
}
