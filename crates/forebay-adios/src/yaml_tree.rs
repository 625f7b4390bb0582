//! YAML as a tree that keeps repeated keys and each scalar's place in the text.

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use saphyr_parser::{Event, Parser, ScalarStyle};

use crate::Result;
use crate::config::Text;

/// The format itself is six deep.
const DEPTH_MAX: usize = 64;
/// Aliases can chain anchored lists and maps into a tree deeper than the text, which is freed by recursion.
const ANCHORS_MAX: usize = 200;
/// A value is at most a path or a session token. Aliases of a longer one could fill memory.
const VALUE_BYTES_MAX: usize = 4096;

#[derive(Clone)]
pub(crate) struct Node {
    pub line: usize,
    pub content: Content,
}

#[derive(Clone)]
pub(crate) enum Content {
    Scalar(Scalar),
    List(Rc<[Node]>),
    /// Keys and values by turns.
    Map(Rc<[Node]>),
}

#[derive(Clone)]
pub(crate) struct Scalar {
    pub text: Rc<str>,
    /// Inside any quotes. Missing when it is anchored, an alias, or not written letter for letter.
    pub range: Option<Range<usize>>,
    /// 1 in quotes, else 0.
    pub quote_bytes: usize,
}

impl Scalar {
    /// With its quotes.
    pub fn outer_range(&self) -> Option<Range<usize>> {
        self.range.as_ref().map(|range| range.start - self.quote_bytes..range.end + self.quote_bytes)
    }
}

impl Node {
    pub fn scalar(&self) -> Option<&Scalar> {
        match &self.content {
            Content::Scalar(scalar) => Some(scalar),
            _ => None,
        }
    }

    pub fn is_null(&self) -> bool {
        self.scalar().is_some_and(|scalar| scalar.quote_bytes == 0 && ["", "~", "null"].contains(&&*scalar.text))
    }
}

fn scalar(text: &Text, value: &str, style: ScalarStyle, start: usize) -> Scalar {
    let quote = match style {
        ScalarStyle::SingleQuoted => "'",
        ScalarStyle::DoubleQuoted => "\"",
        _ => "",
    };
    let is_literal = !matches!(style, ScalarStyle::Literal | ScalarStyle::Folded)
        && text.content[start..].starts_with(&format!("{quote}{value}{quote}"))
        && !(value.is_empty() && quote.is_empty());
    let inner = start + quote.len();
    Scalar { text: value.into(), range: is_literal.then_some(inner..inner + value.len()), quote_bytes: quote.len() }
}

/// The file's documents.
pub(crate) fn parse(text: &Text) -> Result<Vec<Node>> {
    // The parser counts characters.
    let offsets: Vec<_> = text.content.char_indices().map(|(offset, _)| offset).collect();
    let mut anchors = HashMap::<usize, Node>::new();
    let mut anchors_count = 0;
    let mut parents = Vec::new();
    let mut nodes = Vec::new();
    for parsed in Parser::new_from_str(text.content) {
        let (event, span) =
            parsed.map_err(|error| text.error(error.marker().line(), format!("not YAML: {}", error.info())))?;
        let line = span.start.line();
        if let Event::SequenceStart(1.., _) | Event::MappingStart(1.., _) = event {
            anchors_count += 1;
        }
        if anchors_count > ANCHORS_MAX {
            return Err(text.error(line, format!("more than {ANCHORS_MAX} anchors; write some of them out")));
        }
        match event {
            Event::Scalar(value, style, anchor, _) => {
                let start = offsets.get(span.start.index()).copied().unwrap_or(text.content.len());
                let mut scalar = scalar(text, &value, style, start);
                if anchor > 0 {
                    scalar.range = None;
                    anchors.insert(anchor, Node { line, content: Content::Scalar(scalar.clone()) });
                }
                if value.len() > VALUE_BYTES_MAX {
                    return Err(
                        text.error(line, format!("a value of over {VALUE_BYTES_MAX} bytes; is a quote missing?"))
                    );
                }
                nodes.push(Node { line, content: Content::Scalar(scalar) });
            }
            Event::Alias(anchor) => {
                let node = anchors.get(&anchor).ok_or_else(|| text.error(line, "an alias inside its own anchor"))?;
                nodes.push(Node { line, ..node.clone() });
            }
            Event::SequenceStart(..) | Event::MappingStart(..) if parents.len() == DEPTH_MAX => {
                return Err(text.error(line, "lists and maps nest too deep; is a bracket missing?"));
            }
            Event::SequenceStart(anchor, _) | Event::MappingStart(anchor, _) => {
                parents.push((std::mem::take(&mut nodes), line, anchor));
            }
            Event::SequenceEnd | Event::MappingEnd => {
                let (siblings, line, anchor) = parents.pop().unwrap_or_default();
                let children = std::mem::replace(&mut nodes, siblings).into();
                let content = if event == Event::MappingEnd { Content::Map(children) } else { Content::List(children) };
                let node = Node { line, content };
                if anchor > 0 {
                    anchors.insert(anchor, node.clone());
                }
                nodes.push(node);
            }
            _ => {}
        }
    }
    Ok(nodes)
}
