//! Reads one vertex or edge: quickly against a known template, or slowly to make a new one.
//!
//! Only [`matches`] has to be exact. It accepts a record only if the template, filled in, gives the same bytes.

use super::template::{DIRECTORY, ID, Piece, Role, SOURCE, TARGET, Template};
use super::{DEPTH_MAX, List};
use crate::json::string_length;
use crate::slots::{self, MARKS_END};

/// The strings by which records refer to each other.
#[derive(Default)]
pub struct Links<'a> {
    pub id: Option<&'a [u8]>,
    /// The parent's path, and the rest from the last slash on.
    pub path: Option<(&'a [u8], &'a [u8])>,
    pub source: Option<&'a [u8]>,
    pub target: Option<&'a [u8]>,
}

/// If `text` starts with a record of this template, pushes its numbers and returns its links and length.
#[inline]
pub fn matches<'a>(template: &Template, text: &'a [u8], values: &mut Vec<u64>) -> Option<(Links<'a>, usize)> {
    let (mut links, mut rest) = (Links::default(), text);
    for piece in &template.pieces {
        let length = match piece {
            Piece::Text(expected) => rest.starts_with(expected).then_some(expected.len())?,
            Piece::Number(slot) => slot.read(rest).inspect(|&(value, _)| values.push(value))?.1,
            Piece::Directory => links.path.insert(split_path(string(rest)?)?).0.len(),
            Piece::Source => links.source.insert(string(rest)?).len(),
            Piece::Target => links.target.insert(string(rest)?).len(),
            Piece::Id => {
                links.id = Some(string(rest)?);
                0
            }
        };
        rest = &rest[length..];
    }
    Some((links, text.len() - rest.len()))
}

/// The rest of a JSON string, unless it holds a mark or may hold a quote.
#[inline]
fn string(text: &[u8]) -> Option<&[u8]> {
    let length = text.iter().position(|&byte| byte == b'"' || byte < MARKS_END)?;
    (text[length] == b'"' && !text[..length].ends_with(b"\\")).then(|| &text[..length])
}

/// Splits a path before its last slash, which JSON may spell `\/`.
pub fn split_path(path: &[u8]) -> Option<(&[u8], &[u8])> {
    let slash = path.iter().rposition(|&byte| byte == b'/')?;
    Some(path.split_at(slash - usize::from(path[..slash].ends_with(b"\\"))))
}

/// Whether a path is too deep for the tree.
pub fn too_deep(path: &[u8]) -> bool {
    memchr::memchr_iter(b'/', path).nth(DEPTH_MAX - 2).is_some()
}

/// The role and skeleton of the record that starts `text`, and the record's length.
pub fn skeleton(list: List, text: &[u8]) -> Option<(Vec<u8>, usize)> {
    let (marks, length) = find_links(list, text)?;
    if text[..length].iter().any(|&byte| byte < MARKS_END) {
        return None;
    }
    let role = if list == List::Vertices { Role::Vertex } else { Role::FromParent };
    let (mut skeleton, mut done) = (vec![role as u8], 0);
    for Mark { mark, start, replaces } in marks {
        slots::lift(&text[done..start], &mut skeleton, &mut Vec::new());
        skeleton.push(mark);
        done = start + replaces;
    }
    slots::lift(&text[done..length], &mut skeleton, &mut Vec::new());
    Some((skeleton, length))
}

struct Mark {
    mark: u8,
    start: usize,
    replaces: usize,
}

/// Follows the quotes and brackets of `{…}`, or of `"id": {…}` as in JGF version 2, without validating the rest.
fn find_links(list: List, text: &[u8]) -> Option<(Vec<Mark>, usize)> {
    let mut marks: Vec<Mark> = Vec::new();
    // The key last seen at each level that is open.
    let mut keys: Vec<&[u8]> = Vec::new();
    let (mut at, mut last_string, mut is_value) = (0, &b""[..], false);
    loop {
        let byte = *text.get(at)?;
        at += 1;
        match byte {
            b'{' | b'[' => keys.push(b""),
            b'}' if keys.len() == 1 => return Some((marks, at)),
            b'}' | b']' => drop(keys.pop()?),
            b':' => keys.last_mut().into_iter().for_each(|key| *key = last_string),
            b'"' => {
                last_string = &text[at..at + string_length(&text[at..])?];
                let link = string(&text[at..]).filter(|_| is_value || keys.is_empty());
                if let Some((mark, replaces)) = link.and_then(|link| mark_for(list, &keys, link))
                    && marks.iter().all(|earlier| earlier.mark != mark)
                {
                    marks.push(Mark { mark, start: at, replaces });
                }
                at += last_string.len() + 1;
            }
            _ => {}
        }
        is_value = byte == b':' || (is_value && byte.is_ascii_whitespace());
    }
}

/// The mark for a string found under `keys`, and how many of its bytes the mark replaces.
fn mark_for(list: List, keys: &[&[u8]], string: &[u8]) -> Option<(u8, usize)> {
    match (list, keys) {
        (List::Vertices, [] | [b"id"]) => Some((ID, 0)),
        (List::Vertices, [.., b"paths", _]) => {
            split_path(string).filter(|(directory, _)| !too_deep(directory)).map(|(it, _)| (DIRECTORY, it.len()))
        }
        (List::Edges, [b"source"]) => Some((SOURCE, string.len())),
        (List::Edges, [b"target"]) => Some((TARGET, string.len())),
        _ => None,
    }
}

/// The comma and white space at the start of `text`, if another record follows them.
pub fn separator(text: &[u8]) -> Option<&[u8]> {
    let next = text.trim_ascii_start().strip_prefix(b",")?.trim_ascii_start();
    starts_record(next).then(|| &text[..text.len() - next.len()])
}

pub fn starts_record(text: &[u8]) -> bool {
    matches!(text.first(), Some(b'{' | b'"'))
}
