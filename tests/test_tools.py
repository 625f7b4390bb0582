"""`status`, `warm`, `doctor` and `bench`."""

import json
import os
import pty
import re

import pytest
from harness import KIB, MIB, noise, the_error
from origins import files_under, read_tree
from testbed import HEAD_ADDRESS


def test_status_counts_what_happened(forebay, s3, gateway):
    s3.put("a", noise(3 * MIB))
    forebay.hold(s3, "--profile=aiml-training", "--cache-size=64MiB")
    status = forebay.status(s3.place)
    assert status["pid"] in forebay.processes()
    expected = {"profile": "aiml-training", "capacity_bytes": 64 * MIB, "pending_bytes": 0, "hit_rate": None}
    assert status.items() >= expected.items()
    forebay.run(s3, "forebay warm a; cat a >/dev/null", "--profile=aiml-training", "--cache-size=64MiB")
    status = forebay.status(s3.place / "a")
    assert 3 * MIB <= status["cached_bytes"] < 4 * MIB
    assert (status["origin_read_bytes"], status["origin_requests"]) == (3 * MIB, len(gateway.requests))
    text = forebay.call("status", s3.place).stdout
    assert re.search(r"hit rate +100\.0%", text) and re.search(r"origin +3(\.0+)? MiB read", text)


def test_a_first_read_counts_as_a_miss(forebay, s3):
    s3.put("a", noise(8 * MIB))
    status = json.loads(forebay.run(s3, "cat a >/dev/null; forebay status --json .").stdout)
    assert status["hit_rate"] < 0.5 and status["hit_bytes"] + status["miss_bytes"] == 8 * MIB


def test_status_watches_until_the_mount_goes(forebay, directory):
    directory.put("a", b"hello")
    task = forebay.hold(directory)
    watch = forebay.spawn("forebay", "status", "--json", "--watch", directory.path)
    assert json.loads(watch.stdout.readline())["origin_read_bytes"] == 0
    forebay.run(directory, "cat a")
    assert any(json.loads(watch.stdout.readline())["origin_read_bytes"] == 5 for _ in range(3))
    forebay.finish(task)
    forebay.finish(watch)


def test_warm_fetches_just_what_is_named(forebay, origin):
    wanted = origin.fill({"train/a": noise(5 * MIB), "train/deep/b": noise(KIB), "labels": b"cat", "train/empty": b""})
    origin.put("test/c", noise(MIB))
    forebay.run(origin, "forebay warm train labels")
    script = "cat train/a train/deep/b labels test/c >/dev/null; forebay status --json ."
    status = json.loads(forebay.run(origin, script).stdout)
    assert (status["origin_read_bytes"], status["hit_bytes"]) == (MIB, sum(map(len, wanted.values())))


def test_warm_shows_a_bar_on_a_terminal(forebay, s3):
    s3.put("a", noise(16 * MIB))
    screen, terminal = pty.openpty()
    forebay.run(s3, "forebay warm .", "--limit-bytes-per-sec=12000000", stderr=terminal, env={"TERM": "xterm"})
    assert re.search(r"warming .*MiB/", os.read(screen, MIB).decode())


def test_warm_says_when_it_cannot(forebay, s3):
    s3.put("a", noise(8 * MIB))
    assert "absent" in the_error(forebay.run(s3, "forebay warm absent", check=False))
    assert "--cache-size" in the_error(forebay.run(s3, "forebay warm a", "--cache-size=2MiB", check=False))


def test_doctor_passes_a_sound_machine_and_origin(forebay, any_origin):
    report = forebay.call("doctor", any_origin.url, env=any_origin.environment).stdout
    assert {line.split()[0] for line in report.splitlines()} == {"ok"}
    assert any_origin.url in report and str(forebay.cache) in report
    assert forebay.processes() == []


def test_doctor_names_what_is_wrong(forebay, directory):
    result = forebay.call("doctor", "absent", f"--cache-dir={directory.path}", check=False)
    assert result.returncode == 1
    assert re.search("FAIL +origin .*absent", result.stdout) and "network file system" in result.stdout


@pytest.mark.parametrize(
    ("count", "size", "verdicts"), [(200, 2 * KIB, "latency|metadata"), (1, 64 * MIB, "bandwidth")]
)
def test_bench_names_the_bottleneck_and_leaves_nothing(forebay, s3, count, size, verdicts):
    files = s3.fill({f"{number}": noise(size, number) for number in range(count)})
    slow = s3.store.environment(f"{HEAD_ADDRESS}:{s3.store.slow_port}")
    report = forebay.call("bench", s3.url, env=slow).stdout
    assert re.search(f"bottleneck: ({verdicts})", report) and "direct" in report
    assert s3.sizes().keys() == files.keys() and forebay.processes() == []
    assert sum(path.stat().st_size for path in files_under(forebay.cache)) < 64 * KIB


def test_bench_on_a_directory_changes_nothing(forebay, directory):
    files = directory.fill({f"{number}": noise(50 * KIB, number) for number in range(40)})
    assert "files/s" in forebay.call("bench", directory.url).stdout
    assert read_tree(directory.path) == files
