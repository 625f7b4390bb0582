"""The testbed as the benchmark uses it: one node, its data sets, and its link."""

import ctypes
import functools
import itertools
import random
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from delay_proxy import relay
from stores import S3, Azure, Gcs, Store
from testbed import HEAD_ADDRESS, Testbed, user_directory

MIB = 1 << 20
UNLIMITED_MBIT = 30_000
FILES_PER_CLASS = 30
CLONE_NEWNET = 0x40000000
MOOSEFS_PORTS = (9421, 9422)
DISTANT_SECS = 0.001


@dataclass(frozen=True)
class Scale:
    small_files: int
    large_bytes: int
    checkpoint_bytes: int
    unpacked_files: int
    rounds: int


FULL = Scale(small_files=3000, large_bytes=1024 * MIB, checkpoint_bytes=512 * MIB, unpacked_files=5000, rounds=7)
QUICK = Scale(small_files=600, large_bytes=256 * MIB, checkpoint_bytes=128 * MIB, unpacked_files=500, rounds=3)


class Lab:
    def __init__(
        self, binary: Path, scale: Scale, peers: list[str], only: list[str], extra: list[str], times: int = 1
    ) -> None:
        self.times, self._is_sharing = times, False
        self.bed, self.scale, self.peers, self.only, self.extra = Testbed(), scale, peers, only, extra
        self.bed.enter("node0")
        self.forebay = self.bed.install(binary)
        self.workload = self.bed.install(Path(__file__).with_name("workload.py"))
        self.mbit = 1000
        self._numbers = itertools.count()
        self._stores: dict[type[Store], Store] = {}
        self._uploaded: set[tuple[Store, Path]] = set()
        self._link_rates: dict[tuple[int, bool], float] = {}

    def wants(self, *names: str) -> bool:
        return not self.only or any(fnmatch(name, f"{wanted}*") for name in names for wanted in self.only)

    def store(self, kind: type[S3 | Gcs | Azure]) -> Store:
        if kind not in self._stores:
            self._stores[kind] = kind(self.bed)
        return self._stores[kind]

    def directory(self, name: str) -> Path:
        """A new directory of the user's, on the node's disk."""
        return user_directory(self.bed.local / f"{name}-{next(self._numbers)}")

    def small_files(self, layout: str) -> Path:
        """Files of 10 to 200 KB, in one directory (`flat`) or in many (`classes`)."""
        root, generator = self.directory(layout), random.Random(0)
        noise = generator.randbytes(MIB)
        for number in range(self.scale.small_files):
            path = root / (f"class{number // FILES_PER_CLASS:03}" if layout == "classes" else "") / f"{number:06}.jpg"
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(noise[number : number + generator.randint(10_000, 200_000)])
        return root

    @functools.cached_property
    def large_file(self) -> Path:
        path, noise = self.directory("large") / "model", random.Random(0).randbytes(MIB)
        with path.open("wb") as file:
            for number in range(self.scale.large_bytes // MIB):
                file.write(noise[number:] + noise[:number])
        return path

    def upload(self, store: Store, data: Path) -> None:
        """Puts a local directory in the store, under its own name."""
        if (store, data) in self._uploaded:
            return
        self._uploaded.add((store, data))
        store.put(f"{data.name}/", b"")
        with self.link(UNLIMITED_MBIT), ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda path: store.put(str(path.relative_to(data.parent)), path.read_bytes()), files(data)))

    def share(self, data: Path, is_distant: bool = False) -> Path:
        """A copy of a local directory on the head's file system, of which this node has nothing cached."""
        copy = self.bed.shared / data.name
        if not self._is_sharing:
            self.bed.serve_shared()
            self._is_sharing = True
        if not copy.exists():
            with self.link(UNLIMITED_MBIT):
                self.bed.sh("node0", f"cp -r {data} {copy}; sleep 2.1")
        if is_distant:
            self._distant.submit(self.bed.remount_shared, "node0", keeps_network=True).result()
        else:
            self.bed.remount_shared("node0")
        return copy

    @functools.cached_property
    def _distant(self) -> ThreadPoolExecutor:
        """A thread with a network of its own, where the head's address leads to proxies that delay its file system."""

        def listen() -> list[socket.socket]:
            if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "cannot make a network")
            subprocess.run(f"ip link set lo up; ip addr add {HEAD_ADDRESS} dev lo", shell=True, check=True)
            return [socket.create_server(("", port), backlog=1024) for port in MOOSEFS_PORTS]

        thread = ThreadPoolExecutor(1)
        for listener, port in zip(thread.submit(listen).result(), MOOSEFS_PORTS, strict=True):
            threading.Thread(target=relay, args=(listener, (HEAD_ADDRESS, port), DISTANT_SECS), daemon=True).start()
        return thread

    @contextmanager
    def link(self, mbit: int) -> Iterator[None]:
        previous, self.mbit = self.mbit, mbit
        self.bed.shape_head(mbit)
        yield
        self.mbit = previous
        self.bed.shape_head(previous)

    def link_rate(self, upward: bool = False) -> float:
        """The bytes a second that bare TCP carries over the link as it is now."""
        if (self.mbit, upward) not in self._link_rates:
            self._link_rates[self.mbit, upward] = max(self._time_link(upward) for _ in range(2))
        return self._link_rates[self.mbit, upward]

    def _time_link(self, upward: bool) -> float:
        size, buffer = self.mbit * MIB // 16, bytearray(MIB)
        with socket.create_server(("", 0)) as listener:
            address = f"/dev/tcp/node0/{listener.getsockname()[1]}"
            send = f"dd if=/dev/zero bs=1M count={size} iflag=count_bytes status=none >{address}"
            head = self.bed.start("head", f"cat <{address} >/dev/null" if upward else send)
            with listener.accept()[0] as connection:
                began = time.perf_counter()
                if upward:
                    connection.sendall(bytes(size))
                    connection.shutdown(socket.SHUT_WR)
                while connection.recv_into(buffer):
                    pass
                seconds = time.perf_counter() - began
        head.wait()
        return size / seconds


def files(directory: Path) -> list[Path]:
    return sorted(path for path in directory.rglob("*") if path.is_file())
