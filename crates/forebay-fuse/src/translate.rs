//! Our types as the kernel's.

use std::time::Duration;

use forebay_fs::{Kind, Lookup, NodeId, Opened, Stat};
use fuser::{Errno, FileAttr, FileType, FopenFlags, Generation, INodeNo, ReplyAttr, ReplyEntry};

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
        atime: stat.modified,
        mtime: stat.modified,
        ctime: stat.modified,
        crtime: stat.modified,
        kind: file_type(stat.kind),
        perm: stat.mode,
        nlink: stat.links,
        uid: stat.uid,
        gid: stat.gid,
        rdev: 0,
        blksize: PREFERRED_IO_BYTES,
        flags: 0,
    }
}

pub(crate) fn file_flags(opened: Opened) -> FopenFlags {
    let mut flags = if opened.use_cache { FopenFlags::FOPEN_NOFLUSH } else { FopenFlags::FOPEN_DIRECT_IO };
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
