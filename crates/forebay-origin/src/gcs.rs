//! Google Cloud Storage, through its JSON API.

mod auth;
mod folders;
mod machine;
mod writes;

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::SystemTime;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use hyper::Method;
use serde::Deserialize;
use serde::de::DeserializeOwned;

pub use self::machine::google_machine_type;
use crate::bucket::{Folders, Object, Page, Properties, Query, Service, Setup, parse_time};
use crate::http::{Client, Download, Pace, Request, encode_segment, parse_endpoint};
use crate::{Environment, Error, OriginOptions, PartLimits, Result};

const ENDPOINT: &str = "https://storage.googleapis.com";
pub(crate) const PART_LIMITS: PartLimits = PartLimits { size_min: 1, size_max: 5 << 30, count_max: 10_000 };
const LISTED_FIELDS: &str = "nextPageToken,prefixes,items(name,size,generation,updated,metadata)";
/// What a copy keeps: each header, and its field in an object's JSON.
const KEPT_FIELDS: [(&str, &str); 6] = [
    ("content-type", "contentType"),
    ("content-encoding", "contentEncoding"),
    ("content-language", "contentLanguage"),
    ("content-disposition", "contentDisposition"),
    ("cache-control", "cacheControl"),
    ("x-goog-custom-time", "customTime"),
];

pub(crate) struct Gcs {
    client: Client,
    endpoint: String,
    bucket: String,
    root: String,
    billing_project: Option<String>,
    is_hierarchical: bool,
}

/// The service's URL, and whether it is an emulator's.
pub(crate) fn endpoint(options: &OriginOptions, environment: &Environment) -> Result<(String, bool)> {
    Ok(match (&options.endpoint, environment.get("STORAGE_EMULATOR_HOST")) {
        (Some(endpoint), _) => (parse_endpoint(endpoint, "https")?, false),
        (None, Some(emulator)) => (parse_endpoint(emulator, "http")?, true),
        (None, None) => (ENDPOINT.into(), false),
    })
}

impl Gcs {
    pub async fn connect(setup: &Setup<'_>) -> Result<Self> {
        let (endpoint, is_emulator) = endpoint(setup.options, setup.environment)?;
        let gcs = Self {
            client: Client { link: setup.link.clone(), signer: auth::signer(setup, is_emulator)? },
            endpoint: endpoint.trim_end_matches("/storage/v1").into(),
            bucket: setup.bucket.into(),
            root: setup.root.into(),
            billing_project: setup.options.billing_project.clone(),
            is_hierarchical: false,
        };
        let probe = Query::any_under(setup.root);
        let layout = async { if setup.options.uses_folders { gcs.has_folders(setup.root).await } else { Ok(false) } };
        let (listed, is_hierarchical) = futures::join!(gcs.list(&probe), layout);
        listed?;
        Ok(Self { is_hierarchical: is_hierarchical?, ..gcs })
    }

    /// A request for `path` beneath the bucket, in the part of the API that `api` names.
    fn request_in(&self, api: &str, method: Method, path: std::fmt::Arguments<'_>) -> Request {
        let url = format!("{}/{api}/b/{}/{path}", self.endpoint, self.bucket);
        Request::new(method, url).query_if("userProject", self.billing_project.as_deref())
    }

    fn request(&self, method: Method, path: std::fmt::Arguments<'_>) -> Request {
        self.request_in("storage/v1", method, path)
    }

    fn object_request(&self, method: Method, key: &str) -> Request {
        self.request(method, format_args!("o/{}", encode_segment(key)))
    }

    async fn call<T: DeserializeOwned>(&self, request: Request) -> Result<T> {
        let reply = self.client.call(&request).await?;
        serde_json::from_slice(&reply.body).map_err(|_| Error::malformed("something other than the JSON of GCS"))
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Resource {
    name: String,
    size: Option<String>,
    generation: String,
    updated: Option<String>,
    metadata: Option<BTreeMap<String, Option<String>>>,
    // Named one by one, since gathering the rest in a map would slow every listing.
    content_type: Option<Box<str>>,
    content_encoding: Option<Box<str>>,
    content_language: Option<Box<str>>,
    content_disposition: Option<Box<str>>,
    cache_control: Option<Box<str>>,
    custom_time: Option<Box<str>>,
}

impl Resource {
    fn into_object(self) -> Result<Object> {
        // In the order of `KEPT_FIELDS`.
        let values = [
            self.content_type,
            self.content_encoding,
            self.content_language,
            self.content_disposition,
            self.cache_control,
            self.custom_time,
        ];
        let kept = KEPT_FIELDS.iter().zip(values);
        let headers =
            kept.filter_map(|((header, _), value)| value.map(|value| (header.to_string(), value.into()))).collect();
        let metadata = self.metadata.into_iter().flatten().filter_map(|(key, value)| Some((key, value?))).collect();
        let size = self.size.map_or(Ok(0), |size| size.parse());
        Ok(Object {
            key: self.name,
            size: size.map_err(|_| Error::malformed("a size that is not a number"))?,
            tag: self.generation,
            updated: self.updated.as_deref().and_then(parse_time).unwrap_or(SystemTime::UNIX_EPOCH),
            properties: Properties { metadata, headers },
        })
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Listing {
    items: Option<Vec<Resource>>,
    prefixes: Option<Vec<String>>,
    next_page_token: Option<String>,
}

#[async_trait]
impl Service for Gcs {
    fn custom_endpoint(&self) -> Option<&str> {
        (self.endpoint != ENDPOINT).then_some(&self.endpoint)
    }

    async fn head(&self, key: &str) -> Result<Object> {
        self.call::<Resource>(self.object_request(Method::GET, key)).await?.into_object()
    }

    async fn list(&self, query: &Query) -> Result<Page> {
        let request = self
            .request(Method::GET, format_args!("o"))
            .pace(Pace::Steady)
            .query("prefix", &query.prefix)
            .query("fields", LISTED_FIELDS)
            .query("prettyPrint", "false")
            .query("maxResults", &query.limit.unwrap_or(5000).to_string())
            .query_if("delimiter", query.is_shallow.then_some("/"))
            .query_if("includeFoldersAsPrefixes", (query.is_shallow && self.is_hierarchical).then_some("true"))
            .query_if("pageToken", query.after.as_deref());
        let listing: Listing = self.call(request).await?;
        Ok(Page {
            objects: listing.items.into_iter().flatten().map(Resource::into_object).collect::<Result<_>>()?,
            prefixes: listing.prefixes.unwrap_or_default(),
            next: listing.next_page_token.filter(|token| !token.is_empty()),
        })
    }

    fn download(&self, key: &str, tag: &str, size: u64, range: Range<u64>) -> BoxStream<'static, Result<Bytes>> {
        let request = self.object_request(Method::GET, key).query("alt", "media").query("generation", tag);
        // Without this, a gzip-encoded object is sent unpacked and whole.
        let request = request.header("accept-encoding", "gzip");
        self.client.download(Download { request, tag_header: "x-goog-generation", tag: tag.into(), size, range })
    }

    fn folders(&self) -> Option<&dyn Folders> {
        self.is_hierarchical.then_some(self)
    }
}
