//! The HTTP client that all services share: it signs, paces, retries, and reissues what stalls.
//!
//! It speaks HTTP/1.1 over a large pool, since parallel ranges need parallel TCP connections to fill a link.

mod body;
mod connect;
mod download;
mod failure;
mod pacing;
mod request;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use hyper::body::Incoming;
use hyper::header::{CONTENT_LENGTH, HeaderValue, USER_AGENT};
use hyper::http::response::Parts;
use hyper::{HeaderMap, Method};
use rustix::io::Errno;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};

pub(crate) use self::body::{Payload, next_data};
pub(crate) use self::connect::{Transport, parse_endpoint};
pub(crate) use self::download::Download;
pub(crate) use self::failure::Failure;
use self::pacing::{Latency, Rate, Retry};
pub(crate) use self::request::{Pace, Request, encode_path, encode_segment};
use crate::credentials::Signer;
use crate::traffic::Meter;
use crate::{Error, OriginOptions, Result};

/// The longest answer that is kept whole. A page of 5,000 long names with full metadata fits.
const REPLY_SIZE_MAX: usize = 128 << 20;

/// What all requests to one origin share, whoever signs them.
pub(crate) struct Link {
    pub transport: Transport,
    pub meter: Meter,
    /// While set, failures are retried only briefly.
    pub is_opening: AtomicBool,
    options: OriginOptions,
    user_agent: HeaderValue,
    latency: Latency,
    connections: Option<Arc<Semaphore>>,
    request_rate: Option<Rate>,
    byte_rate: Option<Rate>,
}

impl Link {
    pub fn new(transport: Transport, options: &OriginOptions) -> Result<Self> {
        let invalid = |message| Error::refused(Errno::INVAL, message);
        if !(1.0..).contains(&options.retry_multiplier) {
            return Err(invalid("the retry multiplier must be 1 or more"));
        }
        if options.ops_per_second.is_some_and(|rate| !(0.001..).contains(&rate)) {
            return Err(invalid("the limit on requests a second must be 0.001 or more"));
        }
        let app = options.app_name.iter().map(|name| format!(" ({})", encode_segment(name))).collect::<String>();
        let user_agent = format!("forebay/{}{app}", env!("CARGO_PKG_VERSION"));
        let permits = options.connections_per_host.map(|count| count.get().min(Semaphore::MAX_PERMITS));
        Ok(Self {
            transport,
            meter: Meter::default(),
            is_opening: AtomicBool::new(true),
            user_agent: user_agent.try_into().map_err(|_| invalid("the app name is not valid in a header"))?,
            latency: Latency::default(),
            connections: permits.map(|count| Arc::new(Semaphore::new(count))),
            request_rate: options.ops_per_second.map(Rate::new),
            byte_rate: options.bytes_per_second.map(|rate| Rate::new(rate.get() as f64)),
            options: options.clone(),
        })
    }

    pub fn finish_opening(&self) {
        self.is_opening.store(false, Relaxed);
    }
}

/// Sends one service's requests.
#[derive(Clone)]
pub(crate) struct Client {
    pub link: Arc<Link>,
    /// `None` sends no credentials.
    pub signer: Option<Arc<dyn Signer>>,
}

/// A whole, successful answer.
pub(crate) struct Reply {
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

/// An answer whose body is still to come.
struct Response {
    head: Parts,
    body: Incoming,
    limits: Limits,
    _connection: Option<OwnedSemaphorePermit>,
}

/// When one try is given up.
#[derive(Clone, Copy)]
struct Limits {
    silence: Duration,
    deadline: Option<Instant>,
}

impl Limits {
    fn expiry(&self, heard: Instant) -> Instant {
        let expiry = heard + self.silence;
        self.deadline.map_or(expiry, |deadline| deadline.min(expiry))
    }

    fn expired(&self) -> Failure {
        if self.deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            return Failure::passing("a request took longer than the HTTP timeout");
        }
        Failure::stalled(self.silence)
    }
}

impl Client {
    /// Repeats `request` until it succeeds, is refused, or has failed for as long as the options allow.
    pub async fn call(&self, request: &Request) -> std::result::Result<Reply, Failure> {
        let mut retry = Retry::new(&self.link);
        loop {
            let started = Instant::now();
            let attempt = async {
                let mut response = self.send(request, &retry).await?;
                let body = response.read_all().await?;
                // S3 answers 200 as soon as a long operation starts, and puts its failure in the body.
                if request.pace == Pace::Working && failure::is_error_document(&body) {
                    return Err(Failure::from_answer(&response.head, &body, false));
                }
                Ok(Reply { headers: response.head.headers, body })
            };
            match attempt.await {
                Ok(reply) => return Ok(reply),
                Err(failure) => retry.after(failure, started, self.signer.as_deref()).await?,
            }
        }
    }

    /// One try, as far as the head of a successful answer.
    async fn send(&self, request: &Request, retry: &Retry) -> std::result::Result<Response, Failure> {
        let link = &self.link;
        if let Some(rate) = &link.request_rate {
            rate.admit(1).await;
        }
        let connection = match &link.connections {
            Some(connections) => connections.clone().acquire_owned().await.ok(),
            None => None,
        };
        let mut head = request.head()?;
        let payload = Payload::new(request.body.clone());
        if matches!(head.method, Method::PUT | Method::POST | Method::PATCH) {
            head.headers.insert(CONTENT_LENGTH, payload.length().into());
        }
        if let Some(signer) = &self.signer {
            signer.sign(&mut head).await?;
        }
        head.headers.insert(USER_AGENT, link.user_agent.clone());
        link.meter.requests.add(1);

        let started = Instant::now();
        let deadline = link.options.http_timeout.and_then(|timeout| started.checked_add(timeout));
        let limits = Limits { silence: retry.silence(request.pace), deadline };
        let progress = payload.progress();
        let mut answer = link.transport.send(hyper::Request::from_parts(head, payload));
        let expiry = || limits.expiry(progress.as_ref().map_or(started, |moved| *moved.lock()));
        let (head, body) = loop {
            match timeout_at(expiry(), &mut answer).await {
                Ok(answer) => break answer.map_err(|error| Failure::from_transport(&error))?.into_parts(),
                Err(_) if expiry() <= Instant::now() => return Err(limits.expired()),
                Err(_) => {}
            }
        };
        if request.pace == Pace::Prompt {
            link.latency.record(started.elapsed());
        }
        let mut response = Response { head, body, limits, _connection: connection };
        if response.head.status.is_success() {
            return Ok(response);
        }
        // The status stands even if its explanation is cut short.
        let explanation = response.read_all().await.unwrap_or_default();
        Err(Failure::from_answer(&response.head, &explanation, request.method == Method::HEAD))
    }
}

impl Response {
    async fn next(&mut self) -> std::result::Result<Option<Bytes>, Failure> {
        let data = timeout_at(self.limits.expiry(Instant::now()), next_data(&mut self.body)).await;
        data.map_err(|_| self.limits.expired())?.map_err(|error| Failure::from_transport(&error))
    }

    async fn read_all(&mut self) -> std::result::Result<Vec<u8>, Failure> {
        let mut all = Vec::new();
        while let Some(data) = self.next().await? {
            if all.len() + data.len() > REPLY_SIZE_MAX {
                return Err(Error::malformed("an answer without end").into());
            }
            all.extend_from_slice(&data);
        }
        Ok(all)
    }
}

/// A header's value, if it is there and is text.
pub(crate) fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    std::str::from_utf8(headers.get(name)?.as_bytes()).ok()
}
