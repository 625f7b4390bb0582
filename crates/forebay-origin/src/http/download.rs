//! Streams a range of one version of an object, and picks it up again where a broken answer stopped.

use std::ops::Range;

use bytes::{Buf, Bytes};
use futures::stream::{self, BoxStream, StreamExt};
use hyper::StatusCode;
use tokio::time::Instant;

use super::pacing::Retry;
use super::{Client, Failure, Request, Response, header};
use crate::{Error, Result};

/// What to read.
pub(crate) struct Download {
    /// A GET that is pinned to the version.
    pub request: Request,
    /// The header in which the answer names its version. Some stores ignore the pin.
    pub tag_header: &'static str,
    pub tag: String,
    pub size: u64,
    pub range: Range<u64>,
}

struct Transfer {
    client: Client,
    download: Download,
    retry: Retry,
    /// The answer being read, and the offset of its next byte.
    answer: Option<(Response, u64)>,
}

impl Client {
    pub fn download(&self, download: Download) -> BoxStream<'static, Result<Bytes>> {
        let transfer =
            Box::new(Transfer { retry: Retry::new(&self.link), client: self.clone(), download, answer: None });
        stream::try_unfold(transfer, |mut transfer| async {
            while !transfer.download.range.is_empty() {
                let started = Instant::now();
                match transfer.next().await {
                    Ok(data) => return Ok(Some((data, transfer))),
                    Err(failure) => {
                        transfer.answer = None;
                        let again = transfer.retry.after(failure, started, transfer.client.signer.as_deref()).await;
                        again.map_err(|failure| failure.error.gone_is_changed())?;
                    }
                }
            }
            Ok(None)
        })
        .boxed()
    }
}

impl Transfer {
    async fn next(&mut self) -> std::result::Result<Bytes, Failure> {
        let Self { client, download, retry, .. } = self;
        let (response, offset) = match &mut self.answer {
            Some(answer) => answer,
            unasked => {
                let Range { start, end } = download.range;
                let request = download.request.clone().header("range", &format!("bytes={start}-{}", end - 1));
                let response = client.send(&request, retry).await?;
                let offset = download.check(&response)?;
                unasked.insert((response, offset))
            }
        };
        loop {
            let mut data = response.next().await?.ok_or_else(|| Failure::passing("an answer ended early"))?;
            client.link.meter.bytes_in.add(data.len());
            if let Some(rate) = &client.link.byte_rate {
                rate.admit(data.len()).await;
            }
            let unwanted = (download.range.start - *offset).min(data.len() as u64);
            *offset += data.len() as u64;
            data.advance(unwanted as usize);
            data.truncate((download.range.end - download.range.start) as usize);
            if !data.is_empty() {
                download.range.start += data.len() as u64;
                retry.note_progress();
                if download.range.is_empty() {
                    self.answer = None;
                }
                return Ok(data);
            }
        }
    }
}

impl Download {
    /// Where in the object an answer starts, if it is of the right version and holds the next byte.
    fn check(&self, response: &Response) -> Result<u64> {
        let headers = &response.head.headers;
        let tag = header(headers, self.tag_header).ok_or_else(|| Error::malformed("an object with no version"))?;
        if crate::bucket::unquote(tag) != self.tag {
            return Err(Error::Changed);
        }
        let length = header(headers, "content-length").and_then(|length| length.parse::<u64>().ok());
        let (sent, size) = match response.head.status {
            StatusCode::PARTIAL_CONTENT => header(headers, "content-range").and_then(parse_content_range),
            // The range was ignored. Any other length means that something on the way recoded the object.
            _ => length.filter(|length| *length == self.size).map(|length| (0..length, length)),
        }
        .ok_or_else(|| Error::malformed("other bytes than the range that was asked for"))?;
        if size != self.size {
            return Err(Error::Changed);
        }
        if !sent.contains(&self.range.start) || length.is_some_and(|length| length != sent.end - sent.start) {
            return Err(Error::malformed("another range than was asked for"));
        }
        Ok(sent.start)
    }
}

/// The range and the object's size in `bytes 0-9/100`.
fn parse_content_range(text: &str) -> Option<(Range<u64>, u64)> {
    let (range, size) = text.strip_prefix("bytes ")?.split_once('/')?;
    let (first, last) = range.split_once('-')?;
    Some((first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?, size.parse().ok()?))
}
