//! `forebay config`: every option's effective value, and where it came from.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use forebay_config::{BUFFER_BYTES_MIN, Options, Resolved, Source};
use forebay_origin::{Cloud, Location};
use serde_json::Value;

use crate::terminal::say;

/// Show the value that each option would have, and where it came from
#[derive(clap::Args)]
pub struct Config {
    /// Print one JSON object
    #[arg(long)]
    json: bool,

    /// Start from gcsfuse's defaults, as `forebay gcsfuse` does
    #[arg(long)]
    gcsfuse: bool,

    /// The origin that would be mounted. For gs://, the machine type counts
    origin: Option<OsString>,

    #[command(flatten)]
    options: Options,
}

impl Config {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let options = if self.gcsfuse { self.options.as_gcsfuse() } else { self.options };
        let resolved = resolve(&options, &self.origin)?;
        let report = if self.json { json(&resolved)? } else { table(&resolved) };
        io::stdout().write_all(report.as_bytes())?;
        Ok(ExitCode::SUCCESS)
    }
}

/// The effective options for these origins, on this machine. Those that have no effect are named.
pub fn resolve<'a>(options: &Options, origins: impl IntoIterator<Item = &'a OsString>) -> anyhow::Result<Resolved> {
    let mut resolved = options.resolve(std::env::vars_os())?;
    let is_gcs = |origin| matches!(Location::parse(origin), Ok(Location::Bucket { cloud: Cloud::Gcs, .. }));
    let settings = &resolved.settings;
    if settings.machine_type.is_none() && !settings.disable_autoconfig && origins.into_iter().any(is_gcs) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        if let Some(machine_type) = runtime.block_on(forebay_origin::google_machine_type()) {
            resolved.set_machine_type(machine_type);
        }
    }
    if resolved.source("buffer-size") == Some(Source::Default) {
        let share = (forebay_node::machine::memory_bytes() / 8).max(BUFFER_BYTES_MIN);
        resolved.settings.buffer_size = resolved.settings.buffer_size.min(share);
    }
    let unneeded = resolved.unneeded();
    if !unneeded.is_empty() {
        say(&format!("not needed here, and without effect: {}", unneeded.join(", ")));
    }
    Ok(resolved)
}

fn json(resolved: &Resolved) -> serde_json::Result<String> {
    let entries: BTreeMap<_, _> = resolved.entries().map(|entry| (entry.key, entry)).collect();
    Ok(serde_json::to_string_pretty(&entries)? + "\n")
}

fn table(resolved: &Resolved) -> String {
    let width = resolved.entries().map(|entry| entry.key.len()).max().unwrap_or(0);
    let mut table = format!("{:width$}  {:7}  VALUE\n", "OPTION", "SOURCE");
    for entry in resolved.entries() {
        let value = match entry.value {
            Value::Null => "-".into(),
            Value::String(text) if !text.contains(char::is_control) => text,
            value => value.to_string(),
        };
        table += &format!("{:width$}  {:7}  {value}\n", entry.key, entry.source);
    }
    table
}
