//! Process tables: for each rank of a job, its host, executable and process id.
//!
//! Rows are held grouped by host, with ranks and process ids as runs. That makes a job dealt out cyclically as small
//! as one in blocks, and lets tables be joined without writing their rows out.

mod codec;
mod flux;
mod layout;
mod series;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::io::Write;

use forebay_hostlist::Hostlist;
use indexmap::IndexMap;
use serde::Deserialize;

use self::layout::Layout;
use self::series::Series;
use crate::Query;
use crate::container::{Frame, Kind, Writer};
use crate::error::{Error, Result, require};
use crate::json::{quote, without_bom};
use crate::ranges::Ranges;
use crate::slots::Slot;
use crate::stream::{Input, Output};

/// The most rows in a table: several times the largest job yet run.
const ROWS_MAX: u64 = 1 << 27;
/// The most groups in a table, and the most bytes in all their names.
const GROUPS_MAX: usize = 1 << 22;
const NAME_BYTES_MAX: usize = 256 << 20;
/// The longest host name or executable, as in Flux.
const NAME_LENGTH_MAX: usize = 4095;

/// What the rows of a group share.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Origin {
    host: String,
    executable: String,
    /// The rank of the Flux broker on the host, if the table came from Flux.
    broker: Option<u32>,
}

/// Rows of one origin, in rank order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Group {
    origin: Origin,
    ranks: Series,
    pids: Series,
}

impl Group {
    fn rows(&self) -> impl Iterator<Item = (u32, u32)> {
        self.ranks.iter().zip(self.pids.iter())
    }
}

/// An MPIR process table, in which each rank occurs once.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Table {
    /// In order of their first ranks.
    groups: Vec<Group>,
}

impl Table {
    /// Joins tables. The result depends only on their rows, not on how they were divided or ordered.
    pub fn merge(parts: impl IntoIterator<Item = Self>) -> Result<Self> {
        let mut builder = Builder::default();
        for group in parts.into_iter().flat_map(|part| part.groups) {
            builder.count_rows(group.ranks.len())?;
            builder.pieces(&group.origin)?.push(group);
        }
        builder.finish()
    }

    /// Reads a JSON array of `{"mpi_rank", "pid", "hostname", "executable_name"}` objects, in any order.
    pub fn from_rows(json: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Row {
            mpi_rank: u32,
            pid: u32,
            hostname: String,
            executable_name: String,
        }
        let mut rows: Vec<Row> = serde_json::from_slice(without_bom(json))
            .map_err(|error| Error::Unsuitable(format!("not a process table: {error}")))?;
        rows.sort_by_key(|row| row.mpi_rank);
        let mut builder = Builder::default();
        for Row { mpi_rank, pid, hostname: host, executable_name: executable } in rows {
            builder.push(&Origin { host, executable, broker: None }, mpi_rank, pid)?;
        }
        builder.finish()
    }

    /// Writes the table as a packed file, which unpacks to its rows in rank order.
    pub fn pack(&self, mut output: impl Write) -> Result<()> {
        Writer::new(&mut output).frame(&self.frame(&Layout::compact())?, true)
    }

    fn frame(&self, layout: &Layout) -> Result<Frame> {
        Ok(Frame { kind: Kind::Table, size: layout.size(self), payload: codec::encode(self, layout)? })
    }

    /// The table in a frame, unless the frame holds only the start of one.
    pub(crate) fn from_frame(frame: &Frame) -> Result<Option<Self>> {
        let (table, layout) = codec::decode(frame)?;
        Ok(layout.is_closed().then_some(table))
    }

    /// The row of a rank, or an array of the rows of a host.
    pub(crate) fn select(&self, query: Query) -> Option<Vec<u8>> {
        let on_host = |group: &&Group| !matches!(query, Query::Host(host) if host != group.origin.host);
        let rows = self.groups.iter().filter(on_host).flat_map(|group| group.rows().map(|row| (row, &group.origin)));
        let mut rows: Vec<_> = match query {
            Query::Rank(wanted) => rows.into_iter().find(|&((rank, _), _)| rank == wanted).into_iter().collect(),
            Query::Host(_) => rows.collect(),
        };
        rows.sort_by_key(|&(row, _)| row);

        let (layout, mut text) = (Layout::compact(), Vec::new());
        for ((rank, pid), origin) in rows {
            text.extend((!text.is_empty()).then_some(b','));
            layout.write_row(rank, pid, &origin.quoted(), &mut text);
        }
        (!text.is_empty()).then(|| if let Query::Host(_) = query { [b"[", &text[..], b"]"].concat() } else { text })
    }

