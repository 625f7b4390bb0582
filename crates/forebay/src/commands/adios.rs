//! `forebay adios`: what an ADIOS2 config really does, and what a checkpoint will cost.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{ArgGroup, Args, Subcommand};
use forebay_adios::lustre::Target;
use forebay_adios::{ConfigFile, Finding, Job, Request, Version};
use forebay_config::parse_size;

/// Check an ADIOS2 config, or plan a checkpoint on Lustre
#[derive(Args)]
pub struct Adios {
    #[command(subcommand)]
    verb: Verb,

    /// The ADIOS2 that the program uses, from 2.8 to 2.12
    #[arg(long, global = true, value_name = "V", default_value_t = Version::NEWEST)]
    adios_version: Version,
}

#[derive(Subcommand)]
enum Verb {
    Check(Check),
    Plan(Plan),
}

impl Adios {
    pub fn run(self) -> Result<ExitCode> {
        match self.verb {
            Verb::Check(check) => check.run(self.adios_version),
            Verb::Plan(plan) => plan.run(self.adios_version),
        }
    }
}

/// List each key that ADIOS2 ignores, misreads or loses data by, and exit 1 if there is any
#[derive(Args)]
struct Check {
    /// The XML or YAML config
    file: PathBuf,

    /// Print a list of {io, key, line, kind, message}
    #[arg(long)]
    json: bool,

    /// Print the mended file, with its comments; exit 1 only if a fault is left in it
    #[arg(long, conflicts_with = "json")]
    fix: bool,
}

impl Check {
    fn run(self, version: Version) -> Result<ExitCode> {
        let file = ConfigFile::read(&self.file)?;
        let mut findings = file.check(version)?;
        let name = self.file.display().to_string();
        if self.fix {
            let mended = file.fix(version)?;
            write_findings(io::stderr(), &name, &findings)?;
            findings = mended.check_content(version)?;
            findings.retain(Finding::is_fault);
            write_findings(io::stderr(), "left for you to mend, in the output", &findings)?;
            io::stdout().write_all(mended.text().as_bytes())?;
        } else if self.json {
            writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&findings)?)?;
        } else {
            write_findings(io::stdout(), &name, &findings)?;
            match findings.iter().filter(|finding| finding.is_fault()).count() {
                0 => writeln!(io::stdout(), "No faults for ADIOS2 {version}.")?,
                faults => writeln!(io::stdout(), "Faults for ADIOS2 {version}: {faults}. --fix prints a mended file.")?,
            }
        }
        Ok(if findings.iter().any(Finding::is_fault) { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }
}

fn write_findings(mut out: impl Write, place: &str, findings: &[Finding]) -> io::Result<()> {
    out.write_all(findings.iter().map(|finding| format!("{place}:{finding}\n")).collect::<String>().as_bytes())
}

/// Predict a checkpoint's files, memory and time on Lustre, and print a config and an `lfs setstripe` line for it
#[derive(Args)]
#[command(group(ArgGroup::new("lustre").required(true).multiple(true)))]
struct Plan {
    /// The nodes that write
    #[arg(long, value_name = "N")]
    nodes: u64,

    /// The ranks that write on each node
    #[arg(long, value_name = "N")]
    ranks_per_node: u64,

    /// One checkpoint of the whole job, such as 25TB
    #[arg(long, value_parser = parse_size)]
    size: u64,

    /// The number of usable OSTs
    #[arg(long, value_name = "N", group = "lustre", conflicts_with = "lfs_df")]
    osts: Option<u64>,

    /// The directory for the checkpoints; without --osts or --lfs-df, `lfs` is asked about it
    #[arg(long, value_name = "DIR", group = "lustre")]
    path: Option<PathBuf>,

    /// Saved output of `lfs df -v`
    #[arg(long, value_name = "FILE", group = "lustre")]
    lfs_df: Option<PathBuf>,

    /// The OSTs are flash
    #[arg(long)]
    flash: bool,

    /// What one OST writes in a second, such as 2GB, if you have measured it
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| parse_size(text.trim_end_matches("/s")))]
    ost_speed: Option<u64>,

    /// The config in use now
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// The io that writes the checkpoint
    #[arg(long, value_name = "NAME")]
    io: Option<String>,

    /// How many data files the advised config is to make [default: one a node]
    #[arg(long, value_name = "N")]
    files: Option<u64>,

    /// The memory that a node can spare for Forebay [default: its share of a checkpoint]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,

    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Plan {
    fn target(&self) -> Result<Target> {
        let found = match (self.osts, &self.lfs_df, &self.path) {
            (None, Some(saved), path) => Target::read(saved, path.as_deref())?,
            (None, None, Some(path)) => Target::of_directory(path)?,
            (osts, ..) => Target::with_osts(osts.unwrap_or(0)),
        };
        Ok(Target { is_flash: self.flash || found.is_flash, ost_bytes_per_second: self.ost_speed, ..found })
    }

    fn run(self, version: Version) -> Result<ExitCode> {
        let config = self.config.as_deref().map(ConfigFile::read).transpose()?;
        let plan = forebay_adios::Plan::new(Request {
            job: Job { nodes: self.nodes, ranks_per_node: self.ranks_per_node, bytes: self.size },
            target: self.target()?,
            version,
            config: config.as_ref(),
            io: self.io.as_deref(),
            files: self.files,
            memory_bytes: self.memory,
            directory: self.path.as_deref(),
        })?;
        let report = if self.json { serde_json::to_string_pretty(&plan)? + "\n" } else { plan.to_string() };
        io::stdout().write_all(report.as_bytes())?;
        Ok(ExitCode::SUCCESS)
    }
}
