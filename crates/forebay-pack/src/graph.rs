//! Packs text that holds JSON Graph Format (JGF) graphs.
//!
//! [`scan`] cuts the text into vertex and edge records, each a [`template`] plus the numbers lifted out of it, and
//! the *document* around them. [`tree`] hangs each vertex under the one that its path names and each edge under one
//! of its ends. A machine is then a walk in which nearly every step repeats an earlier one: [`walk`] codes which
//! template comes next, [`numbers`] its numbers, and [`order`] how the file's order follows from the tree. Each is a
//! prediction with an escape, so an odd record costs bytes but is never wrong.

mod describe;
mod habit;
mod numbers;
mod order;
mod record;
mod render;
mod scan;
mod select;
mod template;
mod tree;
mod walk;
mod words;

use std::io;

pub use describe::describe;
pub use scan::has_lists;
pub use select::select;

use self::scan::Scanner;
use self::template::{Role, Template};
use self::walk::Walk;
use crate::Order;
use crate::container::{Frame, Kind, put_varint, take_varint};
use crate::entropy::{Decoder, Encoder};
use crate::error::{Error, OrDamaged, Result, require};
use crate::stream::{Input, Output};

/// The most records and numbers that a decoder will hold for one graph. An encoder starts a new frame well before.
const CELLS_MAX: usize = 1 << 27;
/// The most ancestors that a vertex has.
const DEPTH_MAX: usize = 32;
/// The vertex above all others, which stands for nothing in the file.
const ROOT: u32 = 0;

/// One of a graph's two lists. The value marks its place in the document.
#[derive(Clone, Copy, PartialEq, Eq)]
enum List {
    Vertices = 1,
    Edges = 2,
}

/// A vertex or an edge.
#[derive(Clone, Copy, Default)]
struct Record {
    template: u32,
    /// The vertex that it hangs under.
    parent: u32,
    /// Where its numbers start in [`Graph::values`].
    values: u32,
}

#[derive(Default)]
struct Graph {
    /// Parents before children, starting with [`ROOT`].
    vertices: Vec<Record>,
    /// In the order of the vertices that they hang under.
    edges: Vec<Record>,
    values: Vec<u64>,
    /// The vertices in the file's order, then the implied ones.
    listed_vertices: Vec<u32>,
    /// The edges in the file's order.
    listed_edges: Vec<u32>,
}

/// A graph together with the templates that its records name.
#[derive(Clone, Copy)]
struct View<'a> {
    graph: &'a Graph,
    templates: &'a [Template],
}

impl<'a> View<'a> {
    fn vertex(self, index: u32) -> Record {
        self.graph.vertices[index as usize]
    }

    fn template(self, record: Record) -> &'a Template {
        &self.templates[record.template as usize]
    }

    fn values(self, record: Record) -> &'a [u64] {
        &self.graph.values[record.values as usize..][..self.template(record).value_count]
    }

    /// Whether the file has this vertex.
    fn is_written(self, vertex: u32) -> bool {
        vertex != ROOT && self.template(self.vertex(vertex)).role == Role::Vertex
    }

    /// The first number in a vertex's id, or 0.
    #[inline]
    fn id_number(self, vertex: u32) -> u64 {
        let record = self.vertex(vertex);
        let id = self.template(record).id.as_ref().filter(|_| vertex != ROOT);
        id.and_then(|id| self.values(record)[id.values.clone()].first().copied()).unwrap_or(0)
    }

    /// An edge's source and target.
    #[inline(always)]
    fn ends(self, edge: Record) -> [u32; 2] {
        let role = self.template(edge).role;
        let other = match role.names_other() {
            true => self.graph.listed_vertices[self.values(edge)[0] as usize],
            false => self.vertex(edge.parent).parent,
        };
        if matches!(role, Role::FromParent | Role::FromOther) { [other, edge.parent] } else { [edge.parent, other] }
    }

    /// The records of a list, in the file's order.
    fn listed(self, list: List) -> impl Iterator<Item = Record> {
        let (records, listed) = match list {
            List::Vertices => (&self.graph.vertices, &self.graph.listed_vertices),
            List::Edges => (&self.graph.edges, &self.graph.listed_edges),
        };
        let records = listed.iter().map(|&index| records[index as usize]);
        records.take_while(move |&record| self.template(record).role != Role::Implied)
    }
}

