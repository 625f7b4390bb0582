//! What every origin promises a writer.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use forebay_origin::{Attr, Cloud, Error, Expect, Kind, Meta, PartId, Result, Stamp, UploadId};
use futures::future::try_join_all;
use rustix::io::Errno;

use crate::store::{Backing, Store, noise};

crate::on_stores!([directory, memory, s3, gcs, azure, hierarchical] [
    a_put_keeps_to_what_it_expects,
    one_of_many_writers_wins,
    an_upload_is_unseen_until_another_process_finishes_it,
    an_upload_yields_to_a_second_writer,
    parts_are_copied_from_what_is_there,
    bad_parts_are_refused,
    files_are_copied_and_renamed_with_their_times,
    directories_are_made_renamed_and_removed,
    symlinks_keep_any_target,
    times_can_be_set,
    awkward_names_are_written_as_they_are,
    every_change_can_be_repeated,
]);

pub const ANY: &Expect = &Expect::Anything;
pub const ABSENT: &Expect = &Expect::Absent;

pub fn path(name: &str) -> &Path {
    Path::new(name)
}

pub fn still(attr: &Attr) -> Expect {
    Expect::Version(attr.version.clone())
}

pub fn dated(seconds: u64) -> Meta {
    Meta { modified: Some(UNIX_EPOCH + Duration::from_secs(seconds)), ..Meta::default() }
}

pub fn stamped(seconds: u64) -> Meta {
    Meta { stamp: Some(Stamp::random()), ..dated(seconds) }
}

pub fn errno<T: std::fmt::Debug>(outcome: Result<T>) -> Errno {
    outcome.unwrap_err().errno()
}

impl Store {
    pub async fn put(&self, name: impl AsRef<Path>, content: impl Into<Bytes>, expect: &Expect) -> Result<Attr> {
        self.origin.put(name.as_ref(), content.into(), &dated(1000), expect).await
    }

    /// An unfinished upload of one part.
    pub async fn stage(&self, name: &str, content: &'static str, meta: &Meta) -> (UploadId, [PartId; 1]) {
        let upload = self.origin.start_upload(path(name), meta).await.unwrap();
        let part = self.origin.put_part(&upload, 0, 0, content.into()).await.unwrap();
        (upload, [part])
    }

    /// Checks that what a change returned is what any reader finds.
    pub async fn assert_holds(&self, name: &str, attr: &Attr, content: &[u8]) {
        assert!(self.read(name, attr, 0..attr.size).await.unwrap() == content, "{name}");
        self.settle().await;
        assert_eq!(self.stat(name).await.unwrap(), *attr);
    }

    fn part_size(&self) -> usize {
        self.origin.part_limits().size_min.max(1000) as usize
    }
}

async fn a_put_keeps_to_what_it_expects(store: Store) {
    let first = store.put("file", "first", ABSENT).await.unwrap();
    store.assert_holds("file", &first, b"first").await;
    // A large body is refused before all of it has been sent.
    assert_eq!(store.put("file", noise(6 << 20, 1), ABSENT).await, Err(Error::Changed));
    let second = store.put("file", "", &still(&first)).await.unwrap();
    assert_eq!(store.put("file", "third", &still(&first)).await, Err(Error::Changed));
    assert_eq!(store.origin.remove(path("file"), &still(&first)).await, Err(Error::Changed));
    assert_eq!(store.origin.remove(path("file"), ABSENT).await, Err(Error::Changed));
    store.assert_holds("file", &second, b"").await;

    store.plant("file", "theirs").await;
    assert_eq!(store.put("file", "fourth", &still(&second)).await, Err(Error::Changed));
    let theirs = store.stat("file").await.unwrap();
    let undated = store.origin.put(path("file"), "fifth".into(), &Meta::default(), &still(&theirs)).await.unwrap();
    assert!(undated.modified > SystemTime::now() - Duration::from_secs(600));
    store.origin.remove(path("file"), &still(&undated)).await.unwrap();
    assert_eq!(store.names("").await, [""; 0]);
    // MinIO takes If-Match on a missing object for true.
    if !store.is(Cloud::S3) {
        assert_eq!(store.put("file", "sixth", &still(&undated)).await, Err(Error::Changed));
    }
    store.put("file", "last", ANY).await.unwrap();
    store.assert_nothing_is_staged().await;
    assert!(store.origin.space().await.unwrap().bytes_available > 0 && store.origin.traffic().bytes_out > 0);
}

