//! Picks the part of a graph that belongs to one rank or host.

use super::render::Renderer;
use super::template::{Piece, Role, Template};
use super::{Contents, List, Record, View};
use crate::Query;
use crate::container::Frame;
use crate::error::{Error, Result};

/// The vertices that `query` names, all below them and the edges among those, as a JGF graph; `None` if there are none.
pub fn select(frame: &Frame, query: Query) -> Result<Option<Vec<u8>>> {
    let contents = Contents::of(frame)?;
    let rank_slots: Vec<_> = contents.templates.iter().map(rank_slot).collect();
    let (mut answer, mut graphs) = (None, 0);
    contents.each_graph(|view| {
        graphs += 1;
        if graphs > 1 {
            return Err(Error::Unsuitable("holds several graphs; pack the one to query by itself".into()));
        }
        let (mut chosen, mut name) = (vec![false], Vec::new());
        for &record in &view.graph.vertices[1..] {
            let is_named = match query {
                Query::Rank(rank) => rank_slots[record.template as usize]
                    .is_some_and(|slot| view.values(record)[slot] == u64::from(rank)),
                Query::Host(host) => {
                    name.clear();
                    view.write_name(record, &mut name);
                    is_host(view.template(record)) && name.rsplit(|&byte| byte == b'/').next() == Some(host.as_bytes())
                }
            };
            chosen.push(is_named || chosen[record.parent as usize]);
        }
        answer = chosen.contains(&true).then(|| write_graph(view, &chosen));
        Ok(())
    })?;
    Ok(answer)
}

fn is_host(template: &Template) -> bool {
    template.role == Role::Implied || template.class().ends_with(b"node")
}

/// Which number is the whole value of `"rank"`. The sign of -1, which means no rank, is text.
fn rank_slot(template: &Template) -> Option<usize> {
    let text_before_each_number = template.pieces.windows(2).filter_map(|pair| match pair {
        [Piece::Text(text), Piece::Number(_)] => Some(text.trim_ascii_end()),
        [_, Piece::Number(_)] => Some(&[]),
        _ => None,
    });
    let is_rank = |text: &[u8]| text.strip_suffix(b":").is_some_and(|key| key.trim_ascii_end().ends_with(b"\"rank\""));
    text_before_each_number.into_iter().position(is_rank)
}

fn write_graph(view: View, chosen: &[bool]) -> Vec<u8> {
    let listed =
        view.graph.listed_vertices.iter().filter(|&&vertex| chosen[vertex as usize] && view.is_written(vertex));
    let vertices = join(view, List::Vertices, listed.map(|&vertex| view.vertex(vertex)));
    let edges = view.listed(List::Edges).filter(|&edge| view.ends(edge).iter().all(|&end| chosen[end as usize]));
    // JGF version 2 keys its vertices by id.
    let (open, close) = if vertices.starts_with(b"\"") { (b"{", b"}") } else { (b"[", b"]") };
    [&b"{\"nodes\":"[..], open, &vertices, close, b",\"edges\":[", &join(view, List::Edges, edges), b"]}"].concat()
}

fn join(view: View, list: List, records: impl Iterator<Item = Record>) -> Vec<u8> {
    let (mut renderer, mut text) = (Renderer::new(view, list), Vec::new());
    for record in records {
        text.extend((!text.is_empty()).then_some(b','));
        renderer.record(record, &mut text);
    }
    text
}
