"""An MPI program for ADIOS2's own Python: for each config given, write CONFIG.bp through the io named "io"."""

import json
import sys

import numpy
from adios2 import bindings  # type: ignore[import-not-found]
from mpi4py import MPI  # type: ignore[import-not-found]

WORLD = MPI.COMM_WORLD
VALUES = 64


def write(config: str) -> None:
    adios = bindings.ADIOS(config, WORLD)
    io = adios.DeclareIO("io")
    data = numpy.ones(VALUES)
    variable = io.DefineVariable("v", data, [VALUES * WORLD.size], [VALUES * WORLD.rank], [VALUES], True)
    engine = io.Open(f"{config}.bp", bindings.Mode.Write)
    engine.BeginStep()
    engine.Put(variable, data)
    engine.EndStep()
    engine.Close()


for path in sys.argv[1:]:
    try:
        write(path)
        error = None
    except (ValueError, IndexError, RuntimeError) as exception:
        error = str(exception)
    if WORLD.rank == 0:
        print("RESULT", json.dumps(error), flush=True)
