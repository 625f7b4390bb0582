//! Codes the order in which the file lists vertices and edges, as the nearest usual order and the departures from it.

use super::template::Template;
use super::{Graph, List, ROOT, Record, View};
use crate::entropy::{Coder, Decoder, Encoder, Model, Topic};
use crate::error::{OrDamaged, Result, require};

type UsualOrder = fn(View) -> Vec<u32>;

/// Their positions are part of the format.
const VERTEX_ORDERS: [UsualOrder; 3] = [children_first, parents_first, sorted_vertices];
const EDGE_ORDERS: [UsualOrder; 5] =
    [edges_by_owner, sorted_edges, edges_as_walked, edges_by_both_ends, edges_children_first];

pub fn encode(model: &mut Model<Encoder>, view: View) {
    encode_list(model, List::Vertices, &VERTEX_ORDERS, view, written_vertices(view));
    encode_list(model, List::Edges, &EDGE_ORDERS, view, &view.graph.listed_edges);
}

pub fn decode(model: &mut Model<Decoder>, graph: &mut Graph, templates: &[Template]) -> Result<()> {
    let view = View { graph, templates };
    graph.listed_vertices = with_implied(view, decode_list(model, List::Vertices, &VERTEX_ORDERS, view)?);

    let view = View { graph, templates };
    let has_ends = |&edge: &Record| {
        !view.template(edge).role.names_other() || view.values(edge)[0] < graph.listed_vertices.len() as u64
    };
    require(graph.edges.iter().all(has_ends))?;
    graph.listed_edges = decode_list(model, List::Edges, &EDGE_ORDERS, view)?;
    Ok(())
}

fn written_vertices<'a>(view: View<'a>) -> &'a [u32] {
    let listed = &view.graph.listed_vertices;
    &listed[..listed.partition_point(|&vertex| view.is_written(vertex))]
}

/// A stretch of the usual order that the file keeps.
#[derive(Clone, Copy, Default)]
struct Run {
    start: u32,
    length: u32,
}

/// The usual order that `listed` departs from least, and `listed` as runs of it.
fn nearest(orders: &[UsualOrder], view: View, listed: &[u32]) -> (usize, Vec<Run>) {
    let mut best: Option<(usize, Vec<Run>)> = None;
    for (choice, order) in orders.iter().enumerate() {
        let place = inverse(&order(view), listed.iter().max().map_or(0, |&last| last as usize + 1));
        let runs = listed.chunk_by(|&a, &b| place[a as usize] + 1 == place[b as usize]);
        let runs: Vec<_> = runs.map(|run| Run { start: place[run[0] as usize], length: run.len() as u32 }).collect();
        if runs.len() <= 1 {
            return (choice, runs);
        }
        best = best.filter(|(_, fewest)| fewest.len() <= runs.len()).or(Some((choice, runs)));
    }
    best.unwrap_or_default()
}

fn encode_list(model: &mut Model<Encoder>, list: List, orders: &[UsualOrder], view: View, listed: &[u32]) {
    let (choice, runs) = nearest(orders, view, listed);
    model.number(Topic::Order, [list as u64], choice as u64);
    let mut coder = RunCoder::new(list, listed.len());
    for run in runs {
        coder.code(model, run).expect("runs lie within the list");
    }
}

fn decode_list(model: &mut Model<Decoder>, list: List, orders: &[UsualOrder], view: View) -> Result<Vec<u32>> {
    let choice = model.number(Topic::Order, [list as u64], 0);
    let usual = usize::try_from(choice).ok().and_then(|choice| orders.get(choice)).or_damaged()?(view);
    let (mut coder, mut listed) = (RunCoder::new(list, usual.len()), Vec::new());
    while listed.len() < usual.len() {
        let run = coder.code(model, Run::default()).or_damaged()?;
        if run.length as usize == usual.len() {
            return Ok(usual);
        }
        listed.extend(&usual[run.start as usize..][..run.length as usize]);
    }
    Ok(listed)
}

struct RunCoder {
    list: u64,
    total: u64,
    left: u64,
    end: u64,
    last_jump: i64,
    last_length: u64,
}

impl RunCoder {
    fn new(list: List, total: usize) -> Self {
        Self { list: list as u64, total: total as u64, left: total as u64, end: 0, last_jump: 0, last_length: 0 }
    }

