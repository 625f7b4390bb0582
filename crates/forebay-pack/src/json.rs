//! The little that is done to JSON as text, where a parser would lose spelling or order.

/// How many bytes come before the quote that closes a JSON string.
pub fn string_length(text: &[u8]) -> Option<usize> {
    let mut escaped = false;
    text.iter().position(|&byte| {
        let closes = byte == b'"' && !escaped;
        escaped = byte == b'\\' && !escaped;
        closes
    })
}

/// Drops the white space outside strings.
pub fn minify(mut text: &[u8]) -> Vec<u8> {
    let mut minified = Vec::new();
    while let Some((&byte, rest)) = text.split_first() {
        let length = if byte == b'"' { string_length(rest).map_or(text.len(), |length| length + 2) } else { 1 };
        if !byte.is_ascii_whitespace() {
            minified.extend(&text[..length]);
        }
        text = &text[length..];
    }
    minified
}

/// The text without the byte order mark that some editors add.
pub fn without_bom(text: &[u8]) -> &[u8] {
    text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text)
}

/// A string as JSON spells it, with its quotes.
pub fn quote(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}
