//! What the checker reports, and the edits that mend it.

use std::fmt;
use std::ops::Range;

use serde::Serialize;

/// What becomes of a setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// It has no effect, and ADIOS2 does not say so.
    Ignored,
    /// It is read as something else, or makes ADIOS2 throw.
    Misread,
    /// It loses data while the writer exits 0.
    Unsafe,
    /// It works, though perhaps not as expected. This alone is no fault.
    Note,
}

impl fmt::Display for Kind {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(&format!("{self:?}").to_lowercase())
    }
}

/// One thing to know about one line of a config file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Finding {
    /// The io's name; empty outside any io.
    pub io: String,
    /// The key as written, or what stands in for one, such as `(engine type)`.
    pub key: String,
    /// Counted from 1.
    pub line: usize,
    /// What becomes of it.
    pub kind: Kind,
    /// The reason and the replacement.
    pub message: String,
    /// All or none are made. There are none when only the user can know what was meant.
    #[serde(skip)]
    pub(crate) edits: Vec<Edit>,
    /// The edits take a setting out of effect.
    #[serde(skip)]
    pub(crate) removes: bool,
    /// ADIOS2 throws before any io can be used.
    #[serde(skip)]
    pub(crate) stops_loading: bool,
}

impl Finding {
    pub(crate) fn new(io: &str, key: &str, line: usize, kind: Kind, message: impl AsRef<str>) -> Self {
        Self {
            io: io.into(),
            key: key.into(),
            line,
            kind,
            message: one_line(message.as_ref()),
            edits: Vec::new(),
            removes: false,
            stops_loading: false,
        }
    }

    pub(crate) fn on_loading(io: &str, key: &str, line: usize, problem: &str) -> Self {
        let message = format!("ADIOS2 throws on loading: {problem}");
        Self { stops_loading: true, ..Self::new(io, key, line, Kind::Misread, message) }
    }

    pub(crate) fn mended_by(mut self, edits: impl IntoIterator<Item = Edit>) -> Self {
        self.edits.extend(edits);
        self
    }

    /// Whether it is more than a note.
    pub fn is_fault(&self) -> bool {
        self.kind != Kind::Note
    }
}

/// Starts with the line number, so that `FILE:` can go before it.
impl fmt::Display for Finding {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let io = if self.io.is_empty() { String::new() } else { format!("[{}] ", one_line(&self.io)) };
        write!(formatter, "{}: {}: {io}{}: {}", self.line, self.kind, one_line(&self.key), self.message)
    }
}

/// Replaces a range of the file's bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Edit {
    pub range: Range<usize>,
    pub text: String,
}

impl Edit {
    pub fn new(range: Range<usize>, text: impl Into<String>) -> Self {
        Self { range, text: text.into() }
    }
}

/// Shows control characters and odd spaces, which are often the very mistake, as escapes.
pub(crate) fn one_line(text: &str) -> String {
    let hidden = |c: char| c.is_control() || (c.is_whitespace() && c != ' ') || matches!(c, '\u{200b}' | '\u{feff}');
    text.chars().map(|c| if hidden(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// The one name that `word` is a slip for: the same but for case and punctuation, or else for a letter or two.
pub(crate) fn nearest<'a>(word: &str, names: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let letters = |text: &str| -> String { text.to_lowercase().chars().filter(|c| c.is_alphanumeric()).collect() };
    let word = letters(word);
    let slips_max = (word.len() / 4).min(2);
    let mut near: Vec<_> = names
        .into_iter()
        .map(|name| (letters(name), name))
        .filter(|(plain, _)| plain.len().abs_diff(word.len()) <= slips_max)
        .map(|(plain, name)| (strsim::osa_distance(&word, &plain), name))
        .filter(|(slips, _)| *slips <= slips_max)
        .collect();
    near.sort_by_key(|(slips, _)| *slips);
    match near[..] {
        [(best, _), (next, _), ..] if best == next && best > 0 => None,
        _ => near.first().map(|(_, name)| *name),
    }
}
