//! Text that parses prints as text with the same meaning.

#![no_main]

use forebay_hostlist::{Hostlist, Idset, TaskMap};

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(list) = text.parse::<Hostlist>() {
        let again: Hostlist = list.to_string().parse().unwrap();
        assert!(list.len() == again.len() && list.iter().take(50).eq(again.iter().take(50)));
        let hosts: Vec<_> = list.iter().take(50).collect();
        let folded: Hostlist = hosts.iter().collect::<Hostlist>().to_string().parse().unwrap();
        assert!(folded.iter().eq(hosts));
    }
    if let Ok(set) = text.parse::<Idset>() {
        assert_eq!(set.to_string().parse(), Ok(set));
    }
    if let Ok(map) = TaskMap::from_raw(text) {
        assert_eq!(TaskMap::from_raw(&map.to_raw().unwrap()), Ok(map));
    }
});
