//! Where an origin is, as users type it.

use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rustix::io::Errno;

use crate::{Error, Result};

/// In place of the name of a bucket of GCS, this stands for all of them, each as a directory.
pub const EVERY_BUCKET: &str = "_";

/// A kind of object store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cloud {
    /// Google Cloud Storage.
    Gcs,
    /// Amazon S3, or a store that speaks its protocol.
    S3,
    /// Azure Blob Storage.
    Azure,
}

impl Cloud {
    /// What its URLs start with, less the `://`.
    pub fn scheme(self) -> &'static str {
        match self {
            Self::Gcs => "gs",
            Self::S3 => "s3",
            Self::Azure => "az",
        }
    }
}

/// An origin's address.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Location {
    /// A directory on any mounted file system.
    Directory(PathBuf),
    /// A bucket, or a part of one.
    Bucket {
        /// The service.
        cloud: Cloud,
        /// The bucket's or container's name.
        bucket: String,
        /// The directory in it, with no slash at either end; empty for all of it.
        prefix: String,
    },
}

impl Location {
    /// Reads `gs://bucket/prefix`, `s3://bucket/prefix`, `az://container/prefix` or a directory's path.
    ///
    /// The prefix is taken as typed, as the clouds' own tools take it: `%20` is three characters.
    pub fn parse(text: impl AsRef<OsStr>) -> Result<Self> {
        const FORMS: &str = "give a directory, gs://BUCKET, s3://BUCKET or az://CONTAINER";
        let invalid = |message: String| Error::refused(Errno::INVAL, message);
        let text = text.as_ref();
        if text.is_empty() {
            return Err(invalid(format!("the origin is empty: {FORMS}")));
        }
        let lossy = String::from_utf8_lossy(text.as_bytes());
        let is_scheme = |scheme: &str| !scheme.is_empty() && scheme.bytes().all(|byte| byte.is_ascii_alphanumeric());
        let Some((scheme, rest)) = lossy.split_once("://").filter(|(scheme, _)| is_scheme(scheme)) else {
            return Ok(Self::Directory(text.into()));
        };
        // These messages do not repeat the URL, which may have a password or a signature in it.
        let cloud = [Cloud::Gcs, Cloud::S3, Cloud::Azure]
            .into_iter()
            .find(|cloud| scheme.eq_ignore_ascii_case(cloud.scheme()))
            .ok_or_else(|| invalid(format!("{scheme}:// is not a kind of origin: {FORMS}")))?;
        if text.to_str().is_none() {
            return Err(invalid(format!("names in a bucket are UTF-8, and this {scheme}:// origin is not")));
        }
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let is_name = bucket.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '$')
            && bucket.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._$".contains(&byte));
        if !is_name && (cloud, bucket) != (Cloud::Gcs, EVERY_BUCKET) {
            return Err(invalid(format!(
                "{scheme}:// must be followed by a bucket's name, of letters, digits, '-', '.' and '_'"
            )));
        }
        let mut parts = Vec::new();
        for part in prefix.split('/').filter(|part| !matches!(*part, "" | ".")) {
            if part != ".." {
                parts.push(part);
            } else if parts.pop().is_none() {
                return Err(invalid(format!("'..' leads out of {scheme}://{bucket}: remove it")));
            }
        }
        Ok(Self::Bucket { cloud, bucket: bucket.into(), prefix: parts.join("/") })
    }
}

impl fmt::Display for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Directory(path) => path.display().fmt(formatter),
            Self::Bucket { cloud, bucket, prefix } => {
                let slash = if prefix.is_empty() { "" } else { "/" };
                write!(formatter, "{}://{bucket}{slash}{prefix}", cloud.scheme())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_are_cleaned() {
        for (typed, clean) in [
            ("gs://b", "gs://b"),
            ("S3://b/", "s3://b"),
            ("az://c//a/./x/../ b%20/", "az://c/a/ b%20"),
            ("data/s3://b", "data/s3://b"),
        ] {
            assert_eq!(Location::parse(typed).unwrap().to_string(), clean);
        }
    }

    #[test]
    fn bad_urls_are_refused_without_their_secrets() {
        for typed in ["", "gs://", "s3:///x", "s3://key:secret@b", "https://h/c?sig=secret", "gs://b/..", "s3://../x"] {
            assert!(!Location::parse(typed).unwrap_err().to_string().contains("secret"));
        }
        assert!(Location::parse(OsStr::from_bytes(b"s3://b/\xff")).is_err());
        assert!(Location::parse(OsStr::from_bytes(b"/data/\xff")).is_ok());
    }
}
