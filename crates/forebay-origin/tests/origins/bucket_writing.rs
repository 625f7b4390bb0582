//! Changes to buckets: what they leave for other programs, and how they meet faults.

use std::future::ready;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use forebay_origin::testing::{MemoryOrigin, Moment};
use forebay_origin::{Cloud, Error, Meta, PartLimits, Writable};
use hyper::Method;
use parking_lot::Mutex;
use rustix::io::Errno;
use serde_json::{Value, json};

use crate::proxy::{Break, respond, send};
use crate::servers::azure_signature;
use crate::store::{Bucket, Store, noise};
use crate::writing::{ABSENT, ANY, dated, errno, path, still};

crate::on_stores!([s3, gcs, azure] [a_lost_answer_is_no_conflict, a_rename_keeps_what_others_stored, refusals_have_their_errnos]);

async fn describe(store: &Store, name: &str) -> crate::proxy::Response {
    let request = hyper::Request::get(store.bucket().object_url(name)).body(Bytes::new()).unwrap();
    send(store.bucket().server, request).await
}

async fn a_lost_answer_is_no_conflict(store: Store) {
    let store = store.bucket().clone().store(|options| options.retry_sleep_max = Duration::ZERO).await;
    let seen = Mutex::new(std::collections::HashSet::new());
    store.bucket().proxy.wrap(move |_, request, pass| {
        // A second start would leave the first upload behind, for the bucket's lifecycle rules.
        let is_change =
            !matches!(*request.method(), Method::GET | Method::HEAD) && request.uri().query() != Some("uploads=");
        let is_lost =
            is_change && seen.lock().insert(format!("{} {} {:?}", request.method(), request.uri(), request.body()));
        async move { if is_lost { Break::Lost.of(pass(request).await) } else { pass(request).await } }
    });
    let plain = store.origin.put(path("plain"), "unstamped".into(), &Meta::default(), ABSENT).await.unwrap();
    store.origin.remove(path("plain"), &still(&plain)).await.unwrap();
    assert_eq!(store.origin.traffic().retries, 2);
    crate::writing::every_change_can_be_repeated(store).await;
}

async fn a_rename_keeps_what_others_stored(store: Store) {
    store
        .bucket()
        .put("a", b"\x1f\x8b\x08\0\0\0\0\0\0\x03\x03\0\0\0\0\0\0\0\0\0", &[("owner", "them")], Some("gzip"))
        .await;
    let a = store.stat("a").await.unwrap();
    let b = store.origin.rename(path("a"), &a, path("b"), ABSENT).await.unwrap();
    assert_eq!(store.stat("b").await.unwrap().modified, a.modified);
    store.origin.set_meta(path("b"), &dated(5), &still(&b)).await.unwrap();
    let described = format!("{:?}", describe(&store, "b").await);
    assert!(described.contains("them") && described.contains("gzip"), "{described}");
    store.put("page.html", "", ABSENT).await.unwrap();
    assert!(format!("{:?}", describe(&store, "page.html").await).contains("text/html"));
}

async fn refusals_have_their_errnos(store: Store) {
    let answer = Arc::new(Mutex::new((0, "")));
    let given = answer.clone();
    store.bucket().proxy.wrap(move |_, _, _| {
        let (status, code) = *given.lock();
        ready(respond(
            status,
            format!("<Error><Code>{code}</Code><Message>No.</Message><Token-0>secret</Token-0></Error>"),
        ))
    });
    for (status, code, errno, words) in [
        (507, "XMinioStorageFull", Errno::NOSPC, "is full"),
        (400, "XMinioAdminBucketQuotaExceeded", Errno::DQUOT, "quota is used up"),
        (403, "QuotaExceeded", Errno::DQUOT, "quota is used up"),
        (400, "ExpiredToken", Errno::ACCESS, "expired"),
        (403, "AccessDenied", Errno::ACCESS, "access is denied"),
        (400, "EntityTooLarge", Errno::FBIG, "too large"),
    ] {
        *answer.lock() = (status, code);
        let error = store.put("file", "x", ABSENT).await.unwrap_err();
        let message = error.to_string();
        assert!(error.errno() == errno && message.contains(words) && !message.contains("secret"), "{message}");
    }
}

#[tokio::test]
async fn s3_may_fail_inside_a_200() {
    let store = Store::s3().await;
    let (upload, parts) = store.stage("file", "content", &dated(5)).await;
    let has_failed = AtomicBool::new(false);
    store.bucket().proxy.wrap(move |_, request, pass| {
        let fails = request.method() == Method::POST && !has_failed.swap(true, Relaxed);
        let failure = respond(200, " \n<?xml version=\"1.0\"?><Error><Code>InternalError</Code></Error>");
        async move { if fails { failure } else { pass(request).await } }
    });
    store.assert_holds("file", &store.origin.finish_upload(&upload, &parts, ABSENT).await.unwrap(), b"content").await;
}

#[tokio::test]
async fn s3_keeps_the_condition_when_a_writer_slips_in_last() {
    let store = Store::s3().await;
    let (upload, parts) = store.stage("file", "ours", &dated(5)).await;
    let bucket = store.bucket().clone();
    store.bucket().proxy.wrap(move |_, request, pass| {
        let bucket = bucket.clone();
        async move {
            if request.method() == Method::POST {
                bucket.put("file", b"them", &[], None).await;
            }
            pass(request).await
        }
    });
    assert_eq!(store.origin.finish_upload(&upload, &parts, ABSENT).await, Err(Error::Changed));
    assert_eq!(store.content("file").await, b"them");
}

