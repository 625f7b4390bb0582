//! The files that hold a directory tier's blocks.

use std::collections::{HashMap, VecDeque};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::SeekFrom;

use super::books::cost;
use super::{make_private, private_file};
use crate::index::{Change, Contents, SEGMENT_BLOCKS, SegmentId};
use crate::{BLOCK_BYTES_MAX, BlockId};

/// Descriptors kept for reuse: well inside the usual limit of 1,024 a process.
const OPEN_FILES_MAX: usize = 256;

pub(super) fn block_offset(block: BlockId) -> u64 {
    u64::from(block.index % SEGMENT_BLOCKS) * BLOCK_BYTES_MAX as u64
}

pub(crate) struct SegmentFiles {
    directory: PathBuf,
    open: Mutex<OpenFiles>,
}

#[derive(Default)]
struct OpenFiles {
    files: HashMap<SegmentId, Arc<File>>,
    oldest_first: VecDeque<SegmentId>,
}

impl SegmentFiles {
    pub fn new(directory: PathBuf) -> Self {
        Self { directory, open: Mutex::default() }
    }

    pub fn create(&self, id: SegmentId) -> io::Result<File> {
        let path = self.path(id);
        private_file().open(&path).or_else(|_| {
            make_private(path.parent().unwrap_or(&self.directory))?;
            private_file().open(&path)
        })
    }

    pub fn open(&self, id: SegmentId, keep: bool) -> io::Result<Arc<File>> {
        if let Some(file) = self.open.lock().files.get(&id) {
            return Ok(file.clone());
        }
        let file = Arc::new(File::open(self.path(id))?);
        if keep {
            let mut open = self.open.lock();
            open.files.insert(id, file.clone());
            open.oldest_first.push_back(id);
            if open.oldest_first.len() > OPEN_FILES_MAX
                && let Some(oldest) = open.oldest_first.pop_front()
            {
                open.files.remove(&oldest);
            }
        }
        Ok(file)
    }

    pub fn close(&self, id: SegmentId) {
        self.open.lock().files.remove(&id);
    }

    pub fn close_all(&self) {
        *self.open.lock() = OpenFiles::default();
    }

    pub fn remove(&self, id: SegmentId) -> io::Result<()> {
        self.close(id);
        let path = self.path(id);
        // Emptied first, or another process's open descriptor would hold on to the space.
        match File::options().write(true).truncate(true).open(&path).and_then(|_| fs::remove_file(&path)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            result => result,
        }
    }

    /// What the files hold, oldest first. A block that only seems to be there fails its checksums when it is read.
    pub fn survey(&self) -> Vec<Change> {
        let folders = fs::read_dir(&self.directory).into_iter().flatten().flatten();
        let entries = folders.flat_map(|folder| fs::read_dir(folder.path()).into_iter().flatten().flatten());
        let mut found: Vec<_> = entries.filter_map(|entry| Self::inspect(&entry)).collect();
        found.sort_unstable_by_key(|(modified, _)| *modified);
        found.into_iter().map(|(_, change)| change).collect()
    }

    fn inspect(entry: &fs::DirEntry) -> Option<(i64, Change)> {
        let name = entry.file_name();
        let (object, number) = name.to_str()?.split_once('.')?;
        let id = SegmentId { object: object.parse().ok()?, number: number.parse().ok()? };
        let metadata = entry.metadata().ok()?;
        let mut contents = Contents::default();
        let file = (metadata.len() > BLOCK_BYTES_MAX as u64).then(|| File::open(entry.path()).ok()).flatten();
        for index in 0..SEGMENT_BLOCKS {
            let offset = block_offset(BlockId { object: id.object, index });
            let in_hole = |file| rustix::fs::seek(file, SeekFrom::Data(offset)) != Ok(offset);
            if offset < metadata.len() && !file.as_ref().is_some_and(in_hole) {
                contents.present |= 1 << index;
                contents.bytes += cost((metadata.len() - offset).min(BLOCK_BYTES_MAX as u64) as usize);
            }
        }
        // Small blocks leave holes.
        let allocated = metadata.blocks() * 512 + u64::from(contents.present.count_ones() * cost(0));
        contents.bytes = u64::from(contents.bytes).min(allocated) as u32;
        Some((metadata.mtime(), Change::Hold(id, Contents { charged: contents.present, ..contents })))
    }

    pub fn path(&self, id: SegmentId) -> PathBuf {
        self.directory.join(format!("{:x}/{}.{}", id.object.0[0] >> 60, id.object, id.number))
    }
}
