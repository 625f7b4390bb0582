//! Buckets behind a network and a service that misbehave.

use std::future::ready;
use std::path::Path;
use std::time::{Duration, Instant};

use bytes::Bytes;
use forebay_origin::{Cloud, Error, Kind, Location, OriginOptions};
use futures::TryStreamExt;
use rustix::io::Errno;

use crate::proxy::{Break, Proxy, respond};
use crate::store::{Bucket, Store, noise, options};

crate::on_stores!([s3, gcs, azure] [
    passing_failures_are_retried,
    a_broken_body_is_resumed,
    a_resumed_body_never_mixes_versions,
    a_missing_bucket_is_named,
    damaged_answers_never_panic,
]);

const QUICK: Duration = Duration::from_millis(300);

fn impatient(options: &mut OriginOptions) {
    (options.stall_timeout_initial, options.stall_timeout_min) = (QUICK, QUICK);
    options.retry_sleep_max = Duration::from_millis(5);
}

async fn gcs(adjust: impl FnOnce(&mut OriginOptions)) -> Store {
    let store = Bucket::new(Cloud::Gcs).await.store(adjust).await;
    store.plant("file", noise(100_000, 1)).await;
    store
}

async fn stat_file(store: &Store) -> forebay_origin::Result<forebay_origin::Attr> {
    store.origin.stat(Path::new("file"), Some(Kind::File)).await
}

async fn passing_failures_are_retried(store: Store) {
    let store = store.bucket().clone().store(impatient).await;
    store.plant("file", "content").await;
    store.bucket().proxy.wrap(|number, request, pass| async move {
        match number % 5 {
            0 => respond(503, "<Error><Code>SlowDown</Code></Error>"),
            1 => respond(429, ""),
            2 => Break::Lost.of(respond(200, "")),
            3 if number == 3 => std::future::pending().await,
            _ => pass(request).await,
        }
    });
    assert_eq!(store.content("file").await, b"content");
    assert_eq!(store.names("").await, ["file"]);
    let traffic = store.origin.traffic();
    assert!(traffic.retries >= 10 && traffic.retrying.is_none(), "{traffic:?}");
}

async fn a_broken_body_is_resumed(store: Store) {
    let store = store.bucket().clone().store(impatient).await;
    let content = noise(100_000, 1);
    store.plant("file", &content).await;
    let attr = stat_file(&store).await.unwrap();
    store.bucket().proxy.wrap(|number, request, pass| async move {
        if number == 1 { Break::Stalled(30_000) } else { Break::Cut(20_000) }.of(pass(request).await)
    });
    assert!(store.read("file", &attr, 5..attr.size).await.unwrap() == content[5..]);
    assert_eq!(store.origin.traffic().bytes_in, attr.size - 5);
}

async fn a_resumed_body_never_mixes_versions(store: Store) {
    let store = store.bucket().clone().store_unsigned().await;
    let old = noise(1000, 1);
    store.plant("file", &old).await;
    let attr = stat_file(&store).await.unwrap();
    // As a store does that knows no preconditions.
    store.bucket().proxy.wrap(|_, mut request, pass| async move {
        request.headers_mut().remove("if-match");
        *request.uri_mut() = request.uri().to_string().replace("generation=", "ignored=").parse().unwrap();
        Break::Cut(600).of(pass(request).await)
    });
    let mut chunks = store.origin.read(Path::new("file"), &attr, 0..1000);
    assert_eq!(chunks.try_next().await.unwrap().unwrap(), old[..600]);
    store.plant("file", noise(1000, 2)).await;
    assert_eq!(chunks.try_next().await, Err(Error::Changed));
}

async fn a_missing_bucket_is_named(store: Store) {
    let location = Location::parse(format!("{}://missing", store.bucket().cloud.scheme())).unwrap();
    let error = forebay_origin::open(&location, &store.bucket().options()).await.err().unwrap();
    assert!(error.to_string().contains(&format!("\"{location}\": there is no such bucket")), "{error}");
}

async fn damaged_answers_never_panic(store: Store) {
    store.plant("dir/file", "x").await;
    store.plant("file", "content").await;
    let store = store.bucket().clone().store(|options| options.retry_attempts = 1.try_into().ok()).await;
    let attr = stat_file(&store).await.unwrap();
    store.bucket().proxy.wrap(|number, request, pass| async move {
        let mut random = fastrand::Rng::with_seed(number as u64);
        let mut damage = |bytes: &[u8]| {
            let mut bytes = bytes.to_vec();
            let at = random.usize(..bytes.len().max(1));
            bytes.get_mut(at).into_iter().for_each(|byte| *byte = random.choice(*b"09-/\"<%\xff").unwrap());
            Bytes::from(bytes)
        };
        let is_download = request.headers().contains_key("range");
        let mut response = pass(request).await;
        for name in ["content-range", "last-modified"] {
            let Some(value) = response.headers_mut().get_mut(name) else { continue };
            *value = hyper::header::HeaderValue::from_maybe_shared(damage(value.as_bytes())).unwrap();
        }
        if is_download { response } else { response.map(|body| damage(&body)) }
    });
    for _ in 0..60 {
        drop(store.origin.list(Path::new("")).try_concat().await);
        drop(stat_file(&store).await);
        assert!(store.read("file", &attr, 2..6).await.map_or(true, |read| read == b"nten"));
    }
}

