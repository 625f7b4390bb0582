//! How objects that other programs wrote show as files.

use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use forebay_origin::{Cloud, Error, Kind};
use futures::TryStreamExt;

use crate::proxy::respond;
use crate::store::{Bucket, Store};

crate::on_stores!([s3, gcs, azure] [
    a_known_kind_takes_one_request,
    pages_of_any_size_give_each_name_once,
    a_survey_gives_only_whole_listings,
    a_bare_prefix_needs_implicit_dirs,
    gzip_reads_as_stored,
]);

async fn a_known_kind_takes_one_request(store: Store) {
    store.plant("dir/file", "x").await;
    for (path, kind) in [("dir", Kind::Directory), ("dir/file", Kind::File)] {
        let before = store.origin.traffic().requests;
        assert_eq!(store.origin.stat(Path::new(path), Some(kind)).await.unwrap().kind, kind);
        assert_eq!(store.origin.traffic().requests - before, 1);
    }
}

async fn pages_of_any_size_give_each_name_once(store: Store) {
    let mut names = vec!["a", "b", "b!", "b-1", "b.2", "c", "d"];
    for name in ["a", "b/x", "b!", "b-1/x", "b.2", "c", "d/", "d/x"] {
        store.plant(name, "").await;
    }
    // MinIO cannot list a file and a directory of one name.
    if !store.is(Cloud::S3) {
        store.plant("b", "shadowed").await;
        names.insert(2, "b\n");
    }
    for size in [1, 2, 3, 100] {
        let bucket = Bucket { prefix: store.bucket().prefix.clone(), ..Bucket::new(store.bucket().cloud).await };
        let paged = bucket.store_with_pages_of(size).await;
        assert_eq!(paged.names("").await, names, "pages of {size}");
        let pages = paged.origin.list(Path::new("")).try_collect::<Vec<_>>().await.unwrap();
        assert_eq!(pages.len() > 1, size < 100);
    }
    if !store.is(Cloud::S3) {
        assert_eq!(store.stat("b").await.unwrap().kind, Kind::Directory);
        assert_eq!(store.content("b\n").await, b"shadowed");
        store.plant("b\n", "really so named").await;
        assert_eq!(store.names("").await, names);
        assert_eq!(store.content("b\n").await, b"really so named");
    }
}

async fn a_survey_gives_only_whole_listings(store: Store) {
    for name in ["t/a", "t/b/c/1", "t/b/c/2", "t/b/d/", "t/b/e", "t/f/g/h/3", "t/f/i", "t/j", "u/other"] {
        store.plant(name, "").await;
    }
    // MinIO refuses such keys, and Azurite tidies them.
    if store.is(Cloud::Gcs) {
        store.plant("t/k//unreachable", "").await;
        store.plant("t/b", "shadowed").await;
    }
    let mut counts = Vec::new();
    for size in [1, 4, 7, 100] {
        let bucket = Bucket { prefix: store.bucket().prefix.clone(), ..Bucket::new(store.bucket().cloud).await };
        let listings = bucket.store_with_pages_of(size).await.origin.survey(Path::new("t")).await.unwrap();
        for (directory, entries) in &listings {
            let mut names: Vec<_> = entries.iter().map(|entry| entry.name.to_str().unwrap()).collect();
            names.sort_unstable();
            assert_eq!(names, store.names(directory.to_str().unwrap()).await, "{directory:?} in pages of {size}");
        }
        counts.push(listings.len());
    }
    let all = 7 + usize::from(store.is(Cloud::Gcs));
    assert!(counts[0] == 0 && (1..all).contains(&counts[2]) && counts[3] == all, "{counts:?}");
}

async fn a_bare_prefix_needs_implicit_dirs(store: Store) {
    for name in ["bare/x", "marked/", "marked/x"] {
        store.plant(name, "").await;
    }
    let strict = store.bucket().clone().store(|options| options.implicit_dirs = false).await;
    assert_eq!(strict.names("").await, ["marked"]);
    assert_eq!(strict.stat("bare").await, Err(Error::NotFound));
}

async fn gzip_reads_as_stored(store: Store) {
    let packed = b"\x1f\x8b\x08\0\0\0\0\0\0\x03\x4b\x04\0\x43\xbe\xb7\xe8\x01\0\0\0";
    store.bucket().put("a.txt", packed, &[], Some("gzip")).await;
    assert_eq!(store.content("a.txt").await, packed);
    assert_eq!(store.read("a.txt", &store.stat("a.txt").await.unwrap(), 3..9).await.unwrap(), packed[3..9]);
}

#[tokio::test]
async fn gcsfuse_conventions_are_read() {
    let store = Store::gcs().await;
    let bucket = store.bucket();
    bucket.put("old", b"", &[("gcsfuse_symlink_target", "../t")], None).await;
    bucket.put("new", b"../t", &[("goog-reserved-file-is-symlink", "true")], None).await;
    bucket.put("fine", b"", &[("gcsfuse_mtime", "1970-01-01T00:00:07.000000008Z")], None).await;
    bucket.put("coarse", b"", &[("goog-reserved-file-mtime", "9")], None).await;
    for unlistable in ["/x", "./x", "../x", ".", "..", ".forebay-staging/x"] {
        store.plant(unlistable, "").await;
    }
    assert_eq!(store.names("").await, ["coarse", "fine", "new", "old"]);
    for link in ["old", "new"] {
        let attr = store.stat(link).await.unwrap();
        assert_eq!((attr.kind, attr.size), (Kind::Symlink, 4));
        assert_eq!(store.origin.read_link(Path::new(link)).await.unwrap(), Path::new("../t"));
    }
    assert_eq!(store.stat("fine").await.unwrap().modified, UNIX_EPOCH + Duration::new(7, 8));
    assert_eq!(store.stat("coarse").await.unwrap().modified, UNIX_EPOCH + Duration::from_secs(9));
}

#[tokio::test]
async fn azure_folders_and_links_are_read() {
    let store = Store::azure().await;
    for folder in ["empty", "full"] {
        store.bucket().put(folder, b"", &[("hdi_isfolder", "true")], None).await;
    }
    store.bucket().put("full/link", b"target", &[("is_symlink", "true")], None).await;
    assert_eq!(store.names("").await, ["empty", "full"]);
    assert_eq!(store.names("empty").await, [""; 0]);
    assert_eq!(store.names("full").await, ["link"]);
    assert_eq!(store.origin.read_link(Path::new("full/link")).await.unwrap(), Path::new("target"));
}

#[tokio::test]
async fn azure_names_that_xml_cannot_carry_are_decoded() {
    let store = Store::azure().await;
    let prefix = store.bucket().prefix.clone();
    store.bucket().proxy.wrap(move |_, _, _| {
        let entry = format!("<BlobPrefix><Name Encoded=\"true\">{prefix}%2Fa%01%2F</Name></BlobPrefix>");
        std::future::ready(respond(
            200,
            format!("\u{feff}<EnumerationResults><Blobs>{entry}</Blobs></EnumerationResults>"),
        ))
    });
    assert_eq!(store.origin.list(Path::new("")).try_concat().await.unwrap()[0].name, "a\u{1}");
}

#[tokio::test]
async fn an_s3_file_as_long_as_a_symlink_is_still_a_file() {
    let store = Store::s3().await;
    store.plant("file", [b'x'; 4099]).await;
    assert_eq!(store.names("").await, ["file"]);
    assert_eq!(store.content("file").await.len(), 4099);
}
