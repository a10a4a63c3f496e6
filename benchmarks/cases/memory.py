"""Tensorhold's peak memory, which must not grow with the checkpoint."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks import machine, report, workloads
from benchmarks.bench import Bench
from benchmarks.contenders import Tensorhold
from benchmarks.rounds import T
from benchmarks.targets import at_most
from benchmarks.workloads import Tensors

SERVER_BOUND = 400e6
CLIENT_BOUND = 150e6
SERVER = "server"


def run(bench: Bench) -> report.Outcome:
    builders = {"Large": workloads.large, "100,000 tensors of 4 KiB": partial(workloads.uniform, 100_000)}
    return _run(bench, builders, load_fresh=True)


def run_huge(bench: Bench) -> report.Outcome:
    return _run(bench, {"15 GB": partial(workloads.uniform, 150, 100_000_000)}, load_fresh=False)


def _run(bench: Bench, builders: dict[str, Callable[[], Tensors]], *, load_fresh: bool) -> report.Outcome:
    title = "Peak memory: the server's whole, and the client's beyond its tensors"
    if Tensorhold not in bench.kinds:
        return report.skipped(title, "this case measures Tensorhold alone.")
    peaks = {}
    for index, (label, build) in enumerate(builders.items()):
        # A fresh process, whose heap has no free room for the client to hide in.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peaks[label] = pool.submit(_measure, bench.folder / str(index), build, load_fresh).result()
    outcome = report.Outcome(report.figure_table(title, peaks, report.megabytes))
    for label, row in peaks.items():
        client = max(peak for column, peak in row.items() if column != SERVER)
        for side, peak, bound in ((SERVER, row[SERVER], SERVER_BOUND), ("client", client, CLIENT_BOUND)):
            outcome.targets.append(at_most(f"Memory, {label}, {side}", peak, bound, report.megabytes))
    return outcome


def _measure(folder: Path, build: Callable[[], Tensors], load_fresh: bool) -> dict[str, float]:
    """The client's figures include importing Tensorhold, and whatever an earlier step left resident."""
    tensors = build()
    expected = workloads.fingerprint(tensors)
    # A copy shows what fresh tensors cost, with torch's objects. It is kept, so that none of it is reused.
    before_copy = machine.memory_use("VmRSS")
    _copy = {key: tensor.clone() for key, tensor in tensors.items()} if load_fresh else None
    baseline = machine.memory_use("VmRSS")
    footprint = baseline - before_copy
    peaks: dict[str, float] = {}
    with ExitStack() as stack:
        contender = Tensorhold(folder, stack)
        peaks["client, save"] = _peak(contender.save, tensors)[0] - baseline
        workloads.erase(tensors)
        peaks["client, load into"] = _peak(contender.load_into, tensors)[0] - baseline
        workloads.check(tensors, expected, contender.label)
        if load_fresh:
            peak, loaded = _peak(contender.load)
            workloads.check(loaded, expected, contender.label)
            peaks["client, load"] = peak - baseline - footprint
        peaks[SERVER] = machine.memory_use("VmHWM", contender.server.pid)
    return peaks


def _peak(action: Callable[..., T], *args: object) -> tuple[int, T]:
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    result = action(*args)
    return machine.memory_use("VmHWM"), result
