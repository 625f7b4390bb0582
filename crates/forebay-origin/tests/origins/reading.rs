//! What every origin promises a reader.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use forebay_origin::{Cloud, Error, Kind};
use futures::{StreamExt, TryStreamExt};

use crate::store::{Store, noise};

crate::on_stores!([directory, memory, s3, gcs, azure] [
    a_tree_lists_as_it_stats,
    missing_names_are_not_found,
    ranges_are_exact,
    another_version_is_never_read,
    awkward_names_stay_apart,
]);

pub const AWKWARD_NAMES: [&str; 24] = [
    "a",
    "a ",
    " a",
    "a b",
    "a+b",
    "a%20b",
    "a%",
    "%2F",
    "a\t",
    "\ta",
    "a\n",
    "a\nb",
    "a\rb",
    "a\u{1}",
    "a\u{7f}",
    "a\u{a0}",
    "a?b=c&d",
    "a#b",
    "<a>&\"'",
    "é",
    "e\u{301}",
    "日本😀",
    "A",
    "..a",
];

impl Store {
    /// Azurite fails to list a directory with a name that XML cannot carry.
    pub fn awkward_names(&self) -> Vec<&'static str> {
        let mut names = AWKWARD_NAMES.to_vec();
        names.retain(|name| !(self.is(Cloud::Azure) && name.contains('\u{1}')));
        names.sort();
        names
    }
}

async fn a_tree_lists_as_it_stats(store: Store) {
    assert_eq!(store.stat("").await.unwrap().kind, Kind::Directory);
    assert_eq!(store.names("").await, [""; 0]);
    for name in ["file", "empty/", "deep/er/file", "deep.txt", "deeper/", "deeper/x"] {
        store.plant(name, if name.ends_with('/') { "" } else { "12345" }).await;
    }
    assert_eq!(store.names("").await, ["deep", "deep.txt", "deeper", "empty", "file"]);
    assert_eq!(store.names("deep").await, ["er"]);
    assert_eq!(store.names("deeper").await, ["x"]);
    assert_eq!(store.names("empty").await, [""; 0]);
    for expected in [None, Some(Kind::File), Some(Kind::Directory), Some(Kind::Symlink)] {
        let file = store.origin.stat(Path::new("deep/er/file"), expected).await.unwrap();
        assert_eq!((file.kind, file.size), (Kind::File, 5));
        assert!(file.modified > std::time::UNIX_EPOCH && !file.version.0.is_empty());
        for directory in ["deep", "empty"] {
            let directory = store.origin.stat(Path::new(directory), expected).await.unwrap();
            assert_eq!((directory.kind, directory.version.0.len()), (Kind::Directory, 0));
        }
    }
    assert!(store.origin.read_link(Path::new("file")).await.is_err());
    assert!(store.origin.traffic().requests > 0);
}

async fn missing_names_are_not_found(store: Store) {
    store.plant("dir/file", "x").await;
    let names: [&[u8]; 7] = [b"no", b"di", b"dir/fil", b"dir/file/x", b"no/no", b"\xff", b"dir/../dir/file"];
    for name in names.map(OsStr::from_bytes) {
        assert_eq!(store.stat(name).await, Err(Error::NotFound), "{name:?}");
        assert_eq!(store.origin.list(name.as_ref()).try_concat().await, Err(Error::NotFound), "{name:?}");
    }
    assert_eq!(store.origin.list("dir/file".as_ref()).try_concat().await, Err(Error::NotFound));
}

async fn ranges_are_exact(store: Store) {
    let content = noise(9 << 20, 1);
    store.plant("file", &content).await;
    store.plant("empty", "").await;
    let attr = store.stat("file").await.unwrap();
    let size = content.len();
    for range in [0..size, 0..1, size - 1..size, 7..7, 4095..70_001] {
        let read = store.read("file", &attr, range.start as u64..range.end as u64).await.unwrap();
        assert!(read == content[range.clone()], "{range:?}");
    }
    assert_eq!(store.origin.traffic().bytes_in, size as u64 + 2 + 70_001 - 4095);
    assert_eq!(store.content("empty").await, b"");
}

async fn another_version_is_never_read(store: Store) {
    let (old, new) = (noise(9 << 20, 1), noise(9 << 20, 2));
    store.plant("file", &old).await;
    store.settle().await;
    let attr = store.stat("file").await.unwrap();
    let mut begun = store.origin.read(Path::new("file"), &attr, 0..attr.size);
    let mut read = begun.next().await.unwrap().unwrap().to_vec();
    store.plant("file", &new).await;
    while let Some(chunk) = begun.next().await {
        match chunk {
            Ok(chunk) => read.extend(&chunk[..]),
            Err(error) => assert_eq!(error, Error::Changed),
        }
    }
    assert!(old.starts_with(&read));
    assert_eq!(store.read("file", &attr, 0..10).await, Err(Error::Changed));
    let attr = store.stat("file").await.unwrap();
    assert_eq!(store.read("file", &attr, 0..10).await.unwrap(), new[..10]);
    store.uproot("file").await;
    assert_eq!(store.read("file", &attr, 0..10).await, Err(Error::Changed));
}

async fn awkward_names_stay_apart(store: Store) {
    let names = store.awkward_names();
    for name in &names {
        store.plant(&format!("files/{name}"), name).await;
        store.plant(&format!("directories/{name}/{name}"), name).await;
    }
    assert_eq!(store.names("files").await, names);
    assert_eq!(store.names("directories").await, names);
    for name in names {
        assert_eq!(store.content(format!("files/{name}")).await, name.as_bytes());
        assert_eq!(store.content(format!("directories/{name}/{name}")).await, name.as_bytes());
    }
}
