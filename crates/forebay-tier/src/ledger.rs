//! The file through which the processes that share a tier agree on what it holds.
//!
//! Each appends its changes under a lock, having first read the others'. The ledger is never synced: one that is
//! missing, damaged or from an earlier boot is rebuilt from the files themselves.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use twox_hash::XxHash3_64;

use crate::ObjectId;
use crate::directory::private_file;
use crate::index::{Change, Contents, SegmentId};

const RECORD_BYTES: usize = 40;

/// What has happened since this process last looked.
pub(crate) enum News {
    Changes(Vec<Change>),
    /// The ledger was replaced, and this is all of the new one.
    Restart(Vec<Change>),
    /// The ledger cannot be trusted, and must be rewritten.
    Lost,
}

pub(crate) struct Ledger {
    directory: PathBuf,
    boot: u64,
    /// Locking the directory itself leaves no lock file for a cleaner to delete.
    lock: File,
    file: Option<File>,
    read_bytes: u64,
}

impl Ledger {
    pub fn new(directory: &Path, boot: u64) -> io::Result<Self> {
        Ok(Self { directory: directory.into(), boot, lock: File::open(directory)?, file: None, read_bytes: 0 })
    }

    pub fn records(&self) -> usize {
        self.read_bytes as usize / RECORD_BYTES
    }

    /// Whether [`Ledger::lock`] would bring nothing new.
    pub fn is_current(&self) -> bool {
        self.size_if_linked() == Some(self.read_bytes)
    }

    pub fn lock(&mut self) -> io::Result<News> {
        self.lock.lock()?;
        if let Some(size) = self.size_if_linked().filter(|size| *size >= self.read_bytes) {
            return Ok(self.read_up_to(size).map_or(News::Lost, News::Changes));
        }
        if self.lock.metadata()?.nlink() == 0 {
            crate::directory::make_private(&self.directory)?;
            self.lock = File::open(&self.directory)?;
            self.lock.lock()?;
        }
        self.file = File::options().read(true).write(true).open(self.directory.join("ledger")).ok();
        self.read_bytes = 0;
        let changes = self.size_if_linked().filter(|size| *size > 0).and_then(|size| self.read_up_to(size));
        Ok(changes.map_or(News::Lost, News::Restart))
    }

    pub fn unlock(&self) {
        // It fails only on a bad descriptor, which holds no lock.
        let _ = self.lock.unlock();
    }

    pub fn append(&mut self, changes: &[Change]) -> io::Result<()> {
        let bytes = self.encode(changes);
        self.file.as_ref().ok_or(io::ErrorKind::NotFound)?.write_all_at(&bytes, self.read_bytes)?;
        self.read_bytes += bytes.len() as u64;
        Ok(())
    }

    pub fn rewrite(&mut self, changes: &[Change]) -> io::Result<()> {
        // A first record that changes nothing tells an empty tier's ledger from a truncated one.
        let bytes = [self.encode(&[Change::Pin(ObjectId([0, 0]), 0)]), self.encode(changes)].concat();
        let draft = self.directory.join("ledger.new");
        let mut file = private_file().truncate(true).open(&draft)?;
        file.write_all(&bytes)?;
        fs::rename(draft, self.directory.join("ledger"))?;
        (self.file, self.read_bytes) = (Some(file), bytes.len() as u64);
        Ok(())
    }

    fn size_if_linked(&self) -> Option<u64> {
        self.file.as_ref()?.metadata().ok().filter(|metadata| metadata.nlink() > 0).map(|metadata| metadata.len())
    }

    fn read_up_to(&mut self, size: u64) -> Option<Vec<Change>> {
        let mut changes = Vec::new();
        while self.read_bytes < size {
            let mut bytes = vec![0; (size - self.read_bytes).min(RECORD_BYTES as u64 * 4096) as usize];
            self.file.as_ref()?.read_exact_at(&mut bytes, self.read_bytes).ok()?;
            for record in bytes.chunks(RECORD_BYTES) {
                changes.push(self.decode(record)?);
            }
            self.read_bytes += bytes.len() as u64;
        }
        Some(changes)
    }

    /// A record is five little-endian words: the object (two), kind and segment, a value, and a checksum.
    fn encode(&self, changes: &[Change]) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(changes.len() * RECORD_BYTES);
        for change in changes {
            let (kind, id, value) = match *change {
                Change::Hold(id, Contents { charged, present, bytes }) => {
                    (1, id, u64::from(charged) << 40 | u64::from(present) << 32 | u64::from(bytes))
                }
                Change::Use(id, count) => (2, id, count.into()),
                Change::Drop(id) => (3, id, 0),
                Change::Pin(object, bytes) => (4, SegmentId { object, number: 0 }, bytes),
            };
            let start = bytes.len();
            let words = [id.object.0[0], id.object.0[1], kind << 32 | u64::from(id.number), value];
            bytes.extend(words.into_iter().flat_map(u64::to_le_bytes));
            bytes.extend(XxHash3_64::oneshot_with_seed(self.boot, &bytes[start..]).to_le_bytes());
        }
        bytes
    }

    fn decode(&self, record: &[u8]) -> Option<Change> {
        let words = <[[u8; 8]; 5]>::try_from(record.as_chunks().0).ok()?;
        let [high, low, tag, value, sum] = words.map(u64::from_le_bytes);
        if sum != XxHash3_64::oneshot_with_seed(self.boot, &record[..32]) {
            return None;
        }
        let id = SegmentId { object: ObjectId([high, low]), number: tag as u32 };
        let contents = Contents { charged: (value >> 40) as u8, present: (value >> 32) as u8, bytes: value as u32 };
        match tag >> 32 {
            1 => Some(Change::Hold(id, contents)),
            2 => Some(Change::Use(id, value as u32)),
            3 => Some(Change::Drop(id)),
            4 => Some(Change::Pin(id.object, value)),
            _ => None,
        }
    }
}
