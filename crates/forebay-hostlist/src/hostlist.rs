//! Lists of host names, as RFC 29 writes them.

use std::fmt;
use std::str::FromStr;

use crate::Error;
use crate::span::{self, Span};

/// The longest host name that DNS allows, and so the widest that an id may be padded.
const WIDTH_MAX: usize = 255;

/// An ordered list of host names, which may repeat, written `login,node[001-128]-eth0`.
#[derive(Clone, Debug, Default)]
pub struct Hostlist {
    groups: Vec<Group>,
}

/// `prefix[ids]suffix`. With no ids, the prefix is the one host.
#[derive(Clone, Debug, Default)]
struct Group {
    prefix: String,
    ids: Vec<Span>,
    width: usize,
    suffix: String,
}

impl Hostlist {
    /// How many hosts the list holds, counting repeats. Check it before collecting a list that a user wrote.
    pub fn len(&self) -> u64 {
        self.groups.iter().map(Group::len).sum()
    }

    /// Whether the list holds no host.
    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    /// The hosts, in order.
    pub fn iter(&self) -> impl Iterator<Item = String> {
        self.groups.iter().flat_map(|group| {
            let lone = group.ids.is_empty().then(|| group.prefix.clone());
            lone.into_iter().chain(group.ids.iter().flat_map(|span| span.ids()).map(|id| group.host(id)))
        })
    }

    /// The host that `index` others come before.
    pub fn get(&self, mut index: u64) -> Option<String> {
        for group in &self.groups {
            if index < group.len() {
                return Some(span::get(&group.ids, index).map_or_else(|| group.prefix.clone(), |id| group.host(id)));
            }
            index -= group.len();
        }
        None
    }

    /// How many hosts come before the first occurrence of `host`.
    pub fn position(&self, host: &str) -> Option<u64> {
        let (index, within) = self.groups.iter().enumerate().find_map(|(i, group)| Some((i, group.position(host)?)))?;
        Some(self.groups[..index].iter().map(Group::len).sum::<u64>() + within)
    }

    /// Adds one host to the end, in the last bracket if it fits there.
    pub fn push(&mut self, host: &str) {
        if let Some(group) = self.groups.last_mut().filter(|group| !group.ids.is_empty())
            && let Some(id) = group.id_of(host)
        {
            span::push(&mut group.ids, Span::of(id));
        } else {
            self.groups.push(Group::around_last_number(host));
        }
    }
}

impl Group {
    fn lone(host: &str) -> Self {
        Self { prefix: host.into(), ..Self::default() }
    }

    fn around_last_number(host: &str) -> Self {
        let stem = host.trim_end_matches(|c: char| !c.is_ascii_digit());
        let prefix = stem.trim_end_matches(|c: char| c.is_ascii_digit());
        Self::new(prefix, &stem[prefix.len()..], &host[stem.len()..]).unwrap_or_else(|_| Self::lone(host))
    }

    fn new(prefix: &str, list: &str, suffix: &str) -> Result<Self, Error> {
        let ids = list.split(',').map(str::parse).collect::<Result<_, _>>()?;
        let width = if list.starts_with('0') { list.bytes().take_while(u8::is_ascii_digit).count() } else { 0 };
        if width > WIDTH_MAX {
            return Err(Error::new(list, "is padded to more than 255 digits"));
        }
        Ok(Self { prefix: prefix.into(), ids, width, suffix: suffix.into() })
    }

    fn parse(text: &str) -> Result<Self, Error> {
        let is_name = |part: &str| !part.contains(|c: char| c.is_whitespace() || c.is_control() || "[]".contains(c));
        let parts = text.split_once('[').and_then(|(prefix, rest)| Some((prefix, rest.split_once(']')?)));
        match parts {
            None if is_name(text) && !text.is_empty() => Ok(Self::lone(text)),
            Some((prefix, (list, suffix))) if is_name(prefix) && is_name(suffix) => Self::new(prefix, list, suffix),
            _ => Err(Error::new(text, "is not a host name or a pattern with one bracket, such as node[1-4]")),
        }
    }

    fn len(&self) -> u64 {
        span::count(&self.ids).max(1)
    }

    fn host(&self, id: u32) -> String {
        format!("{}{id:0width$}{}", self.prefix, self.suffix, width = self.width)
    }

    /// The id that would spell `host` in this bracket.
    fn id_of(&self, host: &str) -> Option<u32> {
        span::id(host.strip_circumfix(&self.prefix, &self.suffix)?).filter(|&id| self.host(id) == host)
    }

    fn position(&self, host: &str) -> Option<u64> {
        if self.ids.is_empty() {
            return (self.prefix == host).then_some(0);
        }
        span::position(&self.ids, self.id_of(host)?)
    }
}

impl<S: AsRef<str>> FromIterator<S> for Hostlist {
    fn from_iter<I: IntoIterator<Item = S>>(hosts: I) -> Self {
        let mut list = Self::default();
        hosts.into_iter().for_each(|host| list.push(host.as_ref()));
        list
    }
}

impl FromStr for Hostlist {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let text = text.trim();
        let mut in_bracket = false;
        let ends_group = |c| {
            in_bracket = c == '[' || (in_bracket && c != ']');
            c == ',' && !in_bracket
        };
        let groups = text.split(ends_group).filter(|_| !text.is_empty());
        Ok(Self { groups: groups.map(|group| Group::parse(group.trim())).collect::<Result<_, _>>()? })
    }
}

impl fmt::Display for Hostlist {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (index, group) in self.groups.iter().enumerate() {
            let (open, close) = if group.len() > 1 { ("[", "]") } else { ("", "") };
            write!(f, "{}{}{open}", if index == 0 { "" } else { "," }, group.prefix)?;
            span::write(f, &group.ids, group.width)?;
            write!(f, "{close}{}", group.suffix)?;
        }
        Ok(())
    }
}
