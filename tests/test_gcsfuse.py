"""Forebay under gcsfuse's names: its command line, its defaults, fstab, and what goes beyond it."""

import csv
import errno
import json
import os
import shlex
import socket
import subprocess
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from drop_in import DropIn
from harness import MIB, disk_bytes, mount_table, noise, the_error
from stores import BUCKET
from testbed import wait_for

NO_CACHE_DIR = {"FOREBAY_CACHE_DIR": ""}


@pytest.fixture
def gcs(new_origin):
    return new_origin("gcs")


@pytest.fixture
def gcsfuse(forebay, bed, gcs):
    return DropIn(forebay, bed.root / "bin/forebay", gcs)


def config(forebay, *flags, **options):
    shown = json.loads(forebay.call("config", "--json", *flags, **options).stdout)
    return {key: (entry["value"], entry["source"]) for key, entry in shown.items()}


def fails_with(code, action, *arguments):
    with pytest.raises(OSError) as failure:
        action(*arguments)
    assert failure.value.errno == code


def test_its_defaults_and_its_line_in_the_mount_table(gcsfuse, gcs, forebay):
    gcs.fill({"a": b"old", "bare/b": b"", "d/": b"", "d/c": b""})
    mount = gcsfuse.mount(env=NO_CACHE_DIR)
    source, kind, options = mount_table()[mount.path]
    assert (source, kind) == (BUCKET, "fuse.gcsfuse") and "default_permissions" in options
    assert sorted(os.listdir(mount.path)) == ["a", "d"] and (mount / "a").read_bytes() == b"old"
    gcs.put("a", b"newer")
    assert (mount / "a").stat().st_size == 3
    fails_with(errno.EMFILE, os.rename, mount / "d", mount / "e")
    assert mount.status()["cached_bytes"] == 0
    subprocess.run(["fusermount3", "-u", mount.path], check=True)
    wait_for(lambda: not forebay.processes(), "the daemon to end")


def test_the_subcommand_takes_gos_spellings_and_names_what_is_not_needed_once(gcsfuse, gcs, forebay):
    gcs.put("bare/b", b"hello")
    place = forebay.mount_point()
    flags = ["-implicit-dirs", "-uid", "7", "--o", "ro", "--max-background=9", "--enable-buffered-read"]
    flags += ["--max-background", "8", f"-only-dir=/{gcs.prefix}x/.."]
    result = forebay.call("gcsfuse", *gcsfuse.access, BUCKET, *flags, place, root=True)
    assert result.stderr == "forebay: not needed here, and without effect: enable-buffered-read, max-background\n"
    assert (place / "bare/b").read_bytes() == b"hello" and (place / "bare/b").stat().st_uid == 7
    fails_with(errno.EROFS, (place / "c").touch)
    assert "--implicit-dirs" in forebay.call("gcsfuse", "--help").stdout
    assert gcsfuse.call("-v").stdout.startswith("gcsfuse version ")


def test_mistakes_are_named_and_mount_nothing(gcsfuse, forebay):
    place = forebay.mount_point()
    (forebay.home / "c.yaml").write_text("implicit-dirs: true\nwrite:\n  enable-streaming-write: true\n")
    for flags, words in [
        (["--implicit_dirs"], "'--implicit-dirs'"),
        (["--implicit-dirs", "false"], "'='"),
        (["--config-file=c.yaml"], "c.yaml:3: unknown key 'write.enable-streaming-write'; did you mean"),
        (["--client-protocol=httpmtls"], "certificate"),
        (["--enable-dummy-io"], "never makes up"),
        (["--prometheus-port=65536"], "65535"),
        (["-o", "nonsense"], "nonsense"),
    ]:
        result = gcsfuse.call(*gcsfuse.access, *flags, BUCKET, place, check=False)
        assert words in the_error(result) and result.returncode == 1
    assert place not in mount_table()


@pytest.mark.parametrize("kind", ["gcsfuse", "fuse.gcsfuse"])
def test_a_line_of_fstab(gcsfuse, gcs, forebay, kind):
    gcs.put("bare/a", b"hello")
    place, fstab = forebay.mount_point(), forebay.home / "fstab"
    options = f"rw,_netdev,user,implicit_dirs,file_mode=640,allow_other,only_dir={gcs.prefix},profile=aiml-serving"
    options += f",custom_endpoint={gcsfuse.endpoint},anonymous_access,disable_autoconfig"
    fstab.write_text(f"{BUCKET} {place} {kind} {options} 0 0\n")
    script = f"""
        mount -t overlay -o lowerdir={gcsfuse.links}:/sbin helpers /sbin
        mount --fstab {fstab} {place}
        findmnt -no SOURCE,FSTYPE {place}; stat -c %a {place}/bare/a; cat {place}/bare/a; umount {place}
    """
    shown = forebay.shell(f"unshare -m sh -ec {shlex.quote(script)}", root=True).stdout
    assert shown.split() == [BUCKET, "fuse.gcsfuse", "640", "hello"]


