"""An origin that is full, forbidding or away, and a second writer: a clear error or a wait, and nothing lost."""

import errno
import os
import subprocess
import time

import pytest
from gateway import BUSY, EXPIRED, HANG_UP, OVER_QUOTA
from harness import MIB, noise, python
from origins import Directory, read_tree
from testbed import wait_for

NODE = "--durability=node"
REFUSALS = {"expired": (EXPIRED, errno.EACCES), "quota": (OVER_QUOTA, errno.EDQUOT)}
REPORT = """
    import os, sys
    descriptor = os.open("a", os.O_WRONLY | os.O_CREAT)
    os.write(descriptor, b"hello")
    try:
        getattr(os, sys.argv[1])(descriptor)
    except OSError as error:
        print(error.errno)
"""


@pytest.mark.parametrize("call", ["close", "fsync"])
@pytest.mark.parametrize("fault", REFUSALS)
def test_store_reports_the_origins_error(forebay, s3, gateway, fault, call):
    refusal, number = REFUSALS[fault]
    gateway.refuse(refusal, lambda request: request.is_change)
    result = forebay.run(s3, [*python(REPORT), call], check=False)
    assert result.stdout == f"{number}\n" and fault in result.stderr
    assert s3.files() == {}


def test_store_fails_the_run_when_the_program_ignores_the_error(forebay, s3, gateway):
    gateway.refuse(OVER_QUOTA, lambda request: request.is_change)
    result = forebay.run(s3, "echo hello >ignored || :", check=False)
    assert result.returncode != 0 and "ignored" in result.stderr


def test_store_reports_a_full_directory(forebay, small_disk):
    origin = Directory(small_disk("1M") / "origin")
    result = forebay.run(origin, "head -c 4M /dev/zero >a", check=False)
    assert result.returncode != 0 and "No space left" in result.stderr


@pytest.mark.parametrize("fault", REFUSALS)
def test_a_file_that_cannot_land_shows_everywhere_and_lands_later(forebay, s3, gateway, fault):
    gateway.refuse(REFUSALS[fault][0], lambda request: request.is_change and request.name == "stuck")
    task = forebay.hold(s3, NODE, first="echo one >fine; echo two >stuck; echo three >latest")
    synced = forebay.call("sync", s3.place, check=False)
    status = forebay.status(s3.place)
    ended = forebay.finish(task, check=False)
    assert (synced.returncode, ended.returncode) == (1, 1) and status["pending_bytes"] > 0
    for text in (synced.stderr, str(status["errors"]), ended.stderr):
        assert all(word in text for word in ("stuck", fault, str(forebay.cache))), text
    assert s3.files() == {"fine": b"one\n"}
    gateway.heal()
    forebay.call("recover", "--cache-dir", forebay.cache, env=s3.environment)
    assert s3.files() == {"fine": b"one\n", "stuck": b"two\n", "latest": b"three\n"}


def test_a_full_directory_keeps_the_old_checkpoint_and_takes_the_new_one_later(forebay, small_disk):
    disk, content = small_disk("2M"), noise(6 * MIB)
    origin = Directory(disk / "origin")
    origin.put("old", b"old")
    mount = forebay.mount(origin, NODE)
    (mount / "new").write_bytes(content)
    (mount / "old").unlink()
    for result in (mount.sync(check=False), mount.unmount(check=False)):
        assert result.returncode == 1 and "space" in result.stderr and str(forebay.cache) in result.stderr
    assert origin.get("old") == b"old" and origin.find("new") is None
    subprocess.run(["mount", "-o", "remount,size=32M", disk], check=True)
    if os.path.ismount(mount.path):
        assert (mount / "new").read_bytes() == content
        mount.unmount()
    else:
        forebay.call("recover", "--cache-dir", forebay.cache, root=True)
    assert origin.files() == {"new": content}


def test_deleting_the_file_that_cannot_land_frees_the_rest(forebay, small_disk):
    origin = Directory(small_disk("2M") / "origin")
    script = "head -c 6M /dev/urandom >large; echo one >small; if forebay sync .; then exit 9; fi; rm large"
    forebay.run(origin, script, NODE)
    assert origin.files() == {"small": b"one\n"}


