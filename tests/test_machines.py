"""Machines that forbid user namespaces or FUSE. Each ban holds only in a namespace of the test's own."""

import ctypes
import os
from pathlib import Path

import pytest
from harness import mount_table, the_error
from testbed import USER_ID, user_directory, wait_for


def stricter_machine(forebay, kinds, script):
    """Makes namespaces, runs a script in them as root, and has all later commands run there."""
    holder = forebay.spawn("unshare", *kinds, "sh", "-c", "echo; read -r _", root=True)
    holder.stdout.readline()
    if "--user" in kinds:
        for name in ("uid_map", "gid_map"):
            Path(f"/proc/{holder.pid}/{name}").write_text("0 0 4294967295")
    forebay.wrapper = ["sh", "-c", f'exec nsenter -t {holder.pid} {" ".join(kinds)} --wdns="$PWD" "$@"', "enter"]
    forebay.shell(script, root=True)
    return holder


@pytest.fixture
def no_user_namespaces(forebay):
    holder = stricter_machine(forebay, ["--user", "--mount"], "echo 0 >/proc/sys/user/max_user_namespaces")
    return lambda: [line for line in Path(f"/proc/{holder.pid}/mounts").read_text().splitlines() if "forebay" in line]


@pytest.fixture
def no_fuse(forebay, small_disk):
    device = small_disk("1M") / "fuse"
    stricter_machine(forebay, ["--mount"], f"mknod -m 600 {device} c 10 229; mount --bind {device} /dev/fuse")


def test_without_user_namespaces_run_mounts_elsewhere_and_says_so(forebay, directory, no_user_namespaces):
    directory.put("work/a", b"hello")
    script = 'echo "$FOREBAY_DIR"; pwd -P; findmnt -no FSTYPE -T .; cat a'
    result = forebay.call("run", directory.url, "--", "sh", "-ec", script, cwd=directory.path / "work")
    place, start, kind, content = result.stdout.split()
    assert place != directory.url and (start, kind, content) == (f"{place}/work", "fuse.forebay", "hello")
    assert place in result.stderr and "FOREBAY_DIR" in result.stderr
    assert no_user_namespaces() == [] and not os.path.exists(place)


def test_without_user_namespaces_at_mounts_in_place(forebay, s3, no_user_namespaces):
    s3.put("a", b"hello")
    tasks = [forebay.hold(s3, then="pwd -P; cat a") for _ in range(2)]
    assert len(no_user_namespaces()) == 1
    assert [forebay.finish(task).stdout for task in tasks] == [f"{s3.place}\nhello"] * 2
    assert no_user_namespaces() == []


def test_without_user_namespaces_a_killed_run_leaves_no_mount(forebay, origin, no_user_namespaces):
    forebay.hold(origin).kill()
    wait_for(lambda: not no_user_namespaces(), "the mount to go", 5)


def test_without_user_namespaces_doctor_says_what_changes(forebay, no_user_namespaces):
    report = forebay.call("doctor").stdout
    assert "user namespaces are not allowed" in report and "FOREBAY_DIR" in report


def test_without_fuse_each_command_says_what_to_do_instead(forebay, directory, no_fuse):
    errors = [
        the_error(forebay.run(directory, "true", check=False)),
        the_error(forebay.call("mount", directory.url, forebay.mount_point(), check=False)),
    ]
    doctor = forebay.call("doctor", check=False)
    assert doctor.returncode == 1
    for text in [*errors, doctor.stdout]:
        assert "FUSE is not allowed" in text and "/dev/fd/N" in text


def test_a_handed_over_descriptor_needs_no_device_and_no_rights(forebay, origin, request):
    origin.put("a", b"hello")
    place, libc = forebay.mount_point(), ctypes.CDLL(None)
    with open("/dev/fuse", "r+b", buffering=0) as device:
        options = f"fd={device.fileno()},rootmode=40000,user_id={USER_ID},group_id={USER_ID}"
        assert libc.mount(b"handed", bytes(place), b"fuse", 0, options.encode()) == 0
        request.getfixturevalue("no_fuse")
        forebay.call(
            "mount", origin.url, f"/dev/fd/{device.fileno()}", pass_fds=[device.fileno()], env=origin.environment
        )
    assert forebay.shell(f"cat {place}/a").stdout == "hello"
    daemon = forebay.status(place)["pid"]
    forebay.shell(f"umount {place}", root=True)
    assert libc.umount(bytes(place)) == 0
    wait_for(lambda: daemon not in forebay.processes(), "the daemon to end", 5)


def test_a_descriptor_that_was_not_handed_over(forebay, directory):
    assert "77" in the_error(forebay.call("mount", directory.url, "/dev/fd/77", check=False))


def test_inside_a_rootless_container(forebay, directory):
    directory.put("a", b"hello")
    place, before = user_directory(forebay.home / "place"), mount_table()
    script = f"forebay run {directory.url} -- cat {directory.url}/a"
    script += f"; forebay mount {directory.url} {place}; cat {place}/a; forebay unmount {place}"
    assert forebay.shell(f"unshare -Urm sh -ec '{script}'").stdout == "hellohello"
    assert mount_table() == before
