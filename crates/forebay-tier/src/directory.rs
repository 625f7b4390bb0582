//! A tier in a directory, on a local disk or on tmpfs.
//!
//! ```text
//! ledger                         what is held, for the other processes
//! blocks/X/OBJECT.SEGMENT        up to eight blocks, each at a fixed offset
//! vaults/ID.LABEL/NUMBER         pinned blobs
//! ```

mod books;
mod segment_files;
mod uncached;

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, IoSlice, IoSliceMut};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Once};

use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, FsWord};

pub(crate) use self::books::Books;
use self::segment_files::{SegmentFiles, block_offset};
use self::uncached::Uncached;
use crate::index::{Change, SEGMENT_BLOCKS, SegmentId, block_bit};
use crate::vault::DirectoryVault;
use crate::{BLOCK_BYTES_MAX, BlockId, Displace, Lifetime, Ranking, Tier, Usage, Vault};

const EXT4_MAGIC: FsWord = 0xEF53;
const ALLOCATED_BYTES_MIN: u64 = 256 << 10;

/// A [`Tier`] in a directory that only its owner can enter.
pub struct DirectoryTier {
    root: PathBuf,
    boot: u64,
    books: Arc<Mutex<Books>>,
    files: Arc<SegmentFiles>,
    uncached: Uncached,
    complaint: Once,
}

impl DirectoryTier {
    /// Opens the tier at `root`, making it if need be, and evicts what is over `capacity_bytes`.
    pub fn open(root: &Path, capacity_bytes: u64, ranking: Ranking) -> io::Result<Self> {
        make_private(root)?;
        let boot = twox_hash::XxHash3_64::oneshot(&fs::read("/proc/sys/kernel/random/boot_id")?);
        let files = Arc::new(SegmentFiles::new(root.join("blocks")));
        let books = Books::open(root, boot, capacity_bytes, ranking, files.clone())?;
        let (books, uncached) = (Arc::new(Mutex::new(books)), Uncached::new());
        let tier = Self { root: root.into(), boot, books, files, uncached, complaint: Once::new() };
        // Dropping a scratch vault removes it.
        drop(DirectoryVault::abandoned(root, boot, &tier.books, |lifetime| lifetime == Lifetime::Scratch)?);
        tier.trim().map(|()| tier)
    }

    /// Changes this process's budget. Nothing is evicted until it stores something, or [trims](Tier::trim).
    pub fn set_capacity(&self, capacity_bytes: u64) {
        self.books.lock().capacity_bytes = capacity_bytes;
    }

    fn abandoned(&self, is_wanted: impl Fn(Lifetime) -> bool) -> io::Result<Vec<Arc<dyn Vault>>> {
        let vaults = DirectoryVault::abandoned(&self.root, self.boot, &self.books, is_wanted)?;
        Ok(vaults.into_iter().map(|vault| Arc::new(vault) as _).collect())
    }

