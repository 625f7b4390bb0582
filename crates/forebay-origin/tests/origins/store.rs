//! An empty origin of any kind, with a side door through which a test acts as someone else.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::Bytes;
use forebay_origin::testing::MemoryOrigin;
use forebay_origin::{Attr, Cloud, Environment, Error, Location, Origin, OriginOptions, Result};
use futures::TryStreamExt;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tempfile::TempDir;

use crate::proxy::{Proxy, send};
use crate::servers::*;
use crate::strict_gcs::StrictGcs;

pub struct Store {
    pub origin: Arc<dyn Origin>,
    pub backing: Backing,
}

#[derive(Clone)]
pub enum Backing {
    Directory(Arc<TempDir>),
    Memory(MemoryOrigin),
    Bucket(Box<Bucket>),
}

/// A prefix of its own in a server's bucket.
#[derive(Clone)]
pub struct Bucket {
    pub cloud: Cloud,
    pub server: SocketAddr,
    pub prefix: String,
    /// What origins reach the server through.
    pub proxy: Proxy,
}

pub fn encode(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

/// Options that see only these variables, with every look-up of metadata and every cloud's program switched off.
pub fn options(variables: &[(&str, &str)]) -> OriginOptions {
    let off = [
        ("AWS_EC2_METADATA_DISABLED", "true"),
        ("NO_GCE_CHECK", "true"),
        ("AZURE_TOKEN_CREDENTIALS", "EnvironmentCredential"),
    ];
    let variables = off.iter().chain(variables).map(|(name, value)| (name.to_string(), value.to_string()));
    OriginOptions { environment: Some(Environment(variables.collect())), ..OriginOptions::default() }
}

/// Bytes in which no stretch repeats.
pub fn noise(size: usize, seed: u64) -> Bytes {
    let mut bytes = vec![0; size];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes.into()
}

impl Bucket {
    pub async fn new(cloud: Cloud) -> Self {
        let server: &LazyLock<Server> = match cloud {
            Cloud::S3 => &MINIO,
            Cloud::Gcs => &FAKE_GCS,
            Cloud::Azure => &AZURITE,
        };
        let server = server.address;
        let strict = StrictGcs::new(server, false);
        let proxy = match cloud {
            Cloud::Gcs => Proxy::start(move |request| strict.clone().answer(request)).await,
            _ => Proxy::start(move |request| send(server, request)).await,
        };
        Self { cloud, server, prefix: format!("in {:x}", fastrand::u64(..)), proxy }
    }

    pub fn location(&self) -> Location {
        Location::parse(format!("{}://{BUCKET}/{}", self.cloud.scheme(), self.prefix)).unwrap()
    }

    pub fn url(&self) -> String {
        let account = if self.cloud == Cloud::Azure { AZURE_ACCOUNT } else { "" };
        format!("http://{}/{account}", self.proxy.address)
    }

    /// Should a switch or an endpoint be ignored, the way to metadata services and clouds still ends at the proxy.
    pub fn fenced(&self, variables: &[(&str, &str)]) -> OriginOptions {
        let (host, url) = (self.proxy.address.to_string(), format!("http://{}", self.proxy.address));
        let fence =
            ["HTTPS_PROXY", "AWS_EC2_METADATA_SERVICE_ENDPOINT", "AZURE_IMDS_ENDPOINT"].map(|name| (name, &*url));
        options(&[&fence[..], &[("GCE_METADATA_HOST", &host)], variables].concat())
    }

    pub fn options(&self) -> OriginOptions {
        let url = self.url();
        let connection = format!("AccountName={AZURE_ACCOUNT};AccountKey={AZURE_KEY};BlobEndpoint={url};");
        self.fenced(&[
            ("AWS_ENDPOINT_URL_S3", &url),
            ("AWS_ACCESS_KEY_ID", S3_USER),
            ("AWS_SECRET_ACCESS_KEY", S3_SECRET),
            ("AWS_REGION", S3_REGION),
            ("STORAGE_EMULATOR_HOST", &self.proxy.address.to_string()),
            ("AZURE_STORAGE_CONNECTION_STRING", &connection),
        ])
    }

    pub async fn open(&self, options: &OriginOptions) -> Result<Arc<dyn Origin>> {
        forebay_origin::open(&self.location(), options).await
    }

    pub async fn store(self, adjust: impl FnOnce(&mut OriginOptions)) -> Store {
        let mut options = self.options();
        adjust(&mut options);
        Store { origin: self.open(&options).await.unwrap(), backing: Backing::Bucket(self.into()) }
    }

    /// Where the server has an object, or on GCS its description.
    pub fn object_url(&self, name: &str) -> String {
        let key = encode(&format!("{}/{name}", self.prefix));
        match self.cloud {
            Cloud::S3 => format!("/{BUCKET}/{}", key.replace("%2F", "/")),
            Cloud::Gcs => format!("/storage/v1/b/{BUCKET}/o/{key}"),
            Cloud::Azure => format!("/{AZURE_ACCOUNT}/{BUCKET}/{}?{}", key.replace("%2F", "/"), azure_signature()),
        }
    }

    pub async fn put(&self, name: &str, content: &[u8], metadata: &[(&str, &str)], encoding: Option<&str>) {
        let (request, body) = if self.cloud == Cloud::Gcs {
            let metadata: BTreeMap<_, _> = metadata.iter().copied().collect();
            let name = format!("{}/{name}", self.prefix);
            let description = serde_json::json!({"name": name, "metadata": metadata, "contentEncoding": encoding});
            let head = format!("--cut\r\nContent-Type: application/json\r\n\r\n{description}\r\n--cut\r\n\r\n");
            let request = hyper::Request::post(format!("/upload/storage/v1/b/{BUCKET}/o?uploadType=multipart"));
            let request = request.header("content-type", "multipart/related; boundary=cut");
            (request, [head.as_bytes(), content, b"\r\n--cut--\r\n"].concat())
        } else {
            let mut request = hyper::Request::put(self.object_url(name)).header("x-ms-blob-type", "BlockBlob");
            let prefix = if self.cloud == Cloud::S3 { "x-amz-meta" } else { "x-ms-meta" };
            for (key, value) in metadata {
                request = request.header(format!("{prefix}-{key}"), *value);
            }
            if let Some(encoding) = encoding {
                request = request.header("content-encoding", encoding).header("x-ms-blob-content-encoding", encoding);
            }
            (request, content.to_vec())
        };
        let request = request.header("content-length", body.len()).body(body.into()).unwrap();
        let response = send(self.server, request).await;
        assert!(response.status().is_success(), "{name:?}: {response:?}");
    }

    /// Makes the server list this few names at a time, past the signature, so the origin must send none or a SAS.
    pub async fn store_with_pages_of(self, size: usize) -> Store {
        self.proxy.wrap(move |_, mut request, pass| {
            let uri = request.uri().to_string();
            if uri.contains("prefix=") && !uri.contains("max-keys=") && !uri.contains("maxresults=") {
                let uri = uri.replace("maxResults=5000", &format!("maxResults={size}"));
                *request.uri_mut() = format!("{uri}&max-keys={size}&maxresults={size}").parse().unwrap();
            }
            pass(request)
        });
        self.store_unsigned().await
    }

    /// An origin whose requests a proxy may alter.
    pub async fn store_unsigned(self) -> Store {
        let mut unsigned = self.fenced(&[("AZURE_STORAGE_SAS_TOKEN", &azure_signature())]);
        (unsigned.endpoint, unsigned.anonymous) = (Some(self.url()), self.cloud != Cloud::Azure);
        self.store(|options| *options = unsigned).await
    }
}

impl Store {
    pub async fn directory() -> Self {
        let root = tempfile::tempdir().unwrap();
        let origin = forebay_origin::open(&Location::Directory(root.path().into()), &options(&[])).await.unwrap();
        Self { origin, backing: Backing::Directory(root.into()) }
    }

    pub async fn memory() -> Self {
        let memory = MemoryOrigin::new();
        Self { origin: Arc::new(memory.clone()), backing: Backing::Memory(memory) }
    }

    pub async fn s3() -> Self {
        Bucket::new(Cloud::S3).await.store(|_| ()).await
    }

    pub async fn gcs() -> Self {
        Bucket::new(Cloud::Gcs).await.store(|_| ()).await
    }

    pub async fn azure() -> Self {
        Bucket::new(Cloud::Azure).await.store(|_| ()).await
    }

    /// A GCS bucket with a hierarchical namespace.
    pub async fn hierarchical() -> Self {
        let bucket = Bucket::new(Cloud::Gcs).await;
        let strict = StrictGcs::new(bucket.server, true);
        bucket.proxy.wrap(move |_, request, _| strict.clone().answer(request));
        let store = bucket.clone().store(|_| ()).await;
        assert!(store.origin.renames_directories_atomically());
        let as_flat = bucket.open(&OriginOptions { uses_folders: false, ..bucket.options() }).await.unwrap();
        assert!(!as_flat.renames_directories_atomically());
        store
    }

    /// The same store, as another process would open it.
    pub async fn reopened(&self) -> Self {
        let origin = match &self.backing {
            Backing::Directory(root) => {
                forebay_origin::open(&Location::Directory(root.path().into()), &options(&[])).await
            }
            Backing::Memory(_) => Ok(self.origin.clone()),
            Backing::Bucket(bucket) => bucket.open(&bucket.options()).await,
        };
        let other = Self { origin: origin.unwrap(), backing: self.backing.clone() };
        assert_eq!(other.origin.identity(), self.origin.identity());
        other
    }

    pub async fn assert_nothing_is_staged(&self) {
        let (listing, sign) = match &self.backing {
            Backing::Memory(memory) => return assert_eq!(memory.open_uploads(), 0),
            Backing::Directory(root) => {
                (format!("{:?}", root.path().read_dir().unwrap().collect::<Vec<_>>()), "staging")
            }
            Backing::Bucket(bucket) => {
                let (url, sign) = match bucket.cloud {
                    Cloud::Gcs => (format!("/storage/v1/b/{BUCKET}/o?prefix={}", encode(&bucket.prefix)), "staging"),
                    Cloud::S3 => (format!("/{BUCKET}?uploads"), &*bucket.prefix),
                    Cloud::Azure => return,
                };
                let response = send(bucket.server, hyper::Request::get(url).body(Bytes::new()).unwrap()).await;
                assert!(response.status().is_success());
                (format!("{:?}", response.body()), sign)
            }
        };
        assert!(!listing.contains(sign), "{listing}");
    }

    pub fn bucket(&self) -> &Bucket {
        let Backing::Bucket(bucket) = &self.backing else { panic!("not a bucket") };
        bucket
    }

    pub fn is(&self, cloud: Cloud) -> bool {
        matches!(&self.backing, Backing::Bucket(bucket) if bucket.cloud == cloud)
    }

    pub fn on_disk(&self, path: impl AsRef<Path>) -> PathBuf {
        let Backing::Directory(root) = &self.backing else { panic!("not a directory") };
        root.path().join(path)
    }

    /// Writes a file through the side door; or makes a directory, if the name ends in a slash.
    pub async fn plant(&self, name: &str, content: impl AsRef<[u8]>) {
        match (&self.backing, name.ends_with('/')) {
            (Backing::Bucket(bucket), _) => bucket.put(name, content.as_ref(), &[], None).await,
            (Backing::Memory(memory), true) => drop(memory.put_directory(name)),
            (Backing::Memory(memory), false) => drop(memory.put_file(name, content.as_ref().to_vec())),
            (Backing::Directory(_), true) => std::fs::create_dir_all(self.on_disk(name)).unwrap(),
            (Backing::Directory(_), false) => {
                std::fs::create_dir_all(self.on_disk(name).parent().unwrap()).unwrap();
                std::fs::write(self.on_disk(name), content).unwrap();
            }
        }
    }

    pub async fn uproot(&self, name: &str) {
        match &self.backing {
            Backing::Directory(_) => std::fs::remove_file(self.on_disk(name)).unwrap(),
            Backing::Memory(memory) => memory.delete(name),
            Backing::Bucket(bucket) => {
                let request = hyper::Request::delete(bucket.object_url(name)).body(Bytes::new()).unwrap();
                assert!(send(bucket.server, request).await.status().is_success());
            }
        }
    }

    /// Waits until a directory's files have versions that repeat.
    pub async fn settle(&self) {
        if matches!(self.backing, Backing::Directory(_)) {
            tokio::time::sleep(Duration::from_millis(if self.keeps_whole_seconds() { 2020 } else { 120 })).await;
        }
    }

    /// As Lustre and MooseFS do, where `TMPDIR` may be.
    pub fn keeps_whole_seconds(&self) -> bool {
        matches!(&self.backing, Backing::Directory(root) if root.path().metadata().unwrap().ctime_nsec() == 0)
    }

    pub async fn stat(&self, path: impl AsRef<Path>) -> Result<Attr> {
        self.origin.stat(path.as_ref(), None).await
    }

    pub async fn read(&self, path: impl AsRef<Path>, attr: &Attr, range: Range<u64>) -> Result<Vec<u8>> {
        Ok(self.origin.read(path.as_ref(), attr, range).try_collect::<Vec<_>>().await?.concat())
    }

    pub async fn content(&self, path: impl AsRef<Path>) -> Vec<u8> {
        let attr = self.stat(&path).await.unwrap_or_else(|error| panic!("{:?}: {error}", path.as_ref()));
        self.read(path, &attr, 0..attr.size).await.unwrap()
    }

    /// A directory's names, sorted, after checking that `stat` says the same of each.
    pub async fn names(&self, directory: &str) -> Vec<String> {
        self.settle().await;
        let mut names = Vec::new();
        for mut entry in self.origin.list(directory.as_ref()).try_concat().await.unwrap() {
            let attr = self.stat(Path::new(directory).join(&entry.name)).await;
            if let (true, Ok(attr)) = (self.is(Cloud::S3), &attr) {
                entry.attr.modified = attr.modified;
            }
            assert_eq!(attr, Ok::<_, Error>(entry.attr), "{:?}", entry.name);
            names.push(entry.name.into_string().unwrap());
        }
        names.sort();
        names
    }
}
