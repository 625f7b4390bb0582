"""`--durability node`: the drain, its order, and what is told of it."""

import hashlib
import os
import re
import signal
import time

import pytest
from harness import MIB, disk_bytes, noise, python
from testbed import wait_for

NODE = "--profile=burst-checkpoint"


@pytest.fixture
def weights(forebay):
    """The content of ~/weights."""
    (forebay.home / "weights").write_bytes(content := noise(12 * MIB))
    return content


def test_writes_return_while_the_origin_takes_nothing(forebay, s3, gateway, weights):
    gateway.hold(lambda request: request.is_change)
    task = forebay.hold(s3, NODE, first="mkdir d; cp ~/weights d/a; sync d/a; mv d e; cmp ~/weights e/a")
    status = forebay.status(s3.place)
    assert status["durability"] == "node" and status["pending_bytes"] == len(weights) and s3.sizes() == {}
    task.stdin.write("\n")
    task.stdin.flush()
    time.sleep(0.5)
    assert task.poll() is None, "the last task waits for the drain"
    gateway.heal()
    forebay.finish(task)
    assert s3.files() == {"e/a": weights}


@pytest.mark.parametrize("verb", ["sync", "unmount"])
def test_exit_zero_means_that_the_origin_has_everything(forebay, origin, slow_link, weights, verb):
    mount = forebay.mount(origin, NODE)
    slow_link(100)
    (mount / "a").write_bytes(weights)
    result = forebay.call(verb, mount.path, root=True)
    assert origin.sizes() == {"a": len(weights)} and "left" in result.stderr


def test_sync_finds_a_run_from_outside(forebay, directory, slow_link, weights):
    slow_link(200)
    forebay.hold(directory, NODE, first="cp ~/weights a")
    forebay.call("sync", directory.path)
    assert directory.sizes() == {"a": len(weights)} and forebay.status(directory.path)["pending_bytes"] == 0


def test_sync_waits_for_just_its_path(forebay, s3, gateway, weights):
    gateway.hold(lambda request: request.size > MIB)
    script = "mkdir first second; echo hello >first/a; cp ~/weights second/b; timeout 10 forebay sync first"
    task = forebay.hold(s3, NODE, first=script)
    assert s3.files() == {"first/a": b"hello\n"}
    assert forebay.shell(f"timeout 0.5 forebay sync {s3.place}/second", check=False).returncode == 124
    gateway.heal()
    forebay.finish(task)
    assert s3.get("second/b") == weights


def test_nothing_overtakes_the_data_written_before_it(forebay, s3, gateway, weights):
    old = s3.fill({"step1/w": b"old", "latest": b"step1"})
    gateway.hold(lambda request: request.size > MIB)
    script = "mkdir step2; cp ~/weights step2/w; : >step2/_SUCCESS; printf step2 >latest; rm -r step1"
    task = forebay.hold(s3, NODE, first=script)
    wait_for(lambda: gateway.held, "the upload")
    time.sleep(1)
    assert s3.files() == old
    gateway.heal()
    forebay.finish(task)
    assert s3.files() == {"step2/w": weights, "step2/_SUCCESS": b"", "latest": b"step2"}


def test_files_land_in_the_order_of_their_last_write(forebay, s3, gateway):
    gateway.hold(lambda request: request.name == "data" and request.is_change)
    task = forebay.hold(s3, NODE, first="exec 3>md.idx 4>data; echo payload >&4; echo index >&3; exec 3>&- 4>&-")
    wait_for(lambda: gateway.held, "the upload")
    time.sleep(0.5)
    assert not s3.find("md.idx")
    gateway.heal()
    forebay.finish(task)
    assert s3.files() == {"data": b"payload\n", "md.idx": b"index\n"}


def test_a_bucket_renames_a_directory_with_markers_last_then_deletes(forebay, s3, gateway, durability):
    names, states = ["_SUCCESS", *(f"part{number}" for number in range(8))], []
    s3.fill({f"old/{name}": b"x" for name in reversed(names)})
    gateway.after = lambda request: states.append((request.method, request.name)) if request.is_change else None
    gateway.rule = lambda request: time.sleep(0.2) if request.name == "new/part3" else None
    forebay.run(s3, "mv old new", durability)
    states = [(method, name) for method, name in states if not name.endswith("/")]
    assert states[len(names) - 1] == ("PUT", "new/_SUCCESS")
    assert sorted(states[: len(names)]) == [("PUT", f"new/{name}") for name in names]
    assert sorted(s3.sizes()) == [f"new/{name}" for name in names]


