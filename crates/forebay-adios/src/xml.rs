//! The XML format, read as leniently as ADIOS2's parser reads it: `--` in a comment and a bare `&` both pass.

use std::collections::HashSet;
use std::ops::Range;

use quick_xml::events::{BytesStart, Event};
use quick_xml::{Reader, XmlVersion};

use crate::Result;
use crate::config::{Budget, Config, Io, Setting, Text};
use crate::finding::{Edit, Finding, Kind, nearest};

/// The format itself is five deep.
const DEPTH_MAX: usize = 64;
/// No element of the format has more than two.
const ATTRIBUTES_MAX: usize = 16;

#[derive(Default)]
struct Element {
    name: String,
    line: usize,
    range: Range<usize>,
    /// Of its start tag.
    tag_end: usize,
    /// Missing for `<a/>`.
    end_tag_start: Option<usize>,
    attributes: Vec<Setting>,
    children: Vec<Element>,
}

impl Element {
    fn attribute(&self, name: &str) -> Option<&Setting> {
        self.attributes.iter().find(|attribute| attribute.key == name)
    }

    fn value(&self, name: &str) -> &str {
        self.attribute(name).map_or("", |attribute| &attribute.value)
    }

    fn named(&self, name: &'static str) -> impl Iterator<Item = &Element> {
        self.children.iter().filter(move |child| child.name == name)
    }

    fn rename(&self, name: &str) -> impl Iterator<Item = Edit> {
        let starts = [Some(self.range.start + 1), self.end_tag_start.map(|start| start + 2)];
        starts.into_iter().flatten().map(move |start| Edit::new(start..start + self.name.len(), name))
    }

    fn finding(&self, io: &str, kind: Kind, message: impl AsRef<str>) -> Finding {
        let key = self.attribute("key").map_or_else(|| format!("<{}>", self.name), |key| key.value.clone());
        Finding::new(io, &key, self.line, kind, message)
    }
}

/// Where a slice that the parser borrowed from the text lies in it.
fn range_of(text: &Text, part: &str) -> Option<Range<usize>> {
    let start = part.as_ptr().addr().checked_sub(text.content.as_ptr().addr())?;
    (start + part.len() <= text.content.len()).then_some(start..start + part.len())
}

fn element(text: &Text, tag: &BytesStart, range: Range<usize>, budget: &mut Budget) -> Result<Element> {
    let line = text.line(range.start);
    let mut attributes = Vec::new();
    for attribute in tag.attributes().with_checks(false) {
        let malformed = || text.error(line, "not XML: write each attribute as name=\"value\", with straight quotes");
        let attribute = attribute.map_err(|_| malformed())?;
        if attribute.key.0.contains(|c: char| c.is_ascii() && !c.is_alphanumeric() && !"_:.-".contains(c)) {
            return Err(malformed());
        }
        if attributes.len() == ATTRIBUTES_MAX {
            return Err(
                text.error(line, format!("over {ATTRIBUTES_MAX} attributes; give each key a <parameter> of its own"))
            );
        }
        attributes.push(Setting {
            key: attribute.key.0.into(),
            value: attribute.normalized_value(XmlVersion::Implicit1_0).unwrap_or(attribute.value.clone()).into(),
            line,
            key_range: range_of(text, attribute.key.0),
            value_range: range_of(text, &attribute.value),
            ..Setting::default()
        });
    }
    let name = tag.name().0.to_string();
    if !name.starts_with(|c: char| c.is_alphabetic() || c == '_') {
        return Err(text.error(line, "not XML: a name must follow '<' at once"));
    }
    let element = Element { name, line, tag_end: range.end, range, attributes, ..Element::default() };
    budget.count(text, line, element.value("name"))?;
    Ok(element)
}

