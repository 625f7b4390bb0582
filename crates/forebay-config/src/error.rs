//! One-line errors that say where the mistake is and how to mend it.

/// The result of reading options.
pub type Result<T> = std::result::Result<T, Error>;

/// A mistake in the options.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{place}: {problem}")]
pub struct Error {
    place: String,
    problem: String,
}

impl Error {
    /// `place` is a flag, a variable, or a file and line.
    pub(crate) fn new(place: &str, problem: impl ToString) -> Self {
        Self { place: one_line(place), problem: one_line(&problem.to_string()) }
    }
}

fn one_line(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// No right spelling is longer, so more is neither echoed nor compared.
const ECHO_CHARS_MAX: usize = 80;

/// The user's text, in quotes and cut short.
pub(crate) fn quoted(text: &str) -> String {
    match text.char_indices().nth(ECHO_CHARS_MAX) {
        Some((end, _)) => format!("'{}…'", &text[..end]),
        None => format!("'{text}'"),
    }
}

/// The spelling nearest to `word`, unless none is near. A candidate is a name to compare and the name to suggest.
pub(crate) fn nearest<C: AsRef<str>, S>(word: &str, candidates: impl IntoIterator<Item = (C, S)>) -> Option<S> {
    let plain = |text: &str| -> String {
        text.chars()
            .take(ECHO_CHARS_MAX)
            .map(|c| if "_.:".contains(c) { '-' } else { c.to_ascii_lowercase() })
            .collect()
    };
    let word = plain(word);
    candidates
        .into_iter()
        .map(|(name, suggestion)| (strsim::normalized_damerau_levenshtein(&word, &plain(name.as_ref())), suggestion))
        .filter(|(likeness, _)| *likeness >= 0.55)
        .min_by(|a, b| b.0.total_cmp(&a.0))
        .map(|(_, suggestion)| suggestion)
}

/// The complaint about a name that is not in the table.
pub(crate) fn unknown(what: &str, word: &str, suggestion: Option<impl AsRef<str>>) -> String {
    match suggestion {
        Some(right) => format!("unknown {what} {}; did you mean '{}'?", quoted(word), right.as_ref()),
        None => format!("unknown {what} {}; `forebay config` lists the options", quoted(word)),
    }
}
