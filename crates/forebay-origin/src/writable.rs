//! Changing an origin.

use std::ffi::OsString;
use std::ops::Range;
use std::path::Path;
use std::time::SystemTime;

use async_trait::async_trait;
use bytes::Bytes;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::{Attr, Error, InPlace, Result, Version};

/// The half of an [`Origin`](crate::Origin) that changes it.
///
/// - **A change names what it expects to find,** and fails with [`Error::Changed`] if something else is there.
/// - **A change returns the file's new [`Attr`],** whose version the next change can expect and `read` can read.
/// - **The last change to a name may be repeated,** by any process, when it is not known to have worked. If it had, the
///   repeat succeeds, changes nothing and returns the same. For a change that writes content, this needs the same
///   [`Meta`], with a [`Stamp`] and a time. With [`Expect::Anything`] it is simply made again.
/// - On a directory origin a name's parent must exist by the time that the name lands, or the error is `ENOENT`.
#[async_trait]
pub trait Writable: Send + Sync + 'static {
    /// Creates or replaces a file in one step; on a bucket, in one request. It is at most as large as a part.
    async fn put(&self, path: &Path, content: Bytes, meta: &Meta, expect: &Expect) -> Result<Attr>;

    /// Fails if no file could ever have this path.
    fn check_name(&self, _path: &Path) -> Result<()> {
        Ok(())
    }

    /// Fails if nothing could ever be renamed from the one path to the other.
    fn check_rename(&self, _from: &Path, _to: &Path) -> Result<()> {
        Ok(())
    }

    /// What the parts of an upload must keep to.
    fn part_limits(&self) -> PartLimits;

    /// Begins a file that nobody sees until it is finished.
    ///
    /// Later calls fail with [`Error::NotFound`] if the store has dropped the upload, which then has to start again.
    /// Azure drops it when anything else is written to `path`.
    async fn start_upload(&self, path: &Path, meta: &Meta) -> Result<UploadId>;

    /// Stores one part durably. Parts may go in parallel and in any order; their numbers start at 0.
    ///
    /// Sending a number again, once the earlier call has returned, replaces that part and voids its [`PartId`].
    async fn put_part(&self, upload: &UploadId, number: u32, offset: u64, content: Bytes) -> Result<PartId>;

    /// The same with bytes that the origin has already, which stay inside it where it allows that.
    async fn copy_part(
        &self,
        upload: &UploadId,
        number: u32,
        offset: u64,
        source: &Path,
        source_attr: &Attr,
        range: Range<u64>,
    ) -> Result<PartId>;

    /// Makes the file appear in one step. In the order of their numbers, `parts` cover it with no gap.
    ///
    /// After a failure the parts remain, for another try or for [`abort_upload`](Self::abort_upload).
    async fn finish_upload(&self, upload: &UploadId, parts: &[PartId], expect: &Expect) -> Result<Attr>;

    /// Drops the parts of an upload, if there are any.
    async fn abort_upload(&self, upload: &UploadId) -> Result<()>;

    /// The file at `path`, if it is known to be the one written with `stamp`: a way to skip sending it again.
    ///
    /// A directory keeps no stamps and answers `None`. There a repeated write is recognised by its bytes and its time.
    async fn find_stamp(&self, path: &Path, stamp: Stamp) -> Result<Option<Attr>>;

    /// Copies a file or a symlink of any size, with its metadata. The copy appears in one step.
    async fn copy(&self, from: &Path, from_attr: &Attr, to: &Path, expect: &Expect) -> Result<Attr>;

    /// Renames anything but a directory. On a bucket that is two steps: the copy appears, then the source goes.
    async fn rename(&self, from: &Path, from_attr: &Attr, to: &Path, expect: &Expect) -> Result<Attr>;

    /// Whether [`rename_directory`](Self::rename_directory) is one step.
    fn renames_directories_atomically(&self) -> bool;

    /// Renames a directory. Where that is one step, `to` must be absent or empty.
    ///
    /// A flat bucket copies all objects in no set order, unlistable ones too, and then deletes them. It overwrites
    /// nothing. A caller that needs an order moves the files itself, and calls this for what is left.
    async fn rename_directory(&self, from: &Path, to: &Path) -> Result<Attr>;

    /// Removes anything but a directory. It is no error if nothing is there.
    async fn remove(&self, path: &Path, expect: &Expect) -> Result<()>;

    /// Makes a directory, unless there is one.
    async fn make_directory(&self, path: &Path, meta: &Meta) -> Result<Attr>;

    /// Removes a directory, or fails with `ENOTEMPTY`. It is no error if nothing is there.
    async fn remove_directory(&self, path: &Path) -> Result<()>;

    /// Makes `path` a symlink in one step.
    async fn symlink(&self, path: &Path, target: &Path, meta: &Meta, expect: &Expect) -> Result<Attr>;

    /// Sets those of the time and the mode that are given. The version may change.
    async fn set_meta(&self, path: &Path, meta: &Meta, expect: &Expect) -> Result<Attr>;

    /// How much room there is.
    async fn space(&self) -> Result<Space>;

    /// Plain POSIX calls, which only a directory origin has.
    fn in_place(&self) -> Option<&dyn InPlace> {
        None
    }
}

/// What a change must find at its name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Expect {
    /// Nothing.
    Absent,
    /// This version.
    Version(Version),
    /// Anything or nothing.
    Anything,
}

impl Expect {
    /// Whether `found` will do, where `is` compares it with a version.
    pub(crate) fn allows<T>(&self, found: Option<T>, is: impl FnOnce(T, &Version) -> bool) -> bool {
        match self {
            Self::Absent => found.is_none(),
            Self::Version(version) => found.is_some_and(|found| is(found, version)),
            Self::Anything => true,
        }
    }
}

