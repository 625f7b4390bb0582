//! What only a directory origin does.

use std::os::unix::fs::symlink;
use std::path::Path;

use forebay_origin::{Error, Kind, Location, OriginOptions};
use futures::TryStreamExt;

#[tokio::test]
async fn lists_and_reads_and_follows_no_symlink() {
    let root = tempfile::tempdir().unwrap();
    std::fs::create_dir(root.path().join("d")).unwrap();
    std::fs::write(root.path().join("d/f"), "hello").unwrap();
    symlink("d", root.path().join("l")).unwrap();
    let location = Location::Directory(root.path().into());
    let origin = forebay_origin::open(&location, &OriginOptions::default()).await.unwrap();
    assert_eq!(origin.list(Path::new("")).try_concat().await.unwrap().len(), 2);
    assert_eq!(origin.stat(Path::new("l"), Some(Kind::File)).await.unwrap().kind, Kind::Symlink);
    assert_eq!(origin.stat(Path::new("l/f"), None).await, Err(Error::NotFound));
    let path = Path::new("d/f");
    let attr = origin.stat(path, None).await.unwrap();
    assert_eq!(origin.read(path, &attr, 1..4).try_collect::<Vec<_>>().await.unwrap().concat(), b"ell");
    std::fs::write(root.path().join(path), "longer").unwrap();
    assert_eq!(origin.read(path, &attr, 1..4).try_next().await, Err(Error::Changed));
}
