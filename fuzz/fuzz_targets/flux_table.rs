//! A table from Flux's job shell survives packing, and converting back.

#![no_main]

use forebay_pack::{Packed, Table};

libfuzzer_sys::fuzz_target!(|json: &[u8]| {
    // Long numbers rightly make millions of rows, which would only slow the search.
    if json.windows(4).any(|window| window.iter().all(u8::is_ascii_digit)) {
        return;
    }
    let Ok(table) = Table::from_flux(json) else { return };
    let mut packed = Vec::new();
    table.pack(&mut packed).unwrap();
    assert_eq!(Packed::read(&packed[..], u64::MAX).unwrap().into_table().unwrap(), table);
    let flux = table.to_flux().unwrap();
    assert_eq!(Table::from_flux(flux.as_bytes()).unwrap().to_flux().unwrap(), flux);
});
