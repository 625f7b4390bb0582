"""Each mistake gets one line that names it, and the command is not run."""

import pytest
from harness import the_error
from stores import BUCKET
from testbed import wait_for


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("absent", ["absent", "check its path"]),
        ("/etc/passwd", ["/etc/passwd", "directory"]),
        ("/", ["all of /"]),
        ("s3://bucket/x", ["--at"]),
        ("--at place ftp://host/x", ["ftp", "s3://"]),
        ("--at place s3://", ["bucket"]),
        ("--at place tmp tmp", ["one origin"]),
        ("--at /etc/passwd tmp", ["/etc/passwd", "not a directory"]),
        ("--cache-size lots tmp", ["lots", "200GiB"]),
        ("--cache-size=-1G tmp", ["-1G"]),
        ("--cache-size 99999999999TiB tmp", ["99999999999TiB"]),
        ("--buffer-size 1KiB tmp", ["16MiB"]),
        ("--profile aiml-trainng tmp", ["aiml-trainng", "aiml-training"]),
        ("--policy mru tmp", ["mru", "epoch"]),
        ("--tier memory tmp", ["tmpfs"]),
        ("--cache-dir /etc/cache tmp", ["/etc/cache", "--cache-dir"]),
        ("--config-file absent.yaml tmp", ["absent.yaml"]),
        ("--log-file /etc/log tmp", ["/etc/log"]),
        ("--only-dir absent tmp", ["absent"]),
        ("--file-cache-exclude-regex ( tmp", ["regex"]),
        ("-o nonsense tmp", ["nonsense"]),
    ],
)
def test_run(forebay, arguments, words):
    result = forebay.call("run", *arguments.split(), "--", "echo", "ran", check=False)
    assert all(word in the_error(result) for word in words) and result.stdout == "", result.stderr
    wait_for(lambda: not forebay.processes(), "the daemon to end", 5)


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        ("mount tmp absent", "make that directory"),
        ("mount . tmp", "contain itself"),
        ("mount tmp cache", "hide the cache"),
        ("mount tmp /etc", "/etc"),
        ("unmount tmp", "not in a Forebay mount"),
        ("status tmp", "not in a Forebay mount"),
        ("warm tmp", "not in a Forebay mount"),
        ("bench absent", "absent"),
        ("bench tmp", "too little"),
    ],
)
def test_other_commands(forebay, arguments, word):
    assert word in the_error(forebay.call(*arguments.split(), check=False))


def test_a_mount_point_that_is_taken(forebay, directory):
    mount = forebay.mount(directory, root=False)
    assert "already" in the_error(forebay.call("mount", directory.url, mount.path, check=False))


def test_a_directory_that_the_user_may_not_read(forebay):
    (forebay.home / "private").mkdir(mode=0o700)
    assert "permissions" in the_error(forebay.call("run", "private", "--", "ls", "private", check=False))


def test_a_bad_variable_is_named(forebay):
    result = forebay.call("run", "tmp", "--", "true", env={"FOREBAY_CACHE_SIZE": "lots"}, check=False)
    assert "FOREBAY_CACHE_SIZE" in the_error(result)


@pytest.mark.parametrize("kind", ["s3", "gcs", "azure"])
def test_a_missing_bucket(forebay, new_origin, kind):
    origin = new_origin(kind)
    origin.url = origin.url.replace(BUCKET, "absent")
    error = the_error(forebay.run(origin, "true", check=False))
    assert "absent" in error and "no such bucket" in error


@pytest.mark.parametrize(("kind", "right"), [("s3", "testbed-secret"), ("azure", "dGVzdGJlZC1zZWNyZXQ=")])
def test_wrong_credentials(forebay, new_origin, kind, right):
    origin, wrong = new_origin(kind), "d3Jvbmcta2V5"
    origin.environment = {name: value.replace(right, wrong) for name, value in origin.environment.items()}
    error = the_error(forebay.run(origin, "true", check=False))
    assert "credentials" in error and wrong not in error


def test_a_key_file_that_is_not_a_key(forebay, new_origin):
    (forebay.home / "key.json").write_text("private words")
    error = the_error(forebay.run(new_origin("gcs"), "true", "--key-file=key.json", check=False))
    assert "key file" in error and "private words" not in error


def test_no_credentials(forebay, s3):
    del s3.environment["AWS_ACCESS_KEY_ID"], s3.environment["AWS_SECRET_ACCESS_KEY"]
    assert "AWS_ACCESS_KEY_ID" in the_error(forebay.run(s3, "true", check=False))


def test_a_store_that_does_not_answer(forebay, s3, gateway):
    gateway.close()
    assert s3.url in the_error(forebay.run(s3, "true", check=False))
