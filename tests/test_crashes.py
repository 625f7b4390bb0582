"""`kill -9` on the daemon: the origin holds a whole checkpoint, and recovery brings all that was acknowledged."""

import random
import time

import pytest
from harness import MIB, kill, noise, python, the_error
from testbed import wait_for

NODE = "--durability=node"
SHARD_BYTES = {"large": 3 * MIB, "small": 1000}
TRAIN = f"""
    import itertools, os, shutil, sys

    def save(path, content):
        with open(path, "wb") as file:
            file.write(content)

    for step in itertools.count(int(sys.argv[1])):
        directory = f"draft{{step}}" if step % 2 else f"step{{step}}"
        os.mkdir(directory)
        for name, size in {SHARD_BYTES}.items():
            save(f"{{directory}}/{{name}}", step.to_bytes(4) * (size // 4))
        os.rename(directory, f"step{{step}}")
        save("latest.tmp", str(step).encode())
        os.rename("latest.tmp", "latest")
        print(step, flush=True)
        for old in set(os.listdir()) - {{"latest", f"step{{step}}"}}:
            shutil.rmtree(old)
"""


def whole_step(origin):
    """The step that the origin's marker names, which must be all there."""
    while marker := origin.find("latest"):
        step = int(marker)
        shards = {name: origin.find(f"step{step}/{name}") for name in SHARD_BYTES}
        if origin.find("latest") == marker:
            torn = [name for name, size in SHARD_BYTES.items() if shards[name] != step.to_bytes(4) * (size // 4)]
            assert not torn, f"step {step}: {origin.sizes()}"
            return step
    assert marker is None, "the marker is empty"
    return -1


def recover(forebay, origin, **options):
    return forebay.call("recover", "--cache-dir", forebay.cache, env=origin.environment, **options)


@pytest.mark.timeout(120)
def test_a_loop_of_kills(forebay, origin, durability, slow_link):
    slow_link(1000)
    generator, flags = random.Random(0), [durability, "--cache-size=64MiB"]
    for turn in range(8):
        task = forebay.start(origin, [*python(TRAIN), turn * 10_000], *flags)
        first, until = task.stdout.readline(), time.monotonic() + generator.uniform(0, 1.2)
        assert first, task.communicate()
        daemon = forebay.status(origin.place)["pid"]
        while time.monotonic() < until:
            whole_step(origin)
        kill(daemon)
        acknowledged = int((first + task.stdout.read()).split()[-1])
        assert task.wait() != 0
        landed = whole_step(origin)
        assert durability == NODE or landed >= acknowledged
        recover(forebay, origin) if turn % 2 else forebay.run(origin, "ls", *flags)
        assert whole_step(origin) >= acknowledged


@pytest.fixture
def crashed(forebay, s3, gateway):
    """A daemon has died with these files undrained, and the origin still takes nothing."""
    s3.put("old", b"old")
    (forebay.home / "weights").write_bytes(content := noise(20 * MIB))
    gateway.hold(lambda request: request.is_change)
    script = "mkdir d; cp ~/weights d/a; echo d >latest; rm old; exec 3>open; echo synced >&3; sync open"
    task = forebay.hold(s3, NODE, first=script)
    kill(forebay.status(s3.place)["pid"])
    result = forebay.finish(task, check=False)
    assert result.returncode != 0 and "forebay recover" in result.stderr
    gateway.abandon()
    return {"d/a": content, "latest": b"d\n", "open": b"synced\n"}


def test_recover_finishes_the_drain_once(forebay, s3, gateway, crashed):
    gateway.heal()
    recover(forebay, s3)
    assert s3.files() == crashed
    s3.put("latest", b"theirs")
    recover(forebay, s3)
    assert s3.get("latest") == b"theirs"


def test_the_next_mount_serves_at_once_and_drains_behind(forebay, s3, gateway, crashed):
    task = forebay.hold(s3, NODE, first="cmp ~/weights d/a; test ! -e old; echo newer >latest")
    assert forebay.status(s3.place)["pending_bytes"] >= 20 * MIB and s3.files() == {"old": b"old"}
    gateway.heal()
    forebay.finish(task)
    assert s3.files() == crashed | {"latest": b"newer\n"}


def test_a_killed_recovery_is_recovered(forebay, s3, gateway, crashed):
    gateway.heal()
    gateway.hold(lambda request: request.name == "latest" and request.is_change)
    gateway.held.clear()
    forebay.spawn("forebay", "recover", "--cache-dir", forebay.cache, env=s3.environment)
    wait_for(lambda: gateway.held, "the marker")
    forebay.kill_all()
    gateway.heal()  # the marker lands, and nobody hears of it
    wait_for(lambda: s3.find("latest"), "the marker")
    recover(forebay, s3)
    assert s3.files() == crashed


def test_other_work_on_the_cache_leaves_the_journal_alone(forebay, s3, gateway, crashed, new_origin):
    other = new_origin("s3")
    other.put("a", noise(40 * MIB))
    forebay.run(other, "cat a >/dev/null", "--cache-size=24MiB")
    gateway.heal()
    recover(forebay, s3)
    assert s3.files() == crashed and list(other.sizes()) == ["a"]


def test_recover_without_credentials_fails_and_keeps_everything(forebay, s3, gateway, crashed):
    gateway.heal()
    wrong = s3.environment | {"AWS_SECRET_ACCESS_KEY": "wrong"}
    result = forebay.call("recover", "--cache-dir", forebay.cache, env=wrong, check=False)
    assert result.returncode == 1 and "credentials" in result.stderr
    recover(forebay, s3)
    assert s3.files() == crashed


def test_damaged_undrained_bytes_are_an_error_and_never_land(forebay, s3, gateway, crashed):
    for path in forebay.cache.rglob("*"):
        if path.is_file() and (offset := (content := path.read_bytes()).find(crashed["d/a"][MIB : MIB + 64])) >= 0:
            path.write_bytes(content[:offset] + b"rot" + content[offset + 3 :])
    gateway.heal()
    result = recover(forebay, s3, check=False)
    assert result.returncode == 1 and "d/a" in result.stderr
    assert s3.files() == {"old": b"old"}


def test_recover_leaves_a_live_daemons_work_alone(forebay, s3, gateway):
    gateway.hold(lambda request: request.is_change)
    task = forebay.hold(s3, NODE, first="echo one >a", then="echo two >>a")
    recovery = forebay.spawn("forebay", "recover", "--cache-dir", forebay.cache, env=s3.environment)
    time.sleep(0.5)
    assert recovery.poll() != 0, "exit 0 would mean that the origin has everything"
    gateway.heal()
    forebay.finish(task)
    assert s3.files() == {"a": b"one\ntwo\n"}


def test_recover_on_a_directory_that_is_not_there(forebay):
    assert "absent" in the_error(forebay.call("recover", "--cache-dir", "absent", check=False))


def test_files_that_cannot_land_can_be_copied_out(forebay, s3, gateway):
    gateway.hold(lambda request: request.is_change)
    task = forebay.hold(s3, NODE, first="mkdir out; echo result >out/a")
    kill(forebay.status(s3.place)["pid"])
    forebay.finish(task, check=False)
    forebay.call("recover", "--cache-dir", forebay.cache, "--into", "saved")
    assert (forebay.home / "saved/out/a").read_text() == "result\n"
    assert "nothing to recover" in forebay.call("recover", "--cache-dir", forebay.cache).stderr


@pytest.mark.parametrize("flag", ["O_SYNC", "O_DSYNC"])
def test_a_synchronous_write_survives_with_no_close(forebay, s3, durability, flag):
    program = f"""
        import os, sys
        os.write(os.open("a", os.O_WRONLY | os.O_CREAT | os.{flag}), bytes(10))
        print(flush=True)
        sys.stdin.read()
    """
    task = forebay.start(s3, python(program), durability)
    task.stdout.readline()
    kill(forebay.status(s3.place)["pid"])
    forebay.finish(task, check=False)
    forebay.call("recover", "--cache-dir", forebay.cache, env=s3.environment)
    assert s3.files() == {"a": bytes(10)}
