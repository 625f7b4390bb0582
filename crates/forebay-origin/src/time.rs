//! Times as signed numbers, since files can be dated before 1970.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

pub(crate) const SECOND: i128 = 1_000_000_000;

/// Nanoseconds since 1970.
pub(crate) fn nanoseconds(time: SystemTime) -> i128 {
    match time.duration_since(UNIX_EPOCH) {
        Ok(after) => after.as_nanos() as i128,
        Err(before) => -(before.duration().as_nanos() as i128),
    }
}

pub(crate) fn system_time(nanoseconds: i128) -> SystemTime {
    let span = Duration::new((nanoseconds.abs() / SECOND) as u64, (nanoseconds.abs() % SECOND) as u32);
    if nanoseconds < 0 { UNIX_EPOCH.checked_sub(span) } else { UNIX_EPOCH.checked_add(span) }.unwrap_or(UNIX_EPOCH)
}

/// How far `time` is past a whole second.
pub fn past_second(time: SystemTime) -> Duration {
    Duration::new(0, split(time).1)
}

/// Seconds and nanoseconds, as in a `timespec`.
pub(crate) fn split(time: SystemTime) -> (i64, u32) {
    let nanoseconds = nanoseconds(time);
    (nanoseconds.div_euclid(SECOND) as i64, nanoseconds.rem_euclid(SECOND) as u32)
}
