"""Each option has its effect on a mount. TTLs are in test_freshness.py, and budgets and policies in test_cache.py."""

import errno
import json
import os
import stat
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from gateway import BUSY, Gateway
from harness import KIB, MIB, disk_bytes, mount_table, noise
from origins import read_tree
from testbed import wait_for


def timed_failure(path):
    began = time.monotonic()
    with pytest.raises(OSError) as raised:
        path.read_bytes()
    assert raised.value.errno in (errno.EIO, errno.ETIMEDOUT)
    return time.monotonic() - began


def test_each_way_to_write_an_option_reaches_the_mount(forebay, directory):
    (forebay.home / "options.yaml").write_bytes(b"\xef\xbb\xbfcache-size: 3MiB\r\n")
    file, variable = ["--config-file=options.yaml"], {"FOREBAY_CACHE_SIZE": "4MiB"}
    ways = [(file, {}), (file, variable), ([*file, "--cache-size=5MiB"], variable), (["-o", "cache_size=6MiB"], {})]
    ways += [(["-o", "file-cache:max-size-mb:7"], {}), (["--file-cache-max-size-mb=8"], {})]
    for mebibytes, (flags, variables) in enumerate(ways, 3):
        result = forebay.run(directory, "forebay status --json .", *flags, env=variables)
        assert json.loads(result.stdout)["capacity_bytes"] == mebibytes * MIB


def test_config_shows_a_profiles_values_and_their_source(forebay):
    shown = json.loads(forebay.call("config", "--json", "--profile=aiml-training", "--policy=lru").stdout)
    assert shown["metadata-cache.ttl-secs"] == {"value": -1, "source": "profile"}
    assert (shown["policy"]["source"], shown["cache-dir"]["source"]) == ("flag", "env")


def test_machine_type(forebay, s3):
    s3.put("a", b"old")
    path = forebay.mount(s3, "--machine-type=a3-highgpu-8g") / "a"
    path.read_text()
    s3.put("a", b"new")
    assert path.read_text() == "old"


def test_a_cache_size_of_zero_keeps_nothing(forebay, s3):
    files = s3.fill({"a": noise(4 * MIB)})
    assert read_tree(forebay.mount(s3, "--cache-size=0").path) == files
    assert disk_bytes(forebay.cache) < 64 * KIB


@pytest.mark.parametrize("flag", [r"--file-cache-include-regex=\.jpg$", r"--file-cache-exclude-regex=\.log$"])
def test_a_regex_chooses_what_is_cached(forebay, s3, gateway, flag):
    s3.fill({"a.jpg": b"1", "b.log": b"2"})
    assert [forebay.run(s3, "cat a.jpg b.log", flag).stdout for _ in range(2)] == ["12", "12"]
    assert gateway.downloads() == ["a.jpg", "b.log", "b.log"]


def test_cache_file_for_range_read(forebay, s3):
    s3.put("a", noise(24 * MIB))
    peek = "dd if=a of=/dev/null bs=4k skip=3000 count=1"
    assert (
        json.loads(forebay.run(s3, f"{peek}; sleep 0.2; forebay status --json .").stdout)["origin_read_bytes"] < 8 * MIB
    )
    forebay.hold(s3, "--file-cache-cache-file-for-range-read", first=peek.replace("3000", "4000"))
    wait_for(lambda: forebay.status(s3.place)["cached_bytes"] >= 24 * MIB, "the whole file", 10)


def test_implicit_dirs(forebay, new_origin):
    origin = new_origin("gcs")
    origin.fill({"bare/a": b"x", "marked/": b"", "marked/b": b"y"})
    assert (forebay.mount(origin) / "bare/a").exists()
    strict = forebay.mount(origin, "--implicit-dirs=false")
    assert not (strict / "bare/a").exists() and (strict / "marked/b").exists()


def test_only_dir(forebay, origin):
    origin.fill({"a/b/c": b"in", "a/d": b"out"})
    assert read_tree(forebay.mount(origin, "--only-dir=/a/b/").path) == {"c": b"in"}


def test_owners_and_modes_of_a_bucket(forebay, s3):
    s3.put("d/a", b"x")
    mount = forebay.mount(s3, "--uid=12", "--gid=34", "--file-mode=640", "--dir-mode=750")
    shown = [(it.st_uid, it.st_gid, stat.S_IMODE(it.st_mode)) for it in map(os.stat, [mount / "d/a", mount / "d"])]
    assert shown == [(12, 34, 0o640), (12, 34, 0o750)]