def test_with_no_bucket_each_is_a_directory(gcsfuse, gcs, forebay):
    other, place, large = gcs.prefix.strip("/"), forebay.mount_point(), noise(20 * MIB)
    gcs.store.request("POST", "/storage/v1/b", json.dumps({"name": other}).encode(), content_type="application/json")
    gcs.put("a", b"hello")
    gcsfuse.call(*gcsfuse.access, "--implicit-dirs", "--rename-dir-limit=9", place)
    first, second = place / BUCKET / gcs.prefix, place / other
    assert not any((place / name).exists() for name in [".git", "absent1", "absent2", "absent3", "absent4"])
    assert os.listdir(first) == ["a"] and os.listdir(second) == []
    (first / "d").mkdir()
    (first / "d/large").write_bytes(large)
    (first / "d").rename(first / "e")
    fails_with(errno.EXDEV, os.rename, first / "a", second / "a")
    subprocess.run(["mv", first / "a", second], check=True)
    assert gcs.files() == {"e/large": large}
    assert gcs.store.request("GET", f"/storage/v1/b/{other}/o/a?alt=media") == b"hello"
    for action, path in [(os.listdir, place), (os.mkdir, place / "new"), (Path.touch, place / "new")]:
        fails_with(errno.ENOTSUP, action, path)
    forebay.call("unmount", place, root=True)


def test_one_mode_holds_for_all_files(gcsfuse):
    gcsfuse.put("open", metadata={"forebaymode": "777"})
    mount = gcsfuse.mount("--file-mode=600")
    os.close(os.open(mount / "program", os.O_CREAT | os.O_WRONLY, 0o755))
    (mount / "program").chmod(0o666)
    assert {(mount / name).stat().st_mode & 0o777 for name in ["open", "program"]} == {0o600}
    assert "forebaymode" not in gcsfuse.objects()["program"]["metadata"]


def test_strong_consistency_old_symlinks_and_temp_dir(gcsfuse, gcs, forebay):
    gcs.put("a", b"old")
    flags = ["--strong-consistency-on-open", "--enable-standard-symlinks=false", "--temp-dir=staging"]
    mount = gcsfuse.mount(*flags, env=NO_CACHE_DIR)
    assert (mount / "a").read_bytes() == b"old"
    gcs.put("a", b"newer")
    assert (mount / "a").read_bytes() == b"newer"
    (mount / "link").symlink_to("a")
    assert gcs.get("link") == b"" and gcsfuse.objects()["link"]["metadata"]["gcsfuse_symlink_target"] == "a"
    assert mount.status()["cache_dir"] == str(forebay.home / "staging")


def test_a_profile_turns_the_cache_on_and_outlives_disable_autoconfig(gcsfuse, gcs, forebay):
    gcs.put("bare/a", noise(MIB))
    mount = gcsfuse.mount(env=NO_CACHE_DIR | {"FOREBAY_PROFILE": "aiml-training"})
    assert (mount / "bare/a").read_bytes() == noise(MIB)
    wait_for(lambda: disk_bytes(forebay.home / "tmp") >= MIB, "the file to be cached")


def test_a_stalled_request_is_sent_again_when_told(forebay, s3, gateway):
    s3.put("a", b"hello")
    gateway.hold(lambda request: request.is_download and not gateway.held)
    flags = [f"--read-stall-{end}-req-timeout=200ms" for end in ("initial", "min", "max")]
    assert forebay.run(s3, "timeout 10 cat a", *flags).stdout == "hello"
    assert gateway.downloads().count("a") >= 2


def test_metrics_and_json_logs(gcsfuse, gcs, forebay):
    gcs.put("a", noise(1000))
    mount = gcsfuse.mount("--prometheus-port=9464", "--log-file=log")
    (mount / "a").read_bytes()
    page = urllib.request.build_opener(urllib.request.ProxyHandler({})).open("http://127.0.0.1:9464/metrics").read()
    assert f'forebay_origin_read_bytes_total{{origin="{gcs.url}"}} 1000' in page.decode().splitlines()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("node0", 9464))
    gcsfuse.mount("--prometheus-port=9465", "--prometheus-address=0.0.0.0")
    socket.create_connection(("node0", 9465)).close()
    taken = gcsfuse.call(*gcsfuse.access, "--prometheus-port=9464", BUCKET, forebay.mount_point(), check=False)
    assert "9464" in the_error(taken)
    line = json.loads((forebay.home / "log").read_text().splitlines()[0])
    assert line["severity"] == "INFO" and "caching" in line["message"] and line["timestamp"]["seconds"] > 0


