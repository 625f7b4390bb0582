//! Finds, keeps and renews credentials. The reqsign crates know each cloud's sources and signatures.

mod crypto;
mod host;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use hyper::http::request::Parts;
use parking_lot::RwLock;
use reqsign_core::time::Timestamp;
use reqsign_core::{Context, ErrorKind, ProvideCredential, ProvideCredentialDyn, SignRequest, SigningCredential};
use rustix::io::Errno;
use tokio::time::Instant;

pub(crate) use self::host::{context, read_reply};
use crate::error::one_line;
use crate::{Error, Result};

/// The least time between two early renewals, and between two tries at a source that fails.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);

/// Proves who sends a request.
#[async_trait]
pub(crate) trait Signer: Send + Sync {
    async fn sign(&self, request: &mut Parts) -> Result<()>;

    /// The store rejected a request that was started at this time.
    fn distrust(&self, started: Instant);
}

struct Source<K> {
    provider: Box<dyn ProvideCredentialDyn<Credential = K>>,
    /// The user did not ask for this source, so its failure only means that it has nothing.
    is_guess: bool,
}

struct Loaded<K> {
    credential: Arc<K>,
    at: Instant,
    is_rejected: bool,
}

/// A chain of sources, and the credential that it last gave.
pub(crate) struct Credentials<K> {
    context: Context,
    sources: Vec<Source<K>>,
    /// What to do when no source has any.
    cure: &'static str,
    is_reused: bool,
    loaded: RwLock<Option<Loaded<K>>>,
    /// Held while loading. Those who waited share a failure, rather than each meeting it in turn.
    last_failure: tokio::sync::Mutex<Option<(Instant, Error)>>,
}

impl<K: SigningCredential> Credentials<K> {
    pub fn new(context: &Context, cure: &'static str) -> Self {
        let (loaded, last_failure) = Default::default();
        Self { context: context.clone(), sources: Vec::new(), cure, is_reused: true, loaded, last_failure }
    }

    /// Adds a source that the user set up. If it fails, no later one is tried: that would act as someone else.
    pub fn or(mut self, provider: impl ProvideCredential<Credential = K>) -> Self {
        self.sources.push(Source { provider: Box::new(provider), is_guess: false });
        self
    }

    /// Adds a source that may just not be there, if it `is_allowed`.
    pub fn or_guess(mut self, is_allowed: bool, provider: impl ProvideCredential<Credential = K>) -> Self {
        self.sources.extend(is_allowed.then(|| Source { provider: Box::new(provider), is_guess: true }));
        self
    }

    pub fn reused(self, is_reused: bool) -> Self {
        Self { is_reused, ..self }
    }

    pub fn context(&self) -> &Context {
        &self.context
    }

    pub async fn get(&self) -> Result<Arc<K>> {
        if !self.is_reused {
            return self.load().await;
        }
        let is_fresh = |loaded: &Loaded<K>| loaded.credential.is_valid() || loaded.at.elapsed() < RENEWAL_INTERVAL;
        if let Some(credential) = self.kept(is_fresh) {
            return Ok(credential);
        }
        // One that is about to expire serves while another is fetched, and if that fails.
        let ageing = self.kept(|loaded| loaded.credential.is_valid_at(Timestamp::now() + Duration::from_secs(15)));
        let mut last_failure = match (self.last_failure.try_lock(), &ageing) {
            (Ok(guard), _) => guard,
            (Err(_), Some(ageing)) => return Ok(ageing.clone()),
            (Err(_), None) => self.last_failure.lock().await,
        };
        if let Some(credential) = self.kept(is_fresh) {
            return Ok(credential);
        }
        if let Some((_, error)) = last_failure.as_ref().filter(|(at, _)| at.elapsed() < RENEWAL_INTERVAL) {
            return ageing.ok_or_else(|| error.clone());
        }
        match self.load().await {
            Ok(credential) => {
                let loaded = Loaded { credential: credential.clone(), at: Instant::now(), is_rejected: false };
                *self.loaded.write() = Some(loaded);
                Ok(credential)
            }
            Err(error) => {
                *last_failure = Some((Instant::now(), error.clone()));
                ageing.ok_or(error)
            }
        }
    }

    fn kept(&self, is_good: impl Fn(&Loaded<K>) -> bool) -> Option<Arc<K>> {
        let loaded = self.loaded.read();
        loaded.as_ref().filter(|loaded| !loaded.is_rejected && is_good(loaded)).map(|loaded| loaded.credential.clone())
    }

    async fn load(&self) -> Result<Arc<K>> {
        for source in &self.sources {
            match source.provider.provide_credential_dyn(&self.context).await {
                Ok(Some(credential)) if credential.is_valid_at(Timestamp::now()) => return Ok(Arc::new(credential)),
                Ok(Some(_)) => {
                    return Err(Error::refused(Errno::ACCESS, "the credentials are empty or have expired: renew them"));
                }
                Err(error) if !source.is_guess => return Err(self.explain(&error)),
                _ => {}
            }
        }
        let message = format!("no credentials were found: {}", self.cure);
        // A metadata service that has answered before will again.
        Err(if self.loaded.read().is_some() {
            Error::Unavailable(message)
        } else {
            Error::refused(Errno::ACCESS, message)
        })
    }

    fn explain(&self, error: &reqsign_core::Error) -> Error {
        let message = format!("the credentials cannot be used ({}): {}", one_line(&error.to_string()), self.cure);
        let has_worked = self.loaded.read().is_some();
        if error.is_retryable() || (has_worked && error.kind() == ErrorKind::Unexpected) {
            return Error::Unavailable(message);
        }
        Error::refused(Errno::ACCESS, message)
    }

    pub fn signer(self: &Arc<Self>, scheme: impl SignRequest<Credential = K>) -> Arc<dyn Signer> {
        Arc::new(Signing { credentials: self.clone(), scheme })
    }
}

struct Signing<K, S> {
    credentials: Arc<Credentials<K>>,
    scheme: S,
}

#[async_trait]
impl<K: SigningCredential, S: SignRequest<Credential = K>> Signer for Signing<K, S> {
    async fn sign(&self, request: &mut Parts) -> Result<()> {
        let credential = self.credentials.get().await?;
        let signed = self.scheme.sign_request(&self.credentials.context, request, Some(&credential), None).await;
        signed.map_err(|error| self.credentials.explain(&error))
    }

    fn distrust(&self, started: Instant) {
        if let Some(loaded) = self.credentials.loaded.write().as_mut().filter(|loaded| loaded.at <= started) {
            loaded.is_rejected = true;
        }
    }
}
