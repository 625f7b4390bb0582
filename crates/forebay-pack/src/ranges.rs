//! Writes a sequence of numbers for people to read: `[0-43]x32`, `[0-86:2]`, `[1-4]*18`.

use std::fmt;

use crate::slots::Slot;

/// The most runs that a repeated list is looked for in.
const PERIOD_MAX: usize = 8;

/// `count` numbers from `first` on, `stride` apart, each given `each` times.
#[derive(Clone, Copy, PartialEq)]
struct Run {
    first: u64,
    stride: u64,
    count: u64,
    each: u64,
}

impl Run {
    fn last(self) -> u64 {
        self.first + self.stride * (self.count - 1)
    }
}

pub struct Ranges {
    runs: Vec<Run>,
    spelling: Slot,
}

impl Ranges {
    pub fn new(values: impl Iterator<Item = u64>, spelling: Slot) -> Self {
        let mut runs: Vec<Run> = Vec::new();
        let mut values = values.peekable();
        while let Some(value) = values.next() {
            let each = 1 + std::iter::from_fn(|| values.next_if_eq(&value)).count() as u64;
            let stride = runs.last().filter(|run| run.each == each).and_then(|run| value.checked_sub(run.last()));
            match (runs.last_mut(), stride) {
                (Some(run), Some(stride)) if run.count > 1 && stride == run.stride => run.count += 1,
                // Any two numbers have a stride, so a wide one is believed only if the next number keeps it.
                (Some(run), Some(stride))
                    if run.count == 1
                        && (stride == 1 || each > 1 || values.peek() == value.checked_add(stride).as_ref()) =>
                {
                    (run.stride, run.count) = (stride, 2);
                }
                _ => runs.push(Run { first: value, stride: 0, count: 1, each }),
            }
        }
        Self { runs, spelling }
    }

    /// Whether there are two different numbers.
    pub fn varies(&self) -> bool {
        self.runs.len() > 1 || self.runs.iter().any(|run| run.count > 1)
    }

    /// Writes runs that have the same `each` in one bracket.
    fn write_list(&self, f: &mut fmt::Formatter, runs: &[Run], times: usize) -> fmt::Result {
        let spell = |value| {
            let mut text = Vec::new();
            self.spelling.write(value, &mut text);
            String::from_utf8_lossy_owned(text)
        };
        let range = |run: &Run| match (run.count, run.stride) {
            (1, _) => spell(run.first),
            (_, 1) => format!("{}-{}", spell(run.first), spell(run.last())),
            (_, stride) => format!("{}-{}:{stride}", spell(run.first), spell(run.last())),
        };
        write!(f, "[{}]", runs.iter().map(range).collect::<Vec<_>>().join(","))?;
        if runs[0].each > 1 {
            write!(f, "*{}", runs[0].each)?;
        }
        if times > 1 { write!(f, "x{times}") } else { Ok(()) }
    }
}

/// The shortest list at the start of `runs` that comes again at once: its length, and how often it comes.
fn repeat(runs: &[Run]) -> Option<(usize, usize)> {
    (1..=PERIOD_MAX.min(runs.len() / 2))
        .map(|period| (period, runs.chunks(period).take_while(|&list| list == &runs[..period]).count()))
        .find(|&(_, times)| times > 1)
}

impl fmt::Display for Ranges {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut separator = "";
        for mut runs in self.runs.chunk_by(|a, b| a.each == b.each) {
            while !runs.is_empty() {
                let unrepeated = || (1..runs.len()).find(|&at| repeat(&runs[at..]).is_some()).unwrap_or(runs.len());
                let (length, times) = repeat(runs).unwrap_or_else(|| (unrepeated(), 1));
                f.write_str(std::mem::replace(&mut separator, ","))?;
                self.write_list(f, &runs[..length], times)?;
                runs = &runs[length * times..];
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn show(values: impl IntoIterator<Item = u64>) -> String {
        Ranges::new(values.into_iter(), Slot::Decimal).to_string()
    }

    #[test]
    fn sequences_fold_into_nested_ranges() {
        assert_eq!(show((0..32).flat_map(|_| 0..44)), "[0-43]x32");
        assert_eq!(show((0..44).map(|n| n * 2)), "[0-86:2]");
        assert_eq!(show((1..5).flat_map(|n| [n; 18])), "[1-4]*18");
        assert_eq!(show([9, 0, 1, 5, 6, 0, 1, 5, 6, 3, 3]), "[9],[0-1,5-6]x2,[3]*2");
        assert_eq!(show([1, 7, 8, 9]), "[1,7-9]");
    }
}
