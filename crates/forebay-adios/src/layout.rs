//! The files that a BP4 or BP5 writer makes, and who writes them.

use serde::Serialize;

use crate::check::Effective;
use crate::engine::Engine;
use crate::interactions::bp4_files_setting;
use crate::plan::Job;
use crate::value::{self, Type};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Aggregation {
    TwoLevelShm,
    EveryoneWrites,
    EveryoneWritesSerial,
    DataSizeBased,
}

impl Aggregation {
    pub fn of(io: &Effective) -> Self {
        match io.text("AggregationType").unwrap_or_default().to_ascii_lowercase().as_str() {
            "everyonewrites" | "auto" => Self::EveryoneWrites,
            "everyonewritesserial" => Self::EveryoneWritesSerial,
            "datasizebased" => Self::DataSizeBased,
            _ => Self::TwoLevelShm,
        }
    }
}

/// One output directory.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct Layout {
    pub engine: &'static str,
    /// `data.0` and up.
    pub data_files: u64,
    pub other_files: Vec<&'static str>,
    /// How many nodes write at one time.
    pub writing_nodes: u64,
    /// The shared memory through which a node's ranks hand their data to its aggregators.
    pub shared_bytes_per_node: u64,
}

impl Layout {
    /// The error says why there is no such directory.
    pub fn of(io: &Effective, job: &Job) -> Result<Self, String> {
        match io.engine {
            Engine::Bp5 => Ok(bp5(io, job)),
            Engine::Bp4 => bp4(io, job),
            _ => Err("plans are for the engines BP4 and BP5; choose an io that uses one, or leave --config out".into()),
        }
    }
}

fn or_else(count: u64, default: u64) -> u64 {
    if count == 0 { default } else { count }
}

fn bp5(io: &Effective, job: &Job) -> Layout {
    const MAX_SHM_SIZE: &str = "4294762496";
    let capped = |name| io.count(name).min(job.ranks());
    let by_ratio = job.ranks().checked_div(capped("AggregatorRatio")).unwrap_or(0);
    let asked_aggregators = or_else(capped("NumAggregators"), or_else(by_ratio, capped("NumSubFiles")));
    let asked_files = capped("NumSubFiles").min(asked_aggregators);

    let aggregation = Aggregation::of(io);
    let aggregators_per_node = (asked_aggregators / job.nodes).clamp(1, job.ranks_per_node);
    let data_files = match aggregation {
        Aggregation::TwoLevelShm => or_else(asked_files, u64::MAX).min(aggregators_per_node * job.nodes),
        Aggregation::EveryoneWrites | Aggregation::EveryoneWritesSerial => or_else(asked_aggregators, job.nodes),
        Aggregation::DataSizeBased => or_else(asked_files, job.nodes),
    };
    let takes_turns = matches!(aggregation, Aggregation::EveryoneWritesSerial | Aggregation::DataSizeBased);

    // An aggregator that serves other ranks holds two buffers of a rank's size, up to MaxShmSize.
    let segments = match aggregation {
        Aggregation::TwoLevelShm => aggregators_per_node.min(job.ranks_per_node - aggregators_per_node),
        _ => 0,
    };
    let segment_max = value::whole(Type::Size, io.text("MaxShmSize").unwrap_or(MAX_SHM_SIZE)).unwrap_or(0) as u64;
    Layout {
        engine: "BP5",
        data_files,
        other_files: vec!["md.0", "md.idx", "mmd.0", "profiling.json"],
        writing_nodes: if takes_turns { data_files.min(job.nodes) } else { job.nodes },
        shared_bytes_per_node: segments * (job.bytes / job.ranks()).saturating_mul(2).min(segment_max),
    }
}

fn bp4(io: &Effective, job: &Job) -> Result<Layout, String> {
    let (ranks, ratio) = (job.ranks(), io.count("AggregatorRatio"));
    if ratio > 0 && !ranks.is_multiple_of(ratio) {
        return Err(format!(
            "BP4 throws at Open, as AggregatorRatio {ratio} does not divide {ranks} ranks; change either"
        ));
    }
    let data_files = match bp4_files_setting(io) {
        Some(("AggregatorRatio", _)) => ranks / ratio,
        Some((name, _)) => or_else(io.count(name).min(ranks), job.nodes),
        None => job.nodes,
    };
    let profile = (!io.is_off("Profile")).then_some("profiling.json");
    Ok(Layout {
        engine: "BP4",
        data_files,
        other_files: ["md.0", "md.idx"].into_iter().chain(profile).collect(),
        writing_nodes: data_files.min(job.nodes),
        shared_bytes_per_node: 0,
    })
}