def test_a_directory_never_shows_a_part_or_a_temporary_name(forebay, directory, slow_link, weights):
    directory.put("out/a", b"old")
    slow_link(100)
    task, seen = forebay.start(directory, "cp ~/weights out/a; cp ~/weights out/b", NODE), set()
    while task.poll() is None:
        seen |= {(entry.name, entry.stat().st_size) for entry in os.scandir(directory.path / "out")}
        time.sleep(0.005)
    forebay.finish(task)
    assert seen <= {("a", 3), ("a", len(weights)), ("b", len(weights))}
    assert os.listdir(directory.path) == ["out"]


@pytest.mark.parametrize("style", ["kept open", "reopened"])
def test_a_busy_log_lands_within_seconds_in_few_uploads(forebay, s3, gateway, style):
    program = f"""
        import itertools, os, select, time
        log = open("log", "a")
        for line in itertools.count():
            if {style == "reopened"}:
                log.close()
                log = open("log", "a")
            print(line, file=log, flush=True)
            if select.select([0], [], [], 0.005)[0]:
                break
        print(line)
    """
    task, began = forebay.start(s3, python(program), NODE), time.monotonic()
    wait_for(lambda: len(s3.find("log") or b"") > 500, "the log", 12)
    last = int(forebay.finish(task).stdout)
    assert s3.get("log").decode().split() == [str(line) for line in range(last + 1)]
    assert sum(request.is_change for request in gateway.requests) <= 3 + 2 * (time.monotonic() - began)


def test_a_busy_log_lands_on_a_directory_and_holds_nothing_back(forebay, directory):
    forebay.start(directory, "exec 3>log; echo 1 >&3; echo saved >a; while echo line >&3; do sleep 0.01; done", NODE)
    wait_for(lambda: directory.find("a") == b"saved\n" and len(directory.find("log") or b"") > 50, "both files", 12)


def test_work_deleted_before_it_drains_is_not_sent(forebay, s3, gateway, slow_link, weights):
    slow_link(100)
    forebay.run(s3, "for i in $(seq 10); do cp ~/weights scratch$i; rm scratch$i; done; echo done >result", NODE)
    assert s3.files() == {"result": b"done\n"}
    assert sum(request.size for request in gateway.requests) < 5 * len(weights)


def test_a_file_larger_than_the_tier_passes_through_it(forebay, origin, durability):
    (forebay.home / "weights").write_bytes(content := noise(160 * MIB))
    task, peak = forebay.start(origin, "cp ~/weights a", durability, "--cache-size=32MiB"), 0
    while task.poll() is None:
        peak = max(peak, disk_bytes(forebay.cache))
        time.sleep(0.01)
    forebay.finish(task)
    assert hashlib.sha256(origin.get("a")).digest() == hashlib.sha256(content).digest()
    assert peak <= 32 * MIB * 1.25  # a walk of the cache is not one instant


def test_a_header_is_rewritten_after_its_file_has_outgrown_the_tier(forebay, origin, durability):
    (forebay.home / "weights").write_bytes(content := bytearray(noise(96 * MIB)))
    program = """
        import os, shutil
        with open(os.path.expanduser("~/weights"), "rb") as source, open("a", "w+b", buffering=0) as file:
            shutil.copyfileobj(source, file)
            os.pwrite(file.fileno(), b"header", 0)
            os.pwrite(file.fileno(), b"middle", 30 << 20)
            assert os.pread(file.fileno(), 99, 20 << 20) == os.pread(source.fileno(), 99, 20 << 20)
    """
    forebay.run(origin, python(program), durability, "--cache-size=32MiB")
    content[:6], content[30 * MIB : 30 * MIB + 6] = b"header", b"middle"
    assert hashlib.sha256(origin.get("a")).digest() == hashlib.sha256(content).digest()


