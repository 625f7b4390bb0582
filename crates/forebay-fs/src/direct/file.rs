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
use forebay_drain::{Lineage, Mirror};
use forebay_origin::{Attr, InPlace};
use forebay_tier::ObjectId;
use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags};

use super::blocking;
use crate::files::Writer;
use crate::{Errno, Fs, Kind, NodeId, Result, Stale};

/// Writes made on the threads that read the kernel's requests. A stalled origin must not hold them all.
const INLINE_WRITES_MAX: usize = 3;
static INLINE_WRITES: AtomicUsize = AtomicUsize::new(0);
/// On an origin with whole seconds, a smaller file is not worth dating a second early to keep it cached.
const BACKDATED_BYTES_MIN: u64 = 1 << 20;

pub(crate) struct DirectFile {
    pub file: Arc<File>,
    appends: bool,
    is_unflushed: AtomicBool,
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

fn errno(error: std::io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}

/// Opens for reading too where that is allowed, since the file's other handles read through this one.
fn open(origin: &dyn InPlace, path: &Path, flags: OFlags, mode: Mode) -> Result<File> {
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
        let is_copied =
            is_empty && flags.contains(OFlags::WRONLY) && !flags.contains(OFlags::APPEND) && cache.admits(path);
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

    pub fn try_write(&self, offset: u64, bytes: &[u8], is_programs: bool) -> Result<bool> {
        let has_turn = INLINE_WRITES.fetch_add(1, Relaxed) < INLINE_WRITES_MAX;
        let written = if has_turn { self.write(offset, bytes, is_programs) } else { Ok(()) };
        INLINE_WRITES.fetch_sub(1, Relaxed);
        written.map(|()| has_turn)
    }

    /// Mapped pages go to their offset even through a handle that appends.
    pub fn write(&self, offset: u64, bytes: &[u8], is_programs: bool) -> Result<()> {
        self.is_unflushed.store(true, Relaxed);
        let written = match self.appends && !is_programs {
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
    fn flush(&self, origin: &dyn InPlace, path: &Path) -> Result<Attr> {
        let descriptor = self.file.try_clone().map_err(errno)?;
        nix::unistd::close(descriptor).map_err(|error| Errno::from_raw_os_error(error as i32))?;
        let mut attr = origin.file_attr(&self.file)?;
        let copy = self.copy.lock().take_if(|copy| copy.length > 0).filter(|copy| copy.length == attr.size);
        let Some(copy) = copy else { return Ok(attr) };
        // The copy can be trusted only if a later write would change the version, which a time just past ensures.
        let has_whole_seconds =
            attr.changed().duration_since(std::time::UNIX_EPOCH).is_ok_and(|time| time.subsec_nanos() == 0);
        if attr.modified == attr.changed() && (attr.size >= BACKDATED_BYTES_MIN || !has_whole_seconds) {
            let _ = self.file.set_modified(attr.modified - Duration::from_micros(1));
            attr = origin.file_attr(&self.file)?;
        }
        if attr.modified != attr.changed() && attr.size == copy.length {
            copy.cache.store(&copy.path, copy.object, copy.length - copy.tail.len() as u64, &copy.tail);
            copy.cache.adopt(path, &attr, copy.object);
        }
        Ok(attr)
    }
}

impl Copy {
    fn extend(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let (start, room) = (self.length - self.tail.len() as u64, BLOCK_BYTES as usize - self.tail.len());
            let piece = bytes.split_off(..room.min(bytes.len())).unwrap_or_default();
            self.length += piece.len() as u64;
            if piece.len() < BLOCK_BYTES as usize {
                self.tail.extend_from_slice(piece);
            }
            if piece.len() == room {
                let block = if self.tail.is_empty() { piece } else { &self.tail };
                // Zeros are how one rank makes room for the others to write in.
                if block.iter().any(|byte| *byte != 0) {
                    self.cache.store(&self.path, self.object, start, block);
                }
                self.tail.clear();
            }
        }
    }
}

impl Fs {
    pub(crate) async fn open_direct(&self, id: NodeId, flags: OFlags) -> Result<DirectFile> {
        let (path, known, live, is_named) = {
            let mut nodes = self.nodes.lock();
            let node = nodes.get(id)?;
            (node.path().to_owned(), node.attr.ownership.map(|it| it.inode), node.live().cloned(), nodes.is_named(id))
        };
        let (at, was_live) = (path.clone(), live.is_some());
        let opened = self.in_place(move |origin| {
            let file = match live.filter(|_| !is_named) {
                Some(unlinked) => reopen(&unlinked, true)?,
                // It is emptied only once it is known to be this node's.
                None => open(origin, &at, flags - OFlags::TRUNC - OFlags::CREATE - OFlags::EXCL, Mode::empty())?,
            };
            let attr = origin.file_attr(&file)?;
            if attr.kind != Kind::File || attr.ownership.map(|it| it.inode) != known {
                return Err(Errno::STALE);
            }
            flags.contains(OFlags::TRUNC).then(|| file.set_len(0)).transpose().map_err(errno)?;
            Ok((file, attr))
        });
        let (file, attr) = opened
            .await
            .map_err(|errno| if errno == Errno::NOENT { Errno::STALE } else { errno })
            .inspect_err(|_| self.catalog.outdate(&path))?;
        let file = DirectFile::new(file, flags, self.cache.clone(), &path, flags.contains(OFlags::TRUNC) && !was_live);
        file.is_unflushed.store(flags.contains(OFlags::TRUNC), Relaxed);
        self.writers
            .lock()
            .values()
            .filter(|other| other.node == id)
            .flat_map(|other| &other.direct)
            .for_each(DirectFile::give_up_copy);
        let is_outdated = self.nodes.lock().get(id).map(|node| {
            node.edit().live.get_or_insert_with(|| file.file.clone());
            node.attr.state() != attr.state()
        })?;
        if is_outdated {
            // An append must go to the end as it is now.
            let _ = self.stale.send(Stale::Attributes(id));
        }
        Ok(file)
    }

    /// Holds a file open at the origin if it is open here, and about to lose its name.
    pub(super) async fn keep_open(&self, path: &Path) {
        let is_needed =
            |node: &crate::nodes::Node| node.opens > 0 && node.live().is_none() && node.attr.kind == Kind::File;
        let id = self.nodes.lock().at(path).filter(|(_, node)| is_needed(node)).map(|(id, _)| id);
        if let Some(id) = id {
            // Failing that, only what is cached can still be read.
            let _ = self.go_live(id).await;
        }
    }

    /// Has a node's reads go to the origin's own file until it is closed.
    pub(super) async fn go_live(&self, id: NodeId) -> Result<()> {
        let (path, known) = self.nodes.lock().get(id).map(|node| (node.path().to_owned(), node.attr.ownership))?;
        let open = move |origin: &dyn InPlace| {
            let file = origin.open(&path, OFlags::RDONLY, Mode::empty())?;
            let is_same = origin.file_attr(&file)?.ownership.map(|it| it.inode) == known.map(|it| it.inode);
            if is_same { Ok(file) } else { Err(Errno::STALE) }
        };
        let file = self.in_place(open).await?;
        let mut nodes = self.nodes.lock();
        let node = nodes.get(id)?;
        if node.opens > 0 {
            node.edit().live.get_or_insert(Arc::new(file));
        }
        Ok(())
    }

    pub(crate) async fn flush_direct(&self, writer: Arc<Writer>) -> Result<()> {
        let id = writer.node;
        if !writer.direct.as_ref().is_some_and(|file| file.is_unflushed.swap(false, Relaxed)) {
            return Ok(());
        }
        let path = self.path(id)?;
        let attr = self.in_place(move |origin| writer.direct.as_ref().ok_or(Errno::BADF)?.flush(origin, &path)).await?;
        self.take_version(id, attr);
        Ok(())
    }

    pub(crate) async fn fsync_direct(&self, id: NodeId, writer: Option<Arc<Writer>>, data_only: bool) -> Result<()> {
        let (path, live) = self.nodes.lock().get(id).map(|node| (node.path().to_owned(), node.live().cloned()))?;
        let open = writer.and_then(|writer| Some(writer.direct.as_ref()?.file.clone())).or(live);
        self.in_place(move |origin| {
            let file = open.map_or_else(|| origin.open(&path, OFlags::RDONLY, Mode::empty()).map(Arc::new), Ok)?;
            if data_only { file.sync_data() } else { file.sync_all() }.map_err(errno)
        })
        .await
    }

    pub(crate) async fn release_direct(&self, id: NodeId, writer: Option<Arc<Writer>>) {
        if let Some(writer) = writer
            && let Err(errno) = self.flush_direct(writer).await
        {
            tracing::error!(
                "what was written to {:?} through a mapping may be lost: {errno}",
                self.path(id).unwrap_or_default()
            );
        }
        let live = self.nodes.lock().get(id).ok().and_then(|node| {
            node.opens = node.opens.saturating_sub(1);
            node.live().filter(|_| node.opens == 0).cloned()
        });
        let Some(live) = live else { return };
        let file = live.clone();
        if let Ok(attr) = self.in_place(move |origin| origin.file_attr(&file)).await {
            self.take_version(id, attr);
        }
        let ended =
            self.nodes.lock().get(id).ok().filter(|node| node.opens == 0).and_then(|node| node.edit().live.take());
        // Closing may wait for the origin.
        tokio::task::spawn_blocking(move || drop((live, ended)));
    }

    /// Has a node stand for what this job's writes have made of it.
    fn take_version(&self, id: NodeId, attr: Attr) {
        let mut nodes = self.nodes.lock();
        let is_named = nodes.is_named(id);
        let Ok(node) = nodes.get(id) else { return };
        if node.attr.state() != attr.state() {
            node.other_paths().for_each(|other| self.catalog.outdate(other));
            if is_named {
                self.mirror().landed(node.path(), Some((&attr, Lineage::Unknown)));
            }
            node.pages_doubtful = true;
            node.touch();
            node.become_version(attr);
        }
    }
}