    fn try_put(&self, block: BlockId, bytes: &[IoSlice<'_>], displace: Displace, is_cold: bool) -> io::Result<bool> {
        let id = SegmentId::of(block);
        let size = bytes.iter().map(|slice| slice.len()).sum();
        assert!(size <= BLOCK_BYTES_MAX);
        // The file is made under the lock, or an eviction in between would leave it off the books.
        let file = self.books.lock().transaction(|books| match books.charge(block, size, displace)? {
            true => self.files.create(id).map(Some),
            false => Ok(None),
        })?;
        let Some(file) = file else { return Ok(false) };
        if !(is_cold && self.uncached.write(&file, bytes, block_offset(block))) {
            write_all_at(&file, bytes, block_offset(block))?;
        }
        self.books.lock().transaction(|books| {
            let still_ours = file.metadata()?.nlink() > 0;
            let Some(mut contents) = books.index.get(id).filter(|_| still_ours).map(|segment| segment.contents) else {
                return Ok(false);
            };
            contents.present |= block_bit(block);
            books.record(Change::Hold(id, contents));
            Ok(true)
        })
    }

    fn put_or_complain(&self, block: BlockId, bytes: &[IoSlice<'_>], displace: Displace, is_cold: bool) -> bool {
        self.try_put(block, bytes, displace, is_cold).unwrap_or_else(|error| {
            self.complaint.call_once(|| {
                tracing::warn!(
                    "cannot add to the cache in {}: {error}. Reads go on, from the origin; free some space or give \
                     another --cache-dir",
                    self.root.display()
                );
            });
            // On a full disk, this makes room for the next.
            let _ = self.books.lock().transaction(|books| books.evict(SegmentId::of(block)));
            false
        })
    }
}

impl Tier for DirectoryTier {
    fn put(&self, block: BlockId, bytes: &[IoSlice<'_>], displace: Displace) -> bool {
        self.put_or_complain(block, bytes, displace, false)
    }

    fn put_cold(&self, block: BlockId, bytes: &[IoSlice<'_>], displace: Displace) -> bool {
        self.put_or_complain(block, bytes, displace, true)
    }

    fn has_room(&self, bytes: u64, displace: Displace) -> bool {
        let books = self.books.lock();
        books.fits(bytes) || books.victim(displace, None).is_some()
    }

    fn contains(&self, block: BlockId) -> bool {
        self.books.lock().has(block)
    }

    fn read(&self, block: BlockId, offset: usize, buffer: &mut [u8]) -> bool {
        self.read_vectored(block, offset, &mut [IoSliceMut::new(buffer)])
    }

    fn read_vectored(&self, block: BlockId, offset: usize, buffers: &mut [IoSliceMut<'_>]) -> bool {
        if !self.books.lock().note_use(block, offset) {
            return false;
        }
        let offset = block_offset(block) + offset as u64;
        let alone = block.index == 0 && offset == 0 && !self.books.lock().index.has(BlockId { index: 1, ..block });
        let Ok(file) = self.files.open(SegmentId::of(block), !alone) else { return false };
        // A read of a local file stops short only at its end.
        let length = buffers.iter().map(|buffer| buffer.len()).sum();
        rustix::io::retry_on_intr(|| rustix::io::preadv(&*file, buffers, offset)) == Ok(length)
    }

    fn read_cold(&self, block: BlockId, buffers: &mut [IoSliceMut<'_>]) -> bool {
        match self.uncached.read(&self.files.path(SegmentId::of(block)), buffers, block_offset(block)) {
            true => self.books.lock().note_use(block, 0),
            false => self.read_vectored(block, 0, buffers),
        }
    }

    fn discard(&self, block: BlockId) {
        // Where even this fails, the next read finds the same damage and goes to the origin again.
        let _ = self.books.lock().transaction(|books| {
            let id = SegmentId::of(block);
            let Some(mut contents) = books.index.get(id).map(|segment| segment.contents) else { return Ok(()) };
            contents.present &= !block_bit(block);
            // The file that was read may be one that has been deleted or replaced.
            self.files.close(id);
            books.record(Change::Hold(id, contents));
            Ok(())
        });
    }

    fn leftovers_reused(&self) -> u64 {
        self.books.lock().leftovers_reused
    }

    fn usage(&self) -> Usage {
        self.books.lock().usage()
    }

    fn create_vault(&self, lifetime: Lifetime) -> io::Result<Arc<dyn Vault>> {
        Ok(Arc::new(DirectoryVault::create(&self.root, self.boot, &self.books, lifetime)?))
    }

    fn share_uses(&self) {
        // Only the order of eviction is at stake.
        let _ = self.books.lock().transaction(|_| Ok(()));
    }

    fn has_held_vault(&self, label: Option<u64>) -> bool {
        let is_wanted = |lifetime| lasts_with(label)(lifetime) || (label.is_none() && lifetime == Lifetime::Spool);
        self.books.lock().transaction(|_| Ok(crate::vault::any_held(&self.root, is_wanted))).unwrap_or(false)
    }

    fn abandoned_vaults(&self, label: Option<u64>) -> io::Result<Vec<Arc<dyn Vault>>> {
        self.abandoned(lasts_with(label))
    }

    fn trim(&self) -> io::Result<()> {
        self.books.lock().transaction(|books| books.make_room(0, Displace::Anything, None)).map(drop)
    }

    fn abandoned_spools(&self) -> io::Result<Vec<Arc<dyn Vault>>> {
        self.abandoned(|lifetime| lifetime == Lifetime::Spool)
    }
}

pub(crate) fn lasts_with(wanted: Option<u64>) -> impl Fn(Lifetime) -> bool {
    move |lifetime| matches!(lifetime, Lifetime::Lasting { label } if wanted.is_none_or(|wanted| wanted == label))
}

const _: () = assert!(SEGMENT_BLOCKS == u8::BITS, "a segment's blocks are the bits of a byte");

/// Makes sure that `directory` exists and is this user's alone.
pub(crate) fn make_private(directory: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    let metadata = fs::symlink_metadata(directory)?;
    if !metadata.is_dir() || metadata.uid() != rustix::process::geteuid().as_raw() {
        let message = format!("{} is a link or belongs to another user", directory.display());
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, message));
    }
    if metadata.mode() & 0o077 != 0 {
        fs::set_permissions(directory, fs::Permissions::from_mode(0o700))?;
    }
    Ok(())
}

pub(crate) fn private_file() -> OpenOptions {
    let mut options = File::options();
    options.read(true).write(true).create(true).mode(0o600);
    options
}

pub(crate) fn write_all_at(file: &File, bytes: &[IoSlice<'_>], mut offset: u64) -> io::Result<()> {
    // ext4 otherwise sets room aside page by page, which is a third of the cost of a large write.
    let length = bytes.iter().map(|slice| slice.len() as u64).sum();
    if length >= ALLOCATED_BYTES_MIN && rustix::fs::fstatfs(file).is_ok_and(|found| found.f_type == EXT4_MAGIC) {
        // Whatever stops this stops the write too.
        let _ = rustix::fs::fallocate(file, FallocateFlags::KEEP_SIZE, offset, length);
    }
    let mut bytes = bytes.to_vec();
    let mut left = &mut bytes[..];
    IoSlice::advance_slices(&mut left, 0);
    while !left.is_empty() {
        let written = rustix::io::retry_on_intr(|| rustix::io::pwritev(file, left, offset))?;
        IoSlice::advance_slices(&mut left, written);
        offset += written as u64;
    }
    Ok(())
}
