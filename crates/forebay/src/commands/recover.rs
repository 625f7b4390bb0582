//! `forebay recover`: finishes the drain of a daemon that died.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use forebay_config::Options;

use crate::terminal::{Meter, say};

/// Finish the drain of a daemon that died
#[derive(clap::Args)]
#[command(after_help = "Example:\n  forebay recover --cache-dir /local/scratch")]
pub struct Recover {
    /// Copy the waiting files to this directory instead, and give up the drain
    #[arg(long, value_name = "DIR")]
    into: Option<PathBuf>,

    #[command(flatten)]
    options: Options,
}

impl Recover {
    pub fn run(self) -> Result<ExitCode> {
        let (settings, mut meter) = (self.options.resolve(std::env::vars_os())?.settings, Meter::new("draining"));
        let runtime = tokio::runtime::Runtime::new()?;
        let outcome = runtime
            .block_on(forebay_node::recover(&settings, self.into.as_deref(), say, |progress| meter.show(progress)));
        runtime.shutdown_background();
        outcome.map(|()| ExitCode::SUCCESS)
    }
}
