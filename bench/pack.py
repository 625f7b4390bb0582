#!/usr/bin/env python3
"""Measures `forebay pack` against its targets, beside xz and zstd, and prints Markdown tables.

The folder `flux` under $FOREBAY_SHARED holds Flux's files, each under xz, and generate.py, which writes Sierra-like
graphs and process tables. Times are CPU seconds, the median of runs taken in turn. Exits 1 if a target is missed.
"""

import argparse
import filecmp
import json
import lzma
import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import ratios

REPOSITORY = Path(__file__).resolve().parent.parent
NODES = 4320
GRAPH = f"jgf --nodes {NODES}"
TABLE = f"proctable --nodes {NODES} --tasks-per-node 44"
SIZE_TARGETS = {
    GRAPH: 512,
    f"{GRAPH} --post-order": 512,
    f"{GRAPH} --irregular": 1500,
    f"{GRAPH} --irregular --post-order --seed 1": 1500,
    TABLE: 14_800,
    f"{TABLE} --cyclic": 14_800,
}
XZ = ["xz", "-6", "-T1", "-c"]
ZSTD = ["zstd", "-3", "-c"]

Command = Sequence[str | Path]


@dataclass
class Cost:
    seconds: float
    mebibytes: float


def measure(command: Command, output: Path) -> Cost:
    with output.open("wb") as sink, subprocess.Popen(command, stdout=sink) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"{command[0]} failed")
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def in_turn(*commands: Command, rounds: int) -> list[Cost]:
    runs = [[measure(command, Path(os.devnull)) for command in commands] for _ in range(rounds)]
    return [
        Cost(statistics.median(run.seconds for run in costs), max(run.mebibytes for run in costs))
        for costs in zip(*runs, strict=True)
    ]


def row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in cells), "|", flush=True)


@dataclass
class Bench:
    forebay: Path
    flux: Path
    scratch: Path
    misses: int = 0

    def verdict(self, met: bool) -> str:
        self.misses += not met
        return "met" if met else "MISSED"

    def generate(self, recipe: str) -> Path:
        path = self.scratch / recipe.replace(" ", "")
        if not path.exists():
            measure([sys.executable, self.flux / "generate.py", *recipe.split()], path)
        return path

    def write(self, command: Command, name: str) -> Path:
        measure(command, self.scratch / name)
        return self.scratch / name

    def pack(self, *arguments: str | Path) -> Command:
        return [self.forebay, "pack", *arguments, "-o", "-"]

    def size_row(self, name: str, original: Path, target: int | None = None, packed: Path | None = None) -> None:
        packed = packed or self.write(self.pack(original), "packed")
        filecmp.clear_cache()
        if not filecmp.cmp(original, self.write([self.forebay, "unpack", packed], "unpacked"), shallow=False):
            sys.exit(f"{name} did not come back the same")
        xz, zstd = (self.write([*peer, original], "peer").stat().st_size for peer in (XZ, ZSTD))
        raw, size = original.stat().st_size, packed.stat().st_size
        target = target or (xz // 2 if raw >= 20_000 else zstd + 32)
        row(name, raw, zstd, xz, size, target, self.verdict(size <= target))

    def sizes(self, parts: list[Path]) -> None:
        print("| Input | Bytes | zstd -3 | xz -6 | Forebay | Target | |\n|---|--:|--:|--:|--:|--:|---|")
        for stored in sorted(self.flux.glob("*.xz")):
            original = self.scratch / stored.stem
            original.write_bytes(lzma.decompress(stored.read_bytes()))
            self.size_row(stored.stem, original, 600 if stored.stem == "power-2019.json" else None)
        for recipe, target in SIZE_TARGETS.items():
            self.size_row(f"`{recipe}`", self.generate(recipe), target)
        merged = self.write(self.pack("--merge", *parts), "merged")
        self.size_row("the same, merged from its nodes' parts", self.generate(f"{TABLE} --cyclic"), 14_800, merged)

    def parts(self) -> list[Path]:
        by_host = defaultdict(list)
        for process in json.loads(self.generate(f"{TABLE} --cyclic").read_bytes()):
            by_host[process["hostname"]].append(process)
        parts = []
        for host, processes in by_host.items():
            (self.scratch / "part").write_text(json.dumps(processes, separators=(",", ":")) + "\n")
            parts.append(self.write(self.pack(self.scratch / "part"), host))
        random.Random(1).shuffle(parts)
        return parts

    def speeds(self) -> None:
        graph, tenth = self.generate(GRAPH), self.generate(f"jgf --nodes {NODES // 10}")
        xz = measure([*XZ, graph], self.scratch / "xz")
        packed, packed_tenth = self.write(self.pack(graph), "whole"), self.write(self.pack(tenth), "tenth")
        pack, pack_tenth, unpack, unpack_tenth, unxz = in_turn(
            self.pack(graph),
            self.pack(tenth),
            [self.forebay, "unpack", packed],
            [self.forebay, "unpack", packed_tenth],
            ["xz", "-dc", self.scratch / "xz"],
            rounds=9,
        )
        ratios.record("pack: packing", ratios.PEER, xz.seconds / pack.seconds)
        ratios.record("pack: unpacking", ratios.PEER, unxz.seconds / unpack.seconds)
        print("| Measure | Result | Target | |\n|---|--:|--:|---|")
        self.at_least("packing, MB/s", graph.stat().st_size / 1e6 / pack.seconds, 200)
        self.at_least("packing, times as fast as `xz -6`", xz.seconds / pack.seconds, 20)
        self.at_least("unpacking, times as fast as `xz -d`", unxz.seconds / unpack.seconds, 1)
        self.at_most("packing, MiB of memory", pack.mebibytes, 512)
        self.at_most("unpacking, MiB of memory", unpack.mebibytes, 64)
        self.at_most("packing ten times the nodes, times as long", pack.seconds / pack_tenth.seconds, 10)
        self.at_most("unpacking ten times the nodes, times as long", unpack.seconds / unpack_tenth.seconds, 10)

    def at_least(self, name: str, result: float, target: int) -> None:
        row(name, f"{result:.3g}", f"at least {target}", self.verdict(result >= target))

    def at_most(self, name: str, result: float, target: int) -> None:
        row(name, f"{result:.3g}", f"at most {target}", self.verdict(result <= target))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, help="by default a release build, made now")
    parser.add_argument("--speeds-only", action="store_true", help="skip the sizes, which take xz some minutes")
    options = parser.parse_args()
    if "FOREBAY_SHARED" not in os.environ:
        parser.error("set FOREBAY_SHARED to the folder that holds flux/")
    if not options.binary:
        subprocess.run(["cargo", "build", "--release", "--locked", "-p", "forebay"], cwd=REPOSITORY, check=True)

    with tempfile.TemporaryDirectory() as scratch:
        forebay = options.binary or REPOSITORY / "target/release/forebay"
        bench = Bench(forebay, Path(os.environ["FOREBAY_SHARED"]) / "flux", Path(scratch))
        # A child's peak memory starts from its parent's, so that is measured before this script holds any data.
        bench.speeds()
        parts = bench.parts()
        (merge,) = in_turn(bench.pack("--merge", *parts), rounds=5)
        bench.at_most(f"merging {NODES:,} parts, seconds", merge.seconds, 1)
        if not options.speeds_only:
            print()
            bench.sizes(parts)
    sys.exit(bench.misses > 0)


if __name__ == "__main__":
    main()
