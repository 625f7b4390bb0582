//! Renames a directory. A flat bucket has to copy all of it, markers last, and then delete, markers first.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use forebay_origin::{Attr, Error, Expect, Kind, Result, Version};
use futures::{StreamExt, TryStreamExt, stream};
use rustix::io::Errno;

use super::CHANGES_AT_ONCE;
use crate::core::refusal;
use crate::cuts::is_marker_name;
use crate::model::{Base, Record, Seq};
use crate::{Drain, Durability, Lineage, blocking, transplant};

/// More start the table again, after which a file that is still open from before gets `ESTALE`.
const COPIES_MAX: usize = 250_000;

/// The versions that renames have made by copying, each with the earlier ones that it stands for, by its path.
#[derive(Default)]
pub(crate) struct Copies(HashMap<PathBuf, (Attr, Vec<Version>)>);

impl Copies {
    pub fn successor(&self, path: &Path, attr: &Attr) -> Option<Attr> {
        self.0.get(path).filter(|(_, earlier)| earlier.contains(&attr.version)).map(|(copy, _)| copy.clone())
    }

    fn note(&mut self, [(from, source), (to, copy)]: Move) {
        if self.0.len() >= COPIES_MAX {
            self.0.clear();
        }
        let known = self.0.remove(&from).filter(|(known, _)| known.version == source.version);
        let earlier = known.into_iter().flat_map(|(_, earlier)| earlier).chain([source.version]);
        self.0.insert(to, (copy, earlier.collect()));
    }
}

/// A file and its copy.
type Move = [(PathBuf, Attr); 2];

impl Drain {
    /// Changes the most objects that renaming a directory of a flat bucket may move.
    pub fn set_rename_limit(&self, objects_max: Option<u64>) {
        *self.rename_limit.lock() = objects_max;
    }

    /// Under `node` the job is told that a rename has worked long before it lands, so the limit is checked now.
    pub(crate) async fn check_rename_limit(&self, directory: &Path) -> Result<()> {
        let applies = self.options.durability == Durability::Node && !self.origin.renames_directories_atomically();
        let Some(limit) = self.rename_limit.lock().filter(|_| applies) else { return Ok(()) };
        let (source, pending) = {
            let core = self.core.lock();
            (core.model.source(directory), core.model.files_inside(directory).count() as u64)
        };
        let limit = limit.checked_sub(pending).ok_or_else(too_many)?;
        match source {
            Some(source) => self.files_under(&source, Some(limit)).await.map(drop),
            None => Ok(()),
        }
    }

    pub(super) async fn land_tree(self: &Arc<Self>, op: Seq, from: &Path, to: &Path) -> Result<()> {
        let as_one = self.origin.renames_directories_atomically();
        let is_awaited = self.core.lock().model.queue.get(&op).is_some_and(|op| !op.shown);
        let limit = self.rename_limit.lock().filter(|_| is_awaited);
        let files = if as_one { Vec::new() } else { self.files_under(from, limit).await? };
        self.core.lock().runs.entry(op).and_modify(|run| run.committed |= !as_one);
        self.core.lock().record(Record::Begun { op, begun: true })?;
        if !is_awaited {
            self.secure().await;
        }

        let _landing = self.landing.read().await;
        let moves = self.move_files(op, files, from, to).await?;
        let mut copies: HashMap<_, _> = moves.iter().map(|[_, copy]| copy.clone()).collect();
        let renamed = self.origin.rename_directory(from, to).await;
        if as_one && matches!(renamed, Err(Error::Refused { .. })) {
            self.core.lock().record(Record::Begun { op, begun: false })?;
        }
        let renamed = match renamed {
            Err(Error::NotFound) => {
                self.give_way(op, to, &format!("was not made by renaming {from:?}, which is no longer there"))?;
                return self.conclude(op, Vec::new());
            }
            renamed => renamed?,
        };
        let inside = |base: &&Base| Path::new(&base.path).starts_with(from) && !as_one;
        // An earlier try may have moved files that this one did not see.
        let bases: Vec<_> = self
            .core
            .lock()
            .model
            .files
            .values()
            .filter_map(|file| file.base.as_ref().filter(inside).cloned())
            .collect();
        for path in bases.iter().filter_map(|base| transplant(&base.path, from, to)) {
            if !copies.contains_key(&path) {
                copies.extend(self.find(&path).await?.map(|attr| (path, attr)));
            }
        }
        self.mirror.tree_moved(from, to, as_one).await;
        self.mirror.landed(from, None);
        self.mirror.landed(to, Some((&renamed, Lineage::Unknown)));
        self.conclude_with(op, |core| {
            moves.into_iter().for_each(|moved| core.copies.note(moved));
            let moved = core.model.files.iter().filter_map(|(id, file)| {
                let path = transplant(&file.base.as_ref()?.path, from, to)?;
                Some((*id, Base { attr: copies.get(&path)?.clone(), path: path.into() }))
            });
            moved.collect()
        })
    }

