//! Amazon S3, and the stores that speak its protocol.

mod config;
mod writes;

use std::ops::Range;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use hyper::Method;
use percent_encoding::percent_decode_str;
use reqsign_aws_v4::RequestSigner;

use self::config::Config;
use crate::bucket::{Object, Page, Properties, Query, Service, Setup, parse_time, unquote};
use crate::http::{Client, Download, Pace, Request, encode_path};
use crate::xml::{self, Element};
use crate::{Error, Result};

const METADATA: &str = "x-amz-meta-";
/// What a copy would otherwise reset to the bucket's defaults.
const KEPT_HEADERS: [&str; 3] =
    ["x-amz-storage-class", "x-amz-server-side-encryption", "x-amz-server-side-encryption-aws-kms-key-id"];

pub(crate) struct S3 {
    client: Client,
    /// The bucket's, with no slash at its end.
    url: String,
    bucket: String,
    endpoint: Option<String>,
    requester_pays: bool,
}

impl S3 {
    pub async fn connect(setup: &Setup<'_>) -> Result<Self> {
        let config = Config::load(setup).await?;
        let credentials = (!setup.options.anonymous).then(|| config::credentials(setup));
        let in_region = |region: &str| {
            let signer = credentials.as_ref().map(|it| it.signer(RequestSigner::new("s3", region)));
            Ok::<_, Error>(Self {
                client: Client { link: setup.link.clone(), signer },
                url: config.bucket_url(setup.bucket, region)?,
                bucket: setup.bucket.into(),
                endpoint: config.endpoint.clone(),
                requester_pays: setup.options.billing_project.is_some(),
            })
        };
        let probe = Query::any_under(setup.root);
        let mut s3 = in_region(&config.region)?;
        match s3.client.call(&s3.list_request(&probe)).await {
            Ok(reply) => drop(parse_page(&reply.body)?),
            Err(failure) => {
                s3 = in_region(&failure.region.filter(|region| *region != config.region).ok_or(failure.error)?)?;
                s3.list(&probe).await?;
            }
        }
        Ok(s3)
    }

    fn request(&self, method: Method, key: &str) -> Request {
        let request = Request::new(method, format!("{}/{}", self.url, encode_path(key)));
        if self.requester_pays { request.header("x-amz-request-payer", "requester") } else { request }
    }

    fn list_request(&self, query: &Query) -> Request {
        self.request(Method::GET, "")
            .pace(Pace::Steady)
            .query("list-type", "2")
            // XML cannot carry every character that a key can.
            .query("encoding-type", "url")
            .query("prefix", &query.prefix)
            .query_if("delimiter", query.is_shallow.then_some("/"))
            .query_if("max-keys", query.limit.map(|limit| limit.to_string()).as_deref())
            .query_if("continuation-token", query.after.as_deref())
    }
}

#[async_trait]
impl Service for S3 {
    fn custom_endpoint(&self) -> Option<&str> {
        self.endpoint.as_deref()
    }

    async fn head(&self, key: &str) -> Result<Object> {
        let reply = self.client.call(&self.request(Method::HEAD, key)).await?;
        Object::from_headers(key, &reply.headers, METADATA, &KEPT_HEADERS)
    }

    async fn list(&self, query: &Query) -> Result<Page> {
        parse_page(&self.client.call(&self.list_request(query)).await?.body)
    }

    fn download(&self, key: &str, tag: &str, size: u64, range: Range<u64>) -> BoxStream<'static, Result<Bytes>> {
        let request = self.request(Method::GET, key).header("if-match", &format!("\"{tag}\""));
        self.client.download(Download { request, tag_header: "etag", tag: tag.into(), size, range })
    }
}

fn parse_page(body: &[u8]) -> Result<Page> {
    let document = xml::parse(body)?;
    let listing = document.root_element();
    let is_encoded = listing.field("EncodingType") == Some("url");
    // A key that is not UTF-8 cannot be asked for, so it is left out.
    let decode = |key: &str| match is_encoded {
        true => percent_decode_str(&key.replace('+', " ")).decode_utf8().ok().map(String::from),
        false => Some(key.to_owned()),
    };
    let mut page = Page::default();
    if listing.required("IsTruncated")? == "true" {
        page.next = Some(listing.required("NextContinuationToken")?.into());
    }
    page.prefixes.extend(listing.all("CommonPrefixes").filter_map(|prefix| decode(prefix.field("Prefix")?)));
    for object in listing.all("Contents") {
        let Some(key) = decode(object.required("Key")?) else { continue };
        // HEAD tells only whole seconds.
        let since_epoch =
            object.field("LastModified").and_then(|time| parse_time(time)?.duration_since(SystemTime::UNIX_EPOCH).ok());
        page.objects.push(Object {
            key,
            size: object.required("Size")?.parse().map_err(|_| Error::malformed("a size that is not a number"))?,
            tag: unquote(object.field("ETag").unwrap_or_default()).into(),
            updated: SystemTime::UNIX_EPOCH + Duration::from_secs(since_epoch.unwrap_or_default().as_secs()),
            properties: Properties::default(),
        });
    }
    Ok(page)
}
