//! A sequence of numbers, held as runs of equal steps.

/// `count` numbers, each `step` more than the one before.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Run {
    pub step: i64,
    pub count: u64,
}

/// Equal sequences have equal runs, since neighbours with one step are always joined.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Series {
    first: u32,
    /// What follows the first number.
    runs: Vec<Run>,
    last: u32,
    len: u64,
}

impl Series {
    pub fn of(first: u32) -> Self {
        Self { first, runs: Vec::new(), last: first, len: 1 }
    }

    pub fn push(&mut self, value: u32) {
        if self.len == 0 {
            *self = Self::of(value);
        } else {
            self.extend(Run { step: i64::from(value) - i64::from(self.last), count: 1 }).expect("it ends at the value");
        }
    }

    /// Continues a series that has begun, unless that would take it out of range.
    pub fn extend(&mut self, run: Run) -> Option<()> {
        let distance = run.step.checked_mul(run.count.try_into().ok()?)?;
        self.last = distance.checked_add(self.last.into())?.try_into().ok()?;
        self.len += run.count;
        match self.runs.last_mut() {
            Some(tail) if tail.step == run.step => tail.count += run.count,
            _ => self.runs.push(run),
        }
        Some(())
    }

    pub fn first(&self) -> u32 {
        self.first
    }

    pub fn last(&self) -> u32 {
        self.last
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn runs(&self) -> &[Run] {
        &self.runs
    }

    pub fn iter(&self) -> impl Iterator<Item = u32> {
        let steps = self.runs.iter().flat_map(|run| std::iter::repeat_n(run.step, run.count as usize));
        let first = (self.len > 0).then_some(self.first.into());
        first.into_iter().chain(steps).scan(0, |value: &mut i64, step| {
            *value += step;
            Some(*value as u32)
        })
    }

    /// How many decimal digits the numbers have in all.
    pub fn digits(&self) -> u64 {
        let digits = |value: i64| u64::from(value.checked_ilog10().unwrap_or(0) + 1);
        let mut value = i64::from(self.first);
        self.runs.iter().fold(digits(value), |sum, run| {
            let (start, count) = (value, run.count as i64);
            value += run.step * count;
            let alike = digits(start) == digits(value);
            sum + if alike {
                run.count * digits(value)
            } else {
                (1..=count).map(|n| digits(start + run.step * n)).sum()
            }
        })
    }
}
