"""Reading from an origin that is slow, silent or failing."""

import errno
import os
import pty
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from gateway import BUSY, EXPIRED, HANG_UP
from harness import MIB, noise
from testbed import wait_for


def on_terminal(forebay):
    """Has later commands run on a terminal of their own. Gives the options for that, and the keyboard."""
    keyboard, terminal = pty.openpty()
    forebay.wrapper = ["env", "--default-signal", "setsid", "--ctty"]
    return {"stdin": terminal}, keyboard


@pytest.mark.parametrize("refusal", [BUSY, HANG_UP], ids=["busy", "hang-up"])
def test_passing_failures_are_retried(forebay, s3, gateway, refusal):
    content = noise(5 * MIB)
    s3.put("a", content)
    mount = forebay.mount(s3)
    gateway.refuse(refusal, lambda _: len(gateway.requests) % 3 != 0)
    assert (mount / "a").read_bytes() == content
    assert mount.status()["origin_retries"] > 0


def test_a_stalled_request_is_made_again(forebay, s3, gateway):
    s3.put("a", b"hello")
    mount = forebay.mount(s3)
    for _ in range(20):  # teaches it how quick the store is
        (mount / "a").stat()
    gateway.hold(lambda request: request.is_download and not gateway.held)
    assert (mount / "a").read_text() == "hello"
    assert gateway.downloads() == ["a", "a"]


def test_an_outage_shows_in_status_and_the_read_ends_after_it(forebay, s3, gateway):
    s3.put("a", b"hello")
    mount = forebay.mount(s3, "--max-retry-sleep=100ms")
    gateway.refuse(BUSY)
    with ThreadPoolExecutor() as pool:
        read = pool.submit((mount / "a").read_text)
        try:
            wait_for(lambda: "503" in str(mount.status()["errors"]), "status to show the outage", 10)
        finally:
            gateway.heal()
        assert read.result() == "hello"
    assert mount.status()["errors"] == []


def test_expired_credentials_fail_a_read_with_one_line(forebay, s3, gateway):
    s3.put("a", b"hello")
    task = forebay.hold(s3, then="! cat a")
    gateway.refuse(EXPIRED, lambda request: request.is_download)
    errors = forebay.finish(task).stderr
    assert "Permission denied" in errors and errors.count("expired") == 1


def test_a_failed_read_is_not_remembered(forebay, s3, gateway):
    s3.put("a", b"hello")
    path = forebay.mount(s3, "--max-retry-attempts=2", "--profile=aiml-training") / "a"
    gateway.refuse(BUSY)
    with pytest.raises(OSError) as raised:
        path.read_text()
    assert raised.value.errno == errno.EIO
    gateway.heal()
    assert path.read_text() == "hello"


@pytest.mark.parametrize("command", ["cat a", "stat a", "ls", "forebay warm a", "dd if=a iflag=direct"])
def test_ctrl_c_ends_a_wait_for_a_stalled_store(forebay, s3, gateway, command):
    s3.put("a", noise(MIB))
    options, keyboard = on_terminal(forebay)
    task = forebay.hold(s3, then=f"exec {command}", **options)
    gateway.hold(lambda request: request.is_download or command in ("stat a", "ls"))
    os.write(keyboard, b"\n")
    wait_for(lambda: gateway.held, "the request")
    os.write(keyboard, b"\x03")
    assert task.wait(5) in (128 + signal.SIGINT, -signal.SIGINT)
    wait_for(lambda: not forebay.processes(), "the daemon to end", 5)


def test_ctrl_c_ends_a_start_on_a_stalled_store(forebay, s3, gateway):
    gateway.hold(lambda _: True)
    options, keyboard = on_terminal(forebay)
    task = forebay.start(s3, "true", **options)
    wait_for(lambda: gateway.held, "the request")
    os.write(keyboard, b"\x03")
    assert task.wait(5) != 0
    wait_for(lambda: not forebay.processes(), "the daemon to end", 5)


def test_ctrl_c_ends_a_wait_for_a_stalled_directory(bed, forebay, directory):
    directory.put("a", noise(MIB))
    options, keyboard = on_terminal(forebay)
    task = forebay.hold(directory, then="echo; exec cat a", **options)
    bed.sh(None, "ip link set head nomaster")
    try:
        os.write(keyboard, b"\n")
        task.stdout.readline()
        with pytest.raises(TimeoutError):
            wait_for(lambda: task.poll() is not None, "a read that should stall", 0.5)
        os.write(keyboard, b"\x03")
        assert task.wait(4) in (128 + signal.SIGINT, -signal.SIGINT)
    finally:
        bed.sh(None, "ip link set head master br0")


def test_a_stalled_file_does_not_hold_up_the_others(forebay, s3, gateway):
    s3.fill({f"stuck{number}/a": b"x" for number in range(24)} | {"free": b"hello"})
    gateway.hold(lambda request: request.is_download and request.name != "free")
    task = forebay.hold(s3, first="for d in stuck*; do cat $d/a >/dev/null 2>&1 & done", then="timeout 5 cat free")
    wait_for(lambda: len(gateway.held) >= 12, "the requests")
    assert forebay.finish(task).stdout == "hello"
