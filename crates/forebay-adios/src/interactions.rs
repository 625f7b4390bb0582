//! Settings that are well spelled, yet lose data, are capped, or depend on one another.

use crate::check::{Effective, strength};
use crate::config::Setting;
use crate::engine::Engine;
use crate::finding::{Finding, Kind};
use crate::layout::Aggregation;
use crate::parameters::{Parameter, Use, default_of};
use crate::value::{Cure, truth};

const STRIPE_SIZE_MAX: u64 = 64 << 20;

pub(crate) fn judge(io: &Effective, parameter: &Parameter, setting: &Setting) -> Option<Finding> {
    let special = match io.engine {
        Engine::Bp5 => bp5(io, parameter.name, setting),
        Engine::Bp3 | Engine::Bp4 => bp4(io, parameter.name, setting),
        _ => None,
    };
    out_of_range(io, parameter, setting).or(special).or_else(|| unmet_condition(io, parameter, setting))
}

fn note(io: &Effective, setting: &Setting, message: impl AsRef<str>) -> Option<Finding> {
    Some(io.io.finding(setting, Kind::Note, message))
}

/// Values that BP3 and BP4 parse and then refuse.
pub(crate) fn out_of_range(io: &Effective, parameter: &Parameter, setting: &Setting) -> Option<Finding> {
    let cure = match (io.engine, parameter.name) {
        (Engine::Bp3 | Engine::Bp4 | Engine::Sst, "InitialBufferSize") if io.count(parameter.name) < 16 << 10 => {
            "16KB or more"
        }
        (Engine::Bp3 | Engine::Bp4, "StatsLevel") if io.count(parameter.name) > 5 => "0 to 5",
        _ => return None,
    };
    Some(io.cured(setting, &format!("'{}' makes Open throw", setting.value), Cure::Choose(cure.into())))
}

fn unmet_condition(io: &Effective, parameter: &Parameter, setting: &Setting) -> Option<Finding> {
    match parameter.used {
        Use::Always => None,
        Use::ByReaders => note(io, setting, "only readers use it"),
        Use::Never => {
            Some(io.removed(setting, Kind::Ignored, format!("{} parses it and never uses it", io.engine.name())))
        }
        Use::With(other, wanted) => {
            let given = io.text(other).unwrap_or(default_of(other));
            let is_met = match wanted {
                "" => !given.is_empty(),
                "true" => truth(given) == Some(true),
                _ => given.eq_ignore_ascii_case(wanted),
            };
            let equals = if wanted.is_empty() { "" } else { "=" };
            note(io, setting, format!("acts only with {other}{equals}{wanted}, which is not set")).filter(|_| !is_met)
        }
    }
}

fn undrained(io: &Effective, setting: &Setting) -> Option<Finding> {
    note(io, setting, "with BurstBufferDrain off, nothing copies output from this directory to its target")
}

fn bp5(io: &Effective, name: &str, setting: &Setting) -> Option<Finding> {
    match name {
        "BurstBufferPath" if setting.value.is_empty() => None,
        "BurstBufferPath" if io.is_off("BurstBufferDrain") => undrained(io, setting),
        "BurstBufferPath" => Some(io.removed(
            setting,
            Kind::Unsafe,
            "BP5's drain is broken: the writer exits 0 and the output is unreadable",
        )),
        "StripeSize" if io.count(name) > STRIPE_SIZE_MAX => {
            let reason = "it is capped at 64 MiB, and only aligns writes: Lustre's stripes come from lfs setstripe";
            Some(io.cured(setting, reason, Cure::Write(STRIPE_SIZE_MAX.to_string())))
        }
        "AggregationType" if setting.value.eq_ignore_ascii_case("auto") => Some(io.cured(
            setting,
            "'auto' is read as EveryoneWrites, not as the default",
            Cure::Write("TwoLevelShm".into()),
        )),
        "verbose"
            if io.count(name) > 0 && ["S3SecretKey", "S3SessionToken"].iter().any(|key| io.text(key).is_some()) =>
        {
            note(io, setting, "it prints this io's S3 secrets to the job's output")
        }
        "NumAggregators" | "AggregatorRatio" | "NumSubFiles" if io.count(name) > 0 => bp5_files(io, name, setting),
        _ => None,
    }
}

