//! What ADIOS2 really does with a config file, and what a checkpoint will cost on Lustre.
//!
//! ADIOS2 says nothing about a key that it does not know, and reads `16MiB` as 16 bytes. [`ConfigFile`] reads XML and
//! YAML as it does, reports what will not work as written, and mends it:
//!
//! ```
//! use forebay_adios::{ConfigFile, Kind, Version};
//!
//! let yaml = "- IO: restart\n  Engine: {Type: BP5, SubStreams: 32} # one for each OST\n";
//! let file = ConfigFile::new("adios2.yaml", yaml.as_bytes());
//! assert_eq!(file.check(Version::NEWEST)?[0].kind, Kind::Ignored);
//! assert_eq!(file.fix(Version::NEWEST)?.text(), yaml.replace("SubStreams", "NumSubFiles"));
//! # Ok::<(), forebay_adios::Error>(())
//! ```
//!
//! [`Plan`] predicts a checkpoint's files, memory and time.

mod check;
mod config;
mod engine;
mod file;
mod finding;
mod interactions;
mod layout;
pub mod lustre;
mod model;
mod parameters;
mod plan;
mod report;
mod value;
mod xml;
mod yaml;
mod yaml_tree;

pub use engine::Version;
pub use file::ConfigFile;
pub use finding::{Finding, Kind};
pub use plan::{Job, Plan, Request};

/// The result of reading a user's input.
pub type Result<T> = std::result::Result<T, Error>;

/// One line that names the input, what is wrong with it, and the cure.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl Error {
    fn new(message: impl AsRef<str>) -> Self {
        Self(finding::one_line(message.as_ref()))
    }
}