def test_kernel_options(forebay, directory):
    directory.fill({"public": b"hello", "private": b"secret"})
    os.chown(directory.path / "private", 0, 0)
    os.chmod(directory.path / "private", 0o600)
    mount = forebay.mount(directory, "-o", "ro,allow_other,noexec,fsname=mine,_netdev")
    source, _, options = mount_table()[mount.path]
    assert source == "mine" and {"ro", "allow_other", "noexec"} <= set(options.split(","))
    assert forebay.shell(f"cat {mount / 'public'}; ! cat {mount / 'private'}").stdout == "hello"


def test_logging(forebay, directory):
    forebay.run(directory, "ls", "--log-file=text.log")
    forebay.run(directory, "ls", "--log-file=json.log", "--log-format=json")
    forebay.run(directory, "ls", "--log-file=quiet.log", "--log-severity=error")
    assert "caching" in (forebay.home / "text.log").read_text() and (forebay.home / "quiet.log").read_text() == ""
    assert "caching" in str([json.loads(line) for line in (forebay.home / "json.log").read_text().splitlines()])


def test_custom_endpoint_anonymous_access_and_app_name(forebay, s3, gateway):
    s3.put("a", b"hello")
    endpoint = s3.environment.pop("AWS_ENDPOINT_URL")
    s3.environment["AWS_ENDPOINT_URL"] = f"http://head:{s3.store.port}"
    flags = [f"--custom-endpoint={endpoint}", "--anonymous-access", "--app-name=trainer"]
    assert forebay.run(s3, "cat a", *flags).stdout == "hello"
    assert {(it.headers["authorization"], "trainer" in it.headers["user-agent"]) for it in gateway.requests} == {
        (None, True)
    }


@pytest.mark.parametrize("reuse", [True, False])
def test_token_url_and_billing_project(forebay, new_origin, reuse):
    asked = []

    class Tokens(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.wfile.write(b'HTTP/1.0 200 OK\r\n\r\n{"access_token": "made-up", "expires_in": 3600}')

    origin = new_origin("gcs")
    origin.put("a", b"hello")
    gateway, tokens = Gateway(origin), HTTPServer(("127.0.0.1", 0), Tokens)
    threading.Thread(target=tokens.serve_forever, args=[0.01], daemon=True).start()
    flags = [f"--custom-endpoint={origin.environment['STORAGE_EMULATOR_HOST']}", "--billing-project=payer"]
    flags += [f"--token-url=http://127.0.0.1:{tokens.server_port}/", f"--reuse-token-from-url={int(reuse)}"]
    assert forebay.run(origin, "cat a", *flags).stdout == "hello"
    tokens.shutdown()
    gateway.close()
    sent = {(it.headers["authorization"], *it.query["userProject"]) for it in gateway.requests}
    assert sent == {("Bearer made-up", "payer")} and (len(asked) == 1) == reuse


def test_retry_attempts_sleep_and_multiplier(forebay, s3, gateway):
    s3.put("a", b"x")
    capped = forebay.mount(s3, "--max-retry-attempts=8", "--max-retry-sleep=1ms")
    level = forebay.mount(s3, "--max-retry-attempts=8", "--retry-multiplier=1")
    gateway.refuse(BUSY, lambda request: request.method == "HEAD")
    for mount in (capped, level):
        gateway.requests.clear()
        assert timed_failure(mount / "a") < 2.5  # doubling would take over 3 s
        assert sum(request.method == "HEAD" for request in gateway.requests) == 8


def test_http_client_timeout(forebay, s3, gateway):
    s3.put("a", b"x")
    mount = forebay.mount(s3, "--http-client-timeout=500ms", "--max-retry-attempts=1")
    gateway.hold(lambda _: True)
    assert 0.5 <= timed_failure(mount / "a") < 3


def test_max_conns_per_host(forebay, s3, gateway):
    s3.fill({f"{number}": b"x" for number in range(20)})
    gateway.hold(lambda request: request.is_download)
    task = forebay.start(s3, "forebay warm .", "--max-conns-per-host=3")
    wait_for(lambda: len(gateway.held) >= 3, "the requests")
    time.sleep(0.2)
    assert len(gateway.held) == 3
    gateway.heal()
    forebay.finish(task)


@pytest.mark.parametrize("flag", [f"--limit-bytes-per-sec={2 * MIB}", "--limit-ops-per-sec=20"])
def test_rate_limits(forebay, s3, flag):
    s3.fill({f"{number}": noise(100 * KIB) for number in range(20)})
    began = time.monotonic()
    forebay.run(s3, "forebay warm .", flag)
    assert time.monotonic() - began > 0.75
