//! Changes to Azure. Copies are made of blocks too, since Copy Blob shows an empty blob until it has finished.

use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use hyper::Method;
use reqsign_azure_storage::{Credential, ServiceSasResource, ServiceSharedAccessSignature};
use reqsign_core::hash::base64_encode;
use reqsign_core::time::Timestamp;
use rustix::io::Errno;

use super::{Azure, METADATA};
use crate::bucket::{Condition, Object, Properties, Source, Upload, Writes, etag};
use crate::http::{Pace, Request, encode_segment};
use crate::writable::unique;
use crate::{Error, PartId, PartLimits, Result};

const BLOB_HEADERS: &str = "x-ms-blob-";
/// How long the service may read a copy's source for.
const SOURCE_ACCESS_TIME: Duration = Duration::from_secs(3600);

impl Azure {
    /// Each try at a part has an id of its own, so one that arrives late replaces nothing.
    fn block_request(&self, upload: Upload<'_>) -> (String, Request) {
        let id = base64_encode(format!("{}{:016x}", upload.token, unique()).as_bytes());
        let request = self.request(Method::PUT, upload.key).query("comp", "block").query("blockid", &id);
        (id, request)
    }

    /// The service fetches a copy's source like any client, and needs credentials of its own for that.
    async fn with_source(&self, request: Request, key: &str) -> Result<Request> {
        let url = self.blob_url(key);
        let Some(credentials) = &self.credentials else { return Ok(request.header("x-ms-copy-source", &url)) };
        let signature = match &*credentials.get().await? {
            Credential::BearerToken { token, .. } => {
                let request = request.header("x-ms-copy-source-authorization", &format!("Bearer {token}"));
                return Ok(request.header("x-ms-copy-source", &url));
            }
            Credential::SasToken { token, .. } => token.clone(),
            Credential::SharedKey { account_name, account_key } => {
                let blob = ServiceSasResource::Blob { container: self.container.clone(), blob: key.into() };
                let expiry = Timestamp::now() + SOURCE_ACCESS_TIME;
                let grant = ServiceSharedAccessSignature::new(
                    account_name.clone(),
                    account_key.clone(),
                    blob,
                    "r".into(),
                    expiry,
                );
                let pairs = credentials.context().crypto_provider().and_then(|crypto| grant.token(crypto));
                let pairs =
                    pairs.map_err(|_| Error::refused(Errno::ACCESS, "the account's key signs no copy: check it"))?;
                pairs
                    .iter()
                    .map(|(name, value)| format!("{name}={}", encode_segment(value)))
                    .collect::<Vec<_>>()
                    .join("&")
            }
        };
        Ok(request.header("x-ms-copy-source", &format!("{url}?{signature}")))
    }

    async fn change(&self, request: Request, condition: &Condition) -> Result<String> {
        etag(&self.client.call(&condition.add_to(request)).await?.headers)
    }
}

#[async_trait]
impl Writes for Azure {
    /// A blob has at most 50,000 blocks, and a part that passes through this node takes several.
    fn limits(&self) -> PartLimits {
        PartLimits { size_min: 1, size_max: 4000 << 20, count_max: 10_000 }
    }

    async fn put(&self, key: &str, content: Bytes, properties: &Properties, condition: &Condition) -> Result<String> {
        let request = self.request(Method::PUT, key).header("x-ms-blob-type", "BlockBlob").body(content);
        self.change(properties.add_to(request, BLOB_HEADERS, METADATA), condition).await
    }

    async fn delete(&self, key: &str, condition: &Condition) -> Result<()> {
        self.client.call(&condition.add_to(self.request(Method::DELETE, key))).await?;
        Ok(())
    }

    async fn update(&self, object: &Object, properties: &Properties) -> Result<Option<String>> {
        let metadata = Properties { metadata: properties.metadata.clone(), ..Properties::default() };
        let request = metadata.add_to(self.request(Method::PUT, &object.key).query("comp", "metadata"), "", METADATA);
        self.change(request, &Condition::Tag(object.tag.clone())).await.map(Some)
    }

    async fn put_part(&self, upload: Upload<'_>, _number: u32, content: Bytes) -> Result<String> {
        let (id, request) = self.block_request(upload);
        self.client.call(&request.body(content)).await?;
        Ok(id)
    }

    async fn copy_part(&self, upload: Upload<'_>, _number: u32, source: &Source<'_>) -> Result<Option<String>> {
        let (id, request) = self.block_request(upload);
        let request = request
            .pace(Pace::Working)
            .header("x-ms-source-range", &source.byte_range())
            .header("x-ms-source-if-match", &format!("\"{}\"", source.tag));
        match self.client.call(&self.with_source(request, source.key).await?).await.map_err(Error::from) {
            Ok(_) => Ok(Some(id)),
            // Emulators lack this call, and an account's firewall may keep the service itself out.
            Err(Error::Refused { .. }) => Ok(None),
            Err(error) => Err(error),
        }
    }

    async fn finish(
        &self,
        upload: Upload<'_>,
        parts: &[&PartId],
        properties: &Properties,
        condition: &Condition,
    ) -> Result<String> {
        let blocks = parts.iter().flat_map(|part| &part.tags).map(|id| format!("<Latest>{id}</Latest>"));
        let body =
            format!("<?xml version=\"1.0\" encoding=\"utf-8\"?><BlockList>{}</BlockList>", blocks.collect::<String>());
        let request = self.request(Method::PUT, upload.key).query("comp", "blocklist").pace(Pace::Working).body(body);
        self.change(properties.add_to(request, BLOB_HEADERS, METADATA), condition).await
    }

    /// No call drops loose blocks and leaves the blob alone. They go with the next write to it, or after a week.
    async fn abort(&self, _upload: Upload<'_>) -> Result<()> {
        Ok(())
    }
}
