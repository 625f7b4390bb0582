//! `forebay config`: every option's effective value, and where it came from.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::process::ExitCode;

use forebay_config::{Options, Resolved};
use serde_json::Value;

/// Show the value that each option would have, and where it came from
#[derive(clap::Args)]
pub struct Config {
    /// Print one JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    options: Options,
}

impl Config {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let resolved = self.options.resolve(std::env::vars_os())?;
        let report = if self.json { json(&resolved)? } else { table(&resolved) };
        io::stdout().write_all(report.as_bytes())?;
        Ok(ExitCode::SUCCESS)
    }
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
