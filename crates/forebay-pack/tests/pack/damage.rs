//! Bad input is an error: never a panic, a hang or a wrong byte.

use std::io;

use forebay_pack::{Error, Packed, Query};

use crate::samples::{Listing, Machine, indented, job, noise, resource_set, table};
use crate::{pack, round_trip, unpack};

fn originals() -> [Vec<u8>; 5] {
    [
        Machine::new(12, Listing::Stored).irregular().json().into(),
        indented(&resource_set(true), " ", "\n").into(),
        table(&job(9, 5, true)).into(),
        indented(&table(&job(3, 2, false)), " ", "\n").into(),
        (0..300).map(|n| (noise(n) % 7) as u8).collect(),
    ]
}

/// Changes, drops or repeats a few stretches.
fn mutate(bytes: &mut Vec<u8>, rng: &mut fastrand::Rng) {
    for _ in 0..rng.usize(1..4) {
        let start = rng.usize(..bytes.len());
        let end = bytes.len().min(start + rng.usize(1..30));
        match rng.u8(..4) {
            0 => bytes[start] = rng.u8(..),
            1 => bytes[start] = rng.choice(*b"\"\\/{}[],:019 -").unwrap(),
            2 if end - start < bytes.len() => drop(bytes.drain(start..end)),
            _ => drop(bytes.splice(start..start, bytes[start..end].to_vec())),
        }
    }
}

#[test]
fn every_cut_flip_and_addition_is_noticed() {
    for packed in originals().map(pack) {
        for index in 0..packed.len() {
            assert!(unpack(&packed[..index]).is_err());
            for bit in 0..8 {
                let mut flipped = packed.clone();
                flipped[index] ^= 1 << bit;
                assert!(unpack(&flipped).is_err());
            }
        }
        assert!(matches!(unpack(&[&packed[..], b"\n"].concat()), Err(Error::Damaged)));
    }
}

#[test]
fn other_files_and_later_versions_are_named() {
    assert!(matches!(unpack(b"{}"), Err(Error::NotPacked)));
    assert!(matches!(unpack(b"\xfbP\x02..."), Err(Error::Version(2))));
}

#[test]
fn a_size_past_the_limit_is_refused_before_any_output() {
    for original in originals() {
        let (packed, size, mut output) = (pack(&original), original.len() as u64, Vec::new());
        assert!(matches!(forebay_pack::unpack(&packed[..], &mut output, size - 1), Err(Error::TooLarge { .. })));
        assert!(output.is_empty());
        forebay_pack::unpack(&packed[..], &mut output, size).unwrap();
    }
}

#[test]
fn a_stream_of_unknown_size_stops_at_the_limit() {
    let (packed, mut output) = (pack(vec![0; 5 << 20]), Vec::new());
    assert!(matches!(forebay_pack::unpack(&packed[..], &mut output, 1 << 20), Err(Error::TooLarge { .. })));
    assert!(output.len() <= 1 << 20);
}

#[test]
fn mutated_originals_come_back_exactly() {
    let mut rng = fastrand::Rng::with_seed(3);
    for original in originals() {
        for _ in 0..60 {
            let mut bytes = original.clone();
            mutate(&mut bytes, &mut rng);
            round_trip(bytes);
        }
    }
}

#[test]
fn forged_files_fail_or_keep_to_their_declared_size() {
    let mut rng = fastrand::Rng::with_seed(4);
    for packed in originals().map(pack) {
        for _ in 0..100 {
            // With its checksum made good, the damage reaches the decoders.
            let mut forged = packed[..packed.len() - 4].to_vec();
            let index = rng.usize(3..forged.len());
            forged[index] = rng.u8(..);
            forged.extend(crc32fast::hash(&forged).to_le_bytes());

            let mut output = Vec::new();
            let _ = forebay_pack::unpack(&forged[..], &mut output, 1 << 20);
            assert!(output.len() <= 1 << 20);
            if let Ok(file) = Packed::read(&forged[..], 1 << 20) {
                let _ = (file.query(Query::Rank(1)), file.write_ranges(io::sink()));
            }
        }
    }
}
