//! Spots a job that lists its way down a tree, as `find`, `tar` and `grep -r` do.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

/// Listing so many directories, each inside the last, is more than finding one's way to a file.
const LEVELS_MIN: usize = 6;
/// A job reads a whole tree once it has read in so many of its directories straight after listing them.
const READ_DIRECTORIES_MIN: u32 = 3;
/// More start the count again.
const DIRECTORIES_MAX: usize = 1 << 14;

/// What has happened beneath the highest of a chain of listed directories.
#[derive(Default)]
pub(crate) struct Descent {
    read_directories: u32,
    pub is_listed_ahead: bool,
    pub is_read_ahead: bool,
}

#[derive(Default)]
pub(crate) struct Descents {
    listed: HashMap<PathBuf, Descent>,
    /// The last that was listed, until a file in it is read.
    latest: Option<PathBuf>,
}

impl Descents {
    /// Notes a listing, and gives the top of the tree if the job is taken to be listing all of that.
    pub fn note_listing<'a>(&mut self, directory: &'a Path) -> Option<(&'a Path, &mut Descent)> {
        if self.listed.len() == DIRECTORIES_MAX {
            self.listed.clear();
        }
        self.listed.entry(directory.into()).or_default();
        self.latest = Some(directory.into());
        let (_, top) = self.top(directory).filter(|(height, _)| height + 1 >= LEVELS_MIN)?;
        Some((top, self.listed.get_mut(top)?))
    }

    /// Notes a read, and gives the top of the tree if the job is taken to be reading all of that.
    pub fn note_read<'a>(&mut self, file: &'a Path) -> Option<(&'a Path, &mut Descent)> {
        let directory = file.parent()?;
        let (_, top) = self.top(directory)?;
        let descent = self.listed.get_mut(top)?;
        descent.read_directories += u32::from(self.latest.take_if(|latest| latest == directory).is_some());
        (descent.read_directories >= READ_DIRECTORIES_MIN).then_some((top, descent))
    }

    fn top<'a>(&self, directory: &'a Path) -> Option<(usize, &'a Path)> {
        directory.ancestors().take_while(|above| self.listed.contains_key(*above)).enumerate().last()
    }
}
