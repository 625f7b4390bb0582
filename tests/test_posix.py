"""pjdfstest, on root's mount with `allow_other`, since it acts as several users."""

import re
from fnmatch import fnmatch

import pytest
from origins import Directory

CONFIG = """
[features]
utimensat = {}
utime_now = {}
[settings]
naptime = 0.02
[dummy_auth]
entries = [["nobody", "nogroup"], ["tester", "tester"]]
"""
# What may fail, as patterns of "case: message", and why. `local` is a directory on the node's own disk.
MOOSEFS = {
    "*: Timestamps did not change*": "MooseFS keeps whole seconds, and the cases wait less; `local` covers them",
    "utimensat::subsecond: *": "MooseFS keeps whole seconds",
    "utimensat::utime_now: *": "MooseFS keeps whole seconds",
    "utimensat::y2038: *": "MooseFS keeps times in 32 bits",
}
NO_SPECIAL_FILES = "a bucket holds no devices, FIFOs or sockets"
NO_HARD_LINKS = "a bucket has no hard links"
ONE_OWNER = "a bucket's files have one owner, and the case needs `chown`"
ONE_TIME = "an object keeps only its modification time"
BARE_DIRECTORIES = "a bucket's directories have no times or link counts"
BUCKET = {
    **{f"*::{kind}: *EPERM": NO_SPECIAL_FILES for kind in ("block", "char", "fifo", "socket")},
    **{f"{call}::*: *EPERM": NO_SPECIAL_FILES for call in ("mkfifo", "mknod")},
    "mk[fn]*: assertion failed: *": NO_SPECIAL_FILES,
    "open::fifo_nonblock_wronly: *EPERM": NO_SPECIAL_FILES,
    "open::socket_error: *EPERM": NO_SPECIAL_FILES,
    "link::*: *EPERM": NO_HARD_LINKS,
    "link::changed_ctime_success::regular: *": NO_HARD_LINKS,
    "rename::preserve_metadata::regular: *EPERM": NO_HARD_LINKS,
    "rename::to_multiply_linked::regular: *EPERM": NO_HARD_LINKS,
    "unlink::update_ctime_success::regular: *EPERM": NO_HARD_LINKS,
    "unlink::unchanged_ctime_failed::regular: *EPERM": NO_HARD_LINKS,
    "*::uid_gid_eq_euid_egid: *EPERM": ONE_OWNER,
    "chmod::clear_isgid_bit: *EPERM": ONE_OWNER,
    "*::enametoolong_path: *code: 36*": "a key has at most 1,024 bytes, so the case cannot build its path",
    "chmod::update_ctime::*: Timestamps*": ONE_TIME,
    "utimensat::*: assertion `left == right` failed": f"{ONE_TIME}, and the case also sets the access time",
    "*::changed_time_fields_success: Timestamps*": BARE_DIRECTORIES,
    "rmdir::changed_time_parent_success: Timestamps*": BARE_DIRECTORIES,
    "symlink::changed_parent_time_success: Timestamps*": BARE_DIRECTORIES,
    "unlink::update_mtime_ctime_success_folder::*: Timestamps*": BARE_DIRECTORIES,
    "rename::updates_link_parent: *": BARE_DIRECTORIES,
    "rename::write_access_required_subdir: *": "a bucket does not keep the mode that lets the case's user in",
    "*::permission_bits_from_mode: assertion `left == right` failed": "of a new file's mode, a bucket keeps only an executable's",
}
NODE = {
    "utimensat::*: assertion `left == right` failed": "the journal keeps no access times",
    "utimensat::utime_now: atime*": "the journal keeps no access times",
    "chmod::update_ctime::*: Timestamps*": "a file has no change time of its own until it lands",
    "*::uid_gid_eq_euid_egid: assertion*": "what other users create lands as the mount owner's",
    "rename::updates_link_parent: *": "a directory's link count leaves out changes that have not landed",
}
EXCEPTIONS = {"local": {}, "directory": MOOSEFS, "s3": BUCKET}


def failures(forebay, mount):
    (forebay.home / "pjdfstest.toml").write_text(CONFIG)
    report = forebay.shell(f"pjdfstest -c pjdfstest.toml -p {mount.path}", check=False, root=True)
    assert "Summary" in report.stdout, report
    return [": ".join(found) for found in re.findall(r"^(\S+) +FAILED\n\t(.*)", report.stdout, re.MULTILINE)]


@pytest.mark.timeout(180)
@pytest.mark.parametrize("kind", EXCEPTIONS)
def test_pjdfstest(forebay, new_origin, kind, durability):
    origin = Directory(forebay.home / "origin") if kind == "local" else new_origin(kind)
    mount = forebay.mount(origin, durability, "-o", "allow_other")
    failed = failures(forebay, mount)
    mount.unmount()
    patterns = EXCEPTIONS[kind] | (NODE if durability.endswith("node") else {})
    unexpected = [failure for failure in failed if not any(fnmatch(failure, it) for it in patterns)]
    assert not unexpected, "\n".join(sorted(unexpected))
