//! Turns records back into their text.

use super::template::{Literal, Piece};
use super::{List, ROOT, Record, View};
use crate::error::Result;
use crate::stream::Output;

/// Writes the records of a list with their separators between them.
pub fn write_list(view: View, list: List, out: &mut Output) -> Result<()> {
    let mut renderer = Renderer::new(view, list);
    let mut separator = &Literal::new(b"");
    for record in view.listed(list) {
        separator.append_to(&mut out.buffer);
        renderer.record(record, &mut out.buffer);
        separator = &view.template(record).separator;
        out.spill()?;
    }
    Ok(())
}

pub struct Renderer<'a> {
    view: View<'a>,
    /// The vertex whose path was needed last, and that path. Siblings tend to be listed together.
    directory: (u32, Vec<u8>),
    /// For edges, the id of each vertex padded with zeros, or 0 if it does not fit.
    ids: Vec<u64>,
}

impl<'a> Renderer<'a> {
    pub fn new(view: View<'a>, list: List) -> Self {
        let mut text = Vec::new();
        let short_id = |vertex| {
            text.clear();
            view.write_id(vertex, &mut text);
            if text.len() <= 8 { text.iter().rev().fold(0, |id, &byte| id << 8 | u64::from(byte)) } else { 0 }
        };
        let needed = if list == List::Edges { view.graph.vertices.len() as u32 } else { 0 };
        Self { view, directory: (ROOT, Vec::new()), ids: (0..needed).map(short_id).collect() }
    }

    #[inline(always)]
    pub fn record(&mut self, record: Record, out: &mut Vec<u8>) {
        let (view, template) = (self.view, self.view.template(record));
        let mut values = view.values(record)[template.role.names_other().into()..].iter();
        let [source, target] = if template.role.is_edge() { view.ends(record) } else { [ROOT; 2] };
        for piece in &template.pieces {
            match piece {
                Piece::Text(text) => text.append_to(out),
                Piece::Number(slot) => slot.write(*values.next().expect("a value for each slot"), out),
                Piece::Id => {}
                Piece::Source => self.id(source, out),
                Piece::Target => self.id(target, out),
                Piece::Directory => self.path(record.parent, out),
            }
        }
    }

    #[inline(always)]
    fn id(&self, vertex: u32, out: &mut Vec<u8>) {
        match self.ids[vertex as usize] {
            0 => self.view.write_id(vertex, out),
            id => {
                let end = out.len() + 8 - id.leading_zeros() as usize / 8;
                out.extend_from_slice(&id.to_le_bytes());
                out.truncate(end);
            }
        }
    }

    #[inline]
    fn path(&mut self, vertex: u32, out: &mut Vec<u8>) {
        let (last, path) = &mut self.directory;
        if *last != vertex {
            *last = vertex;
            path.clear();
            self.view.write_path(vertex, path);
        }
        out.extend_from_slice(path);
    }
}

impl View<'_> {
    #[inline]
    pub(super) fn write_id(self, vertex: u32, out: &mut Vec<u8>) {
        let record = self.vertex(vertex);
        if vertex != ROOT
            && let Some(id) = &self.template(record).id
        {
            id.write(self.values(record), out);
        }
    }

    /// Writes the last part of a vertex's path, with its slash.
    pub(super) fn write_name(self, record: Record, out: &mut Vec<u8>) {
        if let Some(name) = &self.template(record).name {
            name.write(self.values(record), out);
        }
    }

    fn write_path(self, vertex: u32, out: &mut Vec<u8>) {
        if vertex != ROOT {
            let record = self.vertex(vertex);
            self.write_path(record.parent, out);
            self.write_name(record, out);
        }
    }
}
