//! Codes the tree as a walk: under each vertex its edges, then its children, then an end.
//!
//! What comes next is guessed from what came next last time in the same spot, say after the 22nd core of a socket.
//! A right guess costs almost nothing, so a machine's size hardly matters; only its irregularities do.

use foldhash::HashMap;

use super::habit::Habit;
use super::numbers::{Numbers, Place};
use super::template::Template;
use super::{CELLS_MAX, DEPTH_MAX, Graph, ROOT, Record, View};
use crate::entropy::{Coder, Decoder, Encoder, Model, Topic, hash, mix};
use crate::error::{OrDamaged, Result, require};

/// A step of the walk: one of these two, or [`FIRST_TEMPLATE`] plus the number of a template already introduced.
type Symbol = u32;
const END: Symbol = 0;
const NEW_TEMPLATE: Symbol = 1;
const FIRST_TEMPLATE: Symbol = 2;

/// Siblings of one class are told apart up to this many.
const COUNT_MAX: u32 = 1024;
/// Beyond this many spots, guesses come from broader ones.
const SPOTS_MAX: usize = 1 << 18;

/// A vertex whose children are being walked.
#[derive(Clone, Copy, Default)]
struct Level {
    vertex: u32,
    /// Distinguishes this level from every other in the frame.
    serial: u64,
    symbol: Symbol,
    class: u32,
    /// For how many generations, from this one up, the vertex is the first of its class under its parent.
    firsts: usize,
    /// The class of the latest child, and how many children have had it.
    previous: (u32, u32),
}

impl Level {
    /// Where the walk is: exactly, then without the count of siblings, then without the parent's class.
    #[inline]
    fn spots(&self) -> [u64; 3] {
        let after = u64::from(self.previous.0);
        let under = after | u64::from(self.class) << 26 | 1 << 52;
        [under | u64::from(self.previous.1 + 1) << 53, under, after]
    }
}

/// What happened at a spot before.
#[derive(Clone, Copy, Default)]
struct Guess {
    symbol: Symbol,
    habit: Habit,
}

pub struct Walk<C> {
    pub model: Model<C>,
    numbers: Numbers,
    /// For each template, in order of first use, its index in the caller's list and its class.
    introduced: Vec<(u32, u32)>,
    /// Only an encoder needs the way back.
    symbols: Vec<Option<Symbol>>,
    /// Classes are numbered from 1 by the hash of their name.
    classes: HashMap<u64, u32>,
    /// For each class, the level where it was last seen, and how often there.
    sightings: Vec<(u64, u32)>,
    guesses: HashMap<u64, Guess>,
    levels: Vec<Level>,
    serial: u64,
}

impl<C: Coder> Walk<C> {
    pub fn new(coder: C) -> Self {
        let (numbers, introduced, symbols, classes, guesses, levels) = Default::default();
        let (model, sightings) = (Model::new(coder), vec![(0, 0)]);
        Self { model, numbers, introduced, symbols, classes, sightings, guesses, levels, serial: 0 }
    }

    fn open(&mut self, level: Level) {
        self.serial += 1;
        self.levels.push(Level { serial: self.serial, ..level });
    }

    fn level(&self) -> &Level {
        self.levels.last().expect("the root is open")
    }

    #[inline]
    fn code_symbol(&mut self, given: Symbol) -> Result<Symbol> {
        if let Some(guess) = self.guesses.get_mut(&self.level().spots()[0])
            && guess.habit.is_trusted()
        {
            if !guess.habit.code(&mut self.model.coder, given == guess.symbol) {
                return self.code_doubtful_symbol(given, true);
            }
            guess.habit.record(true);
            return Ok(guess.symbol);
        }
        self.code_doubtful_symbol(given, false)
    }

    fn code_doubtful_symbol(&mut self, given: Symbol, guess_failed: bool) -> Result<Symbol> {
        let level = *self.level();
        let spots @ [spot, under, _] = level.spots();
        let known = (0..).zip(spots).find_map(|(breadth, key)| Some((breadth, *self.guesses.get(&key)?)));
        let (breadth, guess) = known.unwrap_or((3, Guess::default()));
        let situation = breadth * 2 + u64::from(breadth == 0 && guess.habit.is_due());
        let facts = [situation, mix(under, guess.symbol.into()), mix(spot, level.symbol.into())];
        let as_guessed = !guess_failed && self.model.bit(Topic::Expected, facts, given == guess.symbol);
        let symbol = match as_guessed {
            true => guess.symbol.into(),
            false => self.model.number(Topic::Symbol, [0, under, guess.symbol.into(), spot], given.into()),
        };

        let next_new = FIRST_TEMPLATE + self.introduced.len() as u32;
        require(symbol < next_new.into())?;
        let symbol = if symbol == u64::from(NEW_TEMPLATE) { next_new } else { symbol as Symbol };
        let changed = if as_guessed && breadth == 0 { &spots[..1] } else { &spots[..] };
        for key in changed {
            if self.guesses.len() < SPOTS_MAX || self.guesses.contains_key(key) {
                let guess = self.guesses.entry(*key).or_insert(Guess { symbol, ..Guess::default() });
                guess.habit.record(guess.symbol == symbol);
                guess.symbol = symbol;
            }
        }
        Ok(symbol)
    }

