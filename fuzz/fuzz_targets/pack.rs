//! Any bytes come back exactly, and sorting them gives a file that unpacks.

#![no_main]

use forebay_pack::{Order, pack, unpack};

libfuzzer_sys::fuzz_target!(|original: &[u8]| {
    let order = if original.len() % 4 == 0 { Order::Sort } else { Order::Keep };
    let (mut packed, mut unpacked) = (Vec::new(), Vec::new());
    pack(original, &mut packed, order).unwrap();
    unpack(&packed[..], &mut unpacked, u64::MAX).unwrap();
    assert!(order == Order::Sort || unpacked == original);
});
