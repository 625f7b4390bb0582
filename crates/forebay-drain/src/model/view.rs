//! The names that the job sees: the origin's, with the queue's changes laid over them.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use forebay_origin::Attr;

use super::{Change, FileId, Model, Seq, Slot, inside, starts_with};
use crate::transplant;

/// What is at a path.
pub(crate) enum Sight {
    Gone,
    File(FileId),
    Directory(Attr),
    /// Whatever the origin now has at this path.
    Origin(PathBuf),
}

impl Model {
    pub fn look(&self, path: &Path) -> Sight {
        match self.slot(path.as_os_str()) {
            Some(slot) => slot.sight(),
            None => self.source(path).map_or(Sight::Gone, Sight::Origin),
        }
    }

    /// Where the origin has what shows through at a path, if anything can.
    pub fn source(&self, path: &Path) -> Option<PathBuf> {
        // The nearest decides: a directory that was moved into a new one brings its entries along.
        match path.ancestors().find_map(|ancestor| self.slot(ancestor.as_os_str())) {
            Some(Slot::Directory { made: Some(made), .. }) if self.queue.contains_key(made) => None,
            Some(Slot::File(_) | Slot::Gone(_)) => None,
            Some(Slot::Directory { .. }) | None => self.at_origin(path),
        }
    }

    /// The names in a directory that the queue has changed.
    pub fn children<'a>(&'a self, directory: &'a Path) -> impl Iterator<Item = (&'a OsStr, Sight)> {
        let is_child = move |path: &OsString| Path::new(path).parent() == Some(directory);
        let live = self.slots_inside(directory).filter(move |(path, slot)| is_child(path) && self.is_live(slot));
        live.filter_map(|(path, slot)| Some((Path::new(path).file_name()?, slot.sight())))
    }

    /// The files with changes inside a directory.
    pub fn files_inside(&self, directory: &Path) -> impl Iterator<Item = FileId> + use<'_> {
        self.slots_inside(directory)
            .filter_map(|(_, slot)| if let Slot::File(file) = slot { Some(*file) } else { None })
    }

    /// Whether the origin has been started on a directory's rename that the job already sees.
    pub fn is_moving_directory(&self) -> bool {
        self.directory_renames.first().and_then(|op| self.queue.get(op)).is_some_and(|op| op.begun)
    }

    /// Drops the slots that have served their time.
    pub fn sweep_slots(&mut self) {
        let mut slots = std::mem::take(&mut self.slots);
        slots.retain(|_, slot| self.is_live(slot));
        self.slots = slots;
    }

    /// Lets the job see a change.
    pub(super) fn show(&mut self, op: Seq, change: &Change) {
        let made = |model: &Self, path: &OsString| match model.slot(path) {
            Some(Slot::Directory { made, .. }) => *made,
            _ => None,
        };
        match change {
            Change::Publish { .. } => {}
            Change::Rename { file, from, to, .. } => {
                self.slots.insert(from.clone(), Slot::Gone(op));
                self.place(to.clone(), Slot::File(*file));
            }
            Change::Remove { path, .. } | Change::RemoveDirectory { path } => self.place(path.clone(), Slot::Gone(op)),
            Change::MakeDirectory { path, attr } => {
                self.place(path.clone(), Slot::Directory { attr: attr.clone(), op, made: Some(op) })
            }
            Change::TouchDirectory { path, attr, .. } => {
                self.place(path.clone(), Slot::Directory { attr: attr.clone(), op, made: made(self, path) });
            }
            Change::RenameDirectory { from, to, attr } => {
                self.take_inside(to.as_ref());
                for (path, slot) in self.take_inside(from.as_ref()) {
                    self.place(transplant(&path, from, to).map_or(path, Into::into), slot);
                }
                self.place(to.clone(), Slot::Directory { attr: attr.clone(), op, made: made(self, from) });
                self.slots.insert(from.clone(), Slot::Gone(op));
            }
        }
    }

    /// Undoes the directory renames that have not landed.
    fn at_origin(&self, path: &Path) -> Option<PathBuf> {
        let mut path = path.to_owned();
        for op in self.directory_renames.iter().rev() {
            if let Change::RenameDirectory { from, to, .. } = &self.queue.get(op)?.change {
                match transplant(&path, to, from) {
                    Some(earlier) => path = earlier,
                    None if path.starts_with(from) => return None,
                    None => {}
                }
            }
        }
        Some(path)
    }

    fn place(&mut self, path: OsString, slot: Slot) {
        let mut rename = |slot: Option<&Slot>, path| {
            if let Some(Slot::File(file)) = slot {
                self.files.entry(*file).and_modify(|file| file.path = path);
            }
        };
        rename(self.slots.get(&path), None);
        rename(Some(&slot), Some(path.clone()));
        self.slots.insert(path, slot);
    }

    fn slot(&self, path: &OsStr) -> Option<&Slot> {
        self.slots.get(path).filter(|slot| self.is_live(slot))
    }

    fn is_live(&self, slot: &Slot) -> bool {
        match slot {
            Slot::File(_) => true,
            Slot::Directory { op, .. } | Slot::Gone(op) => self.queue.contains_key(op),
        }
    }

    fn slots_inside(&self, directory: &Path) -> impl Iterator<Item = (&OsString, &Slot)> + use<'_> {
        let prefix = inside(directory);
        self.slots.range(prefix.clone()..).take_while(move |(path, _)| starts_with(path, &prefix))
    }

    fn take_inside(&mut self, directory: &Path) -> Vec<(OsString, Slot)> {
        let paths: Vec<_> = self.slots_inside(directory).map(|(path, _)| path.clone()).collect();
        paths.iter().filter_map(|path| self.slots.remove_entry(path)).collect()
    }
}

impl Slot {
    fn sight(&self) -> Sight {
        match self {
            Self::File(file) => Sight::File(*file),
            Self::Directory { attr, .. } => Sight::Directory(attr.clone()),
            Self::Gone(_) => Sight::Gone,
        }
    }
}
