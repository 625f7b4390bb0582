//! Codes the numbers of a record. Each has a rule, such as "the last core's plus one" or "the same as the id".
//!
//! Numbers in a machine turn like an odometer: a core's counts up, but starts over in the first core of a node's
//! first socket. So a number has one rule for each count of such firsts. While the rules hold, a record costs one
//! well-predicted bit.

use foldhash::{HashMap, HashSet};

use super::habit::Habit;
use super::template::Template;
use crate::entropy::{Coder, Model, Topic, hash, mix};
use crate::error::{Result, require};

/// Counts of firsts, and depths, from these up are treated alike.
const FIRSTS: usize = 6;
const DEPTHS: usize = 8;
/// Beyond this many keys or columns, new ones share the state of old ones.
const STATES_MAX: usize = 1 << 14;

/// The values that a rule can start from. After these come the record's own earlier numbers.
const ZERO: usize = 0;
const LAST_OF_CLASS: usize = 1;
const PARENT: usize = 2;
const LAST_OF_ANY_CLASS: usize = 3;
const LAST_WITH_THESE_FIRSTS: usize = 4;
const BASES: usize = 5;
/// How many of a record's numbers a later one can start from.
const COPIES_MAX: usize = 32;

/// Where a record is in the walk.
#[derive(Clone, Copy)]
pub struct Place {
    pub symbol: u32,
    pub class: u64,
    pub depth: usize,
    pub firsts: usize,
    /// How many siblings of its class there have been, with this one.
    pub count: u32,
}

#[derive(Clone, Copy, PartialEq)]
struct Rule {
    base: usize,
    offset: i64,
}

impl Rule {
    const COUNT_UP: Self = Self { base: LAST_OF_CLASS, offset: 1 };

    /// `base` gives the first [`BASES`] values that a rule can start from.
    #[inline]
    fn apply(self, base: impl Fn(usize) -> u64, earlier: &[u64]) -> u64 {
        let start = match self.base.checked_sub(BASES) {
            Some(index) => earlier.get(index).copied().unwrap_or(0),
            None => base(self.base),
        };
        start.wrapping_add_signed(self.offset)
    }
}

/// The numbers under one JSON key, in records of any class.
#[derive(Default)]
struct Key {
    last: u64,
    last_at_depth: [u64; DEPTHS],
    /// The latest rules adopted for records that are not first, and that are.
    rules: [Option<Rule>; 2],
}

/// The numbers under one JSON key, in records of one class.
#[derive(Default)]
struct Column {
    last: Option<u64>,
    rule: Option<Rule>,
    cells: [Cell; FIRSTS],
}

/// The numbers of a column that have one count of firsts.
#[derive(Clone, Copy, Default)]
struct Cell {
    last: Option<u64>,
    rule: Option<Rule>,
    has_held: bool,
    /// What the last number was predicted from. Only an encoder keeps this, to see which rule would have held twice.
    last_bases: [u64; BASES],
}

/// The key and column of each number of a template.
struct Shape {
    slots: Vec<(usize, usize)>,
    /// Whether one number can change what the next is predicted from, so that each must be checked in turn.
    shares_state: bool,
    habits: [Habit; FIRSTS],
    /// Only an encoder keeps these.
    last_values: Vec<u64>,
}

#[derive(Default)]
pub struct Numbers {
    shapes: HashMap<(u32, u64), Shape>,
    keys: States<Key>,
    columns: States<Column>,
}

/// All that is known about one number before it is coded.
struct Slot<'a> {
    key: &'a mut Key,
    column: &'a mut Column,
    firsts: usize,
    depth: usize,
}

