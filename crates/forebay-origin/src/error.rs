//! Failures, named for what a caller decides on.

use rustix::io::Errno;

/// The result of asking an origin.
pub type Result<T> = std::result::Result<T, Error>;

/// Why an origin did not do what was asked. Each message is one line and holds no secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// Nothing has that name.
    #[error("no such file or directory")]
    NotFound,
    /// The file is no longer the version that the request named: it was replaced, changed or removed.
    #[error("the file changed at the origin")]
    Changed,
    /// The origin may answer if asked again later.
    #[error("{0}")]
    Unavailable(String),
    /// The origin answered no, and would again.
    #[error("{message}")]
    Refused {
        /// What a program should be told.
        errno: Errno,
        /// The cause and, where known, the cure.
        message: String,
    },
}

impl Error {
    /// What a program should be told.
    pub fn errno(&self) -> Errno {
        match self {
            Self::NotFound => Errno::NOENT,
            Self::Changed => Errno::STALE,
            Self::Unavailable(_) => Errno::IO,
            Self::Refused { errno, .. } => *errno,
        }
    }
}
