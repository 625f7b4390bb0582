//! How a file is cut into the parts of an upload.

use std::ops::Range;

use forebay_origin::PartLimits;
use serde::{Deserialize, Serialize};

/// A file's size is not known while it is written, so parts double in size this many times over the origin's count.
const STEPS: u32 = 10;
/// Past any origin's own limit, and small enough to go through part by part.
const FILE_BYTES_MAX: u64 = 16 << 40;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Parts {
    pub first_bytes: u64,
    per_step: u32,
}

impl Parts {
    pub fn new(first_bytes: u64, limits: PartLimits) -> Self {
        Self { first_bytes: first_bytes.max(limits.size_min), per_step: (limits.count_max / STEPS).max(1) }
    }

    pub fn file_bytes_max(&self) -> u64 {
        self.step_start(STEPS).min(FILE_BYTES_MAX)
    }

    pub fn range(&self, number: u32) -> Range<u64> {
        let (step, within) = (number / self.per_step, number % self.per_step);
        let start = self.step_start(step) + u64::from(within) * (self.first_bytes << step);
        start..start + (self.first_bytes << step)
    }

    /// The parts that hold any of `bytes`.
    pub fn numbers(&self, bytes: Range<u64>) -> Range<u32> {
        if bytes.is_empty() { 0..0 } else { self.number(bytes.start)..self.number(bytes.end - 1) + 1 }
    }

    fn number(&self, offset: u64) -> u32 {
        let step = (offset / self.step_start(1) + 1).ilog2();
        step * self.per_step + ((offset - self.step_start(step)) / (self.first_bytes << step)) as u32
    }

    fn step_start(&self, step: u32) -> u64 {
        (self.first_bytes * u64::from(self.per_step)).saturating_mul((1 << step) - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_adjoin_and_reach_the_largest_s3_object_within_its_limits() {
        let parts = Parts::new(8 << 20, PartLimits { size_min: 5 << 20, size_max: 5 << 30, count_max: 10_000 });
        let mut end = 0;
        for number in 0..10_000 {
            let range = parts.range(number);
            assert_eq!((range.start, parts.numbers(range.clone())), (end, number..number + 1));
            assert!(range.end - range.start <= 5 << 30);
            end = range.end;
        }
        assert!(end == parts.file_bytes_max() && end > 5 << 40);
    }
}
