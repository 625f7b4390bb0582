//! Extended attributes, which only a directory origin has.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::hash::{BuildHasher, RandomState};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use futures::StreamExt;
use rustix::fs::XattrFlags;
use tokio::sync::OnceCell;

use crate::directories::{LARGE_STAT_GRACE, OpenDirectory};
use crate::{Errno, Fs, NodeId, Result};

const ASKS_BEFORE_SURVEY: u64 = 8;

/// What is known of the extended attributes of an open directory's names.
#[derive(Default)]
pub(crate) struct XattrSurvey {
    /// `None` until it is being listed, and once this job has changed any attribute.
    asks: Option<u64>,
    found: Arc<OnceCell<Bare>>,
}

impl XattrSurvey {
    pub fn of_listing() -> Self {
        Self { asks: Some(0), ..Self::default() }
    }
}

/// The names that have none.
struct Bare {
    began: Instant,
    until: Instant,
    hasher: RandomState,
    names: HashSet<u64>,
}

impl Fs {
    /// The value of an extended attribute.
    pub async fn attribute(&self, id: NodeId, name: &OsStr) -> Result<Vec<u8>> {
        if let Some((_, prefix)) = self.options.address.as_ref().filter(|(address, _)| address == name) {
            return Ok([prefix, self.path(id)?.as_os_str().as_bytes()].concat());
        }
        self.check_attribute(name)?;
        let (source, name) = (self.source(&self.path(id)?).await?.ok_or(Errno::NODATA)?, name.to_owned());
        // Other attributes may be there and not be listed.
        if name.as_bytes().starts_with(b"system.posix_acl_") && self.has_no_xattrs(id, &source).await {
            return Err(Errno::NODATA);
        }
        self.in_place(move |origin| origin.get_xattr(&source, &name)).await
    }

    /// The names of a node's extended attributes.
    pub async fn attribute_names(&self, id: NodeId) -> Result<Vec<OsString>> {
        let Some(source) = self.source(&self.path(id)?).await?.filter(|_| self.origin.in_place().is_some()) else {
            return Ok(Vec::new());
        };
        if self.has_no_xattrs(id, &source).await {
            return Ok(Vec::new());
        }
        let names = self.in_place(move |origin| origin.list_xattrs(&source)).await?;
        Ok(names.into_iter().filter(|name| self.check_attribute(name).is_ok()).collect())
    }

    /// Sets an extended attribute, or with no value removes it.
    pub async fn set_attribute(
        &self,
        id: NodeId,
        name: OsString,
        value: Option<Vec<u8>>,
        flags: XattrFlags,
    ) -> Result<()> {
        self.check_writable()?;
        let _tree = self.tree.read().await;
        self.check_attribute(&name)?;
        // `cp -p` sets each file's mode as an ACL, and would wait for each file to land. Told no, it uses `chmod`.
        let is_plain_mode = |acl: &Vec<u8>| name == "system.posix_acl_access" && acl.len() <= 4 + 3 * 8;
        if self.drain().is_some() && value.as_ref().is_some_and(is_plain_mode) {
            return Err(Errno::NOTSUP);
        }
        let path = self.path(id)?;
        self.catch_up_with(&path, false, Errno::NOTSUP).await?;
        let at = path.clone();
        let change = move |origin: &dyn forebay_origin::InPlace| match value {
            Some(value) => origin.set_xattr(&at, &name, &value, flags),
            None => origin.remove_xattr(&at, &name),
        };
        let amended = self.amend(id, &path, &path, change).await;
        self.directories.lock().values_mut().for_each(|open| open.xattrs = XattrSurvey::default());
        amended.map(drop)
    }

    /// `ls -l` asks about each name of a directory that it has open, so after a few they are all asked about at once.
    async fn has_no_xattrs(&self, id: NodeId, source: &Path) -> bool {
        let Some((directory, name)) = source.parent().zip(source.file_name()) else { return false };
        let Some(parent) = self.nodes.lock().at(directory).map(|(parent, _)| parent) else { return false };
        let count = |open: &mut OpenDirectory| {
            let asks = open.xattrs.asks.as_mut()?;
            *asks += 1;
            (*asks >= ASKS_BEFORE_SURVEY).then(|| open.xattrs.found.clone())
        };
        let Some(found) = self.directories.lock().values_mut().find(|open| open.node == parent).and_then(count) else {
            return false;
        };
        let survey = async || {
            let (began, hasher) = (Instant::now(), RandomState::new());
            let (mut pages, mut names) = (self.origin.names_without_xattrs(directory), HashSet::new());
            while let Some(Ok(page)) = pages.next().await {
                names.extend(page.iter().map(|name| hasher.hash_one(name)));
            }
            Bare { began, until: Instant::now() + LARGE_STAT_GRACE + began.elapsed(), hasher, names }
        };
        let bare = found.get_or_init(survey).await;
        let is_untouched = |id| self.nodes.lock().get(id).is_ok_and(|node| !node.was_touched_since(bare.began));
        Instant::now() < bare.until
            && bare.names.contains(&bare.hasher.hash_one(name))
            && is_untouched(id)
            && is_untouched(parent)
    }

    /// Security labels are the mount's affair, and asking the origin for them would slow every `ls` and write.
    fn check_attribute(&self, name: &OsStr) -> Result<()> {
        let is_kept = self.origin.in_place().is_some() && !name.as_bytes().starts_with(b"security.");
        if is_kept { Ok(()) } else { Err(Errno::NOTSUP) }
    }
}
