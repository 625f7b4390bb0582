"""`forebay mount` and `unmount`."""

import os
import signal

import pytest
from harness import is_running, kill, mount_table, the_error
from testbed import wait_for


def test_an_ordinary_user_mounts_reads_and_unmounts(forebay, any_origin):
    any_origin.put("a", b"hello")
    mount = forebay.mount(any_origin, root=False)
    assert mount_table()[mount.path][:2] == [any_origin.url, "fuse.forebay"]
    assert forebay.shell(f"cat {mount / 'a'}").stdout == "hello"
    mount.unmount()
    assert mount.path not in mount_table() and forebay.processes() == []


@pytest.mark.parametrize("ending", ["unmount", "fusermount3", "SIGTERM", "SIGINT"])
def test_a_foreground_mount_stays_until_it_is_ended(forebay, directory, ending):
    place = forebay.mount_point()
    daemon = forebay.spawn("forebay", "mount", "--foreground", directory.url, place)
    wait_for(lambda: place in mount_table(), "the mount")
    assert forebay.status(place)["pid"] == daemon.pid
    if ending.startswith("SIG"):
        daemon.send_signal(signal.Signals[ending])
    else:
        forebay.shell(f"forebay unmount {place}" if ending == "unmount" else f"fusermount3 -u {place}")
    forebay.finish(daemon)
    assert place not in mount_table()


def test_a_mount_in_use_stays_until_it_is_free(forebay, directory):
    directory.put("a", b"hello")
    mount = forebay.mount(directory)
    daemon = mount.status()["pid"]
    with (mount / "a").open() as file:
        assert "programs that use it" in the_error(mount.unmount(check=False))
        assert file.read() == "hello"
    mount.unmount()
    assert not is_running(daemon)


def test_a_dead_mount_is_cleared_by_the_next_mount_or_unmount(forebay, directory):
    directory.put("a", b"hello")
    mount = forebay.mount(directory, root=False)
    kill(mount.status()["pid"])
    forebay.call("mount", directory.url, mount.path)
    assert forebay.shell(f"cat {mount / 'a'}").stdout == "hello"
    kill(mount.status()["pid"])
    assert "recover" in the_error(mount.unmount(check=False))
    assert mount.path not in mount_table()


def test_a_directory_mounted_over_itself(forebay):
    (forebay.home / "data").mkdir()
    (forebay.home / "data/a").write_text("hello")
    forebay.call("mount", "data", "data", root=True)
    assert (forebay.home / "data/a").read_text() == "hello" and os.path.ismount(forebay.home / "data")


def test_a_mount_is_its_owners_alone(forebay, directory):
    directory.put("a", b"hello")
    mount = forebay.mount(directory)
    assert "Permission denied" in forebay.shell(f"cat {mount / 'a'}", check=False).stderr
    the_error(forebay.call("unmount", mount.path, check=False))
    assert (mount / "a").read_text() == "hello"
