//! Changes to S3: single requests and multipart uploads.

use async_trait::async_trait;
use bytes::Bytes;
use hyper::Method;

use super::{METADATA, S3};
use crate::bucket::{COPY_PART_SIZE, Condition, Object, Properties, Source, Upload, Writes, etag, unquote};
use crate::http::{Pace, Request, encode_path};
use crate::xml::{self, Element};
use crate::{PartId, PartLimits, Result};

impl S3 {
    fn upload_request(&self, method: Method, upload: Upload<'_>) -> Request {
        self.request(method, upload.key).query("uploadId", upload.token)
    }

    fn part_request(&self, upload: Upload<'_>, number: u32) -> Request {
        self.upload_request(Method::PUT, upload).query("partNumber", &(number + 1).to_string())
    }

    fn copying(&self, request: Request, key: &str, tag: &str) -> Request {
        request
            .header("x-amz-copy-source", &format!("/{}/{}", self.bucket, encode_path(key)))
            .header("x-amz-copy-source-if-match", &format!("\"{tag}\""))
    }

    /// Waits for a long operation, whose answer is a document with the new ETag.
    async fn work(&self, request: Request) -> Result<String> {
        let reply = self.client.call(&request.pace(Pace::Working)).await?;
        Ok(unquote(xml::parse(&reply.body)?.root_element().required("ETag")?).into())
    }
}

#[async_trait]
impl Writes for S3 {
    fn limits(&self) -> PartLimits {
        PartLimits { size_min: 5 << 20, size_max: 5 << 30, count_max: 10_000 }
    }

    /// Other stores than Amazon's ignore conditions on deleting and copying.
    fn keeps_conditions(&self) -> bool {
        self.endpoint.is_none()
    }

    async fn put(&self, key: &str, content: Bytes, properties: &Properties, condition: &Condition) -> Result<String> {
        let request = properties.add_to(self.request(Method::PUT, key), "", METADATA).body(content);
        etag(&self.client.call(&condition.add_to(request)).await?.headers)
    }

    async fn delete(&self, key: &str, condition: &Condition) -> Result<()> {
        self.client.call(&condition.add_to(self.request(Method::DELETE, key))).await?;
        Ok(())
    }

    async fn copy(
        &self,
        source: &Object,
        key: &str,
        properties: &Properties,
        condition: &Condition,
    ) -> Result<Option<String>> {
        if source.size > COPY_PART_SIZE {
            return Ok(None);
        }
        let request = self.copying(self.request(Method::PUT, key), &source.key, &source.tag);
        let request = properties.add_to(request, "", METADATA).header("x-amz-metadata-directive", "REPLACE");
        self.work(condition.add_to(request)).await.map(Some)
    }

    async fn start(&self, key: &str, properties: &Properties) -> Result<String> {
        let request = properties.add_to(self.request(Method::POST, key).query("uploads", ""), "", METADATA);
        let reply = self.client.call(&request).await?;
        Ok(xml::parse(&reply.body)?.root_element().required("UploadId")?.into())
    }

    async fn put_part(&self, upload: Upload<'_>, number: u32, content: Bytes) -> Result<String> {
        etag(&self.client.call(&self.part_request(upload, number).body(content)).await?.headers)
    }

    async fn copy_part(&self, upload: Upload<'_>, number: u32, source: &Source<'_>) -> Result<Option<String>> {
        let mut request = self.copying(self.part_request(upload, number), source.key, source.tag);
        if !source.is_whole() {
            request = request.header("x-amz-copy-source-range", &source.byte_range());
        }
        self.work(request).await.map(Some)
    }

    async fn finish(
        &self,
        upload: Upload<'_>,
        parts: &[&PartId],
        _: &Properties,
        condition: &Condition,
    ) -> Result<String> {
        let parts = parts.iter().map(|part| {
            let (number, tag) = (part.number + 1, xml::escape(&part.tags.concat()));
            format!("<Part><PartNumber>{number}</PartNumber><ETag>\"{tag}\"</ETag></Part>")
        });
        let body = format!("<CompleteMultipartUpload>{}</CompleteMultipartUpload>", parts.collect::<String>());
        self.work(condition.add_to(self.upload_request(Method::POST, upload)).body(body)).await
    }

    async fn abort(&self, upload: Upload<'_>) -> Result<()> {
        self.client.call(&self.upload_request(Method::DELETE, upload)).await?;
        Ok(())
    }
}
