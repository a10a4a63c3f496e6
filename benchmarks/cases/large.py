"""A model with its optimizer's state: what counts is bytes per second."""

from functools import partial

from benchmarks import files, limits, report, workloads
from benchmarks.bench import Bench
from benchmarks.cases.steps import Steps
from benchmarks.contenders import Contender, Tensorhold
from benchmarks.rounds import Samples, Turn, interleave
from benchmarks.targets import Judge, either

SAVE, COLD, WARM, INTO = "durable save", "cold load", "warm load", "warm load into existing tensors"


def turn(contender: Contender, steps: Steps) -> Samples:
    yield SAVE, steps.save(contender)
    files.evict(contender.folder)
    yield COLD, steps.load(contender)
    yield WARM, steps.load(contender)
    yield INTO, steps.load_into(contender)


def run(bench: Bench) -> report.Outcome:
    steps = Steps(workloads.large())
    with bench.contenders() as contenders:
        turns: dict[str, Turn] = {each.label: partial(turn, each, steps) for each in contenders}
        turns[limits.DISK] = limits.disk_turn(bench.folder, steps.size, SAVE)
        turns[limits.SOCKET] = partial(limits.socket_turn, steps.size, INTO)
        medians = interleave(turns, bench.rounds)
    title = f"Large: GPT-2 with Adam's moments, {len(steps.tensors)} tensors, {steps.size / 1e9:.2f} GB"
    outcome = report.Outcome(report.figure_table(title, medians, report.rate(steps.size)))
    if Tensorhold.label in medians:
        judge = Judge("Large", medians)
        outcome.targets.extend(
            [
                either(judge.against_best_peer(SAVE, 2), judge.against(SAVE, 0.9, limits.DISK, "the disk")),
                judge.against_best_peer(COLD, 2),
                judge.against_best_peer(WARM, 2),
                judge.against_best_peer(INTO, 3),
            ]
        )
    return outcome
