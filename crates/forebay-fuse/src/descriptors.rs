//! Tells a file's last `close` from the others.
//!
//! The kernel reports the close of every copy of a descriptor alike, and the last one again only after the program
//! has moved on. A shell closes one copy before anything is written, and a forked worker another halfway through.

use std::ffi::CStr;
use std::fs;

use forebay_fs::Opener;
use rustix::fs::{AtFlags, CWD, Dir, Mode, OFlags, StatxFlags};

/// Whether the closer, the opener or a child of either can still write to inode `inode`. `None` if they cannot be seen.
pub(crate) fn is_open_for_writing(inode: u64, closer: u32, opener: Opener) -> Option<bool> {
    if has_descriptor(closer, inode)? || (opener.is_mappable && has_mapping(closer, inode)) {
        return Some(true);
    }
    let threads = if opener.thread == closer { &[closer][..] } else { &[closer, opener.thread] };
    let children = |thread: &u32| {
        let listed = fs::read_to_string(format!("/proc/{thread}/task/{thread}/children")).unwrap_or_default();
        listed.split_whitespace().filter_map(|child| child.parse().ok()).collect::<Vec<u32>>()
    };
    // A worker that was forked meanwhile holds the file too, and must not keep its writer's close from counting. So
    // children count only when they have it as their standard output or error, which is how it is handed over.
    let writes_output =
        |child: u32| (1..=2).any(|number| is_file(CWD, format!("/proc/{child}/fd/{number}").as_str(), inode));
    let mut others = threads[1..].iter().map(|opener| has_descriptor(*opener, inode) == Some(true));
    Some(others.any(|has| has) || threads.iter().flat_map(children).any(writes_output))
}

fn has_descriptor(thread: u32, inode: u64) -> Option<bool> {
    let table = rustix::fs::open(format!("/proc/{thread}/fd"), OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
    // The table of a process that is exiting belongs to root, and is empty.
    let Ok(table) = table else { return is_exiting(thread).then_some(false) };
    let is_writable = |name: &CStr| {
        rustix::fs::statat(&table, name, AtFlags::SYMLINK_NOFOLLOW)
            .is_ok_and(|link| link.st_mode & Mode::WUSR.bits() != 0)
    };
    let mut entries = Dir::read_from(&table).ok()?.flatten();
    Some(entries.any(|entry| is_file(&table, entry.file_name(), inode) && is_writable(entry.file_name())))
}

/// Our inode numbers are large and random, so no other file system's are mistaken for them.
fn is_file(directory: impl std::os::fd::AsFd, link: impl rustix::path::Arg, inode: u64) -> bool {
    // Without the flag this would ask the file's own file system, which may be us.
    rustix::fs::statx(directory, link, AtFlags::STATX_DONT_SYNC, StatxFlags::INO)
        .is_ok_and(|file| file.stx_ino == inode)
}

fn has_mapping(thread: u32, inode: u64) -> bool {
    let (maps, inode) = (fs::read(format!("/proc/{thread}/maps")).unwrap_or_default(), inode.to_string());
    String::from_utf8_lossy(&maps).lines().any(|line| {
        let mut fields = line.split_ascii_whitespace();
        fields.nth(1).is_some_and(|access| access.contains('w') && access.ends_with('s'))
            && fields.nth(2) == Some(&inode)
    })
}

fn is_exiting(thread: u32) -> bool {
    fs::read(format!("/proc/{thread}/statm")).is_ok_and(|sizes| sizes.starts_with(b"0 "))
}
