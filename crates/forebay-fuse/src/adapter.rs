//! One method for each request of the kernel.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use forebay_fs::{Closer, Fs, Handle, Kind, Lock, New, NodeId};
use fuser::*;

use crate::crew::Crew;
use crate::translate::*;
use crate::{descriptors, dispatch};

/// Reads that the kernel may have in flight before it makes readers wait.
const BACKGROUND_REQUESTS_MAX: u16 = 256;

/// Waking a thread costs more than a write of this size.
const SMALL_WRITE_BYTES_MAX: u32 = 64 << 10;

pub(crate) struct Adapter {
    fs: Arc<Fs>,
    runtime: tokio::runtime::Handle,
    crew: Crew,
    notifier: Arc<OnceLock<Notifier>>,
    skips_opens: bool,
}

/// Runs `$work` with `$fs`, and gives its result to `$send` or its error to the kernel.
macro_rules! answer {
    ($self:ident, $request:ident, $reply:ident, |$fs:ident| $work:expr, $send:expr) => {{
        let _turn = $self.crew.begin(false);
        answer!(in turn $self, $request, $reply, |$fs| $work, $send)
    }};
    (in turn $self:ident, $request:ident, $reply:ident, |$fs:ident| $work:expr, $send:expr) => {{
        let $fs = $self.fs.clone();
        dispatch::run(&$self.runtime, $request.pid(), async move { $work }, move |result| match result {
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
    pub fn new(fs: Arc<Fs>, runtime: tokio::runtime::Handle, crew: Crew, notifier: Arc<OnceLock<Notifier>>) -> Self {
        Self { fs, runtime, crew, notifier, skips_opens: false }
    }

    fn lock(
        &self,
        request: &Request,
        ino: INodeNo,
        (handle, owner): (FileHandle, LockOwner),
        lock: Lock,
        waits: bool,
        reply: ReplyEmpty,
    ) {
        let (fs, _turn) = (self.fs.clone(), self.crew.begin(false));
        let work = async move { fs.lock(node(ino), Handle(handle.0), owner.0, lock, waits).await };
        // A timer's signal is how programs give up on a lock.
        let signals = if waits { dispatch::ANY_SIGNAL } else { dispatch::ENDING_SIGNALS };
        dispatch::run_until(signals, &self.runtime, request.pid(), work, move |result| match result {
            Ok(()) => reply.ok(),
            Err(error) => reply.error(errno(error)),
        });
    }

    fn make(&self, request: &Request, parent: INodeNo, name: &OsStr, new: New, reply: ReplyEntry) {
        let name = name.to_owned();
        answer!(self, request, reply, |fs| fs.make(node(parent), &name, new).await, send_lookup);
    }

    fn set_attribute(
        &self,
        request: &Request,
        ino: INodeNo,
        name: &OsStr,
        value: Option<(&[u8], XattrFlags)>,
        reply: ReplyEmpty,
    ) {
        let flags = rustix::fs::XattrFlags::from_bits_retain(value.map_or(0, |(_, flags)| flags.bits() as _));
        let (name, value) = (name.to_owned(), value.map(|(value, _)| value.to_vec()));
        answer!(self, request, reply, |fs| fs.set_attribute(node(ino), name, value, flags).await, send_done);
    }
}

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let mut wanted = InitFlags::FUSE_DO_READDIRPLUS
            | InitFlags::FUSE_PARALLEL_DIROPS
            | InitFlags::FUSE_CACHE_SYMLINKS
            | InitFlags::FUSE_ATOMIC_O_TRUNC
            | InitFlags::FUSE_DONT_MASK
            | InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP;
        wanted.set(InitFlags::FUSE_POSIX_LOCKS | InitFlags::FUSE_FLOCK_LOCKS, self.fs.keeps_locks());
        // With one user, the origin clears set-id bits as it would for the program, which saves a request a write.
        wanted.set(InitFlags::FUSE_HANDLE_KILLPRIV_V2, !self.fs.options().kernel_checks_permissions);
        self.fs.set_maps_uncached(config.capabilities().contains(InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP));
        // A write that the program waits for, split in pieces that arrive in any order, would gain nothing.
        config.remove_capabilities(InitFlags::FUSE_ASYNC_DIO);
        let _ = config.add_capabilities(wanted & config.capabilities());
        let _ = config.set_max_background(BACKGROUND_REQUESTS_MAX);
        let _ = config.set_congestion_threshold(BACKGROUND_REQUESTS_MAX);
        let _ = config.set_max_write(1 << 20);
        self.skips_opens = self.fs.skips_opens() && config.capabilities().contains(InitFlags::FUSE_NO_OPEN_SUPPORT);
        Ok(())
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let name = name.to_owned();
        answer!(self, request, reply, |fs| fs.lookup(node(parent), &name).await, send_lookup);
    }

    fn forget(&self, _: &Request, ino: INodeNo, references: u64) {
        self.fs.forget(node(ino), references);
    }

    fn getattr(&self, request: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        answer!(self, request, reply, |fs| fs.stat(node(ino)).await, send_stat);
    }

    fn readlink(&self, request: &Request, ino: INodeNo, reply: ReplyData) {
        answer!(self, request, reply, |fs| fs.read_link(node(ino)).await, |reply, target| {
            reply.data(target.as_os_str().as_bytes());
        });
    }

    fn access(&self, request: &Request, ino: INodeNo, mask: AccessFlags, reply: ReplyEmpty) {
        let access = rustix::fs::Access::from_bits_truncate(mask.bits() as _);
        answer!(self, request, reply, |fs| fs.access(node(ino), access).await, send_done);
    }

    fn setattr(
        &self,
        request: &Request,
        ino: INodeNo,
        changes: SetAttr,
        handle: Option<FileHandle>,
        _: bool,
        reply: ReplyAttr,
    ) {
        let (handle, change, caller) = (handle.map(|handle| Handle(handle.0)), alteration(&changes), caller(request));
        answer!(self, request, reply, |fs| fs.alter(node(ino), handle, change, caller).await, send_stat);
    }

    fn statfs(&self, request: &Request, _: INodeNo, reply: ReplyStatfs) {
        answer!(self, request, reply, |fs| fs.space().await, send_space);
    }

    fn getxattr(&self, request: &Request, ino: INodeNo, name: &OsStr, size: u32, reply: ReplyXattr) {
        let (name, mut turn) = (name.to_owned(), self.crew.begin(false));
        turn.expects_more = true;
        answer!(in turn self, request, reply, |fs| fs.attribute(node(ino), &name).await, |reply, value| {
            send_value(reply, &value, size);
        });
    }

    fn listxattr(&self, request: &Request, ino: INodeNo, size: u32, reply: ReplyXattr) {
        answer!(self, request, reply, |fs| fs.attribute_names(node(ino)).await, |reply, names| {
            send_value(
                reply,
                &names.iter().flat_map(|name| [name.as_bytes(), &[0]]).collect::<Vec<_>>().concat(),
                size,
            );
        });
    }

    fn setxattr(
        &self,
        request: &Request,
        ino: INodeNo,
        name: &OsStr,
        value: &[u8],
        flags: XattrFlags,
        _: u32,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.set_attribute(request, ino, name, Some((value, flags)), reply);
    }

    fn removexattr(&self, request: &Request, ino: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.set_attribute(request, ino, name, None, reply);
    }

    fn mknod(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        file_type: FileType,
        mode: Mode,
        umask: Mode,
        device: u32,
        _: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyEntry,
    ) {
        self.make(request, parent, name, New { device, ..new(request, kind(file_type), mode, umask) }, reply);
    }

    fn mkdir(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: Mode,
        umask: Mode,
        _: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyEntry,
    ) {
        self.make(request, parent, name, new(request, Kind::Directory, mode, umask), reply);
    }

    fn symlink(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        target: &Path,
        _: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyEntry,
    ) {
        let link = New { target: Some(target.into()), ..new(request, Kind::Symlink, Mode::empty(), Mode::empty()) };
        self.make(request, parent, name, link, reply);
    }

    fn link(&self, request: &Request, ino: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let name = name.to_owned();
        answer!(self, request, reply, |fs| fs.link(node(ino), node(parent), &name).await, send_lookup);
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let name = name.to_owned();
        answer!(self, request, reply, |fs| fs.unlink(node(parent), &name).await, send_done);
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let name = name.to_owned();
        answer!(self, request, reply, |fs| fs.remove_directory(node(parent), &name).await, send_done);
    }

    fn rename(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let (name, new_name, flags) =
            (name.to_owned(), new_name.to_owned(), rustix::fs::RenameFlags::from_bits_retain(flags.bits()));
        answer!(
            self,
            request,
            reply,
            |fs| fs.rename((node(parent), &name), (node(new_parent), &new_name), flags).await,
            send_done
        );
    }

    fn create(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: Mode,
        umask: Mode,
        flags: OpenFlags,
        _: bool,
        _: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyCreate,
    ) {
        let (name, new) = (name.to_owned(), new(request, Kind::File, mode, umask));
        answer!(
            self,
            request,
            reply,
            |fs| fs.create(node(parent), &name, new, open_flags(flags)).await,
            |reply, made| {
                let (lookup, opened) = made;
                let Some(stat) = lookup.stat else { return reply.error(Errno::EIO) };
                let (handle, flags) = (FileHandle(opened.handle.0), file_flags(opened));
                reply.created_with_ttls(
                    &ttl(stat.trust),
                    &ttl(lookup.trust),
                    &file_attr(&stat),
                    Generation(0),
                    handle,
                    flags,
                );
            }
        );
    }

    fn open(&self, request: &Request, ino: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        if self.skips_opens {
            // After this the kernel opens files by itself, and keeps their pages.
            return reply.error(Errno::ENOSYS);
        }
        let caller = caller(request);
        answer!(self, request, reply, |fs| fs.open(node(ino), open_flags(flags), caller).await, |reply, opened| {
            reply.opened(FileHandle(opened.handle.0), file_flags(opened));
        });
    }

    fn write(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        offset: u64,
        bytes: &[u8],
        write_flags: WriteFlags,
        flags: OpenFlags,
        owner: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let owner = (!write_flags.contains(WriteFlags::FUSE_WRITE_CACHE)).then(|| owner.map_or(0, |owner| owner.0));
        let (handle, thread, length, _context) =
            (Handle(handle.0), request.pid(), bytes.len() as u32, self.runtime.enter());
        let mut turn = self.crew.begin(true);
        turn.expects_more = length <= SMALL_WRITE_BYTES_MAX;
        self.fs.set_appending(handle, open_flags(flags).contains(rustix::fs::OFlags::APPEND));
        let outdates_pages = move |fs: &Fs| owner.is_some() && fs.outdates_pages(handle);
        let unwritten = match self.fs.try_write(handle, offset, bytes, thread, owner) {
            Ok(true) if !outdates_pages(&self.fs) => return reply.written(length),
            Ok(is_written) => (!is_written).then(|| bytes.to_vec()),
            Err(error) => return reply.error(errno(error)),
        };
        let notifier = self.notifier.clone();
        let finish = async move |fs: Arc<Fs>| {
            if let Some(bytes) = unwritten {
                fs.write(handle, offset, bytes, thread, owner).await?;
            }
            // Not among the corrections, which may be waiting for a lock that this write holds up.
            if outdates_pages(&fs) {
                let drop_pages = move || notifier.get().map(|it| it.inval_inode(ino, offset as i64, length.into()));
                let _ = tokio::task::spawn_blocking(drop_pages).await;
            }
            forebay_fs::Result::Ok(())
        };
        answer!(in turn self, request, reply, |fs| finish(fs).await, |reply, ()| reply.written(length));
    }

    fn fallocate(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        offset: u64,
        length: u64,
        mode: FallocateFlags,
        reply: ReplyEmpty,
    ) {
        if !mode.is_empty() {
            return reply.error(Errno::EOPNOTSUPP);
        }
        let (handle, caller) = (Handle(handle.0), caller(request));
        answer!(
            self,
            request,
            reply,
            |fs| fs.allocate(node(ino), handle, offset..offset.saturating_add(length), caller).await,
            send_done
        );
    }

    fn flush(&self, request: &Request, ino: INodeNo, handle: FileHandle, owner: LockOwner, reply: ReplyEmpty) {
        if self.skips_opens {
            return reply.error(Errno::ENOSYS);
        }
        let closer = Closer { thread: request.pid(), owner: owner.0 };
        let has_copies = move |opener| descriptors::is_open_for_writing(ino.0, closer.thread, opener);
        answer!(self, request, reply, |fs| fs.flush(Handle(handle.0), closer, has_copies).await, send_done);
    }

    fn fsync(&self, request: &Request, ino: INodeNo, handle: FileHandle, data_only: bool, reply: ReplyEmpty) {
        answer!(self, request, reply, |fs| fs.fsync(node(ino), Handle(handle.0), data_only).await, send_done);
    }

    fn fsyncdir(&self, request: &Request, ino: INodeNo, handle: FileHandle, data_only: bool, reply: ReplyEmpty) {
        self.fsync(request, ino, handle, data_only, reply);
    }

    fn release(
        &self,
        _: &Request,
        ino: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        // Nobody waits for the answer, and the kernel allows only so many requests to be unanswered.
        let (fs, _turn) = (self.fs.clone(), self.crew.begin(false));
        let release = async move {
            fs.release(node(ino), Handle(handle.0)).await;
            Ok(())
        };
        dispatch::run(&self.runtime, 0, release, drop);
        reply.ok();
    }

    fn getlk(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        first: u64,
        last: u64,
        lock_type: LockType,
        reply: ReplyLock,
    ) {
        let lock = lock(lock_type, Some((first, last)));
        answer!(
            self,
            request,
            reply,
            |fs| fs.lock_in_the_way(node(ino), Handle(handle.0), owner.0, lock).await,
            send_lock
        );
    }

    fn setlk(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        first: u64,
        last: u64,
        lock_type: LockType,
        _: u32,
        waits: bool,
        reply: ReplyEmpty,
    ) {
        let lock = lock(lock_type, Some((first, last)));
        self.lock(request, ino, (handle, owner), lock, waits, reply);
    }

    fn flock(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        lock_type: LockType,
        _: u32,
        waits: bool,
        reply: ReplyEmpty,
    ) {
        let lock = lock(lock_type, None);
        self.lock(request, ino, (handle, owner), lock, waits, reply);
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
        let _turn = self.crew.begin(true);
        answer!(in turn self, request, reply, |fs| fs.read(node(ino), offset, size as usize).await, |reply, bytes| {
            reply.data(&bytes);
        });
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
        let _turn = self.crew.begin(false);
        reply.error(Errno::ENOTTY);
    }

    fn opendir(&self, request: &Request, ino: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        answer!(self, request, reply, |fs| fs.open_directory(node(ino)).await, |reply, opened| {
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
        dispatch::run(&self.runtime, request.pid(), work, move |result| match (shared.lock().take(), result) {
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
