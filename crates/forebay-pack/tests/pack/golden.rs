//! Files in format version 1, which every later release must unpack. Never rewrite one; add to them.

use std::path::Path;

use forebay_pack::Table;

use crate::samples::{Listing, Machine, graph, indented, job, noise, resource_set, row, table};
use crate::{open, unpack};

const FLUX: &str = r#"{"hosts":["a7","b"],"executables":[["x",[[-1,-1]]]],"ids":[[0,1]],"pids":[9,-2],"ranks":[5,3]}"#;

fn golden(name: &str) -> Vec<u8> {
    std::fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/golden").join(name).with_extension("fbp")).unwrap()
}

fn originals() -> Vec<(&'static str, String)> {
    let (mut vertices, mut edges) = Machine::new(5, Listing::ParentsFirst).records();
    let hex = |n| format!("{:06x}{:06x}", noise(n), noise(n + 99));
    let odd: Vec<_> = vertices[1..].iter().enumerate().map(|(n, v)| v.replace("uniq_id", &hex(n))).collect();
    let implied = graph(&odd, &edges);
    vertices.sort_by_key(|vertex| noise(vertex.bytes().map(usize::from).sum()));
    edges.reverse();
    let near: Vec<_> =
        (0..900).map(|n| row(n, 7000 + n % 300 * 2, &format!("x{}c{}", n / 600, n / 300), "a.out")).collect();
    vec![
        ("stored", Machine::new(700, Listing::Stored).irregular().json()),
        ("children-first", indented(&Machine::new(40, Listing::ChildrenFirst).json(), "  ", "\n")),
        ("parents-first", Machine::new(40, Listing::ParentsFirst).irregular().json().repeat(2)),
        ("shuffled", graph(&vertices, &edges)),
        ("implied", implied),
        ("resource-set", resource_set(true)),
        ("long-log", "INFO: waiting\n".repeat(3000) + &Machine::new(9, Listing::Stored).json()),
        ("two-frames", Machine::new(1000, Listing::Stored).json() + "\0"),
        ("cyclic-table", table(&job(50, 8, true))),
        ("indented-table", indented(&table(&near), "\t", "\n")),
        ("plain", "\0\u{1}\u{2}".repeat(100)),
    ]
}

#[test]
fn version_1_files_unpack() {
    for (name, original) in originals() {
        assert!(unpack(&golden(name)).unwrap() == original.as_bytes(), "{name}");
    }
}

#[test]
fn version_1_keeps_broker_ranks() {
    assert_eq!(open(&golden("from-flux")).into_table().unwrap(), Table::from_flux(FLUX.as_bytes()).unwrap());
}
