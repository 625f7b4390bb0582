//! Finds the endpoint, the region and the credentials where AWS's own tools look for them.

use std::sync::Arc;

use reqsign_aws_v4::{
    AssumeRoleWithWebIdentityCredentialProvider, Credential, DefaultCredentialProvider, Profile, SharedConfig,
};
use rustix::io::Errno;

use crate::bucket::Setup;
use crate::credentials::Credentials;
use crate::error::one_line;
use crate::http::parse_endpoint;
use crate::{Error, Result};

pub(super) struct Config {
    pub endpoint: Option<String>,
    pub region: String,
    /// `path`, `virtual`, or anything else to choose.
    addressing_style: String,
}

impl Config {
    pub async fn load(setup: &Setup<'_>) -> Result<Self> {
        let profile = SharedConfig::new().load(&setup.context).await.map_err(|error| {
            Error::refused(Errno::INVAL, format!("correct the AWS config files: {}", one_line(&error.to_string())))
        })?;
        let variable = setup.environment.first(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"]);
        let endpoint = match setup.options.endpoint.as_deref().or(variable) {
            Some(endpoint) => Some(endpoint.to_owned()),
            None => service_endpoint(setup, &profile).await.or(profile.endpoint_url().map(String::from)),
        };
        Ok(Self {
            endpoint: endpoint.map(|endpoint| parse_endpoint(&endpoint, "https")).transpose()?,
            region: profile.region().unwrap_or("us-east-1").trim().into(),
            addressing_style: setting(profile.get("s3").unwrap_or_default().lines(), "addressing_style")
                .unwrap_or_default(),
        })
    }

    pub fn bucket_url(&self, bucket: &str, region: &str) -> Result<String> {
        // It becomes part of a host's name, and a store may have supplied it.
        if !region.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte)) {
            return Err(Error::refused(Errno::INVAL, format!("{region:?} is not a region: check AWS_REGION")));
        }
        let domain = if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
        let endpoint = self.endpoint.clone().unwrap_or_else(|| format!("https://s3.{region}.{domain}"));
        // A dot in the name would not match the certificate.
        let fits_host = bucket.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
        let is_in_host = match self.addressing_style.as_str() {
            "virtual" => true,
            "path" => false,
            _ => fits_host && self.endpoint.is_none(),
        };
        Ok(if is_in_host {
            endpoint.replacen("://", &format!("://{bucket}."), 1)
        } else {
            format!("{endpoint}/{bucket}")
        })
    }
}

fn setting<'a>(lines: impl Iterator<Item = &'a str>, name: &str) -> Option<String> {
    let mut settings = lines.filter_map(|line| line.split_once('='));
    settings.find(|(key, _)| key.trim().eq_ignore_ascii_case(name)).map(|(_, value)| value.trim().into())
}

/// The `endpoint_url` beneath `s3 =` in the profile's `[services NAME]` section, which reqsign does not show.
async fn service_endpoint(setup: &Setup<'_>, profile: &Profile) -> Option<String> {
    let heading = ["services", profile.get("services")?];
    let path = setup.context.expand_home_dir(setup.environment.get("AWS_CONFIG_FILE").unwrap_or("~/.aws/config"))?;
    let text = setup.context.file_read_as_string(&path).await.ok()?;
    let mut lines = text.lines().filter(|line| !line.trim().is_empty() && !line.trim().starts_with(['#', ';']));
    lines.find(|line| {
        line.starts_with('[') && line.split(['[', ']', ' ']).filter(|word| !word.is_empty()).take(2).eq(heading)
    })?;
    let mut section = lines.take_while(|line| !line.starts_with('['));
    setting(&mut section, "s3")?;
    setting(section.take_while(|line| line.starts_with([' ', '\t'])), "endpoint_url")
}

pub(super) fn credentials(setup: &Setup<'_>) -> Arc<Credentials<Credential>> {
    let cure = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE, or pass --anonymous-access";
    let credentials = Credentials::new(&setup.context, cure);
    if setup.environment.get("AWS_WEB_IDENTITY_TOKEN_FILE").is_none() {
        return Arc::new(credentials.or(DefaultCredentialProvider::new()));
    }
    // The default chain would pass over a pod's failing identity and act as its node.
    let before = DefaultCredentialProvider::builder().no_web_identity().no_ecs().no_imds().build();
    Arc::new(credentials.or(before).or(AssumeRoleWithWebIdentityCredentialProvider::default()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bucket_goes_in_the_host_name_only_where_that_works() {
        for (endpoint, style, bucket, region, url) in [
            (None, "", "data", "eu-west-1", "https://data.s3.eu-west-1.amazonaws.com"),
            (None, "", "a.b", "cn-north-1", "https://s3.cn-north-1.amazonaws.com.cn/a.b"),
            (Some("http://store:9000"), "auto", "data", "x", "http://store:9000/data"),
            (Some("https://store"), "virtual", "data", "x", "https://data.store"),
        ] {
            let config =
                Config { endpoint: endpoint.map(Into::into), region: region.into(), addressing_style: style.into() };
            assert_eq!(config.bucket_url(bucket, region).unwrap(), url);
            assert!(config.bucket_url(bucket, "elsewhere.example/").is_err());
        }
    }
}
