"""How long Tensorhold takes to import, and its server to start."""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks import report
from benchmarks.bench import Bench
from benchmarks.contenders import Tensorhold
from benchmarks.rounds import Samples, interleave, timed
from benchmarks.servers.tensorhold import serve
from benchmarks.targets import at_most

TITLE = "Start-up"
IMPORT, CLIENT, SERVER = "import beyond NumPy", "import and first use of Client", "server start"
BOUNDS = {IMPORT: 0.1, CLIENT: 0.1, SERVER: 2.0}

# A lazy import only moves its cost, so the first use of `Client` is held to the same bound.
IMPORTER = """
import numpy, time
start = time.perf_counter()
import tensorhold
imported = time.perf_counter()
tensorhold.Client
print(imported - start, time.perf_counter() - start)
"""


def turn(folder: Path) -> Samples:
    # An installed package has its bytecode. The round that warms up writes it, whatever the environment says.
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder / "code")}
    output = subprocess.check_output([sys.executable, "-c", IMPORTER], text=True, env=environment)
    yield from zip((IMPORT, CLIENT), map(float, output.split()), strict=True)
    with ExitStack() as stack:
        empty = Path(tempfile.mkdtemp(dir=folder))
        seconds, _ = timed(stack.enter_context, serve(empty))
    yield SERVER, seconds


def run(bench: Bench) -> report.Outcome:
    if Tensorhold not in bench.kinds:
        return report.skipped(TITLE, "this case measures Tensorhold alone.")
    medians = interleave({Tensorhold.label: partial(turn, bench.folder)}, bench.rounds)
    targets = [
        at_most(f"{TITLE}, {metric}", seconds, BOUNDS[metric], report.milliseconds)
        for metric, seconds in medians[Tensorhold.label].items()
    ]
    return report.Outcome(report.figure_table(TITLE, medians, report.milliseconds), targets)
