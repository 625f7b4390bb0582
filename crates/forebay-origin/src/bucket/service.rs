//! What the tree of files needs from each object store.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;

use super::Object;
use crate::http::Link;
use crate::{Environment, OriginOptions, Result};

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

    pub fn any_under(prefix: &str) -> Self {
        Self { limit: Some(1), ..Self::children(prefix) }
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
pub(crate) trait Service: Send + Sync + 'static {
    /// The URL, unless the bucket's name alone says where it is.
    fn custom_endpoint(&self) -> Option<&str>;

    async fn head(&self, key: &str) -> Result<Object>;

    async fn list(&self, query: &Query) -> Result<Page>;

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
}