    fn code<C: Coder>(&mut self, model: &mut Model<C>, given: Run) -> Option<Run> {
        // Only short jumps are worth remembering, which keeps a shuffled list from filling the model.
        let short = |jump: i64| jump.clamp(-64, 64) as u64;
        let facts = [self.list, short(self.last_jump), self.last_length.min(64)];
        let jump = model.signed(Topic::Jump, facts, i64::from(given.start) - self.end as i64);
        let start = self.end.checked_add_signed(jump)?;
        // A length of 0 stands for all that is left.
        let length = if u64::from(given.length) == self.left { 0 } else { given.length.into() };
        let length = match model.number(Topic::Run, [self.list, short(jump), facts[2]], length) {
            0 => self.left,
            length => length,
        };
        self.left = self.left.checked_sub(length)?;
        self.end = start.checked_add(length).filter(|&end| end <= self.total)?;
        (self.last_jump, self.last_length) = (jump, length);
        Some(Run { start: start as u32, length: length as u32 })
    }
}

/// Appends the implied vertices to the written ones, so that edges can name either by its place.
pub fn with_implied(view: View, mut listed: Vec<u32>) -> Vec<u32> {
    listed.extend((1..view.graph.vertices.len() as u32).filter(|&vertex| !view.is_written(vertex)));
    listed
}

fn parents_first(view: View) -> Vec<u32> {
    (1..view.graph.vertices.len() as u32).filter(|&vertex| view.is_written(vertex)).collect()
}

fn children_first(view: View) -> Vec<u32> {
    let mut order = post_order(view);
    order.retain(|&vertex| view.is_written(vertex));
    order
}

fn post_order(view: View) -> Vec<u32> {
    let (mut order, mut open) = (Vec::with_capacity(view.graph.vertices.len()), vec![ROOT]);
    for (vertex, record) in (0..).zip(&view.graph.vertices).skip(1) {
        while let Some(done) = open.pop_if(|last| *last != record.parent) {
            order.push(done);
        }
        open.push(vertex);
    }
    order.extend(open.iter().rev());
    order
}

pub fn sorted_vertices(view: View) -> Vec<u32> {
    sort_by_small_key(&parents_first(view), |vertex| view.id_number(vertex))
}

fn edges_as_walked(view: View) -> Vec<u32> {
    (0..view.graph.edges.len() as u32).collect()
}

/// Sorts `edges` by where some vertex of each comes among `vertices`.
fn edges_by(view: View, edges: &[u32], vertices: &[u32], vertex_of: impl Fn(Record) -> u32) -> Vec<u32> {
    let place = inverse(vertices, view.graph.vertices.len());
    // Read in the order that they are stored, edges and their vertices are in the cache.
    let keys: Vec<u32> = view.graph.edges.iter().map(|&edge| place[vertex_of(edge) as usize]).collect();
    sort_by_small_key(edges, |edge| keys[edge as usize].into())
}

/// Each edge in the position of the vertex that it hangs under, as Fluxion's match writer lists them.
fn edges_by_owner(view: View) -> Vec<u32> {
    edges_by(view, &edges_as_walked(view), &view.graph.listed_vertices, |edge| edge.parent)
}

fn edges_children_first(view: View) -> Vec<u32> {
    edges_by(view, &edges_as_walked(view), &post_order(view), |edge| edge.parent)
}

/// By source, with the tree's edges before others, as Fluxion stores a machine.
pub fn sorted_edges(view: View) -> Vec<u32> {
    let crosses = |edge: Record| view.template(edge).role.names_other();
    let mut edges = edges_by_owner(view);
    if view.graph.edges.iter().copied().any(crosses) {
        edges = sort_by_small_key(&edges, |edge| crosses(view.graph.edges[edge as usize]).into());
    }
    edges_by(view, &edges, &view.graph.listed_vertices, |edge| view.ends(edge)[0])
}

fn edges_by_both_ends(view: View) -> Vec<u32> {
    let by_end = |edges: &[u32], end: usize| edges_by(view, edges, &view.graph.listed_vertices, |e| view.ends(e)[end]);
    by_end(&by_end(&edges_as_walked(view), 1), 0)
}

/// Where each of `count` items comes in `order`, or 0 if it does not.
pub fn inverse(order: &[u32], count: usize) -> Vec<u32> {
    let mut place = vec![0; count];
    (0..).zip(order).for_each(|(index, &item)| place[item as usize] = index);
    place
}

/// A stable sort that takes linear time when the keys are not much larger than the items are many.
pub fn sort_by_small_key(items: &[u32], key: impl Fn(u32) -> u64) -> Vec<u32> {
    let mut sorted = items.to_vec();
    let mut starts: Vec<u32> = Vec::new();
    for &item in items {
        let Some(bucket) = usize::try_from(key(item)).ok().filter(|&bucket| bucket / 4 <= items.len()) else {
            sorted.sort_by_cached_key(|&item| key(item));
            return sorted;
        };
        if bucket >= starts.len() {
            starts.resize(bucket + 1, 0);
        }
        starts[bucket] += 1;
    }
    starts.iter_mut().fold(0, |total, start| total + std::mem::replace(start, total));
    for &item in items {
        let start = &mut starts[key(item) as usize];
        sorted[*start as usize] = item;
        *start += 1;
    }
    sorted
}
