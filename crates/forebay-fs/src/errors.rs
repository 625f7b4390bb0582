//! Turns an origin's errors into what a program is told, and tells the user what an errno cannot.

use std::path::Path;
use std::time::{Duration, Instant};

use forebay_origin::Error;
use parking_lot::Mutex;

use crate::{Errno, Fs};

/// A failing origin fails every request, so only one is reported in this long.
const QUIET: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct Complaints(Mutex<Option<Instant>>);

impl Fs {
    /// What a program is told of a result that concerns `path`.
    pub(crate) fn told<T>(&self, path: &Path, result: Result<T, Error>) -> Result<T, Errno> {
        result.map_err(|error| self.complaints.errno(path, &error))
    }
}

impl Complaints {
    fn errno(&self, path: &Path, error: &Error) -> Errno {
        let errno = error.errno();
        let speaks_for_itself = [
            Errno::NOENT,
            Errno::NOTDIR,
            Errno::ISDIR,
            Errno::EXIST,
            Errno::NOTEMPTY,
            Errno::NAMETOOLONG,
            Errno::LOOP,
            Errno::NODATA,
        ];
        let is_plain_refusal = matches!(error, Error::Refused { message, .. } if *message == errno.to_string());
        let mut last = self.0.lock();
        if !speaks_for_itself.contains(&errno) && !is_plain_refusal && last.is_none_or(|last| last.elapsed() > QUIET) {
            *last = Some(Instant::now());
            tracing::warn!("{path:?}: {error}");
        }
        errno
    }
}
