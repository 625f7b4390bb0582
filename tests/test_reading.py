"""Promise 1, right bytes or an error, and what is fetched to get them."""

import errno
import hashlib
import json
import mmap
import os
import random
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import KIB, MIB, ODD_NAMES, forget_pages, noise, python
from origins import Directory, read_tree
from testbed import USER_ID, wait_for

FAST = ["--profile=aiml-training", "--read-only"]
MODES = pytest.mark.parametrize("flags", [[], FAST], ids=["default", "fast"])
SIZES = [0, 1, 4095, 4096, 128 * KIB + 1, MIB - 1, MIB, MIB + 1, 9 * MIB + 7]


@MODES
def test_a_tree_reads_the_same_cold_and_warm(forebay, any_origin, flags):
    files = any_origin.fill({f"d{size % 3}/deep/{size}": noise(size, size) for size in SIZES})
    mount = forebay.mount(any_origin, *flags)
    assert {name: (mount / name).stat().st_size for name in files} == any_origin.sizes()
    assert read_tree(mount.path) == files
    forget_pages(mount.path)
    assert read_tree(mount.path) == files


def test_scattered_mapped_and_direct_reads(forebay, any_origin):
    content, generator = noise(20 * MIB + 13), random.Random(0)
    any_origin.put("a", content)
    with (forebay.mount(any_origin) / "a").open("rb", buffering=0) as file:
        for _ in range(40):
            offset, length = generator.randrange(len(content) + KIB), generator.choice([1, 5000, 2 * MIB])
            assert os.pread(file.fileno(), length, offset) == content[offset : offset + length]
        direct, aligned = os.open(file.name, os.O_RDONLY | os.O_DIRECT), mmap.mmap(-1, MIB)
        assert os.preadv(direct, [aligned], 7 * MIB) == MIB and aligned[:] == content[7 * MIB : 8 * MIB]
        os.close(direct)
        with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as pages:
            assert pages[:] == content


def test_odd_names(forebay, any_origin):
    names = ODD_NAMES + ([os.fsdecode(b"\xff\xfe"), "n" * 255] if isinstance(any_origin, Directory) else [])
    if any_origin.url.startswith("az:"):
        names.remove("a\\b")  # the service turns it into a slash
    files = any_origin.fill({f"{name}/{name}": os.fsencode(name) for name in names})
    by_name, by_listing = forebay.mount(any_origin), forebay.mount(any_origin)
    assert {name: (by_name / name).read_bytes() for name in files} == files
    assert read_tree(by_listing.path) == files


def test_an_odd_name_for_dir_itself(forebay, directory):
    name = os.fsdecode(b" a,b\n\xff ")
    directory.put(f"{name}/a", b"hello")
    place = directory.path / name
    script = 'cat "$FOREBAY_DIR/a"; forebay status "$FOREBAY_DIR" >/dev/null'
    assert forebay.call("run", place, "--", "sh", "-ec", script).stdout == "hello"
    forebay.call("mount", place, point := forebay.mount_point())
    assert forebay.shell(f"cat {point}/a").stdout == "hello"


def test_a_listing_of_many_pages(forebay, origin):
    names = {f"{number:04}" for number in range(1100)}
    origin.fill(dict.fromkeys(names, b""))
    assert sorted(os.listdir(forebay.mount(origin).path)) == sorted(names)


def test_missing_things_get_their_errno(forebay, any_origin):
    any_origin.put("d/a", b"x")
    mount = forebay.mount(any_origin)
    cases = {"b": errno.ENOENT, "d/a/b": errno.ENOTDIR, "d": errno.EISDIR, "n" * 2000: errno.ENAMETOOLONG}
    for name, expected in cases.items():
        with pytest.raises(OSError) as raised:
            (mount / name).read_bytes()
        assert raised.value.errno == expected, name


