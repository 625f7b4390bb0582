//! The `forebay` command line.

use clap::Parser;

/// Puts a job's node-local disks and memory in front of slow shared storage.
#[derive(Parser)]
#[command(version)]
struct Cli {}

fn main() {
    Cli::parse();
}
