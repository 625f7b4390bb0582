"""The workload as an ordinary user runs it: on the local disk, under Forebay, or on a tuned peer's mount."""

import json
import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from subprocess import PIPE

from lab import MIB, Lab
from stores import BUCKET, S3, Azure, Gcs, Store
from testbed import HEAD_ADDRESS, as_user, wait_for

FOREBAY, DISK, DIRECT = "forebay", "disk", "direct"
FOREBAY_MOUNT, FOREBAY_GCSFUSE = "forebay-mount", "forebay-gcsfuse"
STORES: dict[str, type[S3 | Gcs | Azure]] = {"s3": S3, "gs": Gcs, "az": Azure}
SHARED, DISTANT, LOCAL = "shared", "distant", "local"
"""Where else the data may be: on the head's file system, as it is or with a delay, or on the node's disk."""
PEERS = ["rclone-mount", "rclone-mount2", "s3fs", "gcsfuse"]
CACHE_BYTES = 8 << 30


class Source:
    """A local directory's copy at an origin, of which the node has nothing cached."""

    def __init__(self, lab: Lab, data: Path, origin: str) -> None:
        self.store: Store | None = lab.store(STORES[origin]) if origin in STORES else None
        self.prefix, self.environment, self.endpoint = data.name, lab.bed.environment(), ""
        if self.store:
            lab.upload(self.store, data)
            address = f"{HEAD_ADDRESS}:{self.store.slow_port}"
            self.url, self.endpoint = self.store.url(data.name), f"http://{address}"
            self.environment |= self.store.environment(address) | {"RCLONE_AZUREBLOB_KEY": Azure.KEY}
        else:
            self.url = str(data if origin == LOCAL else lab.share(data, origin == DISTANT))

    def for_rclone(self) -> str:
        backend, flags = {
            "s3": ("s3", f"--s3-provider Minio --s3-env-auth --s3-endpoint {self.endpoint} --s3-no-check-bucket"),
            "gs": ("gcs", f"--gcs-anonymous --gcs-endpoint {self.endpoint}/storage/v1/"),
            "az": (
                "azureblob",
                f"--azureblob-account {Azure.ACCOUNT} --azureblob-endpoint {self.endpoint}/{Azure.ACCOUNT}",
            ),
        }[self.url.partition(":")[0]]
        return f"--config /dev/null {flags} :{backend}:{BUCKET}/{self.prefix}"


def time_copy(lab: Lab, tool: str, data: Path, origin: str) -> float:
    """The seconds in which `forebay stage`, rclone or `cp` makes a plain copy on the node's disk."""
    source, target = Source(lab, data, origin), lab.directory("copy")
    if tool == FOREBAY:
        command = f"{lab.forebay} stage {source.url}"
    elif tool == DIRECT:
        command = f"cp -rp {source.url}"
    else:
        command = f"""rclone copy --transfers 32 --checkers 32 --fast-list --use-server-modtime --ignore-checksum
            {source.for_rclone()}"""
    began = time.perf_counter()
    subprocess.run(as_user(*command.split(), target), env=source.environment, cwd="/", capture_output=True, check=True)
    seconds = time.perf_counter() - began
    shutil.rmtree(target)
    return seconds


