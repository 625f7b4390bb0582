#!/usr/bin/env python3
"""Runs every benchmark, then ranks their ratios to the best peer and to the limit, the worst first, and charts them.

It needs root and scripts/install-tools, and takes some hours. Ratios are kept in --ratios, where a later one replaces an
earlier, so that one part can be run again. A benchmark that is run by hand adds to the file that $FOREBAY_RATIOS names.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))

import chart
import ratios
import reading
import writing

BENCH = Path(__file__).resolve().parent
TARGET = BENCH.parent / "target"
# Each has stores of its own, since the GCS emulator lists more slowly the more objects it holds.
PARTS = {
    "mounts": ["run.py", "--only", *reading.NAMES, *writing.NAMES],
    "gcsfuse": ["run.py", "--only", "gcsfuse-", "names-"],
    "shapes": ["run.py", "--only", "shape-"],
    "nodes": ["nodes.py"],
    "checkpoints": ["checkpoints.py"],
    "hdf5": ["cache_vol.py"],
    "pack": ["pack.py", "--speeds-only"],
    "tenfold": ["run.py", "--times", "10", "--only", "shape-", "gcsfuse-directory"],
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", default=list(PARTS), choices=PARTS, help="with none, it only ranks")
    parser.add_argument("--peers", nargs="+", help="the mounts to compare with, if not all that run.py knows")
    parser.add_argument("--original", type=Path, help="a directory with Cache VOL's and Async VOL's libraries")
    parser.add_argument("--ratios", type=Path, default=TARGET / "ratios.jsonl")
    parser.add_argument("--chart", type=Path, default=TARGET / "performance.svg")
    options = parser.parse_args()
    if options.only:
        subprocess.run(["cargo", "build", "--release", "--locked", "--workspace"], cwd=BENCH, check=True)
    options.ratios.touch()
    environment, failed = os.environ | {ratios.VARIABLE: str(options.ratios.resolve())}, []
    for part in options.only:
        print(f"\n## {part}\n", flush=True)
        script, *flags = PARTS[part]
        flags += ["--original", str(options.original)] if part == "hdf5" and options.original else []
        flags += ["--peers", *options.peers] if script == "run.py" and options.peers else []
        if subprocess.call([sys.executable, BENCH / script, *flags], env=environment):
            failed.append(part)
    ranked = ratios.load(options.ratios)
    for against, works in ranked.items():
        print(f"\n| work | beside {against} |\n|---|--:|")
        print(*(f"| {work} | {ratio:.2f} |" for work, ratio in works.items()), sep="\n")
    options.chart.write_text(chart.draw(ranked))
    if failed:
        print(f"these did not end well: {', '.join(failed)}", file=sys.stderr)
    return len(failed)


if __name__ == "__main__":
    sys.exit(main())
