"""The real gcsfuse and Forebay, given the same flags, see the same and leave the same."""

import errno
import gzip
import os
import stat
from pathlib import Path

import pytest
from drop_in import DropIn

MODIFIED_NS = 1_600_000_000_123_456_789
PACKED = gzip.compress(b"packed " * 100, mtime=0)


@pytest.fixture
def gcsfuse(forebay, bed, new_origin):
    return DropIn(forebay, bed.root / "bin/forebay", new_origin("gcs"))


def seen(root):
    """Only times that a program chose are compared."""
    found = {}
    for parent, directories, files in os.walk(root):
        for path in (Path(parent, name) for name in directories + files):
            status = path.lstat()
            content = os.readlink(path) if path.is_symlink() else None if path.is_dir() else path.read_bytes()
            size = status.st_size if stat.S_ISREG(status.st_mode) else None
            modified = status.st_mtime_ns if size is not None and status.st_mtime_ns <= MODIFIED_NS else None
            mode = "link" if path.is_symlink() else stat.filemode(status.st_mode)
            found[str(path.relative_to(root))] = (mode, size, modified, content)
    return found


def work(root):
    """Returns how each step that must fail did."""
    for directory in ["empty", "gone", "three/inner", "four"]:
        (root / directory).mkdir(parents=True)
    for name in ["three/a.json", "three/inner/b.png", *(f"four/{number}" for number in range(4)), "old", "dead", "cut"]:
        (root / name).write_bytes(name.encode())
    (root / "nothing").write_bytes(b"")
    with (root / "old").open("ab") as file:
        file.write(b" and more")
    with (root / "cut").open("r+b") as file:
        file.truncate(2)
    os.utime(root / "three/a.json", ns=(MODIFIED_NS, MODIFIED_NS))
    (root / "cut").chmod(0o700)
    (root / "link").symlink_to("moved/a.json")
    (root / "old").rename(root / "new")
    (root / "three").rename(root / "moved")
    (root / "dead").unlink()
    (root / "gone").rmdir()
    failures = []
    for action, *names in [
        (os.rename, "four", "too-many"),
        (os.rename, "empty", "four"),
        (os.rmdir, "four"),
        (os.mkdir, "new"),
        (os.unlink, "dead"),
    ]:
        with pytest.raises(OSError) as failure:
            action(*(root / name for name in names))
        failures.append(errno.errorcode[failure.value.errno])
    return failures


def test_one_script_leaves_one_bucket_and_each_reads_the_others(gcsfuse):
    # This release of gcsfuse writes the older form of symlink.
    flags = {"real": [], "ours": ["--enable-standard-symlinks=false"]}
    failures, left = {}, {}
    for name, own_flags in flags.items():
        gcsfuse.put(f"{name}/")
        mount = gcsfuse.mount("--rename-dir-limit=3", *own_flags, real=name == "real", prefix=name)
        failures[name] = work(mount.path)
        left[name] = {
            key: (
                gcsfuse.bucket.get(f"{name}/{key}"),
                item.get("metadata", {}).get("gcsfuse_symlink_target"),
                item["contentType"] if key.endswith((".json", ".png")) else None,
            )
            for key, item in gcsfuse.objects(f"{name}/").items()
        }
    assert failures["ours"] == failures["real"] == ["EMFILE", "ENOTEMPTY", "ENOTEMPTY", "EEXIST", "ENOENT"]
    assert left["ours"] == left["real"]
    views = [seen(gcsfuse.mount(real=real, prefix=name).path) for real in (True, False) for name in flags]
    assert views[1:] == views[:1] * 3
    assert views[0]["moved/a.json"] == ("-rw-r--r--", 12, MODIFIED_NS, b"three/a.json")


def test_the_real_one_reads_our_default_symlinks(gcsfuse):
    (gcsfuse.mount() / "link").symlink_to("../é b")
    assert os.readlink(gcsfuse.mount(real=True) / "link") == "../é b"


@pytest.mark.parametrize("implicit", ["true", "false"])
def test_both_see_the_same_in_what_other_tools_wrote(gcsfuse, implicit):
    for name in ["", "marked/", "marked/a", "bare/deep/a", "both", "both/", "both/a", "sp ace%20é"]:
        gcsfuse.put(name, b"" if name[-1:] in "/" else name.encode())
    gcsfuse.put("packed", PACKED, contentEncoding="gzip")
    gcsfuse.put("link", metadata={"gcsfuse_symlink_target": "marked/a"})
    gcsfuse.put("rsynced", metadata={"goog-reserved-file-mtime": "1500000000"})
    gcsfuse.put("dated", metadata={"gcsfuse_mtime": "2001-02-03T04:05:06.7Z", "goog-reserved-file-mtime": "1"})
    # From its caches, the real one sometimes shows the file `both` in place of the directory.
    flags = [f"--implicit-dirs={implicit}", "--metadata-cache-ttl-secs=0"]
    real, ours = (seen(gcsfuse.mount(*flags, real=real).path) for real in (True, False))
    assert ours == real
    assert ours["packed"][3] == PACKED and ours["both\n"][3] == b"both"
    assert ("bare/deep/a" in ours) == (implicit == "true")