    fn introduce(&mut self, index: u32, template: &Template) {
        let class = *self.classes.entry(hash(template.class())).or_insert_with(|| {
            self.sightings.push((0, 0));
            self.sightings.len() as u32 - 1
        });
        self.introduced.push((index, class));
    }

    /// Codes the numbers of a record and, if it is a vertex, goes down into it.
    #[inline]
    fn code_record(&mut self, symbol: Symbol, template: &Template, values: &mut [u64], vertex: u32) -> Result<()> {
        let class = self.introduced[(symbol - FIRST_TEMPLATE) as usize].1;
        let depth = self.levels.len();
        let level = self.levels.last_mut().expect("the root is open");
        let (serial, count) = &mut self.sightings[class as usize];
        *count = if *serial == level.serial { COUNT_MAX.min(*count + 1) } else { 1 };
        *serial = level.serial;
        level.previous = (class, *count);
        let firsts = if *count == 1 { level.firsts + 1 } else { 0 };

        if !values.is_empty() {
            // Edges of one template lead to different places from different kinds of vertex.
            let owner = if template.role.is_edge() { level.class } else { 0 };
            let place = Place { symbol, class: mix(class.into(), owner.into()), depth, firsts, count: *count };
            self.numbers.code(&mut self.model, template, place, values)?;
        }
        if !template.role.is_edge() {
            require(depth <= DEPTH_MAX)?;
            self.open(Level { vertex, symbol, class, firsts, ..Level::default() });
        }
        Ok(())
    }
}

impl Walk<Encoder> {
    pub fn encode(&mut self, view: View) -> Result<()> {
        self.symbols.resize(view.templates.len(), None);
        self.open(Level::default());
        let (mut edges, mut values) = (view.graph.edges.iter().peekable(), Vec::new());
        for (vertex, &record) in (0..).zip(&view.graph.vertices) {
            if vertex != ROOT {
                self.close_until(Some(record.parent))?;
                self.encode_record(view, record, vertex, &mut values)?;
            }
            while let Some(&edge) = edges.next_if(|edge| edge.parent == vertex) {
                self.encode_record(view, edge, vertex, &mut values)?;
            }
        }
        self.close_until(None)
    }

    /// The templates that were used, in the order that a decoder needs them.
    pub fn introduced(&self) -> impl Iterator<Item = u32> {
        self.introduced.iter().map(|&(index, _)| index)
    }

    fn close_until(&mut self, vertex: Option<u32>) -> Result<()> {
        while self.levels.last().map(|level| level.vertex) != vertex {
            self.code_symbol(END)?;
            self.levels.pop();
        }
        Ok(())
    }

    fn encode_record(&mut self, view: View, record: Record, vertex: u32, values: &mut Vec<u64>) -> Result<()> {
        let known = self.symbols[record.template as usize];
        let symbol = self.code_symbol(known.unwrap_or(NEW_TEMPLATE))?;
        if known.is_none() {
            self.symbols[record.template as usize] = Some(symbol);
            self.introduce(record.template, view.template(record));
        }
        view.values(record).clone_into(values);
        self.code_record(symbol, view.template(record), values, vertex)
    }
}

impl Walk<Decoder<'_>> {
    /// Reads the tree of one graph, taking its records and numbers out of `cells_left`.
    pub fn decode(&mut self, templates: &[Template], cells_left: &mut u64) -> Result<Graph> {
        let mut graph = Graph { vertices: vec![Record::default()], ..Graph::default() };
        self.open(Level::default());
        while let Some(&Level { vertex: parent, .. }) = self.levels.last() {
            let symbol = self.code_symbol(END)?;
            let Some(index) = symbol.checked_sub(FIRST_TEMPLATE) else {
                self.levels.pop();
                continue;
            };
            let template = templates.get(index as usize).or_damaged()?;
            if index as usize == self.introduced.len() {
                self.introduce(index, template);
            }
            *cells_left = cells_left.checked_sub(1 + template.value_count as u64).or_damaged()?;
            let (vertex, start) = (graph.vertices.len(), graph.values.len());
            require(vertex + graph.edges.len() + start < CELLS_MAX && !self.model.coder.overran())?;

            graph.values.resize(start + template.value_count, 0);
            self.code_record(symbol, template, &mut graph.values[start..], vertex as u32)?;
            let records = if template.role.is_edge() { &mut graph.edges } else { &mut graph.vertices };
            records.push(Record { template: index, parent, values: start as u32 });
        }
        Ok(graph)
    }
}
