//! Changes to a bucket.
//!
//! Every object that we write carries a mark of that write in its metadata. When a condition fails, the mark tells
//! whether that was only because an earlier try, whose answer was lost, had worked.

use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use async_trait::async_trait;
use bytes::Bytes;
use rustix::io::Errno;

use super::object::{self, S3_LINK_SIZE, TARGET_SIZE_MAX, key};
use super::{Bucket, Condition, Object, Properties, Source, Tree, Upload};
use crate::writable::{Handle, foreign_upload};
use crate::{Attr, Cloud, Error, Expect, Kind, Meta, PartId, PartLimits, Result, Space, Stamp, UploadId, Writable};

/// The most that passes through this node at once for a part that the service cannot copy.
const RELAY_SIZE_MAX: u64 = 16 << 20;

/// One object's write, which a repeat can recognise by the metadata under `mark`.
pub(super) struct Write<'a> {
    pub key: &'a str,
    pub size: u64,
    pub properties: &'a Properties,
    pub mark: &'static str,
    pub condition: &'a Condition,
}

pub(super) fn condition(expect: &Expect) -> Result<Condition> {
    Ok(match expect {
        Expect::Absent => Condition::Absent,
        Expect::Version(version) => Condition::Tag(object::tag(version).ok_or(Error::Changed)?),
        Expect::Anything => Condition::Anything,
    })
}

fn stamp_text(stamp: Stamp) -> String {
    format!("{:016x}", stamp.0)
}

/// Fixes all that tries of one write must agree on.
fn completed(meta: &Meta) -> Meta {
    Meta { stamp: meta.stamp.or_else(|| Some(Stamp::random())), ..meta.dated() }
}

impl Tree {
    /// The key that a change to the file `path` goes to.
    pub(super) async fn key_to_write(&self, path: &Path) -> Result<String> {
        let key = self.real_key(self.new_key(path)?).await?;
        if key == self.root { Err(Errno::ISDIR.into()) } else { Ok(key) }
    }

    pub(super) fn new_key(&self, path: &Path) -> Result<String> {
        let key = self.key(path).map_err(|errno| match errno {
            Errno::ILSEQ => Error::refused(errno, "names in a bucket must be UTF-8: rename the file"),
            Errno::NAMETOOLONG => Error::refused(errno, "a path in a bucket has at most 1,024 bytes: shorten it"),
            _ => crate::reserved_name(),
        })?;
        if self.cloud == Cloud::Azure && (key.contains('\\') || key.split('/').any(|name| name.ends_with('.'))) {
            let message = "Azure may store a name with a backslash or a final dot under another name: rename the file";
            return Err(Error::refused(Errno::INVAL, message));
        }
        Ok(key)
    }

    fn properties(&self, key: &str, meta: &Meta) -> Result<Properties> {
        let mut properties = Properties::default();
        let content_type = mime_guess::from_path(key).first_raw().unwrap_or("application/octet-stream");
        properties.headers.insert("content-type".into(), content_type.into());
        properties.metadata.extend(meta.stamp.map(|stamp| (key::STAMP.into(), stamp_text(stamp))));
        properties.set_mode(meta.mode);
        meta.modified.into_iter().try_for_each(|time| properties.set_modified(self.cloud, time))?;
        Ok(properties)
    }

    /// The file that a write made, given the service's answer to it.
    pub(super) async fn settle(&self, write: Write<'_>, answer: Result<String>) -> Result<Attr> {
        let Write { key, size, properties, mark, condition } = write;
        match answer {
            Ok(tag) => {
                let object =
                    Object { key: key.into(), size, tag, updated: self.opened, properties: properties.clone() };
                Ok(self.attr(&object))
            }
            Err(error @ (Error::Changed | Error::NotFound)) => {
                // Programs that rewrite an object may keep its metadata, so the size has to agree too.
                let is_ours =
                    |it: &Object| it.size == size && it.properties.metadata.get(mark) == properties.metadata.get(mark);
                match self.head(key).await? {
                    Some(found) if is_ours(&found) => Ok(self.attr(&found)),
                    found if condition.allows(found.as_ref()) => Err(error),
                    _ => Err(Error::Changed),
                }
            }
            Err(error) => Err(error),
        }
    }

    /// Checks a condition beforehand, on a store that may ignore it.
    pub(super) async fn check_first(&self, key: &str, condition: &Condition) -> Result<()> {
        let is_needless = self.service.keeps_conditions() || *condition == Condition::Anything;
        if is_needless || condition.allows(self.head(key).await?.as_ref()) { Ok(()) } else { Err(Error::Changed) }
    }

