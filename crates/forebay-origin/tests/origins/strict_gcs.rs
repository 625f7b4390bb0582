//! Adds to fake-gcs-server what Google documents and it lacks: preconditions, the limit on composing, and folders.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use hyper::Method;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use crate::proxy::{Request, Response, parameter, respond, send};
use crate::servers::BUCKET;
use crate::store::encode;

#[derive(Clone)]
pub struct StrictGcs {
    server: SocketAddr,
    /// The folders, if the bucket is hierarchical. The lock also makes a check and its change one step.
    folders: Arc<Mutex<Option<BTreeSet<String>>>>,
}

fn error(status: u16, reason: &str) -> Response {
    respond(status, json!({"error": {"errors": [{"reason": reason}], "message": reason}}).to_string())
}

fn parse(body: &[u8]) -> Value {
    serde_json::from_slice(body).unwrap_or_default()
}

fn with_parents(name: &str) -> impl Iterator<Item = String> {
    name.match_indices('/').map(|(end, _)| name[..=end].to_owned())
}

impl StrictGcs {
    pub fn new(server: SocketAddr, is_hierarchical: bool) -> Self {
        Self { server, folders: Arc::new(is_hierarchical.then(BTreeSet::new).into()) }
    }

    async fn ask(&self, method: Method, path: String) -> Value {
        let request = hyper::Request::builder().method(method).uri(format!("/storage/v1/b/{BUCKET}/{path}"));
        parse(send(self.server, request.body(Bytes::from("{}")).unwrap()).await.body())
    }

    async fn generation(&self, name: &str) -> String {
        self.ask(Method::GET, format!("o/{}", encode(name))).await["generation"].as_str().unwrap_or("0").into()
    }

    async fn objects(&self, prefix: &str) -> Vec<String> {
        let listing = self.ask(Method::GET, format!("o?prefix={}", encode(prefix))).await;
        listing["items"].as_array().into_iter().flatten().map(|item| item["name"].as_str().unwrap().into()).collect()
    }

    pub async fn answer(self, request: Request) -> Response {
        let mut folders = self.folders.lock().await;
        let (method, uri) = (request.method().clone(), request.uri().clone());
        let steps = uri.path().split('/').skip_while(|step| *step != "b").skip(2);
        let steps: Vec<_> = steps.map(|step| percent_decode_str(step).decode_utf8().unwrap()).collect();
        let steps: Vec<&str> = steps.iter().map(AsRef::as_ref).collect();
        if let Some(folders) = &mut *folders
            && let Some(response) = self.answer_for_folders(folders, &steps, &request).await
        {
            return response;
        }
        let (source, target) = match steps[..] {
            ["o"] if method == Method::POST => {
                let description = request.body().split(|byte| *byte == b'\n').find(|line| line.starts_with(b"{"));
                (None, parse(description.unwrap())["name"].as_str().unwrap().to_owned())
            }
            ["o", source, "rewriteTo", "b", _, "o", target] => (Some(source.to_owned()), target.into()),
            ["o", target, "compose"] => {
                let sources = parse(request.body())["sourceObjects"].as_array().unwrap().clone();
                if !(1..=32).contains(&sources.len()) {
                    return error(400, "invalid");
                }
                for source in sources {
                    if self.generation(source["name"].as_str().unwrap()).await == "0" {
                        return error(404, "notFound");
                    }
                }
                (None, target.into())
            }
            ["o", target] if method != Method::GET => (Some(target.to_owned()), target.into()),
            _ => return send(self.server, request).await,
        };
        for (name, condition) in [(source.as_ref(), "ifSourceGenerationMatch"), (Some(&target), "ifGenerationMatch")] {
            let Some(name) = name else { continue };
            let generation = self.generation(name).await;
            if generation == "0" && condition == "ifSourceGenerationMatch" {
                return error(404, "notFound");
            }
            if parameter(&uri, condition).is_some_and(|wanted| wanted != generation) {
                return error(412, "conditionNotMet");
            }
        }
        if let Some(folders) = &mut *folders {
            folders.extend(with_parents(&target));
        }
        if steps.last() == Some(&"compose") {
            // Otherwise the emulator gives the new object the generation of the old.
            self.ask(Method::DELETE, format!("o/{}", encode(&target))).await;
        }
        send(self.server, request).await
    }

    async fn answer_for_folders(
        &self,
        folders: &mut BTreeSet<String>,
        steps: &[&str],
        request: &Request,
    ) -> Option<Response> {
        let body = match (request.method().as_str(), steps) {
            (_, ["storageLayout"]) => json!({"hierarchicalNamespace": {"enabled": true}}),
            (_, ["operations", "7"]) => json!({"done": true}),
            (_, ["folders"]) => {
                let name = parse(request.body())["name"].as_str().unwrap().to_owned();
                if folders.contains(&name) {
                    return Some(error(409, "conflict"));
                }
                folders.extend(with_parents(&name));
                json!({})
            }
            (_, ["folders", name, ..]) if !folders.contains(*name) => return Some(error(404, "notFound")),
            ("GET", ["folders", _]) => json!({}),
            (_, ["folders", name]) => {
                if folders.iter().filter(|it| it.starts_with(name)).count() + self.objects(name).await.len() > 1 {
                    return Some(error(409, "conflict"));
                }
                json!(folders.remove(*name))
            }
            (_, ["folders", _, "renameTo", "folders", to]) if folders.contains(*to) => {
                return Some(error(409, "conflict"));
            }
            (_, ["folders", from, "renameTo", "folders", to]) => {
                for old in self.objects(from).await {
                    let (old, new) = (encode(&old), encode(&old.replacen(from, to, 1)));
                    self.ask(Method::POST, format!("o/{old}/rewriteTo/b/{BUCKET}/o/{new}")).await;
                    self.ask(Method::DELETE, format!("o/{old}")).await;
                }
                *folders = folders.iter().map(|name| name.replacen(from, to, 1)).collect();
                json!({"name": format!("projects/_/buckets/{BUCKET}/operations/7"), "done": false})
            }
            ("GET", ["o"]) if parameter(request.uri(), "includeFoldersAsPrefixes").is_some() => {
                let mut listing = self.ask(Method::GET, format!("o?{}", request.uri().query()?)).await;
                let prefix = parameter(request.uri(), "prefix")?;
                let is_child =
                    |name: &&String| name.strip_prefix(&prefix).is_some_and(|rest| rest.matches('/').count() == 1);
                listing["prefixes"] = folders.iter().filter(is_child).cloned().collect();
                listing
            }
            _ => return None,
        };
        Some(respond(200, body.to_string()))
    }
}
