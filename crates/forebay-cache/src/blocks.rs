//! How a file is cut into the units in which it is fetched and stored.

use std::ops::Range;
use std::path::Path;

use forebay_origin::Attr;

/// The usual size of a block, and a multiple of any other.
pub const BLOCK_BYTES: u64 = 1 << 20;
/// A program touches a few pages of each large library, and the rest would cross the one link that all nodes wait on.
/// A bucket has no such link, and there each request costs more than a whole block does.
const SHARED_CODE_BLOCK_BYTES: u64 = 64 << 10;
/// For a reader that takes a page here and there.
const PIECE_BYTES: u64 = 8 << 10;

/// Files up to this size are fetched whole. Larger ones take long enough to read that read-ahead within them serves.
pub(crate) const SMALL_BYTES_MAX: u64 = 4 << 20;
/// Blocks are numbered in 32 bits.
pub(crate) const FILE_BYTES_MAX: u64 = BLOCK_BYTES << 31;

/// The blocks of one file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Blocks {
    file_bytes: u64,
    block_bytes: u64,
}

impl Blocks {
    /// Blocks of the usual size.
    pub fn usual(attr: &Attr) -> Self {
        Self { file_bytes: attr.size, block_bytes: BLOCK_BYTES }
    }

    /// The blocks in which a job's nodes share a file.
    pub fn shared(path: &Path, attr: &Attr) -> Self {
        let sizes = BLOCK_BYTES + 1..SHARED_CODE_BLOCK_BYTES << 31;
        let is_fine = attr.ownership.is_some() && sizes.contains(&attr.size) && is_code(path);
        Self { file_bytes: attr.size, block_bytes: if is_fine { SHARED_CODE_BLOCK_BYTES } else { BLOCK_BYTES } }
    }

    pub(crate) fn pieces(attr: &Attr) -> Option<Self> {
        (attr.size < PIECE_BYTES << 31).then_some(Self { file_bytes: attr.size, block_bytes: PIECE_BYTES })
    }

    /// The bytes of a block. Past the last, there are none.
    pub fn span(&self, index: u32) -> Range<u64> {
        u64::from(index) * self.block_bytes..((u64::from(index) + 1) * self.block_bytes).min(self.file_bytes)
    }

    /// The blocks that hold any of `bytes`.
    pub fn covering(&self, bytes: Range<u64>) -> Range<u32> {
        (bytes.start / self.block_bytes) as u32..bytes.end.min(self.file_bytes).div_ceil(self.block_bytes) as u32
    }
}

pub(crate) fn is_code(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    let endings = name.split(|byte| *byte == b'.').skip(1);
    // A library's version follows its ending.
    matches!(endings.filter(|part| !part.iter().all(u8::is_ascii_digit)).last(), Some(b"py" | b"pyc" | b"so"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn code_is_known_by_its_last_ending_that_is_no_number() {
        let names = ["libm.so.6.1", "a.cpython-312.pyc", "ocean.so.1990.nc", "so"];
        assert_eq!(names.map(|name| super::is_code(name.as_ref())), [true, true, false, false]);
    }
}
