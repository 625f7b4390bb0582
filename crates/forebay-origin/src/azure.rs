//! Azure Blob Storage.

mod account;
mod writes;

use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use hyper::Method;
use percent_encoding::percent_decode_str;
use reqsign_azure_storage::{Credential, RequestSigner};
use roxmltree::Node;

use self::account::Account;
use crate::bucket::{Object, Page, Properties, Query, Service, Setup, parse_time, unquote};
use crate::credentials::Credentials;
use crate::http::{Client, Download, Pace, Request, encode_path};
use crate::xml::{self, Element};
use crate::{Error, Result};

/// New enough to list any name, and to copy with a bearer token.
const API_VERSION: &str = "2021-12-02";
const METADATA: &str = "x-ms-meta-";

pub(crate) struct Azure {
    client: Client,
    credentials: Option<Arc<Credentials<Credential>>>,
    endpoint: String,
    container: String,
    /// The container's, with no slash at its end.
    url: String,
}

impl Azure {
    pub async fn connect(setup: &Setup<'_>) -> Result<Self> {
        let account = Account::load(setup)?;
        let credentials = (!setup.options.anonymous).then(|| Arc::new(account.credentials(setup)));
        let signer = credentials.as_ref().map(|credentials| credentials.signer(RequestSigner::new()));
        let url = format!("{}/{}", account.endpoint, setup.bucket);
        let azure = Self {
            client: Client { link: setup.link.clone(), signer },
            credentials,
            endpoint: account.endpoint,
            container: setup.bucket.into(),
            url,
        };
        azure.list(&Query::any_under(setup.root)).await?;
        Ok(azure)
    }

    fn blob_url(&self, key: &str) -> String {
        format!("{}/{}", self.url, encode_path(key))
    }

    fn request(&self, method: Method, key: &str) -> Request {
        versioned(method, self.blob_url(key))
    }
}

fn versioned(method: Method, url: String) -> Request {
    Request::new(method, url).header("x-ms-version", API_VERSION)
}

#[async_trait]
impl Service for Azure {
    fn custom_endpoint(&self) -> Option<&str> {
        Some(&self.endpoint)
    }

    async fn head(&self, key: &str) -> Result<Object> {
        let reply = self.client.call(&self.request(Method::HEAD, key)).await?;
        Object::from_headers(key, &reply.headers, METADATA, &[])
    }

    async fn list(&self, query: &Query) -> Result<Page> {
        let request = versioned(Method::GET, self.url.clone())
            .pace(Pace::Steady)
            .query("restype", "container")
            .query("comp", "list")
            .query("include", "metadata")
            .query_if("prefix", Some(query.prefix.as_str()).filter(|prefix| !prefix.is_empty()))
            .query_if("delimiter", query.is_shallow.then_some("/"))
            .query_if("maxresults", query.limit.map(|limit| limit.to_string()).as_deref())
            .query_if("marker", query.after.as_deref());
        parse_page(&self.client.call(&request).await?.body)
    }

    fn download(&self, key: &str, tag: &str, size: u64, range: Range<u64>) -> BoxStream<'static, Result<Bytes>> {
        let request = self.request(Method::GET, key).header("if-match", &format!("\"{tag}\""));
        self.client.download(Download { request, tag_header: "etag", tag: tag.into(), size, range })
    }
}

fn parse_page(body: &[u8]) -> Result<Page> {
    let document = xml::parse(body)?;
    let listing = document.root_element();
    let blobs = listing.all("Blobs").next().ok_or_else(|| Error::malformed("XML with no Blobs"))?;
    let mut objects = Vec::new();
    for blob in blobs.all("Blob") {
        let Some((key, properties)) = name(blob).zip(blob.all("Properties").next()) else { continue };
        let size = properties.required("Content-Length")?.parse();
        let pair =
            |node: Node<'_, '_>| (node.tag_name().name().to_ascii_lowercase(), node.text().unwrap_or_default().into());
        let metadata =
            blob.all("Metadata").flat_map(|node| node.children()).filter(Node::is_element).map(pair).collect();
        objects.push(Object {
            key,
            size: size.map_err(|_| Error::malformed("a size that is not a number"))?,
            tag: unquote(properties.required("Etag")?).into(),
            updated: properties.field("Last-Modified").and_then(parse_time).unwrap_or(SystemTime::UNIX_EPOCH),
            properties: Properties { metadata, ..Properties::default() },
        });
    }
    let prefixes = blobs.all("BlobPrefix").filter_map(name).collect();
    Ok(Page { objects, prefixes, next: listing.field("NextMarker").map(String::from) })
}

/// A name that XML cannot carry comes percent-encoded.
fn name<'a>(entry: Node<'a, 'a>) -> Option<String> {
    let name = entry.all("Name").next()?;
    if name.attribute("Encoded") == Some("true") {
        return percent_decode_str(name.text()?).decode_utf8().ok().map(String::from);
    }
    name.text().map(String::from)
}
