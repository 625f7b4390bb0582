//! The test vectors of Flux RFCs 22, 29 and 34, and properties of each notation.

use std::collections::BTreeSet;

use forebay_hostlist::{Block, Hostlist, Idset, TaskMap};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn hosts(text: &str) -> Vec<String> {
    text.parse::<Hostlist>().unwrap().iter().collect()
}

#[test]
fn hostlists_expand_as_in_rfc_29() {
    for (list, expanded) in [
        ("", ""),
        ("foox,fooy,fooz", "foox,fooy,fooz"),
        ("foo1,foo1,foo1", "foo1,foo1,foo1"),
        ("[1-3,5-6]", "1,2,3,5,6"),
        ("foo[1-5]", "foo1,foo2,foo3,foo4,foo5"),
        ("foo[0-4]-eth2", "foo0-eth2,foo1-eth2,foo2-eth2,foo3-eth2,foo4-eth2"),
        ("[00-02]", "00,01,02"),
        ("[00-2]", "00,01,02"),
        ("foo[1,1,2,1]", "foo1,foo1,foo2,foo1"),
        ("[005,4,11-13]", "005,004,011,012,013"),
    ] {
        assert_eq!(hosts(list).join(","), expanded);
    }
}

#[test]
fn hosts_fold_into_brackets() {
    let list: Hostlist = ["login", "n099", "n100", "n101", "n7-ib", "n9-ib", "x1"].into_iter().collect();
    assert_eq!(list.to_string(), "login,n[099-101],n[7,9]-ib,x1");
}

#[test]
fn space_around_hosts_is_ignored() {
    assert_eq!(hosts(" a, b[1-2]\r\n"), ["a", "b1", "b2"]);
}

#[test]
fn a_huge_hostlist_is_searched_without_expanding_it() {
    let list: Hostlist = "a,n[0-4294967295]".parse().unwrap();
    assert_eq!(list.len(), (1 << 32) + 1);
    assert_eq!(list.position("n4294967295"), Some(1 << 32));
    assert_eq!(list.position("n01"), None);
}

#[test]
fn malformed_hostlists_are_refused() {
    for text in ["n[", "n]", "n[]", "n[3-1]", "n[a]", "n[1][2]", "a,,b", "a b", "n[+1]", "n[4294967296]"] {
        assert!(text.parse::<Hostlist>().is_err(), "{text}");
    }
}

#[test]
fn idsets_follow_rfc_22() {
    for text in ["1,2,3,5,6,42", "1-3,5-6,42", "[1-3,5-6,42]"] {
        assert_eq!(text.parse::<Idset>().unwrap().to_string(), "1-3,5-6,42");
    }
    for text in ["01", "2,1", "1,1", "1-3,3", "3-1", "-1", "[1", "1,", "a"] {
        assert!(text.parse::<Idset>().is_err(), "{text}");
    }
}

#[test]
fn task_maps_convert_as_in_rfc_34() {
    for (raw, blocks) in [
        ("", "[]"),
        ("0", "[[0,1,1,1]]"),
        ("0;1", "[[0,2,1,1]]"),
        ("0-1", "[[0,1,2,1]]"),
        ("0-1;2-3", "[[0,2,2,1]]"),
        ("0,2;1,3", "[[0,2,1,2]]"),
        ("1;0", "[[1,1,1,1],[0,1,1,1]]"),
        ("0-3;4-7;8-11;12-15", "[[0,4,4,1]]"),
        ("0,4,8,12;1,5,9,13;2,6,10,14;3,7,11,15", "[[0,4,1,4]]"),
        ("0-1,8-9;2-3,10-11;4-5,12-13;6-7,14-15", "[[0,4,2,2]]"),
        ("0-1;2-3;4-5;6-7;8-11;12-15", "[[0,4,2,1],[4,2,4,1]]"),
        ("0,6;1,7;2,8;3,9;4,10,12,14;5,11,13,15", "[[0,6,1,2],[4,2,1,2]]"),
        ("14-15;12-13;10-11;8-9;4-7;0-3", "[[5,1,4,1],[4,1,4,1],[3,1,2,1],[2,1,2,1],[1,1,2,1],[0,1,2,1]]"),
        ("0-1;2-3;4-5;6-7;8-9;12-13;10-11;14-15", "[[0,5,2,1],[6,1,2,1],[5,1,2,1],[7,1,2,1]]"),
        ("12-15;8-11;4-7;0-3", "[[3,1,4,1],[2,1,4,1],[1,1,4,1],[0,1,4,1]]"),
    ] {
        let map = TaskMap::from_raw(raw).unwrap();
        assert_eq!(map.to_string(), blocks);
        assert_eq!(map.to_raw().unwrap(), raw);
    }
}

#[test]
fn impossible_task_maps_are_refused() {
    assert!(TaskMap::from_raw("0;0").is_err());
    assert!(TaskMap::from_raw("0;2").is_err());
    let huge = Block { first_node: 0, nodes: u32::MAX, tasks_per_node: 1, repeats: u32::MAX };
    assert!(TaskMap(vec![huge]).to_raw().is_err());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(29), ..Default::default() })]

    #[test]
    fn any_hosts_survive_their_hostlist(names in vec("[ab][019]{0,3}(-x[01]?)?", 0..20)) {
        let list: Hostlist = names.iter().collect::<Hostlist>().to_string().parse().unwrap();
        prop_assert_eq!(&list.iter().collect::<Vec<_>>(), &names);
        for (index, name) in (0..).zip(&names) {
            prop_assert_eq!(list.get(index), Some(name.clone()));
            prop_assert_eq!(list.position(name), names.iter().position(|other| other == name).map(|at| at as u64));
        }
    }

    #[test]
    fn an_idset_agrees_with_a_set(a in vec(0..40u32, 0..30), b in vec(0..40u32, 0..30)) {
        let expected: BTreeSet<u32> = a.iter().chain(&b).copied().collect();
        let set: Idset = Idset::union(&[a.into_iter().collect(), b.into_iter().collect()]).to_string().parse().unwrap();
        prop_assert!(set.iter().eq(expected.iter().copied()));
        for (index, id) in (0..).zip(expected) {
            prop_assert_eq!((set.get(index), set.position(id)), (Some(id), Some(index)));
        }
    }

    #[test]
    fn a_hostlist_that_parses_prints_as_the_same_hosts(text in "[n0-2,\\[\\]-]{0,9}") {
        if let Ok(list) = text.parse::<Hostlist>() {
            prop_assert_eq!(hosts(&list.to_string()), hosts(&text));
        }
    }
}
