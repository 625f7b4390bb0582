//! A run of consecutive ids, the unit of every notation here.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use crate::Error;

/// The ids from `first` to `last`, both included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub first: u32,
    pub last: u32,
}

impl Span {
    pub fn of(id: u32) -> Self {
        Self { first: id, last: id }
    }

    pub fn len(self) -> u64 {
        u64::from(self.last - self.first) + 1
    }

    pub fn ids(self) -> RangeInclusive<u32> {
        self.first..=self.last
    }
}

impl FromStr for Span {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        match (id(first), id(last)) {
            (Some(first), Some(last)) if first <= last => Ok(Self { first, last }),
            (Some(_), Some(_)) => Err(Error::new(text, "counts down; put the lower number first")),
            _ => Err(Error::new(text, "is not a number below 2^32 or a range such as 1-4")),
        }
    }
}

/// Reads a number that is all digits.
pub fn id(digits: &str) -> Option<u32> {
    digits.parse().ok().filter(|_| !digits.starts_with('+'))
}

/// Adds `span` to the end of `spans`, joined to the last one if it continues it.
pub fn push(spans: &mut Vec<Span>, span: Span) {
    match spans.last_mut() {
        Some(tail) if tail.last.checked_add(1) == Some(span.first) => tail.last = span.last,
        _ => spans.push(span),
    }
}

/// How many ids come before the first occurrence of `id`.
pub fn position(spans: &[Span], id: u32) -> Option<u64> {
    let index = spans.iter().position(|span| span.ids().contains(&id))?;
    Some(count(&spans[..index]) + u64::from(id - spans[index].first))
}

/// The id that `index` others come before.
pub fn get(spans: &[Span], mut index: u64) -> Option<u32> {
    for span in spans {
        if index < span.len() {
            return Some(span.first + index as u32);
        }
        index -= span.len();
    }
    None
}

pub fn count(spans: &[Span]) -> u64 {
    spans.iter().map(|span| span.len()).sum()
}

/// Writes `1-3,5`, each id padded with zeros to `width`.
pub fn write(f: &mut fmt::Formatter, spans: &[Span], width: usize) -> fmt::Result {
    for (index, Span { first, last }) in spans.iter().enumerate() {
        write!(f, "{}{first:0width$}", if index == 0 { "" } else { "," })?;
        if first != last {
            write!(f, "-{last:0width$}")?;
        }
    }
    Ok(())
}
