"""Statistics and diffs: their rate on one core, what they cost a transfer, and their time on many tensors."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from benchmarks import machine, report, workloads
from benchmarks.bench import Bench
from benchmarks.cases.steps import Steps
from benchmarks.contenders import Tensorhold
from benchmarks.rounds import Samples, interleave, settle, timed
from benchmarks.servers.tensorhold import await_idle
from benchmarks.workloads import Tensors

NAME = "inspected"
TENSORS, TENSOR_BYTES = 32, 16 << 20
SCAN = "scan"
SCAN_RATE = 1e9
MANY = 100_000
_ALONE = "this case measures Tensorhold alone."


def _weights(dtype: torch.dtype) -> Tensors:
    return {str(at): (torch.randn(TENSOR_BYTES // dtype.itemsize) / 50).to(dtype) for at in range(TENSORS)}


def _check(found: list, tensors: Tensors) -> None:
    last = next(reversed(tensors.values())).double()
    if len(found) != len(tensors) or abs(found[-1].norm / last.norm().item() - 1) > 1e-9:
        raise RuntimeError("the statistics are not those of what was saved")


def run_scan(bench: Bench) -> report.Outcome:
    title = "Statistics and diffs, by the server's CPU time"
    if Tensorhold not in bench.kinds:
        return report.skipped(title, _ALONE)
    with bench.contenders(Tensorhold) as (contender,):
        client, steps = contender.client, itertools.count()  # with steps, no deletion adds to the cost

        def cost(action: Callable[[], object]) -> float:
            before = machine.cpu_seconds(contender.server.pid)
            action()
            return machine.cpu_seconds(contender.server.pid) - before

        def turn(name: str, tensors: Tensors) -> Samples:
            workloads.change(tensors)
            client.save(tensors, name, step=next(steps))
            # The scan starts by itself, and reads, verifies, looks for NaN and takes the statistics.
            yield SCAN, cost(lambda: (await_idle(contender.server), _check(client.stats(name), tensors)))
            yield "histograms", cost(partial(client.stats, name, bins=64))
            yield "diff", cost(partial(client.diff, name))

        turns = {}
        for name in ("float32", "bfloat16"):
            client.save(tensors := _weights(getattr(torch, name)), name, step=next(steps))
            settle()
            turns[name] = partial(turn, name, tensors)
        medians = interleave(turns, bench.rounds)
    rate = report.rate(size := TENSORS * TENSOR_BYTES)
    targets = [
        report.Target(f"Scan, {name}", "1 GB/s a core", rate(row[SCAN]), size / row[SCAN] >= SCAN_RATE)
        for name, row in medians.items()
    ]
    return report.Outcome(report.figure_table(title, medians, rate), targets)


@contextlib.contextmanager
def _repeating(action: Callable[[], object]) -> Iterator[None]:
    enough = threading.Event()

    def repeat() -> None:
        while not enough.is_set():
            action()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(repeat)
        try:
            yield
        finally:
            enough.set()
    running.result()


def run_yielding(bench: Bench) -> report.Outcome:
    title = "Transfers beside the scan and beside histograms"
    if Tensorhold not in bench.kinds:
        return report.skipped(title, _ALONE)
    steps, other = Steps(_weights(torch.float32), settled=False), _weights(torch.float32)
    bins = itertools.count(10)  # or the answer would be a kept one
    with bench.contenders(Tensorhold) as (contender,):
        client = contender.client

        def turn(beside: Callable[[], contextlib.AbstractContextManager]) -> Samples:
            for metric, step in (("durable save", steps.save), ("load", steps.load_into)):
                settle()
                with beside():
                    yield metric, step(contender)

        def unscanned() -> contextlib.AbstractContextManager:
            for at in range(2):  # more than is scanned while a step gets ready
                workloads.change(other)
                client.save(other, f"{NAME}/{at}")
            return contextlib.nullcontext()

        client.save(other, NAME)
        busy = partial(_repeating, lambda: client.stats(NAME, bins=next(bins)))
        besides = {"Alone": contextlib.nullcontext, "Beside the scan": unscanned, "Beside histograms": busy}
        medians = interleave({label: partial(turn, it) for label, it in besides.items()}, bench.rounds)
    return report.Outcome(report.figure_table(title, medians, report.rate(steps.size)))


def run_many(bench: Bench) -> report.Outcome:
    title = f"Statistics and diffs of {MANY:,} tensors of 4 KiB"
    if Tensorhold not in bench.kinds:
        return report.skipped(title, _ALONE)
    from tensorhold.model.inspection import DiffAsk, StatsAsk, finished
    from tensorhold.model.versions import Ref

    tensors, ref = workloads.uniform(MANY), Ref(NAME)
    with bench.contenders(Tensorhold) as (contender,):
        client, service = contender.client, contender.client.service()

        def turn() -> Samples:
            workloads.change(tensors)
            client.save(tensors, NAME)
            settle()
            for label, call, refs, ask in (
                ("statistics", service.stats, [ref], StatsAsk),
                ("diff", service.diff, [ref, ref], DiffAsk),
            ):
                yield f"{label}: first 100", timed(finished, call, refs, ask(limit=100))[0]
                yield f"{label}: next 100", timed(finished, call, refs, ask(after=100, limit=100))[0]
            seconds, found = timed(client.stats, NAME)
            _check(found, tensors)
            yield "statistics: all", seconds
            yield "diff: all", timed(client.diff, NAME)[0]

        client.save(tensors, NAME)
        medians = interleave({contender.label: turn}, bench.rounds)
    return report.Outcome(report.figure_table(title, medians, report.milliseconds))
