//! Who owns a question, and by way of whom to ask.
//!
//! Owners come from rendezvous hashing, so a missing node moves only its own questions. A question travels round
//! the ring of ids, clearing one digit of the distance at each hop. The routes to an owner thus form a tree, and a
//! node has few neighbours however large the job is. Each hop comes closer to the owner, so no route can loop, even
//! where nodes disagree on who is there.

use crate::hash;

/// A job of up to this many nodes asks owners directly.
const RADIX_MAX: usize = 16;

/// Stands for a node's name.
pub(crate) type NodeId = u64;

/// A job's nodes, as one of them sees them.
#[derive(Debug)]
pub struct Ring {
    /// This node first, then the others in the order of their ids, wrapping round.
    ids: Vec<NodeId>,
    names: Vec<String>,
    radix: usize,
}

impl Ring {
    /// The ring of `me` and `names`, whose order and repeats do not matter.
    pub fn new(me: &str, names: impl IntoIterator<Item = String>) -> Self {
        let id = |name: &str| hash(0, name.as_bytes());
        let mut nodes: Vec<_> = names.into_iter().chain([me.into()]).map(|name| (id(&name), name)).collect();
        let first = id(me);
        nodes.sort_unstable_by_key(|(id, _)| id.wrapping_sub(first));
        nodes.dedup();
        let digits = (nodes.len().max(2) - 1).ilog(RADIX_MAX) + 1;
        let radix = (2..RADIX_MAX).find(|radix| radix.pow(digits) >= nodes.len()).unwrap_or(RADIX_MAX);
        let (ids, names) = nodes.into_iter().unzip();
        Self { ids, names, radix }
    }

    /// How many nodes there are beside this one.
    pub fn others(&self) -> usize {
        self.ids.len() - 1
    }

    pub(crate) fn me(&self) -> NodeId {
        self.ids[0]
    }

    pub(crate) fn name(&self, node: NodeId) -> Option<&str> {
        Some(&self.names[self.distance(node)?])
    }

    pub(crate) fn has_relays(&self) -> bool {
        self.ids.len() > self.radix
    }

    /// The owner of `key`, then each node that stands in for those before it.
    pub(crate) fn owners(&self, key: u64) -> impl Iterator<Item = NodeId> {
        let scores: Vec<_> = self.ids.iter().map(|id| (hash(key, &id.to_le_bytes()), *id)).collect();
        let mut scores = std::collections::BinaryHeap::from(scores);
        std::iter::from_fn(move || Some(scores.pop()?.1))
    }

    /// The nodes on the way to `owner`, which is the last. Empty if it is this node or unknown.
    pub(crate) fn route(&self, owner: NodeId) -> Vec<NodeId> {
        let distance = self.distance(owner).unwrap_or(0);
        let mut stops: Vec<_> = self.weights().map(|weight| distance % (weight * self.radix)).collect();
        stops.dedup();
        stops.into_iter().filter(|stop| *stop > 0).map(|stop| self.ids[stop]).collect()
    }

    /// The first hops of all routes.
    pub(crate) fn neighbours(&self) -> impl Iterator<Item = NodeId> {
        self.strides().map(|stride| self.ids[stride])
    }

    /// The nodes whose neighbour this is.
    pub(crate) fn dependants(&self) -> impl Iterator<Item = NodeId> {
        self.strides().map(|stride| self.ids[self.ids.len() - stride])
    }

    fn distance(&self, node: NodeId) -> Option<usize> {
        self.ids.binary_search_by_key(&node.wrapping_sub(self.me()), |id| id.wrapping_sub(self.me())).ok()
    }

    fn weights(&self) -> impl Iterator<Item = usize> {
        (0..).map(|digit| self.radix.pow(digit)).take_while(|weight| *weight < self.ids.len())
    }

    fn strides(&self) -> impl Iterator<Item = usize> {
        let all = self.weights().flat_map(|weight| (1..self.radix).map(move |digit| digit * weight));
        all.filter(|stride| *stride < self.ids.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ring(me: usize, size: usize) -> Ring {
        Ring::new(&format!("n{me}"), (0..size).map(|node| format!("n{node}")))
    }

    #[test]
    fn each_relay_continues_the_route_through_a_neighbour() {
        for size in [1, 2, 3, 16, 17, 37, 257] {
            let start = ring(0, size);
            for &owner in &start.ids[1..] {
                let route = start.route(owner);
                let relay = Ring::new(start.name(route[0]).unwrap(), start.names.clone());
                assert_eq!((route.last(), relay.route(owner)), (Some(&owner), route[1..].to_vec()));
                assert!(start.neighbours().any(|node| node == route[0]));
                assert!(relay.dependants().any(|node| node == start.me()));
                assert!(route.len() <= 3 && (size > RADIX_MAX || route.len() == 1));
            }
        }
    }

    #[test]
    fn nodes_agree_on_owners_and_share_them_evenly() {
        let (first, second) = (ring(0, 8), ring(5, 8));
        assert!((0..100).all(|key| first.owners(key).eq(second.owners(key))));
        let owned = (0..8000).filter(|key| first.owners(*key).next() == Some(first.me())).count();
        assert!((900..1100).contains(&owned), "{owned}");
    }
}