impl Numbers {
    /// Codes `values`, which a decoder overwrites.
    pub fn code<C: Coder>(
        &mut self,
        model: &mut Model<C>,
        template: &Template,
        place: Place,
        values: &mut [u64],
    ) -> Result<()> {
        let Self { shapes, keys, columns } = self;
        let shape = shapes.entry((place.symbol, place.class));
        let shape = shape.or_insert_with(|| Shape::new(template, place.class, keys, columns));
        let (firsts, depth) = (place.firsts.min(FIRSTS - 1), place.depth.min(DEPTHS - 1));

        let all_hold = C::ENCODING
            && !shape.shares_state
            && shape.slots.iter().enumerate().all(|(index, &(key, column))| {
                let slot = Slot { key: &mut keys.all[key], column: &mut columns.all[column], firsts, depth };
                slot.apply(slot.rule(), &values[..index]) == values[index]
            });
        let habit = &mut shape.habits[firsts];
        let all_hold = if habit.is_trusted() {
            habit.code(&mut model.coder, all_hold)
        } else {
            let any_new = shape.slots.iter().any(|&(_, column)| columns.all[column].cells[firsts].last.is_none());
            let situation = u64::from(any_new) * 2 + u64::from(habit.is_due());
            model.bit(Topic::RulesHold, [situation, mix(place.class, firsts as u64), place.count.into()], all_hold)
        };
        habit.record(all_hold);

        let mut any_failed = false;
        for (index, &(key, column)) in shape.slots.iter().enumerate() {
            let mut slot = Slot { key: &mut keys.all[key], column: &mut columns.all[column], firsts, depth };
            let mut rule = slot.rule();
            // In a name such as x3c7s2, whether a number starts over follows from its last value.
            let facts = |slot: &Slot| {
                [slot.age(), key as u64, mix(column as u64, firsts as u64), slot.base(LAST_OF_CLASS).min(64)]
            };
            let holds = all_hold || {
                let [age, key, cell, last] = facts(&slot);
                let holds = slot.apply(rule, &values[..index]) == values[index];
                model.bit(Topic::RuleHolds, [age * 2 + u64::from(any_failed), key, cell, last], holds)
            };
            if holds {
                slot.confirm(rule);
            } else {
                any_failed = true;
                let given =
                    if C::ENCODING { slot.choose(&values[..=index], &shape.last_values) } else { (rule, false) };
                let adopt;
                (rule, adopt) = code_rule(model, facts(&slot), given)?;
                if adopt {
                    slot.adopt(rule);
                }
            }
            values[index] = slot.apply(rule, &values[..index]);
            slot.remember::<C>(values[index]);
        }
        if C::ENCODING {
            values.clone_into(&mut shape.last_values);
        }
        Ok(())
    }
}

