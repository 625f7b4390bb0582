"""The rows for writing, to a store 20 ms away over 1 Gbit."""

import io
import random
import tarfile
import time
from collections.abc import Iterator

from clients import DISK, FOREBAY, Client, opened
from lab import MIB, Lab
from rows import Figures, Row, medians
from testbed import wait_for

BURST = ["--profile=burst-checkpoint"]
LARGE_PIECE = 4 * MIB
LANDING_SECS_MAX = 300
UNPACK_SECS_MAX = 60
"""A slower client is rated by what it has landed by then."""
NAMES = ["node-checkpoint", "node-4k", "store-checkpoint", "unpack", "write-memory"]


def rows(lab: Lab) -> Iterator[Row]:
    size = lab.scale.checkpoint_bytes
    if lab.wants("node-checkpoint"):
        figures = blocked(lab, size, LARGE_PIECE)
        yield Row("node-checkpoint", "blocked by a checkpoint, `node`", "MiB/s", figures, of_limit=0.85)
    if lab.wants("node-4k"):
        figures = blocked(lab, size // 4, 4096)
        yield Row("node-4k", "the same with 4 KiB writes", "MiB/s", figures, of_peer=2, of_limit=0.4)
    if lab.wants("store-checkpoint"):
        figures = landed(lab, size) | {"link": lab.link_rate(upward=True) / MIB}
        work = "a checkpoint until it is at the origin, `store`"
        yield Row("store-checkpoint", work, "MiB/s", figures, "link", of_peer=1, of_limit=0.9)
    if lab.wants("unpack"):
        work = f"unpacking {lab.scale.unpacked_files:,} small files until all have landed, `node`"
        yield Row("unpack", work, "files/s", unpack(lab), of_peer=2)
    if lab.wants("write-memory"):
        yield Row("write-memory", "peak memory, writing a file ten times the tier", "MiB", memory(lab), at_most=256)


def save(client: Client, name: str, size: int, piece: int) -> tuple[float, float]:
    """Writes, syncs and closes a file. Gives the seconds blocked, and the seconds until the origin had it."""
    began = time.perf_counter()
    seconds = client.time("checkpoint", name, size, piece)
    if client.name != DISK:
        wait_for(lambda: (name, size) in client.landed(name), f"{client.name}'s upload", LANDING_SECS_MAX)
    landing = time.perf_counter() - began
    client.time("remove", name)
    return seconds, landing


def blocked(lab: Lab, size: int, piece: int) -> Figures:
    with opened(lab, [FOREBAY, DISK, *lab.peers], None, BURST) as clients:
        return medians(clients, lab.scale.rounds, lambda client, n: size / MIB / save(client, f"{n}", size, piece)[0])


def landed(lab: Lab, size: int) -> Figures:
    with opened(lab, [FOREBAY, *lab.peers], None) as clients:
        return medians(clients, 3, lambda client, n: size / MIB / save(client, f"{n}", size, LARGE_PIECE)[1])


def unpack(lab: Lab) -> Figures:
    archive, generator = lab.directory("archive") / "tree.tar", random.Random(0)
    names = [f"{number // 100:03}/{number:05}.py" for number in range(lab.scale.unpacked_files)]
    with tarfile.open(archive, "w") as tar:
        for name in names:
            member = tarfile.TarInfo(name)
            member.size, member.mtime = generator.randint(500, 16_000), 1_700_000_000
            tar.addfile(member, io.BytesIO(generator.randbytes(member.size)))

    def rate(client: Client, _: int) -> float:
        def count(prefix: str) -> int:
            return sum(name.endswith(".py") and size > 0 for name, size in client.landed(prefix))

        began = time.perf_counter()
        client.time("unpack", str(archive), UNPACK_SECS_MAX)
        # A full listing takes cores from the client, so it waits until the last file is there.
        while time.perf_counter() - began < UNPACK_SECS_MAX and not count(names[-1]):
            time.sleep(0.05)
        while True:
            seconds = time.perf_counter() - began
            if (done := count("")) == len(names) or seconds > UNPACK_SECS_MAX:
                return done / seconds

    figures: Figures = {}
    for name in [FOREBAY, *lab.peers]:
        with opened(lab, [name], None, BURST) as clients:
            figures |= medians(clients, 1, rate)
    return figures


def memory(lab: Lab) -> Figures:
    size, figures = lab.scale.large_bytes, {}
    for name in [FOREBAY, *lab.peers]:
        with opened(lab, [name], None, BURST, size // 10) as (client,):
            save(client, "large", size, LARGE_PIECE)
            figures[name] = client.peak_memory_bytes() / MIB
    return figures
