//! Chooses how to pack an input, by trying each way on its start.

use std::io::{Read, Write};

use crate::container::{Frame, Kind, Writer};
use crate::error::Result;
use crate::stream::{Input, Tally};
use crate::{graph, plain, table};

/// How much of the input is tried. An input no longer than this never packs larger than zstd makes it.
const TRIAL_LENGTH: usize = 2 << 20;
/// The most that a frame of that length spends on its size and length.
const LENGTHS_COST: usize = 8;

/// Whether a graph's vertices and edges keep their order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Order {
    /// Unpacking gives the very same bytes.
    #[default]
    Keep,
    /// Unpacking gives the same graph, with vertices listed by id and edges by source.
    Sort,
}

enum Trial {
    Structured(Frame),
    Plain(Vec<u8>),
}

/// Packs any bytes. The input is read once and is never held whole.
pub fn pack(mut input: impl Read, mut output: impl Write, order: Order) -> Result<()> {
    let mut input = Input::new(&mut input);
    let mut writer = Writer::new(&mut output);
    loop {
        let start = input.peek(TRIAL_LENGTH)?;
        let whole = start.len() < TRIAL_LENGTH;
        let frame = match try_each_way(start, whole, order)? {
            Trial::Plain(compressed) if whole => return writer.zstd(|emit| emit(&compressed)),
            Trial::Plain(_) => return writer.zstd(|emit| plain::compress_stream(&mut input, None, emit)),
            Trial::Structured(frame) if whole => return writer.frame(&frame, true),
            Trial::Structured(frame) => structured(frame.kind, &mut input, order)?,
        };
        let last = input.at_end()?;
        writer.frame(&frame, last)?;
        if last {
            return Ok(());
        }
    }
}

fn try_each_way(start: &[u8], whole: bool, order: Order) -> Result<Trial> {
    let has_lists = graph::has_lists(start);
    let compressed = plain::compress(start)?;
    // The model of graphs also knows the words of a resource set, which pays on any short JSON.
    for kind in [Kind::Table].into_iter().chain((whole || has_lists).then_some(Kind::Graphs)) {
        let mut reader = start;
        let mut input = Input::new(&mut reader);
        let frame = structured(kind, &mut input, order)?;
        // A trial on part of an input stops at the record that was cut.
        let fits = if whole { !start.is_empty() && input.at_end()? } else { frame.size > start.len() as u64 / 2 };
        let must_sort = order == Order::Sort && has_lists;
        if fits && (frame.payload.len() + LENGTHS_COST <= compressed.len() || must_sort) {
            return Ok(Trial::Structured(frame));
        }
    }
    Ok(Trial::Plain(compressed))
}

/// Packs as much of `input` as has this kind of structure.
pub fn structured(kind: Kind, input: &mut Input, order: Order) -> Result<Frame> {
    *input.tally() = Tally::default();
    match kind {
        Kind::Graphs => graph::pack(input, order),
        Kind::Table => table::pack(input),
    }
}
