//! No packed file causes a panic, a hang or too much output. The golden files of `forebay-pack` make a good corpus.

#![no_main]

use std::io::sink;

use forebay_pack::{Packed, Query, Table, unpack};

const SIZE_MAX: u64 = 1 << 18;

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    // With its checksum made good, the damage reaches the decoders.
    let body = &file[..file.len().saturating_sub(4)];
    let file = [body, &crc32fast::hash(body).to_le_bytes()].concat();

    let mut output = Vec::new();
    let _ = unpack(&file[..], &mut output, SIZE_MAX);
    assert!(output.len() as u64 <= SIZE_MAX);

    let Ok(packed) = Packed::read(&file[..], SIZE_MAX) else { return };
    let _ = match file.len() % 3 {
        0 => packed.query(Query::Rank(1)).map(drop),
        1 => packed.query(Query::Host("bay002")).map(drop),
        _ => packed.write_ranges(sink()),
    };
    if let Ok(table) = packed.into_table().and_then(|table| Table::merge([table])) {
        let _ = table.to_flux();
        table.pack(sink()).unwrap();
    }
});
