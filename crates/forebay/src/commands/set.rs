//! `forebay set`: changes the profile of a live mount.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use forebay_client::Request;

use crate::terminal::say;

/// Change the profile of a mount, while its files stay open
#[derive(clap::Args)]
#[command(after_help = "Options that were written for the mount keep their values.\n\n\
                        Example:\n  forebay set ~/data --profile aiml-checkpointing")]
pub struct Set {
    /// A mount, or a file or directory in one
    mountpoint: PathBuf,

    /// A profile, or `none`
    #[arg(long, value_name = "NAME")]
    profile: String,
}

impl Set {
    pub fn run(self) -> Result<ExitCode> {
        let name = Some(&self.profile).filter(|name| !name.eq_ignore_ascii_case("none"));
        let profile = name.map(|name| name.parse()).transpose().map_err(|problem| anyhow!("--profile: {problem}"))?;
        for found in super::find_mounts(&self.mountpoint)? {
            found.address.connect()?.ask(&Request::SetProfile(profile), say, |_| ())?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
