//! Reads the XML that S3 and Azure answer in.

use roxmltree::{Document, Node};

use crate::{Error, Result};

pub(crate) fn parse(body: &[u8]) -> Result<Document<'_>> {
    let text = std::str::from_utf8(body).map_err(|_| Error::malformed("something that is not text"))?;
    // S3 sends blanks to keep a connection alive while it works.
    Document::parse(text.trim_start()).map_err(|_| Error::malformed("something that is not XML"))
}

/// Finds children by their local names.
pub(crate) trait Element<'a>: Copy {
    fn all(self, name: &'static str) -> impl Iterator<Item = Self>;

    /// The text of the first such child, exactly, unless it is empty.
    fn field(self, name: &'static str) -> Option<&'a str>;

    fn required(self, name: &'static str) -> Result<&'a str> {
        self.field(name).ok_or_else(|| Error::malformed(format!("XML with no {name}")))
    }
}

impl<'a> Element<'a> for Node<'a, 'a> {
    fn all(self, name: &'static str) -> impl Iterator<Item = Self> {
        self.children().filter(move |child| child.tag_name().name() == name)
    }

    fn field(self, name: &'static str) -> Option<&'a str> {
        self.all(name).next()?.text()
    }
}

pub(crate) fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
