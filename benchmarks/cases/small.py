"""One 4 KiB tensor: what counts is latency."""

from functools import partial

from benchmarks import limits, report, workloads
from benchmarks.bench import Bench
from benchmarks.cases.steps import Steps
from benchmarks.contenders import Contender, Tensorhold
from benchmarks.rounds import Samples, Turn, interleave, settle
from benchmarks.targets import at_most

# How many fsyncs Tensorhold's server waits for, one after another, in a small save.
FSYNCS_PER_SAVE = 8

SAVE_BOUND = 0.003
LOAD_BOUND = 0.002
REPEATS = 60  # in each round
SAVE, LOAD = "durable save", "load"


def turn(contender: Contender, steps: Steps) -> Samples:
    settle()
    for _ in range(REPEATS):
        yield SAVE, steps.save(contender)
        yield LOAD, steps.load(contender)


def run(bench: Bench) -> report.Outcome:
    steps = Steps(workloads.uniform(1), settled=False)
    with bench.contenders() as contenders:
        turns: dict[str, Turn] = {each.label: partial(turn, each, steps) for each in contenders}
        turns[limits.FSYNC] = partial(limits.fsync_turn, bench.folder, REPEATS, SAVE)
        medians = interleave(turns, bench.rounds)
    title = f"One 4 KiB tensor, {REPEATS * bench.rounds} times"
    outcome = report.Outcome(report.figure_table(title, medians, report.milliseconds))
    if ours := medians.get(Tensorhold.label):
        unit = report.milliseconds
        save_bound = SAVE_BOUND + FSYNCS_PER_SAVE * medians[limits.FSYNC][SAVE]
        why = f" ({unit(SAVE_BOUND)} and {FSYNCS_PER_SAVE} fsyncs)"
        outcome.targets.append(at_most(f"One 4 KiB tensor, {SAVE}", ours[SAVE], save_bound, unit, why))
        outcome.targets.append(at_most(f"One 4 KiB tensor, {LOAD}", ours[LOAD], LOAD_BOUND, unit))
    return outcome
