//! Codes a process table, each group against the one before it.

use super::layout::{Layout, ROW_LENGTH_MAX};
use super::series::{Run, Series};
use super::{GROUPS_MAX, Group, NAME_BYTES_MAX, NAME_LENGTH_MAX, Origin, ROWS_MAX, Table};
use crate::container::Frame;
use crate::entropy::{Coder, Decoder, Encoder, Model, Topic, hash, text};
use crate::error::{OrDamaged, Result, require};
use crate::json::quote;
use crate::slots;

/// A run is coded row by row up to this length, which is exact for chance gaps; the rest is one number.
const STEPWISE_MAX: u64 = 256;
/// JSON spells a byte in at most six.
const SKELETON_LENGTH_MAX: usize = NAME_LENGTH_MAX * 6 + 2;

/// What a decision is about. The values are part of the format.
#[derive(Clone, Copy)]
enum Field {
    Layout,
    Groups,
    Host,
    Executable,
    Broker,
    Rows,
    Ranks,
    RanksFollowOn,
    Pids,
    PidsAreNear,
}

pub fn encode(table: &Table, layout: &Layout) -> Result<Vec<u8>> {
    let mut codec = Codec::new(Encoder::new());
    codec.layout(layout)?;
    codec.header(&table.groups);
    let mut previous = &Group::default();
    for group in &table.groups {
        codec.group(previous, group)?;
        previous = group;
    }
    Ok(codec.model.coder.finish())
}

pub fn decode(frame: &Frame) -> Result<(Table, Layout)> {
    let mut codec = Codec::new(Decoder::new(&frame.payload));
    let layout = codec.layout(&Layout::default())?;
    let count = codec.header(&[]);
    require(count <= frame.size.min(GROUPS_MAX as u64))?;
    codec.rows_left = frame.size.min(ROWS_MAX);

    let (mut groups, blank, mut name_bytes) = (Vec::new(), Group::default(), 0);
    for _ in 0..count {
        let group = codec.group(groups.last().unwrap_or(&blank), &blank)?;
        name_bytes += group.origin.host.len() + group.origin.executable.len();
        require(name_bytes as u64 <= frame.size.min(NAME_BYTES_MAX as u64) && !codec.model.coder.overran())?;
        groups.push(group);
    }
    Ok((Table { groups }, layout))
}

/// The skeletons that a column of names has had, and the last name's numbers.
#[derive(Default)]
struct Names {
    skeletons: indexmap::IndexSet<Vec<u8>>,
    last_skeleton: u64,
    last_values: Vec<u64>,
}

struct Codec<C> {
    model: Model<C>,
    hosts: Names,
    executables: Names,
    /// Whether each group's first process id is coded against the one before, as pays when nodes boot together.
    pids_are_near: bool,
    rows_left: u64,
}

impl<C: Coder> Codec<C> {
    fn new(coder: C) -> Self {
        let (hosts, executables) = Default::default();
        Self { model: Model::new(coder), hosts, executables, pids_are_near: false, rows_left: ROWS_MAX }
    }

    fn flag(&mut self, field: Field, flag: bool) -> bool {
        self.model.bit(Topic::Flag, [field as u64], flag)
    }

    fn layout(&mut self, given: &Layout) -> Result<Layout> {
        let mut layout = Layout::compact();
        if self.flag(Field::Layout, *given == layout) {
            return Ok(layout);
        }
        layout = given.clone();
        layout.fields = given.fields.map(|field| self.model.byte(Topic::Order, [0], field) % 4);
        let Layout { labels, row_end, head, separator, tail, .. } = &mut layout;
        for piece in labels.iter_mut().chain([row_end, head, separator, tail]) {
            *piece = text::code(&mut self.model, piece, ROW_LENGTH_MAX)?;
        }
        Ok(layout)
    }

    /// Returns the number of groups.
    fn header(&mut self, groups: &[Group]) -> u64 {
        let bits = |value: u32| u64::from(u32::BITS - value.leading_zeros());
        let pids = groups.array_windows().map(|[left, right]| (left.pids.first(), right.pids.first()));
        let (near, apart) =
            pids.fold((0, 0), |(near, apart), (a, b)| (near + bits(a.abs_diff(b)) + 2, apart + bits(b)));
        self.pids_are_near = self.flag(Field::PidsAreNear, near < apart);
        self.model.number(Topic::Length, [Field::Groups as u64], groups.len() as u64)
    }

