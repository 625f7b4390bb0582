//! Google's credentials: a token URL, a key file, or Application Default Credentials.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hyper_util::rt::TokioIo;
use reqsign_core::time::Timestamp;
use reqsign_core::{Context, Error, ProvideCredential, Result};
use reqsign_google::{
    Credential, EnvCredentialProvider, FileCredentialProvider, RequestSigner, ServiceAccountTokenCredentialProvider,
    Token, VmMetadataCredentialProvider, WellKnownCredentialProvider,
};
use rustix::io::Errno;
use serde::Deserialize;

use crate::bucket::Setup;
use crate::credentials::{Credentials, Signer, read_reply};
use crate::http::Payload;

const SOCKET_TIMEOUT: Duration = Duration::from_secs(20);

pub(super) fn signer(setup: &Setup<'_>, is_emulator: bool) -> crate::Result<Option<Arc<dyn Signer>>> {
    let (options, chain) = (setup.options, |cure| Credentials::new(&setup.context, cure));
    let credentials = match (&options.token_url, &options.key_file) {
        _ if options.anonymous => return Ok(None),
        (Some(url), _) => chain("check the token URL").or(TokenUrl(url.clone())).reused(options.reuse_token),
        (None, Some(path)) => {
            let path = path.to_str().ok_or(crate::Error::refused(Errno::ILSEQ, "the key file's path is not UTF-8"))?;
            chain("check the key file").or(Exchanged(FileCredentialProvider::new(path)))
        }
        (None, None) if is_emulator => return Ok(None),
        (None, None) => {
            let is_off = is_metadata_off(setup.environment);
            chain(
                "set GOOGLE_APPLICATION_CREDENTIALS to a key file, run `gcloud auth application-default login`, \
                 or pass --anonymous-access",
            )
            .or(Exchanged(EnvCredentialProvider::new()))
            .or(Exchanged(WellKnownCredentialProvider::new()))
            .or_guess(!is_off, VmMetadataCredentialProvider::new())
        }
    };
    Ok(Some(Arc::new(credentials).signer(RequestSigner::new("storage"))))
}

pub(super) fn is_metadata_off(environment: &crate::Environment) -> bool {
    environment.get("NO_GCE_CHECK").is_some_and(|off| off.eq_ignore_ascii_case("true"))
}

/// Trades a service account's key for a token, at the service that its file names.
#[derive(Debug)]
struct Exchanged<P>(P);

impl<P: ProvideCredential<Credential = Credential>> ProvideCredential for Exchanged<P> {
    type Credential = Credential;

    async fn provide_credential(&self, context: &Context) -> Result<Option<Credential>> {
        let found = self.0.provide_credential(context).await?;
        let Some(account) = found.as_ref().and_then(Credential::service_account) else { return Ok(found) };
        let mut exchange = ServiceAccountTokenCredentialProvider::new(account.clone());
        if let Some(uri) = account.token_uri() {
            exchange = exchange.with_token_uri(uri)?;
        }
        exchange.provide_credential(context).await
    }
}

/// A URL that answers GET with an OAuth token in JSON.
struct TokenUrl(String);

impl std::fmt::Debug for TokenUrl {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("TokenUrl")
    }
}

#[derive(Deserialize)]
struct TokenAnswer {
    access_token: String,
    expires_in: Option<u32>,
    expiry: Option<String>,
}

impl ProvideCredential for TokenUrl {
    type Credential = Credential;

    async fn provide_credential(&self, context: &Context) -> Result<Option<Credential>> {
        let reply = match self.0.strip_prefix("unix://") {
            Some(socket) => tokio::time::timeout(SOCKET_TIMEOUT, ask_socket(socket)).await.map_err(passing)??,
            None => context.http_send(hyper::Request::get(&self.0).body(Bytes::new())?).await?,
        };
        let status = reply.status();
        if !status.is_success() {
            return Err(
                Error::credential_invalid(format!("it answered {status}")).set_retryable(status.is_server_error())
            );
        }
        let answer: TokenAnswer = serde_json::from_slice(reply.body())
            .map_err(|_| Error::config_invalid("its answer holds no access_token"))?;
        // Go writes the year 1 for a token with no known end.
        let expiry = answer.expiry.and_then(|text| text.parse::<Timestamp>().ok()).filter(|time| time.as_second() > 0);
        let lifetime =
            answer.expires_in.filter(|seconds| *seconds > 0).map(|seconds| Duration::from_secs(seconds.into()));
        let expiry = expiry.or(lifetime.map(|lifetime| Timestamp::now() + lifetime));
        Ok(Some(Credential::with_token(Token::new(answer.access_token, expiry))))
    }
}

fn passing(error: impl std::fmt::Display) -> Error {
    Error::unexpected(error.to_string()).set_retryable(true)
}

/// `address` is the socket's path, then optionally `#` and the path to ask for.
async fn ask_socket(address: &str) -> Result<hyper::Response<Bytes>> {
    let (socket, path) = address.split_once('#').unwrap_or((address, "/"));
    let stream = tokio::net::UnixStream::connect(socket).await.map_err(passing)?;
    ask_over(stream, hyper::Request::get(path).header("host", "unix")).await
}

/// Makes one request with no body, past any proxy.
pub(super) async fn ask_over(
    stream: impl tokio::io::AsyncRead + tokio::io::AsyncWrite + Unpin + 'static,
    request: hyper::http::request::Builder,
) -> Result<hyper::Response<Bytes>> {
    let request = request.body(Payload::new(Vec::new()))?;
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(passing)?;
    // The connection ends when the sender is dropped.
    let exchange = async move { read_reply(sender.send_request(request).await.map_err(passing)?).await };
    futures::join!(exchange, connection).0
}
