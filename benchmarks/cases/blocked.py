"""Saves in the background: what counts is for how long the trainer stands still."""

from functools import partial

import torch

from benchmarks import report, workloads
from benchmarks.bench import Bench
from benchmarks.cases import many
from benchmarks.cases.steps import Steps
from benchmarks.contenders import DcpMinio, Tensorhold, Trainer
from benchmarks.rounds import Medians, Samples, Turn, interleave, settle, timed
from benchmarks.targets import Judge, at_most
from benchmarks.workloads import Tensors

TITLE = "`async_save`, time blocked"
COPY = "Limit: one plain copy into touched memory"
LARGE, MANY = "Large", "Many"


def turn(contender: Trainer, steps: Steps, metric: str) -> Samples:
    yield metric, steps.async_save(contender)


def copy_turn(tensors: Tensors, copies: list[torch.Tensor], metric: str) -> Samples:
    settle()
    yield metric, timed(torch._foreach_copy_, copies, list(tensors.values()))[0]


def measure(bench: Bench, contenders: list[Trainer], metric: str, tensors: Tensors) -> Medians:
    steps = Steps(tensors)
    turns: dict[str, Turn] = {each.label: partial(turn, each, steps, metric) for each in contenders}
    turns[COPY] = partial(copy_turn, tensors, [tensor.clone() for tensor in tensors.values()], metric)
    return interleave(turns, bench.rounds)


def run(bench: Bench) -> report.Outcome:
    with bench.contenders(Trainer) as contenders:
        on_many = measure(bench, contenders, MANY, workloads.uniform(many.COUNT))
        on_large = measure(bench, contenders, LARGE, workloads.large())
    medians = {label: row | on_many[label] for label, row in on_large.items()}
    outcome = report.Outcome(report.figure_table(TITLE, medians, report.milliseconds))
    if ours := medians.get(Tensorhold.label):
        copies = ours[LARGE] / medians[COPY][LARGE]
        outcome.targets.append(at_most(f"{TITLE}, {LARGE}", copies, 1.25, "{:.2f}x one plain copy".format))
        outcome.targets.append(Judge(TITLE, medians).against(MANY, 10, DcpMinio.label, "DCP"))
    return outcome
