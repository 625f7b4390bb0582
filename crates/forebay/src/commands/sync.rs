//! `forebay sync`: waits for the drain of a mount, or of a part of it.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use forebay_client::Request;

use crate::terminal::{Meter, say};

/// Wait until the origin has what has been written under a path
#[derive(clap::Args)]
pub struct Sync {
    /// A mount, or a file or directory in one
    path: PathBuf,
}

impl Sync {
    pub fn run(self) -> Result<ExitCode> {
        for found in super::find_mounts(&self.path)? {
            let (request, mut meter) =
                (Request::Sync { mount: found.mount, path: found.path.into() }, Meter::new("draining"));
            found.address.connect()?.ask(&request, say, |progress| meter.show(progress))?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
