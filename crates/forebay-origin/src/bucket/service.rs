//! What the tree of files needs from each object store.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;

use super::{Object, Properties};
use crate::http::{Link, Request};
use crate::{Environment, OriginOptions, PartId, PartLimits, Result};

/// What a service is set up from.
pub(crate) struct Setup<'a> {
    pub bucket: &'a str,
    pub root: &'a str,
    pub options: &'a OriginOptions,
    pub environment: &'a Environment,
    pub context: reqsign_core::Context,
    pub link: &'a Arc<Link>,
}

/// Asks for one page of a listing.
pub(crate) struct Query {
    pub prefix: String,
    /// Gathers deeper keys into prefixes, at their next slash.
    pub is_shallow: bool,
    /// `None` is as many as the service gives.
    pub limit: Option<usize>,
    /// The last page's `next`.
    pub after: Option<String>,
}

impl Query {
    pub fn children(prefix: &str) -> Self {
        Self { prefix: prefix.into(), is_shallow: true, limit: None, after: None }
    }

    pub fn all_under(prefix: &str) -> Self {
        Self { is_shallow: false, ..Self::children(prefix) }
    }

    pub fn any_under(prefix: &str) -> Self {
        Self { limit: Some(1), ..Self::children(prefix) }
    }

    /// Turns to a page's `next`, and says whether there is one.
    pub fn advance(&mut self, next: Option<String>) -> Result<bool> {
        if next.is_some() && next == self.after {
            return Err(crate::Error::malformed("the same page of a listing twice"));
        }
        self.after = next;
        Ok(self.after.is_some())
    }
}

/// Part of a listing. From one page to the next, objects come in the order of their keys' bytes.
#[derive(Default)]
pub(crate) struct Page {
    pub objects: Vec<Object>,
    pub prefixes: Vec<String>,
    pub next: Option<String>,
}

impl Page {
    pub fn is_empty(&self) -> bool {
        self.objects.is_empty() && self.prefixes.is_empty()
    }
}

/// One bucket of one service. Keys are whole, and are sent as they are.
#[async_trait]
pub(crate) trait Service: Writes + 'static {
    /// The URL, unless the bucket's name alone says where it is.
    fn custom_endpoint(&self) -> Option<&str>;

    async fn head(&self, key: &str) -> Result<Object>;

    async fn list(&self, query: &Query) -> Result<Page>;

    /// The key and the tag of every object under `prefix`, at any depth.
    async fn keys_under(&self, prefix: &str) -> Result<Vec<(String, String)>> {
        let (mut keys, mut query) = (Vec::new(), Query::all_under(prefix));
        loop {
            let page = self.list(&query).await?;
            keys.extend(page.objects.into_iter().filter(|it| it.key.starts_with(prefix)).map(|it| (it.key, it.tag)));
            if !query.advance(page.next)? {
                return Ok(keys);
            }
        }
    }

    fn download(&self, key: &str, tag: &str, size: u64, range: Range<u64>) -> BoxStream<'static, Result<Bytes>>;

    /// Only a hierarchical bucket has these.
    fn folders(&self) -> Option<&dyn Folders> {
        None
    }
}

/// Real directories. Their names end in a slash.
#[async_trait]
pub(crate) trait Folders: Send + Sync {
    async fn get(&self, name: &str) -> Result<()>;

    /// With those above it. Fails with `Changed` if it exists.
    async fn create(&self, name: &str) -> Result<()>;

    async fn delete(&self, name: &str) -> Result<()>;

    async fn rename(&self, from: &str, to: &str) -> Result<()>;
}

/// What a write must find at its key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Condition {
    Absent,
    Tag(String),
    Anything,
}

impl Condition {
    pub fn allows(&self, found: Option<&Object>) -> bool {
        match self {
            Self::Absent => found.is_none(),
            Self::Tag(tag) => found.is_some_and(|found| found.tag == *tag),
            Self::Anything => true,
        }
    }

    /// As HTTP says it.
    pub fn add_to(&self, request: Request) -> Request {
        match self {
            Self::Absent => request.header("if-none-match", "*"),
            Self::Tag(tag) => request.header("if-match", &format!("\"{tag}\"")),
            Self::Anything => request,
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Upload<'a> {
    pub key: &'a str,
    pub token: &'a str,
}

/// Some bytes of one version of an object.
pub(crate) struct Source<'a> {
    pub key: &'a str,
    pub tag: &'a str,
    pub size: u64,
    pub range: Range<u64>,
}

impl<'a> Source<'a> {
    pub fn of(object: &'a Object, range: Range<u64>) -> Self {
        Self { key: &object.key, tag: &object.tag, size: object.size, range }
    }

    pub fn is_whole(&self) -> bool {
        self.range == (0..self.size)
    }

    /// The range is not empty.
    pub fn byte_range(&self) -> String {
        format!("bytes={}-{}", self.range.start, self.range.end - 1)
    }
}

/// A service's requests that change a bucket. Each returns the tag of what it made, or `None` if it has no such request.
#[async_trait]
pub(crate) trait Writes: Send + Sync {
    fn limits(&self) -> PartLimits;

    /// Whether every request that takes a condition is known to keep it.
    fn keeps_conditions(&self) -> bool {
        true
    }

    async fn put(&self, key: &str, content: Bytes, properties: &Properties, condition: &Condition) -> Result<String>;

    async fn delete(&self, key: &str, condition: &Condition) -> Result<()>;

    async fn copy(&self, _source: &Object, _key: &str, _: &Properties, _: &Condition) -> Result<Option<String>> {
        Ok(None)
    }

    /// Replaces the metadata, if the object is still this version.
    async fn update(&self, _: &Object, _: &Properties) -> Result<Option<String>> {
        Ok(None)
    }

    /// Returns the upload's token, which only some services issue themselves.
    async fn start(&self, _key: &str, _: &Properties) -> Result<String> {
        Ok(format!("{:016x}", crate::writable::unique()))
    }

    async fn put_part(&self, upload: Upload<'_>, number: u32, content: Bytes) -> Result<String>;

    /// A service that may answer `None` lets a part have several tags, one for each `put_part`.
    async fn copy_part(&self, upload: Upload<'_>, number: u32, source: &Source<'_>) -> Result<Option<String>>;

    /// The properties are those that `start` was given.
    async fn finish(
        &self,
        upload: Upload<'_>,
        parts: &[&PartId],
        properties: &Properties,
        condition: &Condition,
    ) -> Result<String>;

    async fn abort(&self, upload: Upload<'_>) -> Result<()>;
}
