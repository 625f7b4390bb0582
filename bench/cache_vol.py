#!/usr/bin/env python3
"""Times the HDF5 plugin beside native HDF5 and HDF5 Cache VOL, and prints a Markdown table.

It needs root to build the testbed, and scripts/install-tools. Two ranks on one node use MooseFS over 1 Gbit. The sides
take turns in each round, and each figure is the median.
"""

import argparse
import functools
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))

import ratios
from harness import MIB, Forebay
from hdf5 import MPI, NATIVE, Hdf5, programs, python
from lab import FULL, UNLIMITED_MBIT, Lab
from rows import Figures, number
from testbed import user_directory, wait_for

HEADER = "| work | Forebay, MiB/s | beside it | ratio | target | met |\n|---|--:|---|---|---|---|"
BURSTS = ["--dim", "4096", "2048", "--nvars", "8", "--sleep", "5", "--async_close"]
EPOCHS = ["--shuffle", "--num_batches", "16", "--batch_size", "32"]
H5PY_WORK = {
    "small writes": """
        data, row = file.create_dataset("log", (32768, 512), "f8", chunks=(1, 512)), numpy.ones(512)
        for number in range(len(data)):
            data[number] = row""",
    "h5py, 2,000 datasets of 64 KiB": """
        for number in range(2000):
            file.create_dataset(f"group{number % 50}/data{number}", data=numpy.ones(8192)).attrs["n"] = number""",
    "h5py, a flush after each of 500 rows": """
        data = file.create_dataset("log", (500, 512), "f8")
        for number in range(len(data)):
            data[number] = numpy.ones(512)
            file.flush()""",
}
PLAIN_JOB = """
import statistics, time
from mpi4py import MPI
world, rates = MPI.COMM_WORLD, []
os.chdir("{directory}")
for _ in range(5):{work}
    rates.append(world.size * size / world.allreduce(MPI.Wtime() - began, MPI.MAX))
    os.close(file)
    time.sleep({pause})
if world.rank == 0:
    print(statistics.harmonic_mean(rates))
"""
PLAIN_WRITES = """
    file, size, piece = os.open(".", os.O_TMPFILE | os.O_WRONLY), 256 << 20, numpy.ones(32 << 20, "u1")
    world.Barrier()
    began = MPI.Wtime()
    os.posix_fallocate(file, 0, size)
    for _ in range(8):
        os.write(file, piece)"""
PLAIN_READS = """
    file, batch = os.open("images.h5", os.O_RDONLY), numpy.ones((32, 224 * 224 * 3 * 4), "u1")
    size, order = 16 * batch.size, numpy.random.permutation(1024)[:512].tolist()
    world.Barrier()
    began = MPI.Wtime()
    for place, image in enumerate(order):
        os.preadv(file, [batch[place % 32]], image * batch.shape[1])"""