    fn group(&mut self, previous: &Group, given: &Group) -> Result<Group> {
        let host = self.hosts.code(&mut self.model, Field::Host, &given.origin.host)?;
        let executable = self.executables.code(&mut self.model, Field::Executable, &given.origin.executable)?;
        let broker = match self.flag(Field::Broker, given.origin.broker.is_some()) {
            true => {
                Some(self.near(Field::Broker, previous.origin.broker.unwrap_or(0), given.origin.broker.unwrap_or(0))?)
            }
            false => None,
        };

        let rows = self.model.number(Topic::Length, [Field::Rows as u64, previous.ranks.len()], given.ranks.len());
        self.rows_left = self.rows_left.checked_sub(rows).filter(|_| rows > 0).or_damaged()?;
        let ranks = self.ranks(&previous.ranks, &given.ranks, rows)?;

        let first_pid = if self.pids_are_near {
            self.near(Field::Pids, previous.pids.first(), given.pids.first())?
        } else {
            self.model.noisy_number(Topic::First, [0], given.pids.first().into()).try_into().ok().or_damaged()?
        };
        let pids = self.series(Field::Pids, first_pid, given.pids.runs(), rows)?;
        Ok(Group { origin: Origin { host, executable, broker }, ranks, pids })
    }

    fn near(&mut self, field: Field, base: u32, given: u32) -> Result<u32> {
        let step = self.model.signed(Topic::Jump, [field as u64], i64::from(given) - i64::from(base));
        step.checked_add(base.into()).and_then(|value| value.try_into().ok()).or_damaged()
    }

    fn ranks(&mut self, previous: &Series, given: &Series, rows: u64) -> Result<Series> {
        let follows_on = self.flag(Field::RanksFollowOn, given.first() > previous.last());
        let first = match follows_on {
            true => self.near(Field::RanksFollowOn, previous.last(), given.first())?,
            false => self.near(Field::Ranks, previous.first(), given.first())?,
        };
        if rows == previous.len() && self.flag(Field::Ranks, given.runs() == previous.runs()) {
            let mut ranks = Series::of(first);
            previous.runs().iter().try_for_each(|&run| ranks.extend(run)).or_damaged()?;
            return Ok(ranks);
        }
        let ranks = self.series(Field::Ranks, first, given.runs(), rows)?;
        require(ranks.runs().iter().all(|run| run.step > 0))?;
        Ok(ranks)
    }

    /// Codes the runs that follow `first` in a series of `rows` numbers.
    fn series(&mut self, field: Field, first: u32, given: &[Run], rows: u64) -> Result<Series> {
        let (mut series, mut given, mut last_step) = (Series::of(first), given.iter(), 0);
        while series.len() < rows {
            let given = given.next().copied().unwrap_or_default();
            let step =
                self.model.signed(Topic::Step, [field as u64, (last_step == 1).into(), last_step as u64], given.step);
            let (mut count, left) = (1, rows - series.len());
            let facts = [field as u64, (step == 1).into(), step as u64];
            while count < left.min(STEPWISE_MAX) && self.model.bit(Topic::Run, facts, given.count > count) {
                count += 1;
            }
            if count == STEPWISE_MAX {
                let more = self.model.number(Topic::Run, [u64::MAX], given.count.saturating_sub(count));
                count = count.checked_add(more).filter(|&count| count <= left).or_damaged()?;
            }
            series.extend(Run { step, count }).or_damaged()?;
            last_step = step;
        }
        Ok(series)
    }
}

impl Names {
    fn code<C: Coder>(&mut self, model: &mut Model<C>, field: Field, given: &str) -> Result<String> {
        let (mut skeleton, mut values) = (Vec::new(), Vec::new());
        let quoted = quote(given);
        slots::lift(&quoted.as_bytes()[1..quoted.len() - 1], &mut skeleton, &mut values);

        // 0 introduces a skeleton, and 1 repeats the last one; older ones are numbered from 2.
        let known = self.skeletons.get_index_of(&skeleton).map(|index| index as u64);
        let symbol = known.map_or(0, |index| if index == self.last_skeleton { 1 } else { index + 2 });
        self.last_skeleton = match model.number(Topic::Symbol, [field as u64], symbol) {
            0 => self.skeletons.insert_full(text::code(model, &skeleton, SKELETON_LENGTH_MAX)?).0 as u64,
            1 => self.last_skeleton,
            symbol => symbol - 2,
        };
        let skeleton =
            self.last_skeleton.try_into().ok().and_then(|index| self.skeletons.get_index(index)).or_damaged()?;

        let count = slots::count(skeleton);
        values.resize(count, 0);
        self.last_values.resize(count, 0);
        let (name, mut changes) = (hash(skeleton), 0);
        for (place, (last, value)) in (0..).zip(self.last_values.iter_mut().zip(values)) {
            // In a name such as x3c7s2, what a number does follows from its value and those before it.
            let facts = [field as u64, name.wrapping_add(place), changes, if count > 1 { *last } else { 0 }];
            let step = model.signed(Topic::Name, facts, value.wrapping_sub(*last) as i64);
            *last = last.wrapping_add_signed(step);
            changes += u64::from(step != 0);
        }

        let mut quoted = vec![b'"'];
        slots::fill(skeleton, &self.last_values, &mut quoted);
        quoted.push(b'"');
        serde_json::from_slice(&quoted).ok().filter(|name: &String| name.len() <= NAME_LENGTH_MAX).or_damaged()
    }
}
