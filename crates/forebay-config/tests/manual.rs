//! The manual is generated from the table.

#[test]
fn the_manual_is_current() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/options.md");
    if std::env::var_os("UPDATE_MANUAL").is_some() {
        std::fs::write(path, forebay_config::manual()).unwrap();
    }
    let current = std::fs::read_to_string(path).unwrap() == forebay_config::manual();
    assert!(current, "docs/options.md is stale; run: UPDATE_MANUAL=1 cargo test -p forebay-config");
}