def test_the_drain_goes_on_once_the_credentials_work_again(forebay, s3, gateway):
    gateway.refuse(EXPIRED, lambda request: request.is_change)
    forebay.hold(s3, NODE, first="echo hello >a")
    wait_for(lambda: forebay.status(s3.place)["errors"], "status to show the refusal")
    gateway.heal()
    wait_for(lambda: s3.find("a") == b"hello\n", "another try")
    forebay.call("sync", s3.place)
    assert forebay.status(s3.place)["errors"] == []


@pytest.mark.parametrize("refusal", [BUSY, HANG_UP], ids=["busy", "hang-up"])
def test_a_store_that_goes_away_in_the_middle_of_an_upload(forebay, s3, gateway, durability, refusal):
    (forebay.home / "weights").write_bytes(content := noise(40 * MIB))

    def go_away(request):
        if request.size > MIB:
            gateway.after = lambda _: None
            gateway.refuse(refusal)

    gateway.after = go_away
    task = forebay.start(s3, "cp ~/weights a; echo a >latest", durability, "--max-retry-sleep=200ms")
    wait_for(lambda: any(request.is_change for request in gateway.requests), "the upload")
    wait_for(lambda: forebay.status(s3.place)["errors"], "status to show the outage")
    time.sleep(0.5)
    assert task.poll() is None
    gateway.heal()
    forebay.finish(task)
    assert s3.files() == {"a": content, "latest": b"a\n"}


def test_an_answer_that_is_lost_is_no_conflict(forebay, s3, gateway, durability):
    answered = set()

    def lose_first_answer(request):
        if request.is_change and (key := (request.method, request.name, str(request.query))) not in answered:
            answered.add(key)
            raise ConnectionAbortedError

    gateway.after = lose_first_answer
    forebay.run(s3, "echo one >a; forebay sync .; mv a b; head -c 40M /dev/zero >c", durability)
    assert s3.files() == {"b": b"one\n", "c": bytes(40 * MIB)}


def test_a_file_server_that_goes_away_and_comes_back(bed, forebay, directory, durability):
    (forebay.home / "weights").write_bytes(content := noise(8 * MIB))
    task = forebay.hold(directory, durability, first="exec 3>a", then="cat ~/weights >&3; exec 3>&-; echo a >latest")
    bed.sh(None, "ip link set head nomaster")
    try:
        task.stdin.write("\n")
        task.stdin.flush()
        time.sleep(1)
    finally:
        bed.sh(None, "ip link set head master br0")
    forebay.finish(task)
    assert directory.files() == {"a": content, "latest": b"a\n"}


@pytest.mark.parametrize("old", [None, b"old"], ids=["new", "rewritten"])
@pytest.mark.parametrize(
    ("kind", "flag"), [("s3", "store"), ("s3", "node"), ("directory", "node"), ("azure", "store"), ("gcs", "store")]
)
def test_a_second_writer_is_an_error_and_both_versions_are_kept(forebay, new_origin, kind, flag, old):
    origin = new_origin(kind)
    if old:
        origin.put("contested", old)
    program = "f = open('contested', 'w'); f.write('our version'); f.flush(); print(flush=True); input(); f.close()"
    task = forebay.start(origin, python(program), f"--durability={flag}")
    task.stdout.readline()
    origin.put("contested", b"their version")
    task.stdin.write("\n")
    result = forebay.finish(task, check=False)
    assert result.returncode != 0 and ("OSError" in result.stderr) == (flag == "store")
    assert origin.get("contested") == b"their version"
    copies = origin.files() | {f"{forebay.cache}/{name}": it for name, it in read_tree(forebay.cache).items()}
    ours = [name for name, content in copies.items() if content == b"our version"]
    assert any(name in result.stderr for name in ours), (ours, result.stderr)


def test_a_pending_delete_spares_a_file_that_was_replaced_meanwhile(forebay, s3, gateway):
    s3.put("a", b"old")
    gateway.hold(lambda request: request.is_change)
    task = forebay.hold(s3, NODE, first="echo >first; rm a")
    s3.put("a", b"theirs")
    gateway.heal()
    assert forebay.finish(task, check=False).returncode != 0
    assert s3.get("a") == b"theirs"