async fn one_of_many_writers_wins(store: Store) {
    let puts = (0..8).map(|writer| store.put("lock", vec![writer], ABSENT));
    let outcomes = futures::future::join_all(puts).await;
    let winner: usize = store.content("lock").await[0].into();
    for (writer, outcome) in outcomes.into_iter().enumerate() {
        assert_eq!(outcome.err(), (writer != winner).then_some(Error::Changed));
    }
    store.assert_nothing_is_staged().await;
}

async fn an_upload_is_unseen_until_another_process_finishes_it(store: Store) {
    // More than one compose can join, where small parts are allowed.
    let (size, count) = (store.part_size(), if store.is(Cloud::S3) { 3 } else { 70 });
    let content = noise(size * (count - 1) + 17, 1);
    let old = store.put("old", "old", ABSENT).await.unwrap();
    let uploads = [store.origin.start_upload(path("old"), &dated(5)).await.unwrap()];
    let (new, new_parts) = store.stage("dir/new", "new", &dated(5)).await;
    let send = async |store: &Store, upload, number: usize| {
        let part = content.slice(number * size..content.len().min((number + 1) * size));
        store.origin.put_part(upload, number as u32, (number * size) as u64, part).await
    };
    store.origin.put_part(&uploads[0], 1, size as u64, noise(size, 2)).await.unwrap();
    let parts = try_join_all((1..count).rev().map(|number| send(&store, &uploads[0], number))).await.unwrap();
    assert_eq!(store.names("").await, ["old"]);
    assert_eq!(store.content("old").await, b"old");

    let journal = serde_json::to_string(&(&uploads[0], parts, old)).unwrap();
    let (upload, mut parts, old): (UploadId, Vec<PartId>, Attr) = serde_json::from_str(&journal).unwrap();
    let other = store.reopened().await;
    parts.push(send(&other, &upload, 0).await.unwrap());
    let attr = other.origin.finish_upload(&upload, &parts, &still(&old)).await.unwrap();
    assert_eq!(Some(attr.modified), dated(5).modified);
    store.assert_holds("old", &attr, &content).await;

    other.origin.make_directory(path("dir"), &Meta::default()).await.unwrap();
    let attr = other.origin.finish_upload(&new, &new_parts, ABSENT).await.unwrap();
    store.assert_holds("dir/new", &attr, b"new").await;
    let (empty, parts) = store.stage("empty", "", &dated(5)).await;
    store.assert_holds("empty", &store.origin.finish_upload(&empty, &parts, ABSENT).await.unwrap(), b"").await;
    store.assert_nothing_is_staged().await;
}

async fn an_upload_yields_to_a_second_writer(store: Store) {
    let old = store.put("replaced", "old", ABSENT).await.unwrap();
    for (name, expect) in [("replaced", still(&old)), ("created", Expect::Absent)] {
        let (upload, parts) = store.stage(name, "ours", &stamped(5)).await;
        store.plant(name, "them").await;
        assert_eq!(store.origin.finish_upload(&upload, &parts, &expect).await, Err(Error::Changed));
        for _ in 0..2 {
            store.origin.abort_upload(&upload).await.unwrap();
        }
        if !store.is(Cloud::Azure) {
            assert_eq!(store.origin.finish_upload(&upload, &parts, ANY).await, Err(Error::NotFound));
        }
        assert_eq!(store.content(name).await, b"them");
    }
    store.assert_nothing_is_staged().await;
}

