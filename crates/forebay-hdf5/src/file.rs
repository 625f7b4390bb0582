//! An open file: whether caching it would help, and which way each call goes.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use forebay_config::{Durability, Tier};
use forebay_origin::Medium;
use forebay_spool::{EVERYTHING, Options, Spool};

use crate::c::{self, Extent, Native, Transfer};
use crate::config::Config;
use crate::process::{Local, Place, Process};
use crate::reading::Reader;
use crate::writing::Writer;

/// What to cache.
#[derive(Clone, Copy)]
pub(crate) struct Wishes {
    pub reads: bool,
    pub writes: bool,
}

/// A file that is worth caching.
pub(crate) struct Origin {
    pub file: Arc<File>,
    pub place: Place,
    path: PathBuf,
}

enum Reading {
    Off,
    /// From the next read on. HDF5 opens many files only to compare them.
    Wanted,
    On(Box<Reader>),
    /// From the origin, and in a parallel file still without the other ranks, who may be reading from their caches.
    GivenUp,
}

pub(crate) struct OpenFile {
    pub native: Native,
    name: PathBuf,
    config: Arc<Config>,
    process: &'static Process,
    origin: Option<Origin>,
    reading: Reading,
    writer: Option<Writer>,
    /// Whether it is never to be cached: something other than this driver may use its bytes, or that would not help.
    is_ruled_out: bool,
}