def test_the_machine_type_is_asked_for_only_on_googles_machines(forebay):
    asked = []

    class Metadata(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append((self.path, self.headers["Metadata-Flavor"]))
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\nprojects/1/machineTypes/a3-highgpu-8g")

    def ttl(product, *flags):
        dmi = (
            f"mount -t tmpfs dmi /sys/class; mkdir -p /sys/class/dmi/id; echo {product} >/sys/class/dmi/id/product_name"
        )
        forebay.wrapper = ["unshare", "-m", "sh", "-ec", f'{dmi}; exec "$@"', "machine"]
        variables = {"NO_GCE_CHECK": "", "GCE_METADATA_HOST": f"127.0.0.1:{server.server_port}"}
        return config(forebay, *flags, env=variables)["metadata-cache.ttl-secs"]

    with HTTPServer(("127.0.0.1", 0), Metadata) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        google = "Google Compute Engine"
        for flags in [["s3://b"], ["gs://b", "--disable-autoconfig"], ["gs://b", "--machine-type=n2-standard-4"]]:
            assert ttl(google, *flags) == (0, "default")
        assert ttl("PowerEdge", "gs://b") == (0, "default") and not asked
        assert ttl(google, "gs://b") == (-1, "machine")
        server.shutdown()
    assert asked == [("/computeMetadata/v1/instance/machine-type", "Google")]
    assert ttl(google, "gs://b") == (0, "default")


def test_set_changes_a_profile_with_files_open(gcsfuse, gcs, forebay):
    gcs.fill({"a": b"old", "bare/b": b"hello"})
    mount = gcsfuse.mount()
    writer = forebay.spawn("sh", "-c", f"exec 3>{mount / 'log'}; echo one >&3; echo; read _; echo two >&3", root=True)
    writer.stdout.readline()
    assert sorted(os.listdir(mount.path)) == ["a", "log"]
    forebay.call("set", mount.path, "--profile=aiml-checkpointing", root=True)
    assert mount.status()["profile"] == "aiml-checkpointing"
    (mount / "bare").rename(mount / "moved")
    writer.stdin.write("\n")
    forebay.finish(writer)
    assert gcs.files() == {"a": b"old", "moved/b": b"hello", "log": b"one\ntwo\n"}


def test_set_turns_on_a_cache_that_nothing_had_asked_for(gcsfuse, gcs, forebay):
    gcs.put("a", noise(12 * MIB))
    # The first read fetches 4 MiB, before there is a cache.
    for flags, cached_bytes_min in [(["--file-cache-max-size-mb=0"], 0), ([], 7 * MIB)]:
        mount = gcsfuse.mount(*flags, env=NO_CACHE_DIR)
        with (mount / "a").open("rb", buffering=0) as file:
            start = file.read(100)
            result = forebay.call("set", mount.path, "--profile=aiml-training", root=True)
            assert start + file.read() == noise(12 * MIB)
        mount.unmount()
        assert ("caching up to" in result.stderr) == (not flags)
        assert cached_bytes_min <= disk_bytes(forebay.home / "tmp") < MIB + 2 * cached_bytes_min


def test_set_changes_what_a_full_cache_keeps_and_how_much_a_read_fetches(forebay, s3):
    s3.fill(dict.fromkeys("abc", noise(20 * MIB)))
    mount = forebay.mount(s3, "--cache-size=32MiB", "--buffer-size=16MiB")

    def fetched(*names):
        before = mount.status()["origin_read_bytes"]
        for name in names:
            forebay.shell(f"dd if={mount / name} of=/dev/null bs=1M iflag=direct", root=True)
        return mount.status()["origin_read_bytes"] - before

    forebay.call("set", mount.path, "--profile=aiml-training", root=True)
    fetched("a", "b")
    assert fetched("a") == 0
    forebay.call("set", mount.path, "--profile=aiml-serving", root=True)
    before = mount.status()["origin_read_bytes"]
    forebay.shell(f"dd if={mount / 'c'} of=/dev/null bs=4K skip=3000 count=1", root=True)
    wait_for(lambda: mount.status()["origin_read_bytes"] >= before + 4 * MIB, "more than the block that was read")
    fetched("b", "c", "b", "c")
    assert fetched("a") > 10 * MIB


def test_root_sets_the_kernels_read_ahead_and_a_user_is_told(gcsfuse, forebay, s3):
    show = 'cat "/sys/class/bdi/$(mountpoint -d .)/read_ahead_kb"'
    for flag in ["--max-read-ahead-kb=1024", "-o=read_ahead_kb=1024"]:
        assert forebay.shell(show, cwd=gcsfuse.mount(flag).path, root=True).stdout == "1024\n"
    result = forebay.run(s3, show, "--max-read-ahead-kb=1024")
    assert result.stdout == "128\n" and "only root" in result.stderr
    assert forebay.run(s3, show, "--max-read-ahead-kb=2048", root=True).stdout == "2048\n"


def test_set_makes_the_kernel_forget_and_respects_what_was_written(forebay, s3):
    s3.fill({"d/a": b"old"})
    plain, written = (
        forebay.mount(s3, "--profile=aiml-serving", *more)
        for more in ([], ["--stat-cache-ttl=1h", "--type-cache-ttl=1h"])
    )
    for mount in (plain, written):
        assert os.listdir(mount / "d") == ["a"] and (mount / "d/a").read_bytes() == b"old"
    s3.fill({"d/a": b"newer", "d/b": b""})
    assert os.listdir(plain / "d") == ["a"] and (plain / "d/a").read_bytes() == b"old"
    for mount in (plain, written):
        forebay.call("set", mount.path, "--profile=none", root=True)
    assert (plain / "d/a").read_bytes() == b"newer" and sorted(os.listdir(plain / "d")) == ["a", "b"]
    assert (written / "d/a").stat().st_size == 3


def test_set_refuses_by_name_what_is_fixed_at_mount_time(forebay, s3):
    for flags, profile, name in [
        ([], "burst-checkpoint", "durability"),
        (["--read-only"], "none", "metadata-cache-ttl-secs"),
        ([], "aiml-servng", "'aiml-serving'"),
    ]:
        mount = forebay.mount(s3, "--profile=aiml-training", *flags)
        assert name in the_error(forebay.call("set", mount.path, "--profile", profile, root=True, check=False))
        assert mount.status()["profile"] == "aiml-training"


@pytest.mark.shared
def test_every_option_is_accepted_and_the_profiles_match(forebay):
    with Path(os.environ["FOREBAY_SHARED"], "reference/gcsfuse-options.tsv").open() as table:
        rows = [row for row in csv.DictReader(table, delimiter="\t") if row["flag"] != "config-file"]
    values = {row["flag"]: row["default"].replace("max(16, 2*cpus)", "16") for row in rows}
    (forebay.home / "all.yaml").write_text(
        "".join(f'{row["config_path"]}: "{values[row["flag"]]}"\n' for row in rows if row["config_path"])
    )
    by_flag = config(forebay, "--gcsfuse", *(f"--{flag}={value}" for flag, value in values.items()), "--cache-dir=c")
    as_list = ",".join(f"{flag.replace('-', '_')}={value}" for flag, value in values.items())
    others = [["--config-file=all.yaml"], ["-o", as_list], []]
    for shown in (config(forebay, "--gcsfuse", *flags, "--cache-dir=c") for flags in others):
        assert [key for key in shown if shown[key][0] != by_flag[key][0] and key != "config-file"] == []
    for preset in ["aiml-training", "aiml-serving", "aiml-checkpointing", "high-performance"]:
        flag = "--machine-type=a4-highgpu-8g" if preset == "high-performance" else f"--profile={preset}"
        shown = config(forebay, "--gcsfuse", flag)
        for row in (row for row in rows if row["config_path"] in shown and "type-cache" not in row["flag"]):
            automatic = dict(pair.split("=") for pair in row["automatic_values"].split() if "=" in pair)
            value, source = shown[row["config_path"]]
            assert (source in ("profile", "machine")) == (preset in automatic), row
            assert preset not in automatic or value == json.loads(automatic[preset])


@pytest.mark.shared
def test_real_settings_mount(gcsfuse, gcs, forebay):
    gcs.put("a", b"hello")
    files = [path for path in Path(os.environ["FOREBAY_SHARED"], "gcsfuse-configs").iterdir() if path.suffix != ".txt"]
    assert len(files) >= 10
    for path in files:
        flags = ["--config-file", path] if path.suffix == ".yaml" else ["-o", path.read_text().strip()]
        mount = gcsfuse.mount(*flags, "--foreground=false", f"--cache-dir={forebay.cache}")
        assert (mount / "a").read_bytes() == b"hello"
        mount.unmount()