pub async fn parts_are_copied_from_what_is_there(store: Store) {
    let (origin, size) = (&store.origin, store.part_size() as u64);
    let content = noise(size as usize + 100, 1);
    let old = store.put("a+b c%", content.clone(), ABSENT).await.unwrap();
    let (file, upload) = (path("a+b c%"), origin.start_upload(path("a+b c%"), &dated(5)).await.unwrap());
    let parts = [
        origin.copy_part(&upload, 0, 0, file, &old, 0..old.size).await.unwrap(),
        origin.copy_part(&upload, 4, old.size, file, &old, 7..7 + size).await.unwrap(),
        origin.put_part(&upload, 9, old.size + size, "end".into()).await.unwrap(),
    ];
    let new = origin.finish_upload(&upload, &parts, &still(&old)).await.unwrap();
    store.assert_holds("a+b c%", &new, &[&content[..], &content[7..7 + size as usize], b"end"].concat()).await;

    let upload = origin.start_upload(path("other"), &dated(5)).await.unwrap();
    for (source, range) in [(file, 0..old.size), (file, 1..old.size), (path("missing"), 0..old.size)] {
        assert_eq!(origin.copy_part(&upload, 0, 0, source, &old, range).await, Err(Error::Changed));
    }
    origin.abort_upload(&upload).await.unwrap();
    store.assert_nothing_is_staged().await;
}

async fn bad_parts_are_refused(store: Store) {
    let (origin, limits) = (&store.origin, store.origin.part_limits());
    let (upload, [first]) = store.stage("file", "12", &Meta::default()).await;
    let apart = origin.put_part(&upload, 1, 3, "4".into()).await.unwrap();
    for parts in [vec![first.clone(), apart.clone()], vec![apart], vec![first.clone(), first]] {
        assert_eq!(errno(origin.finish_upload(&upload, &parts, ANY).await), Errno::INVAL);
    }
    assert_eq!(errno(origin.put_part(&upload, limits.count_max, 2, "3".into()).await), Errno::FBIG);
    let source = store.put("source", "12", ABSENT).await.unwrap();
    assert_eq!(errno(origin.copy_part(&upload, 1, 2, path("source"), &source, 1..3).await), Errno::INVAL);
    assert_eq!(store.stat("file").await, Err(Error::NotFound));
    origin.abort_upload(&upload).await.unwrap();
}

async fn files_are_copied_and_renamed_with_their_times(store: Store) {
    let origin = &store.origin;
    let (a, taken) = (store.put("a", "content", ABSENT).await.unwrap(), store.put("taken", "", ABSENT).await.unwrap());
    assert_eq!(origin.rename(path("a"), &a, path("taken"), ABSENT).await, Err(Error::Changed));
    assert_eq!(origin.copy(path("a"), &a, path("taken"), &still(&a)).await, Err(Error::Changed));
    assert_eq!(origin.rename(path("a"), &taken, path("b"), ABSENT).await, Err(Error::Changed));
    assert_eq!(origin.copy(path("a"), &taken, path("b"), ABSENT).await, Err(Error::Changed));
    let a = origin.rename(path("a"), &a, path("a"), &still(&a)).await.unwrap();
    let b = origin.copy(path("a"), &a, path("b"), ABSENT).await.unwrap();
    let empty = origin.rename(path("taken"), &taken, path("empty"), ABSENT).await.unwrap();
    store.assert_holds("empty", &empty, b"").await;
    let moved = origin.rename(path("a"), &a, path("empty"), &still(&empty)).await.unwrap();
    for (name, attr) in [("b", b), ("empty", moved)] {
        assert_eq!(attr.modified, a.modified);
        store.assert_holds(name, &attr, b"content").await;
    }
    assert_eq!(store.names("").await, ["b", "empty"]);
    store.assert_nothing_is_staged().await;
}

