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
    pub(crate) fn refused(errno: Errno, message: impl Into<String>) -> Self {
        Self::Refused { errno, message: message.into() }
    }

    /// The store answered with `what`, which its protocol does not allow.
    pub(crate) fn malformed(what: impl std::fmt::Display) -> Self {
        Self::refused(Errno::IO, format!("the store answered with {what}: check the endpoint and any proxy"))
    }

    /// For a file that was known by its version, to be gone is to have changed.
    pub(crate) fn gone_is_changed(self) -> Self {
        if self == Self::NotFound { Self::Changed } else { self }
    }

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

/// Makes someone else's text fit for a message.
pub(crate) fn one_line(text: &str) -> String {
    let printable = text.trim().trim_end_matches('.').chars().map(|it| if it.is_control() { ' ' } else { it });
    printable.take(300).collect()
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        match errno {
            Errno::NOENT => Self::NotFound,
            // What network file systems answer while their server is away, and a process short of resources.
            Errno::IO
            | Errno::STALE
            | Errno::AGAIN
            | Errno::INTR
            | Errno::TIMEDOUT
            | Errno::NOTCONN
            | Errno::SHUTDOWN
            | Errno::CONNABORTED
            | Errno::CONNREFUSED
            | Errno::CONNRESET
            | Errno::HOSTDOWN
            | Errno::HOSTUNREACH
            | Errno::NETDOWN
            | Errno::NETUNREACH
            | Errno::NOMEM
            | Errno::MFILE
            | Errno::NFILE => Self::Unavailable(format!("the origin's file system failed: {errno}")),
            Errno::NOSPC => Self::refused(errno, "the origin is full: free some space there"),
            Errno::DQUOT => Self::refused(errno, "the quota at the origin is used up: free some space or files there"),
            Errno::ACCESS | Errno::PERM => {
                Self::refused(errno, "the origin denies this user access: check the permissions there")
            }
            Errno::ROFS => Self::refused(errno, "the origin's file system is read-only on this node"),
            _ => Self::refused(errno, errno.to_string()),
        }
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Errno::from_io_error(&error).map_or_else(|| Self::Unavailable(error.to_string()), Self::from)
    }
}