Side = Callable[[], Figures]


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.lab, self.options = Lab(options.binary, FULL, [], options.only, []), options
        self.bed = self.lab.bed
        self.bed.serve_shared()
        self.shared, self.local = user_directory(self.bed.shared / "job"), self.lab.directory("job")
        self.hdf5 = Hdf5(self.bed, Forebay(self.bed, "bench"), self.shared, options.binary)
        self.cache, self.built = self.hdf5.forebay.cache, programs(self.bed, MPI)
        self.hdf5.configure(storage_path=self.cache, storage_size=16 << 30, write_buffer_size=2 << 30)
        library = str(options.original)
        self.original = {"HDF5_PLUGIN_PATH": library, "LD_LIBRARY_PATH": library, "HDF5_CACHE_ROUND_PAGE": "yes"}

    def medians(self, sides: dict[str, Side]) -> Figures:
        """Gives each side's figures as `SIDE FIGURE`."""
        taken: dict[str, list[float]] = {}
        for _ in range(self.options.rounds):
            for side, measure in sides.items():
                if side != "original" or self.options.original:
                    for name, figure in measure().items():
                        taken.setdefault(f"{side} {name}", []).append(figure)
        return {name: statistics.median(figures) for name, figures in taken.items()}

    def forget(self) -> None:
        """Empties the cache, and what the kernel and MooseFS's client remember."""
        wait_for(lambda: not self.hdf5.forebay.processes(), "the daemon to end")
        self.bed.sh("node0", f"rm -rf {self.cache}/*; sync")
        self.bed.remount_shared("node0")

    def write(self, directory: Path, env: dict[str, str], *flags: str, under: tuple[object, ...] = ()) -> Figures:
        self.forget()
        command = [*under, self.built / "write_cache", *BURSTS, "--niter", self.options.bursts, *flags]
        output = self.hdf5.on_ranks(*command, "--scratch", directory, env=env | {"HDF5_CACHE_RD": "no"}).stdout
        (directory / "parallel_file.h5").unlink()
        raw, _, blocked = map(float, re.findall(r"Overall .*: (\S+) MB/s", output))
        return {"raw": raw, "blocked": blocked}

    def read(self, directory: Path, env: dict[str, str], *flags: object) -> list[float]:
        command = [self.built / "read_cache", "--input", directory / "images.h5", *EPOCHS, *flags]
        return [float(rate) for rate in re.findall(r"(\S+) \(MB/sec\)", self.hdf5.on_ranks(*command, env=env).stdout)]

    def plainly(self, work: str, pause: int = 0) -> float:
        """The rate of both ranks at system calls alone, on the node's disk."""
        code = PLAIN_JOB.format(directory=self.local, work=work, pause=pause)
        return float(self.hdf5.on_ranks(*python(code, MPI), env=NATIVE).stdout) / MIB

    def writing(self) -> Iterator[str]:
        node, run = {"FOREBAY_DURABILITY": "node"}, ("forebay", "run", "--cache-dir", self.cache, self.shared, "--")
        figures = self.medians(
            {
                "forebay": lambda: self.write(self.shared, {}),
                "original": lambda: self.write(self.shared, self.original),
                "native": lambda: self.write(self.shared, NATIVE),
                "tier": lambda: {"raw": self.plainly(PLAIN_WRITES, pause=5)},
                "run": lambda: self.write(self.shared, node, under=run),
            }
        )
        yield row("`H5Dwrite`", figures, "forebay raw", {"original raw": 2, "tier raw": 0.8})
        yield row("all the time blocked", figures, "forebay blocked", {"original blocked": 1.5, "native blocked": 1})
        yield row("the same, `node` under `run`", figures, "run blocked", {"original blocked": 3})

    def reading(self) -> Iterator[str]:
        with self.lab.link(UNLIMITED_MBIT):
            for directory in (self.shared, self.local):
                self.hdf5.on_ranks(self.built / "prepare_dataset", "--output", directory / "images.h5", env=NATIVE)
        time.sleep(2.1)
        dropping = ["--drop_pages", "--local_storage", self.cache]

        def epochs(directory: Path, env: dict[str, str], outlives: bool) -> Figures:
            self.forget()
            first, *later = self.read(directory, env, "--epochs", 6)
            figures = {"first": first, "later": statistics.median(later)}
            if outlives:
                figures["second job"] = self.read(directory, env, "--epochs", 1)[0]
                figures["dropped"] = statistics.median(self.read(directory, env, "--epochs", 3, *dropping))
            return figures

        figures = self.medians(
            {
                "forebay": lambda: epochs(self.shared, {}, True),
                "original": lambda: epochs(self.shared, self.original | {"HDF5_CACHE_WR": "no"}, False),
                "native": lambda: epochs(self.shared, NATIVE, False),
                "local": lambda: epochs(self.local, NATIVE, True),
                "pread": lambda: {"later": self.plainly(PLAIN_READS)},
            }
        ) | {"link": self.lab.link_rate() / MIB}
        yield row("first epoch", figures, "forebay first", {"link": 0.9, "original first": 0, "native first": 0})
        yield row("later epochs", figures, "forebay later", {"local later": 0.9, "original later": 0, "pread later": 0})
        yield row("first epoch of a second job", figures, "forebay second job", {"local second job": 0.9})
        yield row("later epochs, page cache dropped", figures, "forebay dropped", {"local dropped": 0.9})

    def overhead(self) -> Iterator[str]:
        def h5py(work: str, directory: Path, env: dict[str, str]) -> Figures:
            code = f"""
        import time
        began, file = time.perf_counter(), h5py.File("{directory}/work.h5", "w"){work}
        file.close()
        print(os.path.getsize("{directory}/work.h5") / (time.perf_counter() - began))
        os.remove("{directory}/work.h5")"""
            return {"rate": float(self.hdf5.run(*python(code), env=env).stdout) / MIB}

        def beside_native(
            name: str, figure: str, measure: Callable[[dict[str, str]], Figures], env: dict[str, str]
        ) -> str:
            figures = self.medians({"forebay": lambda: measure(env), "native": lambda: measure(NATIVE)})
            return row(name, figures, f"forebay {figure}", {f"native {figure}": 0.95})

        quick, off = ("--niter", "1", "--sleep", "0"), {"HDF5_CACHE_WR": "no"}
        memory = user_directory(self.bed.memory / "job")
        yield beside_native("caching off", "blocked", lambda env: self.write(self.shared, env, *quick), off)
        yield beside_native("an origin in memory", "blocked", lambda env: self.write(memory, env, *quick), {})
        small = (*quick, "--dim", "1", "1024", "--nw", "2048")
        yield beside_native("4 KiB writes by ranks", "blocked", lambda env: self.write(self.shared, env, *small), {})
        for name, work in H5PY_WORK.items():
            yield beside_native(name, "rate", functools.partial(h5py, work, self.shared), {})
        yield beside_native(
            "small writes, origin in memory", "rate", functools.partial(h5py, H5PY_WORK["small writes"], memory), {}
        )


