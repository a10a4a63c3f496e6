"""Large through a server of a cluster, against DCP straight to the same MinIO; and what a server costs."""

import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks import needs, report, workloads
from benchmarks.bench import Bench
from benchmarks.cases.steps import Steps
from benchmarks.contenders import Contender, DcpMinio, Tensorhold
from benchmarks.machine import cpu_seconds
from benchmarks.rounds import Samples, interleave, settle, timed
from benchmarks.servers import minio, postgres
from benchmarks.servers import tensorhold as server
from benchmarks.targets import Judge, at_most

SAVE, LOAD, INTO = "durable save", "load", "load into existing tensors"
SCAN, _CPU = "scan and statistics", "CPU, "
_NEEDS = (postgres.NEED, needs.package("obstore"), needs.package("psycopg"))


class ClusterServer(Tensorhold):
    """The AWS_* variables of the MinIO that is running say where its bucket is."""

    def start(self, stack: ExitStack) -> None:
        import tensorhold

        database = stack.enter_context(postgres.serve(self.folder.parent.parent))
        settings = {name: os.environ[name] for name in (*minio.CLIENT_SETTINGS, "AWS_ENDPOINT_URL")}
        settings |= {"TENSORHOLD_STORAGE": f"s3://{minio.BUCKET}/store", "TENSORHOLD_CATALOG": database.url()}
        self.server = stack.enter_context(server.serve(self.folder, **settings))
        self.client = tensorhold.Client(self.server.url, token=server.TOKEN)


def turn(contender: Contender, steps: Steps) -> Samples:
    yield SAVE, steps.save(contender)
    yield LOAD, steps.load(contender)
    yield INTO, steps.load_into(contender)


def costed_turn(contender: ClusterServer, steps: Steps) -> Samples:
    """Also gives the server's CPU time for each step, from which a cluster is sized."""
    settle()
    used = cpu_seconds(contender.server.pid)

    def spent() -> float:
        nonlocal used
        before, used = used, cpu_seconds(contender.server.pid)
        return used - before

    def await_scan() -> None:
        settle()
        server.await_idle(contender.server)  # a brief rest may only be a wait for S3

    for metric, seconds in turn(contender, steps):
        yield metric, seconds
        yield f"{_CPU}{metric}", spent()
        if metric == SAVE:
            yield SCAN, timed(await_scan)[0]
            yield f"{_CPU}{SCAN}", spent()


def run(bench: Bench) -> report.Outcome:
    title = "Cluster: Large through one server on MinIO and PostgreSQL"
    if missing := [need.advice for need in _NEEDS if not need.met]:
        return report.skipped(title, " ".join(missing))
    if not {Tensorhold, DcpMinio} <= set(bench.kinds):
        return report.skipped(title, "it needs the contenders `tensorhold` and `dcp`.")
    steps, cost = Steps(workloads.large()), "Tensorhold, for each second of the server's CPU"
    with ExitStack() as stack:
        peer = DcpMinio(bench.folder / "minio", stack)
        ours = ClusterServer(bench.folder / "server", stack)
        turns = {ours.label: partial(costed_turn, ours, steps), peer.label: partial(turn, peer, steps)}
        medians = interleave(turns, bench.rounds)
        peak = Path(f"/proc/{ours.server.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    costs = [metric for metric in medians[ours.label] if metric.startswith(_CPU)]
    medians[cost] = {metric.removeprefix(_CPU): medians[ours.label].pop(metric) for metric in costs}
    judge = Judge("Cluster", medians)
    targets = [judge.against(metric, 1, peer.label, "DCP") for metric in (SAVE, LOAD, INTO)]
    targets.append(at_most("Cluster, the server's memory", int(peak) * 1024, 400e6, report.megabytes))
    return report.Outcome(report.figure_table(title, medians, report.rate(steps.size)), targets)
