//! A config file: reading, checking and mending it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::config::{Config, Text};
use crate::engine::Version;
use crate::finding::{Edit, Finding, Kind};
use crate::{Error, Result, check, xml, yaml};

/// Real configs are a few KiB, and `lfs df` prints about 100 bytes for each OST.
const FILE_BYTES_MAX: u64 = 4 << 20;
/// One mend can bring another fault to light: root, io, engine, parameter, key, value. The rest is margin.
const FIX_PASSES_MAX: usize = 20;

pub(crate) fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes))
        .map_err(|error| Error::new(format!("{}: cannot read it: {error}", path.display())))?;
    if bytes.len() as u64 > FILE_BYTES_MAX {
        return Err(Error::new(format!("{}: more than 4 MiB; is this the right file?", path.display())));
    }
    Ok(bytes)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Xml,
    Yaml,
}

impl Format {
    /// As ADIOS2 tells them apart.
    fn of(name: &str) -> Option<Self> {
        match name.rsplit_once('.')?.1 {
            "xml" => Some(Self::Xml),
            "yaml" | "yml" => Some(Self::Yaml),
            _ => None,
        }
    }
}

/// An ADIOS2 runtime config, in XML or YAML.
#[derive(Clone, Debug)]
pub struct ConfigFile {
    pub(crate) name: String,
    pub(crate) format: Format,
    text: String,
    /// Some bytes were not text, so `text` is not the whole file.
    is_lossy: bool,
}

impl ConfigFile {
    /// Reads a file of at most 4 MiB.
    pub fn read(path: &Path) -> Result<Self> {
        Ok(Self::new(&path.to_string_lossy(), &read_bytes(path)?))
    }

    /// The name's ending gives the format, as it does to ADIOS2; failing that, the first character does.
    pub fn new(name: &str, bytes: &[u8]) -> Self {
        let (text, _, is_lossy) = encoding_rs::UTF_8.decode(bytes);
        let by_content = if text.trim_start().starts_with('<') { Format::Xml } else { Format::Yaml };
        Self { name: name.into(), format: Format::of(name).unwrap_or(by_content), text: text.into(), is_lossy }
    }

    /// The file's content.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// What this version of ADIOS2 will not do as written, in the order of the lines.
    pub fn check(&self, version: Version) -> Result<Vec<Finding>> {
        Ok(self.name_finding().into_iter().chain(self.check_content(version)?).collect())
    }

    /// The same as [`Self::check`], leaving the file's name aside.
    pub fn check_content(&self, version: Version) -> Result<Vec<Finding>> {
        let Config { ios, mut findings, .. } = self.load()?;
        if ios.is_empty() && findings.is_empty() {
            findings.push(Finding::new("", "(file)", 1, Kind::Note, "it defines no io, so it changes nothing"));
        }
        findings.extend(ios.iter().flat_map(|io| check::check(io, version)));
        findings.sort_by_key(|finding| finding.line);
        Ok(findings)
    }

    /// The fault in the file's name, if ADIOS2 would skip the file for it.
    pub fn name_finding(&self) -> Option<Finding> {
        let ending = if self.format == Format::Xml { ".xml" } else { ".yaml" };
        let message = format!("ADIOS2 skips a file of this name in silence; rename it to end in lower-case {ending}");
        Format::of(&self.name).is_none().then(|| Finding::new("", "(file name)", 1, Kind::Ignored, message))
    }

    /// The file with each fault mended whose intent is clear. Comments and layout stay as they are.
    pub fn fix(&self, version: Version) -> Result<Self> {
        self.load()?;
        if self.is_lossy {
            let line = self.text.lines().position(|line| line.contains(char::REPLACEMENT_CHARACTER)).unwrap_or(0) + 1;
            return Err(Text::new(&self.name, "").error(line, "mending would garble this line; save the file as UTF-8"));
        }
        let mut file = self.clone();
        for _ in 0..FIX_PASSES_MAX {
            let Some(mended) = file.mend_once(version)? else { break };
            file = mended;
        }
        Ok(file)
    }

    /// Mends the structure first and removes last: a key that looks foreign may belong to the engine that was meant.
    fn mend_once(&self, version: Version) -> Result<Option<Self>> {
        let Config { ios, findings: structure, .. } = self.load()?;
        let (removals, rewrites) = ios.iter().flat_map(|io| check::check(io, version)).partition(|each| each.removes);
        let stage =
            [structure, rewrites, removals].into_iter().find(|stage| stage.iter().any(|each| !each.edits.is_empty()));
        let mended = stage.map(|findings| Self { text: apply(&self.text, &findings), ..self.clone() });
        // A layout that our edits would break is left to the user.
        Ok(mended.filter(|mended| mended.load().is_ok()))
    }

    pub(crate) fn load(&self) -> Result<Config> {
        let text = Text::new(&self.name, &self.text);
        // The parsers would drop a second byte-order mark, and take a NUL for the end.
        if let Some(offset) = self.text.find('\0').or(self.text.starts_with('\u{feff}').then_some(0)) {
            return Err(text.error(text.line(offset), "this is not plain text; save the file as UTF-8"));
        }
        match self.format {
            Format::Xml => xml::read(&text),
            Format::Yaml => yaml::read(&text),
        }
    }
}

/// Makes each finding's edits, unless they touch an earlier one's. Those wait for the next pass.
fn apply(text: &str, findings: &[Finding]) -> String {
    let mut chosen = BTreeMap::<usize, &Edit>::new();
    for finding in findings {
        let collides = |edit: &Edit| {
            let before = chosen.range(..edit.range.end.max(edit.range.start + 1)).next_back();
            before.is_some_and(|(start, other)| other.range.end > edit.range.start || *start == edit.range.start)
        };
        if !finding.edits.iter().any(collides) {
            chosen.extend(finding.edits.iter().map(|edit| (edit.range.start, edit)));
        }
    }
    let (mut mended, mut copied) = (String::new(), 0);
    for edit in chosen.values() {
        mended += &text[copied..edit.range.start];
        mended += &edit.text;
        copied = edit.range.end;
    }
    mended + &text[copied..]
}
