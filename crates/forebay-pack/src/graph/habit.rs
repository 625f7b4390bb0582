//! The track record of a prediction that is made again and again.

use crate::entropy::Coder;

/// After this many successes in a row a prediction is trusted, if it never failed or if it did.
const TRUSTED_UNBROKEN: u32 = 16;
const TRUSTED: u32 = 256;

#[derive(Clone, Copy, Default)]
pub struct Habit {
    successes: u32,
    /// The successes before each of the last two failures, older first.
    earlier: [Option<u32>; 2],
}

impl Habit {
    /// Whether a failure now would keep a rhythm, as when every ninth node is different.
    #[inline]
    pub fn is_due(&self) -> bool {
        self.earlier[0] == Some(self.successes)
    }

    /// Whether the prediction can do without a model. Nearly all of a large machine is coded this cheaply.
    #[inline]
    pub fn is_trusted(&self) -> bool {
        self.successes >= if self.earlier[1].is_none() { TRUSTED_UNBROKEN } else { TRUSTED } && !self.is_due()
    }

    /// Codes whether a trusted prediction holds. Each doubling of its successes halves the chance that it fails.
    #[inline]
    pub fn code(&self, coder: &mut impl Coder, holds: bool) -> bool {
        !coder.code(1 << (27 - self.successes.ilog2().min(24)), !holds)
    }

    #[inline]
    pub fn record(&mut self, success: bool) {
        match success {
            true => self.successes = self.successes.saturating_add(1),
            false => *self = Self { successes: 0, earlier: [self.earlier[1], Some(self.successes)] },
        }
    }
}
