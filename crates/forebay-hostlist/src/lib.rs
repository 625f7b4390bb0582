//! The range notations of the Flux scheduler: hostlists (RFC 29), idsets (RFC 22) and task maps (RFC 34).
//!
//! Ranges stay ranges in memory, so `node[0-4000000000]` costs no more to parse or search than `node[0-4]`.
//!
//! ```
//! use forebay_hostlist::{Hostlist, Idset};
//!
//! let hosts: Hostlist = "login,node[008-011]".parse()?;
//! assert_eq!(hosts.get(3).as_deref(), Some("node010"));
//! assert_eq!(hosts.position("node011"), Some(4));
//!
//! let ranks: Idset = [5, 1, 2, 3].into_iter().collect();
//! assert_eq!(ranks.to_string(), "1-3,5");
//! # Ok::<(), forebay_hostlist::Error>(())
//! ```

mod hostlist;
mod idset;
mod span;
mod taskmap;

pub use hostlist::Hostlist;
pub use idset::Idset;
pub use taskmap::{Block, TaskMap};

/// Text that is not in the notation it was read as.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} {problem}")]
pub struct Error {
    text: String,
    problem: &'static str,
}

impl Error {
    fn new(text: &str, problem: &'static str) -> Self {
        Self { text: text.chars().take(60).collect(), problem }
    }
}
