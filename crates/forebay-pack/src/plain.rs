//! Compresses bytes that have no structure known here, with zstd.
//!
//! A higher level is usually smaller than the default one, but on regular text it can be a third larger, and the start
//! of a file does not tell which. So several run, and the smallest is kept.

use std::io::{self, BufRead, Write};

use crate::error::{Error, Result};

const LEVELS: [i32; 3] = [3, 5, 9];
/// Once a level has made this much, the one ahead goes on alone and nothing more is held back.
const HELD_MAX: usize = 64 << 20;

pub fn compress(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut compressed = Vec::new();
    compress_stream(bytes, Some(bytes.len() as u64), |more| compressed.write_all(more).map_err(Error::Write))?;
    Ok(compressed)
}

/// Passes one zstd frame to `emit`, piece by piece.
pub fn compress_stream(
    mut input: impl BufRead,
    size: Option<u64>,
    mut emit: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let start = |level| {
        let mut encoder = zstd::Encoder::new(Vec::new(), level)?;
        encoder.include_checksum(true)?;
        encoder.set_pledged_src_size(size).map(|()| encoder)
    };
    let mut rivals = LEVELS.into_iter().map(start).collect::<io::Result<Vec<_>>>().map_err(Error::Write)?;
    loop {
        let chunk = input.fill_buf().map_err(Error::Read)?;
        if chunk.is_empty() {
            let frames = rivals.into_iter().map(zstd::Encoder::finish).collect::<io::Result<Vec<_>>>();
            return emit(&frames.map_err(Error::Write)?.into_iter().min_by_key(Vec::len).unwrap_or_default());
        }
        rivals.iter_mut().try_for_each(|rival| rival.write_all(chunk)).map_err(Error::Write)?;
        let length = chunk.len();
        input.consume(length);

        if rivals.iter().any(|rival| rival.get_ref().len() > HELD_MAX) {
            rivals.sort_by_key(|rival| rival.get_ref().len());
            rivals.truncate(1);
        }
        if let [winner] = &mut rivals[..] {
            emit(&std::mem::take(winner.get_mut()))?;
        }
    }
}
