//! Turns pages of keys and prefixes into a directory's entries.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};

use super::object::S3_LINK_SIZE;
use super::{Object, Page, Query, REQUESTS_MAX, SHADOWED, Tree, if_present};
use crate::{Cloud, Entry, Error, Result, is_staging};

const SAMPLE_FILES: usize = 8;
/// A time this near to the upload's was not chosen by a program.
const UPLOAD_LAG: std::time::Duration = std::time::Duration::from_secs(2);

pub(super) struct Listing {
    tree: Arc<Tree>,
    query: Query,
    /// The subdirectories so far. Some stores repeat them on each page.
    directories: HashSet<String>,
    /// Files for which a later page may still bring a directory of the same name.
    held: Vec<Object>,
    exists: bool,
}

impl Listing {
    pub fn new(tree: Arc<Tree>, prefix: &str) -> Self {
        let exists = prefix == tree.root;
        Self { tree, query: Query::children(prefix), directories: HashSet::new(), held: Vec::new(), exists }
    }

    pub fn pages(self) -> BoxStream<'static, Result<Vec<Entry>>> {
        stream::try_unfold(Some(self), |listing| async {
            let Some(mut listing) = listing else { return Ok(None) };
            let entries = listing.next_page().await?;
            Ok(Some((entries, listing.query.after.is_some().then_some(listing))))
        })
        .boxed()
    }

    /// The last part of `key`, if it can be a name in this directory.
    fn name<'a>(&self, key: &'a str) -> Option<&'a str> {
        let is_name = |name: &&str| !matches!(*name, "" | "." | "..") && !name.contains(['/', '\0']);
        key.strip_prefix(&self.query.prefix).filter(is_name).filter(|name| !is_staging(name.as_ref()))
    }

    async fn next_page(&mut self) -> Result<Vec<Entry>> {
        let tree = self.tree.clone();
        let page = if_present(tree.service.list(&self.query).await, &self.query.prefix)?.ok_or(Error::NotFound)?;
        self.exists |= !page.is_empty();
        let has_more = self.query.advance(page.next.clone())?;
        if !has_more && !self.exists {
            // An empty folder has no marker beneath it.
            let key = self.query.prefix.trim_end_matches('/');
            let is_folder = match tree.service.folders() {
                Some(_) => tree.is_directory(key).await?,
                None => tree.folder_blob(key).await?.is_some(),
            };
            return if is_folder { Ok(Vec::new()) } else { Err(Error::NotFound) };
        }
        self.entries(page, has_more).await
    }

    /// The entries that are certain once `page` has come.
    pub async fn entries(&mut self, Page { objects, prefixes, .. }: Page, has_more: bool) -> Result<Vec<Entry>> {
        let tree = self.tree.clone();
        let reached = objects.iter().map(|object| &object.key).max().cloned().unwrap_or_default();
        let (folders, files): (Vec<_>, Vec<_>) = objects.into_iter().partition(|object| object.is_folder(tree.cloud));
        let mut entries = self.subdirectories(prefixes, folders).await?;

        self.held.extend(files);
        let is_settled = |file: &Object| !has_more || file.key.bytes().chain(*b"/").lt(reached.bytes());
        let (settled, held): (Vec<_>, _) = std::mem::take(&mut self.held).into_iter().partition(is_settled);
        self.held = held;
        let is_unreliable = self.lists_other_metadata(&settled).await?;
        let mut doubtful = Vec::new();
        for file in settled {
            let Some(name) = self.name(&file.key) else { continue };
            if self.directories.contains(name) {
                doubtful.push((format!("{}{SHADOWED}", file.key), file.key));
            } else if is_unreliable || (tree.cloud == Cloud::S3 && file.size == S3_LINK_SIZE) {
                doubtful.push((file.key.clone(), file.key));
            } else {
                entries.push(Entry { name: name.into(), attr: tree.attr(&file) });
            }
        }
        let asked =
            stream::iter(doubtful).map(|(shown, key)| self.ask_about(shown, key)).buffer_unordered(REQUESTS_MAX);
        entries.extend(asked.try_collect::<Vec<_>>().await?.into_iter().flatten());
        Ok(entries)
    }

    /// Whether to ask about each of a page's files. S3 lists neither the times nor the modes that files were given.
    ///
    /// A small page is always asked about, and a larger one if any of a sample has one of those.
    async fn lists_other_metadata(&self, files: &[Object]) -> Result<bool> {
        let tree = &*self.tree;
        let confirms = tree.cloud == Cloud::S3 && tree.confirm_listings.load(Relaxed);
        if !confirms || files.len() <= REQUESTS_MAX {
            return Ok(confirms);
        }
        let sample = files.iter().step_by(files.len() / SAMPLE_FILES).map(|listed| async {
            let Some(file) = tree.file(&listed.key).await? else { return Ok::<_, Error>(false) };
            let apart =
                listed.updated.duration_since(file.modified(tree.cloud)).unwrap_or_else(|later| later.duration());
            Ok(file.mode().is_some() || apart > UPLOAD_LAG)
        });
        Ok(futures::future::try_join_all(sample.collect::<Vec<_>>()).await?.contains(&true))
    }

    async fn subdirectories(&mut self, prefixes: Vec<String>, folders: Vec<Object>) -> Result<Vec<Entry>> {
        let tree = &*self.tree;
        let is_certain = tree.implicit_dirs.load(Relaxed) || tree.service.folders().is_some();
        let checked = stream::iter(prefixes).map(|mut key| async move {
            let is_directory = key.pop() == Some('/') && (is_certain || tree.is_directory(&key).await?);
            Ok::<_, Error>(is_directory.then_some(key))
        });
        let keys: Vec<_> = checked.buffer_unordered(REQUESTS_MAX).try_collect().await?;
        let mut entries = Vec::new();
        for key in keys.into_iter().flatten().chain(folders.into_iter().map(|folder| folder.key)) {
            if let Some(name) = self.name(&key)
                && self.directories.insert(name.into())
            {
                entries.push(Entry { name: name.into(), attr: tree.directory_attr() });
            }
        }
        Ok(entries)
    }

    /// The entry for what may be a symlink or have metadata, or for a file that a directory shadows.
    async fn ask_about(&self, shown: String, key: String) -> Result<Option<Entry>> {
        // An object that really has the name shown keeps it, and has an entry of its own.
        let object = self.tree.file(&shown).await?.filter(|object| object.key == key);
        Ok(self
            .name(&shown)
            .zip(object)
            .map(|(name, object)| Entry { name: name.into(), attr: self.tree.attr(&object) }))
    }
}