    async fn put(&self, key: &str, content: Bytes, properties: &Properties, condition: &Condition) -> Result<Attr> {
        let size = self.service.limits().part(0, 0, content.len() as u64)?.size;
        self.link.meter.bytes_out.add(content.len());
        let answer = self.service.put(key, content, properties, condition).await;
        self.settle(Write { key, size, properties, mark: key::STAMP, condition }, answer).await
    }

    pub(super) async fn delete(&self, key: &str, condition: &Condition) -> Result<()> {
        let deleted = async {
            if *condition == Condition::Absent {
                return Err(Error::Changed);
            }
            self.check_first(key, condition).await?;
            self.service.delete(key, condition).await
        };
        match deleted.await {
            Err(Error::NotFound) => Ok(()),
            Err(Error::Changed) if self.head(key).await?.is_none() => Ok(()),
            outcome => outcome,
        }
    }

    pub(super) async fn copy_part(&self, upload: Upload<'_>, mut part: PartId, source: Source<'_>) -> Result<PartId> {
        if part.size == 0 {
            return Ok(part);
        }
        match self.service.copy_part(upload, part.number, &source).await {
            Ok(Some(tag)) => part.tags.push(tag),
            Ok(None) => {
                for start in source.range.clone().step_by(RELAY_SIZE_MAX as usize) {
                    let range = start..source.range.end.min(start + RELAY_SIZE_MAX);
                    let content = self.read_all(Source { range, ..source }).await?;
                    self.link.meter.bytes_out.add(content.len());
                    part.tags.push(self.service.put_part(upload, part.number, content.into()).await?);
                }
            }
            // Either the source or the upload is gone.
            Err(Error::NotFound) if self.head(source.key).await?.is_none_or(|found| found.tag != source.tag) => {
                return Err(Error::Changed);
            }
            Err(error) => return Err(error),
        }
        Ok(part)
    }

    /// Joins `parts`, of which there may be none.
    pub(super) async fn finish(&self, upload: Upload<'_>, parts: &[&PartId], write: &Write<'_>) -> Result<String> {
        self.check_first(write.key, write.condition).await?;
        if !parts.is_empty() {
            return self.service.finish(upload, parts, write.properties, write.condition).await;
        }
        let tag = self.service.put(write.key, Bytes::new(), write.properties, write.condition).await?;
        self.drop_parts(upload).await;
        Ok(tag)
    }

    /// Tidies up after an outcome that a failure to do so does not change.
    pub(super) async fn drop_parts(&self, upload: Upload<'_>) {
        let _ = self.service.abort(upload).await;
    }

    fn upload<'a>(&self, id: &'a UploadId) -> Result<Upload<'a>> {
        match &id.handle {
            Handle::BucketV1 { key, token } if key.starts_with(&self.root) => Ok(Upload { key, token }),
            _ => Err(foreign_upload()),
        }
    }
}

#[async_trait]
impl Writable for Bucket {
    async fn put(&self, path: &Path, content: Bytes, meta: &Meta, expect: &Expect) -> Result<Attr> {
        let key = self.0.key_to_write(path).await?;
        self.0.put(&key, content, &self.0.properties(&key, &completed(meta))?, &condition(expect)?).await
    }

    fn check_name(&self, path: &Path) -> Result<()> {
        self.0.new_key(path).map(drop)
    }

    fn part_limits(&self) -> PartLimits {
        self.0.service.limits()
    }

    async fn start_upload(&self, path: &Path, meta: &Meta) -> Result<UploadId> {
        let (key, meta) = (self.0.key_to_write(path).await?, completed(meta));
        let token = self.0.service.start(&key, &self.0.properties(&key, &meta)?).await?;
        Ok(UploadId { meta, handle: Handle::BucketV1 { key, token } })
    }

    async fn put_part(&self, upload: &UploadId, number: u32, offset: u64, content: Bytes) -> Result<PartId> {
        let mut part = self.part_limits().part(number, offset, content.len() as u64)?;
        if !content.is_empty() {
            self.0.link.meter.bytes_out.add(content.len());
            part.tags.push(self.0.service.put_part(self.0.upload(upload)?, number, content).await?);
        }
        Ok(part)
    }

    async fn copy_part(
        &self,
        upload: &UploadId,
        number: u32,
        offset: u64,
        source: &Path,
        source_attr: &Attr,
        range: Range<u64>,
    ) -> Result<PartId> {
        let part = self.part_limits().copied_part(number, offset, source_attr, &range)?;
        let key = self.0.key_of_file(source).await?.ok_or(Error::Changed)?;
        let tag = object::tag(&source_attr.version).ok_or(Error::Changed)?;
        let source = Source { key: &key, tag: &tag, size: source_attr.size, range };
        self.0.copy_part(self.0.upload(upload)?, part, source).await
    }

