//! Gives back the bytes that were packed.

use std::io::{Read, Write};

use crate::container::{Frame, Kind, Reader};
use crate::error::{Result, require};
use crate::stream::Output;
use crate::{graph, table};

/// A limit for [`unpack`] that is far above any machine's graph: 64 GiB.
pub const DEFAULT_SIZE_MAX: u64 = 64 << 30;

/// Unpacks `input` as a stream, refusing to write more than `size_max` bytes.
///
/// After an error, what was written is not to be used.
pub fn unpack(mut input: impl Read, mut output: impl Write, size_max: u64) -> Result<()> {
    unpack_rest(&mut Reader::new(&mut input, size_max)?, &mut output)
}

pub(crate) fn unpack_rest(reader: &mut Reader, output: &mut dyn Write) -> Result<()> {
    while !reader.ended {
        if let Some(frame) = reader.next(output)? {
            expand(&frame, output)?;
        }
    }
    Ok(())
}

pub(crate) fn expand(frame: &Frame, output: &mut dyn Write) -> Result<()> {
    let mut out = Output::new(output, frame.size);
    match frame.kind {
        Kind::Graphs => graph::unpack(frame, &mut out)?,
        Kind::Table => table::unpack(frame, &mut out)?,
    }
    require(out.flush()?.size == frame.size)
}