/// The file's top-level elements, as the children of a nameless one.
fn tree(text: &Text) -> Result<Element> {
    let mut reader = Reader::from_str(text.content);
    reader.config_mut().allow_dangling_amp = true;
    let mut parents = Vec::new();
    let mut current = Element::default();
    let mut budget = Budget::default();
    loop {
        let start = reader.buffer_position() as usize;
        let event = reader.read_event();
        let event = event
            .map_err(|error| text.error(text.line(reader.error_position() as usize), format!("not XML: {error}")))?;
        let range = start..reader.buffer_position() as usize;
        match event {
            Event::Empty(tag) => current.children.push(element(text, &tag, range, &mut budget)?),
            Event::Start(_) if parents.len() == DEPTH_MAX => {
                return Err(text.error(text.line(start), "elements nest too deep; is a closing tag missing?"));
            }
            Event::Start(tag) => {
                parents.push(std::mem::replace(&mut current, element(text, &tag, range, &mut budget)?))
            }
            Event::End(_) => {
                // The reader has matched it with a start tag.
                let child = std::mem::replace(&mut current, parents.pop().unwrap_or_default());
                current.children.push(Element {
                    range: child.range.start..range.end,
                    end_tag_start: Some(start),
                    ..child
                });
            }
            Event::Eof if !parents.is_empty() => {
                return Err(text.error(current.line, format!("<{0}> is never closed; add </{0}>", current.name)));
            }
            Event::Eof if current.children.is_empty() => {
                return Err(text.error(1, "no XML element here; an ADIOS2 config starts with <adios-config>"));
            }
            Event::Eof => return Ok(current),
            _ => {}
        }
    }
}

/// The children and the attributes that ADIOS2 looks for in an element.
fn schema(element: &str) -> (&'static [&'static str], &'static [&'static str]) {
    match element {
        "" => (&["adios-config"], &[]),
        "adios-config" => (&["io", "operator"], &[]),
        "io" => (&["engine", "transport", "variable"], &["name"]),
        "engine" | "transport" => (&["parameter"], &["type"]),
        "variable" => (&["operation"], &["name"]),
        "operator" => (&["parameter"], &["name", "type"]),
        "operation" => (&["parameter"], &["operator", "type"]),
        _ => (&[], &["key", "value"]),
    }
}

pub(crate) fn read(text: &Text) -> Result<Config> {
    let document = tree(text)?;
    let mut loader = Loader { text, config: Config::default() };
    loader.check_names("", &document);
    let mut roots = document.named("adios-config");
    if let Some(root) = roots.next() {
        let operators = root.named("operator").map(|operator| operator.value("name")).collect();
        for (block, io) in root.named("io").enumerate() {
            loader.io(io, block, &operators);
        }
    }
    let message = "only the first <adios-config> is read; move its content there";
    loader.config.findings.extend(roots.map(|root| root.finding("", Kind::Ignored, message)));
    Ok(loader.config)
}

struct Loader<'a> {
    text: &'a Text<'a>,
    config: Config,
}

