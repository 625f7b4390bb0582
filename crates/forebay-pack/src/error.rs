//! Failures, named for what a caller decides on.

use std::io;

/// The result of packing, unpacking, merging or querying.
pub type Result<T> = std::result::Result<T, Error>;

/// Why an operation failed. Each message is one line.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The input could not be read.
    #[error("cannot read the input: {0}")]
    Read(io::Error),
    /// The output could not be written.
    #[error("cannot write the output: {0}")]
    Write(io::Error),
    /// The input does not start as a packed file does.
    #[error("not a packed file; make one with `forebay pack`")]
    NotPacked,
    /// The file was written in a format that this release does not know.
    #[error("packed in format version {0}, and this release reads version 1; use a newer Forebay")]
    Version(u8),
    /// The file is cut short, or its bytes were changed.
    #[error("the packed file is truncated or damaged; copy or pack it again")]
    Damaged,
    /// The file unpacks to more bytes than the caller allowed.
    #[error("unpacks to more than the limit of {limit} bytes")]
    TooLarge {
        /// The most bytes that were allowed.
        limit: u64,
    },
    /// The content is not of the kind that the operation works on, or is past a limit.
    #[error("{0}")]
    Unsuitable(String),
    /// Two rows of a process table have this rank.
    #[error("rank {0} is given twice; each rank belongs in one part, once")]
    DuplicateRank(u32),
    /// A query matched nothing.
    #[error("holds no {0}")]
    NotFound(String),
}

/// Treats a value that a well-formed file always has as damage when it is missing.
pub(crate) trait OrDamaged<T> {
    fn or_damaged(self) -> Result<T>;
}

impl<T> OrDamaged<T> for Option<T> {
    fn or_damaged(self) -> Result<T> {
        match self {
            Some(value) => Ok(value),
            None => Err(Error::Damaged),
        }
    }
}

/// Checks something that holds in every well-formed file.
pub(crate) fn require(holds: bool) -> Result<()> {
    holds.then_some(()).or_damaged()
}
