"""A checkpoint in the server's memory: passed on through the network, and read on the same host."""

from contextlib import ExitStack
from functools import partial

from benchmarks import report, workloads
from benchmarks.bench import Bench
from benchmarks.cases.steps import Steps
from benchmarks.contenders import Contender, Tensorhold, in_memory
from benchmarks.rounds import Medians, Samples, interleave
from benchmarks.targets import Judge

SAVE, LOAD = "save", "load"
_SAVES_TO_WARM_UP = 3
"""Memory is reused once a version has been displaced."""


def _measure(bench: Bench, steps: Steps, kinds: list[type[Contender]], *, timing_saves: bool) -> Medians:
    def turn(contender: Contender) -> Samples:
        if timing_saves:
            yield SAVE, steps.save(contender)
        yield LOAD, steps.load(contender)

    with ExitStack() as stack:
        started = [
            kind(bench.folder / kind.name, stack) for kind in kinds if all(it.met for it in kind.needs)
        ]
        for contender in started:
            for _ in range(_SAVES_TO_WARM_UP if timing_saves else 1):
                steps.save(contender, None if timing_saves else {})
        return interleave({each.label: partial(turn, each) for each in started}, bench.rounds)


def _left_out(kinds: list[type[Contender]]) -> str:
    return "".join(
        f"\n**Left out: {kind.label}.** {it.advice}\n" for kind in kinds for it in kind.needs if not it.met
    )


def run_memory_only(bench: Bench) -> report.Outcome:
    title, redis, flight = "Large in memory only", in_memory.Redis, in_memory.ArrowFlight
    if Tensorhold not in bench.kinds:
        return report.skipped(title, "Tensorhold is not among the contenders.")
    steps = Steps(workloads.large())
    medians = _measure(bench, steps, [in_memory.TensorholdInMemory, redis, flight], timing_saves=True)
    judge = Judge(title, medians)
    return report.Outcome(
        report.figure_table(title, medians, report.rate(steps.size)) + _left_out([redis, flight]),
        [
            judge.against(SAVE, 2, redis.label, redis.label),
            judge.against(LOAD, 2, flight.label, flight.label),
        ],
    )


def run_same_host(bench: Bench) -> report.Outcome:
    title, local = "Large on the same host, placed in memory", in_memory.LocalSafetensors
    if Tensorhold not in bench.kinds:
        return report.skipped(title, "Tensorhold is not among the contenders.")
    steps = Steps(workloads.large())
    medians = _measure(bench, steps, [in_memory.TensorholdSameHost, local], timing_saves=False)
    return report.Outcome(
        report.figure_table(title, medians, report.rate(steps.size)) + _left_out([local]),
        [Judge(title, medians).against(LOAD, 0.85, local.label, "a local file")],
    )
