"""The rows for reading, from a store 20 ms away."""

from collections.abc import Iterator
from pathlib import Path

from clients import DISK, FOREBAY, Client, opened
from lab import MIB, Lab, files
from rows import Figures, Row, medians
from stores import BUCKET, S3
from testbed import HEAD_ADDRESS

TRAINING = ["--profile=aiml-training"]
READ_ONLY = [*TRAINING, "--read-only"]
CHECKED_FILES = 600
BUFFER_BYTES = 16 * MIB
LAYOUTS = {"flat": "one directory", "classes": "directories of 30"}
EPOCH_ROWS = ["first-epoch", "read-only-epochs", "training-epochs", "dropped-epochs", "default-epochs", "half-cache"]
PATTERNS = {"sequential": "sequential", "random": "scattered", "mmap": "mapped"}
NAMES = [
    *(f"{row}-{layout}" for layout in LAYOUTS for row in EPOCH_ROWS),
    *("first-read", "first-mmap"),
    *(f"{state}-{pattern}" for state in ("warm", "dropped") for pattern in PATTERNS),
    "read-memory",
]


def rows(lab: Lab) -> Iterator[Row]:
    for layout in LAYOUTS:
        if lab.wants(*(f"{row}-{layout}" for row in EPOCH_ROWS)):
            data = lab.small_files(layout)
            yield from epochs(lab, layout, data)
            if lab.wants(f"default-epochs-{layout}"):
                yield default_epochs(lab, layout, data)
            if lab.wants(f"half-cache-{layout}"):
                yield half_cache(lab, layout, data)
    with lab.link(2000):
        for name, work in [("first-read", "sequential"), ("first-mmap", "mapped")]:
            if lab.wants(name):
                yield first_read(lab, name, work)
        yield from cached_reads(lab)
        if lab.wants("read-memory"):
            yield read_memory(lab)


def total_bytes(data: Path) -> int:
    return sum(path.stat().st_size for path in files(data))


def epochs(lab: Lab, layout: str, data: Path) -> Iterator[Row]:
    """The peers fill their caches once for all these rows, since that takes them long."""
    count, where = lab.scale.small_files, LAYOUTS[layout]
    first, read_only, training, dropped = (f"{row}-{layout}" for row in EPOCH_ROWS[:4])
    if not lab.wants(first, read_only, training, dropped):
        return

    def rate(client: Client, number: int = -1) -> float:
        return count / client.time("epoch", ".", count, number)

    def dropped_rate(client: Client, number: int) -> float:
        client.drop_pages()
        return rate(client, number)

    with opened(lab, [DISK, *lab.peers], data) as others:
        cold = {client.name: rate(client) for client in others}
        if lab.wants(first, training, dropped):
            with opened(lab, [FOREBAY], data, TRAINING) as (ours,):
                cold[FOREBAY] = rate(ours)
                if lab.wants(first):
                    cold["link"] = lab.link_rate() * count / total_bytes(data)
                    work = f"first shuffled epoch, {where}, `aiml-training`"
                    yield Row(first, work, "files/s", cold, "link", of_peer=4, of_limit=0.85, either=True)
                if lab.wants(training):
                    figures = medians([ours, *others], lab.scale.rounds, rate)
                    work = f"later epochs, {where}, `aiml-training`"
                    yield Row(training, work, "files/s", figures, of_peer=3, of_limit=0.55)
                if lab.wants(dropped):
                    figures = medians([ours, *others], 3, dropped_rate)
                    yield Row(dropped, f"later epochs, {where}, page cache dropped", "files/s", figures, of_peer=2)
        if lab.wants(read_only):
            with opened(lab, [FOREBAY], data, READ_ONLY) as (ours,):
                rate(ours)
                figures = medians([ours, *others], lab.scale.rounds, rate)
                work = f"later epochs, {where}, `aiml-training --read-only`"
                yield Row(read_only, work, "files/s", figures, of_peer=4, of_limit=0.8)


