//! Cuts a stream of text into graphs and the document around them.

use std::io::BufRead;

use indexmap::IndexSet;

use super::record::{self, Links};
use super::template::{Strings, Templates};
use super::{CELLS_MAX, List};
use crate::error::Result;
use crate::slots::{MARKS_END, Slot};
use crate::stream::Input;

/// A longer record is left in the document.
const RECORD_LENGTH_MAX: usize = 32 << 10;
/// The longest text from `"nodes"` or `"edges"` to the first record.
const OPENING_LENGTH_MAX: usize = 256;
/// A frame ends when its document and templates reach this many bytes.
const TEXT_BYTES_MAX: usize = 8 << 20;
/// A frame ends when its distinct names and non-numeric ids reach this many bytes.
const NAME_BYTES_MAX: usize = 64 << 20;
/// A frame ends after this many lists that break off, since each may cost a look at a whole record's length.
const BROKEN_LISTS_MAX: usize = 64;
/// How many templates are tried on a record before its skeleton is worked out.
const RECENT_MAX: usize = 12;

/// The id of a vertex: a plain decimal below 2^31 is itself, and other text is [`Id::TEXT`] plus its index in `names`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(pub u32);

impl Id {
    pub const NONE: Self = Self(u32::MAX);
    const TEXT: u32 = 1 << 31;

    pub fn text(self) -> Option<u32> {
        (self != Self::NONE && self.0 >= Self::TEXT).then(|| self.0 - Self::TEXT)
    }
}

/// A path: a name under a directory.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Path {
    /// One more than its index in `directories`, or 0 at the top.
    pub directory: u32,
    pub name: u32,
}

pub struct Vertex {
    pub template: u32,
    pub values: u32,
    pub id: Id,
    pub path: Option<Path>,
}

pub struct Edge {
    pub template: u32,
    pub values: u32,
    pub source: Id,
    pub target: Id,
}

/// A graph as the file lists it.
#[derive(Default)]
pub struct Scanned {
    pub vertices: Vec<Vertex>,
    pub edges: Vec<Edge>,
    pub values: Vec<u64>,
    pub names: Strings,
    /// Every path that another lies under.
    pub directories: IndexSet<Path, foldhash::fast::RandomState>,
    last_directory: (Vec<u8>, u32),
    /// At least half of the records and numbers that the tree will have.
    cells: usize,
}

impl Scanned {
    /// Whether most vertices have nothing to do with the one listed before them.
    pub fn is_shuffled(&self) -> bool {
        let directory = |vertex: &Vertex| vertex.path.map(|path| path.directory);
        let strangers =
            |pair: &&[Vertex]| pair[0].id.0.abs_diff(pair[1].id.0) > 1 && directory(&pair[0]) != directory(&pair[1]);
        self.vertices.windows(2).filter(strangers).count() > self.vertices.len() / 4 * 3
    }
    fn add(&mut self, list: List, template: u32, values: usize, links: Links) {
        self.cells += 3 + self.values.len() - values;
        let values = values as u32;
        if list == List::Vertices {
            let id = self.id(links.id);
            let path = links.path.map(|(directory, name)| {
                if directory != self.last_directory.0 {
                    self.last_directory = (directory.to_vec(), self.directory(directory));
                }
                Path { directory: self.last_directory.1, name: self.names.intern(name) }
            });
            self.vertices.push(Vertex { template, values, id, path });
        } else {
            let (source, target) = (self.id(links.source), self.id(links.target));
            self.edges.push(Edge { template, values, source, target });
        }
    }

    #[inline]
    fn id(&mut self, text: Option<&[u8]>) -> Id {
        let Some(text) = text else { return Id::NONE };
        match Slot::Decimal.read(text) {
            Some((number, length)) if length == text.len() && number < u64::from(Id::TEXT) => Id(number as u32),
            _ => Id(Id::TEXT + self.names.intern(text)),
        }
    }

    fn directory(&mut self, text: &[u8]) -> u32 {
        if text.is_empty() {
            return 0;
        }
        let (above, name) = record::split_path(text).unwrap_or((b"", text));
        let path = Path { directory: self.directory(above), name: self.names.intern(name) };
        let (index, is_new) = self.directories.insert_full(path);
        self.cells += usize::from(is_new) * name.len();
        index as u32 + 1
    }
}

pub struct Scanner<'a, 'b> {
    input: &'a mut Input<'b>,
    /// The text outside the lists, with a mark where each list was.
    pub document: Vec<u8>,
    pub templates: Templates,
    /// The templates of each list, latest used first.
    recent: [Vec<u32>; 2],
    /// A list that has been found and marked, but not read.
    found: Option<List>,
    /// How long the names of the graphs already returned were.
    name_bytes: usize,
    broken_lists: usize,
    stopped: bool,
}

impl<'a, 'b> Scanner<'a, 'b> {
    pub fn new(input: &'a mut Input<'b>) -> Self {
        let (document, templates, recent) = Default::default();
        Self { input, document, templates, recent, found: None, name_bytes: 0, broken_lists: 0, stopped: false }
    }