    async fn finish_upload(&self, id: &UploadId, parts: &[PartId], expect: &Expect) -> Result<Attr> {
        let (upload, (parts, size)) = (self.0.upload(id)?, self.part_limits().assemble(parts)?);
        let (properties, condition) = (&self.0.properties(upload.key, &id.meta)?, &condition(expect)?);
        let write = Write { key: upload.key, size, properties, mark: key::STAMP, condition };
        let answer = self.0.finish(upload, &parts, &write).await;
        let was_refused = answer.is_err();
        let attr = self.0.settle(write, answer).await?;
        if was_refused {
            self.0.drop_parts(upload).await;
        }
        Ok(attr)
    }

    async fn abort_upload(&self, upload: &UploadId) -> Result<()> {
        match self.0.service.abort(self.0.upload(upload)?).await {
            Err(Error::NotFound) => Ok(()),
            outcome => outcome,
        }
    }

    async fn find_stamp(&self, path: &Path, stamp: Stamp) -> Result<Option<Attr>> {
        let Ok(key) = self.0.key(path) else { return Ok(None) };
        let found = self.0.file(&key).await?.filter(|found| found.metadata(key::STAMP) == Some(&stamp_text(stamp)));
        Ok(found.map(|found| self.0.attr(&found)))
    }

    async fn copy(&self, from: &Path, from_attr: &Attr, to: &Path, expect: &Expect) -> Result<Attr> {
        self.0.transfer(from, from_attr, to, expect, false).await
    }

    async fn rename(&self, from: &Path, from_attr: &Attr, to: &Path, expect: &Expect) -> Result<Attr> {
        self.0.transfer(from, from_attr, to, expect, true).await
    }

    fn renames_directories_atomically(&self) -> bool {
        self.0.service.folders().is_some()
    }

    async fn rename_directory(&self, from: &Path, to: &Path) -> Result<Attr> {
        self.0.rename_directory(&self.0.key_to_read(from)?, &self.0.new_key(to)?).await?;
        Ok(self.0.directory_attr())
    }

    async fn remove(&self, path: &Path, expect: &Expect) -> Result<()> {
        let Some(key) = self.0.key_of_file(path).await? else { return Ok(()) };
        self.0.delete(&key, &condition(expect)?).await
    }

    async fn make_directory(&self, path: &Path, _meta: &Meta) -> Result<Attr> {
        self.0.make_directory(&self.0.new_key(path)?).await?;
        Ok(self.0.directory_attr())
    }

    async fn remove_directory(&self, path: &Path) -> Result<()> {
        let Ok(key) = self.0.key(path) else { return Ok(()) };
        self.0.remove_directory(&key).await
    }

    async fn symlink(&self, path: &Path, target: &Path, meta: &Meta, expect: &Expect) -> Result<Attr> {
        let mut content = target.as_os_str().as_bytes().to_vec();
        match content.len() as u64 {
            0 => return Err(Error::refused(Errno::NOENT, "a symlink's target cannot be empty")),
            1..=TARGET_SIZE_MAX => {}
            _ => return Err(Errno::NAMETOOLONG.into()),
        }
        let name = self.0.key_to_write(path).await?;
        let mut properties = self.0.properties("", &completed(meta))?;
        let mut set = |key: &str, value: &str| drop(properties.metadata.insert(key.into(), value.into()));
        match self.0.cloud {
            Cloud::Gcs if !self.0.standard_symlinks => {
                set(key::GCS_TARGET, target.to_str().ok_or(Errno::ILSEQ)?);
                content.clear();
            }
            Cloud::Gcs => {
                set(key::GCS_IS_LINK, "true");
                target.to_str().into_iter().for_each(|target| set(key::GCS_TARGET, target));
            }
            Cloud::Azure => set(key::AZURE_IS_LINK, "true"),
            Cloud::S3 => {
                set(key::S3_TARGET_SIZE, &content.len().to_string());
                content.resize(S3_LINK_SIZE as usize, 0);
            }
        }
        self.0.put(&name, content.into(), &properties, &condition(expect)?).await
    }

    async fn set_meta(&self, path: &Path, meta: &Meta, expect: &Expect) -> Result<Attr> {
        let key = self.0.key_to_read(path)?;
        let file = if key == self.0.root { None } else { self.0.file(&key).await? };
        if let Some(object) = file.filter(|object| !object.is_folder(self.0.cloud)) {
            return self.0.set_meta(object, meta, &condition(expect)?).await;
        }
        match self.0.stat(&key, Some(Kind::Directory)).await {
            Ok(attr) if expect.allows(Some(&attr), |attr, version| attr.version == *version) => Ok(attr),
            Ok(_) => Err(Error::Changed),
            Err(error) if matches!(expect, Expect::Version(_)) => Err(error.gone_is_changed()),
            Err(error) => Err(error),
        }
    }

    async fn space(&self) -> Result<Space> {
        Ok(Space::ENDLESS)
    }
}
