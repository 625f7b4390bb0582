//! Arranges a scanned graph as a tree: vertices by their paths, and each edge under one of its ends.

use std::cmp::Ordering;

use foldhash::HashMap;

use super::order::{self, sort_by_small_key};
use super::scan::{Edge, Id, Scanned};
use super::template::{DIRECTORY, ID, Role, Templates};
use super::{Graph, ROOT, Record, View};
use crate::Order;
use crate::slots;

/// A vertex before its place in the walk is known. Node 0 is the root, the file's vertices follow in the file's
/// order, and the implied ones come last.
type Node = u32;

pub fn build(mut scanned: Scanned, templates: &mut Templates, order: Order) -> Graph {
    // Lists whose records lack ids are not JGF's, and their order may mean something.
    let sort = order == Order::Sort
        && scanned.vertices.iter().all(|vertex| vertex.id != Id::NONE)
        && scanned.edges.iter().all(|edge| edge.source != Id::NONE && edge.target != Id::NONE);
    let vertices = scanned.vertices.iter().map(|v| Record { template: v.template, parent: ROOT, values: v.values });
    let nodes = [Record::default()].into_iter().chain(vertices).collect();
    let values = std::mem::take(&mut scanned.values);
    Builder { scanned: &scanned, templates, nodes, values }.build(sort)
}

struct Builder<'a> {
    scanned: &'a Scanned,
    templates: &'a mut Templates,
    /// Their parents are nodes.
    nodes: Vec<Record>,
    values: Vec<u64>,
}

impl<'a> Builder<'a> {
    fn build(mut self, sort: bool) -> Graph {
        let written = 1..self.nodes.len() as Node;
        let mut ranked: Vec<Node> = written.clone().collect();
        // Siblings are walked in the file's order, unless that says nothing.
        if sort || self.scanned.is_shuffled() {
            let id = |node: Node| self.scanned.vertices[node as usize - 1].id;
            ranked.sort_by(|&a, &b| self.compare_ids(id(a), id(b)));
        }
        self.link_parents(&mut ranked);
        let ends = self.find_ends(&mut ranked);

        let (vertices, vertex_of) = self.walk(ranked);
        let ends: Vec<_> = ends.into_iter().map(|ends| ends.map(|node| vertex_of[node as usize])).collect();
        let mut graph = Graph { vertices, values: std::mem::take(&mut self.values), ..Graph::default() };

        let view = View { graph: &graph, templates: self.templates.as_slice() };
        let listed = if sort { order::sorted_vertices(view) } else { written.map(|n| vertex_of[n as usize]).collect() };
        graph.listed_vertices = order::with_implied(view, listed);
        self.nodes = Vec::new();
        self.hang_edges(&mut graph, ends, sort);
        graph
    }

    /// Numbers first, then shorter text before longer, so that `n9` comes before `n10`.
    fn compare_ids(&self, a: Id, b: Id) -> Ordering {
        match (a.text(), b.text()) {
            (Some(a), Some(b)) => self.natural(a).cmp(&self.natural(b)),
            _ => a.cmp(&b),
        }
    }

    fn natural(&self, name: u32) -> (usize, &'a [u8]) {
        let text = self.scanned.names.get(name);
        (text.len(), text)
    }

    /// Adds a vertex that has only an id or only a name.
    fn imply(&mut self, mark: u8, text: &[u8]) -> Node {
        let (mut skeleton, values) = (vec![Role::Implied as u8, mark], self.values.len() as u32);
        slots::lift(text, &mut skeleton, &mut self.values);
        self.nodes.push(Record { template: self.templates.intern(&skeleton), parent: ROOT, values });
        self.nodes.len() as Node - 1
    }

    fn link_parents(&mut self, ranked: &mut Vec<Node>) {
        let Scanned { vertices, directories, names, .. } = self.scanned;
        let path_of = |node: Node| vertices[node as usize - 1].path;
        let mut node_at = vec![ROOT; directories.len() + 1];
        for &node in ranked.iter().rev() {
            if let Some(index) = path_of(node).and_then(|path| directories.get_index_of(&path)) {
                node_at[index + 1] = node;
            }
        }
        let mut unlisted: Vec<_> = (1..).zip(directories).filter(|&(index, _)| node_at[index] == ROOT).collect();
        unlisted.sort_by_key(|(_, path)| self.natural(path.name));
        for &(index, path) in &unlisted {
            node_at[index] = self.imply(DIRECTORY, names.get(path.name));
        }

        let written = ranked.iter().filter_map(|&node| Some((node, path_of(node)?)));
        for (node, path) in written.chain(unlisted.iter().map(|&(index, &path)| (node_at[index], path))) {
            self.nodes[node as usize].parent = node_at[path.directory as usize];
        }
        ranked.extend(unlisted.iter().map(|&(index, _)| node_at[index]));
    }