def test_a_full_tier_holds_the_writer_and_evicts_nothing_pending(forebay, s3, gateway, weights):
    s3.put("input", noise(40 * MIB))
    gateway.hold(lambda request: request.is_change)
    task = forebay.start(s3, "for i in 1 2 3 4 5; do cp ~/weights $i; done; touch ~/done", NODE, "--cache-size=32MiB")
    wait_for(lambda: gateway.held and forebay.status(s3.place)["pending_bytes"] >= 12 * MIB, "the tier to fill")
    forebay.run(s3, "cat input >/dev/null", "--cache-size=32MiB")
    assert not (forebay.home / "done").exists() and disk_bytes(forebay.cache) <= 32 * MIB
    gateway.heal()
    forebay.finish(task)
    assert all(s3.get(f"{number}") == weights for number in range(1, 6))


def test_a_cache_disk_smaller_than_the_budget_loses_nothing(forebay, s3, small_disk, weights, durability):
    flags = [durability, f"--cache-dir={small_disk('24M')}", "--cache-size=1GiB"]
    forebay.run(s3, "for i in 1 2 3 4; do cp ~/weights $i; done", *flags)
    assert all(s3.get(f"{number}") == weights for number in range(1, 5))


def test_sigterm_is_passed_on_and_then_it_drains_and_says_what_is_left(forebay, origin, slow_link, weights):
    slow_link(100)
    task = forebay.hold(origin, NODE, first="trap 'cp ~/weights a; exit 3' TERM")
    for pid in {task.pid, forebay.status(origin.place)["pid"]}:  # a scheduler signals the daemon too
        os.kill(pid, signal.SIGTERM)
    task.wait()
    result = forebay.finish(task, check=False)
    assert result.returncode == 3 and re.search(r"MiB.* left|left.* MiB", result.stderr), result.stderr
    assert origin.sizes() == {"a": len(weights)}


def test_a_killed_run_is_still_drained(forebay, origin, slow_link, weights):
    slow_link(200)
    forebay.hold(origin, NODE, first="cp ~/weights a").kill()
    wait_for(lambda: not forebay.processes(), "the daemon to end")
    assert origin.files() == {"a": weights}


@pytest.mark.parametrize("source", ["flag", "slurm"])
def test_near_the_deadline_writers_are_held_to_what_can_drain(forebay, s3, slow_link, source):
    slow_link(80)
    end = int(time.time()) + 4
    flags, variables = ([f"--deadline={end}"], {}) if source == "flag" else ([], {"SLURM_JOB_END_TIME": str(end)})
    script = "for i in $(seq 200); do head -c 2M /dev/zero >$i; echo $i >>~/acknowledged; done"
    forebay.start(s3, script, NODE, *flags, env=variables)
    time.sleep(end - time.time())
    acknowledged = (forebay.home / "acknowledged").read_text().split()
    time.sleep(1.5)
    forebay.kill_all()
    assert len(acknowledged) >= 3 and {(name, 2 * MIB) for name in acknowledged} <= s3.sizes().items()


def test_status_lists_each_burst(forebay, s3, slow_link, weights):
    slow_link(100)
    mount = forebay.mount(s3, NODE)
    (mount / "a").write_bytes(weights)
    assert mount.status()["bursts"][0]["landed_secs"] is None
    mount.sync()
    time.sleep(2.5)
    (mount / "b").write_bytes(weights[: 2 * MIB])
    mount.sync()
    status = mount.status()
    assert [burst["bytes"] for burst in status["bursts"]] == [len(weights), 2 * MIB]
    first = status["bursts"][0]
    assert 0 < first["blocked_secs"] < first["landed_secs"] and first["landed_secs"] > 0.8
    assert (status["pending_bytes"], status["origin_written_bytes"]) == (0, len(weights) + 2 * MIB)
    assert len(re.findall("burst .*blocked .*landed", forebay.call("status", mount.path, root=True).stdout)) == 2


def test_it_says_at_the_start_when_the_tier_will_not_outlive_the_node(forebay, s3, small_disk):
    result = forebay.run(s3, "echo >a", NODE, "--tier=memory", f"--cache-dir={small_disk('64M')}")
    assert "reboot" in result.stderr
