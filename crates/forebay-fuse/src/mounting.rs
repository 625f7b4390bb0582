//! Attaches a FUSE device to a directory: by ourselves where we may, else through `fusermount3`.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Output, Stdio};

use forebay_client::Connection;
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags};

/// How a mount appears.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct MountOptions {
    /// What the mount table shows as mounted.
    pub source: String,
    /// What follows `fuse.` in its type.
    pub subtype: String,
    /// As in fstab.
    pub options: Vec<String>,
}

/// Mounts on `at`, and returns the device. An error names the cure.
pub fn mount(at: &Path, options: &MountOptions) -> io::Result<OwnedFd> {
    let device = open_device()?;
    match attach(&device, at, options) {
        Err(Errno::PERM) => mount_through_helper(at, options),
        result => result.map(|()| device).map_err(|errno| cannot_mount(at, errno)),
    }
}

/// Mounts on `at` with this process's own rights, which a namespace of its own gives it.
pub fn mount_directly(at: &Path, options: &MountOptions) -> io::Result<OwnedFd> {
    let device = open_device()?;
    attach(&device, at, options).map(|()| device).map_err(|errno| cannot_mount(at, errno))
}

/// Unmounts `at`. Unless `lazily`, that fails while anything there is in use.
pub fn unmount(at: &Path, lazily: bool) -> io::Result<()> {
    let flags = if lazily { UnmountFlags::DETACH } else { UnmountFlags::empty() };
    match rustix::mount::unmount(at, flags | UnmountFlags::NOFOLLOW) {
        Err(Errno::PERM) => run_helper(&[if lazily { "-uz" } else { "-u" }], at, None).map(drop),
        result => Ok(result?),
    }
}

fn open_device() -> io::Result<OwnedFd> {
    File::options().read(true).write(true).open("/dev/fuse").map(OwnedFd::from).map_err(|error| {
        io::Error::other(format!(
            "FUSE is not allowed here (/dev/fuse: {error}); ask an administrator to load the fuse module and set \
             /dev/fuse to mode 666, start the container with `--device /dev/fuse`, or have its runtime hand over a \
             mounted descriptor and run `forebay mount ORIGIN /dev/fd/N`"
        ))
    })
}

fn cannot_mount(at: &Path, errno: Errno) -> io::Error {
    io::Error::new(errno.kind(), format!("cannot mount on {}: {errno}", at.display()))
}

fn attach(device: &OwnedFd, at: &Path, options: &MountOptions) -> Result<(), Errno> {
    let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    let mut data = format!("fd={},rootmode=40000,user_id={uid},group_id={gid}", device.as_raw_fd());
    let mut flags = MountFlags::NOSUID | MountFlags::NODEV;
    for option in &options.options {
        let generic = [
            ("ro", "rw", MountFlags::RDONLY),
            ("nosuid", "suid", MountFlags::NOSUID),
            ("nodev", "dev", MountFlags::NODEV),
            ("noexec", "exec", MountFlags::NOEXEC),
            ("noatime", "atime", MountFlags::NOATIME),
            ("nodiratime", "diratime", MountFlags::NODIRATIME),
            ("relatime", "norelatime", MountFlags::RELATIME),
            ("strictatime", "nostrictatime", MountFlags::STRICTATIME),
            ("lazytime", "nolazytime", MountFlags::LAZYTIME),
            ("sync", "async", MountFlags::SYNCHRONOUS),
            ("dirsync", "", MountFlags::DIRSYNC),
        ];
        match generic.iter().find(|(on, off, _)| option == on || option == off) {
            Some((on, _, flag)) => flags.set(*flag, option == on),
            None => data = format!("{data},{option}"),
        }
    }
    let data = CString::new(data).map_err(|_| Errno::INVAL)?;
    rustix::mount::mount(&options.source, at, format!("fuse.{}", options.subtype), flags, &*data)
}

fn mount_through_helper(at: &Path, options: &MountOptions) -> io::Result<OwnedFd> {
    let source = options.source.replace('\\', "\\\\").replace(',', "\\,");
    let names = [format!("fsname={source}"), format!("subtype={}", options.subtype)];
    let (ours, theirs) = UnixStream::pair()?;
    run_helper(&["-o", &[&names[..], &options.options].concat().join(",")], at, Some(theirs.into()))?;
    Connection::receive_byte(ours.as_fd(), &mut 0)?.pop().ok_or_else(|| io::Error::other("fusermount3 gave no device"))
}

/// `socket` is where the helper is to send the device.
fn run_helper(arguments: &[&str], at: &Path, socket: Option<OwnedFd>) -> io::Result<Output> {
    let run = |program: &str| {
        let stdin = socket.as_ref().map(OwnedFd::try_clone).transpose()?.map_or_else(Stdio::null, Stdio::from);
        Command::new(program).args(arguments).arg("--").arg(at).env("_FUSE_COMMFD", "0").stdin(stdin).output()
    };
    let output = run("fusermount3").or_else(|_| run("fusermount")).map_err(|error| {
        io::Error::other(format!("cannot run fusermount3 ({error}); install the fuse3 package, or use `forebay run`"))
    })?;
    match output.status.success() {
        true => Ok(output),
        false => Err(io::Error::other(String::from_utf8_lossy(&output.stderr).trim().replace('\n', "; "))),
    }
}
