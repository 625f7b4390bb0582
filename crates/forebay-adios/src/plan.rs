//! A plan for one checkpoint: what the user's config would do, and what we advise.

use std::path::Path;

use serde::Serialize;

use crate::check::{Effective, engine_finding};
use crate::config::{Config, Io};
use crate::engine::Version;
use crate::file::{ConfigFile, Format};
use crate::finding::Finding;
use crate::layout::Layout;
use crate::lustre::Target;
use crate::model::{self, Seconds, Write};
use crate::{Error, Result};

/// Lustre's limit.
const STRIPE_COUNT_MAX: u64 = 2000;
/// Within BP5's cap on StripeSize, so that writers that share a file can start on a stripe's edge.
const STRIPE_MIB: u64 = 16;

/// Who writes how much.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Job {
    /// The nodes that write.
    pub nodes: u64,
    /// The ranks that write on each.
    pub ranks_per_node: u64,
    /// One checkpoint of the whole job, spread evenly over the ranks.
    pub bytes: u64,
}

impl Job {
    pub(crate) fn ranks(&self) -> u64 {
        self.nodes.saturating_mul(self.ranks_per_node)
    }
}

/// What to plan for.
#[derive(Clone, Debug)]
pub struct Request<'a> {
    /// The writers.
    pub job: Job,
    /// The file system.
    pub target: Target,
    /// The job's ADIOS2.
    pub version: Version,
    /// The config in use now.
    pub config: Option<&'a ConfigFile>,
    /// The io that writes the checkpoint; needed when the config has several.
    pub io: Option<&'a str>,
    /// How many data files the advised config is to make; by default one for each node.
    pub files: Option<u64>,
    /// What each node can spare for Forebay's memory tier; by default its whole share.
    pub memory_bytes: Option<u64>,
    /// Where checkpoints go.
    pub directory: Option<&'a Path>,
}

/// A config's effect.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct Outcome {
    #[serde(flatten)]
    pub layout: Layout,
    pub stripe_count: u64,
    pub blocked_seconds: Write,
}

/// The plan. `Display` gives the report, and `Serialize` the same figures for scripts.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Plan {
    pub(crate) job: Job,
    pub(crate) target: Target,
    pub(crate) adios_version: String,
    pub(crate) io: String,
    /// With the user's config, or with none.
    pub(crate) current: Outcome,
    pub(crate) config_file: Option<String>,
    pub(crate) findings: Vec<Finding>,
    pub(crate) advised: Outcome,
    pub(crate) config: String,
    pub(crate) setstripe: String,
    pub(crate) share_bytes_per_node: u64,
    pub(crate) tier_bytes_per_node: u64,
    pub(crate) modelled_blocked_seconds_with_forebay: Seconds,
}

impl Plan {
    /// Fails if the numbers make no job, or if ADIOS2 would throw on the config.
    pub fn new(request: Request) -> Result<Self> {
        check_numbers(&request)?;
        let Request { job, version, .. } = request;
        let loaded = request.config.map(|file| Ok::<_, Error>((file, file.load()?))).transpose()?;
        let io = loaded.as_ref().map(|(file, config)| choose_io(file, config, request.io)).transpose()?.flatten();
        let name = io.map(|io| io.name.as_str()).or(request.io).unwrap_or("checkpoint");
        let mut findings = request.config.map(|file| file.check(version)).transpose()?.unwrap_or_default();
        let config_file = request.config.map(|file| file.name.clone());
        let in_file = |problem: String| Error::new(format!("{}:{problem}", config_file.as_deref().unwrap_or_default()));

        // ADIOS2 does not open a file that has the wrong name.
        let is_read = request.config.is_some_and(|file| file.name_finding().is_none());
        if let Some(fatal) = findings.iter().find(|finding| is_read && finding.stops_loading) {
            return Err(in_file(fatal.to_string()));
        }
        findings.retain(|finding| finding.is_fault() && (finding.io.is_empty() || finding.io == name));
        let current = outcome(io.filter(|_| is_read).unwrap_or(&Io::default()), &request, 1).map_err(in_file)?;

        // The advice goes through the same reader as the user's file, so what it promises is what it says.
        let files = request.files.unwrap_or(job.nodes);
        let format = request.config.map_or(Format::Xml, |file| file.format);
        let config = config_text(format, name, &advised_parameters(&job, files));
        let stripe_count = request.target.osts.div_ceil(files).min(STRIPE_COUNT_MAX);
        let advice = ConfigFile::new("advice", config.as_bytes()).load()?;
        let advised =
            outcome(advice.ios.first().unwrap_or(&Io::default()), &request, stripe_count).map_err(Error::new)?;

        let share = job.bytes.div_ceil(job.nodes);
        let tier = request.memory_bytes.unwrap_or(share);
        Ok(Self {
            job,
            adios_version: version.to_string(),
            io: name.into(),
            current,
            config_file,
            findings,
            config,
            setstripe: setstripe(&request, stripe_count),
            share_bytes_per_node: share,
            tier_bytes_per_node: tier,
            modelled_blocked_seconds_with_forebay: model::buffered(share, tier, advised.blocked_seconds.range),
            advised,
            target: request.target,
        })
    }
}

