//! A config file as ADIOS2 holds it once loaded, whichever format it came from, with each part's place in the text.

use std::ops::Range;

use crate::finding::{Edit, Finding, Kind};
use crate::{Error, Result};

/// Real files hold tens of settings. The bound is for YAML's aliases, which can multiply a small file.
const SETTINGS_MAX: usize = 50_000;
/// Real names are a few words. Every finding repeats its io's name.
const NAME_BYTES_MAX: usize = 256;

/// The text of a file, and where its lines start.
pub(crate) struct Text<'a> {
    pub name: &'a str,
    pub content: &'a str,
    line_starts: Vec<usize>,
}

impl<'a> Text<'a> {
    pub fn new(name: &'a str, content: &'a str) -> Self {
        let ends = content.match_indices(['\n', '\r']).filter(|(at, _)| !content[*at..].starts_with("\r\n"));
        Self { name, content, line_starts: [0].into_iter().chain(ends.map(|(at, _)| at + 1)).collect() }
    }

    pub fn line(&self, offset: usize) -> usize {
        self.line_starts.partition_point(|start| *start <= offset)
    }

    /// The part of the line before `offset`.
    pub fn before(&self, offset: usize) -> &'a str {
        &self.content[self.line_starts[self.line(offset) - 1]..offset]
    }

    pub fn error(&self, line: usize, problem: impl std::fmt::Display) -> Error {
        // Text pasted from a web page looks right and is not.
        let pasted = self.content.find('\u{a0}').map(|at| format!(" (line {} has a no-break space)", self.line(at)));
        Error::new(format!("{}:{line}: {problem}{}", self.name, pasted.unwrap_or_default()))
    }
}

/// A key and its value. A range is missing where the text cannot be edited safely.
#[derive(Clone, Debug, Default)]
pub(crate) struct Setting {
    pub key: String,
    pub value: String,
    pub line: usize,
    pub key_range: Option<Range<usize>>,
    pub value_range: Option<Range<usize>>,
    /// Takes it out of effect, as a comment where the format allows.
    pub removal: Option<Edit>,
    /// Which of the file's io blocks holds it.
    pub block: usize,
}

impl Setting {
    pub fn rename(&self, key: &str) -> Option<Edit> {
        self.key_range.clone().map(|range| Edit::new(range, key))
    }

    pub fn rewrite(&self, value: &str) -> Option<Edit> {
        self.value_range.clone().map(|range| Edit::new(range, value))
    }
}

#[derive(Debug, Default)]
pub(crate) struct Io {
    pub name: String,
    pub line: usize,
    /// Its value is the engine's name.
    pub engine: Option<Setting>,
    pub parameters: Vec<Setting>,
    pub transport_parameters: Vec<Setting>,
}

impl Io {
    pub fn finding(&self, setting: &Setting, kind: Kind, message: impl AsRef<str>) -> Finding {
        Finding::new(&self.name, &setting.key, setting.line, kind, message)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Config {
    pub ios: Vec<Io>,
    /// Mistakes in the file's structure.
    pub findings: Vec<Finding>,
    indexes: std::collections::HashMap<String, usize>,
}

impl Config {
    /// Adds an io block. As in ADIOS2, blocks of one name merge.
    pub fn add(&mut self, mut block: Io) {
        let Some(io) = self.indexes.get(&block.name).map(|index| &mut self.ios[*index]) else {
            self.indexes.insert(block.name.clone(), self.ios.len());
            return self.ios.push(block);
        };
        let message = format!("line {} has an io of this name; the two merge, and this one wins", io.line);
        self.findings.push(Finding::new(&io.name, "(io name)", block.line, Kind::Note, message));
        io.engine = block.engine.or(io.engine.take());
        io.parameters.append(&mut block.parameters);
        io.transport_parameters.append(&mut block.transport_parameters);
    }

    pub fn io(&self, name: &str) -> Option<&Io> {
        self.indexes.get(name).map(|index| &self.ios[*index])
    }
}

/// Keeps a file within the limits.
#[derive(Default)]
pub(crate) struct Budget {
    settings_count: usize,
}

impl Budget {
    /// Counts one key or element against the limits.
    pub fn count(&mut self, text: &Text, line: usize, name: &str) -> Result<()> {
        self.settings_count += 1;
        if self.settings_count > SETTINGS_MAX {
            return Err(text.error(line, format!("more than {SETTINGS_MAX} settings; is this the right file?")));
        }
        if name.len() > NAME_BYTES_MAX {
            return Err(text.error(line, format!("a name of over {NAME_BYTES_MAX} bytes; is a quote missing?")));
        }
        Ok(())
    }
}
