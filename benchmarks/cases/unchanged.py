"""A checkpoint of which nearly all is frozen: what counts is the time and the disk that are spared."""

import random
import statistics

from benchmarks import files, report, workloads
from benchmarks.bench import Bench
from benchmarks.cases.steps import Steps
from benchmarks.contenders import Tensorhold
from benchmarks.rounds import Samples, interleave
from benchmarks.targets import at_most
from benchmarks.workloads import Tensors

TITLE = "Large with 99% of the bytes unchanged"
FULL, PARTIAL = "full save", "save with 1% changed"
SPEED_UP = 8
DISK_BOUND = 0.03


def one_percent(tensors: Tensors) -> Tensors:
    """Whole tensors from all over the checkpoint."""
    chosen, room = {}, workloads.size_of(tensors) // 100
    for key in random.Random(0).sample(list(tensors), len(tensors)):
        if tensors[key].nbytes <= room:
            chosen[key] = tensors[key]
            room -= tensors[key].nbytes
    return chosen


def run(bench: Bench) -> report.Outcome:
    if Tensorhold not in bench.kinds:
        return report.skipped(TITLE, "this case measures Tensorhold alone.")
    steps, growths = Steps(workloads.large(), allocating=False), []
    changing = one_percent(steps.tensors)
    with bench.contenders(Tensorhold) as (contender,):

        def turn() -> Samples:
            yield FULL, steps.save(contender)
            before = files.disk_use(contender.folder)
            yield PARTIAL, steps.save(contender, changing)
            # File by file, so that the collection of older versions cannot hide any growth.
            after = files.disk_use(contender.folder)
            growths.append(sum(max(size - before.get(path, 0), 0) for path, size in after.items()))

        medians = interleave({contender.label: turn}, bench.rounds)
        steps.load_into(contender)
    ratio = medians[contender.label][FULL] / medians[contender.label][PARTIAL]
    growth = statistics.median(growths[1:]) / steps.size
    return report.Outcome(
        report.figure_table(TITLE, medians, report.milliseconds),
        [
            report.Target(f"{TITLE}, time", f"{SPEED_UP}x a {FULL}", f"{ratio:.2f}x", ratio >= SPEED_UP),
            at_most(f"{TITLE}, more disk", growth, DISK_BOUND, "{:.2%}".format),
        ],
    )