    /// The source and target of each edge. An end that the edge does not give is the root.
    fn find_ends(&mut self, ranked: &mut Vec<Node>) -> Vec<[Node; 2]> {
        let Scanned { vertices, edges, names, .. } = self.scanned;
        let mut by_id = NodesById { dense: vec![ROOT; vertices.len() * 2], sparse: HashMap::default() };
        for &node in ranked[..vertices.len()].iter().rev() {
            by_id.insert(vertices[node as usize - 1].id, node);
        }
        by_id.insert(Id::NONE, ROOT);

        let ids = edges.iter().flat_map(|edge| [edge.source, edge.target]);
        let mut dangling: Vec<Id> = ids.filter(|&id| id != Id::NONE && by_id.get(id) == ROOT).collect();
        dangling.sort_by(|&a, &b| self.compare_ids(a, b));
        dangling.dedup();
        for id in dangling {
            let node = match id.text() {
                Some(name) => self.imply(ID, names.get(name)),
                None => self.imply(ID, id.0.to_string().as_bytes()),
            };
            by_id.insert(id, node);
            ranked.push(node);
        }
        edges.iter().map(|edge| [by_id.get(edge.source), by_id.get(edge.target)]).collect()
    }

    /// The vertices with parents before children, and which of them each node became.
    fn walk(&self, ranked: Vec<Node>) -> (Vec<Record>, Vec<u32>) {
        let parent = |node: Node| self.nodes[node as usize].parent;
        let children = sort_by_small_key(&ranked, |node| parent(node).into());
        let mut first_child = vec![children.len(); self.nodes.len()];
        for (index, &child) in children.iter().enumerate().rev() {
            first_child[parent(child) as usize] = index;
        }

        let (mut vertices, mut vertex_of) = (Vec::with_capacity(self.nodes.len()), vec![ROOT; self.nodes.len()]);
        let mut stack = vec![ROOT];
        while let Some(node) = stack.pop() {
            vertex_of[node as usize] = vertices.len() as u32;
            vertices.push(Record { parent: vertex_of[parent(node) as usize], ..self.nodes[node as usize] });
            let later = &children[first_child[node as usize]..];
            stack.extend(later[..later.iter().take_while(|&&child| parent(child) == node).count()].iter().rev());
        }
        (vertices, vertex_of)
    }

    fn hang_edges(&mut self, graph: &mut Graph, ends: Vec<[u32; 2]>, sort: bool) {
        let place = order::inverse(&graph.listed_vertices, graph.vertices.len());
        let mut degree = vec![0u32; graph.vertices.len()];
        ends.as_flattened().iter().for_each(|&end| degree[end as usize] += 1);

        let mut with_role = HashMap::default();
        let hang = |(edge, [source, target]): (&Edge, [u32; 2])| {
            let (role, owner, other) = role_of(&graph.vertices, &degree, source, target);
            let mut values = edge.values;
            if role.names_other() {
                let own = values as usize..values as usize + self.templates[edge.template].value_count;
                values = graph.values.len() as u32;
                graph.values.push(place[other as usize].into());
                graph.values.extend_from_within(own);
            }
            let template = *with_role.entry((edge.template, role)).or_insert_with(|| {
                let text = [&[role as u8], &self.templates[edge.template].text[1..]].concat();
                self.templates.intern(&text)
            });
            Record { template, parent: owner, values }
        };
        let as_listed: Vec<Record> = self.scanned.edges.iter().zip(ends).map(hang).collect();

        let owner = |edge: u32| as_listed[edge as usize].parent;
        let mut walked = sort_by_small_key(&(0..as_listed.len() as u32).collect::<Vec<_>>(), |edge| owner(edge).into());
        if sort {
            let view = View { graph, templates: self.templates.as_slice() };
            let content =
                |&edge: &u32| (&view.template(as_listed[edge as usize]).text, view.values(as_listed[edge as usize]));
            walked.chunk_by_mut(|&a, &b| owner(a) == owner(b)).for_each(|edges| edges.sort_by_key(content));
        }
        graph.edges = walked.iter().map(|&edge| as_listed[edge as usize]).collect();
        graph.listed_edges = match sort {
            true => order::sorted_edges(View { graph, templates: self.templates.as_slice() }),
            false => order::inverse(&walked, walked.len()),
        };
    }
}

/// An edge's role, the end that it hangs under, and its other end.
fn role_of(vertices: &[Record], degree: &[u32], source: u32, target: u32) -> (Role, u32, u32) {
    // An edge that lacks an end never shows the one that it is given, so the parent will do.
    let is_parent_of = |parent: u32, child: u32| parent == ROOT || vertices[child as usize].parent == parent;
    if is_parent_of(source, target) {
        (Role::FromParent, target, source)
    } else if is_parent_of(target, source) {
        (Role::ToParent, source, target)
    } else if degree[target as usize] <= degree[source as usize] {
        // The end with fewer edges is the more regular: each node has one power supply, not the reverse.
        (Role::FromOther, target, source)
    } else {
        (Role::ToOther, source, target)
    }
}

/// Ids are nearly always small numbers, for which an array is several times faster than a map.
struct NodesById {
    dense: Vec<Node>,
    sparse: HashMap<Id, Node>,
}

impl NodesById {
    fn insert(&mut self, id: Id, node: Node) {
        match self.dense.get_mut(id.0 as usize) {
            Some(entry) => *entry = node,
            None => drop(self.sparse.insert(id, node)),
        }
    }

    fn get(&self, id: Id) -> Node {
        self.dense.get(id.0 as usize).or_else(|| self.sparse.get(&id)).copied().unwrap_or(ROOT)
    }
}
