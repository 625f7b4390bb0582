//! Answers from the packed form.

use forebay_pack::Query;
use serde_json::{Value, json};

use crate::samples::{Listing, Machine, indented, job, resource_set, row, table};
use crate::{open, pack};

fn ask(text: &str, query: Query) -> Result<Value, String> {
    let answer = open(&pack(text)).query(query).map_err(|error| error.to_string())?;
    assert!(!answer.contains(&b'\n'));
    Ok(serde_json::from_slice(&answer).unwrap())
}

fn ranges(text: &str) -> String {
    let mut ranges = Vec::new();
    open(&pack(text)).write_ranges(&mut ranges).unwrap();
    String::from_utf8(ranges).unwrap()
}

#[test]
fn a_table_gives_the_row_of_a_rank_and_the_rows_of_a_host() {
    let text = table(&job(4, 3, true));
    let rows: Value = serde_json::from_str(&text).unwrap();
    assert_eq!(ask(&text, Query::Rank(6)).unwrap(), rows[6]);
    assert_eq!(ask(&text, Query::Host("bay2")).unwrap(), json!([rows[1], rows[5], rows[9]]));
    assert_eq!(ask(&text, Query::Rank(12)).unwrap_err(), "holds no rank 12");
    assert_eq!(ask(&text, Query::Host("bay")).unwrap_err(), "holds no host \"bay\"");
}

#[test]
fn a_graph_gives_a_node_with_all_below_it() {
    let text = indented(&Machine::new(12, Listing::Stored).json(), "  ", "\n");
    let whole: Value = serde_json::from_str(&text).unwrap();
    let list = |name: &str| whole["graph"][name].as_array().unwrap().iter();
    let nodes: Vec<_> = list("nodes").filter(|vertex| vertex["metadata"]["rank"] == 1).collect();
    let has = |id: &Value| nodes.iter().any(|vertex| vertex["id"] == *id);
    let edges: Vec<_> = list("edges").filter(|edge| has(&edge["source"]) && has(&edge["target"])).collect();
    assert_eq!((nodes.len(), edges.len()), (17, 32));

    let expected = json!({"graph": {"nodes": nodes, "edges": edges}});
    assert_eq!(ask(&text, Query::Rank(1)).unwrap(), expected);
    assert_eq!(ask(&text, Query::Host("bay002")).unwrap(), expected);
    assert_eq!(ask(&text, Query::Host("core1")).unwrap_err(), "holds no host \"core1\"");
}

#[test]
fn a_resource_set_matches_hosts_to_sorted_ranks() {
    let expected =
        json!({"rank": 1, "hostname": "bay002", "children": {"core": "0-11", "gpu": "0-1"}, "properties": ["fast"]});
    assert_eq!(ask(&resource_set(false), Query::Rank(1)).unwrap(), expected);
    assert_eq!(ask(&resource_set(false), Query::Host("bay002")).unwrap(), expected);

    let answer = ask(&resource_set(true), Query::Host("bay006")).unwrap();
    assert_eq!((&answer["rank"], &answer["children"]), (&json!(5), &json!({"core": "0-3"})));
    assert_eq!(answer["graph"]["nodes"].as_array().unwrap().len(), 17);
}

#[test]
fn a_question_with_no_sure_answer_is_refused() {
    let json = Machine::new(2, Listing::Stored).json();
    let oversized = json.replacen("\"rank\":1", &format!("\"rank\":1,\"x\":\"{}\"", "x".repeat(40_000)), 1);
    for (text, reason) in [
        ("hello", "holds no graph"),
        (&format!("{},", resource_set(true)), "not a valid resource set"),
        (&json.repeat(2), "several graphs"),
        (&oversized, "over 32 KiB"),
    ] {
        let error = ask(text, Query::Rank(0)).unwrap_err();
        assert!(error.contains(reason), "{error}");
    }
}

#[test]
fn ranges_show_references_and_differences() {
    let shown = ranges(&Machine::new(32, Listing::Stored).json());
    let cores = "384 vertices like {\"id\":\"101\",\"metadata\":{\"type\":\"core\",\"name\":\"core0\",";
    for expected in [cores, "  name core[0-11]x32\n", "  name bay[001-032]\n", "  rank [0-31]*12\n"] {
        assert!(shown.contains(expected), "{expected} is not in {shown}");
    }

    let rows: Vec<_> = (0..40).map(|rank| row(rank, 70 + rank % 4, &format!("bay{}", rank / 4 + 1), "app")).collect();
    assert_eq!(ranges(&table(&rows)), "4 of \"app\" on bay[1-10]\n  mpi_rank [0-39]\n  pid [70-73]x10\n");
    assert!(ranges(&resource_set(false)).starts_with("resources on bay[001-004],bay[005-006]\n  rank [4-5] {"));
}
