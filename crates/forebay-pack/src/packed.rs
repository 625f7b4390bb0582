//! Answers questions about a packed file without unpacking it.

use std::fmt;
use std::io::{Read, Write};

use crate::container::{Frame, Kind, Reader};
use crate::error::{Error, Result};
use crate::json::{minify, without_bom};
use crate::resource_set::ResourceSet;
use crate::stream::{Input, Output};
use crate::{Order, Table, graph, pack, unpack};

/// The most that is unpacked into memory from a file that was not packed by its structure.
const PLAIN_SIZE_MAX: u64 = 256 << 20;

/// A part of a job or machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Query<'a> {
    /// An MPI rank in a process table; a broker rank in a graph or resource set.
    Rank(u32),
    /// A host name.
    Host(&'a str),
}

impl fmt::Display for Query<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Rank(rank) => write!(f, "rank {rank}"),
            Self::Host(host) => write!(f, "host {host:?}"),
        }
    }
}

/// A packed file that has been read and checked.
pub struct Packed(Content);

enum Content {
    Table(Table),
    /// Text, with any graphs that it holds.
    Graphs(Frame),
}

impl Packed {
    /// Reads a packed file, refusing one that would unpack to more than `size_max` bytes.
    pub fn read(mut input: impl Read, size_max: u64) -> Result<Self> {
        let mut reader = Reader::new(&mut input, size_max)?;
        let mut plain = Vec::new();
        reader.plain_size_max = PLAIN_SIZE_MAX;
        if let Some(frame) = reader.next(&mut plain)? {
            if reader.ended && frame.kind == Kind::Graphs {
                return Self::from_graphs(frame);
            }
            if reader.ended
                && let Some(table) = Table::from_frame(&frame)?
            {
                return Ok(Self(Content::Table(table)));
            }
            reader.lower_limit(PLAIN_SIZE_MAX)?;
            unpack::expand(&frame, &mut plain)?;
            unpack::unpack_rest(&mut reader, &mut plain)?;
        }

        // Tiny, unordered or oddly spelled inputs are stored as plain bytes.
        if is_array(&plain) && !graph::has_lists(&plain) {
            return Ok(Self(Content::Table(Table::from_rows(&plain)?)));
        }
        let mut bytes = &plain[..];
        let mut input = Input::new(&mut bytes);
        let frame = pack::structured(Kind::Graphs, &mut input, Order::Keep)?;
        if input.at_end()? { Ok(Self(Content::Graphs(frame))) } else { Err(unknown_content()) }
    }

    fn from_graphs(frame: Frame) -> Result<Self> {
        let document = graph::document(&frame)?;
        let is_table = is_array(&document) && document.len() as u64 == frame.size;
        Ok(Self(if is_table { Content::Table(Table::from_rows(&document)?) } else { Content::Graphs(frame) }))
    }

    /// The process table that the file holds.
    pub fn into_table(self) -> Result<Table> {
        match self.0 {
            Content::Table(table) => Ok(table),
            Content::Graphs(_) => Err(Error::Unsuitable("not a process table, which is a JSON array of rows".into())),
        }
    }

    /// What the file says of one rank or host, as JSON on one line.
    ///
    /// A process table gives the row of a rank, or an array of the rows of a host. A graph gives `{"graph": …}` with
    /// the matching vertices and all below them. A resource set gives `rank`, `hostname`, `children` and `properties`,
    /// and `graph` too if it has one.
    pub fn query(&self, query: Query) -> Result<Vec<u8>> {
        let answer = match &self.0 {
            Content::Table(table) => table.select(query),
            Content::Graphs(frame) => select_resources(frame, query)?,
        };
        answer.ok_or_else(|| Error::NotFound(query.to_string()))
    }

    /// Writes the file's references and ranges, for people to read.
    pub fn write_ranges(&self, mut output: impl Write) -> Result<()> {
        let mut out = Output::new(&mut output, u64::MAX);
        match &self.0 {
            Content::Table(table) => table.describe(&mut out)?,
            Content::Graphs(frame) => {
                out.buffer.extend(resource_set(frame)?.iter().flat_map(|set| set.describe().into_bytes()));
                graph::describe(frame, &mut out)?;
            }
        }
        out.flush().map(drop)
    }
}

fn is_array(json: &[u8]) -> bool {
    without_bom(json).trim_ascii_start().starts_with(b"[")
}

fn unknown_content() -> Error {
    Error::Unsuitable("holds no graph, resource set or process table; it can only be unpacked whole".into())
}

/// The resource set in a frame, if there is one. There must be that or a graph.
fn resource_set(frame: &Frame) -> Result<Option<ResourceSet>> {
    let document = graph::document(frame)?;
    let set = ResourceSet::parse(&document)?;
    if set.is_some() || (document.len() as u64) < frame.size { Ok(set) } else { Err(unknown_content()) }
}

fn select_resources(frame: &Frame, query: Query) -> Result<Option<Vec<u8>>> {
    let summary = resource_set(frame)?.map(|set| set.select(query)).transpose()?.flatten();
    let mut graph = graph::select(frame, query)?;
    // A graph need not give ranks, but its resource set knows their hosts.
    if let (None, Some(host)) = (&graph, summary.as_ref().and_then(|summary| summary["hostname"].as_str())) {
        graph = graph::select(frame, Query::Host(host))?;
    }

    let summary = summary.map(|summary| summary.to_string());
    let summary_members = summary.as_ref().map(|object| object.as_bytes()[1..object.len() - 1].to_vec());
    let graph_member = graph.map(|graph| [b"\"graph\":", &minify(&graph)[..]].concat());
    let members: Vec<_> = summary_members.into_iter().chain(graph_member).collect();
    Ok((!members.is_empty()).then(|| [b"{", &members.join(&b',')[..], b"}"].concat()))
}
