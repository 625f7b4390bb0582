//! One method for each request of the kernel.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use forebay_fs::{Fs, Handle, NodeId};
use fuser::*;

use crate::dispatch;
use crate::translate::*;

/// Reads that the kernel may have in flight before it makes readers wait.
const BACKGROUND_REQUESTS_MAX: u16 = 256;

pub(crate) struct Adapter {
    fs: Arc<Fs>,
    runtime: tokio::runtime::Handle,
    skips_opens: bool,
}

/// Runs `$work` with `$fs`, and gives its result to `$send` or its error to the kernel.
macro_rules! answer {
    ($self:ident, $caller:expr, $reply:ident, |$fs:ident| $work:expr, $send:expr) => {{
        let $fs = $self.fs.clone();
        dispatch::run(&$self.runtime, $caller, async move { $work }, move |result| match result {
            Ok(value) => apply($send, $reply, value),
            Err(error) => $reply.error(errno(error)),
        })
    }};
}

/// Gives a closure in a macro its parameters' types.
fn apply<R, T>(send: impl FnOnce(R, T), reply: R, value: T) {
    send(reply, value);
}

fn node(ino: INodeNo) -> NodeId {
    NodeId(ino.0)
}

impl Adapter {
    pub fn new(fs: Arc<Fs>, runtime: tokio::runtime::Handle) -> Self {
        Self { fs, runtime, skips_opens: false }
    }
}

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let wanted = InitFlags::FUSE_DO_READDIRPLUS | InitFlags::FUSE_PARALLEL_DIROPS | InitFlags::FUSE_CACHE_SYMLINKS;
        let _ = config.add_capabilities(wanted & config.capabilities());
        let _ = config.set_max_background(BACKGROUND_REQUESTS_MAX);
        let _ = config.set_congestion_threshold(BACKGROUND_REQUESTS_MAX);
        let _ = config.set_max_write(1 << 20);
        self.skips_opens = self.fs.skips_opens() && config.capabilities().contains(InitFlags::FUSE_NO_OPEN_SUPPORT);
        Ok(())
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let name = name.to_owned();
        answer!(self, Some(request.pid()), reply, |fs| fs.lookup(node(parent), &name).await, send_lookup);
    }

    fn forget(&self, _: &Request, ino: INodeNo, references: u64) {
        self.fs.forget(node(ino), references);
    }

    fn getattr(&self, request: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        answer!(self, Some(request.pid()), reply, |fs| fs.stat(node(ino)).await, send_stat);
    }

    fn readlink(&self, request: &Request, ino: INodeNo, reply: ReplyData) {
        answer!(self, Some(request.pid()), reply, |fs| fs.read_link(node(ino)).await, |reply, target| {
            reply.data(target.as_os_str().as_bytes());
        });
    }

    fn access(&self, request: &Request, ino: INodeNo, mask: AccessFlags, reply: ReplyEmpty) {
        let access = rustix::fs::Access::from_bits_truncate(mask.bits() as _);
        answer!(self, Some(request.pid()), reply, |fs| fs.access(node(ino), access).await, |reply, ()| reply.ok());
    }

    fn getxattr(&self, request: &Request, ino: INodeNo, name: &OsStr, size: u32, reply: ReplyXattr) {
        let name = name.to_owned();
        answer!(
            self,
            Some(request.pid()),
            reply,
            |fs| fs.attribute(node(ino), &name).await,
            |reply, value| match size {
                0 => reply.size(value.len() as u32),
                _ if value.len() > size as usize => reply.error(Errno::ERANGE),
                _ => reply.data(&value),
            }
        );
    }

    fn open(&self, request: &Request, ino: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        if self.skips_opens {
            // After this the kernel opens files by itself, and keeps their pages.
            return reply.error(Errno::ENOSYS);
        }
        answer!(self, Some(request.pid()), reply, |fs| fs.open(node(ino)).await, |reply, opened| {
            reply.opened(FileHandle(opened.handle.0), file_flags(opened));
        });
    }

    fn read(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        answer!(
            self,
            Some(request.pid()),
            reply,
            |fs| fs.read(node(ino), offset, size as usize).await,
            |reply, bytes| {
                reply.data(&bytes);
            }
        );
    }

    fn ioctl(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        _: IoctlFlags,
        _: u32,
        _: &[u8],
        _: u32,
        reply: ReplyIoctl,
    ) {
        reply.error(Errno::ENOTTY);
    }

    fn opendir(&self, request: &Request, ino: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        answer!(self, Some(request.pid()), reply, |fs| fs.open_directory(node(ino)).await, |reply, opened| {
            reply.opened(FileHandle(opened.handle.0), directory_flags(opened));
        });
    }

    fn readdirplus(&self, request: &Request, _: INodeNo, handle: FileHandle, offset: u64, reply: ReplyDirectoryPlus) {
        // The reply is filled as the work goes, and must still be at hand if the work is dropped.
        let (fs, shared) = (self.fs.clone(), Arc::new(parking_lot::Mutex::new(Some(reply))));
        let reply = shared.clone();
        let add = move |listed: forebay_fs::Listed<'_>| {
            let mut reply = reply.lock();
            let Some(reply) = reply.as_mut() else { return false };
            let (offset, name) = (listed.next_offset, listed.name);
            !match listed.lookup.and_then(|lookup| Some((lookup.stat?, lookup.trust))) {
                Some((stat, trust)) => {
                    reply.add_with_ttls(offset, name, &ttl(stat.trust), &ttl(trust), &file_attr(&stat), Generation(0))
                }
                None => reply.add_without_attr(INodeNo(listed.node.0), offset, file_type(listed.kind), name),
            }
        };
        let work = async move { fs.read_directory(Handle(handle.0), offset, add).await };
        dispatch::run(&self.runtime, Some(request.pid()), work, move |result| match (shared.lock().take(), result) {
            (Some(reply), Ok(())) => reply.ok(),
            (Some(reply), Err(error)) => reply.error(errno(error)),
            (None, _) => {}
        });
    }

    fn releasedir(&self, _: &Request, _: INodeNo, handle: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        self.fs.close_directory(Handle(handle.0));
        reply.ok();
    }
}
