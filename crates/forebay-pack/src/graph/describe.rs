//! Shows a graph as one reference record for each template, and ranges for the numbers that vary.

use std::collections::BTreeMap;

use super::render::Renderer;
use super::template::Piece;
use super::{Contents, List, Record, View};
use crate::container::Frame;
use crate::error::Result;
use crate::json::minify;
use crate::ranges::Ranges;
use crate::slots::Slot;
use crate::stream::Output;

pub fn describe(frame: &Frame, out: &mut Output) -> Result<()> {
    Contents::of(frame)?.each_graph(|view| {
        for (list, one, many) in [(List::Vertices, "vertex", "vertices"), (List::Edges, "edge", "edges")] {
            let mut by_template: BTreeMap<u32, Vec<Record>> = BTreeMap::new();
            view.listed(list).for_each(|record| by_template.entry(record.template).or_default().push(record));
            let mut renderer = Renderer::new(view, list);
            for records in by_template.values() {
                let mut reference = Vec::new();
                renderer.record(records[0], &mut reference);
                let count = records.len();
                let heading = if count == 1 { format!("1 {one}: ") } else { format!("{count} {many} like ") };
                out.buffer.extend([heading.as_bytes(), &minify(&reference), b"\n"].concat());
                write_differences(view, records, &mut out.buffer);
                out.spill()?;
            }
        }
        Ok(())
    })
}

/// Writes a line for each number that is not the same in all of `records`.
fn write_differences(view: View, records: &[Record], out: &mut Vec<u8>) {
    let mut line = |key: &[u8], prefix: &[u8], ranges: Ranges| {
        if ranges.varies() {
            out.extend([b"  ", key, b" ", prefix, ranges.to_string().as_bytes(), b"\n"].concat());
        }
    };
    let template = view.template(records[0]);
    let mut keys = template.keys().into_iter().enumerate().skip(template.role.names_other().into());
    let mut word: &[u8] = b"";
    for piece in &template.pieces {
        match piece {
            Piece::Text(text) => word = text.rsplit(|byte| b"\"/:, \t\n".contains(byte)).next().unwrap_or_default(),
            Piece::Number(slot) => {
                let (index, key) = keys.next().expect("a key for each number");
                let values = records.iter().map(|&record| view.values(record)[index]);
                line(key, std::mem::take(&mut word), Ranges::new(values, *slot));
            }
            Piece::Source | Piece::Target => {
                let (key, end) = if matches!(piece, Piece::Source) { (b"source", 0) } else { (b"target", 1) };
                let ids = records.iter().map(|&edge| view.id_number(view.ends(edge)[end]));
                line(key, b"", Ranges::new(ids, Slot::Decimal));
            }
            Piece::Directory | Piece::Id => {}
        }
    }
}
