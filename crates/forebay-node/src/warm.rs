//! Fetches a file or a tree into the cache, on request.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use forebay_client::Progress;
use forebay_origin::{Attr, Kind};
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use crate::{Volume, human_bytes};

const FILES_AT_ONCE: usize = 64;

impl Volume {
    pub(crate) async fn warm(&self, path: &Path, progress: &Mutex<Progress>) -> Result<()> {
        let tier = self.cache.pool().tier().context("this mount has no cache to warm")?;
        let capacity_bytes = tier.usage().capacity_bytes;
        let too_large = || {
            let (done, capacity) = (human_bytes(progress.lock().done_bytes), human_bytes(capacity_bytes));
            anyhow!("the cache ({capacity}) is full after {done}; give a larger --cache-size, or warm less")
        };
        let attr = self.catalog.stat(path, None).await?.attr.context("no such file or directory")?;
        let files = || match attr.kind {
            Kind::Directory => self.catalog.walk(path.into(), usize::MAX),
            _ => stream::iter((attr.kind == Kind::File).then(|| (path.into(), Ok(attr.clone())))).boxed(),
        };
        let fill = async |(path, attr): (PathBuf, forebay_origin::Result<Attr>)| {
            let mut attr = attr.with_context(|| format!("cannot list {path:?}"))?;
            if !attr.is_settled() {
                attr = self.settled(&path, attr).await?;
            }
            if !self.cache.admits(&path) || !attr.is_settled() {
                return Ok(());
            }
            progress.lock().total_bytes += attr.size;
            let file = self.cache.file(&path, &attr);
            let filled = self.cache.fill(&file, |bytes| progress.lock().done_bytes += bytes).await;
            // Past the capacity, each block only pushes out an earlier one.
            ensure!(
                filled.with_context(|| format!("cannot read {path:?}"))?
                    && progress.lock().done_bytes <= capacity_bytes,
                too_large()
            );
            Ok(())
        };
        files().map(Ok).try_for_each_concurrent(FILES_AT_ONCE, fill).await
    }

    /// Waits out the moment after a change in which a version cannot be trusted.
    async fn settled(&self, path: &Path, mut attr: Attr) -> Result<Attr> {
        for pause_ms in [0, 110, 1000, 1000] {
            tokio::time::sleep(std::time::Duration::from_millis(pause_ms)).await;
            attr = self.catalog.check(path, Some(Kind::File)).await?.attr.unwrap_or(attr);
            if attr.is_settled() {
                break;
            }
        }
        Ok(attr)
    }
}
