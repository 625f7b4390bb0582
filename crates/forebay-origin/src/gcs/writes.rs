//! Changes to GCS. An upload's parts are hidden objects, which `compose` joins: a resumable upload is one stream.

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::{self, StreamExt, TryStreamExt};
use hyper::Method;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Gcs, KEPT_FIELDS, Resource};
use crate::bucket::{Condition, Object, Properties, REQUESTS_MAX, Service, Source, Upload, Writes};
use crate::http::{Pace, Request, encode_segment};
use crate::writable::unique;
use crate::{Error, PartId, PartLimits, Result, STAGING};

const COMPOSE_SOURCES_MAX: usize = 32;

fn conditional(request: Request, condition: &Condition) -> Request {
    match condition {
        Condition::Absent => request.query("ifGenerationMatch", "0"),
        Condition::Tag(generation) => request.query("ifGenerationMatch", generation),
        Condition::Anything => request,
    }
}

pub(super) fn with_json(request: Request, body: &Value) -> Request {
    request.header("content-type", "application/json").body(body.to_string())
}

fn description(key: &str, properties: &Properties) -> Value {
    let mut description = json!({"name": key, "metadata": properties.metadata});
    for (header, field) in KEPT_FIELDS {
        properties.headers.get(header).into_iter().for_each(|value| description[field] = value.as_str().into());
    }
    description
}

/// Each try at a part has a name of its own, so one that arrives late replaces nothing.
fn new_piece() -> String {
    format!("{:016x}", unique())
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Rewrite {
    rewrite_token: Option<String>,
    resource: Option<Resource>,
}

impl Gcs {
    fn piece_key(&self, upload: Upload<'_>, piece: &str) -> String {
        format!("{}{STAGING}/{}/{piece}", self.root, upload.token)
    }

    /// Copies a whole object. One that changes location or storage class takes several requests.
    async fn rewrite(
        &self,
        from: &str,
        generation: &str,
        key: &str,
        properties: &Properties,
        condition: &Condition,
    ) -> Result<String> {
        let (from, to) = (encode_segment(from).to_string(), encode_segment(key).to_string());
        let request = self.request(Method::POST, format_args!("o/{from}/rewriteTo/b/{}/o/{to}", self.bucket));
        let request = conditional(request.query("ifSourceGenerationMatch", generation), condition);
        let request = with_json(request, &description(key, properties)).pace(Pace::Working);
        let mut token = None;
        loop {
            match self.call(request.clone().query_if("rewriteToken", token.as_deref())).await? {
                Rewrite { resource: Some(copy), .. } => return Ok(copy.generation),
                Rewrite { rewrite_token: None, .. } => return Err(Error::malformed("a copy that never ends")),
                Rewrite { rewrite_token, .. } => token = rewrite_token,
            }
        }
    }

    async fn compose(
        &self,
        sources: &[String],
        key: &str,
        properties: &Properties,
        condition: &Condition,
    ) -> Result<String> {
        let sources: Vec<_> = sources.iter().map(|name| json!({"name": name})).collect();
        let body = json!({"sourceObjects": sources, "destination": description(key, properties)});
        let request = self.request(Method::POST, format_args!("o/{}/compose", encode_segment(key)));
        Ok(self
            .call::<Resource>(with_json(conditional(request, condition), &body).pace(Pace::Working))
            .await?
            .generation)
    }
}

#[async_trait]
impl Writes for Gcs {
    fn limits(&self) -> PartLimits {
        super::PART_LIMITS
    }

    async fn put(&self, key: &str, content: Bytes, properties: &Properties, condition: &Condition) -> Result<String> {
        let boundary = new_piece() + &new_piece();
        let content_type = properties.headers.get("content-type").map_or("application/octet-stream", String::as_str);
        let head = format!(
            "--{boundary}\r\nContent-Type: application/json; charset=UTF-8\r\n\r\n{}\r\n\
             --{boundary}\r\nContent-Type: {content_type}\r\n\r\n",
            description(key, properties)
        );
        let request = self
            .request_in("upload/storage/v1", Method::POST, format_args!("o"))
            .query("uploadType", "multipart")
            .header("content-type", &format!("multipart/related; boundary={boundary}"))
            .body(head)
            .body(content)
            .body(format!("\r\n--{boundary}--\r\n"));
        Ok(self.call::<Resource>(conditional(request, condition)).await?.generation)
    }

    async fn delete(&self, key: &str, condition: &Condition) -> Result<()> {
        self.client.call(&conditional(self.object_request(Method::DELETE, key), condition)).await?;
        Ok(())
    }

    async fn copy(
        &self,
        source: &Object,
        key: &str,
        properties: &Properties,
        condition: &Condition,
    ) -> Result<Option<String>> {
        self.rewrite(&source.key, &source.tag, key, properties, condition).await.map(Some)
    }

    async fn update(&self, object: &Object, properties: &Properties) -> Result<Option<String>> {
        let request = self.object_request(Method::PATCH, &object.key).query("ifGenerationMatch", &object.tag);
        let updated: Resource = self.call(with_json(request, &json!({"metadata": properties.metadata}))).await?;
        Ok(Some(updated.generation))
    }

    async fn put_part(&self, upload: Upload<'_>, _number: u32, content: Bytes) -> Result<String> {
        let piece = new_piece();
        self.put(&self.piece_key(upload, &piece), content, &Properties::default(), &Condition::Anything).await?;
        Ok(piece)
    }

    /// GCS copies only whole objects.
    async fn copy_part(&self, upload: Upload<'_>, _number: u32, source: &Source<'_>) -> Result<Option<String>> {
        if !source.is_whole() {
            return Ok(None);
        }
        let piece = new_piece();
        let key = self.piece_key(upload, &piece);
        self.rewrite(source.key, source.tag, &key, &Properties::default(), &Condition::Anything).await?;
        Ok(Some(piece))
    }

    async fn finish(
        &self,
        upload: Upload<'_>,
        parts: &[&PartId],
        properties: &Properties,
        condition: &Condition,
    ) -> Result<String> {
        let mut sources: Vec<_> =
            parts.iter().flat_map(|part| &part.tags).map(|piece| self.piece_key(upload, piece)).collect();
        while sources.len() > COMPOSE_SOURCES_MAX {
            let groups: Vec<_> = sources.chunks(COMPOSE_SOURCES_MAX).map(<[String]>::to_vec).collect();
            let joined = stream::iter(groups).map(|group| async move {
                let key = self.piece_key(upload, &new_piece());
                self.compose(&group, &key, &Properties::default(), &Condition::Anything).await.map(|_| key)
            });
            sources = joined.buffered(REQUESTS_MAX).try_collect().await?;
        }
        let generation = self.compose(&sources, upload.key, properties, condition).await?;
        // The file has landed, whatever becomes of its parts.
        let _ = self.abort(upload).await;
        Ok(generation)
    }

    async fn abort(&self, upload: Upload<'_>) -> Result<()> {
        let prefix = self.piece_key(upload, "");
        let deletions = stream::iter(self.keys_under(&prefix).await?).map(|(key, _)| async move {
            match self.delete(&key, &Condition::Anything).await {
                Err(Error::NotFound) => Ok(()),
                outcome => outcome,
            }
        });
        deletions.buffer_unordered(REQUESTS_MAX).try_collect::<()>().await?;
        if let Some(folders) = self.folders() {
            // Writing the parts made it. It holds no bytes, and may never have existed.
            let _ = folders.delete(&prefix).await;
        }
        Ok(())
    }
}
