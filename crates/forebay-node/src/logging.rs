//! Sends the daemon's log to a file or the terminal, and its warnings to whoever is waiting on it.

mod file;

use std::fmt::{Debug, Write};
use std::sync::Mutex;
use std::time::UNIX_EPOCH;

use anyhow::{Context as _, Result};
use forebay_config::{LogFormat, LogSeverity, Settings};
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::writer::BoxMakeWriter;
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::{Layer, fmt};

use self::file::LogFile;

/// Starts the process's log. `relay` is given each warning and error.
pub(crate) fn start(settings: &Settings, relay: impl Fn(String) + Send + Sync + 'static) -> Result<()> {
    let writer = match &settings.log_file {
        Some(path) => {
            let bytes_max = u64::from(settings.log_rotate_max_file_size) << 20;
            let file = LogFile::open(path, bytes_max, settings.log_rotate_backup_file_count);
            BoxMakeWriter::new(Mutex::new(file.with_context(|| format!("cannot write the log to {}", path.display()))?))
        }
        None => BoxMakeWriter::new(std::io::stderr),
    };
    let lines = match settings.log_format {
        LogFormat::Text => fmt::layer().with_target(false).with_writer(writer).boxed(),
        LogFormat::Json => fmt::layer().event_format(Json).with_writer(writer).boxed(),
    };
    let level = match settings.log_severity {
        LogSeverity::Trace => LevelFilter::TRACE,
        LogSeverity::Debug => LevelFilter::DEBUG,
        LogSeverity::Info => LevelFilter::INFO,
        LogSeverity::Warning => LevelFilter::WARN,
        LogSeverity::Error => LevelFilter::ERROR,
        LogSeverity::Off => LevelFilter::OFF,
    };
    // Libraries stay silent: what they log about requests can hold credentials.
    let ours = Targets::new().with_target("forebay", level);
    Ok(tracing::subscriber::set_global_default(
        tracing_subscriber::registry().with(lines).with(Relay(relay)).with(ours),
    )?)
}

fn message(event: &Event<'_>) -> String {
    let mut text = String::new();
    event.record(&mut |_: &Field, value: &dyn Debug| write!(text, "{value:?}").unwrap_or(()));
    text
}

/// The fields that gcsfuse writes, and Google's log agents read.
struct Json;

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> fmt::FormatFields<'a> + 'static> fmt::FormatEvent<S, N>
    for Json
{
    fn format_event(&self, _: &fmt::FmtContext<'_, S, N>, mut line: Writer<'_>, event: &Event<'_>) -> std::fmt::Result {
        let (now, level) = (UNIX_EPOCH.elapsed().unwrap_or_default(), *event.metadata().level());
        let fields = serde_json::json!({
            "timestamp": {"seconds": now.as_secs(), "nanos": now.subsec_nanos()},
            "severity": if level == Level::WARN { "WARNING" } else { level.as_str() },
            "message": message(event),
        });
        writeln!(line, "{fields}")
    }
}

struct Relay<F>(F);

impl<S: Subscriber, F: Fn(String) + 'static> Layer<S> for Relay<F> {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        if *event.metadata().level() <= Level::WARN {
            self.0(message(event));
        }
    }
}