    async fn move_files(
        self: &Arc<Self>,
        op: Seq,
        files: Vec<(PathBuf, Attr)>,
        from: &Path,
        to: &Path,
    ) -> Result<Vec<Move>> {
        // What was written last may be a marker by any name.
        let (mut markers, rest): (Vec<_>, Vec<_>) = files.into_iter().partition(|(path, _)| is_marker_name(path));
        let newest = rest.iter().map(|(_, attr)| attr.modified).max();
        let (latest, rest): (Vec<_>, Vec<_>) = rest.into_iter().partition(|(_, attr)| Some(attr.modified) == newest);
        markers.sort_by_key(|(_, attr)| attr.modified);
        let mut waves = vec![rest, latest];
        waves.extend(markers.chunk_by(|one, other| one.1.modified == other.1.modified).map(<[_]>::to_vec));

        let mut copies = Vec::new();
        for wave in &mut waves {
            let copy = |(path, attr): (PathBuf, Attr)| {
                self.clone().copy_file(op, transplant(&path, from, to).unwrap_or_default(), path, attr)
            };
            let copied: Vec<_> =
                stream::iter(std::mem::take(wave)).map(copy).buffer_unordered(CHANGES_AT_ONCE).try_collect().await?;
            wave.extend(copied.iter().flatten().map(|[source, _]| source.clone()));
            copies.extend(copied.into_iter().flatten());
        }
        for wave in waves.into_iter().rev() {
            let remove = async |(path, attr): (PathBuf, Attr)| match self
                .origin
                .remove(&path, &Expect::Version(attr.version))
                .await
            {
                Err(Error::Changed) => Ok(()),
                removed => removed,
            };
            stream::iter(wave).map(remove).buffer_unordered(CHANGES_AT_ONCE).try_collect::<()>().await?;
        }
        Ok(copies)
    }

    /// The source and its copy, unless the source has changed; then the origin's own rename finds what is there.
    async fn copy_file(self: Arc<Self>, op: Seq, mut to: PathBuf, from: PathBuf, attr: Attr) -> Result<Option<Move>> {
        let copy = match self.origin.copy(&from, &attr, &to, &Expect::Absent).await {
            Err(Error::Changed) if self.find(&from).await?.is_none_or(|found| found.version != attr.version) => {
                return Ok(None);
            }
            Err(Error::Changed) => {
                let aside = self.aside(op, &to);
                self.note_conflict(
                    op,
                    &to,
                    format!("was written by someone else meanwhile; this job's version is kept as {aside:?}"),
                );
                to = aside;
                self.origin.copy(&from, &attr, &to, &Expect::Absent).await?
            }
            copy => copy?,
        };
        Ok(Some(
            blocking(move || {
                self.mirror.landed(&to, Some((&copy, Lineage::Same(&from, &attr))));
                [(from, attr), (to, copy)]
            })
            .await,
        ))
    }

    /// All but the directories, of which there may be `limit` in all.
    async fn files_under(&self, directory: &Path, limit: Option<u64>) -> Result<Vec<(PathBuf, Attr)>> {
        let (mut files, mut level, mut count) = (Vec::new(), vec![directory.to_owned()], 0);
        while !level.is_empty() {
            let list = |directory: PathBuf| self.origin.list(&directory).map_ok(move |page| (directory.clone(), page));
            let mut pages = stream::iter(std::mem::take(&mut level)).flat_map_unordered(CHANGES_AT_ONCE, list);
            while let Some(page) = pages.next().await {
                let (directory, entries) = if page == Err(Error::NotFound) { continue } else { page? };
                count += entries.len() as u64;
                if limit.is_some_and(|limit| count > limit) {
                    return Err(too_many());
                }
                for entry in entries {
                    match entry.attr.kind {
                        Kind::Directory => level.push(directory.join(entry.name)),
                        _ => files.push((directory.join(entry.name), entry.attr)),
                    }
                }
            }
        }
        Ok(files)
    }
}

/// The errno is gcsfuse's.
fn too_many() -> Error {
    refusal(Errno::MFILE, "the directory holds more objects than --rename-dir-limit allows a rename to move")
}
