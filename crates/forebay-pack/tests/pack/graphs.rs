//! Graphs come back exactly, however they are written, and their structure is found.

use forebay_pack::Order;
use proptest::prelude::*;

use crate::samples::{Listing, Machine, graph, indented, noise, resource_set};
use crate::{pack, pack_as, round_trip, seeded, unpack};

const LISTINGS: [Listing; 3] = [Listing::Stored, Listing::ChildrenFirst, Listing::ParentsFirst];

#[test]
fn a_regular_machine_packs_as_small_whatever_its_size() {
    for listing in LISTINGS {
        // The larger is several times the length that packing looks ahead.
        let [small, large] = [30, 3000].map(|nodes| round_trip(Machine::new(nodes, listing).json()));
        assert!(small < 220 && large < 220, "{listing:?}: {small} and {large} bytes");
    }
}

#[test]
fn an_irregularity_costs_a_few_bytes() {
    for listing in LISTINGS {
        let size = round_trip(Machine::new(400, listing).irregular().json());
        assert!(size < 650, "{listing:?}: {size} bytes for about 50 odd nodes");
    }
}

#[test]
fn structure_is_found_in_any_layout() {
    let machine = Machine::new(50, Listing::ParentsFirst);
    let (json, (vertices, edges)) = (machine.json(), machine.records());
    let keyed: Vec<_> = vertices.iter().map(|v| v.replacen(r#"{"id":"#, "", 1).replacen(",", ":{", 1)).collect();
    for (layout, text) in [
        ("indented", indented(&json, "    ", "\n")),
        ("from Windows", format!("\u{feff}{}", indented(&json, "\t", "\r\n"))),
        ("spaced", json.replace(',', ", ").replace(':', ": ")),
        ("escaped slashes", json.replace('/', "\\/")),
        ("edges first", format!(r#"{{"edges":[{}],"nodes":[{}]}}"#, edges.join(","), vertices.join(","))),
        ("version 2", format!(r#"{{"nodes":{{{}}},"edges":[{}]}}"#, keyed.join(","), edges.join(","))),
        ("in a log", format!("INFO: one\n{json}INFO: two\n{json}")),
        ("in R", resource_set(true)),
        ("no edges", graph(&vertices, &[])),
        ("no root", graph(&vertices[1..], &edges)),
        (
            "text ids",
            json.replace(r#""id":""#, r#""id":"v"#).replace(r#"ce":""#, r#"ce":"v"#).replace(r#"et":""#, r#"et":"v"#),
        ),
    ] {
        let size = round_trip(text);
        assert!(size < 330, "{layout}: {size} bytes");
    }
}

#[test]
fn spelling_survives() {
    let json = Machine::new(3, Listing::Stored).json();
    let long = format!("\"{}\"", "x".repeat(40_000));
    let odd_values: [&[u8]; 13] = [
        b"-0",
        b"0.0",
        b"1E+007",
        b"123456789012345678901234567890123456789000",
        br#""\u00e9 \ud800 \" \\""#,
        b"\"\xff\xc3\"",
        b"\"\x01\"",
        br#"1,"x":1"#,
        br#""5b12c7ea7263 00000000-0000-4000-a000-00000000000f""#,
        br#"{"nodes":[{"id":"9"}],"paths":{"a":"//"}}"#,
        b"}]",
        b"\"",
        long.as_bytes(),
    ];
    let (before, after) = json.split_at(json.find(r#""uniq_id":7"#).unwrap());
    for value in odd_values {
        round_trip([before.as_bytes(), b"\"x\":", value, b",", after.as_bytes()].concat());
    }
    round_trip(json.replace("/rack0", &"/deep".repeat(28)));
    round_trip(json.replace("/rack0", &"/deep".repeat(99)));
}

#[test]
fn other_input_is_as_small_as_zstd_makes_it() {
    let random = |length| (0..length).map(|n| noise(n) as u8).collect::<Vec<_>>();
    let prose: String = (0..600_000).map(|n| ["the ", "bay ", "fills\n", "at ", "night, "][noise(n) % 5]).collect();
    let counting: String = (0..1_000_000).map(|n| format!("{n}\n")).collect();
    let unclosed = r#""nodes":[{"#.repeat(100_000);
    for bytes in [
        &b""[..],
        b"x",
        b"[]",
        b"{}\n",
        &random(100),
        &random(3 << 20),
        prose.as_bytes(),
        counting.as_bytes(),
        unclosed.as_bytes(),
    ] {
        assert!(round_trip(bytes) <= zstd::encode_all(bytes, 3).unwrap().len() + 32);
    }
}

#[test]
fn a_graph_followed_by_binary_keeps_its_gain() {
    let json = Machine::new(1000, Listing::Stored).json();
    assert!(round_trip([json.as_bytes(), &[0; 1000]].concat()) < 300);
}

#[test]
fn a_graph_past_the_limit_on_distinct_text_comes_back_exactly() {
    let word = |n: usize| n.to_string().bytes().map(|digit| char::from(digit - b'0' + b'k')).collect::<String>();
    let vertices: Vec<_> = (0..3000).map(|n| format!(r#"{{"id":"{n}","note":"{}"}}"#, word(n).repeat(1000))).collect();
    let json = graph(&vertices, &[]);
    for order in [Order::Keep, Order::Sort] {
        assert!(unpack(&pack_as(&json, order)).unwrap() == json.as_bytes());
    }
}

#[test]
fn a_shuffled_graph_sorts_to_the_same_bytes_as_an_ordered_one() {
    let (mut vertices, mut edges) = Machine::new(60, Listing::Stored).irregular().records();
    let ordered = graph(&vertices, &edges);
    fastrand::Rng::with_seed(1).shuffle(&mut vertices);
    fastrand::Rng::with_seed(2).shuffle(&mut edges);
    let sorted = pack_as(graph(&vertices, &edges), Order::Sort);
    assert_eq!(sorted, pack_as(&ordered, Order::Sort));
    assert!(sorted.len() <= pack(&ordered).len());
}

#[test]
fn lists_without_ids_are_not_sorted() {
    let points: Vec<_> = (0..200).rev().map(|n| format!(r#"{{"paths":{{"a":"/p{n}/q"}}}}"#)).collect();
    let json = graph(&points, &[]);
    assert_eq!(unpack(&pack_as(&json, Order::Sort)).unwrap(), json.as_bytes());
}

/// Small graphs in which ids repeat, edges dangle, and paths clash or lack parents.
fn tangled() -> impl Strategy<Value = (Vec<String>, Vec<String>)> {
    let vertex = r#"\{"id":"[0-9a]{1,2}"(,"n":[1-9]{1,21})?(,"paths":\{"c":"a?(/[ab]?[01]{0,2}){0,4}"\})?\}"#;
    let edge = r#"\{"source":"[0-9a]{1,2}","target":"[0-9a]"(,"w":[0-9])?\}"#;
    (prop::collection::vec(vertex, 0..40), prop::collection::vec(edge, 0..40))
}

fn records(json: &[u8], list: &str) -> Vec<String> {
    let document: serde_json::Value = serde_json::from_slice(json).unwrap();
    let mut records: Vec<_> = document["graph"][list].as_array().unwrap().iter().map(|it| it.to_string()).collect();
    records.sort();
    records
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn any_graph_comes_back_exactly((vertices, edges) in tangled()) {
        round_trip(graph(&vertices, &edges));
    }

    #[test]
    fn sorting_keeps_every_record((vertices, edges) in tangled()) {
        let json = graph(&vertices, &edges);
        let sorted = unpack(&pack_as(&json, Order::Sort)).unwrap();
        for list in ["nodes", "edges"] {
            prop_assert_eq!(records(&sorted, list), records(json.as_bytes(), list));
        }
    }

    #[test]
    fn any_machine_comes_back_exactly(nodes in 0..40usize, cores in 0..9usize, listing in 0..3usize, irregular: bool) {
        round_trip(Machine { nodes, cores, listing: LISTINGS[listing], irregular }.json());
    }

    #[test]
    fn any_text_comes_back_exactly(text in r#"([ \n{}\[\],:"0-9\x00]|"nodes":\[\{|"edges":\[\{|"id":"|é){0,60}"#) {
        round_trip(text);
    }
}