#[tokio::test]
async fn s3_copies_a_large_object_in_parts() {
    let store = Store::s3().await;
    let content = Bytes::from(noise(1_000_003, 1).repeat(68));
    let a = store.put("a", content.clone(), ABSENT).await.unwrap();
    let b = store.origin.rename(path("a"), &a, path("b"), ABSENT).await.unwrap();
    assert_eq!((b.modified, store.origin.traffic().bytes_out), (a.modified, a.size));
    assert!(describe(&store, "b").await.headers()["etag"].to_str().unwrap().ends_with("-2\""));
    store.assert_holds("b", &b, &content).await;
    store.assert_nothing_is_staged().await;
}

/// Azurite lacks Put Block From URL, so the proxy fetches the source from it as the service would.
#[tokio::test]
async fn azure_lets_the_service_read_a_copys_source() {
    for with_key in [true, false] {
        let bucket = Bucket::new(Cloud::Azure).await;
        let (server, copies) = (bucket.server, Arc::new(AtomicUsize::new(0)));
        let counted = copies.clone();
        bucket.proxy.wrap(move |_, request, pass| {
            let counted = counted.clone();
            async move {
                let Some(source) = request.headers().get("x-ms-copy-source") else { return pass(request).await };
                let source: hyper::Uri = source.to_str().unwrap().parse().unwrap();
                let fetch = hyper::Request::get(source.path_and_query().unwrap().as_str())
                    .header("range", &request.headers()["x-ms-source-range"])
                    .header("if-match", &request.headers()["x-ms-source-if-match"]);
                let fetched = send(server, fetch.body(Bytes::new()).unwrap()).await;
                if !fetched.status().is_success() {
                    return fetched;
                }
                counted.fetch_add(1, Relaxed);
                let uri = if with_key {
                    format!("{}&{}", request.uri(), azure_signature())
                } else {
                    request.uri().to_string()
                };
                send(server, hyper::Request::put(uri).body(fetched.into_body()).unwrap()).await
            }
        });
        let store = if with_key { bucket.store(|_| ()).await } else { bucket.store_unsigned().await };
        crate::writing::parts_are_copied_from_what_is_there(store).await;
        assert_eq!(copies.load(Relaxed), 2);
    }
}

#[tokio::test]
async fn azure_refuses_names_that_it_would_alter() {
    let store = Store::azure().await;
    for name in ["a\\b", "a.", "a./b"] {
        assert_eq!(errno(store.put(name, "", ANY).await), Errno::INVAL);
    }
}

#[tokio::test]
async fn gcs_objects_are_as_gcsfuse_writes_them() {
    let store = Store::gcs().await;
    store.origin.symlink(path("link"), path("../t"), &dated(5), ABSENT).await.unwrap();
    store.origin.make_directory(path("dir"), &Meta::default()).await.unwrap();
    let link: Value = serde_json::from_slice(describe(&store, "link").await.body()).unwrap();
    let fields = ["gcsfuse_symlink_target", "goog-reserved-file-is-symlink", "gcsfuse_mtime"];
    assert_eq!(json!(fields.map(|field| &link["metadata"][field])), json!(["../t", "true", "1970-01-01T00:00:05Z"]));
    assert_eq!(link["size"], "4");
    assert!(describe(&store, "dir/").await.status().is_success());
}

#[tokio::test]
async fn unlistable_and_shadowed_objects_are_not_lost() {
    let store = Store::gcs().await;
    for name in ["a//hidden", "a/../hidden", "b"] {
        store.plant(name, name).await;
    }
    assert_eq!(errno(store.origin.remove_directory(path("a")).await), Errno::NOTEMPTY);
    store.origin.rename_directory(path("a"), path("b")).await.unwrap();
    assert!(describe(&store, "b//hidden").await.status().is_success());
    assert_eq!(store.names("").await, ["b", "b\n"]);
    store.origin.rename(path("b\n"), &store.stat("b\n").await.unwrap(), path("c"), ABSENT).await.unwrap();
    assert_eq!(store.names("").await, ["b", "c"]);
}

#[tokio::test]
async fn the_memory_origin_shows_each_step_and_fails_where_told() {
    let memory = MemoryOrigin::new();
    let a = memory.put_file("a", "x");
    let states = Arc::new(Mutex::new(Vec::new()));
    let noted = states.clone();
    memory.observe(move |state| noted.lock().push(state.len()));
    let failure = Error::Unavailable("down".into());
    for (passing, moment, names) in [(0, Moment::Before, 1), (0, Moment::After, 2), (1, Moment::After, 1)] {
        memory.fail_change(passing, moment, failure.clone());
        assert_eq!(memory.rename(path("a"), &a, path("b"), ABSENT).await, Err(failure.clone()));
        assert_eq!(memory.remove(path("b"), ANY).await, Err(failure.clone()));
        assert_eq!(memory.snapshot().len(), names);
        memory.fail(None);
    }
    assert_eq!((states.lock().clone(), memory.changes()), (vec![2, 1], 4));
    memory.set_part_limits(PartLimits { size_min: 2, size_max: 4, count_max: 3 });
    assert_eq!(errno(memory.put(path("c"), "12345".into(), &Meta::default(), ANY).await), Errno::FBIG);
}