fn check_numbers(Request { job, target, files, .. }: &Request) -> Result<()> {
    let ranks = job.ranks();
    let problem = if ranks == 0 || ranks > i32::MAX as u64 {
        format!("--nodes times --ranks-per-node must be from 1 to {}, as in MPI", i32::MAX)
    } else if job.bytes < ranks.max(1000) {
        format!("--size is only {} bytes for the whole job; give its unit, as in 25TB", job.bytes)
    } else if target.osts == 0 {
        "--osts must be 1 or more".into()
    } else if target.ost_bytes_per_second.is_some_and(|rate| rate < 1_000_000) {
        "--ost-speed is under 1 MB a second; give its unit, as in 2GB".into()
    } else if files.is_some_and(|files| files == 0 || files > ranks) {
        format!("--files must be from 1 to the number of ranks, {ranks}")
    } else {
        return Ok(());
    };
    Err(Error::new(problem))
}

fn choose_io<'a>(file: &ConfigFile, config: &'a Config, name: Option<&str>) -> Result<Option<&'a Io>> {
    let names = || config.ios.iter().map(|io| format!("'{}'", io.name)).collect::<Vec<_>>().join(", ");
    let problem = match (name, &config.ios[..]) {
        (_, []) => return Ok(None),
        (None, [only]) => return Ok(Some(only)),
        (None, _) => "several ios".into(),
        (Some(name), _) => match config.io(name) {
            Some(io) => return Ok(Some(io)),
            None => format!("no io '{name}'"),
        },
    };
    Err(Error::new(format!("{}: {problem}; name the checkpoint's with --io: {}", file.name, names())))
}

/// The error starts with a line number.
fn outcome(io: &Io, request: &Request, stripe_count: u64) -> std::result::Result<Outcome, String> {
    let unknown_engine = || engine_finding(io, request.version).map_or_default(|finding| finding.to_string());
    let effective = Effective::of(io, request.version).ok_or_else(unknown_engine)?;
    if let Some(fatal) = effective.fatal() {
        return Err(fatal.to_string());
    }
    let layout = Layout::of(&effective, &request.job).map_err(|problem| format!("{}: {problem}", io.line))?;
    let blocked_seconds =
        Write::new(request.job.bytes, layout.writing_nodes, layout.data_files * stripe_count, &request.target);
    Ok(Outcome { layout, stripe_count, blocked_seconds })
}

fn advised_parameters(job: &Job, files: u64) -> Vec<(&'static str, String)> {
    let mut parameters = vec![("AggregationType", "TwoLevelShm".into())];
    let aggregators = files.next_multiple_of(job.nodes);
    if files > job.nodes {
        parameters.push(("NumAggregators", aggregators.to_string()));
    }
    if files != job.nodes {
        parameters.push(("NumSubFiles", files.to_string()));
    }
    if files < aggregators {
        parameters.push(("StripeSize", (STRIPE_MIB << 20).to_string()));
    }
    parameters
}

fn config_text(format: Format, io: &str, parameters: &[(&str, String)]) -> String {
    let escaped = |escape: fn(u32) -> String, special: &str| -> String {
        io.chars().map(|c| if c.is_control() || special.contains(c) { escape(c.into()) } else { c.into() }).collect()
    };
    match format {
        Format::Xml => {
            let lines =
                parameters.iter().map(|(key, value)| format!("      <parameter key=\"{key}\" value=\"{value}\"/>\n"));
            format!(
                "<adios-config>\n  <io name=\"{}\">\n    <engine type=\"BP5\">\n{}    </engine>\n  </io>\n</adios-config>\n",
                escaped(|code| format!("&#{code};"), "&<>\""),
                lines.collect::<String>()
            )
        }
        Format::Yaml => {
            let lines: String = parameters.iter().map(|(key, value)| format!("    {key}: {value}\n")).collect();
            format!("- IO: \"{}\"\n  Engine:\n    Type: BP5\n{lines}", escaped(|code| format!("\\x{code:02x}"), "\\\""))
        }
    }
}

fn setstripe(request: &Request, stripe_count: u64) -> String {
    // Setting a layout replaces the old one, pool and all.
    let pool = request.target.pool.as_ref().map_or_default(|pool| format!(" -p {}", shell_word(pool.as_bytes())));
    let directory = request.directory.map_or("DIR".into(), |directory| {
        let bytes = directory.as_os_str().as_encoded_bytes();
        format!("{}{}", if bytes.starts_with(b"-") { "./" } else { "" }, shell_word(bytes))
    });
    format!("lfs setstripe -c {stripe_count} -S {STRIPE_MIB}M{pool} {directory}")
}

/// The bytes as one word of a shell command that fits on one line.
fn shell_word(bytes: &[u8]) -> String {
    match str::from_utf8(bytes) {
        Ok(text) if text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-+".contains(c)) => text.into(),
        Ok(text) if !text.contains(char::is_control) => format!("'{}'", text.replace('\'', r"'\''")),
        _ => format!("$'{}'", bytes.escape_ascii()),
    }
}