/// A path that leads to an open file, whatever has become of its name.
pub(crate) fn path_through(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

impl OpenFile {
    /// Waits until nothing that was written earlier is on its way to a file, which may then be opened.
    pub fn prepare(name: &Path, config: &Config, wishes: Wishes, is_writable: bool) -> Result<()> {
        let process = c::process();
        let closes_early = config.settings.durability == Durability::Node;
        if closes_early {
            File::open(name).iter().for_each(forebay_spool::await_closed);
        }
        if wishes.reads || wishes.writes {
            process.local(config)?.map_or(Ok(()), |local| local.recover(name, is_writable || closes_early))?;
            if config.settings.tier == Some(Tier::Gpu) {
                process.daemon(config, "/".as_ref())?;
            }
        }
        Ok(())
    }

    pub fn new(native: Native, name: &Path, config: Arc<Config>, wishes: Wishes) -> Result<Self> {
        let (process, name, is_ruled_out) = (c::process(), name.into(), native.is_followed());
        let mut file =
            Self { native, name, config, process, origin: None, reading: Reading::Off, writer: None, is_ruled_out };
        match file.turn_on(wishes) {
            Ok(()) => Ok(file),
            Err(error) => file.close().and(Err(error)),
        }
    }

    /// Starts caching, where that is safe and would help. In a parallel file it is collective.
    pub fn turn_on(&mut self, wishes: Wishes) -> Result<()> {
        self.follow_fork();
        let (is_writable, is_parallel) = (self.native.is_writable(), self.native.is_parallel());
        // Other ranks' writes would not show in our blocks.
        let reads = wishes.reads && !(is_writable && is_parallel) && matches!(self.reading, Reading::Off);
        let writes = wishes.writes && is_writable && !self.writer.as_ref().is_some_and(|writer| writer.is_on);
        if self.is_ruled_out || !(reads || writes) {
            return Ok(());
        }
        let local = self.process.local(&self.config).and_then(|local| {
            if let (Some(local), None) = (&local, &self.origin) {
                self.origin = self.find_origin(local)?;
            }
            Ok(local.filter(|_| self.origin.is_some()))
        });
        // Ranks that cache make other collective calls than ranks that do not.
        self.is_ruled_out = !self.native.all(matches!(local, Ok(Some(_))))?;
        let Some(local) = local?.filter(|_| !self.is_ruled_out) else { return Ok(()) };
        if reads {
            self.reading = Reading::Wanted;
        }
        if writes && self.writer.is_none() {
            self.writer = self.start_writer(&local)?;
        }
        self.writer.iter_mut().for_each(|writer| writer.is_on |= writes);
        Ok(())
    }

    fn find_origin(&self, local: &Local) -> Result<Option<Origin>> {
        let file = match self.native.descriptor() {
            Some(descriptor) => descriptor?,
            None => {
                let open = |path: &Path| File::options().read(true).write(self.native.is_writable()).open(path);
                // MPI lets a name start with a kind of file system, and knows some that have no paths.
                let bare = self.name.to_str().and_then(|name| name.split_once(':')).map(|(_, path)| Path::new(path));
                match open(bare.filter(|_| !self.name.exists()).unwrap_or(&self.name)) {
                    Err(error) if error.kind() == std::io::ErrorKind::NotFound && bare.is_some() => return Ok(None),
                    file => file.with_context(|| format!("cannot open {}", self.name.display()))?,
                }
            }
        };
        let (path, found) = (path_through(&file).read_link().context("the cache needs /proc")?, file.metadata()?);
        let place = self.process.place(&file, &path)?;
        let is_on_tier = found.dev() == local.device && self.config.settings.tier != Some(Tier::Gpu);
        let reason = match () {
            () if place.is_forebay => "Forebay's mount caches it",
            () if place.kind.medium == Medium::Memory || is_on_tier => "the cache would be no faster",
            () if !found.is_file() => "it is no ordinary file",
            () => return Ok(Some(Origin { file: Arc::new(file), place, path })),
        };
        self.remark(&format!("is used directly, since {reason}"));
        Ok(None)
    }

    fn start_writer(&self, local: &Local) -> Result<Option<Writer>> {
        let Some(origin) = &self.origin else { return Ok(None) };
        let mut claims = None;
        if self.native.rank_and_count()?.1 > 1 {
            claims = crate::ranks::claims(&self.native, origin, local)?;
            if claims.is_none() {
                if self.native.rank_and_count()?.0 == 0 {
                    let path = origin.path.display();
                    tracing::warn!("{path} is written directly: caching it needs fcntl locks that all nodes see");
                }
                return Ok(None);
            }
        }
        let options = Options {
            path: origin.path.clone(),
            bytes_max: self.config.write_buffer_bytes,
            returns_early: self.config.settings.durability == Durability::Node,
            claims,
        };
        let spool = Spool::new(origin.file.clone(), local.storage.tier.clone(), options)?;
        self.process.watch(spool.clone());
        self.remark(&format!("is written through {}", local.storage.directory.display()));
        Ok(Some(Writer { spool: Some(spool), origin: origin.file.clone(), end: self.native.length(), is_on: true }))
    }

    fn remark(&self, text: &str) {
        let speaker = std::env::var("HDF5_CACHE_IO_NODE").ok().and_then(|rank| rank.parse().ok()).unwrap_or(0);
        if !self.native.is_parallel() || self.native.rank_and_count().is_ok_and(|(rank, _)| rank == speaker) {
            tracing::info!("{} {text}", self.name.display());
        }
    }

    /// In a forked child, lets go of what is the parent's without touching it.
    fn follow_fork(&mut self) {
        let process = c::process();
        if !std::ptr::eq(process, self.process) {
            self.process = process;
            std::mem::forget(self.writer.as_mut().and_then(|writer| writer.spool.take()));
            if matches!(self.reading, Reading::On(_)) {
                std::mem::forget(std::mem::replace(&mut self.reading, Reading::Wanted));
            }
        }
    }

    pub fn spool(&mut self) -> Option<&Spool> {
        self.follow_fork();
        self.writer.as_ref()?.spool.as_ref()
    }

    /// Whether any call goes another way than it would without the plugin.
    pub fn is_cached(&self) -> bool {
        self.writer.is_some() || !matches!(self.reading, Reading::Off)
    }

    /// Does `work` with the reader. The cache is only a cache, so after a failure there is none.
    fn with_reader<T>(&mut self, work: impl FnOnce(&mut Reader) -> Result<T>) -> Option<T> {
        self.follow_fork();
        let attempt = || {
            if let (Reading::Wanted, Some(origin)) = (&self.reading, &self.origin) {
                self.reading = Reading::GivenUp;
                let Some(daemon) = self.process.daemon(&self.config, &origin.place.root)? else { return Ok(None) };
                let blocks = self.process.local(&self.config)?.and_then(|local| local.blocks.clone());
                let reader = Reader::new(daemon, blocks, &origin.file, origin.path.strip_prefix(&origin.place.root)?)?;
                self.reading = Reading::On(Box::new(reader));
                self.remark("is read through the cache");
            }
            if let Reading::On(reader) = &mut self.reading { work(reader).map(Some) } else { Ok(None) }
        };
        attempt().unwrap_or_else(|error: anyhow::Error| {
            tracing::warn!("reading {} without the cache: {error:#}", self.name.display());
            self.reading = Reading::GivenUp;
            None
        })
    }

    pub fn read(&mut self, transfer: Transfer, extents: &mut [Extent<&mut [u8]>]) -> Result<()> {
        if self.with_reader(|reader| reader.read(extents)) == Some(true) {
            return Ok(());
        }
        match &self.writer {
            Some(writer) => writer.read(&self.native, transfer, extents),
            None if transfer.is_collective && self.is_cached() => {
                extents.iter_mut().try_for_each(|extent| self.native.read_alone(extent))
            }
            None => self.native.read(transfer, extents),
        }
    }

    pub fn prefetch(&mut self, ranges: Vec<Range<u64>>) {
        self.with_reader(|reader| reader.prefetch(ranges));
    }

    pub fn write(&mut self, transfer: Transfer, extents: &[Extent<&[u8]>]) -> Result<()> {
        self.stop_reading();
        match &mut self.writer {
            Some(writer) => writer.write(&self.native, transfer, extents),
            None => self.native.write(transfer, extents),
        }
    }

    /// The blocks are of the version that was opened.
    fn stop_reading(&mut self) {
        self.follow_fork();
        if !self.native.is_parallel() {
            self.reading = Reading::GivenUp;
        }
    }

    pub fn is_spooled(&self) -> bool {
        self.writer.is_some()
    }

    /// Prepares for a transfer whose extents only MPI knows.
    pub fn make_way(&mut self) -> Result<()> {
        Ok(self.spool().map_or(Ok(()), |spool| spool.make_way(EVERYTHING))?)
    }

    pub fn length(&self) -> u64 {
        self.writer.as_ref().filter(|_| !self.native.is_parallel()).map_or_else(|| self.native.length(), |it| it.end)
    }

    pub fn truncate(&mut self, transfer: Transfer, is_closing: bool) -> Result<()> {
        self.follow_fork();
        if self.native.allotted() != self.length() {
            self.stop_reading();
        }
        match &mut self.writer {
            Some(writer) => writer.truncate(&self.native, transfer, is_closing),
            None => self.native.truncate(transfer, is_closing),
        }
    }

    /// Does a flush's waiting before HDF5 writes a parallel file's metadata, which goes straight to the origin.
    ///
    /// A kill during the wait then finds the last flush whole.
    pub fn prepare_flush(&mut self) -> Result<()> {
        let waits = self.native.is_parallel() && self.config.settings.durability == Durability::Store;
        if waits { self.together(Spool::catch_up) } else { Ok(()) }
    }

    /// Does `work` on the spool, and in a parallel file waits until every rank has, even if it failed here.
    pub fn together(&mut self, work: impl FnOnce(&Spool) -> std::io::Result<()>) -> Result<()> {
        let Some(outcome) = self.spool().map(work) else { return Ok(()) };
        self.native.barrier().and(outcome.map_err(Into::into))
    }

    pub fn flush(&mut self, transfer: Transfer, is_closing: bool) -> Result<()> {
        // More is written after that flush, and the close covers both.
        let flushed = if is_closing { Ok(()) } else { self.together(Spool::flush) };
        if self.native.is_parallel() {
            let allotted = self.native.allotted();
            self.spool().inspect(|spool| spool.protect(allotted));
        }
        self.native.flush(transfer, is_closing).and(flushed)
    }

    /// Has writes go straight to the origin; `for_good` if something else will be using the file's bytes.
    pub fn stop_spooling(&mut self, for_good: bool) -> Result<()> {
        self.is_ruled_out |= for_good;
        if for_good && self.native.is_writable() {
            self.stop_reading();
        }
        self.writer.iter_mut().for_each(|writer| writer.is_on = false);
        Ok(self.spool().map_or(Ok(()), Spool::settle)?)
    }

    pub fn close(mut self) -> Result<()> {
        let closes_early = self.config.settings.durability == Durability::Node;
        let closed = self.together(|spool| spool.close(closes_early && c::process().will_wait_at_exit()));
        self.process.forget_done();
        self.native.close().and(closed)
    }
}
