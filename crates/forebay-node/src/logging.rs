//! Sends the daemon's log to a file or the terminal, and its warnings to whoever is waiting on it.

use std::fmt::{Debug, Write};
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;

use anyhow::{Context as _, Result};
use forebay_config::{LogFormat, LogSeverity, Settings};
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::writer::BoxMakeWriter;
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::{Layer, fmt};

/// Starts the process's log. `relay` is given each warning and error.
pub(crate) fn start(settings: &Settings, relay: impl Fn(String) + Send + Sync + 'static) -> Result<()> {
    let writer = match &settings.log_file {
        Some(path) => {
            let file = File::options().append(true).create(true).mode(0o600).open(path);
            BoxMakeWriter::new(Arc::new(file.with_context(|| format!("cannot write the log to {}", path.display()))?))
        }
        None => BoxMakeWriter::new(std::io::stderr),
    };
    let lines = match settings.log_format {
        LogFormat::Text => fmt::layer().with_target(false).with_writer(writer).boxed(),
        LogFormat::Json => fmt::layer().json().flatten_event(true).with_target(false).with_writer(writer).boxed(),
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

struct Relay<F>(F);

impl<S: Subscriber, F: Fn(String) + 'static> Layer<S> for Relay<F> {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        if *event.metadata().level() <= Level::WARN {
            let mut text = String::new();
            event.record(&mut |_: &Field, value: &dyn Debug| write!(text, "{value:?}").unwrap_or(()));
            self.0(text);
        }
    }
}
