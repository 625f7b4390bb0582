//! A bucket as a tree of files, written once for all services. It keeps gcsfuse's conventions.

mod copy;
mod directories;
mod listing;
mod object;
mod service;
mod survey;
mod writable;

use std::ffi::OsString;
use std::ops::Range;
use std::os::unix::ffi::OsStringExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use rustix::io::Errno;

pub(crate) use self::copy::COPY_PART_SIZE;
use self::object::Link as Symlink;
pub(crate) use self::object::{Object, Properties, etag, parse_time, unquote};
pub(crate) use self::service::{Condition, Folders, Page, Query, Service, Setup, Source, Upload, Writes};
use crate::http::{Link, Transport};
use crate::{Attr, Cloud, Entry, Environment, Error, Kind, Location, Origin, OriginOptions, Result, Traffic, Version};
use crate::{azure, credentials, gcs, is_staging, s3};

/// Enough for a cloud's command-line tool to hand over a token.
const OPEN_TIMEOUT: Duration = Duration::from_secs(10);
/// All three services stop here; Azure counts characters.
const KEY_SIZE_MAX: usize = 1024;
/// How many small requests one operation has in flight.
pub(crate) const REQUESTS_MAX: usize = 32;
/// Ends the name under which a file shows when a directory has its own.
const SHADOWED: char = '\n';

#[derive(Clone)]
pub(crate) struct Bucket(Arc<Tree>);

struct Tree {
    cloud: Cloud,
    service: Box<dyn Service>,
    link: Arc<Link>,
    /// What all keys start with: nothing, or a name and a slash.
    root: String,
    identity: String,
    implicit_dirs: AtomicBool,
    standard_symlinks: bool,
    confirm_listings: AtomicBool,
    /// Directories have no time of their own, and tools reject 1970.
    opened: SystemTime,
}

impl Bucket {
    pub async fn open(cloud: Cloud, name: &str, prefix: &str, options: &OriginOptions) -> Result<Self> {
        let location = Location::Bucket { cloud, bucket: name.into(), prefix: prefix.into() };
        let root = if prefix.is_empty() { String::new() } else { format!("{prefix}/") };
        let environment = options.environment.clone().unwrap_or_else(Environment::of_process);
        let opening = async {
            if cloud != Cloud::Gcs && (options.key_file.is_some() || options.token_url.is_some()) {
                return Err(Error::refused(Errno::INVAL, "a key file or token URL is for gs:// only: leave it out"));
            }
            let variables = environment.clone();
            let bundles = &["SSL_CERT_FILE", "AWS_CA_BUNDLE"][..if cloud == Cloud::S3 { 2 } else { 1 }];
            let transport = crate::blocking(move || Transport::new(&variables, bundles)).await?;
            let context = credentials::context(&environment, &transport);
            let link = Arc::new(Link::new(transport, options)?);
            let setup = Setup { bucket: name, root: &root, options, environment: &environment, context, link: &link };
            let service: Box<dyn Service> = match cloud {
                Cloud::S3 => Box::new(s3::S3::connect(&setup).await?),
                Cloud::Gcs => Box::new(gcs::Gcs::connect(&setup).await?),
                Cloud::Azure => Box::new(azure::Azure::connect(&setup).await?),
            };
            link.finish_opening();
            let at = service.custom_endpoint().map_or_default(|endpoint| format!(" at {endpoint}"));
            Ok(Self(Arc::new(Tree {
                cloud,
                service,
                link,
                root: root.clone(),
                identity: format!("{location}{at}"),
                implicit_dirs: options.implicit_dirs.into(),
                standard_symlinks: options.standard_symlinks,
                confirm_listings: options.confirm_listings.into(),
                opened: SystemTime::now(),
            })))
        };
        let silent = |_| Err(Error::Unavailable(format!("nothing answered in {OPEN_TIMEOUT:?}")));
        let subject = format!("cannot open {:?}", location.to_string());
        tokio::time::timeout(OPEN_TIMEOUT, opening).await.unwrap_or_else(silent).map_err(|error| match error {
            Error::Refused { errno, message } if errno != Errno::NODEV => {
                Error::refused(errno, format!("{subject}: {message}"))
            }
            Error::Unavailable(message) => {
                Error::Unavailable(format!("{subject}: {message}: check the endpoint, the network and any proxy"))
            }
            _ => {
                Error::refused(Errno::NOENT, format!("{subject}: there is no such bucket: check its name and endpoint"))
            }
        })
    }
}

