//! What a directory origin keeps of a file beside its bytes.

use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::Path;

use forebay_origin::{Error, Kind, Meta};
use rustix::fs::{FileType, Gid, Mode, OFlags, RenameFlags, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;

use crate::store::{Store, noise};
use crate::writing::{ABSENT, ANY, dated, errno, path, still};

const ACCESS_ACL: &str = "system.posix_acl_access";

fn chmod(path: impl AsRef<Path>, mode: u32) {
    std::fs::set_permissions(path, std::fs::Permissions::from_mode(mode)).unwrap();
}

fn xattr(path: &Path, name: &str) -> Result<Vec<u8>, Errno> {
    let mut value = [0; 256];
    let length = rustix::fs::getxattr(path, name, &mut value[..])?;
    Ok(value[..length].to_vec())
}

/// An ACL in the kernel's form that also lets `user` read.
fn acl(user: u32) -> Vec<u8> {
    let entries = [(1u16, 7u16, !0), (2, 4, user), (4, 5, !0), (16, 7, !0), (32, 0, !0)];
    let entries =
        entries.map(|(tag, rights, id)| [&tag.to_le_bytes()[..], &rights.to_le_bytes(), &id.to_le_bytes()].concat());
    [2u32.to_le_bytes().to_vec(), entries.concat()].concat()
}

/// A group that this user may give files to, other than its own if there is one.
fn other_group() -> u32 {
    let groups = rustix::process::getgroups().unwrap().into_iter().chain([rustix::process::getegid()]);
    if rustix::process::geteuid().is_root() { 4321 } else { groups.map(Gid::as_raw).next().unwrap() }
}

/// Runs `test` on threads of an ordinary user, whom permissions bind.
fn without_root(test: impl AsyncFnOnce() + Send) {
    let run = || {
        if rustix::process::geteuid().is_root() {
            rustix::thread::set_thread_uid(Uid::from_raw(65534)).unwrap();
        }
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(test());
    };
    std::thread::scope(|scope| scope.spawn(run).join().unwrap());
}

#[tokio::test]
async fn a_new_file_inherits_from_its_own_directory() {
    let store = Store::directory().await;
    store.plant("team/", "").await;
    let team = store.on_disk("team");
    chown(&team, None, Some(other_group())).unwrap();
    chmod(&team, 0o2770);
    rustix::fs::setxattr(&team, "system.posix_acl_default", &acl(77), XattrFlags::empty()).unwrap();
    let (upload, parts) = store.stage("team/later/file", "content", &Meta::default()).await;
    assert_eq!(std::fs::read_dir(&team).unwrap().count(), 0);
    let early = store.origin.finish_upload(&upload, &parts, ABSENT).await.unwrap_err();
    assert!(early != Error::NotFound && early.errno() == Errno::NOENT, "{early}");
    store.origin.make_directory(path("team/later"), &Meta { mode: Some(0o750), ..Meta::default() }).await.unwrap();
    let ours = store.origin.finish_upload(&upload, &parts, ABSENT).await.unwrap();
    store.plant("team/later/plain", "content").await;
    let plain = store.stat("team/later/plain").await.unwrap();
    assert_eq!([&ours, &plain].map(|attr| attr.ownership.unwrap().gid), [other_group(); 2]);
    assert_eq!(ours.mode, plain.mode);
    assert_eq!(
        xattr(&team.join("later/file"), ACCESS_ACL).unwrap(),
        xattr(&team.join("later/plain"), ACCESS_ACL).unwrap()
    );
}

#[tokio::test]
async fn a_replaced_file_keeps_its_mode_group_and_xattrs() {
    let store = Store::directory().await;
    let (file, private) = (store.on_disk("file"), store.on_disk("private"));
    store.plant("file", "old").await;
    store.plant("private", "old").await;
    chown(&file, None, Some(other_group())).unwrap();
    rustix::fs::setxattr(&file, "user.note", b"kept", XattrFlags::empty()).unwrap();
    rustix::fs::setxattr(&file, ACCESS_ACL, &acl(77), XattrFlags::empty()).unwrap();
    rustix::fs::setxattr(store.on_disk(""), "system.posix_acl_default", &acl(88), XattrFlags::empty()).unwrap();
    let new = store.put("file", "new", &still(&store.stat("file").await.unwrap())).await.unwrap();
    store.origin.copy(path("file"), &new, path("copy"), ABSENT).await.unwrap();
    for file in [file, store.on_disk("copy")] {
        let metadata = file.metadata().unwrap();
        assert_eq!((metadata.mode() & 0o7777, metadata.gid()), (0o770, other_group()));
        assert_eq!((xattr(&file, "user.note"), xattr(&file, ACCESS_ACL)), (Ok(b"kept".into()), Ok(acl(77))));
    }
    store.put("private", "new", ANY).await.unwrap();
    assert_eq!(xattr(&private, ACCESS_ACL), Err(Errno::NODATA));
}

#[tokio::test]
async fn holes_stay_holes_and_still_replace_a_part() {
    let store = Store::directory().await;
    let mut content = vec![0; 16 << 20];
    content[5_000_000] = 1;
    let sparse = store.put("sparse", content.clone(), ABSENT).await.unwrap();
    let copy = store.origin.copy(path("sparse"), &sparse, path("copy"), ABSENT).await.unwrap();
    for (name, attr) in [("sparse", &sparse), ("copy", &copy)] {
        store.assert_holds(name, attr, &content).await;
        assert!(store.on_disk(name).metadata().unwrap().blocks() * 512 < 1 << 20);
    }
    let (upload, size) = (store.origin.start_upload(path("file"), &dated(5)).await.unwrap(), 200_000);
    for number in 0..3 {
        store.origin.put_part(&upload, number, u64::from(number) * size, noise(size as usize, 1)).await.unwrap();
    }
    let parts = [
        store.origin.put_part(&upload, 0, 0, vec![0; size as usize].into()).await.unwrap(),
        store.origin.copy_part(&upload, 1, size, path("sparse"), &sparse, 0..size).await.unwrap(),
    ];
    let attr = store.origin.finish_upload(&upload, &parts, ABSENT).await.unwrap();
    store.assert_holds("file", &attr, &content[..2 * size as usize]).await;
}

#[tokio::test]
async fn removing_one_hard_link_is_no_conflict_for_another() {
    let store = Store::directory().await;
    store.plant("a", "x").await;
    std::fs::hard_link(store.on_disk("a"), store.on_disk("b")).unwrap();
    let attrs = [store.stat("a").await.unwrap(), store.stat("b").await.unwrap()];
    store.settle().await;
    store.origin.remove(path("a"), &still(&attrs[0])).await.unwrap();
    store.origin.remove(path("b"), &still(&attrs[1])).await.unwrap();
    assert_eq!(store.names("").await, [""; 0]);
}

#[test]
fn an_ordinary_user_stages_where_it_may_write() {
    without_root(async || {
        let store = Store::directory().await;
        store.plant("users/me/run/", "").await;
        for name in ["users", ""] {
            chmod(store.on_disk(name), 0o555);
        }
        let denied = store.put("users/file", "x", ABSENT).await.unwrap_err();
        assert!(denied.errno() == Errno::ACCESS && denied.to_string().contains("permissions"), "{denied}");
        assert_eq!(errno(store.origin.access(path("users"), rustix::fs::Access::WRITE_OK).await), Errno::ACCESS);

        let (upload, parts) = store.stage("users/me/run/file", "content", &Meta { mode: Some(0), ..dated(5) }).await;
        assert_eq!(std::fs::read_dir(store.on_disk("users/me/run")).unwrap().count(), 0);
        assert_eq!(store.names("users/me").await, ["run"]);
        store.plant("users/me/run/file", "theirs").await;
        assert_eq!(store.origin.finish_upload(&upload, &parts, ABSENT).await, Err(Error::Changed));
        let attr = store.origin.finish_upload(&upload, &parts, ANY).await.unwrap();
        assert_eq!(store.stat("users/me/run/file").await.unwrap().mode, Some(0));
        assert_eq!(errno(store.read("users/me/run/file", &attr, 0..1).await), Errno::ACCESS);
        assert_eq!(std::fs::read_dir(store.on_disk("users/me")).unwrap().count(), 1);
        for name in ["users", ""] {
            chmod(store.on_disk(name), 0o700);
        }
    });
}

#[tokio::test]
async fn calls_in_place_reach_the_directory() {
    let store = Store::directory().await;
    let (posix, file, note) = (store.origin.in_place().unwrap(), path("dir/file"), "user.note".as_ref());
    posix.mkdir(path("dir"), Mode::RWXU).unwrap();
    let create = || posix.open(file, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL, Mode::RWXU);
    let mut opened = create().unwrap();
    assert_eq!(create().unwrap_err(), Errno::EXIST);
    opened.write_all(b"content").unwrap();
    posix.link(file, path("hard")).unwrap();
    posix.symlink(path("soft"), file).unwrap();
    posix.mknod(path("fifo"), FileType::Fifo, Mode::RWXU, 0).unwrap();
    posix.chmod(file, Mode::from_raw_mode(0o640)).unwrap();
    assert_eq!(posix.chmod(path("soft"), Mode::empty()), Err(Errno::OPNOTSUPP));
    assert_eq!(posix.open(path("soft"), OFlags::RDONLY, Mode::empty()).unwrap_err(), Errno::LOOP);
    posix.chown(file, None, Some(Gid::from_raw(other_group()))).unwrap();
    let time = Timespec { tv_sec: 5, tv_nsec: 0 };
    posix.utimens(file, &Timestamps { last_access: time, last_modification: time }).unwrap();
    let attr = posix.file_attr(&opened).unwrap();
    let ownership = attr.ownership.unwrap();
    assert_eq!((attr.mode.unwrap(), ownership.gid, ownership.links), (0o640, other_group(), 2));
    assert_eq!((Some(attr.modified), store.read(file, &attr, 0..7).await), (dated(5).modified, Ok(b"content".into())));

    for path in [file, path("")] {
        posix.set_xattr(path, note, b"value", XattrFlags::CREATE).unwrap();
        assert!(posix.list_xattrs(path).unwrap().contains(&note.into()));
        assert_eq!(posix.get_xattr(path, note).unwrap(), b"value");
        posix.remove_xattr(path, note).unwrap();
        assert_eq!(posix.get_xattr(path, note), Err(Errno::NODATA));
    }
    assert_eq!(posix.rename(path("fifo"), path("hard"), RenameFlags::NOREPLACE), Err(Errno::EXIST));
    posix.rename(path("fifo"), path("hard"), RenameFlags::empty()).unwrap();
    assert_eq!(posix.attr(path("hard")).unwrap().kind, Kind::Fifo);
    posix.unlink(file).unwrap();
    posix.rmdir(path("dir")).unwrap();
    assert_eq!(store.names("").await, ["hard", "soft"]);
}