class Client:
    """One mount of `data`, a local directory that is copied to the store, with an empty cache."""

    def __init__(
        self,
        lab: Lab,
        name: str,
        data: Path,
        options: Sequence[str] = (),
        cache_bytes: int = CACHE_BYTES,
        origin: str = "s3",
    ) -> None:
        self.source = Source(lab, data, LOCAL if name == DISK else "gs" if name == "gcsfuse" else origin)
        self.lab, self.name = lab, name
        self.cache = lab.directory("cache")
        is_in_place = not self.source.store and name != FOREBAY_MOUNT
        self.place = Path(self.source.url) if is_in_place else lab.directory("mount")
        self._peer: subprocess.Popen[bytes] | None = None
        command: list[str | Path] = ["/usr/bin/python3", lab.workload, self.place]
        self.started = time.perf_counter()
        if name == FOREBAY:
            cache = [f"--cache-dir={self.cache}", f"--cache-size={cache_bytes}"]
            where = [self.source.url] if is_in_place else [f"--at={self.place}", self.source.url]
            command = [lab.forebay, "run", *options, *cache, *lab.extra, *where, "--", *command]
        elif name not in (DISK, DIRECT):
            self._mount_peer(cache_bytes, options)
        self._worker = subprocess.Popen(
            as_user(*command), stdin=PIPE, stdout=PIPE, text=True, env=self.source.environment, cwd="/"
        )
        self._answer()

    def time(self, work: str, *arguments: object) -> float:
        """The seconds that a function of workload.py takes."""
        print(json.dumps([work, *arguments]), file=self._worker.stdin, flush=True)
        return self._answer()

    def landed(self, start: str) -> list[tuple[str, int]]:
        """The name and the size of each of the store's objects whose name in this mount starts so."""
        top, store = f"{self.source.prefix}/", self.source.store
        return [(key.removeprefix(top), size) for key, size in store.sizes(top + start)] if store else []

    def drop_pages(self) -> None:
        self.time("drop_pages", ".", str(self.cache))

    def peak_memory_bytes(self) -> int:
        pid = self._peer.pid if self._peer else json.loads(self._forebay("status", "--json"))["pid"]
        (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
        return int(kibibytes) << 10

    def close(self) -> None:
        self._worker.communicate()
        if self._peer:
            subprocess.run(["umount", "--lazy", self.place], check=True)
            self._peer.kill()
            self._peer.wait()
        shutil.rmtree(self.cache)

    def _answer(self) -> float:
        if not (self._worker.stdout and (line := self._worker.stdout.readline())):
            raise SystemExit(f"the workload failed on {self.name}")
        return float(line)

    def _forebay(self, *arguments: str) -> bytes:
        return subprocess.check_output(as_user(self.lab.forebay, *arguments, self.place), env=self.source.environment)

    def _mount_peer(self, cache_bytes: int, options: Sequence[str]) -> None:
        endpoint = self.source.endpoint
        if self.name == FOREBAY_MOUNT:
            command = f"""{self.lab.forebay} mount --foreground --cache-dir {self.cache} --cache-size {cache_bytes}
                {" ".join(options)} {self.source.url} {self.place}"""
        elif self.name == "s3fs":
            command = f"""s3fs {BUCKET}:/{self.source.prefix} {self.place} -f -o url={endpoint},use_path_request_style
                -o use_cache={self.cache},kernel_cache,enable_noobj_cache,max_stat_cache_size=1000000
                -o stat_cache_expire=3600000,attr_timeout=3600000,entry_timeout=3600000,umask=022
                -o multipart_size=32,parallel_count=8,multireq_max=64"""
        elif self.name in ("gcsfuse", FOREBAY_GCSFUSE):
            program = "gcsfuse" if self.name == "gcsfuse" else f"{self.lab.forebay} gcsfuse"
            command = f"""{program} --foreground --custom-endpoint {endpoint}/storage/v1/ --anonymous-access
                --disable-autoconfig --enable-hns=false --implicit-dirs --metadata-cache-negative-ttl-secs 0
                --metadata-cache-ttl-secs -1 --stat-cache-max-size-mb -1 --type-cache-max-size-mb -1
                --file-cache-cache-file-for-range-read --file-cache-max-size-mb {cache_bytes // MIB}
                --rename-dir-limit 200000 --cache-dir {self.cache} --temp-dir {self.cache} --write-block-size-mb 256
                --chunk-transfer-timeout-secs 120 --only-dir {self.source.prefix} {BUCKET} {self.place}"""
        else:
            command = f"""rclone {self.name.removeprefix("rclone-")} {self.source.for_rclone()} {self.place}
                --vfs-cache-mode full --cache-dir {self.cache} --vfs-cache-max-size {cache_bytes}B
                --vfs-cache-poll-interval {"1m" if cache_bytes == CACHE_BYTES else "1s"} --vfs-cache-max-age 1000h
                --dir-cache-time 1000h --attr-timeout 1000h --poll-interval 0 --vfs-fast-fingerprint
                --use-server-modtime --no-checksum --vfs-read-ahead 256M --max-read-ahead 1M --buffer-size 0
                --vfs-write-back 1ms --transfers 32 --s3-chunk-size 32M --s3-upload-concurrency 8
                --s3-disable-checksum"""
        environment = self.source.environment | {"AWSACCESSKEYID": S3.USER, "AWSSECRETACCESSKEY": S3.SECRET}
        log = self.place.with_suffix(".log")
        with log.open("w") as output:
            peer = subprocess.Popen(as_user(*command.split()), env=environment, cwd="/", stdout=output, stderr=output)
        self._peer, mounts = peer, Path("/proc/self/mounts")
        wait_for(lambda: f" {self.place} " in mounts.read_text() or peer.poll() is not None, self.name)
        if peer.returncode is not None:
            raise SystemExit(f"{self.name} did not mount:{os.linesep}{log.read_text()}")


@contextmanager
def opened(
    lab: Lab, names: Sequence[str], data: Path | None, options: Sequence[str] = (), cache_bytes: int = CACHE_BYTES
) -> Iterator[list[Client]]:
    """Clients of the same data, or each of an empty directory. The options are Forebay's."""
    with ExitStack() as stack:
        clients = []
        for name in names:
            clients.append(Client(lab, name, data or lab.directory("output"), options, cache_bytes))
            stack.callback(clients[-1].close)
        yield clients
