//! What the user is told on standard error.

use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

use forebay_client::Progress;
use forebay_node::human_bytes;
use indicatif::{ProgressBar, ProgressStyle};

/// Work that ends sooner than this shows no progress.
const BAR_DELAY: Duration = Duration::from_millis(300);
/// How often a batch log gets a line of progress.
const LINE_PERIOD: Duration = Duration::from_secs(10);

/// Says one line, in one write so that tasks do not interleave.
pub fn say(text: &str) {
    let line = format!("forebay: {}\n", text.replace('\n', "\\n"));
    // With nowhere to complain, there is nothing to do about a failure.
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// A bar on a terminal, and a line now and then elsewhere.
pub struct Meter {
    verb: &'static str,
    bar: Option<ProgressBar>,
    next: Instant,
    /// The last report.
    pub progress: Progress,
}

impl Meter {
    pub fn new(verb: &'static str) -> Self {
        Self { verb, bar: None, next: Instant::now() + BAR_DELAY, progress: Progress::default() }
    }

    pub fn show(&mut self, progress: Progress) {
        self.progress = progress;
        if Instant::now() < self.next || progress.done_bytes == progress.total_bytes {
            return;
        }
        if std::io::stderr().is_terminal() {
            let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}");
            let style = style.unwrap_or_else(|_| ProgressStyle::default_bar());
            let bar = self.bar.get_or_insert_with(|| ProgressBar::new(0).with_style(style).with_message(self.verb));
            bar.set_length(progress.total_bytes);
            bar.set_position(progress.done_bytes);
        } else {
            let left = progress.total_bytes.saturating_sub(progress.done_bytes);
            say(&format!("{}: {} left of {}", self.verb, human_bytes(left), human_bytes(progress.total_bytes)));
            self.next = Instant::now() + LINE_PERIOD;
        }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.bar.take().inspect(ProgressBar::finish_and_clear);
    }
}