/// Tells one write of a file from every other. The caller keeps it with the write, and gives it again in a repeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stamp(pub u64);

impl Stamp {
    /// A new one.
    pub fn random() -> Self {
        Self(unique())
    }
}

/// 64 bits that no other process on any node will draw. `fastrand` is seeded by the clock alone.
pub(crate) fn unique() -> u64 {
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), std::process::id())
}

/// What a file gets beside its content.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Meta {
    /// The modification time; for a new file, `None` is when its write starts. A bucket keeps none for a directory.
    #[serde(with = "crate::stored::optional_time")]
    pub modified: Option<SystemTime>,
    /// The exact permission bits; a bucket keeps them for files alone. With `None`, a file that is replaced in a
    /// directory keeps its own, and a new one gets what the umask or the default ACL gives.
    pub mode: Option<u16>,
    /// Lets a repeat of this write recognise it.
    pub stamp: Option<Stamp>,
}

impl Meta {
    /// Fixes the time, so that all tries of one write agree on it.
    pub(crate) fn dated(&self) -> Self {
        Self { modified: self.modified.or_else(|| Some(SystemTime::now())), ..*self }
    }
}

/// An unfinished file. It is plain data with no secret, which another process can continue from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UploadId {
    pub(crate) meta: Meta,
    pub(crate) handle: Handle,
}

impl UploadId {
    /// Gives the file another time and mode, if the origin sets those only at the end. Says whether it does.
    pub fn restate(&mut self, meta: Meta) -> bool {
        let is_possible = matches!(self.handle, Handle::DirectoryV1 { .. });
        if is_possible {
            self.meta = Meta { modified: meta.modified.or(self.meta.modified), ..meta };
        }
        is_possible
    }

    /// A part of zeros that need not be sent, where the origin keeps holes. Nothing may have been sent for `range`.
    pub fn hole(&self, number: u32, range: Range<u64>) -> Option<PartId> {
        let part = PartId { number, offset: range.start, size: range.end - range.start, tags: Vec::new() };
        matches!(self.handle, Handle::DirectoryV1 { .. }).then_some(part)
    }
}

/// Journals store these, so a new layout is a new variant, added last.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Handle {
    BucketV1 { key: String, token: String },
    DirectoryV1 { path: OsString, home: OsString, staging: String, name: String, inode: u64 },
    MemoryV1 { path: OsString, number: u64 },
}

pub(crate) fn foreign_upload() -> Error {
    Error::refused(Errno::INVAL, "the upload was started on another origin")
}

/// A stored part of an upload.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartId {
    /// Its place among the parts.
    pub number: u32,
    /// Where in the file it starts.
    pub offset: u64,
    /// Its length.
    pub size: u64,
    /// What the store calls its pieces.
    pub(crate) tags: Vec<String>,
}

/// The limits of an upload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PartLimits {
    /// The least size of any part but the last.
    pub size_min: u64,
    /// The greatest size of a part.
    pub size_max: u64,
    /// All parts' numbers are below this.
    pub count_max: u32,
}

impl PartLimits {
    /// A part with no pieces yet, if it is within the limits.
    pub(crate) fn part(&self, number: u32, offset: u64, size: u64) -> Result<PartId> {
        if number >= self.count_max || size > self.size_max || offset.checked_add(size).is_none() {
            let Self { count_max, size_max, .. } = self;
            let message = format!("the origin takes at most {count_max} parts of {size_max} bytes for a file");
            return Err(Error::refused(Errno::FBIG, message));
        }
        Ok(PartId { number, offset, size, tags: Vec::new() })
    }

    /// The same for a part that is copied from `range` of `source`.
    pub(crate) fn copied_part(&self, number: u32, offset: u64, source: &Attr, range: &Range<u64>) -> Result<PartId> {
        if range.start > range.end || range.end > source.size || source.kind != crate::Kind::File {
            return Err(Error::refused(Errno::INVAL, "a part can be copied only from within a regular file"));
        }
        self.part(number, offset, range.end - range.start)
    }

    /// The parts that hold bytes, in order, and the file's size.
    pub(crate) fn assemble<'a>(&self, parts: &'a [PartId]) -> Result<(Vec<&'a PartId>, u64)> {
        let mut parts: Vec<_> = parts.iter().filter(|part| part.size > 0).collect();
        parts.sort_by_key(|part| part.number);
        let follows = |pair: &[&PartId]| {
            pair[0].number < pair[1].number
                && pair[0].offset + pair[0].size == pair[1].offset
                && pair[0].size >= self.size_min
        };
        if parts.first().is_some_and(|first| first.offset > 0) || !parts.windows(2).all(follows) {
            let message = format!("parts must adjoin, and all but the last must hold {} bytes or more", self.size_min);
            return Err(Error::refused(Errno::INVAL, message));
        }
        let size = parts.last().map_or(0, |last| last.offset + last.size);
        Ok((parts, size))
    }
}

/// An origin's room, for `statfs`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Space {
    /// Its size.
    pub bytes: u64,
    /// What is unused.
    pub bytes_free: u64,
    /// What of that an ordinary user may use.
    pub bytes_available: u64,
    /// How many files it can hold.
    pub files: u64,
    /// How many more.
    pub files_free: u64,
}

impl Space {
    /// A bucket has no limit, and claims what gcsfuse does.
    pub(crate) const ENDLESS: Self =
        Self { bytes: 1 << 50, bytes_free: 1 << 50, bytes_available: 1 << 50, files: 1 << 50, files_free: 1 << 50 };
}
