//! The folders of a bucket with a hierarchical namespace.

use async_trait::async_trait;
use hyper::Method;
use serde_json::Value;

use super::Gcs;
use crate::bucket::Folders;
use crate::http::{Request, encode_segment};
use crate::{Error, Result};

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
}
