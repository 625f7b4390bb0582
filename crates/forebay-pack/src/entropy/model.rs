//! Learns how likely each decision is in its context.
//!
//! A context is a chain of facts, broadest first. Each prefix of the chain counts the bits it has seen and refines
//! the estimate of the prefix before it, so a new situation starts from what similar ones taught.

use foldhash::HashMap;

use super::Coder;

/// The most contexts remembered, which bounds a model to 17 MiB. Later ones rely on their prefixes.
const CONTEXTS_MAX: usize = 900_000;
/// Counts are halved here, so that the estimate fits in 64 bits.
const COUNT_MAX: u32 = 1 << 24;
/// How much of each kind of bit seen is given back to the broader estimate, in sixteenths of a count.
const DISCOUNT: u64 = 12;
/// Bit lengths up to this are counted out one by one; longer ones are spelled in binary.
const SHORT_LENGTH: u64 = 8;

/// What is being decided. It heads every chain of facts; the values are part of the format.
#[derive(Clone, Copy)]
pub enum Topic {
    Length = 1,
    Byte,
    Newline,
    Spaces,
    Indent,
    Expected,
    Symbol,
    RulesHold,
    RuleHolds,
    Base,
    Offset,
    Adopt,
    Order,
    Jump,
    Run,
    Flag,
    Step,
    Name,
    First,
}

/// Folds one more fact into a hash.
pub fn mix(hash: u64, fact: u64) -> u64 {
    let product = (hash.rotate_left(23) ^ fact).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ (product >> 32)
}

pub fn hash(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |hash, &byte| mix(hash, byte.into()))
}

pub struct Model<C> {
    pub coder: C,
    counts: HashMap<u64, [u32; 2]>,
}

impl<C: Coder> Model<C> {
    pub fn new(coder: C) -> Self {
        Self { coder, counts: HashMap::default() }
    }

    pub fn reserve(&mut self, contexts: usize) {
        self.counts.reserve(contexts);
    }

    /// A copy of what was learned, to go on with another coder.
    pub fn with<D>(&self, coder: D) -> Model<D> {
        Model { coder, counts: self.counts.clone() }
    }

    pub fn bit<const N: usize>(&mut self, topic: Topic, facts: [u64; N], bit: bool) -> bool {
        self.decide(topic, 0, facts, bit)
    }

    pub fn byte<const N: usize>(&mut self, topic: Topic, facts: [u64; N], byte: u8) -> u8 {
        self.binary(topic, 0, facts, 8, byte.into()) as u8
    }

    /// Codes a number whose exact value may recur.
    pub fn number<const N: usize>(&mut self, topic: Topic, facts: [u64; N], value: u64) -> u64 {
        self.length_then_digits(topic, facts, 12, value)
    }

    /// Codes a number of which only the rough size can be learned.
    pub fn noisy_number<const N: usize>(&mut self, topic: Topic, facts: [u64; N], value: u64) -> u64 {
        self.length_then_digits(topic, facts, 4, value)
    }

    pub fn signed<const N: usize>(&mut self, topic: Topic, facts: [u64; N], value: i64) -> i64 {
        let magnitude = self.number(topic, facts, value.unsigned_abs()) as i64;
        let negative = magnitude != 0 && self.decide(topic, u64::MAX, facts, value < 0);
        if negative { magnitude.wrapping_neg() } else { magnitude }
    }

    fn length_then_digits<const N: usize>(&mut self, topic: Topic, facts: [u64; N], learned: u64, value: u64) -> u64 {
        let given = u64::from(u64::BITS - value.leading_zeros());
        let mut length = 0;
        while length < SHORT_LENGTH && self.decide(topic, length, facts, given > length) {
            length += 1;
        }
        if length == SHORT_LENGTH {
            length = (length + self.binary(topic, 1, facts, 6, given.saturating_sub(length))).min(64);
        }
        if length < 2 {
            return length;
        }
        let raw = (length - 1).saturating_sub(learned);
        let learned = length - 1 - raw;
        let top = 1 << learned | self.binary(topic, length, facts, learned, value >> raw);
        (0..raw).rev().fold(top, |sum, place| sum << 1 | u64::from(self.coder.code(1 << 31, value >> place & 1 == 1)))
    }

    /// Codes the low `width` bits of `value`, each knowing those above it.
    fn binary<const N: usize>(&mut self, topic: Topic, tree: u64, facts: [u64; N], width: u64, value: u64) -> u64 {
        let leaf = (0..width).rev().fold(1, |node, place| {
            node << 1 | u64::from(self.decide(topic, tree << 16 | node, facts, value >> place & 1 == 1))
        });
        leaf - (1 << width)
    }

    /// Codes one bit. `node` says which bit of a larger value it is.
    fn decide<const N: usize>(&mut self, topic: Topic, node: u64, facts: [u64; N], bit: bool) -> bool {
        let mut key = mix(topic as u64, node);
        let keys = facts.map(|fact| {
            key = mix(key, fact);
            key
        });
        let known = keys.iter().map_while(|key| self.counts.get(key));
        let chance = known.fold(1 << 31, |broader, &counts| refine(broader, counts));
        let bit = self.coder.code(chance.clamp(64, (1 << 32) - 64) as u32, bit);

        // A broader context hears only what was news to the narrower one, since news is all it is asked about.
        for &key in keys.iter().rev() {
            if self.counts.len() == CONTEXTS_MAX && !self.counts.contains_key(&key) {
                continue;
            }
            let counts = self.counts.entry(key).or_default();
            counts[usize::from(bit)] += 1;
            match counts[usize::from(bit)] {
                1 => continue,
                COUNT_MAX => *counts = counts.map(|count| count.div_ceil(2)),
                _ => {}
            }
            break;
        }
        bit
    }
}

/// The chance of a set bit, out of 2^32, by absolute discounting.
fn refine(broader: u64, counts: [u32; 2]) -> u64 {
    let [clear, set] = counts.map(|count| u64::from(count) * 16);
    let [clear_given, set_given] = [clear, set].map(|count| count.min(DISCOUNT));
    (((set - set_given) << 32) + (clear_given + set_given) * broader) / (clear + set)
}
