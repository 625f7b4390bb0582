//! The folders of a bucket with a hierarchical namespace.

use std::time::Duration;

use async_trait::async_trait;
use hyper::Method;
use rustix::io::Errno;
use serde_json::{Value, json};

use super::Gcs;
use super::writes::with_json;
use crate::bucket::Folders;
use crate::error::one_line;
use crate::http::{Request, encode_segment};
use crate::{Error, Result};

const POLL_INTERVAL_MAX: Duration = Duration::from_secs(1);

impl Gcs {
    pub(super) async fn has_folders(&self, root: &str) -> Result<bool> {
        // The prefix lets in those who may list only that part.
        let request = self.request(Method::GET, format_args!("storageLayout"));
        match self.call::<Value>(request.query_if("prefix", Some(root).filter(|root| !root.is_empty()))).await {
            Ok(layout) => Ok(layout["hierarchicalNamespace"]["enabled"] == true),
            Err(error @ Error::Unavailable(_)) => Err(error),
            // Emulators do not know the question.
            Err(_) => Ok(false),
        }
    }

    fn folder_request(&self, method: Method, name: &str) -> Request {
        self.request(method, format_args!("folders/{}", encode_segment(name)))
    }
}

#[async_trait]
impl Folders for Gcs {
    async fn get(&self, name: &str) -> Result<()> {
        self.client.call(&self.folder_request(Method::GET, name)).await?;
        Ok(())
    }

    async fn create(&self, name: &str) -> Result<()> {
        let request = self.request(Method::POST, format_args!("folders")).query("recursive", "true");
        match self.client.call(&with_json(request, &json!({"name": name}))).await.map_err(Error::from) {
            Err(Error::Refused { errno: Errno::EXIST, .. }) => Err(Error::Changed),
            outcome => outcome.map(drop),
        }
    }

    async fn delete(&self, name: &str) -> Result<()> {
        match self.client.call(&self.folder_request(Method::DELETE, name)).await.map_err(Error::from) {
            Err(Error::Changed | Error::Refused { errno: Errno::EXIST, .. }) => Err(Errno::NOTEMPTY.into()),
            outcome => outcome.map(drop),
        }
    }

    async fn rename(&self, from: &str, to: &str) -> Result<()> {
        let (from, to) = (encode_segment(from).to_string(), encode_segment(to).to_string());
        let request = self.request(Method::POST, format_args!("folders/{from}/renameTo/folders/{to}"));
        let mut operation: Value = self.call(request).await?;
        let mut pause = Duration::from_millis(20);
        while operation["done"] != true {
            let id = operation["name"].as_str().and_then(|name| name.rsplit('/').next());
            let id = encode_segment(id.ok_or_else(|| Error::malformed("an operation with no name"))?).to_string();
            tokio::time::sleep(pause).await;
            pause = POLL_INTERVAL_MAX.min(pause * 2);
            let request = self.request(Method::GET, format_args!("operations/{id}"));
            operation = self.call(request).await?;
        }
        match operation.get("error") {
            Some(error) => {
                let cause = one_line(error["message"].as_str().unwrap_or_default());
                Err(Error::refused(Errno::IO, format!("the store could not rename the folder ({cause})")))
            }
            None => Ok(()),
        }
    }
}