impl Loader<'_> {
    /// Reports the elements and attributes that ADIOS2 never looks for.
    fn check_names(&mut self, io: &str, parent: &Element) {
        let (expected, _) = schema(&parent.name);
        for child in &parent.children {
            if expected.contains(&child.name.as_str()) {
                let io = if child.name == "io" { child.value("name") } else { io };
                self.check_attributes(io, child);
                self.check_names(io, child);
            } else if (parent.name.as_str(), child.name.as_str()) != ("io", "parameter") {
                let is_root = parent.name.is_empty() && child.named("io").next().is_some();
                let meant = nearest(&child.name, expected.iter().copied()).or(is_root.then_some("adios-config"));
                let advice = match (meant, expected) {
                    (Some(name), _) => format!("write <{name}>"),
                    (None, []) => "move it out of <parameter>".into(),
                    (None, _) => format!("ADIOS2 reads only <{}> at this level", expected.join(">, <")),
                };
                let finding = child.finding(io, Kind::Ignored, format!("skipped with all that it holds; {advice}"));
                self.config.findings.push(finding.mended_by(meant.into_iter().flat_map(|name| child.rename(name))));
            }
        }
    }

    fn check_attributes(&mut self, io: &str, element: &Element) {
        let (_, expected) = schema(&element.name);
        if expected.is_empty() {
            return;
        }
        let mut missing: Vec<_> = expected.iter().copied().filter(|name| element.attribute(name).is_none()).collect();
        if element.name == "operation" && missing.len() == 1 {
            missing.clear();
        }
        let strays: Vec<_> =
            element.attributes.iter().filter(|stray| !expected.contains(&stray.key.as_str())).collect();
        for stray in &strays {
            let stands_in = ["name", "id", "val"].contains(&stray.key.as_str()) && missing.len() == 1;
            let meant = nearest(&stray.key, missing.iter().copied()).or_else(|| stands_in.then(|| missing[0]));
            let advice = match meant {
                Some(name) => format!("write {name}="),
                None => format!("<{}> takes only {}=", element.name, expected.join("= and ")),
            };
            let key = if meant == Some("key") { &stray.value } else { &stray.key };
            let finding =
                Finding::new(io, key, element.line, Kind::Ignored, format!("{}= is not read; {advice}", stray.key));
            self.config.findings.push(finding.mended_by(meant.and_then(|name| stray.rename(name))));
        }
        // An engine with no type is the default one, and `operations` sees to the other.
        if let Some(name) = missing.first()
            && strays.is_empty()
            && !["engine", "operation"].contains(&element.name.as_str())
        {
            let message = format!("<{}> has no {name}=, which is read as empty; add it", element.name);
            self.config.findings.push(element.finding(io, Kind::Misread, message));
        }
    }

    fn io(&mut self, element: &Element, block: usize, operators: &HashSet<&str>) {
        let name = element.value("name");
        let mut io = Io { name: name.into(), line: element.line, ..Io::default() };
        let mut engines = element.named("engine");
        if let Some(engine) = engines.next() {
            io.engine = Some(engine.attribute("type").cloned().unwrap_or_default());
            io.parameters = self.parameters(engine, block);
        }
        let problem = "an io has one <engine>; remove the others";
        self.config.findings.extend(engines.map(|engine| Finding::on_loading(name, "<engine>", engine.line, problem)));
        io.transport_parameters = element.named("transport").flat_map(|each| self.parameters(each, block)).collect();
        self.stray_parameters(element);
        self.operations(element, operators);
        self.config.add(io);
    }

    fn parameters(&self, parent: &Element, block: usize) -> Vec<Setting> {
        let setting = |element: &Element| {
            let (key, value) = (element.attribute("key")?, element.attribute("value")?);
            let source = &self.text.content[element.range.clone()];
            // Twice, for runs of three or more.
            let comment = format!("<!-- {} -->", source.replace("--", "- -").replace("--", "- -"));
            Some(Setting {
                key: key.value.clone(),
                key_range: key.value_range.clone(),
                removal: Some(Edit::new(element.range.clone(), comment)),
                block,
                ..value.clone()
            })
        };
        parent.named("parameter").filter_map(setting).collect()
    }

    /// Parameters directly inside `<io>`. One edit moves them all, since it may have to open or make the engine.
    fn stray_parameters(&mut self, io: &Element) {
        let (name, content) = (io.value("name"), self.text.content);
        let Some(first) = io.named("parameter").next() else { return };
        let indent = self.text.before(first.range.start);
        let newline = if content[io.range.clone()].contains("\r\n") { "\r\n" } else { "\n" };
        let (step, gap) = match indent.len() <= 80 && indent.trim().is_empty() {
            true => ("  ", format!("{newline}{indent}")),
            false => ("", String::new()),
        };
        let moved: String =
            io.named("parameter").map(|each| format!("{step}{}{gap}", &content[each.range.clone()])).collect();
        let mut edits: Vec<_> = io.named("parameter").map(|each| Edit::new(each.range.clone(), "")).collect();
        let has_engine_elsewhere = self.config.io(name).is_some()
            || io.children.iter().any(|child| nearest(&child.name, ["engine"]).is_some());
        match io.named("engine").next() {
            Some(Element { end_tag_start: Some(at), .. }) => edits.push(Edit::new(*at..*at, moved)),
            Some(Element { tag_end, .. }) => {
                edits.push(Edit::new(tag_end - 2..*tag_end, format!(">{gap}{moved}</engine>")))
            }
            None if has_engine_elsewhere => edits.clear(),
            None => edits[0].text = format!("<engine>{gap}{moved}</engine>"),
        }
        for stray in io.named("parameter") {
            let finding = stray.finding(name, Kind::Ignored, "a parameter outside <engine> is dropped; move it inside");
            self.config.findings.push(finding.mended_by(edits.drain(..)));
        }
    }

    fn operations(&mut self, io: &Element, operators: &HashSet<&str>) {
        for operation in io.named("variable").flat_map(|variable| variable.named("operation")) {
            let problem = match (operation.attribute("operator"), operation.attribute("type")) {
                (Some(_), Some(_)) | (None, None) => "give either operator= or type=".into(),
                (Some(operator), None) if !operators.contains(operator.value.as_str()) => {
                    format!("no <operator> is named '{}'; define one, or use type=", operator.value)
                }
                _ => continue,
            };
            self.config.findings.push(Finding::on_loading(io.value("name"), "<operation>", operation.line, &problem));
        }
    }
}
