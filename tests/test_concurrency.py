"""Several handles, names and programs on one file at once."""

import fcntl
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from harness import MIB, forget_pages, noise
from testbed import user_directory, wait_for

NODE = "--durability=node"


@contextmanager
def meanwhile(step):
    """Repeats a step on another thread."""
    done = threading.Event()

    def repeat():
        while not done.is_set():
            step()

    with ThreadPoolExecutor() as pool:
        work = pool.submit(repeat)
        try:
            yield
        finally:
            done.set()
        work.result()


def test_a_file_that_lost_a_link_while_open_takes_appends(forebay, directory):
    script = """
        echo old >a; ln a b; exec 3<a; rm b; exec 3<&-
        for word in one two three; do echo $word >>a; stat -c %s a; done; cat a
    """
    assert forebay.run(directory, script, NODE).stdout == "8\n12\n18\nold\none\ntwo\nthree\n"
    assert directory.files() == {"a": b"old\none\ntwo\nthree\n"}


def test_a_header_that_is_rewritten_late_reads_back_from_a_burst_buffer(forebay, s3):
    buffer = user_directory(forebay.home / "flash")
    mount = forebay.mount(s3, NODE, "--tier=burst-buffer", f"--cache-dir={buffer}", "--cache-size=1GiB")
    body = noise(20 * MIB)
    with open(mount / "file", "wb", buffering=0) as file:
        file.write(b"\0OLD" + body)
        wait_for(lambda: mount.status()["cached_bytes"] >= 8 * MIB, "the first part to be sent")
        os.pwrite(file.fileno(), b"\0NEW", 0)
    mount.sync()
    forget_pages(mount.path)
    assert (mount / "file").read_bytes() == b"\0NEW" + body
    mount.unmount()


def test_a_file_that_is_truncated_by_name_while_written_reads_as_it_is(forebay, directory):
    mount, half = forebay.mount(directory), noise(MIB)
    with open(mount / "file", "wb", buffering=0) as file:
        file.write(half)
        os.truncate(mount / "file", 0)
        file.write(half)
    time.sleep(0.1)
    assert (mount / "file").read_bytes() == directory.get("file") == bytes(MIB) + half


def test_room_that_one_node_makes_shows_what_another_writes_there(forebay, directory):
    mount, head = forebay.mount(directory), noise(MIB)
    with open(mount / "file", "wb", buffering=0) as file:
        file.write(head + bytes(8))
        with open(directory.path / "file", "r+b") as other:
            os.pwrite(other.fileno(), b"PEER", MIB + 4)
    time.sleep(0.1)
    assert (mount / "file").read_bytes() == head + b"\0\0\0\0PEER"


def test_a_reader_of_a_growing_file_sees_only_what_was_written(forebay, directory, durability):
    mount, seen = forebay.mount(directory, durability), bytearray()
    with open(mount / "log", "ab", buffering=0) as log, open(mount / "log", "rb", buffering=0) as reader:
        with meanwhile(lambda: log.write(b"x" * 37)):
            while len(seen) < 300_000:
                seen += reader.read(MIB)
        assert set(seen) == set(b"x")


def test_a_file_that_is_replaced_here_is_read_whole(forebay, directory, durability):
    mount, versions = forebay.mount(directory, durability), [b"a" * 100, b"b" * 200]

    def replace():
        for version in versions:
            (mount / "draft").write_bytes(version)
            (mount / "draft").rename(mount / "current")
            time.sleep(0.03)

    replace()
    with meanwhile(replace):
        end = time.monotonic() + 1.5
        while time.monotonic() < end:
            assert (mount / "current").read_bytes() in versions


def test_an_open_file_survives_a_rename_that_others_watch(forebay, directory, durability):
    mount = forebay.mount(directory, durability)
    with meanwhile((mount / "before").exists):
        for _ in range(60):
            (mount / "before").write_bytes(b"content")
            with open(mount / "before", "rb") as file:
                (mount / "before").rename(mount / "after")
                assert (file.read(), os.fstat(file.fileno()).st_nlink) == (b"content", 1)


def test_a_signal_ends_a_wait_for_a_lock(forebay, directory):
    directory.put("lock", b"")
    with open(directory.path / "lock") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert forebay.run(directory, "flock -w 0.2 -E 9 lock true", check=False).returncode == 9
