//! Reads what went wrong with a request, and decides whether another try may help.

use std::time::Duration;

use hyper::http::response::Parts;
use rustix::io::Errno;

use super::header;
use crate::Error;
use crate::error::one_line;
use crate::xml::{self, Element};

/// What may make a request succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Remedy {
    None,
    Wait,
    /// Asking again at once, on another connection.
    Reissue,
    /// Loading the credentials again.
    Renew,
}

#[derive(Debug)]
pub(crate) struct Failure {
    pub error: Error,
    /// Where S3 says that the bucket is.
    pub region: Option<String>,
    pub(super) remedy: Remedy,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let remedy = if matches!(error, Error::Unavailable(_)) { Remedy::Wait } else { Remedy::None };
        Self { error, region: None, remedy }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        failure.error
    }
}

impl Failure {
    pub(super) fn passing(message: impl Into<String>) -> Self {
        Error::Unavailable(message.into()).into()
    }

    pub(super) fn stalled(silence: Duration) -> Self {
        Self { remedy: Remedy::Reissue, ..Self::passing(format!("the store was silent for {silence:.1?}")) }
    }

    pub fn from_transport(error: &(dyn std::error::Error + 'static)) -> Self {
        let mut cause = error;
        // An I/O error's `source` skips the error that it wraps.
        while let Some(deeper) = match cause.downcast_ref::<std::io::Error>() {
            Some(wrapper) => wrapper.get_ref().map(|inner| inner as _),
            None => cause.source(),
        } {
            cause = deeper;
        }
        let cure = match cause.downcast_ref::<rustls::Error>() {
            Some(rustls::Error::InvalidCertificate(_)) => "check the endpoint, or name its authority in SSL_CERT_FILE",
            Some(rustls::Error::InvalidMessage(_)) => "if the store speaks plain HTTP, start the endpoint with http://",
            _ => return Self::passing(format!("the connection failed: {}", one_line(&cause.to_string()))),
        };
        Error::refused(Errno::IO, format!("TLS failed ({}): {cure}", one_line(&cause.to_string()))).into()
    }

    pub(super) fn from_answer(head: &Parts, body: &[u8], is_head: bool) -> Self {
        let Explanation { mut code, message, region } = Explanation::parse(body).unwrap_or_default();
        if code.is_empty() {
            let named = header(&head.headers, "x-ms-error-code").or(header(&head.headers, "x-minio-error-code"));
            code = named.unwrap_or_default().into();
        }
        let status = head.status.as_u16();
        let detail = if message.is_empty() { head.status.canonical_reason().unwrap_or_default() } else { &message };
        let said = one_line(&format!("{status} {code}{}{detail}", if code.is_empty() { "" } else { ": " }));
        let refused = |errno, problem: &str, cure: &str| Error::refused(errno, format!("{problem} ({said}): {cure}"));

        // An answer to HEAD has no body to say that a token has expired.
        let mut remedy = if is_head && matches!(status, 400 | 403) { Some(Remedy::Renew) } else { None };
        let error = match (status, code.as_str()) {
            (_, "NoSuchBucket" | "ContainerNotFound") => {
                refused(Errno::NODEV, "there is no such bucket", "check its name")
            }
            (404, _) | (_, "NoSuchKey" | "NoSuchUpload" | "InvalidPart" | "InvalidBlockList") => Error::NotFound,
            (304 | 412 | 416, _) if !code.starts_with("Lease") => Error::Changed,
            (_, "PreconditionFailed" | "BlobAlreadyExists") => Error::Changed,
            (507, _) => refused(Errno::NOSPC, "the store is full", "free some space there"),
            (_, "QuotaExceeded" | "XMinioAdminBucketQuotaExceeded" | "storageQuotaExceeded") => {
                refused(Errno::DQUOT, "the bucket's quota is used up", "delete something, or have it raised")
            }
            (200 | 408 | 429 | 500 | 502..=504, _)
            | (_, "RequestTimeout" | "IncompleteBody" | "OperationAborted" | "ConditionalRequestConflict")
            | (_, "rateLimitExceeded" | "userRateLimitExceeded") => {
                Error::Unavailable(format!("the store is failing or busy ({said})"))
            }
            (_, "RequestTimeTooSkewed") => refused(Errno::ACCESS, "this machine's clock is wrong", "set it"),
            (401, _)
            | (_, "ExpiredToken" | "TokenRefreshRequired" | "InvalidToken" | "InvalidTokenId" | "InvalidAccessKeyId")
            | (_, "SignatureDoesNotMatch" | "AuthenticationFailed") => {
                remedy = Some(Remedy::Renew);
                refused(Errno::ACCESS, "the credentials are missing, wrong or expired", "correct or renew them")
            }
            (403, _) => refused(Errno::ACCESS, "access is denied", "check the credentials and what they may do"),
            (413, _) | (_, "EntityTooLarge") => refused(Errno::FBIG, "the object is too large", "split the file"),
            (414, _) | (_, "KeyTooLongError") => refused(Errno::NAMETOOLONG, "the name is too long", "shorten it"),
            (409, "conflict") => Error::refused(Errno::EXIST, format!("something is in the way ({said})")),
            (501, _) => refused(Errno::NOTSUP, "the store lacks a feature", "use a newer one"),
            (300..=399, _) => refused(Errno::IO, "the store points elsewhere", "check the endpoint and the region"),
            (400, _) => Error::refused(Errno::INVAL, format!("the store rejected the request ({said})")),
            _ => Error::refused(Errno::IO, format!("the store refused ({said})")),
        };
        let failure = Self::from(error);
        let region = header(&head.headers, "x-amz-bucket-region").map(String::from).or(region);
        Self { region, remedy: remedy.unwrap_or(failure.remedy), ..failure }
    }
}

pub(super) fn is_error_document(body: &[u8]) -> bool {
    xml::parse(body).is_ok_and(|document| document.root_element().has_tag_name("Error"))
}

/// The parts of an error's body that are safe to show. Others repeat the request, with its tokens.
#[derive(Default)]
struct Explanation {
    code: String,
    message: String,
    region: Option<String>,
}

impl Explanation {
    fn parse(body: &[u8]) -> Option<Self> {
        let first_line = |text: Option<&str>| text.and_then(|text| text.lines().next()).unwrap_or_default().to_owned();
        if let Ok(json) = serde_json::from_slice::<serde_json::Value>(body) {
            let field = |pointer| first_line(json.pointer(pointer).and_then(|value| value.as_str()));
            return Some(Self {
                code: field("/error/errors/0/reason"),
                message: field("/error/message"),
                region: None,
            });
        }
        let document = xml::parse(body).ok()?;
        let error = document.root_element();
        let region = error.field("Region").map(String::from);
        Some(Self { code: first_line(error.field("Code")), message: first_line(error.field("Message")), region })
    }
}
