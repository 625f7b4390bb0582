//! The `--config-file`: YAML whose keys are nested at the dots of the table's.
//!
//! It is read as events rather than as a tree, which keeps each value's line and its exact text.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use saphyr_parser::{Event, Parser, ScalarStyle, StrInput};

use crate::error::{Error, Result, nearest, quoted, unknown};
use crate::resolve::Source;
use crate::spec::{Spec, Written};

/// A file with every option and a comment on each is under 20 KiB.
const FILE_BYTES_MAX: u64 = 1 << 20;
/// gcsfuse's deepest keys have three levels.
pub(crate) const KEY_LEVELS_MAX: usize = 3;

pub(crate) fn read(path: &Path) -> Result<Vec<Written>> {
    let name = path.to_string_lossy();
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes))
        .map_err(|error| Error::new(&name, format!("cannot read the config file: {error}")))?;
    if bytes.len() as u64 > FILE_BYTES_MAX {
        return Err(Error::new(&name, "a config file may hold 1 MiB at most; is this the right file?"));
    }
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let mut reader = Reader {
        name: &name,
        parser: Parser::new_from_str(&text),
        line: 1,
        anchors: HashMap::new(),
        values: Vec::new(),
    };
    // The parser would take a NUL for the end of the file.
    if let Some(line) = text.lines().position(|line| line.contains('\0')) {
        reader.line = line + 1;
        return Err(reader.error("this is not text; save the file as UTF-8"));
    }
    reader.stream()?;
    Ok(reader.values)
}

#[derive(Clone)]
struct Scalar {
    text: String,
    bare: bool,
}

impl Scalar {
    fn is_null(&self) -> bool {
        self.bare && matches!(self.text.as_str(), "" | "~" | "null" | "Null" | "NULL")
    }
}

enum Node {
    Scalar(Scalar),
    Mapping,
    Sequence,
    /// Of the mapping, sequence or file.
    End,
}

struct Reader<'text> {
    name: &'text str,
    parser: Parser<'text, StrInput<'text>>,
    line: usize,
    anchors: HashMap<usize, Scalar>,
    values: Vec<Written>,
}

impl Reader<'_> {
    fn place(&self) -> String {
        format!("{}:{}", self.name, self.line)
    }

    fn error(&self, problem: impl ToString) -> Error {
        Error::new(&self.place(), problem)
    }

    fn next(&mut self) -> Result<Node> {
        while let Some(parsed) = self.parser.next_event() {
            let (event, span) = parsed.map_err(|error| {
                self.line = error.marker().line();
                self.error(format!("this is not YAML: {}", error.info()))
            })?;
            self.line = span.start.line();
            return Ok(match event {
                Event::Scalar(text, style, anchor, tag) => {
                    let scalar = Scalar { text: text.into(), bare: style == ScalarStyle::Plain && tag.is_none() };
                    self.anchors.insert(anchor, scalar.clone());
                    Node::Scalar(scalar)
                }
                Event::Alias(anchor) => match self.anchors.get(&anchor) {
                    // No one value is longer than a path, and repeats of a longer one could fill memory.
                    Some(scalar) if scalar.text.len() <= 4096 => Node::Scalar(scalar.clone()),
                    _ => return Err(self.error("an alias may stand only for one short value; write this out")),
                },
                Event::MappingStart(..) => Node::Mapping,
                Event::SequenceStart(..) => Node::Sequence,
                Event::MappingEnd | Event::SequenceEnd | Event::StreamEnd => Node::End,
                Event::Nothing | Event::StreamStart | Event::DocumentStart(_) | Event::DocumentEnd => continue,
            });
        }
        Ok(Node::End)
    }

    fn stream(&mut self) -> Result<()> {
        let mut seen_document = false;
        loop {
            match self.next()? {
                Node::End => return Ok(()),
                Node::Scalar(scalar) if scalar.is_null() => {}
                Node::Mapping if seen_document => return Err(self.error("a second document; remove the '---' above")),
                Node::Mapping => {
                    seen_document = true;
                    self.mapping("")?;
                }
                _ => return Err(self.error("expected lines of 'key: value', with a plain space after the colon")),
            }
        }
    }

    /// Only known sections are entered, which bounds the depth.
    fn mapping(&mut self, prefix: &str) -> Result<()> {
        loop {
            let name = match self.next()? {
                Node::End => return Ok(()),
                Node::Scalar(name) => name.text,
                _ => return Err(self.error("a key must be a name")),
            };
            let key = format!("{prefix}{}", name.to_ascii_lowercase());
            let section = format!("{key}.");
            if let Some(spec) = Spec::by_key(&key) {
                self.option(spec)?;
            } else if Spec::known().any(|spec| spec.key.starts_with(&section)) {
                match self.next()? {
                    Node::Mapping => self.mapping(&section)?,
                    Node::Scalar(scalar) if scalar.is_null() => {}
                    _ => {
                        return Err(self.error(format!(
                            "'{key}' is a section; put lines of 'key: value' under it, with plain spaces"
                        )));
                    }
                }
            } else {
                return Err(self.error(unknown("key", &format!("{prefix}{name}"), nearest_key(&key, &name))));
            }
        }
    }

    fn option(&mut self, spec: &'static Spec) -> Result<()> {
        let place = format!("{}: {}", self.place(), spec.key);
        let mut scalars = Vec::new();
        match self.next()? {
            Node::Scalar(scalar) => scalars.push(scalar),
            Node::Sequence if spec.is_list() => loop {
                match self.next()? {
                    Node::Scalar(scalar) => scalars.push(scalar),
                    Node::End => break,
                    _ => return Err(Error::new(&place, "each item must be one option")),
                }
            },
            _ => return Err(Error::new(&place, "expected one value, not a list or a section")),
        }
        for scalar in scalars.into_iter().filter(|scalar| !scalar.is_null()) {
            let text = value_text(spec, scalar).map_err(|problem| Error::new(&place, problem))?;
            self.values.push(Written { spec, text: text.into(), source: Source::File, place: place.clone() });
        }
        Ok(())
    }
}

/// A key is often the flag's name, or the right name in the wrong section.
fn nearest_key(key: &str, name: &str) -> Option<&'static str> {
    let leaf = |spec: &Spec| spec.key.rsplit('.').next().unwrap_or_default();
    let with_keys = || Spec::known().filter(|spec| !spec.key.is_empty());
    let misplaced = with_keys().find(|spec| [spec.flag, leaf(spec)].contains(&name)).map(|spec| spec.key);
    let keys = with_keys().flat_map(|spec| {
        let section = spec.key.split('.').next().unwrap_or_default();
        [(spec.key, spec.key), (spec.flag, spec.key), (section, section)]
    });
    misplaced.or_else(|| nearest(key, keys))
}

fn value_text(spec: &Spec, Scalar { text, bare }: Scalar) -> std::result::Result<String, String> {
    if text.contains(char::REPLACEMENT_CHARACTER) {
        return Err(format!("{} is not UTF-8; save the file as UTF-8", quoted(&text)));
    }
    // To gcsfuse a bare 420 is decimal, which is 0644; to most people it is octal. Take the only valid reading.
    if spec.is_mode()
        && bare
        && !text.starts_with('0')
        && let Ok(decimal @ 8..=0o777) = text.parse::<u32>()
    {
        return match text.contains(['8', '9']) {
            true => Ok(format!("{decimal:o}")),
            false => {
                Err(format!("{text} could be octal or, as gcsfuse reads it, decimal; write 0{text} or 0{decimal:o}"))
            }
        };
    }
    Ok(text)
}
