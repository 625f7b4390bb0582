//! Spots a reader that takes a little here and there from a file, for whom whole blocks would be nearly all waste.

use std::collections::HashSet;
use std::ops::Range;

const GLANCE_BYTES_MAX: u64 = 32 << 10;
/// Two reads in one patch are not here and there.
pub(crate) const PATCH_BYTES: u64 = 128 << 10;
/// A reader that comes back to a patch, or reads more, once in so many patches will want the rest too.
const PATCHES_PER_RETURN_MIN: usize = 8;
/// A reader that goes on for longer is given whole blocks, since we can no longer tell whether it comes back.
const PATCHES_MAX: usize = 1 << 16;

/// The reads of one file.
#[derive(Default)]
pub(crate) struct Glances {
    patches: HashSet<u64>,
    others: usize,
}

impl Glances {
    /// Notes a read, and says whether it is better served by its own bytes alone.
    pub fn note(&mut self, read: &Range<u64>) -> bool {
        if self.patches.len() == PATCHES_MAX {
            return false;
        }
        let is_glance = read.end - read.start <= GLANCE_BYTES_MAX && self.patches.insert(read.start / PATCH_BYTES);
        self.others += usize::from(!is_glance);
        is_glance && self.others * PATCHES_PER_RETURN_MIN <= self.patches.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_reader_that_never_comes_back_goes_on_glancing() {
        let glances = |offsets: &mut dyn Iterator<Item = u64>| {
            let mut file = Glances::default();
            offsets.filter(|offset| file.note(&(*offset..offset + 4096))).count()
        };
        assert_eq!(glances(&mut (0..100).map(|step| step * 2 * PATCH_BYTES)), 100);
        assert_eq!(glances(&mut (0..100).map(|step| step * PATCH_BYTES / 4)), 1);
        let mut random = fastrand::Rng::with_seed(1);
        assert!(glances(&mut (0..10_000).map(|_| random.u64(..1000 * PATCH_BYTES))) < 400);
    }
}