    /// Reads a list, and the next one too if it is of the other kind.
    pub fn next_graph(&mut self) -> Result<Option<Scanned>> {
        let Some(first) = self.next_list()? else { return Ok(None) };
        let mut graph = Scanned::default();
        self.read_list(first, &mut graph)?;
        match self.next_list()? {
            Some(second) if second != first => self.read_list(second, &mut graph)?,
            next => self.found = next,
        }
        self.name_bytes += graph.names.bytes;
        Ok(Some(graph))
    }

    /// Copies text to the document, up to the first record of a list.
    fn next_list(&mut self) -> Result<Option<List>> {
        while self.found.is_none() && !self.stopped && self.text_bytes() < TEXT_BYTES_MAX {
            let text = self.input.peek(OPENING_LENGTH_MAX)?;
            let opening = opening(text);
            let length = match opening {
                Some((_, length)) => length,
                None if text.first().is_none_or(|&byte| byte < MARKS_END) => break,
                None => 1 + text[1..].iter().take_while(|&&byte| byte != b'"' && byte >= MARKS_END).count(),
            };
            self.document.extend_from_slice(&text[..length]);
            self.input.consume(length);
            self.found = opening.map(|(list, _)| list);
            self.document.extend(self.found.map(|list| list as u8));
        }
        Ok(self.found.take())
    }

    fn text_bytes(&self) -> usize {
        self.document.len() + self.templates.texts.bytes
    }

    fn read_list(&mut self, list: List, graph: &mut Scanned) -> Result<()> {
        let recent = &mut self.recent[list as usize - 1];
        // The separator that the previous record is followed by. It is consumed only if a record comes after it.
        let mut pending = 0;
        loop {
            self.stopped |= self.broken_lists >= BROKEN_LISTS_MAX
                || self.document.len() + self.templates.texts.bytes >= TEXT_BYTES_MAX
                || self.name_bytes + graph.names.bytes >= NAME_BYTES_MAX
                || graph.cells + graph.names.bytes >= CELLS_MAX / 2 - RECORD_LENGTH_MAX * 4;
            let (separator_before, text) = self.input.peek(pending + RECORD_LENGTH_MAX)?.split_at(pending);
            let start = graph.values.len();
            let mut attempt = |template| {
                graph.values.truncate(start);
                record::matches(template, text, &mut graph.values)
                    .filter(|(links, _)| !links.path.is_some_and(|(directory, _)| record::too_deep(directory)))
            };
            let known = recent.iter().enumerate().find_map(|(age, &id)| {
                let template = &self.templates[id];
                let (links, length) = attempt(template)?;
                let continues = text[length..].strip_prefix(&*template.separator).is_some_and(record::starts_record);
                (continues && !template.separator.is_empty()).then_some((age, links, length))
            });

            let (id, links, length, is_last) = if let Some((age, links, length)) = known {
                recent[..=age].rotate_right(1);
                (recent[0], links, length, false)
            } else {
                let Some((mut skeleton, length)) = record::skeleton(list, text) else { break };
                // The last record borrows the separator before it, so as to share a template with the others.
                let separator = record::separator(&text[length..]);
                skeleton.extend(separator.unwrap_or(separator_before));
                let id = self.templates.intern(&skeleton);
                graph.values.truncate(start);
                let Some((links, length)) = record::matches(&self.templates[id], text, &mut graph.values) else {
                    break;
                };
                recent.retain(|&other| other != id);
                recent.insert(0, id);
                recent.truncate(RECENT_MAX);
                (id, links, length, separator.is_none())
            };
            graph.add(list, id, start, links);
            self.input.consume(pending + length);
            if is_last || self.stopped {
                return Ok(());
            }
            pending = self.templates[id].separator.len();
        }
        self.broken_lists += 1;
        Ok(())
    }
}

/// If `text` starts as `"nodes": [` or the like and a record follows, the list and the length up to that record.
fn opening(text: &[u8]) -> Option<(List, usize)> {
    let (list, rest) = match text.split_first_chunk()? {
        (b"\"nodes\"", rest) => (List::Vertices, rest),
        (b"\"edges\"", rest) => (List::Edges, rest),
        _ => return None,
    };
    let (bracket, rest) = rest.trim_ascii_start().strip_prefix(b":")?.trim_ascii_start().split_first()?;
    let rest = rest.trim_ascii_start();
    let opens = matches!((bracket, rest.first()?, list), (b'[', b'{', _) | (b'{', b'"', List::Vertices));
    opens.then(|| (list, text.len() - rest.len()))
}

/// Whether `text` has a list of vertices or edges.
pub fn has_lists(text: &[u8]) -> bool {
    memchr::memchr_iter(b'"', text).any(|at| opening(&text[at..text.len().min(at + OPENING_LENGTH_MAX)]).is_some())
}
