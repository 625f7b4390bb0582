//! Tells from a task's surroundings how to find its job's nodes.

use std::path::PathBuf;

/// Where the list of a job's nodes is. It is the same for all its tasks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Launch {
    /// In a hostlist. One name alone may stand for many addresses.
    Hosts(String),
    /// In a file, a host on each line.
    File(PathBuf),
    /// Nowhere that all nodes can read, so each signs in under the user's home.
    RollCall {
        /// Tells this launch from others.
        key: String,
        /// What the shares of all nodes add up to: their number, or that of the ranks.
        total: u64,
    },
}

/// For each MPI launcher, the variables with the number of all ranks and of this node's.
const MPI_SIZES: [(&str, &str); 2] =
    [("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"), ("PMI_SIZE", "MPI_LOCALNRANKS")];
/// Between them, these tell one launch from another.
const LAUNCH_VARIABLES: [&str; 5] =
    ["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_hnp_uri", "FLUX_JOB_ID", "FLUX_KVS_NAMESPACE"];
const JOB_VARIABLES: [&str; 4] = ["SLURM_JOB_ID", "FLUX_JOB_ID", "PBS_JOBID", "LSB_JOBID"];

pub(crate) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn number(name: &str) -> Option<u64> {
    variable(name)?.parse().ok()
}

/// The number of all ranks and of this node's.
fn mpi_sizes() -> Option<(u64, u64)> {
    MPI_SIZES.iter().find_map(|(all, local)| number(all).zip(number(local)))
}

impl Launch {
    /// What `--peers` says, or else, for a task `of_job`, what its launcher does. `None` for a node on its own.
    pub fn find(peers: Option<&str>, of_job: bool) -> Option<Self> {
        match peers {
            Some(none) if none.eq_ignore_ascii_case("none") => None,
            Some(path) if path.starts_with('/') => Some(Self::File(path.into())),
            Some(hosts) => Some(Self::Hosts(hosts.into())),
            None => of_job.then(Self::detect)?,
        }
    }

    /// The innermost launcher counts: `mpiexec` and Flux run inside the others' jobs, often on some of their nodes.
    fn detect() -> Option<Self> {
        let roll_call = |total| {
            let key: Vec<_> = LAUNCH_VARIABLES.into_iter().filter_map(variable).chain(hydra_address()).collect();
            (!key.is_empty()).then(|| Self::RollCall { key: key.join(" "), total })
        };
        if let Some((all, local)) = mpi_sizes() {
            return roll_call(all).filter(|_| local < all);
        }
        if let Some(nodes) = number("FLUX_JOB_NNODES") {
            return roll_call(nodes).filter(|_| nodes > 1);
        }
        // A batch script has the job's list too, but no step: it runs on one node.
        if let Some(hosts) = variable("SLURM_STEP_NODELIST") {
            return hosts.contains([',', '[']).then_some(Self::Hosts(hosts));
        }
        // Task 1 is the job's script.
        let file = variable("PBS_NODEFILE").filter(|_| number("PBS_TASKNUM") != Some(1));
        file.map(|path| Self::File(path.into()))
    }

    /// Tells this job's nodes from those of others.
    pub fn identity(&self) -> String {
        let job: Vec<_> = JOB_VARIABLES.map(variable).into();
        // A file may be at another path on each node.
        format!("{job:?} {:?}", Some(self).filter(|launch| !matches!(launch, Self::File(_))))
    }
}

/// This node's part of a roll call's total.
pub(crate) fn local_share() -> u64 {
    mpi_sizes().map_or(1, |(_, local)| local)
}

/// MPICH names a launch only to its proxy, which is an ancestor of each rank.
fn hydra_address() -> Option<String> {
    let parent = |pid: &String| {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        Some(status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().to_owned())
    };
    std::iter::successors(parent(&"self".into()), parent).find_map(|pid| {
        let command = std::fs::read_to_string(format!("/proc/{pid}/cmdline")).ok()?;
        let mut words = command.split('\0');
        words.next().filter(|program| program.ends_with("hydra_pmi_proxy"))?;
        words.skip_while(|word| *word != "--control-port").nth(1).map(Into::into)
    })
}
