"""The rows for shapes that nothing was tuned to: each one cold pass, by each interface, on each origin."""

import functools
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from clients import DIRECT, DISTANT, FOREBAY, FOREBAY_GCSFUSE, FOREBAY_MOUNT, LOCAL, SHARED, Client, time_copy
from lab import MIB, Lab
from rows import Row

ORIGINS = {
    SHARED: "a network file system",
    DISTANT: "the same 1 ms away",
    LOCAL: "the local disk",
    "s3": "S3",
    "gs": "GCS",
    "az": "Azure",
}
INTERFACES = {"run": FOREBAY, "mount": FOREBAY_MOUNT, "gcsfuse": FOREBAY_GCSFUSE, "stage": FOREBAY}
RIVALS = {"s3": ["rclone-mount2", "s3fs"], "gs": ["gcsfuse"], "az": ["rclone-mount2"]}
NOISE = random.Random(0).randbytes(MIB)


def deep_tree(root: Path, times: int) -> None:
    for number in range(300 * times):
        path = root.joinpath(*f"{number // 3:012b}", f"{number}.dat")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(NOISE[number:][:8000])


def many_names(root: Path, times: int) -> None:
    for number in range(4000 * times):
        (root / f"{number:07}").touch()


def files(count: int, mebibytes: int) -> Callable[[Path, int], None]:
    def fill(root: Path, times: int) -> None:
        for number in range(count):
            with (root / str(number)).open("wb") as file:
                file.writelines(NOISE for _ in range(mebibytes * times))

    return fill


@dataclass
class Shape:
    work: str
    fill: Callable[[Path, int], None]
    call: tuple[object, ...]
    """A function of workload.py, and its arguments."""


SHAPES = {
    "deep": Shape("one reader goes through a tree 12 deep", deep_tree, ("program", "grep", "-rc", "x", ".")),
    "wide": Shape("`ls -l` of one large directory", many_names, ("program", "ls", "-l")),
    "readers": Shape("64 readers, a file each", files(64, 2), ("each_file",)),
    "tiny": Shape("reads of 256 bytes, in order", files(1, 64), ("strided", "0", 256, 256)),
    "strided": Shape("4 KiB of each 2 MiB", files(1, 256), ("strided", "0", 4096, 2 * MIB)),
    "start": Shape("starting, reading one file and ending", files(1, 1), ("sequential", "0")),
}


def interfaces(shape: str, origin: str) -> dict[str, str]:
    """By the name of each row. How a file would be read is nothing to `stage`."""
    unfit = {"gcsfuse": origin != "gs", "stage": shape in ("tiny", "strided")}
    return {f"shape-{shape}-{origin}-{interface}": interface for interface in INTERFACES if not unfit.get(interface)}


NAMES = [name for shape in SHAPES for origin in ORIGINS for name in interfaces(shape, origin)]


def rows(lab: Lab) -> Iterator[Row]:
    for name, shape in SHAPES.items():
        if lab.wants(*(row for origin in ORIGINS for row in interfaces(name, origin))):
            data = lab.directory(name)
            shape.fill(data, lab.times)
            os.sync()
            # A file's version is trusted once it is a moment old.
            time.sleep(2.1)
            for origin in ORIGINS:
                yield from origin_rows(lab, name, data, origin)


def origin_rows(lab: Lab, shape: str, data: Path, origin: str) -> Iterator[Row]:
    rounds = range(5 if shape == "start" else 1)

    @functools.cache
    def rate(client: str) -> float:
        return 1 / statistics.median(seconds(lab, client, data, origin, shape) for _ in rounds)

    is_bucket = origin in RIVALS
    for name, interface in interfaces(shape, origin).items():
        if not lab.wants(name):
            continue
        if interface == "stage":
            tools = [FOREBAY, "rclone-copy" if is_bucket else DIRECT]
            figures = {
                tool: 1 / statistics.median(time_copy(lab, tool, data, origin) for _ in rounds) for tool in tools
            }
        else:
            others = [peer for peer in RIVALS[origin] if peer in lab.peers] if is_bucket else [DIRECT]
            figures = {FOREBAY: rate(INTERFACES[interface])} | {other: rate(other) for other in others}
        work = f"{SHAPES[shape].work}, from {ORIGINS[origin]}, by `{interface}`"
        targets = (1.0 if is_bucket else None, 0.9 if origin in (SHARED, DISTANT) else None)
        yield Row(name + (f" x{lab.times}" if lab.times > 1 else ""), work, "passes/s", figures, DIRECT, *targets)


def seconds(lab: Lab, name: str, data: Path, origin: str, shape: str) -> float:
    # The peers never check a name twice either.
    client = Client(lab, name, data, ["--profile=aiml-training"] if origin in RIVALS else [], origin=origin)
    work, *arguments = SHAPES[shape].call
    taken = client.time(str(work), *arguments)
    client.close()
    return time.perf_counter() - client.started if shape == "start" else taken
