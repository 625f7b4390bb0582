//! The table that Flux's job shell sends: five parallel lists, each folded into ranges.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::{Builder, Group, Origin, ROWS_MAX, Table, check_limit};
use crate::error::{Error, Result};
use crate::json::without_bom;

/// The suffix of a name that ends in no number.
const NO_SUFFIX: i64 = -1;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Lists {
    hosts: Vec<Names>,
    executables: Vec<Names>,
    ids: Vec<Entry>,
    pids: Vec<Entry>,
    /// Broker ranks, which older shells do not send.
    ranks: Option<Vec<Entry>>,
}

/// Numbers that start some step from the last so far. A positive extent counts up, and a negative one repeats.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a number, [step, extent] or [step, extent, repeats]")]
enum Entry {
    One(i32),
    Range(i32, i32),
    Repeated(i32, i32, u32),
}

#[derive(Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a name or [prefix, suffixes]")]
enum Names {
    One(String),
    Suffixed(String, Vec<Entry>),
}

impl Table {
    /// Reads the JSON that Flux's job shell sends. Its broker ranks are kept, for [`Table::to_flux`].
    pub fn from_flux(json: &[u8]) -> Result<Self> {
        let lists: Lists = serde_json::from_slice(without_bom(json)).map_err(|error| not_flux(&error.to_string()))?;
        let rows = count(&lists.ids);
        check_limit(rows <= ROWS_MAX, "2^27 rows")?;
        let lengths = [count_names(&lists.hosts), count_names(&lists.executables), count(&lists.pids)];
        if lengths.into_iter().chain(lists.ranks.as_deref().map(count)).any(|length| length != rows) {
            return Err(not_flux("its lists differ in length"));
        }

        let unsigned = |value: i64| u32::try_from(value).map_err(|_| not_flux(&format!("{value} is no rank or pid")));
        let mut brokers = lists.ranks.iter().flat_map(|ranks| expand(ranks));
        let names = expand_names(&lists.hosts).zip(expand_names(&lists.executables));
        let mut builder = Builder::default();
        for ((host, executable), (rank, pid)) in names.zip(expand(&lists.ids).zip(expand(&lists.pids))) {
            let broker = brokers.next().map(unsigned).transpose()?;
            builder.push(&Origin { host, executable, broker }, unsigned(rank)?, unsigned(pid)?)?;
        }
        builder.finish()
    }

    /// Writes the JSON that Flux's job shell sends. Where broker ranks are not known, hosts are numbered from 0.
    pub fn to_flux(&self) -> Result<String> {
        let mut places = HashMap::default();
        let brokers = self.groups.iter().flat_map(|Group { origin, ranks, .. }| {
            let next = places.len() as u32;
            let place = *places.entry(&origin.host).or_insert(next);
            std::iter::repeat_n(origin.broker.unwrap_or(place), ranks.len() as usize)
        });
        let lists = Lists {
            hosts: fold_names(self.groups.iter().map(|group| (&*group.origin.host, group.ranks.len())))?,
            executables: fold_names(self.groups.iter().map(|group| (&*group.origin.executable, group.ranks.len())))?,
            ids: fold(self.groups.iter().flat_map(|group| group.ranks.iter()).map(i64::from))?,
            pids: fold(self.groups.iter().flat_map(|group| group.pids.iter()).map(i64::from))?,
            ranks: Some(fold(brokers.map(i64::from))?),
        };
        Ok(serde_json::to_string(&lists).expect("lists of numbers and strings are JSON"))
    }
}

fn not_flux(why: &str) -> Error {
    Error::Unsuitable(format!("not a table from Flux's job shell: {why}"))
}

impl Entry {
    /// The step, the extent, and how many times the entry comes in all.
    fn parts(self) -> (i64, i64, u64) {
        match self {
            Self::One(step) => (step.into(), 0, 1),
            Self::Range(step, extent) => (step.into(), extent.into(), 1),
            Self::Repeated(step, extent, repeats) => (step.into(), extent.into(), u64::from(repeats) + 1),
        }
    }
}

