//! Copies what a dead daemon's journal holds to a plain directory, where it cannot be drained.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use crate::Abandoned;
use crate::journal::{Journal, Segments};
use crate::model::{Change, Piece, Role, locate};
use crate::reading::Reading;

impl Abandoned {
    /// Copies each file with changes under `directory`, in place of draining it. Says what is not whole.
    ///
    /// The journal is removed afterwards.
    pub fn salvage(self, directory: &Path) -> io::Result<Vec<String>> {
        let numbers: Vec<_> = self.vault.blobs()?.into_iter().filter(|number| number % 2 == 1).collect();
        let (segments, mut remarks) = (Segments::open(&*self.vault, &numbers, 0)?, Vec::new());
        if self.job().is_some() {
            return self.salvage_parcels(&segments, directory);
        }
        let mut are_whole = true;
        for (name, file) in self
            .model
            .files
            .values()
            .filter(|file| !file.layers.is_empty())
            .filter_map(|file| Some((file.path.as_ref()?, file)))
        {
            let path = directory.join(name);
            fs::create_dir_all(path.parent().unwrap_or(directory))?;
            if let Some(target) = &file.target {
                std::os::unix::fs::symlink(target, &path)?;
                continue;
            }
            let mode = file.attr.mode.unwrap_or(0o600) & 0o777;
            let copy = File::options().write(true).create_new(true).mode(mode.into()).open(&path);
            let copy =
                copy.map_err(|error| io::Error::new(error.kind(), format!("cannot make {}: {error}", path.display())))?;
            let mut is_whole = true;
            for (range, piece) in locate(file.layers.iter().rev(), 0..file.attr.size) {
                let is_local = matches!(piece, Piece::Local(..));
                let reading = Reading::new(Some(&segments), range.clone(), vec![(range.clone(), piece)], None);
                match is_local.then(|| reading.local_bytes().ok()).flatten() {
                    Some(bytes) => copy.write_all_at(&bytes, range.start)?,
                    None => is_whole = false,
                }
            }
            are_whole &= is_whole;
            copy.set_len(file.attr.size)?;
            copy.set_modified(file.attr.modified)?;
            copy.sync_all()?;
            remarks.extend(
                (!is_whole).then(|| format!("{} has zeros where the journal does not hold its bytes", path.display())),
            );
        }
        let unlanded = self.model.queue.values().filter(|op| !matches!(op.change, Change::Publish { .. })).count();
        remarks.extend(
            (unlanded > 0).then(|| format!("{unlanded} renames, removals or new directories never reached the origin")),
        );
        // A file that is not whole can still be completed at the origin.
        if are_whole {
            Journal::erase(&*self.vault, true)?;
        } else {
            remarks.push(format!("the journal is kept in {}; delete that to give it up", self.location().display()));
        }
        Ok(remarks)
    }

    /// Writes a node's share of a job's files at its offsets, beside any that other nodes have put there.
    fn salvage_parcels(&self, segments: &Segments, directory: &Path) -> io::Result<Vec<String>> {
        for (id, label) in &self.model.job.labels {
            let (path, Some(file)) = (directory.join(&label.path), self.model.files.get(id)) else { continue };
            fs::create_dir_all(path.parent().unwrap_or(directory))?;
            let copy = File::options()
                .write(true)
                .append(label.appends)
                .create(true)
                .truncate(false)
                .mode(0o600)
                .open(&path)?;
            for (range, piece) in file.layers.iter().flat_map(|layer| layer.extents.all()) {
                let bytes =
                    Reading::new(Some(segments), range.clone(), vec![(range.clone(), piece)], None).local_bytes();
                copy.write_all_at(
                    &bytes.map_err(|error| io::Error::other(format!("{}: {error}", path.display())))?,
                    range.start,
                )?;
            }
            copy.sync_all()?;
        }
        Journal::erase(&*self.vault, true)?;
        Ok(vec![match self.model.job.role {
            Role::Head => {
                format!("gave up {} changes of a job. {}", self.model.queue.len(), self.model.job.describe_standing())
            }
            _ => "the copies of a job's files hold what this node wrote and still had, under the names of the time"
                .into(),
        }])
    }
}
