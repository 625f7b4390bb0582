//! Files that Flux wrote, each stored under xz.

use std::path::Path;
use std::process::Command;

use crate::round_trip;

#[test]
#[ignore = "needs ../shared"]
fn real_files_come_back_exactly_and_far_smaller_than_xz() {
    let folder = Path::new(&std::env::var_os("FOREBAY_SHARED").expect("FOREBAY_SHARED is set")).join("flux");
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let paths: Vec<_> = paths.filter(|path| path.extension().is_some_and(|extension| extension == "xz")).collect();
    assert!(!paths.is_empty());
    for path in paths {
        let original = Command::new("xz").arg("-dc").arg(&path).output().unwrap().stdout;
        let (size, xz_size) = (round_trip(&original), path.metadata().unwrap().len() as usize);
        assert!(!original.is_empty() && size <= 600.min(xz_size / 2), "{}: {size} bytes", path.display());
    }
}