#[tokio::test]
async fn an_ignored_range_still_gives_the_right_bytes() {
    let store = gcs(|_| ()).await;
    let attr = stat_file(&store).await.unwrap();
    store.bucket().proxy.wrap(|_, mut request, pass| {
        request.headers_mut().remove("range");
        pass(request)
    });
    assert!(store.read("file", &attr, 70_000..80_000).await.unwrap() == noise(100_000, 1)[70_000..80_000]);
}

#[tokio::test]
async fn retries_end_and_show_while_they_last() {
    let store = gcs(|options| options.retry_time = Some(QUICK)).await;
    let counted = store.bucket().clone().store(|options| options.retry_attempts = 3.try_into().ok()).await;
    let patient = store.bucket().clone().store(|options| options.retry_time = None).await;
    store.bucket().proxy.wrap(|_, _, _| ready(respond(503, r#"{"error": {"message": "Try\u001b later\nsecret"}}"#)));
    let failure = Error::Unavailable("the store is failing or busy (503 Try  later)".into());
    assert_eq!(stat_file(&store).await, Err(failure.clone()));
    assert_eq!(stat_file(&counted).await, Err(failure.clone()));
    assert_eq!(counted.origin.traffic().retries, 2);
    let noticed = async {
        while patient.origin.traffic().retrying != Some(failure.to_string()) {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::select! {
        outcome = stat_file(&patient) => panic!("{outcome:?}"),
        () = noticed => assert_eq!(patient.origin.traffic().retrying, None),
    }
}

#[tokio::test]
async fn the_stall_timeout_learns_and_then_yields_to_a_slow_store() {
    let hour = Duration::from_secs(3600);
    let store = gcs(|options| (options.stall_timeout_initial, options.stall_timeout_min) = (hour, QUICK / 6)).await;
    for _ in 0..10 {
        stat_file(&store).await.unwrap();
    }
    store.bucket().proxy.wrap(move |number, request, pass| async move {
        tokio::time::sleep(if number == 0 { hour } else { QUICK }).await;
        pass(request).await
    });
    tokio::time::timeout(Duration::from_secs(60), stat_file(&store)).await.unwrap().unwrap();
}

#[tokio::test]
async fn the_http_timeout_ends_a_request() {
    let store =
        gcs(|options| (options.http_timeout, options.retry_time) = (Some(QUICK * 3), Some(Duration::ZERO))).await;
    store.bucket().proxy.wrap(|_, request, pass| async move { Break::Stalled(1).of(pass(request).await) });
    assert!(stat_file(&store).await.unwrap_err().to_string().contains("HTTP timeout"));
}

#[tokio::test]
async fn limits_hold() {
    let store =
        gcs(|options| (options.ops_per_second, options.connections_per_host) = (Some(50.0), 1.try_into().ok())).await;
    let busy = std::sync::Arc::new(tokio::sync::Mutex::new(()));
    store.bucket().proxy.wrap(move |_, request, pass| {
        let alone = busy.clone().try_lock_owned();
        async move {
            tokio::time::sleep(Duration::from_millis(1)).await;
            if alone.is_ok() { pass(request).await } else { respond(400, "") }
        }
    });
    let started = Instant::now();
    let attr = futures::future::try_join_all((0..21).map(|_| stat_file(&store))).await.unwrap().remove(0);
    assert!(started.elapsed() >= Duration::from_millis(290));

    let narrow = store.bucket().clone();
    let narrow = Bucket { prefix: narrow.prefix, ..Bucket::new(Cloud::Gcs).await };
    let narrow = narrow.store(|options| options.bytes_per_second = 500_000.try_into().ok()).await;
    let started = Instant::now();
    for _ in 0..3 {
        narrow.read("file", &attr, 0..attr.size).await.unwrap();
    }
    assert!(started.elapsed() >= Duration::from_millis(290));
}

#[tokio::test]
async fn opening_fails_soon_and_says_why() {
    let web_page = Proxy::start(|_| ready(respond(200, "<html>Welcome</html>"))).await;
    let hangs_up = Proxy::start(|_| ready(Break::Lost.of(respond(200, "")))).await;
    let cases = [
        (format!("http://{}", web_page.address), Errno::IO, "check the endpoint"),
        (format!("http://{}", hangs_up.address), Errno::IO, "the connection failed"),
        (format!("https://{}", web_page.address), Errno::IO, "start the endpoint with http://"),
        (format!("http://user:secret@{}", web_page.address), Errno::INVAL, "the endpoint must look like"),
        ("ftp://127.0.0.1".into(), Errno::INVAL, "the endpoint must look like"),
    ];
    let checks = cases.iter().flat_map(|case| ["s3://b", "gs://b", "az://b"].map(|url| (url, case)));
    let checks = checks.map(|(url, (endpoint, errno, words))| async move {
        let options = OriginOptions { endpoint: Some(endpoint.clone()), anonymous: true, ..options(&[]) };
        let error = forebay_origin::open(&Location::parse(url).unwrap(), &options).await.err().unwrap();
        let message = error.to_string();
        assert!(error.errno() == *errno && message.contains(words) && !message.contains("secret"), "{message}");
    });
    futures::future::join_all(checks).await;
}