def row(work: str, figures: Figures, ours: str, targets: dict[str, float]) -> str:
    """A target of 0 only shows the other figure."""
    known = {name: target for name, target in targets.items() if name in figures}
    if "original" in " ".join(known):
        peer = max(figures[name] for name in known if name.split()[0] in ("original", "native"))
        ratios.record(f"hdf5: {work.replace('`', '')}", ratios.PEER, figures[ours] / peer)
    for limit in (name for name, target in known.items() if 0 < target < 1):
        ratios.record(f"hdf5: {work.replace('`', '')}", ratios.LIMIT, figures[ours] / figures[limit])
    is_met = all(figures[ours] >= target * figures[name] for name, target in known.items())
    cells = [
        work,
        number(figures[ours]),
        ", ".join(f"{name.split()[0]} {number(figures[name])}" for name in known),
        ", ".join(f"{figures[ours] / figures[name]:.2f}" for name in known),
        ", ".join(f"{target:g}" for target in targets.values() if target),
        "NO"
        if not is_met
        else "yes"
        if all(name in known for name in targets if targets[name])
        else "needs --original",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=Path(__file__).parent.parent / "target/release/forebay")
    parser.add_argument("--original", type=Path, help="a directory with Cache VOL's and Async VOL's libraries")
    parser.add_argument("--only", nargs="+", default=[], choices=["writing", "reading", "overhead"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--bursts", type=int, default=4, help="of 512 MiB, 5 s apart")
    bench = Bench(parser.parse_args())
    print(HEADER)
    for rows in (bench.writing, bench.reading, bench.overhead):
        for line in rows() if bench.lab.wants(rows.__name__) else []:
            print(line, flush=True)


if __name__ == "__main__":
    main()