pub(crate) fn directory_attr(modified: SystemTime) -> Attr {
    Attr { kind: Kind::Directory, size: 0, modified, version: Version::default(), mode: None, ownership: None }
}

/// Turns "not there" into `None`. To a look-up, a name that the service rejects is not there.
fn if_present<T>(found: Result<T>, key: &str) -> Result<Option<T>> {
    let is_odd = || key.contains(char::is_control) || key.split('/').any(|name| name.len() > 255);
    match found {
        Ok(found) => Ok(Some(found)),
        Err(Error::NotFound) => Ok(None),
        Err(Error::Refused { errno: Errno::INVAL | Errno::NAMETOOLONG, .. }) if is_odd() => Ok(None),
        Err(error) => Err(error),
    }
}

impl Tree {
    /// The key for `path`, or why it can have none.
    fn key(&self, path: &Path) -> std::result::Result<String, Errno> {
        let mut key = self.root.clone();
        for (index, part) in path.components().enumerate() {
            let name = match part {
                Component::Normal(name) if !is_staging(name) => name.to_str().ok_or(Errno::ILSEQ)?,
                _ => return Err(Errno::INVAL),
            };
            key.extend([if index == 0 { "" } else { "/" }, name]);
        }
        let size = if self.cloud == Cloud::Azure { key.chars().count() } else { key.len() };
        if size > KEY_SIZE_MAX { Err(Errno::NAMETOOLONG) } else { Ok(key) }
    }

    fn key_to_read(&self, path: &Path) -> Result<String> {
        self.key(path).map_err(|_| Error::NotFound)
    }

    /// What the keys inside `directory` start with.
    fn prefix_to_list(&self, directory: &Path) -> Result<String> {
        self.key_to_read(directory).map(|key| if key == self.root { key } else { key + "/" })
    }

    fn directory_attr(&self) -> Attr {
        directory_attr(self.opened)
    }

    fn attr(&self, object: &Object) -> Attr {
        if object.is_folder(self.cloud) { self.directory_attr() } else { object.attr(self.cloud) }
    }

    async fn head(&self, key: &str) -> Result<Option<Object>> {
        if_present(self.service.head(key).await, key)
    }

    async fn is_directory(&self, key: &str) -> Result<bool> {
        let prefix = format!("{key}/");
        if prefix.len() > KEY_SIZE_MAX && self.cloud != Cloud::Azure {
            return Ok(false);
        }
        if let Some(folders) = self.service.folders() {
            return Ok(if_present(folders.get(&prefix).await, key)?.is_some());
        }
        if !self.implicit_dirs.load(Relaxed) {
            return Ok(self.head(&prefix).await?.is_some());
        }
        let mut query = Query::any_under(&prefix);
        // A page can be empty and still not be the last.
        while let Some(page) = if_present(self.service.list(&query).await, key)? {
            if !page.is_empty() || page.next.is_none() {
                return Ok(!page.is_empty());
            }
            query.advance(page.next)?;
        }
        Ok(false)
    }

    /// The object that shows as the file `key`.
    async fn file(&self, key: &str) -> Result<Option<Object>> {
        let own = self.head(key).await?;
        match key.strip_suffix(SHADOWED).filter(|name| !name.is_empty() && !name.ends_with('/')) {
            Some(name) if own.is_none() && self.is_directory(name).await? => {
                Ok(self.head(name).await?.filter(|object| !object.is_folder(self.cloud)))
            }
            _ => Ok(own),
        }
    }

    /// The key of the object that shows as `key`. It costs requests only if the name could be a shadowed file's.
    async fn real_key(&self, key: String) -> Result<String> {
        if !key.ends_with(SHADOWED) {
            return Ok(key);
        }
        Ok(self.file(&key).await?.map_or(key, |object| object.key))
    }

