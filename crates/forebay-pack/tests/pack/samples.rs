//! Makes graphs and process tables. The golden files hold some of these, so what is here must not change its output.

use std::fmt::Write;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Listing {
    /// By id, one type after another, with edges both ways, by source.
    Stored,
    ChildrenFirst,
    ParentsFirst,
}

#[derive(Clone, Copy, Debug)]
pub struct Machine {
    pub nodes: usize,
    pub cores: usize,
    pub listing: Listing,
    /// With missing nodes, odd nodes and a second subsystem.
    pub irregular: bool,
}

struct Vertex {
    kind: &'static str,
    name: String,
    path: String,
    rank: Option<usize>,
    parent: usize,
}

/// The same scattered numbers on every run and in every release.
pub fn noise(seed: usize) -> usize {
    let mixed = (seed as u64 + 1).wrapping_mul(0x2545_f491_4f6c_dd1d);
    ((mixed ^ mixed >> 29).wrapping_mul(0x2545_f491_4f6c_dd1d) >> 40) as usize
}

impl Machine {
    pub fn new(nodes: usize, listing: Listing) -> Self {
        Self { nodes, cores: 6, listing, irregular: false }
    }

    pub fn irregular(self) -> Self {
        Self { irregular: true, ..self }
    }

    pub fn json(self) -> String {
        let (vertices, edges) = self.records();
        graph(&vertices, &edges)
    }

    /// Parents before children.
    fn vertices(self) -> Vec<Vertex> {
        let mut all = vec![Vertex { kind: "cluster", name: "bay".into(), path: "/bay".into(), rank: None, parent: 0 }];
        let mut add = |parent: usize, kind, name: String, rank| {
            all.push(Vertex { kind, path: format!("{}/{name}", all[parent].path), name, rank, parent });
            all.len() - 1
        };
        let mut rack = 0;
        for index in 0..self.nodes {
            if index % 10 == 0 {
                rack = add(0, "rack", format!("rack{}", index / 10), None);
            }
            let luck = if self.irregular { noise(index) % 16 } else { 15 };
            if luck == 0 {
                continue;
            }
            let node = add(rack, "node", format!("bay{:03}", index + 1), Some(index));
            for side in 0..2 {
                let socket = add(node, "socket", format!("socket{side}"), Some(index));
                for core in side * self.cores..(side + 1) * self.cores {
                    add(socket, "core", format!("core{core}"), Some(index));
                }
            }
            for gpu in 0..if luck == 1 { 0 } else { 2 } {
                add(node, "gpu", format!("gpu{gpu}"), Some(index));
            }
        }
        all
    }

    pub fn records(self) -> (Vec<String>, Vec<String>) {
        let all = self.vertices();
        let mut by_type: Vec<usize> = (0..all.len()).collect();
        by_type.sort_by_key(|&v| ["cluster", "rack", "node", "socket", "core"].map(|kind| kind != all[v].kind));
        let mut id = vec![0; all.len()];
        by_type.iter().enumerate().for_each(|(place, &v)| id[v] = place);

        let mut listed: Vec<usize> = (0..all.len()).collect();
        match self.listing {
            Listing::Stored => listed = by_type,
            Listing::ParentsFirst => {}
            Listing::ChildrenFirst => {
                let mut last_below = listed.clone();
                (1..all.len())
                    .rev()
                    .for_each(|v| last_below[all[v].parent] = last_below[all[v].parent].max(last_below[v]));
                listed.sort_by_key(|&v| (last_below[v], all.len() - v));
            }
        }

        let mut edges = Vec::new();
        for &v in listed.iter().filter(|&&v| v != 0) {
            edges.push((id[all[v].parent], id[v], "contains"));
            edges.extend((self.listing == Listing::Stored).then_some((id[v], id[all[v].parent], "in")));
            edges.extend((self.irregular && all[v].kind == "node").then_some((0, id[v], "supplies_to")));
        }
        if self.listing == Listing::Stored {
            edges.sort_by_key(|edge| edge.0);
        }
        let vertex = |&v: &usize| {
            let (Vertex { kind, name, path, rank, .. }, id) = (&all[v], id[v]);
            let rank = rank.map_or("-1".into(), |rank| rank.to_string());
            let metadata = format!(r#""type":"{kind}","name":"{name}","uniq_id":{id},"rank":{rank}"#);
            format!(r#"{{"id":"{id}","metadata":{{{metadata},"paths":{{"containment":"{path}"}}}}}}"#)
        };
        let edge =
            |(from, to, name)| format!(r#"{{"source":"{from}","target":"{to}","metadata":{{"name":"{name}"}}}}"#);
        (listed.iter().map(vertex).collect(), edges.into_iter().map(edge).collect())
    }
}

pub fn graph(vertices: &[String], edges: &[String]) -> String {
    format!("{{\"graph\":{{\"nodes\":[{}],\"edges\":[{}]}}}}\n", vertices.join(","), edges.join(","))
}

/// Lays out minified JSON that has no punctuation in its strings.
pub fn indented(json: &str, unit: &str, newline: &str) -> String {
    let (mut text, mut depth) = (String::new(), 0);
    for c in json.chars() {
        depth = depth + usize::from("{[".contains(c)) - usize::from("}]".contains(c));
        let gap = format!("{newline}{}", unit.repeat(depth));
        match c {
            '{' | '[' | ',' => write!(text, "{c}{gap}"),
            '}' | ']' => write!(text, "{gap}{c}"),
            ':' => write!(text, ": "),
            _ => write!(text, "{c}"),
        }
        .unwrap();
    }
    text
}

/// A resource set for six nodes, with their graph if asked.
pub fn resource_set(with_graph: bool) -> String {
    let graph = Machine::new(6, Listing::ChildrenFirst).json();
    let scheduling = if with_graph { format!(r#","scheduling":{}"#, graph.trim()) } else { String::new() };
    let entries = r#"[{"rank":"4-5","children":{"core":"0-3"}},{"rank":"0-3","children":{"core":"0-11","gpu":"0-1"}}]"#;
    let execution =
        format!(r#"{{"R_lite":{entries},"nodelist":["bay[001-004]","bay[005-006]"],"properties":{{"fast":"1-2"}}}}"#);
    format!(r#"{{"version":1,"execution":{execution}{scheduling}}}"#)
}

pub fn row(rank: usize, pid: usize, host: &str, executable: &str) -> String {
    format!(r#"{{"mpi_rank":{rank},"pid":{pid},"hostname":"{host}","executable_name":"{executable}"}}"#)
}

/// The rows of a job, in rank order.
pub fn job(nodes: usize, tasks: usize, cyclic: bool) -> Vec<String> {
    let row = |rank| {
        let (node, task) = if cyclic { (rank % nodes, rank / nodes) } else { (rank / tasks, rank % tasks) };
        let gap = if task > noise(node) % (2 * tasks) { 3 } else { 0 };
        row(rank, 1000 + noise(node) % 30_000 + task + gap, &format!("bay{}", node + 1), "app")
    };
    (0..nodes * tasks).map(row).collect()
}

pub fn table(rows: &[String]) -> String {
    format!("[{}]\n", rows.join(","))
}