def test_a_directory_keeps_its_links_modes_times_and_programs(forebay, directory):
    directory.fill({"a": b"hello", "tool": b"#!/bin/sh\necho ran"})
    (directory.path / "tool").chmod(0o750)
    (directory.path / "link").symlink_to("a")
    (directory.path / "dangling").symlink_to("/nowhere")
    os.link(directory.path / "a", directory.path / "twin")
    os.utime(directory.path / "a", (1e9, 1e9))
    mount = forebay.mount(directory)
    status = (mount / "a").stat()
    assert (status.st_mtime, status.st_uid, status.st_nlink) == (1e9, USER_ID, 2)
    assert (mount / "twin").samefile(mount / "a") and stat.S_IMODE((mount / "tool").stat().st_mode) == 0o750
    assert (mount / "link").read_text() == "hello" and os.readlink(mount / "dangling") == "/nowhere"
    assert forebay.run(directory, "./tool; ! ./a").stdout == "ran\n"


@MODES
def test_a_file_replaced_during_a_read_is_never_mixed(forebay, any_origin, flags):
    old, new = b"o" * 48 * MIB, b"n" * 48 * MIB
    any_origin.put("a", old)
    path, seen = forebay.mount(any_origin, "--buffer-size=16MiB", *flags) / "a", bytearray()
    with path.open("rb", buffering=0) as file:
        seen += file.read(4096)
        any_origin.put("a", new)
        try:
            while piece := file.read(MIB):
                seen += piece
            assert len(seen) == len(old)
        except OSError as error:
            assert error.errno in (errno.ESTALE, errno.EIO)
        assert b"n" not in seen
        assert path.read_bytes() in ([new, old] if flags else [new])
        try:
            assert os.pread(file.fileno(), 1, len(old) - 1) == b"o"
        except OSError as error:
            assert error.errno in (errno.ESTALE, errno.EIO)


def test_readers_racing_a_writer_get_one_version_or_an_error(forebay, origin):
    origin.put("a", bytes(3 * MIB))
    path, until = forebay.mount(origin) / "a", time.monotonic() + 1.5

    def read():
        whole = 0
        while time.monotonic() < until:
            try:
                content = path.read_bytes()
            except OSError as error:
                assert error.errno in (errno.ESTALE, errno.EIO)
                continue
            assert content == content[:1] * (3 * MIB + content[0])
            whole += 1
        return whole

    with ThreadPoolExecutor() as pool:
        readers, version = [pool.submit(read) for _ in range(3)], 0
        while time.monotonic() < until - 0.5:
            version += 1
            origin.put("a", bytes([version]) * (3 * MIB + version))
            time.sleep(0.05)
        assert sum(reader.result() for reader in readers) > 0


def test_concurrent_misses_make_one_fetch(forebay, s3):
    s3.put("a", noise(24 * MIB))
    task = forebay.hold(s3, first="for i in $(seq 8); do dd if=a of=/dev/null bs=1M iflag=direct & done; wait")
    assert forebay.status(s3.place)["origin_read_bytes"] == 24 * MIB
    forebay.finish(task)


@pytest.mark.parametrize("read", ["file.read(4 << 20)", "mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)[: 4 << 20]"])
def test_a_sequential_reader_is_fetched_ahead_of(forebay, s3, read):
    s3.put("a", noise(32 * MIB))
    task = forebay.start(s3, python(f"import mmap; file = open('a', 'rb'); {read}; print(flush=True); input()"))
    task.stdout.readline()
    wait_for(lambda: forebay.status(s3.place)["origin_read_bytes"] >= 8 * MIB, "read-ahead", 5)


def test_a_sweep_over_small_files_fetches_the_rest_and_one_read_does_not(forebay, s3, gateway):
    files = s3.fill({f"set/{number:03}": noise(10 * KIB, number) for number in range(150)})
    mount, order = forebay.mount(s3, "--profile=aiml-training"), random.Random(0).sample(sorted(files), 40)
    (mount / order[0]).read_bytes()
    time.sleep(0.2)
    assert gateway.downloads() == order[:1]
    assert all((mount / name).read_bytes() == files[name] for name in order)
    wait_for(lambda: len(gateway.downloads()) >= len(files), "the sweep", 10)
    assert read_tree(mount.path) == files and sorted(gateway.downloads()) == sorted(files)