/// The three keys that decide how many files BP5 makes.
fn bp5_files(io: &Effective, name: &str, setting: &Setting) -> Option<Finding> {
    let (aggregators, ratio, files) =
        (io.count("NumAggregators"), io.count("AggregatorRatio"), io.count("NumSubFiles"));
    let aggregation = Aggregation::of(io);
    let ignored = |reason: &str| Some(io.removed(setting, Kind::Ignored, reason));
    match (name, aggregation) {
        ("AggregatorRatio", _) if aggregators > 0 => ignored("NumAggregators wins"),
        ("NumSubFiles", _) if files == aggregators || aggregators + ratio == 0 => None,
        ("NumSubFiles", Aggregation::EveryoneWrites | Aggregation::EveryoneWritesSerial) => {
            ignored(&format!("{aggregation:?} makes one file for each aggregator"))
        }
        ("NumSubFiles", _) if aggregators > 0 && files > aggregators => {
            let reason = format!("it is capped at NumAggregators, {aggregators}");
            Some(io.cured(setting, &reason, Cure::Choose("no more than that, or raise NumAggregators".into())))
        }
        ("NumSubFiles", _) => None,
        (_, Aggregation::TwoLevelShm) if files == 0 => note(
            io,
            setting,
            "TwoLevelShm keeps at least one aggregator and file on each node; NumSubFiles makes fewer files",
        ),
        (_, Aggregation::DataSizeBased) if files == 0 => {
            let finding =
                io.io.finding(setting, Kind::Ignored, "DataSizeBased counts its files with NumSubFiles; write that");
            Some(finding.mended_by(setting.rename("NumSubFiles").filter(|_| name == "NumAggregators")))
        }
        _ => None,
    }
}

/// The key that decides how many files BP3 and BP4 make, with its own name.
pub(crate) fn bp4_files_setting<'a>(io: &Effective<'a>) -> Option<(&'static str, &'a Setting)> {
    let names = ["SubStreams", "NumAggregators", "AggregatorRatio"].into_iter();
    let active = names.filter(|name| *name != "AggregatorRatio" || io.count(name) > 0);
    active.filter_map(|name| Some((name, io.setting(name)?))).max_by_key(|(_, setting)| strength(setting))
}

fn bp4(io: &Effective, name: &str, setting: &Setting) -> Option<Finding> {
    let beaten_by = |winner: &Setting| {
        let reason = format!("{} on line {} sets the same thing, and wins", winner.key, winner.line);
        (!std::ptr::eq(winner, setting)).then(|| io.removed(setting, Kind::Ignored, reason))
    };
    match name {
        "CollectiveMetadata" if io.is_off(name) => Some(io.removed(
            setting,
            Kind::Unsafe,
            "the writer exits 0 with no metadata, and a reader finds no variables",
        )),
        "BurstBufferPath" if setting.value.contains(|c: char| c.is_ascii_uppercase()) => {
            let reason = format!("it is read in lower case, as '{}'", setting.value.to_ascii_lowercase());
            Some(io.cured(setting, &reason, Cure::Choose("a path with no capitals".into())))
        }
        "BurstBufferPath" if !setting.value.is_empty() && io.is_off("BurstBufferDrain") => undrained(io, setting),
        "NodeLocal" | "Node-Local" => beaten_by(
            ["NodeLocal", "Node-Local"].iter().filter_map(|name| io.setting(name)).max_by_key(|each| strength(each))?,
        ),
        "SubStreams" | "NumAggregators" | "AggregatorRatio" => beaten_by(bp4_files_setting(io)?.1).or_else(|| {
            let message = "Open throws unless this divides the number of ranks";
            note(io, setting, message).filter(|_| name == "AggregatorRatio" && io.count(name) > 1)
        }),
        _ => None,
    }
}