def default_epochs(lab: Lab, layout: str, data: Path) -> Row:
    """No peer takes part: as tuned, they never check a version."""
    targets = [f"/{BUCKET}/{path.relative_to(data.parent)}" for path in files(data)[:CHECKED_FILES]]

    def rate(client: Client, number: int) -> float:
        if client.name == DISK:
            return CHECKED_FILES / client.time("version_checks", HEAD_ADDRESS, lab.store(S3).slow_port, targets)
        return CHECKED_FILES / client.time("epoch", ".", CHECKED_FILES, number)

    with opened(lab, [FOREBAY, DISK], data) as clients:
        clients[0].time("epoch", ".", lab.scale.small_files, -1)
        figures = medians(clients, 3, rate)
    figures["version checks"] = figures.pop(DISK)
    work = f"later epochs, {LAYOUTS[layout]}, no options"
    return Row(f"default-epochs-{layout}", work, "files/s", figures, "version checks", of_limit=0.9)


def half_cache(lab: Lab, layout: str, data: Path) -> Row:
    size, figures = total_bytes(data), {"ideal": 0.5}
    for name in [FOREBAY, *(peer for peer in lab.peers if peer != "s3fs")]:  # s3fs has no budget
        # Forebay's buffers also keep what they have read, so they are as small as they can be.
        with opened(lab, [name], data, [*TRAINING, f"--buffer-size={BUFFER_BYTES}"], size // 2) as (client,):
            fetched = []
            for number in range(3):
                before = lab.bed.head_bytes_sent()
                client.time("epoch", ".", lab.scale.small_files, number)
                client.drop_pages()
                fetched.append(lab.bed.head_bytes_sent() - before)
            figures[name] = sum(fetched[1:]) / 2 / size
    work = f"later epochs, {LAYOUTS[layout]}, cache half the data's size"
    return Row(f"half-cache-{layout}", work, "of the data fetched", figures, "ideal", at_most=0.55)


def first_read(lab: Lab, name: str, work: str) -> Row:
    figures: Figures = {"link": lab.link_rate() / MIB}
    for client_name in [FOREBAY, *lab.peers]:
        with opened(lab, [client_name], lab.large_file.parent) as (client,):
            figures[client_name] = lab.scale.large_bytes / MIB / client.time(work, lab.large_file.name)
    description = f"first read of a large file by `{name.removeprefix('first-')}`, 2 Gbit"
    return Row(name, description, "MiB/s", figures, "link", of_limit=0.85)


def cached_reads(lab: Lab) -> Iterator[Row]:
    wanted = [
        (state, pattern) for state in ("warm", "dropped") for pattern in PATTERNS if lab.wants(f"{state}-{pattern}")
    ]
    if not wanted:
        return
    path = lab.large_file.name

    def measure(state: str, pattern: str) -> Figures:
        def rate(client: Client, number: int) -> float:
            if state == "dropped":
                client.drop_pages()
            if pattern != "random":
                return lab.scale.large_bytes / MIB / client.time(PATTERNS[pattern], path)
            count = 50_000 if state == "warm" else 2_000
            return count / client.time(PATTERNS[pattern], path, count, number)

        return medians(clients, lab.scale.rounds if state == "warm" else 3, rate)

    with opened(lab, [FOREBAY, DISK, *lab.peers], lab.large_file.parent) as clients:
        for client in clients:
            client.drop_pages()
            client.time("sequential", path)
        for state, pattern in wanted:
            work = f"cached large file, {'random 4 KiB' if pattern == 'random' else pattern}, page cache {state}"
            unit = "reads/s" if pattern == "random" else "MiB/s"
            yield Row(f"{state}-{pattern}", work, unit, measure(state, pattern), of_limit=0.9)


def read_memory(lab: Lab) -> Row:
    figures: Figures = {}
    for name in [FOREBAY, *lab.peers]:
        with opened(lab, [name], lab.large_file.parent, cache_bytes=lab.scale.large_bytes // 10) as (client,):
            client.time("sequential", lab.large_file.name)
            figures[name] = client.peak_memory_bytes() / MIB
    return Row("read-memory", "peak memory, streaming a file ten times the cache", "MiB", figures, at_most=256)