    /// The same for a path, if it can name a file at all.
    async fn key_of_file(&self, path: &Path) -> Result<Option<String>> {
        match self.key(path) {
            Ok(key) if key != self.root => self.real_key(key).await.map(Some),
            _ => Ok(None),
        }
    }

    /// Azure's own marker of the directory `key`.
    async fn folder_blob(&self, key: &str) -> Result<Option<Object>> {
        let found = if self.cloud == Cloud::Azure { self.head(key).await? } else { None };
        Ok(found.filter(|object| object.is_folder(self.cloud)))
    }

    async fn stat(&self, key: &str, expected: Option<Kind>) -> Result<Attr> {
        if key == self.root {
            return Ok(self.directory_attr());
        }
        let file = async { Ok(self.file(key).await?.map(|object| self.attr(&object))) };
        let directory = async { Ok(self.is_directory(key).await?.then(|| self.directory_attr())) };
        let found: Result<Option<Attr>> = match expected {
            None => match futures::join!(directory, file) {
                (Ok(None), file) => file,
                (directory, _) => directory,
            },
            Some(Kind::Directory) => match directory.await {
                Ok(None) => file.await,
                directory => directory,
            },
            Some(_) => match file.await {
                Ok(None) => directory.await,
                file => file,
            },
        };
        found?.ok_or(Error::NotFound)
    }

    async fn read_all(&self, source: Source<'_>) -> Result<Vec<u8>> {
        let chunks = self.service.download(source.key, source.tag, source.size, source.range);
        Ok(chunks.try_collect::<Vec<_>>().await?.concat())
    }
}

#[async_trait]
impl Origin for Bucket {
    fn identity(&self) -> &str {
        &self.0.identity
    }

    async fn stat(&self, path: &Path, expected: Option<Kind>) -> Result<Attr> {
        self.0.stat(&self.0.key_to_read(path)?, expected).await
    }

    fn list(&self, directory: &Path) -> BoxStream<'static, Result<Vec<Entry>>> {
        match self.0.prefix_to_list(directory) {
            Ok(prefix) => listing::Listing::new(self.0.clone(), &prefix).pages(),
            Err(error) => stream::iter([Err(error)]).boxed(),
        }
    }

    async fn survey(&self, directory: &Path) -> Result<Vec<(PathBuf, Vec<Entry>)>> {
        survey::survey(&self.0, directory).await
    }

    fn read(&self, path: &Path, attr: &Attr, range: Range<u64>) -> BoxStream<'static, Result<Bytes>> {
        let (Ok(key), Some(tag)) = (self.0.key(path), object::tag(&attr.version)) else {
            return stream::iter([Err(Error::Changed)]).boxed();
        };
        let (tree, size, range) = (self.0.clone(), attr.size, range.start..range.end.min(attr.size));
        if !key.ends_with(SHADOWED) {
            return tree.service.download(&key, &tag, size, range);
        }
        let chunks =
            async move { Ok::<_, Error>(tree.service.download(&tree.real_key(key).await?, &tag, size, range)) };
        stream::once(chunks).try_flatten().boxed()
    }

    async fn read_link(&self, path: &Path) -> Result<PathBuf> {
        let object = self.0.file(&self.0.key_to_read(path)?).await?.ok_or(Error::NotFound)?;
        match object.link(self.0.cloud).ok_or(Errno::INVAL)? {
            Symlink::Named(target) => Ok(target.into()),
            Symlink::Content(size) => {
                Ok(OsString::from_vec(self.0.read_all(Source::of(&object, 0..size)).await?).into())
            }
        }
    }

    async fn access(&self, _path: &Path, _access: rustix::fs::Access) -> Result<()> {
        Ok(())
    }

    fn traffic(&self) -> Traffic {
        self.0.link.meter.traffic()
    }

    fn set_confirm_listings(&self, is_on: bool) {
        self.0.confirm_listings.store(is_on, Relaxed);
    }

    fn set_implicit_dirs(&self, is_on: bool) {
        self.0.implicit_dirs.store(is_on, Relaxed);
    }
}
