"""A close is not always the last: descriptors are duplicated and inherited, and maps outlive them."""

import time

import pytest
from harness import python

# On a directory, `store` writes in place, so the origin shows each step as it would without Forebay.
STAGED = pytest.mark.parametrize(("kind", "flag"), [("s3", "store"), ("s3", "node"), ("directory", "node")])
PAUSE = "print(flush=True, file=sys.stderr); sys.stdin.readline()"
WRITERS = {
    "redirection": "{ echo >&2; read -r _; echo half-whole; } >a",
    "redirected program": "sh -c 'echo >&2; read -r _; exec echo half-whole' >a",
    "dup": python(f"""
        import os, sys
        first = os.open("a", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        os.dup2(first, 9)
        os.close(first)
        {PAUSE}
        os.write(9, b"half-whole\\n")
    """),
    "fork": python(f"""
        import os, sys
        with open("a", "wb", buffering=0) as file:
            file.write(b"half")
            os.waitpid(os.fork() or os._exit(0), 0)
            {PAUSE}
            file.write(b"-whole\\n")
    """),
    "subprocess": python(f"""
        import subprocess, sys
        with open("a", "wb", buffering=0) as file:
            file.write(b"half")
            subprocess.run(["true"])
            {PAUSE}
            file.write(b"-whole\\n")
    """),
}
MAP_AFTER_CLOSE = """
    import ctypes, mmap, os
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    descriptor = os.open("a", os.O_RDWR | os.O_CREAT)
    os.ftruncate(descriptor, 8192)
    address = libc.mmap(None, ctypes.c_size_t(8192), 3, mmap.MAP_SHARED, descriptor, ctypes.c_long(0))
    os.close(descriptor)
    ctypes.memset(address, ord("m"), 8192)
"""


@STAGED
@pytest.mark.parametrize("old", [None, b"old"], ids=["new", "rewritten"])
def test_an_early_close_publishes_nothing(forebay, new_origin, kind, flag, old):
    tasks = {}
    for name, writer in WRITERS.items():
        origin = new_origin(kind)
        if old:
            origin.put("a", old)
        tasks[name] = origin, forebay.start(origin, writer, f"--durability={flag}", "--log-severity=error")
    for _, task in tasks.values():
        while (line := task.stderr.readline()).startswith("forebay"):
            pass
        assert line == "\n"
    time.sleep(0.7)
    assert {name: origin.find("a") for name, (origin, _) in tasks.items()} == dict.fromkeys(WRITERS, old)
    for origin, task in tasks.values():
        task.stdin.write("\n")
        forebay.finish(task)
        assert origin.files() == {"a": b"half-whole\n"}


def test_store_has_a_redirection_at_the_origin_when_the_command_returns(forebay, origin):
    script = "echo one >a; /bin/echo two >b; (echo three; /bin/echo four) >c; : >d; echo five | tee e >/dev/null"
    forebay.hold(origin, first=script)
    assert origin.files() == {"a": b"one\n", "b": b"two\n", "c": b"three\nfour\n", "d": b"", "e": b"five\n"}


def test_a_child_writes_on_after_its_parent_has_closed(forebay, origin, durability):
    forebay.run(origin, "exec 3>a; echo parent >&3; (sleep 0.2; echo child >&3) & exec 3>&-; wait", durability)
    assert origin.files() == {"a": b"parent\nchild\n"}


def test_a_map_is_written_after_its_file_is_closed(forebay, origin, durability):
    forebay.run(origin, python(MAP_AFTER_CLOSE), durability)
    assert origin.files() == {"a": b"m" * 8192}


def test_a_program_that_is_killed_keeps_what_it_wrote(forebay, origin, durability):
    assert forebay.run(origin, "exec 3>a; echo kept >&3; kill -9 $$", durability, check=False).returncode == 137
    assert origin.files() == {"a": b"kept\n"}
