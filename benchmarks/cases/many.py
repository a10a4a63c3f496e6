"""Many small tensors: what counts is the cost of each tensor."""

from functools import partial

from benchmarks import report, workloads
from benchmarks.bench import Bench
from benchmarks.cases.steps import Steps
from benchmarks.contenders import Contender, Tensorhold
from benchmarks.rounds import Samples, interleave
from benchmarks.targets import Judge

COUNT = 10_000
SAVE, LOAD = "durable save", "warm load"


def turn(contender: Contender, steps: Steps) -> Samples:
    yield SAVE, steps.save(contender)
    steps.load(contender)  # a save may bypass the page cache, so this fills it
    yield LOAD, steps.load(contender)


def run(bench: Bench) -> report.Outcome:
    steps = Steps(workloads.uniform(COUNT))
    with bench.contenders() as contenders:
        medians = interleave({each.label: partial(turn, each, steps) for each in contenders}, bench.rounds)
    title = f"Many: {COUNT:,} tensors of 4 KiB"
    outcome = report.Outcome(report.figure_table(title, medians, report.milliseconds))
    if Tensorhold.label in medians:
        judge = Judge("Many", medians)
        outcome.targets.extend([judge.against_best_peer(SAVE, 4), judge.against_best_peer(LOAD, 1.5)])
    return outcome
