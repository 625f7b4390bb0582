"""pjdfstest, on root's mount with `allow_other`, since it acts as several users."""

import re
from fnmatch import fnmatch

import pytest
from origins import Directory

CONFIG = """
[features]
utimensat = {{}}
utime_now = {{}}
[settings]
naptime = {nap}
[dummy_auth]
entries = [["nobody", "nogroup"], ["tester", "tester"]]
"""
# Each pattern of a case's name that may fail, and why. One that matches no failure is an error too.
EXCEPTIONS = {"local": {}, "directory": {}, "s3": {}}


def failures(forebay, mount, nap, *names):
    (forebay.home / "pjdfstest.toml").write_text(CONFIG.format(nap=nap))
    report = forebay.shell(f"pjdfstest -c pjdfstest.toml -p {mount.path} {' '.join(names)}", check=False, root=True)
    assert "Summary" in report.stdout, report
    return dict(re.findall(r"^(\S+) +FAILED\n\t(.*)", report.stdout, re.MULTILINE))


@pytest.mark.timeout(180)
@pytest.mark.parametrize("kind", EXCEPTIONS)
def test_pjdfstest(forebay, new_origin, kind, durability):
    origin = Directory(forebay.home / "origin") if kind == "local" else new_origin(kind)
    mount = forebay.mount(origin, durability, "-o", "allow_other")
    failed = failures(forebay, mount, 0.02)
    mount.unmount()
    patterns = EXCEPTIONS[kind]
    assert {name: why for name, why in failed.items() if not any(fnmatch(name, it) for it in patterns)} == {}
