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
EXCEPTIONS = {"local": {}, "directory": MOOSEFS, "s3": {}}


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
    unexpected = [failure for failure in failed if not any(fnmatch(failure, it) for it in EXCEPTIONS[kind])]
    assert not unexpected, "\n".join(sorted(unexpected))
