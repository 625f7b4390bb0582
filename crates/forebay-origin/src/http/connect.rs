//! Connections: TCP, a proxy's tunnel, TLS and the pool.

use std::path::Path;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::future::{BoxFuture, FutureExt, TryFutureExt};
use hyper::Uri;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::legacy::{Client, ResponseFuture};
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustix::io::Errno;
use tokio::net::TcpStream;
use tower_service::Service;

use super::Payload;
use crate::{Environment, Error, Result};

/// S3 closes a connection that has been idle for about 20 s.
const IDLE_TIME_MAX: Duration = Duration::from_secs(15);
const IDLE_CONNECTIONS_MAX: usize = 512;

/// A pool of connections.
#[derive(Clone, Debug)]
pub(crate) struct Transport(Client<HttpsConnector<Dialer>, Payload>);

impl Transport {
    /// Trusts the system's roots, and those in the files that `bundle_variables` name. Blocks.
    pub fn new(environment: &Environment, bundle_variables: &[&str]) -> Result<Self> {
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        for (variable, path) in bundle_variables.iter().filter_map(|name| Some((name, environment.get(name)?))) {
            let bundle = rustls_native_certs::load_certs_from_paths(Some(Path::new(path)), None);
            if roots.add_parsable_certificates(bundle.certs).0 == 0 {
                let message = format!("{variable} names {path:?}, which is not a readable file of PEM certificates");
                return Err(Error::refused(Errno::INVAL, message));
            }
        }
        #[allow(deprecated, reason = "it lacks post-quantum key exchange, but the alternative is a large C build")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = rustls::ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|error| Error::refused(Errno::NOTSUP, format!("TLS cannot be set up: {error}")))?
            .with_root_certificates(roots)
            .with_no_client_auth();

        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        // Plain HTTP never takes the proxy: it is for stores close by and for this machine's metadata service.
        let proxy = environment.first(&["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"]).unwrap_or_default();
        let exceptions = environment.first(&["no_proxy", "NO_PROXY"]).unwrap_or_default();
        let proxies = Matcher::builder().https(proxy).no(exceptions).build_strict();
        let proxies =
            proxies.map_err(|_| Error::refused(Errno::INVAL, "HTTPS_PROXY must look like http://HOST:PORT"))?;
        let dialer = Dialer { tcp, proxies: Arc::new(proxies) };
        let connector =
            HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http().enable_http1().wrap_connector(dialer);
        let mut pool = Client::builder(TokioExecutor::new());
        pool.pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIME_MAX)
            .pool_max_idle_per_host(IDLE_CONNECTIONS_MAX);
        Ok(Self(pool.build(connector)))
    }

    pub fn send(&self, request: hyper::Request<Payload>) -> ResponseFuture {
        self.0.request(request)
    }
}

#[derive(Clone)]
struct Dialer {
    tcp: HttpConnector,
    proxies: Arc<Matcher>,
}

impl Service<Uri> for Dialer {
    type Response = TokioIo<TcpStream>;
    type Error = Box<dyn std::error::Error + Send + Sync>;
    type Future = BoxFuture<'static, std::result::Result<Self::Response, Self::Error>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<std::result::Result<(), Self::Error>> {
        self.tcp.poll_ready(context).map_err(Into::into)
    }

    fn call(&mut self, target: Uri) -> Self::Future {
        let Some(proxy) = self.proxies.intercept(&target) else { return self.tcp.call(target).err_into().boxed() };
        let mut tunnel = Tunnel::new(proxy.uri().clone(), self.tcp.clone());
        if let Some(credentials) = proxy.basic_auth() {
            tunnel = tunnel.with_auth(credentials.clone());
        }
        tunnel.call(target).err_into().boxed()
    }
}

/// Checks a service's URL and gives it a scheme, and no slash at its end.
pub(crate) fn parse_endpoint(typed: &str, default_scheme: &str) -> Result<String> {
    let typed = typed.trim().trim_end_matches('/');
    let (scheme, rest) = typed.split_once("://").unwrap_or((default_scheme, typed));
    let url = format!("{}://{rest}", scheme.to_ascii_lowercase());
    let is_usable = |uri: Uri| {
        let has_host = |authority: &hyper::http::uri::Authority| {
            !authority.host().is_empty() && (authority.host() == authority.as_str() || authority.port().is_some())
        };
        matches!(uri.scheme_str(), Some("http" | "https")) && uri.authority().is_some_and(has_host)
    };
    if rest.contains(['@', '?', '#']) || !url.parse().is_ok_and(is_usable) {
        // It is not repeated, since what is wrong with it may be a password or a signature.
        let message = "the endpoint must look like https://HOST[:PORT][/PATH], with no user name and no query";
        return Err(Error::refused(Errno::INVAL, message));
    }
    Ok(url)
}
