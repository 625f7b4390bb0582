//! Process tables: packing, merging, and Flux's own form.

use forebay_pack::{Error, Table};
use proptest::prelude::*;

use crate::samples::{indented, job, row, table};
use crate::{open, pack, round_trip, seeded, unpack};

fn read(json: impl AsRef<[u8]>) -> Table {
    open(&pack(json)).into_table().unwrap()
}

fn packed(table: &Table) -> Vec<u8> {
    let mut packed = Vec::new();
    table.pack(&mut packed).unwrap();
    packed
}

fn rows_of(table: &Table) -> String {
    String::from_utf8(unpack(&packed(table)).unwrap()).unwrap()
}

#[test]
fn a_table_costs_little_more_than_its_process_ids() {
    for cyclic in [false, true] {
        // Each node's first process id holds 15 bits, and where its gap falls about 4.
        let json = table(&job(1000, 40, cyclic));
        assert!(round_trip(&json) < 2600);
        assert!(round_trip(indented(&json, "  ", "\r\n")) < 2700);
    }
}

#[test]
fn a_table_that_breaks_off_comes_back_exactly() {
    let mut rows = job(1000, 40, false);
    rows[39_000] = rows[39_000].replace(',', " ,");
    let json = table(&rows);
    round_trip(&json);
    round_trip(&json[..json.len() - 2]);
    assert_eq!(rows_of(&read(&json)), table(&job(1000, 40, false)));
}

#[test]
fn a_table_that_is_cut_short_is_not_merged() {
    let json = table(&job(10, 4, false));
    let cut = pack(&json[..json.len() - 2]);
    assert!(matches!(forebay_pack::Packed::read(&cut[..], u64::MAX), Err(Error::Unsuitable(_))));
}

#[test]
fn merged_parts_are_the_whole_packed() {
    for cyclic in [false, true] {
        let rows = job(30, 7, cyclic);
        let part = |node| {
            let host = format!("\"bay{node}\"");
            read(table(&rows.iter().filter(|row| row.contains(&host)).cloned().collect::<Vec<_>>()))
        };
        assert_eq!(packed(&Table::merge((1..=30).rev().map(part)).unwrap()), pack(table(&rows)));
    }
}

#[test]
fn a_rank_given_twice_is_refused() {
    let first = || read(table(&[row(0, 5, "a", "x"), row(7, 6, "a", "x")]));
    for host in ["a", "b"] {
        let second = read(table(&[row(3, 5, host, "x"), row(7, 9, host, "x")]));
        assert!(matches!(Table::merge([first(), second]), Err(Error::DuplicateRank(7))));
    }
}

#[test]
fn rows_with_other_fields_are_not_merged() {
    let json = table(&[row(0, 5, "a", "x").replace('}', r#","note":1}"#)]);
    assert!(Table::from_rows(json.as_bytes()).unwrap_err().to_string().contains("unknown field `note`"));
}

#[test]
fn flux_lists_are_folded_as_the_job_shell_folds_them() {
    let flux = concat!(
        r#"{"hosts":[["n",[[18,-1],[1,-1,2]]],"foo009","foo010"],"executables":[["app",[[-1,-9]]]],"#,
        r#""ids":[[0,9]],"pids":[[1234,3],-1000,3,[2,1,1]],"ranks":[[4,-1],[1,-1,2],2,-9]}"#
    );
    let converted = Table::from_flux(flux.as_bytes()).unwrap();
    let hosts = ["n18", "n18", "n19", "n19", "n20", "n20", "n21", "n21", "foo009", "foo010"];
    let pids = [1234, 1235, 1236, 1237, 237, 240, 242, 243, 245, 246];
    let rows: Vec<_> = (0..10).map(|rank| row(rank, pids[rank], hosts[rank], "app")).collect();
    assert_eq!(rows_of(&converted), table(&rows));
    assert_eq!(open(&packed(&converted)).into_table().unwrap().to_flux().unwrap(), flux);
}

#[test]
fn bad_flux_tables_are_refused() {
    for (ids, pids, reason) in [
        ("[0,1]", "[5]", "differ in length"),
        ("[-1]", "[5]", "-1 is no rank or pid"),
        ("[[0,2000000000,2000000000]]", "[5]", "at most 2^27 rows"),
        ("[[0]]", "[5]", "expected a number"),
    ] {
        let flux = format!(r#"{{"hosts":["a"],"executables":["x"],"ids":{ids},"pids":{pids}}}"#);
        let error = Table::from_flux(flux.as_bytes()).unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
    }
}

/// Rows in rank order, each with the part that it goes to.
fn scattered() -> impl Strategy<Value = Vec<(String, usize)>> {
    let host = r#"n[0-2]|x0?[19]{1,11}c[01]|5b12c7ea726[3a]|é\\"|"#;
    let rows = prop::collection::btree_map(0..90usize, (0..5usize, host, "a|b1", 0..3usize), 0..50);
    rows.prop_map(|rows| {
        let row = |(rank, (step, host, executable, part)): (_, (usize, String, String, _))| {
            (row(rank, 95 + rank * step.pow(10), &host, &executable), part)
        };
        rows.into_iter().map(row).collect()
    })
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn merging_is_associative_and_orders_by_rank(rows in scattered()) {
        let [a, b, c] = [0, 1, 2].map(|part| {
            let rows: Vec<_> = rows.iter().filter(|row| row.1 == part).map(|row| row.0.clone()).collect();
            read(table(&rows))
        });
        let merge = |a: &Table, b: &Table| {
            open(&packed(&Table::merge([a.clone(), b.clone()]).unwrap())).into_table().unwrap()
        };
        let whole = merge(&merge(&a, &b), &c);
        prop_assert_eq!(packed(&whole), packed(&merge(&a, &merge(&c, &b))));
        prop_assert_eq!(rows_of(&whole), table(&rows.into_iter().map(|row| row.0).collect::<Vec<_>>()));
    }

    #[test]
    fn any_table_survives_packing_and_flux(rows in scattered(), reversed: bool) {
        let mut rows: Vec<_> = rows.into_iter().map(|row| row.0).collect();
        let in_order = table(&rows);
        if reversed {
            rows.reverse();
        }
        round_trip(table(&rows));
        let flux = read(table(&rows)).to_flux().unwrap();
        prop_assert_eq!(rows_of(&Table::from_flux(flux.as_bytes()).unwrap()), in_order);
    }
}
