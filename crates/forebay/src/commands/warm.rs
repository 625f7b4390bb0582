//! `forebay warm`: fetches now what a mount will be asked for.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result};
use forebay_client::Request;
use forebay_node::human_bytes;

use crate::terminal::{Meter, say};

/// Fetch files or trees of a mount into the cache now
#[derive(clap::Args)]
#[command(after_help = "Example:\n  forebay run /shared/data -- forebay warm /shared/data/train")]
pub struct Warm {
    /// Files or directories in a mount
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
}

impl Warm {
    pub fn run(self) -> Result<ExitCode> {
        let (began, mut bytes) = (Instant::now(), 0);
        for path in &self.paths {
            for found in super::find_mounts(path)? {
                let (request, mut meter) =
                    (Request::Warm { mount: found.mount, path: found.path.into() }, Meter::new("warming"));
                let answer = found.address.connect()?.ask(&request, say, |progress| meter.show(progress));
                answer.with_context(|| format!("cannot warm {}", path.display()))?;
                bytes += meter.progress.done_bytes;
            }
        }
        say(&format!("{} is in the cache, after {:.1} s", human_bytes(bytes), began.elapsed().as_secs_f64()));
        Ok(ExitCode::SUCCESS)
    }
}
