//! Serves a node's counters in Prometheus's text format.

use std::fmt::Write;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use forebay_client::Status;
use forebay_config::Settings;
use forebay_tier::Tier;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

use crate::Volume;

const SCRAPES_MAX: usize = 16;
const SCRAPE_PATIENCE: Duration = Duration::from_secs(10);
const REQUEST_BYTES_MAX: u64 = 16 << 10;
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// A name, its help, and its value for one volume.
type Metric = (&'static str, &'static str, fn(&Status) -> u64);

const METRICS: [Metric; 9] = [
    ("cache_hit_bytes_total", "Bytes read from the cache, not counting the kernel's.", |status| status.hit_bytes),
    ("cache_miss_bytes_total", "Bytes read fresh from the origin.", |status| status.miss_bytes),
    ("origin_requests_total", "Requests to the origin.", |status| status.origin_requests),
    ("origin_retries_total", "Requests that were made again.", |status| status.origin_retries),
    ("origin_read_bytes_total", "Bytes of files received.", |status| status.origin_read_bytes),
    ("origin_written_bytes_total", "Bytes of files sent.", |status| status.origin_written_bytes),
    ("pending_bytes", "Bytes written and not yet at the origin.", |status| status.pending_bytes),
    ("pending_changes", "Files and names changed and not yet at the origin.", |status| status.pending_changes),
    ("errors", "Things that are failing, or have failed for good.", |status| status.errors.len() as u64),
];

/// Starts to answer scrapes, if the settings ask for that.
pub(crate) async fn start(settings: &Settings, volumes: &[Arc<Volume>], tier: Option<Arc<dyn Tier>>) -> Result<()> {
    let (address, port) = (settings.prometheus_address, settings.prometheus_port);
    if port == 0 {
        return Ok(());
    }
    let listener = TcpListener::bind((address, port))
        .await
        .with_context(|| format!("cannot serve metrics on port {port} of {address}; give another --prometheus-port"))?;
    let (volumes, turns) = (volumes.to_vec(), Arc::new(Semaphore::new(SCRAPES_MAX)));
    let page = Arc::new(move || page(&volumes, tier.as_deref()));
    tokio::spawn(async move {
        while let Ok(turn) = turns.clone().acquire_owned().await {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            };
            let page = page.clone();
            tokio::spawn(async move {
                let _ = tokio::time::timeout(SCRAPE_PATIENCE, answer(stream, &*page)).await;
                drop(turn);
            });
        }
    });
    Ok(())
}

async fn answer(mut stream: TcpStream, page: &impl Fn() -> String) -> io::Result<()> {
    let mut lines = BufReader::new((&mut stream).take(REQUEST_BYTES_MAX)).lines();
    let request = lines.next_line().await?.unwrap_or_default();
    while lines.next_line().await?.is_some_and(|header| !header.is_empty()) {}
    let (status, body) = match request.split([' ', '?']).take(2).eq(["GET", "/metrics"]) {
        true => ("200 OK", page()),
        false => ("404 Not Found", "the metrics are at /metrics\n".into()),
    };
    let headers = "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\nConnection: close";
    let reply = format!("HTTP/1.1 {status}\r\n{headers}\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    stream.write_all(reply.as_bytes()).await
}

fn page(volumes: &[Arc<Volume>], tier: Option<&dyn Tier>) -> String {
    let statuses: Vec<_> = volumes.iter().map(|volume| volume.status()).collect();
    let mut page = String::new();
    let mut add = |name: &str, help: &str, samples: Vec<(String, u64)>| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(page, "# HELP forebay_{name} {help}\n# TYPE forebay_{name} {kind}");
        samples.iter().for_each(|(labels, value)| _ = writeln!(page, "forebay_{name}{labels} {value}"));
    };
    for (name, help, value) in METRICS {
        let escape = |text: &str| text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
        let sample = |status: &Status| (format!("{{origin=\"{}\"}}", escape(&status.origin)), value(status));
        add(name, help, statuses.iter().map(sample).collect());
    }
    let usage = tier.map_or_default(|tier| tier.usage());
    add("cached_bytes", "What the cache holds, for all the jobs that share it.", vec![("".into(), usage.cached_bytes)]);
    add("capacity_bytes", "The cache's budget.", vec![("".into(), usage.capacity_bytes)]);
    page
}