fn count(entries: &[Entry]) -> u64 {
    let counts =
        entries.iter().map(|entry| entry.parts()).map(|(_, extent, times)| (extent.unsigned_abs() + 1) * times);
    counts.fold(0, u64::saturating_add)
}

fn count_names(names: &[Names]) -> u64 {
    let counts = names.iter().map(|names| if let Names::Suffixed(_, suffixes) = names { count(suffixes) } else { 1 });
    counts.fold(0, u64::saturating_add)
}

fn expand(entries: &[Entry]) -> impl Iterator<Item = i64> {
    let ranges = entries.iter().map(|entry| entry.parts());
    let ranges = ranges.flat_map(|(step, extent, times)| (0..times).map(move |_| (step, extent)));
    let steps =
        ranges.flat_map(|(step, extent)| [step].into_iter().chain((0..extent.abs()).map(move |_| (extent > 0).into())));
    steps.scan(0, |value, step| {
        *value += step;
        Some(*value)
    })
}

fn expand_names(names: &[Names]) -> impl Iterator<Item = String> {
    names.iter().flat_map(|names| {
        let (prefix, suffixes) = match names {
            Names::One(name) => (name, &[Entry::One(NO_SUFFIX as i32)][..]),
            Names::Suffixed(prefix, suffixes) => (prefix, &suffixes[..]),
        };
        expand(suffixes).map(move |suffix| if suffix < 0 { prefix.clone() } else { format!("{prefix}{suffix}") })
    })
}

fn fold(values: impl Iterator<Item = i64>) -> Result<Vec<Entry>> {
    let (mut entries, mut last, mut values) = (Vec::new(), 0, values.peekable());
    while let Some(first) = values.next() {
        let rise = i64::from(values.peek() != Some(&first));
        let step = first - std::mem::replace(&mut last, first);
        let mut length = 0;
        while let Some(value) = values.next_if_eq(&(last + rise)) {
            (last, length) = (value, length + 1);
        }
        check_limit(last <= i32::MAX.into(), "2^31 - 1 as a rank or pid for Flux")?;
        let (step, extent) = (step as i32, if rise == 1 { length } else { -length });
        match entries.last_mut().map(|entry: &mut Entry| (entry.parts(), entry)) {
            _ if extent == 0 => entries.push(Entry::One(step)),
            Some(((same_step, same_extent, times), entry))
                if (same_step, same_extent) == (step.into(), extent.into()) =>
            {
                *entry = Entry::Repeated(step, extent, times as u32);
            }
            _ => entries.push(Entry::Range(step, extent)),
        }
    }
    Ok(entries)
}

/// Takes each name with how many rows have it.
fn fold_names<'a>(names: impl Iterator<Item = (&'a str, u64)>) -> Result<Vec<Names>> {
    let names: Vec<_> = names.map(|(name, rows)| (split_suffix(name), name, rows as usize)).collect();
    let entry = |alike: &[((&str, i64), &str, usize)]| match alike {
        [(_, name, 1)] => Ok(Names::One(name.to_string())),
        _ => {
            let suffixes = alike.iter().flat_map(|&((_, suffix), _, rows)| std::iter::repeat_n(suffix, rows));
            Ok(Names::Suffixed(alike[0].0.0.into(), fold(suffixes)?))
        }
    };
    names.chunk_by(|a, b| a.0.0 == b.0.0).map(entry).collect()
}

/// Splits off the number that ends a name. Leading zeros stay in the prefix, and so does a number too large for C.
fn split_suffix(name: &str) -> (&str, i64) {
    let digits = &name[name.trim_end_matches(|c: char| c.is_ascii_digit()).len()..];
    let length = digits.trim_start_matches('0').len().max(digits.len().min(1));
    let (prefix, suffix) = name.split_at(name.len() - length);
    suffix
        .parse::<i32>()
        .ok()
        .filter(|&suffix| suffix < i32::MAX)
        .map_or((name, NO_SUFFIX), |suffix| (prefix, suffix.into()))
}