def test_read_only_refuses_every_change(forebay, origin):
    files = origin.fill({"d/a": b"hello"})
    changes = ["echo >b", "echo >>d/a", "rm d/a", "mv d e", "mkdir e", "chmod 600 d/a", "touch d/a", "ln -s a b"]
    result = forebay.run(origin, "\n".join(f"! {change}" for change in changes), "--read-only")
    assert result.stderr.count("Read-only file system") == len(changes)
    assert origin.files() == files


def test_directories_past_what_stays_in_memory_still_work(forebay):
    origin = Directory(forebay.home / "many")
    origin.fill({"first/inner/file": b"hello"})
    forebay.shell(f"mkdir {origin.url}/crowd; cd $_; seq 17000 | xargs mkdir")
    program = """
        import os
        os.chdir("first/inner")
        number, top = os.stat(".").st_ino, os.environ["FOREBAY_DIR"]
        for name in range(1, 17001):
            os.stat(f"{top}/crowd/{name}")
        os.rename(f"{top}/first", f"{top}/second")
        print(os.getcwd().removeprefix(top), open("file").read(), os.stat(f"{top}/second/inner").st_ino == number)
    """
    assert forebay.run(origin, python(program)).stdout == "/second/inner hello True\n"


def test_a_page_from_each_block_does_not_fetch_the_blocks(forebay, directory):
    content = noise(64 * MIB)
    directory.put("big", content)
    directory.settle()
    mount = forebay.mount(directory)
    with (mount / "big").open("rb", buffering=0) as file:
        for offset in range(5000, len(content), 2 * MIB):
            assert os.pread(file.fileno(), 4096, offset) == content[offset : offset + 4096]
    assert mount.status()["origin_read_bytes"] < 5 * MIB
    assert (mount / "big").read_bytes() == content


def test_strided_reads_of_a_directory_fetch_little_and_are_cached(forebay, directory):
    content = directory.fill({"records": noise(32 * MIB)})["records"]
    directory.settle()
    program = python("""
        import hashlib, os, subprocess, sys
        file = os.open("records", os.O_RDONLY)
        pieces = [os.pread(file, 1000, offset) for offset in range(100, 32 << 20, 300_000)]
        print(hashlib.sha256(b"".join(pieces)).hexdigest(), file=sys.stderr)
        subprocess.run(["forebay", "status", "--json", "."])
    """)
    expected = b"".join(content[offset : offset + 1000] for offset in range(100, 32 * MIB, 300_000))
    fetched = []
    for _ in range(2):
        result = forebay.run(directory, program)
        assert hashlib.sha256(expected).hexdigest() in result.stderr
        fetched.append(json.loads(result.stdout)["origin_read_bytes"])
    assert fetched[0] < 4 * MIB and fetched[1] == 0


def test_each_name_of_a_listing_shows_its_own_attributes(forebay, directory):
    directory.fill({f"{number:02}": b"" for number in range(40)})
    os.setxattr(directory.path / "20", "user.tag", b"v")
    directory.settle()
    mount, tagged = forebay.mount(directory), []
    with os.scandir(mount.path) as entries:
        for entry in entries:
            if entry.name == "25":
                os.setxattr(mount / "30", "user.tag", b"v")
            tagged += [entry.name] * len(os.listxattr(entry.path))
    assert tagged == ["20", "30"]


def test_a_walk_down_a_bucket_takes_few_listings(forebay, s3):
    files = s3.fill({"/".join(f"{number:06b}"): noise(10, number) for number in range(64)})
    mount = forebay.mount(s3, *FAST)
    assert read_tree(mount.path) == files
    # One for each file, and far fewer than one for each of the 63 directories.
    assert mount.status()["origin_requests"] < 64 + 40
