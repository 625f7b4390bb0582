//! Writes and reads blocks past the page cache, for as long as the disk keeps up.
//!
//! The kernel already holds what a reader was given. A second copy would halve the memory that caches files, and
//! finding pages for it costs more than all else that is done to a block.

use std::fs::File;
use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::fs::{OFlags, fcntl_setfl};

use crate::BLOCK_BYTES_MAX;

const ALIGNMENT: usize = 4096;
/// For less, the wait for the disk outweighs the pages.
const BYTES_MIN: usize = 512 << 10;
/// Further transfers, and those soon after a slow one, are left to the page cache, which absorbs a burst.
const TRANSFERS_MAX: usize = 8;
const SLOW_TRANSFER: Duration = Duration::from_millis(50);
const PAUSE: Duration = Duration::from_secs(2);

pub(super) struct Uncached(Mutex<State>);

struct State {
    /// One for each transfer that may begin.
    buffers: Vec<Vec<u8>>,
    paused_until: Instant,
}

impl Uncached {
    pub fn new() -> Self {
        Self(Mutex::new(State { buffers: vec![Vec::new(); TRANSFERS_MAX], paused_until: Instant::now() }))
    }

    /// Writes `bytes`, and zeros up to a whole page. False if they are still to be written the usual way.
    pub fn write(&self, file: &File, bytes: &[IoSlice<'_>], offset: u64) -> bool {
        let length = bytes.iter().map(|slice| slice.len()).sum();
        self.transfer(length, |pages| {
            let mut rest = &mut *pages;
            let is_copied = bytes.iter().all(|slice| rest.write_all(slice).is_ok());
            rest.fill(0);
            let is_written =
                is_copied && fcntl_setfl(file, OFlags::DIRECT).is_ok() && file.write_all_at(pages, offset).is_ok();
            let _ = fcntl_setfl(file, OFlags::empty());
            is_written
        })
    }

    /// Fills `buffers`. False if they are still to be read the usual way.
    pub fn read(&self, path: &Path, buffers: &mut [IoSliceMut<'_>], offset: u64) -> bool {
        let length = buffers.iter().map(|buffer| buffer.len()).sum();
        self.transfer(length, |pages| {
            let file = File::options().read(true).custom_flags(OFlags::DIRECT.bits() as _).open(path);
            file.and_then(|file| file.read_at(pages, offset)).is_ok_and(|count| count >= length)
                && (&*pages).read_vectored(buffers).is_ok()
        })
    }

    /// Gives `work` aligned pages for `length` bytes, unless the page cache is the better way for now.
    fn transfer(&self, length: usize, work: impl FnOnce(&mut [u8]) -> bool) -> bool {
        let (began, mut state) = (Instant::now(), self.0.lock());
        let is_due = (BYTES_MIN..=BLOCK_BYTES_MAX).contains(&length) && began >= state.paused_until;
        let Some(mut buffer) = state.buffers.pop_if(|_| is_due) else { return false };
        drop(state);

        buffer.resize(BLOCK_BYTES_MAX + ALIGNMENT, 0);
        let start = buffer.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        let is_done = work(&mut buffer[start..][..length.next_multiple_of(ALIGNMENT)]);

        let mut state = self.0.lock();
        state.buffers.push(buffer);
        if !is_done || began.elapsed() > SLOW_TRANSFER {
            state.paused_until = Instant::now() + PAUSE;
        }
        is_done
    }
}
