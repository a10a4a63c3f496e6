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
from benchmarks.rounds import Samples, interleave, settle
from benchmarks.servers import minio, postgres
from benchmarks.servers import tensorhold as server
from benchmarks.targets import Judge, at_most

SAVE, LOAD, INTO = "durable save", "load", "load into existing tensors"
SCAN = "scan"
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


def cost_turn(contender: ClusterServer, steps: Steps) -> Samples:
    """The server's CPU time, from which a cluster is sized."""
    actions = {SAVE: partial(steps.save, contender), SCAN: settle, LOAD: partial(steps.load, contender)}
    settle()
    for metric, action in actions.items():
        before = cpu_seconds(contender.server.pid)
        action()
        yield metric, cpu_seconds(contender.server.pid) - before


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
        turns = {each.label: partial(turn, each, steps) for each in (ours, peer)}
        medians = interleave(turns | {cost: partial(cost_turn, ours, steps)}, bench.rounds)
        peak = Path(f"/proc/{ours.server.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    judge = Judge("Cluster", medians)
    targets = [judge.against(metric, 1, peer.label, "DCP") for metric in (SAVE, LOAD, INTO)]
    targets.append(at_most("Cluster, the server's memory", int(peak) * 1024, 400e6, report.megabytes))
    return report.Outcome(report.figure_table(title, medians, report.rate(steps.size)), targets)