/// Packs text up to its end, a limit, or a byte that JSON cannot hold.
pub fn pack(input: &mut Input, order: Order) -> Result<Frame> {
    let mut scanner = Scanner::new(input);
    let mut walk = Walk::new(Encoder::new());
    while let Some(scanned) = scanner.next_graph()? {
        let graph = tree::build(scanned, &mut scanner.templates, order);
        let view = View { graph: &graph, templates: scanner.templates.as_slice() };
        walk.encode(view)?;
        order::encode(&mut walk.model, view);
    }
    let words = words::pack(&scanner.document, walk.introduced().map(|id| &scanner.templates[id]))?;

    let mut payload = Vec::new();
    put_varint(&mut payload, words.len() as u64);
    payload.extend(words);
    payload.extend(walk.model.coder.finish());
    let tally = match order {
        Order::Keep => input.tally().clone(),
        Order::Sort => {
            let mut sink = io::sink();
            let mut out = Output::new(&mut sink, u64::MAX);
            write_out(&payload, u64::MAX, &mut out)?;
            out.flush()?.clone()
        }
    };
    payload.extend(tally.checksum());
    Ok(Frame { kind: Kind::Graphs, size: tally.size, payload })
}

pub fn unpack(frame: &Frame, out: &mut Output) -> Result<()> {
    let (coded, checksum) = frame.payload.split_last_chunk().or_damaged()?;
    write_out(coded, frame.size, out)?;
    require(out.flush()?.checksum() == *checksum)
}

/// The text of a frame with its lists of vertices and edges left empty.
pub fn document(frame: &Frame) -> Result<Vec<u8>> {
    let mut document = Contents::of(frame)?.document;
    document.retain(|&byte| List::marked_by(byte).is_none());
    Ok(document)
}

fn write_out(coded: &[u8], size: u64, out: &mut Output) -> Result<()> {
    Contents::new(coded, size)?.visit(|part| match part {
        Part::Text(text) => out.write(text),
        Part::List { view, list, .. } => render::write_list(view, list, out),
    })
}

impl List {
    fn marked_by(byte: u8) -> Option<Self> {
        [Self::Vertices, Self::Edges].into_iter().find(|&list| list as u8 == byte)
    }
}

/// A frame, ready to decode.
struct Contents<'a> {
    document: Vec<u8>,
    templates: Vec<Template>,
    coded: &'a [u8],
    size: u64,
}

enum Part<'a> {
    Text(&'a [u8]),
    List { view: View<'a>, list: List, starts_graph: bool },
}

impl<'a> Contents<'a> {
    fn of(frame: &'a Frame) -> Result<Self> {
        Self::new(frame.payload.split_last_chunk::<4>().or_damaged()?.0, frame.size)
    }

    fn new(mut coded: &'a [u8], size: u64) -> Result<Self> {
        let length = take_varint(&mut coded)?.try_into().ok().or_damaged()?;
        let (document, templates) = words::unpack(coded.split_off(..length).or_damaged()?)?;
        Ok(Self { document, templates, coded, size })
    }

    /// Passes on the document's text and lists in order, decoding one graph at a time.
    fn visit(&self, mut visitor: impl FnMut(Part) -> Result<()>) -> Result<()> {
        let mut walk = Walk::new(Decoder::new(self.coded));
        // Every record and number stands for at least one byte.
        let mut cells_left = self.size;
        let (mut graph, mut unpaired) = (Graph::default(), None);
        for stretch in self.document.split_inclusive(|&byte| List::marked_by(byte).is_some()) {
            let list = stretch.last().copied().and_then(List::marked_by);
            visitor(Part::Text(&stretch[..stretch.len() - usize::from(list.is_some())]))?;
            let Some(list) = list else { break };

            let starts_graph = unpaired.take().is_none_or(|first| first == list);
            if starts_graph {
                unpaired = Some(list);
                drop(graph);
                graph = walk.decode(&self.templates, &mut cells_left)?;
                order::decode(&mut walk.model, &mut graph, &self.templates)?;
            }
            visitor(Part::List { view: View { graph: &graph, templates: &self.templates }, list, starts_graph })?;
        }
        Ok(())
    }

    /// Fails if a list goes on in the document, where an answer would miss the rest of it.
    fn each_graph(&self, mut visitor: impl FnMut(View) -> Result<()>) -> Result<()> {
        let mut after_lists = self.document.split(|&byte| List::marked_by(byte).is_some()).skip(1);
        if !after_lists.all(|text| matches!(text.trim_ascii_start().first(), Some(b']' | b'}'))) {
            return Err(Error::Unsuitable(
                "has a vertex or edge that is malformed or over 32 KiB; it can only be unpacked whole".into(),
            ));
        }
        self.visit(|part| if let Part::List { view, starts_graph: true, .. } = part { visitor(view) } else { Ok(()) })
    }
}
