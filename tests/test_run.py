"""`forebay run`: what the command sees, how tasks share a daemon, and how it all ends."""

import json
import os
import signal
from pathlib import Path

import pytest
from harness import is_running, kill, mount_table, noise, python, the_error
from testbed import PROJECT_GROUP_ID, USER_ID, wait_for

IDENTITY = "readlink /proc/self/ns/{user,mnt}; forebay status --json . | grep '\"pid\"'"


def test_an_ordinary_user_sees_the_origin_and_nobody_else_sees_the_mount(forebay, any_origin):
    any_origin.put("a/b.txt", b"hello")
    before = mount_table()
    task = forebay.hold(any_origin, then="id -u; pwd; cat a/b.txt; echo; findmnt -no FSTYPE . | tail -1")
    assert mount_table() == before
    assert forebay.finish(task).stdout.split() == [str(USER_ID), str(any_origin.place), "hello", "fuse.forebay"]
    assert forebay.processes() == []


def test_root_may_run_too(forebay, origin):
    origin.put("a", b"hello")
    before = mount_table()
    assert forebay.run(origin, "cat a", root=True).stdout == "hello"
    assert mount_table() == before


def test_the_command_gets_its_streams_arguments_and_no_capabilities(forebay, directory):
    script = 'cat; printf "<%s>" "$@" >&2; grep CapEff /proc/self/status'
    task = forebay.spawn(
        "forebay", "run", directory.url, "--", "sh", "-c", f"ls {directory.url}; {script}", *"_ ", "--", ""
    )
    output, errors = task.communicate("typed\n")
    assert (output, errors) == ("typed\nCapEff:\t0000000000000000\n", "< ><--><>")


def test_a_directory_that_only_a_group_may_read(forebay, directory):
    directory.fill({"team/data": b"ours", "other/data": b"theirs", "secret": b"root's"})
    for name, group, mode in [("", PROJECT_GROUP_ID, 0o2770), ("team", PROJECT_GROUP_ID, 0o2750), ("other", 0, 0o750)]:
        os.chown(directory.path / name, 0, group)
        os.chmod(directory.path / name, mode)
    for name, group in [("team/data", PROJECT_GROUP_ID), ("secret", 0)]:
        os.chown(directory.path / name, 0, group)
        os.chmod(directory.path / name, 0o640)
    result = forebay.run(
        directory, "cat team/data; stat -c ' %u' team/data; ! cat other/data; ! ls other; ! cat secret"
    )
    assert result.stdout == f"ours {USER_ID}\n"
    assert result.stderr.count("Permission denied") == 3


def test_the_working_directory_and_the_cache_may_be_under_dir(forebay, directory):
    content = noise(300_000)
    directory.put("work/data", content)
    directory.settle()
    script = "cat data >/dev/null; findmnt -no FSTYPE -T . | tail -1 >&2; forebay status --json data"
    arguments = ["run", "--cache-dir=cache", directory.url, "--", "sh", "-ec", script]
    first, second = (forebay.call(*arguments, cwd=directory.path / "work") for _ in range(2))
    assert "fuse.forebay" in first.stderr
    assert [json.loads(it.stdout)["origin_read_bytes"] for it in (first, second)] == [len(content), 0]


def test_dir_may_be_a_symlink_or_relative(forebay, directory):
    directory.put("a", b"hello")
    (forebay.home / "link").symlink_to(directory.path)
    for name, start in [("link", forebay.home), ("link/", forebay.home), (".", directory.path)]:
        script = f"cat {name}/a; forebay status --json {name}/a >&2"
        result = forebay.call("run", name, "--", "sh", "-ec", script, cwd=start)
        assert (result.stdout, json.loads(result.stderr)["origin_read_bytes"]) == ("hello", 5)


def test_several_directories_at_once(forebay, new_origin):
    first, second = new_origin("directory"), new_origin("directory")
    first.put("inner/a", b"1")
    second.put("b", b"22")
    script = f"cat {first.url}/inner/a {second.url}/b >&2; forebay status --json {second.url}"
    result = forebay.call("run", first.url, second.url, first.path / "inner", "--", "sh", "-ec", script)
    assert (result.stderr, json.loads(result.stdout)["origin_read_bytes"]) == ("122", 2)


def test_runs_nest_with_different_options(forebay, directory, s3):
    directory.put("a", b"outer")
    s3.put("b", b"inner")
    script = f"cat a {s3.place}/b; echo; for p in . {s3.place}; do forebay status --json $p | grep '\"profile\"'; done"
    inner = ["forebay", "run", "--profile=aiml-serving", "--at", s3.place, s3.url, "--", "sh", "-ec", script]
    result = forebay.run(directory, inner, "--profile=aiml-training", env=s3.environment)
    assert result.stdout.split() == ["outerinner", '"profile":', '"aiml-training",', '"profile":', '"aiml-serving",']
    assert forebay.processes() == []


def test_a_run_nests_over_the_same_directory(forebay, directory):
    directory.put("sub/a", b"hello")
    for inner in (".", "sub"):
        assert forebay.run(directory, f"forebay run {inner} -- cat sub/a").stdout == "hello"


def test_tasks_that_start_together_share_one_daemon_and_one_namespace(forebay, origin):
    tasks = [forebay.start(origin, f"{IDENTITY}; read -r _ || :", env={"SLURM_PROCID": str(n)}) for n in range(8)]
    seen = {tuple(task.stdout.readline() for _ in range(3)) for task in tasks}
    assert len(seen) == 1 and os.readlink("/proc/self/ns/mnt") not in str(seen)
    for task in tasks:
        forebay.finish(task)
    assert forebay.processes() == []


