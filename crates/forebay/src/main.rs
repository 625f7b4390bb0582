//! The `forebay` command line.

mod commands;

use std::process::ExitCode;

use clap::Parser;

/// Puts a job's node-local disks and memory in front of slow shared storage.
#[derive(Parser)]
#[command(version)]
enum Cli {
    Config(commands::config::Config),
    Adios(commands::adios::Adios),
}

fn main() -> anyhow::Result<ExitCode> {
    match Cli::parse() {
        Cli::Config(command) => command.run(),
        Cli::Adios(command) => command.run(),
    }
}
