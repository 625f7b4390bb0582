//! Whatever a peer sends is refused, or is frames that read back the same.

#![no_main]

use forebay_peers::frame;
use futures::FutureExt;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut stream = bytes;
    while let Ok(read) = frame::read(&mut stream).now_or_never().unwrap() {
        assert!(read.1.len() <= frame::PAYLOAD_BYTES_MAX);
        assert_eq!(frame::read(&mut &frame::encode(&read)[..]).now_or_never().unwrap().unwrap(), read);
    }
});
