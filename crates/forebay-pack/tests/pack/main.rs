//! The crate as its users see it.

mod damage;
mod golden;
mod graphs;
mod queries;
mod real_files;
mod samples;
mod tables;

use forebay_pack::{DEFAULT_SIZE_MAX, Order, Packed};
use proptest::test_runner::{Config, RngSeed};

fn pack_as(bytes: impl AsRef<[u8]>, order: Order) -> Vec<u8> {
    let mut packed = Vec::new();
    forebay_pack::pack(bytes.as_ref(), &mut packed, order).unwrap();
    packed
}

fn pack(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    pack_as(bytes, Order::Keep)
}

fn unpack(packed: &[u8]) -> forebay_pack::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    forebay_pack::unpack(packed, &mut bytes, DEFAULT_SIZE_MAX).map(|()| bytes)
}

fn open(packed: &[u8]) -> Packed {
    Packed::read(packed, DEFAULT_SIZE_MAX).unwrap()
}

/// Checks that `bytes` come back exactly, and returns how small they packed.
#[track_caller]
fn round_trip(bytes: impl AsRef<[u8]>) -> usize {
    let (bytes, packed) = (bytes.as_ref(), pack(&bytes));
    assert!(unpack(&packed).unwrap() == bytes, "changed: {:.2000}", String::from_utf8_lossy(bytes));
    packed.len()
}

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(526), failure_persistence: None, ..Config::default() }
}
