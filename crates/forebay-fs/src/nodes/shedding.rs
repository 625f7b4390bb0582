//! Keeps the table within bounds. Only the kernel can give a node up, so it is asked to drop some names.

use forebay_origin::Kind;

use super::{Node, Nodes};
use crate::Stale;

/// The most nodes of files that have never been opened, at about 400 bytes each. The catalog still knows the rest.
pub(crate) const UNOPENED_MAX: usize = 110_000;
/// The table may grow by this much, or an eighth, between two looks at all of it.
const STEP_MIN: usize = UNOPENED_MAX / 8;

pub(super) struct Bounds {
    /// The most nodes of files that have been opened. With such a node go the kernel's pages of it.
    opened_max: usize,
    /// The size up to which both bounds hold.
    safe: usize,
    /// The size at which the table is next looked through.
    next_look: usize,
}

impl Bounds {
    pub fn new(opened_max: Option<usize>) -> Self {
        let opened_max = opened_max.unwrap_or(usize::MAX);
        let safe = opened_max.min(UNOPENED_MAX);
        Self { opened_max, safe, next_look: after_step(safe) }
    }

    pub fn note_shrinking(&mut self, nodes: usize) {
        self.next_look = self.next_look.min(after_step(nodes.max(self.safe)));
    }
}

fn after_step(nodes: usize) -> usize {
    nodes + STEP_MIN.max(nodes / 8)
}

impl Nodes {
    /// The names to drop, if the table has outgrown its bounds. They go by their hashes, which suits repeated scans.
    pub fn excess(&mut self) -> Vec<Stale> {
        if self.len() < self.bounds.next_look {
            return Vec::new();
        }
        self.bounds.next_look = after_step(self.len());
        let mut room = [UNOPENED_MAX - STEP_MIN, self.bounds.opened_max];
        let is_idle = |node: &&Node| node.opens == 0 && node.changed_draft().is_none();
        let excess = self.files().filter(is_idle).filter(|node| {
            let room = &mut room[usize::from(node.readable || node.file.is_some())];
            room.checked_sub(1).map(|left| *room = left).is_none()
        });
        excess.flat_map(|node| self.names_of(node)).collect()
    }

    /// What makes the kernel ask again about every file and directory.
    pub fn doubt_all(&mut self) -> Vec<Stale> {
        let mut stale: Vec<_> = self.files().flat_map(|node| self.names_of(node)).collect();
        for (id, node) in self.by_id.iter_mut().filter(|(_, node)| node.attr.kind == Kind::Directory) {
            node.listed = None;
            stale.push(Stale::Attributes(*id));
        }
        stale
    }

    /// A directory keeps its name: to drop that would detach what is mounted there, and break `getcwd`.
    fn files(&self) -> impl Iterator<Item = &Node> {
        self.by_id.values().map(Box::as_ref).filter(|node| node.attr.kind != Kind::Directory)
    }

    fn names_of(&self, node: &Node) -> impl Iterator<Item = Stale> {
        node.other_paths().chain([node.path()]).filter_map(|path| {
            Some(Stale::Name(*self.by_path.get(path.parent()?.as_os_str())?, path.file_name()?.into()))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use forebay_origin::Attr;

    use super::*;

    #[test]
    fn a_kernel_that_drops_the_excess_keeps_the_table_bounded_and_open_files_named() {
        let modified = std::time::UNIX_EPOCH;
        let attr = |kind| Attr { kind, size: 0, modified, version: Default::default(), mode: None, ownership: None };
        let mut nodes = Nodes::new(attr(Kind::Directory), Some(100));
        nodes.refer(Path::new("directory"), &attr(Kind::Directory), |_| false);
        for number in 0..3 * STEP_MIN {
            let id = nodes.refer(Path::new(&number.to_string()), &attr(Kind::File), |_| false);
            let node = nodes.get(id).unwrap();
            (node.readable, node.opens) = (true, u32::from(number == 0));
            for stale in nodes.excess() {
                let Stale::Name(_, name) = stale else { panic!("{stale:?}") };
                let id = nodes.at(name.as_ref()).unwrap().0;
                nodes.forget(id, 1);
            }
            assert!(nodes.len() < 200 + STEP_MIN);
        }
        assert!(nodes.at(Path::new("0")).is_some() && nodes.at(Path::new("directory")).is_some());
    }
}
