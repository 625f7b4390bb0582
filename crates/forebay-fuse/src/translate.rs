//! Our types as the kernel's.

use std::time::Duration;

use forebay_fs::{Alteration, Caller, Kind, Lock, LockKind, Lookup, New, NodeId, Opened, Space, Stat, Time};
use fuser::*;
use rustix::fs::OFlags;

/// Programs size their buffers by this, and each buffer that they fill or flush is a request.
const PREFERRED_IO_BYTES: u32 = 128 << 10;

pub(crate) fn errno(errno: forebay_fs::Errno) -> Errno {
    Errno::from_i32(errno.raw_os_error())
}

/// Forever, in a form that the kernel's arithmetic holds.
pub(crate) fn ttl(trust: Duration) -> Duration {
    trust.min(Duration::from_secs(10 * 365 * 86_400))
}

pub(crate) fn file_type(kind: Kind) -> FileType {
    match kind {
        Kind::File => FileType::RegularFile,
        Kind::Directory => FileType::Directory,
        Kind::Symlink => FileType::Symlink,
        Kind::Fifo => FileType::NamedPipe,
        Kind::Socket => FileType::Socket,
        Kind::CharDevice => FileType::CharDevice,
        Kind::BlockDevice => FileType::BlockDevice,
    }
}

pub(crate) fn file_attr(stat: &Stat) -> FileAttr {
    FileAttr {
        ino: INodeNo(stat.node.0),
        size: stat.size,
        blocks: stat.size.div_ceil(512),
        atime: stat.accessed,
        mtime: stat.modified,
        ctime: stat.changed,
        crtime: stat.modified,
        kind: file_type(stat.kind),
        perm: stat.mode,
        nlink: stat.links,
        uid: stat.uid,
        gid: stat.gid,
        rdev: stat.device,
        blksize: PREFERRED_IO_BYTES,
        flags: 0,
    }
}

pub(crate) fn kind(file_type: FileType) -> Kind {
    match file_type {
        FileType::RegularFile => Kind::File,
        FileType::Directory => Kind::Directory,
        FileType::Symlink => Kind::Symlink,
        FileType::NamedPipe => Kind::Fifo,
        FileType::Socket => Kind::Socket,
        FileType::CharDevice => Kind::CharDevice,
        FileType::BlockDevice => Kind::BlockDevice,
    }
}

pub(crate) fn caller(request: &Request) -> Caller {
    Caller { thread: request.pid(), uid: request.uid().unwrap_or(u32::MAX), gid: request.gid().unwrap_or(u32::MAX) }
}

pub(crate) fn open_flags(flags: OpenFlags) -> OFlags {
    OFlags::from_bits_retain(flags.0 as _)
}

pub(crate) fn new(request: &Request, kind: Kind, mode: Mode, umask: Mode) -> New {
    New { kind, mode: mode.bits(), umask: umask.bits(), target: None, device: 0, caller: caller(request) }
}

pub(crate) fn alteration(changes: &SetAttr) -> Alteration {
    let [accessed, modified] = [changes.atime, changes.mtime].map(|time| match time? {
        TimeOrNow::Now => Some(Time::Now),
        TimeOrNow::SpecificTime(time) => Some(Time::At(time)),
    });
    let SetAttr { size, uid, gid, .. } = *changes;
    Alteration { size, mode: changes.mode.map(|mode| mode.bits()), uid, gid, accessed, modified }
}

pub(crate) fn lock(lock_type: LockType, range: Option<(u64, u64)>) -> Lock {
    let kind = match lock_type {
        LockType::Read => LockKind::Shared,
        LockType::Write => LockKind::Exclusive,
        LockType::Unlock => LockKind::None,
    };
    Lock { kind, range }
}

pub(crate) fn send_lock(reply: ReplyLock, lock: Lock) {
    let lock_type = match lock.kind {
        LockKind::Shared => LockType::Read,
        LockKind::Exclusive => LockType::Write,
        LockKind::None => LockType::Unlock,
    };
    let (first, last) = lock.range.unwrap_or_default();
    // Its holder may be on another node, so no process is named.
    reply.locked(first, last, lock_type, 0);
}

/// A caller with no buffer asks only for the size.
pub(crate) fn send_value(reply: ReplyXattr, value: &[u8], buffer_bytes: u32) {
    match buffer_bytes as usize {
        0 => reply.size(value.len() as u32),
        room if room < value.len() => reply.error(Errno::ERANGE),
        _ => reply.data(value),
    }
}

pub(crate) fn send_space(reply: ReplyStatfs, space: Space) {
    const UNIT_BYTES: u32 = 4096;
    let [total, free, available] =
        [space.bytes, space.bytes_free, space.bytes_available].map(|it| it / u64::from(UNIT_BYTES));
    reply.statfs(total, free, available, space.files, space.files_free, UNIT_BYTES, 255, UNIT_BYTES);
}

pub(crate) fn send_done(reply: ReplyEmpty, (): ()) {
    reply.ok();
}

pub(crate) fn file_flags(opened: Opened) -> FopenFlags {
    let mut flags = FopenFlags::empty();
    flags.set(FopenFlags::FOPEN_DIRECT_IO, !opened.use_cache);
    flags.set(FopenFlags::FOPEN_NOFLUSH, !opened.needs_flush);
    flags.set(FopenFlags::FOPEN_KEEP_CACHE, opened.keep_cache);
    flags
}

pub(crate) fn directory_flags(opened: Opened) -> FopenFlags {
    let mut flags = FopenFlags::empty();
    flags.set(FopenFlags::FOPEN_CACHE_DIR, opened.use_cache);
    flags.set(FopenFlags::FOPEN_KEEP_CACHE, opened.keep_cache);
    flags
}

pub(crate) fn send_stat(reply: ReplyAttr, stat: Stat) {
    reply.attr(&ttl(stat.trust), &file_attr(&stat));
}

pub(crate) fn send_lookup(reply: ReplyEntry, lookup: Lookup) {
    match lookup.stat {
        Some(stat) => reply.entry_with_ttls(&ttl(stat.trust), &ttl(lookup.trust), &file_attr(&stat), Generation(0)),
        None if lookup.trust.is_zero() => reply.error(Errno::ENOENT),
        // Node 0 is how the kernel is told to remember that a name is missing.
        None => reply.entry(&ttl(lookup.trust), &file_attr(&Stat::blank(NodeId(0))), Generation(0)),
    }
}
