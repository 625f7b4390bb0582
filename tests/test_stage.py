"""`forebay stage`: a plain local copy, through the peers."""

import os
import re
import time

from harness import MIB, ODD_NAMES, noise, the_error
from origins import files_under, read_tree
from test_machines import no_fuse  # noqa: F401
from testbed import wait_for


def stage(forebay, origin, *flags, target="copy"):
    return forebay.spawn("forebay", "stage", *flags, origin.url, target, env=origin.environment)


def mebibytes_from_origin(result):
    amount, unit = re.findall(r"([\d.]+) (\w+) from the origin", result.stderr)[0]
    return float(amount) * {"B": 0, "KiB": 1 / 1024, "MiB": 1}[unit]


def test_each_node_gets_a_copy_and_the_origin_sends_one(cluster, origin):
    files = {"big": noise(20 * MIB + 1), "a/b/empty": b""} | {f"a/{name}": noise(9, name) for name in ODD_NAMES}
    origin.fill(files)
    origin.settle()
    tasks = [stage(cluster.on(node), origin, cluster.peers) for node in cluster.nodes]
    assert abs(sum(mebibytes_from_origin(cluster.forebay.finish(task)) for task in tasks) - 20) < 0.3
    for node in cluster.nodes:
        assert read_tree(cluster.bed.root / node / cluster.forebay.home.name / "copy") == files


def test_modes_times_links_and_empty_directories_are_kept_without_fuse(forebay, directory, no_fuse):  # noqa: F811
    script = "echo >tool; chmod 750 tool; echo >fixed; chmod 400 fixed; touch -d 2001-02-03 tool; ln -s /etc link"
    forebay.shell(f"cd {directory.url}; {script}; mkdir empty; mkfifo pipe")
    assert "pipe" in forebay.finish(stage(forebay, directory)).stderr
    copy = forebay.home / "copy"
    assert sorted(os.listdir(copy)) == ["empty", "fixed", "link", "tool"] and os.readlink(copy / "link") == "/etc"
    for name in ("tool", "fixed"):
        ours, theirs = (copy / name).stat(), (directory.path / name).stat()
        assert (ours.st_mode, ours.st_mtime_ns) == (theirs.st_mode, theirs.st_mtime_ns)


def test_it_carries_on_after_a_kill_and_copies_only_what_changed(forebay, s3, slow_link):
    files, copy = s3.fill({"big": noise(64 * MIB), "small": b"old"}), forebay.home / "copy"
    settled = time.monotonic() + 2.1
    slow_link(200)
    task = stage(forebay, s3)
    wait_for(lambda: any(path.stat().st_size >= 8 * MIB for path in files_under(copy)), "a part of the file")
    task.kill()
    assert "left of 64.0 MiB" in task.communicate()[1] and not (copy / "big").exists()
    slow_link(10_000)
    time.sleep(max(0, settled - time.monotonic()))
    assert mebibytes_from_origin(forebay.finish(stage(forebay, s3))) <= 56
    assert read_tree(copy) == files
    files |= s3.fill({"small": b"new"})
    assert mebibytes_from_origin(forebay.finish(stage(forebay, s3))) == 0
    assert read_tree(copy) == files


def test_a_nodes_tasks_take_turns(forebay, s3):
    files = s3.fill({"big": noise(8 * MIB)})
    for task in [stage(forebay, s3) for _ in range(4)]:
        forebay.finish(task)
    assert read_tree(forebay.home / "copy") == files


def test_what_cannot_be_staged_is_explained(forebay, directory, small_disk):
    directory.fill({"d/big": noise(2 * MIB)})
    forebay.shell("mkdir linked elsewhere; ln -s ../elsewhere linked/d")
    for target, words in [
        (directory.path / "inner", "one inside the other"),
        ("/proc/copy", "cannot make"),
        ("linked", "in its way"),
        (small_disk("1M"), "No space left"),
    ]:
        assert words in the_error(forebay.finish(stage(forebay, directory, target=target), check=False))
    assert os.listdir(directory.path) == ["d"] and os.listdir(forebay.home / "elsewhere") == []
