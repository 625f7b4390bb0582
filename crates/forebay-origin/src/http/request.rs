//! A request that can be sent any number of times.

use std::fmt::{Display, Write};

use bytes::Bytes;
use hyper::header::{HeaderName, HeaderValue};
use hyper::http::request::Parts;
use hyper::{HeaderMap, Method};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use rustix::io::Errno;

use crate::{Error, Result};

const SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const PATH: &AsciiSet = &SEGMENT.remove(b'/');

/// Escapes all but the characters that no URL gives a meaning to.
pub(crate) fn encode_segment(text: &str) -> impl Display {
    utf8_percent_encode(text, SEGMENT)
}

/// The same, keeping slashes.
pub(crate) fn encode_path(text: &str) -> impl Display {
    utf8_percent_encode(text, PATH)
}

/// How soon an answer is due.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pace {
    /// As soon as the store usually answers: a read or a look-up.
    Prompt,
    /// Within seconds: a listing or a write.
    Steady,
    /// Within minutes: the store copies or joins data first.
    Working,
}

#[derive(Clone)]
pub(crate) struct Request {
    pub(super) method: Method,
    pub(super) body: Vec<Bytes>,
    pub(super) pace: Pace,
    pub(super) headers: HeaderMap,
    url: String,
    has_bad_header: bool,
}

impl Request {
    /// `url` is already escaped.
    pub fn new(method: Method, url: String) -> Self {
        let pace = if matches!(method, Method::GET | Method::HEAD) { Pace::Prompt } else { Pace::Steady };
        Self { method, url, pace, headers: HeaderMap::new(), body: Vec::new(), has_bad_header: false }
    }

    pub fn query(mut self, name: &str, value: &str) -> Self {
        let separator = if self.url.contains('?') { '&' } else { '?' };
        // Writing to a string cannot fail.
        let _ = write!(self.url, "{separator}{name}={}", encode_segment(value));
        self
    }

    pub fn query_if(self, name: &str, value: Option<&str>) -> Self {
        value.into_iter().fold(self, |request, value| request.query(name, value))
    }

    pub fn header(mut self, name: &str, value: &str) -> Self {
        match (HeaderName::try_from(name), HeaderValue::try_from(value)) {
            (Ok(name), Ok(value)) => drop(self.headers.insert(name, value)),
            _ => self.has_bad_header = true,
        }
        self
    }

    /// Adds to the body.
    pub fn body(mut self, bytes: impl Into<Bytes>) -> Self {
        self.body.push(bytes.into());
        self
    }

    pub fn pace(self, pace: Pace) -> Self {
        Self { pace, ..self }
    }

    pub(super) fn head(&self) -> Result<Parts> {
        let invalid = |part| Error::refused(Errno::INVAL, format!("{part} cannot be sent in an HTTP request"));
        if self.has_bad_header {
            return Err(invalid("the object's metadata"));
        }
        let (mut head, ()) = hyper::Request::new(()).into_parts();
        head.method = self.method.clone();
        head.uri = self.url.parse().map_err(|_| invalid("the endpoint or the object's name"))?;
        head.headers = self.headers.clone();
        Ok(head)
    }
}
