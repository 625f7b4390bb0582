//! Spots a reader that jumps through a file in equal steps, as one does that takes a variable from each record.

use std::ops::Range;

/// The kernel rounds reads to its pages, and reads a little ahead.
const SLACK_BYTES: u64 = 64 << 10;
/// Steps that must have repeated the one before.
const PROOF_REPEATS: u64 = 2;
const STEPS_AHEAD_MAX: u64 = 16;

/// The reads of one file.
#[derive(Default)]
pub(crate) struct Strides {
    /// What has been read since the last jump.
    last: Range<u64>,
    step: u64,
    repeats: u64,
    /// How many of the coming steps have been asked for.
    ahead: u64,
}

impl Strides {
    /// Notes a read, and gives the coming ones that should be fetched now. A jump passes over more than `gap_min`.
    pub fn note(&mut self, read: &Range<u64>, gap_min: u64, size: u64) -> Vec<Range<u64>> {
        if (self.last.start..=self.last.end + gap_min).contains(&read.start) {
            self.last.end = self.last.end.max(read.end);
            return Vec::new();
        }
        let step = read.start.saturating_sub(self.last.start);
        let is_repeat = step > 0 && step.abs_diff(self.step) <= SLACK_BYTES;
        let (repeats, asked) = if is_repeat { (self.repeats + 1, self.ahead.saturating_sub(1)) } else { (0, 0) };
        let ahead = if repeats < PROOF_REPEATS { 0 } else { STEPS_AHEAD_MAX.min(2 * repeats) };
        *self = Self { last: read.clone(), step, repeats, ahead };
        let offsets = (asked + 1..=ahead).map(|steps| read.start + steps * step);
        offsets.take_while(|offset| *offset < size).map(|offset| offset..offset + read.end - read.start).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::BLOCK_BYTES;

    fn fetched(offsets: impl Iterator<Item = u64>) -> Vec<u64> {
        let mut file = Strides::default();
        let coming = offsets.flat_map(|offset| file.note(&(offset..offset + 4096), BLOCK_BYTES, 300 * BLOCK_BYTES));
        coming.map(|read| read.start / BLOCK_BYTES).collect()
    }

    #[test]
    fn only_equal_jumps_are_fetched_ahead_of_and_each_once() {
        assert_eq!(fetched((0..100).map(|step| step * 3 * BLOCK_BYTES)), (12..300).step_by(3).collect::<Vec<_>>());
        assert_eq!(fetched((0..5000).map(|step| step * 4096)), [0; 0]);
        assert_eq!(fetched((0..17).map(|step| step * step * BLOCK_BYTES)), [0; 0]);
    }
}
