//! How to reach a bucket. A directory needs none of this.

use std::ffi::OsString;
use std::num::{NonZeroU32, NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

/// Settings for [`open`](crate::open). `None` in a limit means that there is none.
#[derive(Clone, Debug)]
pub struct OriginOptions {
    /// The service's URL, in place of the one that the environment or the cloud's defaults give.
    pub endpoint: Option<String>,
    /// Sends no credentials, and looks for none.
    pub anonymous: bool,
    /// GCS: a JSON credential file, in place of Application Default Credentials.
    pub key_file: Option<PathBuf>,
    /// GCS: an `http`, `https` or `unix` URL that hands out access tokens. It wins over `key_file`.
    pub token_url: Option<String>,
    /// Keeps a token from `token_url` until it expires, rather than fetching one for each request.
    pub reuse_token: bool,
    /// Who pays in a requester-pays bucket: on GCS the project, on S3 any value.
    pub billing_project: Option<String>,
    /// Added to the user agent.
    pub app_name: Option<String>,
    /// Whether a prefix with no marker object is a directory.
    pub implicit_dirs: bool,
    /// S3: whether a listing also asks for the times and modes that files were given, which takes more requests.
    pub confirm_listings: bool,
    /// GCS: whether a hierarchical bucket's folders are used. Otherwise it is treated as flat.
    pub uses_folders: bool,
    /// GCS: whether a symlink's object holds its target, beside naming it in its metadata.
    pub standard_symlinks: bool,
    /// How often one request is tried, the first time included.
    pub retry_attempts: Option<NonZeroU32>,
    /// The longest pause between two tries.
    pub retry_sleep_max: Duration,
    /// How much longer each pause is than the last.
    pub retry_multiplier: f64,
    /// How long a request may keep failing before its error is returned.
    pub retry_time: Option<Duration>,
    /// The silence after which a request is reissued, until the store's usual latency is known.
    pub stall_timeout_initial: Duration,
    /// The least that this timeout adapts to.
    pub stall_timeout_min: Duration,
    /// The most that it grows to.
    pub stall_timeout_max: Duration,
    /// The time allowed for one whole request, with its body.
    pub http_timeout: Option<Duration>,
    /// The most requests in flight, and so the most connections.
    pub connections_per_host: Option<NonZeroUsize>,
    /// The most requests in a second.
    pub ops_per_second: Option<f64>,
    /// The most bytes of files read in a second.
    pub bytes_per_second: Option<NonZeroU64>,
    /// The variables in which to look for credentials and endpoints, in place of this process's.
    pub environment: Option<Environment>,
}

impl Default for OriginOptions {
    fn default() -> Self {
        Self {
            endpoint: None,
            anonymous: false,
            key_file: None,
            token_url: None,
            reuse_token: true,
            billing_project: None,
            app_name: None,
            implicit_dirs: true,
            confirm_listings: false,
            uses_folders: true,
            standard_symlinks: true,
            retry_attempts: None,
            retry_sleep_max: Duration::from_secs(30),
            retry_multiplier: 2.0,
            retry_time: Some(Duration::from_secs(300)),
            stall_timeout_initial: Duration::from_secs(20),
            stall_timeout_min: Duration::from_millis(1500),
            stall_timeout_max: Duration::from_secs(1200),
            http_timeout: None,
            connections_per_host: None,
            ops_per_second: None,
            bytes_per_second: None,
            environment: None,
        }
    }
}

/// Environment variables. They hold secrets, so `Debug` shows only their names.
#[derive(Clone, Default)]
pub struct Environment(pub std::collections::HashMap<String, String>);

impl Environment {
    pub(crate) fn of_process() -> Self {
        let text = |(name, value): (OsString, OsString)| name.into_string().ok().zip(value.into_string().ok());
        Self(std::env::vars_os().filter_map(text).collect())
    }

    /// An empty variable counts as unset.
    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub(crate) fn first(&self, names: &[&str]) -> Option<&str> {
        names.iter().find_map(|name| self.get(name))
    }
}

impl std::fmt::Debug for Environment {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_set().entries(self.0.keys()).finish()
    }
}
