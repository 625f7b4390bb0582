//! Sets of ids, as RFC 22 writes them.

use std::fmt;
use std::str::FromStr;

use crate::Error;
use crate::span::{self, Span};

/// A set of non-negative integers, written `1-3,5-6,42`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Idset {
    /// Ascending, with a gap after each.
    pub(crate) spans: Vec<Span>,
}

impl Idset {
    /// How many ids the set holds.
    pub fn len(&self) -> u64 {
        span::count(&self.spans)
    }

    /// Whether the set holds no id.
    pub fn is_empty(&self) -> bool {
        self.spans.is_empty()
    }

    /// Whether the set holds `id`.
    pub fn contains(&self, id: u32) -> bool {
        self.position(id).is_some()
    }

    /// How many ids are lower than `id`, if the set holds it.
    pub fn position(&self, id: u32) -> Option<u64> {
        span::position(&self.spans, id)
    }

    /// The id that `index` others are lower than.
    pub fn get(&self, index: u64) -> Option<u32> {
        span::get(&self.spans, index)
    }

    /// The ids, ascending.
    pub fn iter(&self) -> impl Iterator<Item = u32> {
        self.spans.iter().flat_map(|span| span.ids())
    }

    /// The ids that are in any of `sets`.
    pub fn union<'a>(sets: impl IntoIterator<Item = &'a Self>) -> Self {
        Self::covering(sets.into_iter().flat_map(|set| &set.spans).copied().collect())
    }

    fn covering(mut unsorted: Vec<Span>) -> Self {
        unsorted.sort_unstable_by_key(|span| span.first);
        let mut spans: Vec<Span> = Vec::new();
        for span in unsorted {
            match spans.last_mut() {
                Some(tail) if span.first <= tail.last => tail.last = tail.last.max(span.last),
                _ => span::push(&mut spans, span),
            }
        }
        Self { spans }
    }
}

impl FromIterator<u32> for Idset {
    fn from_iter<I: IntoIterator<Item = u32>>(ids: I) -> Self {
        Self::covering(ids.into_iter().map(Span::of).collect())
    }
}

impl FromStr for Idset {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let text = text.trim();
        let list = text.strip_circumfix('[', ']').unwrap_or(text);
        let mut spans: Vec<Span> = Vec::new();
        for item in list.split(',').filter(|_| !list.is_empty()) {
            let span: Span = item.parse()?;
            if item.split('-').any(|id| id.len() > 1 && id.starts_with('0')) {
                return Err(Error::new(item, "has a leading zero, which an idset does not allow"));
            }
            if spans.last().is_some_and(|tail| tail.last >= span.first) {
                return Err(Error::new(item, "is out of order; an idset lists each id once, ascending"));
            }
            span::push(&mut spans, span);
        }
        Ok(Self { spans })
    }
}

impl fmt::Display for Idset {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        span::write(f, &self.spans, 0)
    }
}