async fn directories_are_made_renamed_and_removed(store: Store) {
    let origin = &store.origin;
    for name in ["a", "a/empty", "a/full", "ab"] {
        assert_eq!(origin.make_directory(path(name), &Meta::default()).await.unwrap().kind, Kind::Directory);
    }
    store.put("a/full/file", "content", ABSENT).await.unwrap();
    for name in ["a", "a/full"] {
        assert_eq!(errno(origin.remove_directory(path(name)).await), Errno::NOTEMPTY);
    }
    assert_eq!(errno(origin.rename_directory(path("a"), path("a/full/a")).await), Errno::INVAL);
    assert_eq!(origin.rename_directory(path("no"), path("ne")).await, Err(Error::NotFound));
    origin.make_directory(path("b"), &Meta::default()).await.unwrap();
    assert_eq!(origin.rename_directory(path("a"), path("b")).await.unwrap().kind, Kind::Directory);
    assert_eq!(store.names("").await, ["ab", "b"]);
    assert_eq!(store.names("b").await, ["empty", "full"]);
    assert_eq!(store.names("b/empty").await, [""; 0]);
    assert_eq!(store.content("b/full/file").await, b"content");
    origin.remove(path("b/full/file"), ANY).await.unwrap();
    for name in ["b/empty", "b/full", "b", "ab"] {
        assert_eq!(store.stat(name).await.unwrap().kind, Kind::Directory);
        origin.remove_directory(path(name)).await.unwrap();
    }
    assert_eq!(store.names("").await, [""; 0]);
}

async fn symlinks_keep_any_target(store: Store) {
    let origin = &store.origin;
    let mut expect = Expect::Absent;
    for target in [&b"../ a\n"[..], b"\xff", &[b'x'; 1000]].map(|bytes| Path::new(OsStr::from_bytes(bytes))) {
        let link = origin.symlink(path("new"), target, &dated(5), ABSENT).await.unwrap();
        assert_eq!(origin.symlink(path("new"), path("other"), &stamped(5), ABSENT).await, Err(Error::Changed));
        let link = origin.rename(path("new"), &link, path("link"), &expect).await.unwrap();
        assert_eq!((link.kind, link.size), (Kind::Symlink, target.as_os_str().len() as u64));
        assert_eq!(origin.read_link(path("link")).await.unwrap(), target);
        assert_eq!(store.names("").await, ["link"]);
        assert_eq!(store.stat("link").await.unwrap(), link);
        expect = still(&link);
    }
    let copy = origin.copy(path("link"), &store.stat("link").await.unwrap(), path("copy"), ABSENT).await.unwrap();
    assert_eq!((copy.kind, origin.read_link(path("copy")).await.unwrap().as_os_str().len()), (Kind::Symlink, 1000));
    origin.symlink(path("link"), path("last"), &Meta::default(), &expect).await.unwrap();
    assert_eq!(origin.read_link(path("link")).await.unwrap(), path("last"));
}

async fn times_can_be_set(store: Store) {
    let origin = &store.origin;
    let old = store.put("file", "old", ABSENT).await.unwrap();
    let mut attr = store.put("file", "content", ANY).await.unwrap();
    assert_eq!(origin.set_meta(path("file"), &dated(7), &still(&old)).await, Err(Error::Changed));
    assert_eq!(origin.set_meta(path("missing"), &dated(7), &still(&old)).await, Err(Error::Changed));
    assert_eq!(origin.set_meta(path("missing"), &dated(7), ANY).await, Err(Error::NotFound));
    let fine = [UNIX_EPOCH + Duration::new(7, 8), UNIX_EPOCH - Duration::new(7, 8)];
    for time in if store.keeps_whole_seconds() { [7, 8].map(|at| UNIX_EPOCH + Duration::from_secs(at)) } else { fine } {
        let meta = Meta { modified: Some(time), mode: Some(0o640), stamp: None };
        assert_eq!(serde_json::from_value::<Meta>(serde_json::json!(meta)).unwrap(), meta);
        attr = origin.set_meta(path("file"), &meta, &still(&attr)).await.unwrap();
        assert_eq!((attr.modified, attr.mode.unwrap_or(0o640)), (time, 0o640));
        store.assert_holds("file", &attr, b"content").await;
    }
    let directory = origin.make_directory(path("dir"), &Meta::default()).await.unwrap();
    assert_eq!(origin.set_meta(path("dir"), &dated(7), &still(&directory)).await.unwrap().kind, Kind::Directory);
}

