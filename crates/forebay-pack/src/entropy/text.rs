//! Codes short texts byte by byte.
//!
//! White space is coded apart from the bytes around it, so what is learned from JSON in one layout serves any other.

use super::{Coder, Model, Topic, hash};
use crate::error::{OrDamaged, Result, require};

/// How many bytes back each context reaches.
const REACH: [usize; 9] = [0, 1, 2, 3, 4, 6, 10, 16, 32];

/// The white space before a byte.
#[derive(Clone, Copy, Default)]
struct Gap {
    newline: bool,
    spaces: usize,
}

/// Codes a text of at most `length_max` bytes.
pub fn code<C: Coder>(model: &mut Model<C>, given: &[u8], length_max: usize) -> Result<Vec<u8>> {
    let length = model.number(Topic::Length, [0], given.len() as u64);
    require(length <= length_max as u64)?;
    let length = length as usize;

    let (mut text, mut history, mut indent) = (Vec::new(), Vec::new(), 0);
    while text.len() < length {
        let (gap, byte) = given.get(text.len()..).and_then(next_token).unwrap_or_default();
        let byte = code_byte(model, &history, byte);
        let gap = code_gap(model, &history, byte, &mut indent, gap)?;
        require(gap.spaces < length)?;
        text.extend(gap.newline.then_some(b'\n'));
        text.resize(text.len() + gap.spaces, b' ');
        text.push(byte);
        history.push(byte);
    }
    require(text.len() == length)?;
    Ok(text)
}

/// A model that has read `sample`.
pub fn primed(sample: &[u8]) -> Model<Discard> {
    let mut model = Model::new(Discard);
    model.reserve(sample.len() * 32);
    for (index, &byte) in sample.iter().enumerate() {
        code_byte(&mut model, &sample[..index], byte);
    }
    model
}

/// A coder for a model that is only learning.
pub struct Discard;

impl Coder for Discard {
    const ENCODING: bool = true;

    fn code(&mut self, _: u32, bit: bool) -> bool {
        bit
    }
}

fn next_token(text: &[u8]) -> Option<(Gap, u8)> {
    let (_, before_last) = text.split_last()?;
    let newline = before_last.starts_with(b"\n");
    let spaces = before_last[usize::from(newline)..].iter().take_while(|&&byte| byte == b' ').count();
    Some((Gap { newline, spaces }, text[usize::from(newline) + spaces]))
}

fn tail(history: &[u8], length: usize) -> u64 {
    hash(&history[history.len().saturating_sub(length)..])
}

fn code_byte<C: Coder>(model: &mut Model<C>, history: &[u8], byte: u8) -> u8 {
    model.byte(Topic::Byte, REACH.map(|length| tail(history, length)), byte)
}

fn code_gap<C: Coder>(model: &mut Model<C>, history: &[u8], next: u8, indent: &mut usize, gap: Gap) -> Result<Gap> {
    let after = match history.last() {
        Some(b'{' | b'[') => 1,
        Some(b',') => 2,
        Some(b':') => 3,
        _ => 0,
    };
    let role = after * 2 + u64::from(matches!(next, b'}' | b']'));
    let facts = [role, next.into(), tail(history, 1), tail(history, 4)];

    let newline = model.bit(Topic::Newline, facts, gap.newline);
    if newline {
        let change = model.signed(Topic::Indent, facts, gap.spaces as i64 - *indent as i64);
        *indent = (*indent as i64).checked_add(change).and_then(|sum| sum.try_into().ok()).or_damaged()?;
        return Ok(Gap { newline, spaces: *indent });
    }
    let spaces = model.number(Topic::Spaces, facts, gap.spaces as u64).try_into().ok().or_damaged()?;
    Ok(Gap { newline, spaces })
}
