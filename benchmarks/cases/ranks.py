"""A job that saves on 2 ranks and restarts on 4, and the other way round."""

from contextlib import ExitStack
from functools import partial

from benchmarks import report
from benchmarks.bench import Bench
from benchmarks.contenders import DcpMinio, Tensorhold, Trainer
from benchmarks.job import Job, Member
from benchmarks.rounds import COPIES_IN_FLIGHT, Samples, interleave, settle, timed
from benchmarks.targets import Judge

TITLE = "Large on several ranks, split by rows"
SIZES = (2, 4)


def turn(label: str, jobs: list[Job]) -> Samples:
    for saver, loader in (jobs, reversed(jobs)):
        for job in jobs:  # both, so that the loader knows what to expect
            job.on_all(Member.change)
        settle()
        yield f"save on {saver.size}", timed(saver.on_all, Member.save, label)[0]
        loader.on_all(Member.erase)
        settle(saver.nbytes // COPIES_IN_FLIGHT)  # only the page cache is fresh
        yield f"first load of {saver.size} on {loader.size}", timed(loader.on_all, Member.load, label)[0]
        loader.on_all(Member.check, label)


def run(bench: Bench) -> report.Outcome:
    with bench.contenders(Trainer) as contenders, ExitStack() as stack:
        if not contenders:
            return report.skipped(TITLE, "this case measures Tensorhold and DCP.")
        jobs = [Job(size, bench.folder, contenders, stack) for size in SIZES]
        medians = interleave(
            {each.label: partial(turn, each.label, jobs) for each in contenders}, bench.rounds
        )
        for job in jobs:
            job.on_all(Member.leave)
    outcome = report.Outcome(report.figure_table(TITLE, medians, report.rate(jobs[0].nbytes)))
    judge = Judge("Ranks", medians)
    for metric in medians.get(Tensorhold.label, ()):
        outcome.targets.append(judge.against(metric, 2, DcpMinio.label, "DCP"))
    return outcome
