//! Writes and copies that leave holes where there are only zeros.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::io::Errno;

/// Shorter runs of zeros are written out.
const BLOCK_SIZE: usize = 64 << 10;
static ZEROS: [u8; BLOCK_SIZE] = [0; BLOCK_SIZE];

/// The file may end before the zeros that this skips, so set its length afterwards.
pub(super) fn write(file: &File, mut offset: u64, content: &[u8]) -> io::Result<()> {
    let is_zero = |block: &[u8]| block == &ZEROS[..block.len()];
    let mut rest = content;
    while let Some(first) = rest.chunks(BLOCK_SIZE).next() {
        let is_hole = is_zero(first);
        let length = rest.chunks(BLOCK_SIZE).take_while(|block| is_zero(block) == is_hole).map(<[u8]>::len).sum();
        let (run, after) = rest.split_at(length);
        match is_hole {
            true => clear(file, offset..offset + length as u64)?,
            false => file.write_all_at(run, offset)?,
        }
        (offset, rest) = (offset + length as u64, after);
    }
    Ok(())
}

/// Zeroes what an earlier try at the same part left in `range`.
fn clear(file: &File, range: Range<u64>) -> io::Result<()> {
    let mut block = vec![0; BLOCK_SIZE];
    let mut offset = range.start;
    while let Some(data) = next_data(file, offset..range.end)? {
        let wanted = (data.end - data.start).min(BLOCK_SIZE as u64) as usize;
        let length = file.read_at(&mut block[..wanted], data.start)?;
        if length == 0 {
            break;
        } else if block[..length] != ZEROS[..length] {
            file.write_all_at(&ZEROS[..length], data.start)?;
        }
        offset = data.start + length as u64;
    }
    Ok(())
}

/// The first stretch within `range` that is not known to be a hole.
fn next_data(file: &File, range: Range<u64>) -> io::Result<Option<Range<u64>>> {
    use rustix::fs::{SeekFrom, seek};
    let data = match seek(file, SeekFrom::Data(range.start)) {
        Ok(start) => {
            start..seek(file, SeekFrom::Hole(start)).unwrap_or(u64::MAX).clamp(start + 1, u64::MAX).min(range.end)
        }
        Err(Errno::NXIO) => return Ok(None),
        Err(Errno::INVAL | Errno::NOTSUP) => range,
        Err(errno) => return Err(errno.into()),
    };
    Ok(Some(data).filter(|data| !data.is_empty()))
}

/// Copies `range` of `source` to `offset` in `target`, inside the file server if it can do that.
pub(super) fn copy(mut source: &File, range: Range<u64>, mut target: &File, offset: u64) -> io::Result<()> {
    let moved = |position: u64| position - range.start + offset;
    let mut done = range.start;
    while let Some(data) = next_data(source, done..range.end)? {
        clear(target, moved(done)..moved(data.start))?;
        source.seek(SeekFrom::Start(data.start))?;
        target.seek(SeekFrom::Start(moved(data.start)))?;
        if io::copy(&mut source.take(data.end - data.start), &mut target)? < data.end - data.start {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        done = data.end;
    }
    clear(target, moved(done)..moved(range.end))
}

/// Whether two files of `size` bytes are equal.
pub(super) fn is_same(one: &File, other: &File, size: u64) -> io::Result<bool> {
    let mut blocks = [one, other].map(|file| (file, vec![0; size.min(1 << 20) as usize]));
    for offset in (0..size).step_by(1 << 20) {
        for (file, block) in &mut blocks {
            block.truncate((size - offset) as usize);
            file.read_exact_at(block, offset)?;
        }
        if blocks[0].1 != blocks[1].1 {
            return Ok(false);
        }
    }
    Ok(true)
}