async fn awkward_names_are_written_as_they_are(store: Store) {
    let names = store.awkward_names();
    store.origin.make_directory(path("to"), &Meta::default()).await.unwrap();
    for name in &names {
        let (upload, parts) = store.stage(name, name, &dated(5)).await;
        let attr = store.origin.finish_upload(&upload, &parts, ABSENT).await.unwrap();
        store.origin.rename(path(name), &attr, &path("to").join(name), ABSENT).await.unwrap();
        store.put(name, *name, ABSENT).await.unwrap();
    }
    assert_eq!(store.names("to").await, names);
    for name in names {
        assert_eq!([store.content(name).await, store.content(path("to").join(name)).await], [name.as_bytes(); 2]);
    }
    let not_text = store.put(OsStr::from_bytes(b"\xff"), "", ABSENT).await;
    assert_eq!(
        not_text.err().map(|error| error.errno()),
        matches!(store.backing, Backing::Bucket(_)).then_some(Errno::ILSEQ)
    );
    if !matches!(store.backing, Backing::Memory(_)) {
        assert_eq!(errno(store.put("x".repeat(1025), "", ABSENT).await), Errno::NAMETOOLONG);
        for reserved in ["../outside", ".forebay-staging/x"] {
            assert_eq!(errno(store.put(reserved, "", ABSENT).await), Errno::INVAL);
        }
    }
}

pub async fn every_change_can_be_repeated(store: Store) {
    let other = store.reopened().await;
    macro_rules! twice {
        ($($call:tt)*) => {{
            let first = store.origin.$($call)*.await.unwrap();
            assert_eq!(other.origin.$($call)*.await.unwrap(), first, stringify!($($call)*));
            first
        }};
    }
    let metas = [(); 4].map(|()| stamped(5));
    let a = twice!(put(path("a"), "one".into(), &metas[0], ABSENT));
    let a = twice!(put(path("a"), "two".into(), &metas[1], &still(&a)));
    assert_eq!(store.origin.put(path("a"), "one".into(), &metas[0], ABSENT).await, Err(Error::Changed));
    let (upload, parts) = store.stage("a", "three", &metas[2]).await;
    let expect = still(&a);
    let a = twice!(finish_upload(&upload, &parts, &expect));
    // As when the journal did not get to record the upload.
    let (again, parts) = other.stage("a", "three", &metas[2]).await;
    assert_eq!(other.origin.finish_upload(&again, &parts, &expect).await, Ok(a.clone()));

    let keeps_stamps = !matches!(store.backing, Backing::Directory(_));
    assert_eq!(store.origin.find_stamp(path("a"), metas[1].stamp.unwrap()).await, Ok(None));
    let a = twice!(set_meta(path("a"), &dated(9), &still(&a)));
    let b = twice!(rename(path("a"), &a, path("b"), ABSENT));
    assert_eq!(store.origin.find_stamp(path("b"), metas[2].stamp.unwrap()).await, Ok(keeps_stamps.then(|| b.clone())));
    let c = twice!(copy(path("b"), &b, path("c"), ABSENT));
    twice!(remove(path("c"), &still(&c)));
    twice!(symlink(path("link"), path("b"), &metas[3], ABSENT));
    for origin in [&store.origin, &other.origin] {
        origin.make_directory(path("dir"), &dated(5)).await.unwrap();
    }
    for origin in [&store.origin, &other.origin] {
        origin.rename_directory(path("dir"), path("moved")).await.unwrap();
    }
    twice!(remove_directory(path("moved")));
    assert_eq!(store.names("").await, ["b", "link"]);
    store.assert_holds("b", &b, b"three").await;
    store.assert_nothing_is_staged().await;
}
