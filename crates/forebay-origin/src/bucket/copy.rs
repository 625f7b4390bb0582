//! Copies within a bucket, which are also how a file is renamed and how S3 changes metadata.

use std::path::Path;
use std::time::SystemTime;

use futures::stream::{self, StreamExt, TryStreamExt};
use rustix::io::Errno;

use super::object::{self, key};
use super::writable::{Write, condition};
use super::{Condition, Object, Properties, Source, Tree, Upload};
use crate::{Attr, Error, Expect, Kind, Meta, Result};

/// Larger objects are copied in parts of this size or more, side by side.
pub(crate) const COPY_PART_SIZE: u64 = 64 << 20;
/// Each may hold a piece in memory, where the service cannot copy.
const COPY_PARTS_MAX: usize = 8;

/// Names a copy or an update by what it started from, so that a repeat arrives at the same mark.
fn mark(facts: &[&str]) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, facts.join("\0").as_bytes());
    digest.as_ref()[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Tree {
    pub(super) async fn transfer(
        &self,
        from: &Path,
        attr: &Attr,
        to: &Path,
        expect: &Expect,
        is_move: bool,
    ) -> Result<Attr> {
        if attr.kind == Kind::Directory {
            return Err(Errno::ISDIR.into());
        }
        let (from, tag) = self.key_of_file(from).await?.zip(object::tag(&attr.version)).ok_or(Error::Changed)?;
        let to = self.key_to_write(to).await?;
        if from == to {
            return Ok(self.attr(&self.head(&from).await?.filter(|found| found.tag == tag).ok_or(Error::Changed)?));
        }
        let copy = self.copy(&from, &tag, &to, &condition(expect)?).await?;
        if is_move {
            self.delete_source(&from, tag).await?;
        }
        Ok(copy)
    }

    /// Deletes what was copied. A newer object in its place stays, as if it had been written after the rename.
    pub(super) async fn delete_source(&self, key: &str, tag: String) -> Result<()> {
        match self.delete(key, &Condition::Tag(tag)).await {
            Err(Error::Changed) => Ok(()),
            outcome => outcome,
        }
    }

    pub(super) async fn copy(&self, from: &str, tag: &str, to: &str, condition: &Condition) -> Result<Attr> {
        let mark = mark(&[from, tag]);
        let Some(source) = self.head(from).await?.filter(|source| source.tag == tag) else {
            let copy = self.head(to).await?.filter(|copy| copy.metadata(key::COPY) == Some(&mark));
            return Ok(self.attr(&copy.ok_or(Error::Changed)?));
        };
        let properties = self.carried_over(&source, source.modified(self.cloud), mark)?;
        let write = Write { key: to, size: source.size, properties: &properties, mark: key::COPY, condition };
        let answer = self.copy_object(&source, &write).await;
        self.settle(write, answer).await.map_err(Error::gone_is_changed)
    }

    pub(super) async fn set_meta(&self, object: Object, meta: &Meta, expected: &Condition) -> Result<Attr> {
        let started_from = if let Condition::Tag(tag) = expected { tag } else { &object.tag };
        let wanted = format!("{} {:?}", meta.modified.map_or(0, crate::time::nanoseconds), meta.mode);
        let mark = mark(&[&object.key, started_from, &wanted]);
        if !expected.allows(Some(&object)) && object.metadata(key::COPY) != Some(&mark) {
            return Err(Error::Changed);
        }
        let time = meta.modified.unwrap_or(object.modified(self.cloud));
        if time == object.modified(self.cloud) && meta.mode.is_none_or(|mode| object.mode() == Some(mode & 0o777)) {
            return Ok(self.attr(&object));
        }
        let mut properties = self.carried_over(&object, time, mark)?;
        properties.set_mode(meta.mode);
        let (properties, condition) = (&properties, &Condition::Tag(object.tag.clone()));
        let write = Write { key: &object.key, size: object.size, properties, mark: key::COPY, condition };
        let answer = match self.service.update(&object, properties).await.transpose() {
            Some(answer) => answer,
            None => self.copy_object(&object, &write).await,
        };
        self.settle(write, answer).await
    }

    fn carried_over(&self, source: &Object, modified: SystemTime, mark: String) -> Result<Properties> {
        let mut properties = source.properties.clone();
        properties.set_modified(self.cloud, modified)?;
        properties.metadata.insert(key::COPY.into(), mark);
        Ok(properties)
    }

    async fn copy_object(&self, source: &Object, write: &Write<'_>) -> Result<String> {
        self.check_first(write.key, write.condition).await?;
        if let Some(tag) = self.service.copy(source, write.key, write.properties, write.condition).await? {
            return Ok(tag);
        }
        let token = self.service.start(write.key, write.properties).await?;
        let (upload, limits) = (Upload { key: write.key, token: &token }, self.service.limits());
        let part_size = source.size.div_ceil(limits.count_max.into()).max(COPY_PART_SIZE);
        let parts = stream::iter(0..source.size.div_ceil(part_size)).map(|number| async move {
            let range = number * part_size..source.size.min((number + 1) * part_size);
            let part = limits.part(number as u32, range.start, range.end - range.start)?;
            self.copy_part(upload, part, Source::of(source, range)).await
        });
        let copied = async {
            let parts: Vec<_> = parts.buffered(COPY_PARTS_MAX).try_collect().await?;
            self.finish(upload, &parts.iter().collect::<Vec<_>>(), write).await
        };
        let answer = copied.await;
        if answer.is_err() {
            self.drop_parts(upload).await;
        }
        answer
    }
}
