"""Saves in the background: what counts is for how long the trainer stands still."""

from functools import partial

import numpy as np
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
    """The faster of torch's copy, on its threads, and NumPy's."""
    sources = list(tensors.values())
    arrays = [[tensor.numpy() for tensor in side] for side in (copies, sources)]
    settle()
    yield (
        metric,
        min(timed(torch._foreach_copy_, copies, sources)[0], timed(list, map(np.copyto, *arrays))[0]),
    )


def measure(bench: Bench, contenders: list[Trainer], metric: str, tensors: Tensors) -> Medians:
    steps = Steps(tensors, allocating=False)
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
