//! A file of a directory origin that is open for writing.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use forebay_cache::{BLOCK_BYTES, Cache};
use forebay_origin::{Attr, InPlace};
use forebay_tier::ObjectId;
use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags};

use super::blocking;
use crate::{Errno, Result};

/// Writes made on the threads that read the kernel's requests. A stalled origin must not hold them all.
const INLINE_WRITES_MAX: usize = 3;
static INLINE_WRITES: AtomicUsize = AtomicUsize::new(0);
/// On an origin with whole seconds, a smaller file is not worth dating a second early to keep it cached.
const BACKDATED_BYTES_MIN: u64 = 1 << 20;

pub(crate) struct DirectFile {
    pub file: Arc<File>,
    appends: bool,
    pub(super) is_unflushed: AtomicBool,
    copy: Mutex<Option<Copy>>,
}

/// The cache's copy of a file that one handle is writing from start to end, as a checkpoint is written.
///
/// Any other pattern may be one of several nodes' shares of the file, so it is not kept.
struct Copy {
    cache: Arc<Cache>,
    path: PathBuf,
    object: ObjectId,
    length: u64,
    tail: Vec<u8>,
}

pub(super) fn errno(error: std::io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}

/// Opens for reading too where that is allowed, since the file's other handles read through this one.
pub(super) fn open(origin: &dyn InPlace, path: &Path, flags: OFlags, mode: Mode) -> Result<File> {
    let passed =
        flags & (OFlags::APPEND | OFlags::TRUNC | OFlags::CREATE | OFlags::EXCL | OFlags::SYNC | OFlags::DSYNC);
    origin.open(path, passed | OFlags::RDWR, mode).or_else(|errno| match errno {
        Errno::ACCESS if flags.contains(OFlags::WRONLY) => origin.open(path, passed | OFlags::WRONLY, mode),
        errno => Err(errno),
    })
}

/// If another node has just made the name, `ESTALE` has the kernel look it up and open what is there.
pub(super) fn create(origin: &dyn InPlace, path: &Path, flags: OFlags, mode: Mode) -> Result<File> {
    let created = open(origin, path, flags | OFlags::CREATE | OFlags::EXCL, mode);
    created.map_err(|errno| if errno == Errno::EXIST && !flags.contains(OFlags::EXCL) { Errno::STALE } else { errno })
}

pub(super) fn reopen(file: &File, write: bool) -> Result<File> {
    File::options().read(true).write(write).open(format!("/proc/self/fd/{}", file.as_raw_fd())).map_err(errno)
}

pub(crate) async fn read(file: Arc<File>, offset: u64, length: usize) -> Result<Bytes> {
    blocking(move || {
        let (mut bytes, mut filled) = (vec![0; length], 0);
        while filled < length {
            match file.read_at(&mut bytes[filled..], offset + filled as u64).map_err(errno)? {
                0 => break,
                count => filled += count,
            }
        }
        Ok(Bytes::from(bytes).slice(..filled))
    })
    .await
}

impl DirectFile {
    pub(super) fn new(file: File, flags: OFlags, cache: Arc<Cache>, path: &Path, is_empty: bool) -> Self {
        let is_from_start = is_empty && flags.contains(OFlags::WRONLY) && !flags.contains(OFlags::APPEND);
        // Another node of the job may write over some of it, which the size would not show.
        let is_copied = is_from_start && !cache.is_shared() && cache.admits(path);
        let copy = is_copied.then(|| Copy {
            cache,
            path: path.into(),
            object: ObjectId::unique(),
            length: 0,
            tail: Vec::new(),
        });
        Self {
            file: Arc::new(file),
            appends: flags.contains(OFlags::APPEND),
            is_unflushed: false.into(),
            copy: Mutex::new(copy),
        }
    }

    pub fn try_write(&self, offset: u64, bytes: &[u8], appends: bool) -> Result<bool> {
        let has_turn = INLINE_WRITES.fetch_add(1, Relaxed) < INLINE_WRITES_MAX;
        let written = if has_turn { self.write(offset, bytes, appends) } else { Ok(()) };
        INLINE_WRITES.fetch_sub(1, Relaxed);
        written.map(|()| has_turn)
    }

    /// A file that was opened to append still takes mapped pages at their offset, and writes once `fcntl` has said so.
    pub fn write(&self, offset: u64, bytes: &[u8], appends: bool) -> Result<()> {
        self.is_unflushed.store(true, Relaxed);
        let written = match self.appends && !appends {
            true => reopen(&self.file, true)?.write_all_at(bytes, offset),
            false => self.file.write_all_at(bytes, offset),
        };
        let mut copy = self.copy.lock();
        copy.take_if(|copy| written.is_err() || copy.length != offset);
        copy.iter_mut().for_each(|copy| copy.extend(bytes));
        written.map_err(errno)
    }

    pub(super) fn resize(&self, size: u64) -> Result<()> {
        self.copy.lock().take_if(|copy| copy.length != size);
        self.file.set_len(size).map_err(errno)
    }

    /// The file, to set room aside in, which is how several writers begin.
    pub fn allocating(&self) -> Arc<File> {
        self.give_up_copy();
        self.file.clone()
    }

    pub(super) fn give_up_copy(&self) {
        self.copy.lock().take();
    }

    /// Has the origin's client send what it holds, as closing does, and gives the file's attributes after that.
    pub(super) fn flush(&self, origin: &dyn InPlace, path: &Path) -> Result<Attr> {
        let descriptor = self.file.try_clone().map_err(errno)?;
        nix::unistd::close(descriptor).map_err(|error| Errno::from_raw_os_error(error as i32))?;
        let mut attr = origin.file_attr(&self.file)?;
        let copy = self.copy.lock().take_if(|copy| copy.length > 0).filter(|copy| copy.length == attr.size);
        let Some(copy) = copy else { return Ok(attr) };
        // The copy can be trusted only if a later write would change the version, which a time just past ensures.
        let has_whole_seconds = forebay_origin::past_second(attr.changed()).is_zero();
        if attr.modified == attr.changed() && (attr.size >= BACKDATED_BYTES_MIN || !has_whole_seconds) {
            let _ = self.file.set_modified(attr.modified - Duration::from_micros(1));
            attr = origin.file_attr(&self.file)?;
        }
        if attr.modified != attr.changed() && attr.size == copy.length {
            copy.store(copy.length - copy.tail.len() as u64, &copy.tail);
            copy.cache.adopt(path, &attr, copy.object);
        }
        Ok(attr)
    }
}

impl Copy {
    fn store(&self, start: u64, block: &[u8]) {
        // Zeros are how one rank makes room for the others to write in.
        if block.iter().any(|byte| *byte != 0) {
            self.cache.store(&self.path, self.object, start, block);
        }
    }

    fn extend(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let (start, room) = (self.length - self.tail.len() as u64, BLOCK_BYTES as usize - self.tail.len());
            let piece = bytes.split_off(..room.min(bytes.len())).unwrap_or_default();
            self.length += piece.len() as u64;
            if piece.len() < BLOCK_BYTES as usize {
                self.tail.extend_from_slice(piece);
            }
            if piece.len() == room {
                self.store(start, if self.tail.is_empty() { piece } else { &self.tail });
                self.tail.clear();
            }
        }
    }
}