def test_the_daemon_outlives_the_task_that_started_it(forebay, directory):
    directory.put("a", b"hello")
    first, second = forebay.hold(directory), forebay.hold(directory, then="cat a")
    daemon = forebay.status(directory.path)["pid"]
    forebay.finish(first)
    assert forebay.finish(second).stdout == "hello"
    assert not is_running(daemon)


def test_tasks_that_come_and_go_never_meet_an_ending_daemon(forebay, directory):
    directory.put("a", b"x")
    loop = f"for i in $(seq 15); do forebay run {directory.url} -- cat {directory.url}/a; done"
    for task in [forebay.spawn("sh", "-ec", loop) for _ in range(3)]:
        assert forebay.finish(task).stdout == "x" * 15


def test_another_job_or_other_options_get_another_daemon(forebay, directory):
    job = {"SLURM_JOB_ID": "1"}
    forebay.hold(directory, env=job)
    same = forebay.run(directory, IDENTITY, env=job).stdout
    assert forebay.run(directory, IDENTITY, env=job).stdout == same
    assert forebay.run(directory, IDENTITY, env={"SLURM_JOB_ID": "2"}).stdout != same
    assert forebay.run(directory, IDENTITY, "--policy=fifo", env=job).stdout != same


def test_the_daemon_stays_outside_and_drops_the_first_tasks_cpu_binding(forebay, directory):
    cores = os.sched_getaffinity(0)
    forebay.wrapper = ["taskset", "-c", str(min(cores))]
    task = forebay.hold(directory, then="nproc")
    daemon = forebay.status(directory.path)["pid"]
    assert all(os.sched_getaffinity(int(thread)) >= cores for thread in os.listdir(f"/proc/{daemon}/task"))
    assert os.readlink(f"/proc/{daemon}/ns/mnt") == os.readlink("/proc/self/ns/mnt")
    assert forebay.finish(task).stdout == "1\n"


@pytest.mark.parametrize(
    ("command", "status"),
    [(["true"], 0), (["sh", "-c", "exit 7"], 7), (["sh", "-c", "kill -9 $$"], 137), (["absent"], 127), (["/etc"], 126)],
)
def test_the_exit_status_is_the_commands(forebay, directory, command, status):
    assert forebay.call("run", directory.url, "--", *command, check=False).returncode == status


@pytest.mark.parametrize("name", ["TERM", "INT", "HUP", "USR1", "USR2"])
def test_a_signal_is_passed_on_once_and_files_stay_readable(forebay, directory, name):
    directory.put("a", b"hello")
    program = f"""
        import signal, sys
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIG{name}])
        print(flush=True)
        signal.sigwait([signal.SIG{name}])
        print(open("a").read(), signal.sigtimedwait([signal.SIG{name}], 0.1))
        sys.exit(3)
    """
    task = forebay.start(directory, python(program), preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    task.stdout.readline()
    task.send_signal(signal.Signals[f"SIG{name}"])
    result = forebay.finish(task, check=False)
    assert (result.returncode, result.stdout) == (3, "hello None\n")


def test_a_scheduler_that_signals_every_process_leaves_the_files_readable(forebay, directory):
    directory.put("a", b"hello")
    task = forebay.hold(directory, first="trap '' TERM", then="sleep 0.2; cat a")
    for pid in forebay.processes():
        os.kill(pid, signal.SIGTERM)
    assert forebay.finish(task).stdout == "hello"


@pytest.mark.parametrize("launcher", ["srun", "/usr/bin/srun"])
def test_a_launcher_is_refused_with_the_right_order(forebay, directory, launcher):
    error = the_error(forebay.call("run", directory.url, "--", launcher, "-n4", "train", check=False))
    assert f"srun forebay run {directory.url} --" in error


def test_it_says_so_when_the_command_never_touched_the_mount(forebay, directory):
    assert "never touched" in forebay.call("run", directory.url, "--", "true").stderr
    assert forebay.call("run", directory.url, "--", "ls", directory.url).stderr == ""


def test_a_killed_run_leaves_nothing_behind(forebay, origin):
    before = mount_table()
    task = forebay.hold(origin, then="sleep 100")
    task.kill()
    wait_for(lambda: not forebay.processes(), "the command and the daemon to end", 5)
    assert mount_table() == before


def test_a_dead_daemon_fails_the_run_and_the_next_run_works(forebay, directory):
    directory.put("a", b"hello")
    task = forebay.hold(directory, then="! cat a")
    kill(forebay.status(directory.path)["pid"])
    result = forebay.finish(task, check=False)
    assert result.returncode == 1 and "daemon died" in result.stderr
    assert forebay.run(directory, "cat a").stdout == "hello"


def test_credentials_stay_out_of_command_lines_and_logs(forebay, s3):
    s3.put("a", b"hello")
    log = forebay.home / "log"
    task = forebay.hold(s3, f"--log-file={log}", "--log-severity=trace", first="cat a >/dev/null")
    shown = [Path(f"/proc/{pid}/cmdline").read_text() for pid in forebay.processes()]
    shown += [str(forebay.status(s3.place)), forebay.finish(task).stderr, log.read_text()]
    assert s3.store.SECRET not in "".join(shown)
