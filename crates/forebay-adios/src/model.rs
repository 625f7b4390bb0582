//! How long a checkpoint takes: its size over the lesser of what the nodes can send and what the OSTs can take.
//!
//! The rates come from four single timings in <https://github.com/ornladios/ADIOS2/issues/4621>. They do not show that
//! fewer writers are faster, so the model has no term for contention.

use serde::Serialize;

use crate::lustre::Target;

const GB: f64 = 1e9;

/// LUMI-P, 32 OSTs on disks: 25 TB from 512 nodes in 400 s, and twice as much from 1024 in 800 s.
const DISK_OST_RATE: f64 = 25e12 / 400.0 / 32.0;
/// LUMI-F, flash: 70 s from both 512 and 1024 nodes, so the nodes were the limit.
pub(crate) const NODE_RATE: f64 = 25e12 / 70.0 / 512.0;
/// The most seen from LUMI-F's 58 OSTs. They were not the limit, so this is a floor.
const FLASH_OST_RATE: f64 = 50e12 / 70.0 / 58.0;
/// How fast a node might at best copy into memory through a mount. An assumption, not a measurement.
pub(crate) const MEMORY_RATE_MAX: f64 = 4.0 * GB;
/// How far off, either way, a fit to single timings on one shared machine is taken to be. A judgement.
const SPREAD: f64 = 2.0;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(crate) struct Seconds {
    pub low: f64,
    pub high: f64,
}

pub(crate) fn ost_rate(target: &Target) -> f64 {
    target.ost_bytes_per_second.map_or(if target.is_flash { FLASH_OST_RATE } else { DISK_OST_RATE }, |rate| rate as f64)
}

/// A write to Lustre.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(crate) struct Write {
    #[serde(flatten)]
    pub range: Seconds,
    pub fitted: f64,
    pub limited_by: &'static str,
}

impl Write {
    /// `stripes` counts those of all the files together.
    pub fn new(bytes: u64, writing_nodes: u64, stripes: u64, target: &Target) -> Self {
        let from_nodes = writing_nodes as f64 * NODE_RATE;
        let into_osts = stripes.min(target.osts) as f64 * ost_rate(target);
        let fitted = bytes as f64 / from_nodes.min(into_osts);
        let limited_by = if into_osts < from_nodes { "OSTs" } else { "nodes" };
        Self { range: Seconds { low: fitted / SPREAD, high: fitted * SPREAD }, fitted, limited_by }
    }
}

/// Time blocked when each node copies its share into memory, and what does not fit waits for the drain.
///
/// At worst the copy is no faster than a node's write to flash, since that limit may have been ADIOS2's own.
pub(crate) fn buffered(share_bytes: u64, memory_bytes: u64, drain: Seconds) -> Seconds {
    let share = share_bytes as f64;
    let overflow = share_bytes.saturating_sub(memory_bytes) as f64 / share;
    Seconds {
        low: (share / MEMORY_RATE_MAX).max(overflow * drain.low),
        high: (share / NODE_RATE).max(overflow * drain.high),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TB: u64 = 1_000_000_000_000;

    #[test]
    fn it_gives_back_the_timings_that_it_was_fitted_to() {
        let (disk, flash) = (Target::with_osts(32), Target { is_flash: true, ..Target::with_osts(58) });
        for (size, nodes, target, seconds) in
            [(25, 512, &disk, 400.0), (50, 1024, &disk, 800.0), (25, 512, &flash, 70.0), (50, 1024, &flash, 70.0)]
        {
            assert_eq!(Write::new(size * TB, nodes, nodes, target).fitted.round(), seconds);
        }
    }

    #[test]
    fn its_range_holds_the_two_timings_left_out_of_the_fit() {
        for (writers, osts, fitted, seen) in [(512, 1349, 70.0, 50.0), (32, 32, 1120.0, 1200.0)] {
            let write = Write::new(25 * TB, writers, writers, &Target::with_osts(osts));
            assert_eq!(write.fitted.round(), fitted);
            assert!((write.range.low..write.range.high).contains(&seen));
        }
    }

    #[test]
    fn what_does_not_fit_in_memory_waits_for_the_drain() {
        let drain = Seconds { low: 200.0, high: 800.0 };
        assert_eq!(buffered(40_000_000_000, 40_000_000_000, drain).low, 10.0);
        assert_eq!(buffered(40_000_000_000, 10_000_000_000, drain), Seconds { low: 150.0, high: 600.0 });
    }
}
