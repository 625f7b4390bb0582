//! How a file spells a process table: the order of the keys and the white space.

use std::io::BufRead;

use super::{Builder, Origin, Table, each_row};
use crate::error::Result;
use crate::json::{string_length, without_bom};
use crate::slots::Slot;
use crate::stream::{Input, Output};

/// The longest row that is recognised, and so the longest piece of a layout.
pub const ROW_LENGTH_MAX: usize = 16 << 10;
const KEYS: [&[u8]; 4] = [b"\"mpi_rank\"", b"\"pid\"", b"\"hostname\"", b"\"executable_name\""];

#[derive(Clone, Default, PartialEq)]
pub struct Layout {
    /// Which of [`KEYS`] comes first in a row, second and so on.
    pub fields: [u8; 4],
    /// The text before each value of a row.
    pub labels: [Vec<u8>; 4],
    pub row_end: Vec<u8>,
    pub head: Vec<u8>,
    pub separator: Vec<u8>,
    /// Empty if the table goes on in another frame.
    pub tail: Vec<u8>,
}

/// A row's rank and process id, and its host and executable as JSON strings.
type Row<'a> = ([u32; 2], [&'a [u8]; 2]);

impl Layout {
    pub fn compact() -> Self {
        let labels = [0, 1, 2, 3].map(|field| [if field == 0 { b"{" } else { b"," }, KEYS[field], b":"].concat());
        let [row_end, head, separator, tail] = ["}", "[", ",", "]\n"].map(Vec::from);
        Self { fields: [0, 1, 2, 3], labels, row_end, head, separator, tail }
    }

    pub fn is_closed(&self) -> bool {
        !self.tail.is_empty()
    }

    /// The layout of the table that starts `text`, without its tail.
    fn detect(text: &[u8]) -> Option<Self> {
        let mut layout = Self::default();
        let mut rest = without_bom(text).trim_ascii_start().strip_prefix(b"[")?.trim_ascii_start();
        let between = |from: &[u8], to: &[u8]| from[..from.len() - to.len()].to_vec();
        layout.head = between(text, rest);
        for (index, opener) in [b"{", b",", b",", b","].into_iter().enumerate() {
            let key = rest.trim_ascii_start().strip_prefix(opener)?.trim_ascii_start();
            let field = KEYS.iter().position(|name| key.starts_with(name))?;
            let value = key[KEYS[field].len()..].trim_ascii_start().strip_prefix(b":")?.trim_ascii_start();
            (layout.fields[index], layout.labels[index]) = (field as u8, between(rest, value));
            rest = &value[if field < 2 { Slot::Decimal.read(value)?.1 } else { quoted(value)?.len() }..];
        }
        let after_row = rest.trim_ascii_start().strip_prefix(b"}")?;
        layout.row_end = between(rest, after_row);
        let next_row = after_row.trim_ascii_start().strip_prefix(b",").map(<[u8]>::trim_ascii_start);
        layout.separator = next_row.map_or(b",".into(), |next_row| between(after_row, next_row));
        (0..4).all(|field| layout.fields.contains(&field)).then_some(layout)
    }

    fn read_row<'a>(&self, text: &'a [u8]) -> Option<(Row<'a>, &'a [u8])> {
        let (mut row, mut rest): (Row, _) = (Default::default(), text);
        for (&field, label) in self.fields.iter().zip(&self.labels) {
            rest = rest.strip_prefix(&label[..])?;
            let length = if field < 2 {
                let (value, length) = Slot::Decimal.read(rest)?;
                row.0[usize::from(field)] = value.try_into().ok()?;
                length
            } else {
                row.1[usize::from(field - 2)] = quoted(rest)?;
                row.1[usize::from(field - 2)].len()
            };
            rest = &rest[length..];
        }
        Some((row, rest.strip_prefix(&self.row_end[..])?))
    }

    pub fn write_row(&self, rank: u32, pid: u32, names: &[String; 2], out: &mut Vec<u8>) {
        for (&field, label) in self.fields.iter().zip(&self.labels) {
            out.extend_from_slice(label);
            match field {
                0 => Slot::Decimal.write(rank.into(), out),
                1 => Slot::Decimal.write(pid.into(), out),
                _ => out.extend_from_slice(names[usize::from(field - 2)].as_bytes()),
            }
        }
        out.extend_from_slice(&self.row_end);
    }

    pub fn write(&self, table: &Table, out: &mut Output) -> Result<()> {
        let names: Vec<_> = table.groups.iter().map(|group| group.origin.quoted()).collect();
        out.buffer.extend(&self.head);
        let mut separator: &[u8] = b"";
        each_row(&table.groups, |group, rank, pid| {
            out.buffer.extend_from_slice(std::mem::replace(&mut separator, &self.separator));
            self.write_row(rank, pid, &names[group], &mut out.buffer);
            out.spill()
        })?;
        out.buffer.extend(&self.tail);
        Ok(())
    }

    /// How many bytes [`Layout::write`] writes.
    pub fn size(&self, table: &Table) -> u64 {
        let fixed = self.labels.iter().map(Vec::len).sum::<usize>() + self.row_end.len() + self.separator.len();
        let rows = table.groups.iter().map(|group| {
            let names: usize = group.origin.quoted().iter().map(String::len).sum();
            group.ranks.len() * (fixed + names) as u64 + group.ranks.digits() + group.pids.digits()
        });
        (self.head.len() + self.tail.len()) as u64 + rows.sum::<u64>().saturating_sub(self.separator.len() as u64)
    }
}

/// The JSON string that starts `text`, with its quotes.
fn quoted(text: &[u8]) -> Option<&[u8]> {
    Some(&text[..string_length(text.strip_prefix(b"\"")?)? + 2])
}

/// The origin with these names, if writing it would spell them the same way.
fn parse_origin(names: [&[u8]; 2]) -> Option<Origin> {
    let [host, executable] = names.map(|name| serde_json::from_slice(name).ok());
    let origin = Origin { host: host?, executable: executable?, broker: None };
    origin.quoted().iter().map(String::as_bytes).eq(names).then_some(origin)
}

/// Consumes as much of `input` as a table and its layout give back exactly.
pub fn scan(input: &mut Input) -> Result<(Table, Layout)> {
    let Some(mut layout) = Layout::detect(input.peek(ROW_LENGTH_MAX)?) else { return Ok(Default::default()) };
    input.consume(layout.head.len());

    let (mut builder, mut last_rank) = (Builder::default(), None);
    let (mut origin, mut last_names) = (None, [Vec::new(), Vec::new()]);
    loop {
        let text = input.peek(ROW_LENGTH_MAX)?;
        let row = if last_rank.is_some() { text.strip_prefix(&layout.separator[..]) } else { Some(text) };
        let Some((([rank, pid], names), rest)) = row.and_then(|row| layout.read_row(row)) else { break };
        if names != last_names {
            (origin, last_names) = (parse_origin(names), names.map(Vec::from));
        }
        if last_rank >= Some(rank) || origin.as_ref().is_none_or(|origin| builder.push(origin, rank, pid).is_err()) {
            break;
        }
        last_rank = Some(rank);
        let length = text.len() - rest.len();
        input.consume(length);
    }

    let rest = input.peek(ROW_LENGTH_MAX)?;
    if rest.len() < ROW_LENGTH_MAX && rest.trim_ascii() == b"]" {
        layout.tail = rest.to_vec();
        input.consume(layout.tail.len());
    }
    Ok((builder.finish()?, layout))
}
