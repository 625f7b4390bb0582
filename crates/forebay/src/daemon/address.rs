//! Which tasks share a daemon.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use forebay_client::{Address, Plan};
use forebay_config::Settings;
use forebay_peers::Launch;
use forebay_tier::ObjectId;

/// Variables that tell one job from another, or that decide what a daemon would reach.
const IDENTIFYING_PREFIXES: [&str; 10] = [
    "SLURM_JOB_ID",
    "FLUX_JOB_ID",
    "PBS_JOBID",
    "LSB_JOBID",
    "AWS_",
    "AZURE_",
    "GOOGLE_",
    "CLOUDSDK_",
    "STORAGE_EMULATOR_HOST",
    "KUBERNETES_SERVICE_HOST",
];

/// Tasks share a daemon when it could not tell them apart.
pub fn address(plan: &Plan) -> Result<Address> {
    // A deadline given as a span differs from task to task.
    let plan = Plan {
        settings: Settings { deadline: None, ..plan.settings.clone() },
        provenance: Default::default(),
        ..plan.clone()
    };
    let identifies =
        |name: &OsStr| IDENTIFYING_PREFIXES.iter().any(|prefix| name.as_bytes().starts_with(prefix.as_bytes()));
    let variables: BTreeMap<_, _> = std::env::vars_os().filter(|(name, _)| identifies(name)).collect();
    let namespace = std::fs::metadata("/proc/self/ns/mnt").context("Forebay needs /proc")?.ino();
    let user = (rustix::process::geteuid(), rustix::process::getegid(), rustix::process::getgroups()?);
    let launch = Launch::find(plan.settings.peers.as_deref(), true);
    let context = format!("{} {namespace} {user:?} {variables:?} {launch:?}", env!("CARGO_PKG_VERSION"));
    Ok(Address::of(ObjectId::of(&[&serde_json::to_vec(&plan)?, context.as_bytes()])))
}
