//! Which node runs each task, as RFC 34 writes it.

use std::fmt;

use crate::span::{self, Span};
use crate::{Error, Idset};

/// The most runs of tasks that [`TaskMap::to_raw`] will list.
const RUNS_MAX: u64 = 1 << 26;

/// Deals `tasks_per_node` tasks to each of `nodes` nodes from `first_node` on, `repeats` times over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Block {
    pub first_node: u32,
    pub nodes: u32,
    pub tasks_per_node: u32,
    pub repeats: u32,
}

/// Blocks that deal out a job's tasks in rank order. It displays as the RFC's JSON: `[[0,4,2,1]]`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TaskMap(pub Vec<Block>);

impl TaskMap {
    /// Reads the raw form: the idset of each node's tasks, joined by `;`.
    pub fn from_raw(text: &str) -> Result<Self, Error> {
        let mut runs = Vec::new();
        for (node, tasks) in (0..).zip(text.split(';')) {
            runs.extend(tasks.parse::<Idset>()?.spans.into_iter().map(|span| (span, node)));
        }
        runs.sort_unstable_by_key(|(span, _)| span.first);

        let mut blocks: Vec<Block> = Vec::new();
        let mut next_task = 0;
        for (span, node) in runs {
            if u64::from(span.first) != next_task || span.last == u32::MAX {
                return Err(Error::new(text, "must place each task from 0 up exactly once"));
            }
            next_task += span.len();
            let tasks_per_node = span.len() as u32;
            match blocks.last_mut() {
                Some(tail) if tail.first_node + tail.nodes == node && tail.tasks_per_node == tasks_per_node => {
                    tail.nodes += 1;
                }
                _ => blocks.push(Block { first_node: node, nodes: 1, tasks_per_node, repeats: 1 }),
            }
        }
        blocks.dedup_by(|next, kept| {
            let same = *next == Block { repeats: 1, ..*kept };
            kept.repeats += u32::from(same);
            same
        });
        Ok(Self(blocks))
    }

    /// Writes the raw form.
    pub fn to_raw(&self) -> Result<String, Error> {
        let too_large = || Error::new(&self.to_string(), "is too large to list node by node");
        let mut nodes: Vec<Idset> = Vec::new();
        let (mut next_task, mut runs) = (0u32, 0);
        for block in self.0.iter().filter(|block| block.tasks_per_node > 0 && block.nodes > 0) {
            let end = u64::from(block.first_node) + u64::from(block.nodes);
            runs += u64::from(block.nodes) * u64::from(block.repeats);
            if runs.max(end) > RUNS_MAX {
                return Err(too_large());
            }
            nodes.resize(nodes.len().max(end as usize), Idset::default());
            for node in (0..block.repeats).flat_map(|_| block.first_node as usize..end as usize) {
                let first = next_task;
                next_task = first.checked_add(block.tasks_per_node).ok_or_else(too_large)?;
                span::push(&mut nodes[node].spans, Span { first, last: next_task - 1 });
            }
        }
        Ok(nodes.iter().map(Idset::to_string).collect::<Vec<_>>().join(";"))
    }
}

impl fmt::Display for TaskMap {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let block = |b: &Block| format!("[{},{},{},{}]", b.first_node, b.nodes, b.tasks_per_node, b.repeats);
        write!(f, "[{}]", self.0.iter().map(block).collect::<Vec<_>>().join(","))
    }
}
