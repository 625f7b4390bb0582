//! What only a directory origin does.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::Path;

use forebay_origin::{Error, FileSystem, Kind, Location, Medium};
use futures::TryStreamExt;
use rustix::fs::{CWD, FileType, Mode};

use crate::store::{Store, options};

#[tokio::test]
async fn symlinks_are_shown_and_never_followed() {
    let store = Store::directory().await;
    store.plant("dir/file", "hello").await;
    symlink("dir", store.on_disk("link")).unwrap();
    assert_eq!(store.names("").await, ["dir", "link"]);
    assert_eq!(store.origin.stat(Path::new("link"), Some(Kind::File)).await.unwrap().kind, Kind::Symlink);
    assert_eq!(store.origin.read_link(Path::new("link")).await.unwrap(), Path::new("dir"));
    assert_eq!(store.stat("link/file").await, Err(Error::Changed));
    assert_eq!(store.origin.list(Path::new("link")).try_concat().await, Err(Error::NotFound));
}

#[tokio::test]
async fn a_fifo_in_a_files_place_blocks_nothing() {
    let store = Store::directory().await;
    store.plant("file", "hello").await;
    let attr = store.stat("file").await.unwrap();
    store.uproot("file").await;
    rustix::fs::mknodat(CWD, store.on_disk("file"), FileType::Fifo, Mode::RWXU, 0).unwrap();
    assert_eq!(store.origin.stat(Path::new("file"), Some(Kind::File)).await.unwrap().kind, Kind::Fifo);
    assert_eq!(store.read("file", &attr, 0..5).await, Err(Error::Changed));
}

#[tokio::test]
async fn the_root_is_held_whatever_its_path_comes_to_name() {
    let outer = Store::directory().await;
    outer.plant("root/file", "hello").await;
    let origin = forebay_origin::open(&Location::Directory(outer.on_disk("root")), &options(&[])).await.unwrap();
    std::fs::rename(outer.on_disk("root"), outer.on_disk("moved")).unwrap();
    assert_eq!(origin.stat(Path::new("file"), None).await.unwrap().size, 5);
}

#[tokio::test]
async fn long_listings_and_names_of_any_bytes_work() {
    let store = Store::directory().await;
    let name = |number: usize| OsStr::from_bytes(&[b"\xff", number.to_string().as_bytes()].concat()).to_owned();
    (0..2048).for_each(|number| std::fs::write(store.on_disk(name(number)), "x").unwrap());
    assert_eq!(store.origin.list(Path::new("")).try_concat().await.unwrap().len(), 2048);
    assert_eq!(store.content(name(7)).await, b"x");
}

#[tokio::test]
async fn a_file_lingers_for_a_moment_and_never_past_its_name_or_version() {
    let store = Store::directory().await;
    store.origin.let_files_linger();
    let descriptors = || {
        let targets = std::fs::read_dir("/proc/self/fd").unwrap().filter_map(|link| link.ok()?.path().read_link().ok());
        targets.filter(|target| target.starts_with(store.on_disk("dir"))).count()
    };
    let read = async |name: &str| {
        store.plant(name, "hello").await;
        store.settle().await;
        let attr = store.stat(name).await.unwrap();
        assert_eq!(store.read(name, &attr, 0..5).await.unwrap(), b"hello");
        attr
    };
    let attr = read("dir/changed").await;
    std::fs::write(store.on_disk("dir/changed"), "other").unwrap();
    assert_eq!(store.read("dir/changed", &attr, 0..5).await, Err(Error::Changed));
    while descriptors() > 0 {
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
    }
    read("dir/removed").await;
    store.origin.in_place().unwrap().unlink(Path::new("dir/removed")).unwrap();
    assert_eq!(descriptors(), 0);
}

#[tokio::test]
async fn a_wrong_root_gets_one_line() {
    let store = Store::directory().await;
    store.plant("file", "").await;
    for (name, words) in [("no\nne", "does not exist"), ("file", "is not a directory")] {
        let error = forebay_origin::open(&Location::Directory(store.on_disk(name)), &options(&[])).await.err().unwrap();
        assert!(error.to_string().contains(words) && !error.to_string().contains('\n'), "{error}");
    }
}

#[test]
fn tmpfs_is_memory() {
    assert_eq!(FileSystem::of(Path::new("/dev/shm")).unwrap(), FileSystem { name: "tmpfs", medium: Medium::Memory });
}