impl Slot<'_> {
    fn cell(&self) -> &Cell {
        &self.column.cells[self.firsts]
    }

    /// How much there is to go on, from 0 for a new column to 3 for a rule that has held.
    fn age(&self) -> u64 {
        u64::from(self.column.last.is_some()) + u64::from(self.cell().last.is_some()) + u64::from(self.cell().has_held)
    }

    #[inline]
    fn rule(&self) -> Rule {
        let inherited = || self.key.rules[self.firsts.min(1)].or(self.column.rule).unwrap_or(Rule::COUNT_UP);
        self.cell().rule.unwrap_or_else(inherited)
    }

    #[inline]
    fn base(&self, base: usize) -> u64 {
        match base {
            LAST_OF_CLASS => self.column.last.unwrap_or(u64::MAX),
            PARENT => self.key.last_at_depth[self.depth - 1],
            LAST_OF_ANY_CLASS => self.key.last,
            LAST_WITH_THESE_FIRSTS => self.cell().last.unwrap_or(0),
            _ => 0,
        }
    }

    #[inline]
    fn apply(&self, rule: Rule, earlier: &[u64]) -> u64 {
        rule.apply(|base| self.base(base), earlier)
    }

    #[inline]
    fn confirm(&mut self, rule: Rule) {
        let cell = &mut self.column.cells[self.firsts];
        (cell.rule, cell.has_held) = (Some(rule), true);
    }

    fn adopt(&mut self, rule: Rule) {
        let cell = &mut self.column.cells[self.firsts];
        (cell.rule, cell.has_held) = (Some(rule), false);
        (self.column.rule, self.key.rules[self.firsts.min(1)]) = (Some(rule), Some(rule));
    }

    #[inline]
    fn remember<C: Coder>(&mut self, value: u64) {
        if C::ENCODING {
            self.column.cells[self.firsts].last_bases = std::array::from_fn(|base| self.base(base));
        }
        (self.key.last, self.key.last_at_depth[self.depth]) = (value, value);
        (self.column.last, self.column.cells[self.firsts].last) = (Some(value), Some(value));
    }

    /// The best rule for the last of `values`, and whether to keep it. This is the encoder's choice, not the format's.
    fn choose(&self, values: &[u64], last_values: &[u64]) -> (Rule, bool) {
        let (index, cell) = (values.len() - 1, self.cell());
        let rule = |base, from: u64| Rule { base, offset: values[index].wrapping_sub(from) as i64 };
        let last_time = |rule: Rule| rule.apply(|base| cell.last_bases[base], last_values);
        let copies = (0..index.min(COPIES_MAX)).map(|earlier| {
            let rule = rule(BASES + earlier, values[earlier]);
            (rule, last_values.get(index) == Some(&last_time(rule)))
        });
        let others = [ZERO, PARENT, LAST_OF_CLASS, LAST_OF_ANY_CLASS, LAST_WITH_THESE_FIRSTS].map(|base| {
            let rule = rule(base, self.base(base));
            (rule, cell.last == Some(last_time(rule)))
        });
        let (rule, held_before) = copies
            .filter(|&(rule, held_before)| rule.offset == 0 || held_before)
            .chain(others)
            .min_by_key(|(rule, held_before)| (!held_before, u64::BITS - rule.offset.unsigned_abs().leading_zeros()))
            .expect("there are always bases");
        (rule, held_before || (!cell.has_held && rule.offset.unsigned_abs() <= 1))
    }
}

fn code_rule<C: Coder>(model: &mut Model<C>, facts: [u64; 4], (rule, adopt): (Rule, bool)) -> Result<(Rule, bool)> {
    let [age, key, cell, last] = facts;
    let base = model.number(Topic::Base, [0, key, cell, last], rule.base as u64);
    require(base < (BASES + COPIES_MAX) as u64)?;
    let offset = model.signed(Topic::Offset, [base.min(BASES as u64), key, cell], rule.offset);
    let adopt = model.bit(Topic::Adopt, [age * 2 + u64::from(offset.unsigned_abs() <= 1), cell, last], adopt);
    Ok((Rule { base: base as usize, offset }, adopt))
}

impl Shape {
    fn new(template: &Template, class: u64, keys: &mut States<Key>, columns: &mut States<Column>) -> Self {
        let mut uses: HashMap<&[u8], u64> = HashMap::default();
        let slot = |name| {
            let key = mix(hash(name), *uses.entry(name).and_modify(|uses| *uses += 1).or_default());
            (keys.index_of(key), columns.index_of(mix(key, class)))
        };
        let slots: Vec<_> = template.keys().into_iter().map(slot).collect();
        let repeats = |states: HashSet<usize>| states.len() < slots.len();
        let shares_state =
            repeats(slots.iter().map(|it| it.0).collect()) || repeats(slots.iter().map(|it| it.1).collect());
        Self { slots, shares_state, habits: Default::default(), last_values: Vec::new() }
    }
}

/// States in order of first use, found by a hash.
#[derive(Default)]
struct States<T> {
    all: Vec<T>,
    indexes: HashMap<u64, usize>,
}

impl<T: Default> States<T> {
    fn index_of(&mut self, hash: u64) -> usize {
        if self.all.len() < STATES_MAX && !self.indexes.contains_key(&hash) {
            self.indexes.insert(hash, self.all.len());
            self.all.push(T::default());
        }
        self.indexes.get(&hash).copied().unwrap_or((hash % STATES_MAX as u64) as usize)
    }
}
