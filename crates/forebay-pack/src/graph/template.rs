//! The text that records share: a skeleton with slots for numbers, and marks for what the tree already knows.

use std::ops::{Deref, Index, Range};

use indexmap::IndexSet;

use crate::slots::{self, Slot, Token};

/// Stands for the parent's path. The vertex's own name follows, up to the next quote.
pub const DIRECTORY: u8 = 4;
/// Stands for nothing. The vertex's id follows, up to the next quote.
pub const ID: u8 = 5;
/// Stands for the id of an edge's source.
pub const SOURCE: u8 = 6;
/// Stands for the id of an edge's target.
pub const TARGET: u8 = 7;

/// What a template's records are. The value is the template's first byte.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum Role {
    Vertex = b'v',
    /// A vertex that a path or an edge names, but the file does not list.
    Implied = b'p',
    /// An edge to the vertex that it hangs under, from that vertex's parent.
    FromParent = b'd',
    ToParent = b'u',
    /// An edge to the vertex that it hangs under, from the one whose place in the list is its first number.
    FromOther = b'i',
    ToOther = b'o',
}

impl Role {
    const ALL: [Self; 6] =
        [Self::Vertex, Self::Implied, Self::FromParent, Self::ToParent, Self::FromOther, Self::ToOther];

    pub fn is_edge(self) -> bool {
        !matches!(self, Self::Vertex | Self::Implied)
    }

    pub fn names_other(self) -> bool {
        matches!(self, Self::FromOther | Self::ToOther)
    }
}

/// Fixed text. Most is short, and copying a constant length and cutting it back is much faster than `memcpy`.
pub struct Literal {
    start: [u8; 32],
    text: Box<[u8]>,
}

impl Literal {
    pub fn new(text: &[u8]) -> Self {
        Self { start: std::array::from_fn(|index| text.get(index).copied().unwrap_or(0)), text: text.into() }
    }

    #[inline]
    pub fn append_to(&self, out: &mut Vec<u8>) {
        if self.text.len() > self.start.len() {
            return out.extend_from_slice(&self.text);
        }
        let end = out.len() + self.text.len();
        out.extend_from_slice(&self.start);
        out.truncate(end);
    }
}

impl Deref for Literal {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.text
    }
}

pub enum Piece {
    Text(Literal),
    Number(Slot),
    Directory,
    Id,
    Source,
    Target,
}

/// The part of a vertex that spells its id or its name.
pub struct Field {
    pub skeleton: Box<[u8]>,
    pub values: Range<usize>,
}

pub struct Template {
    /// The role, the skeleton and the separator.
    pub text: Box<[u8]>,
    pub role: Role,
    pub pieces: Vec<Piece>,
    /// The comma and white space that follow a record, unless it is the last.
    pub separator: Literal,
    pub id: Option<Field>,
    pub name: Option<Field>,
    pub value_count: usize,
}

impl Template {
    pub fn parse(text: &[u8]) -> Option<Self> {
        let (&first, rest) = text.split_first()?;
        let role = Role::ALL.into_iter().find(|&role| role as u8 == first)?;
        let end = rest.iter().rposition(|&byte| byte == b'}').filter(|_| role != Role::Implied);
        let (skeleton, separator) = rest.split_at(end.map_or(rest.len(), |end| end + 1));

        let mut marks_left = if role.is_edge() { vec![SOURCE, TARGET] } else { vec![DIRECTORY, ID] };
        let piece = |token| match token {
            Token::Text(text) => Some(Piece::Text(Literal::new(text))),
            Token::Slot(slot) => Some(Piece::Number(slot)),
            Token::Mark(mark) => match marks_left.swap_remove(marks_left.iter().position(|&left| left == mark)?) {
                DIRECTORY => Some(Piece::Directory),
                ID => Some(Piece::Id),
                SOURCE => Some(Piece::Source),
                _ => Some(Piece::Target),
            },
        };
        Some(Self {
            text: text.into(),
            role,
            pieces: slots::tokens(skeleton).map(piece).collect::<Option<_>>()?,
            separator: Literal::new(separator),
            id: Field::after(ID, skeleton),
            name: Field::after(DIRECTORY, skeleton),
            value_count: usize::from(role.names_other()) + slots::count(skeleton),
        })
    }

    /// The value of `"type"`, or failing that whatever best tells this kind of record from others.
    pub fn class(&self) -> &[u8] {
        let typed = || {
            let after_key = &self.text[memchr::memmem::find(&self.text, b"\"type\"")? + 6..];
            after_key.split(|&byte| byte == b'"').nth(1)
        };
        let named = || self.name.as_ref().map(|name| &*name.skeleton);
        let whole = &self.text[..self.text.len() - self.separator.len()];
        typed().filter(|_| self.role == Role::Vertex).or_else(named).unwrap_or(whole)
    }

    /// The JSON key that each number is under, in order. The other end of an edge is under none.
    pub fn keys(&self) -> Vec<&[u8]> {
        let mut keys = vec![&b""[..]; usize::from(self.role.names_other())];
        let mut key = &b""[..];
        for piece in &self.pieces {
            match piece {
                Piece::Text(text) => key = last_key(text).unwrap_or(key),
                Piece::Number(_) => keys.push(key),
                _ => {}
            }
        }
        keys
    }
}

fn last_key(text: &[u8]) -> Option<&[u8]> {
    text[..memchr::memrchr(b':', text)?].rsplit(|&byte| byte == b'"').nth(1)
}

impl Field {
    fn after(mark: u8, skeleton: &[u8]) -> Option<Self> {
        let (before, after) = skeleton.split_at(memchr::memchr(mark, skeleton)?);
        let skeleton = after[1..].split(|&byte| byte == b'"').next()?;
        let first = slots::count(before);
        Some(Self { skeleton: skeleton.into(), values: first..first + slots::count(skeleton) })
    }

    #[inline]
    pub fn write(&self, values: &[u64], out: &mut Vec<u8>) {
        slots::fill(&self.skeleton, &values[self.values.clone()], out);
    }
}

/// Numbers distinct byte strings as they are first seen.
#[derive(Default)]
pub struct Strings {
    set: IndexSet<Box<[u8]>, foldhash::fast::RandomState>,
    /// Their lengths, summed.
    pub bytes: usize,
}

impl Strings {
    pub fn intern(&mut self, text: &[u8]) -> u32 {
        let index = self.set.get_index_of(text).unwrap_or_else(|| {
            self.bytes += text.len();
            self.set.insert_full(text.into()).0
        });
        index as u32
    }

    pub fn get(&self, index: u32) -> &[u8] {
        &self.set[index as usize]
    }
}

/// The distinct templates of an input.
#[derive(Default)]
pub struct Templates {
    pub texts: Strings,
    parsed: Vec<Template>,
}

impl Templates {
    /// Takes text that this crate made from a record.
    pub fn intern(&mut self, text: &[u8]) -> u32 {
        let index = self.texts.intern(text);
        if index as usize == self.parsed.len() {
            self.parsed.push(Template::parse(text).expect("a role, then each mark at most once"));
        }
        index
    }

    pub fn as_slice(&self) -> &[Template] {
        &self.parsed
    }
}

impl Index<u32> for Templates {
    type Output = Template;

    fn index(&self, index: u32) -> &Template {
        &self.parsed[index as usize]
    }
}