    /// Writes a paragraph for each stretch of hosts that run the same number of the same executable.
    pub(crate) fn describe(&self, out: &mut Output) -> Result<()> {
        let alike = |a: &Group, b: &Group| a.origin.executable == b.origin.executable && a.ranks.len() == b.ranks.len();
        for groups in self.groups.chunk_by(alike) {
            let hosts: Hostlist = groups.iter().map(|group| &group.origin.host).collect();
            let ranges = |series: fn(&Group) -> &Series| {
                Ranges::new(groups.iter().flat_map(|group| series(group).iter()).map(u64::from), Slot::Decimal)
            };
            let (executable, each) = (quote(&groups[0].origin.executable), groups[0].ranks.len());
            let (ranks, pids) = (ranges(|group| &group.ranks), ranges(|group| &group.pids));
            out.buffer.extend(format!("{each} of {executable} on {hosts}\n  mpi_rank {ranks}\n  pid {pids}\n").bytes());
            out.spill()?;
        }
        Ok(())
    }
}

impl Origin {
    /// The host and the executable, as JSON strings.
    fn quoted(&self) -> [String; 2] {
        [quote(&self.host), quote(&self.executable)]
    }
}

/// Visits the rows of `groups` in rank order, with the index of each one's group. A rank met twice is an error.
fn each_row(groups: &[Group], mut visit: impl FnMut(usize, u32, u32) -> Result<()>) -> Result<()> {
    let mut rows: Vec<_> = groups.iter().map(Group::rows).collect();
    let firsts = rows.iter_mut().enumerate().filter_map(|(index, rows)| Some(Reverse((rows.next()?, index))));
    let mut next: BinaryHeap<_> = firsts.collect();
    let mut previous = None;
    while let Some(mut lowest) = next.peek_mut() {
        let Reverse(((rank, pid), index)) = *lowest;
        if previous.replace(rank) == Some(rank) {
            return Err(Error::DuplicateRank(rank));
        }
        visit(index, rank, pid)?;
        match rows[index].next() {
            Some(row) => *lowest = Reverse((row, index)),
            None => drop(PeekMut::pop(lowest)),
        }
    }
    Ok(())
}

/// Gathers rows and groups in any order.
#[derive(Default)]
struct Builder {
    by_origin: IndexMap<Origin, Vec<Group>, foldhash::fast::RandomState>,
    rows: u64,
    name_bytes: usize,
}

impl Builder {
    fn count_rows(&mut self, rows: u64) -> Result<()> {
        self.rows += rows;
        check_limit(self.rows <= ROWS_MAX, "2^27 rows")
    }

    /// The groups gathered so far for `origin`.
    fn pieces(&mut self, origin: &Origin) -> Result<&mut Vec<Group>> {
        if let Some(index) = self.by_origin.get_index_of(origin) {
            return Ok(&mut self.by_origin[index]);
        }
        self.name_bytes += origin.host.len() + origin.executable.len();
        check_limit(origin.host.len().max(origin.executable.len()) <= NAME_LENGTH_MAX, "4,095 bytes in a name")?;
        check_limit(self.by_origin.len() < GROUPS_MAX, "2^22 pairs of host and executable")?;
        check_limit(self.name_bytes <= NAME_BYTES_MAX, "256 MiB of names")?;
        Ok(self.by_origin.entry(origin.clone()).or_default())
    }

    /// Adds a row, or fails and adds nothing.
    fn push(&mut self, origin: &Origin, rank: u32, pid: u32) -> Result<()> {
        self.count_rows(1)?;
        let pieces = self.pieces(origin)?;
        if pieces.last().is_none_or(|group| group.ranks.last() >= rank) {
            pieces.push(Group { origin: origin.clone(), ..Group::default() });
        }
        let group = pieces.last_mut().expect("one was just added");
        group.ranks.push(rank);
        group.pids.push(pid);
        Ok(())
    }

    fn finish(self) -> Result<Table> {
        let mut groups = Vec::new();
        for (origin, mut pieces) in self.by_origin {
            if pieces.len() > 1 {
                let mut joined = Group { origin, ..Group::default() };
                each_row(&pieces, |_, rank, pid| {
                    joined.ranks.push(rank);
                    joined.pids.push(pid);
                    Ok(())
                })?;
                pieces = vec![joined];
            }
            groups.extend(pieces);
        }
        groups.sort_by_key(|group| group.ranks.first());
        // Only groups whose ranks interleave can share one.
        if groups.array_windows().any(|[left, right]| left.ranks.last() >= right.ranks.first()) {
            each_row(&groups, |_, _, _| Ok(()))?;
        }
        Ok(Table { groups })
    }
}

fn check_limit(within: bool, limit: &str) -> Result<()> {
    if within { Ok(()) } else { Err(Error::Unsuitable(format!("a process table may have at most {limit}"))) }
}

/// Packs rows for as long as they rise in rank and are laid out like the first.
pub(crate) fn pack(input: &mut Input) -> Result<Frame> {
    let (table, layout) = layout::scan(input)?;
    table.frame(&layout)
}

pub(crate) fn unpack(frame: &Frame, out: &mut Output) -> Result<()> {
    let (table, layout) = codec::decode(frame)?;
    require(layout.size(&table) == frame.size)?;
    layout.write(&table, out).map_err(|error| if let Error::DuplicateRank(_) = error { Error::Damaged } else { error })
}
