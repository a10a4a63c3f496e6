"""Large over gRPC, against what grpcio itself can carry."""

import sys
from contextlib import ExitStack
from functools import partial

import grpc

from benchmarks import limits, report, workloads
from benchmarks.bench import Bench
from benchmarks.cases.steps import Steps
from benchmarks.contenders import Tensorhold
from benchmarks.rounds import Samples, interleave, settle, timed
from benchmarks.servers import tensorhold as server
from benchmarks.servers.bare_grpc import MESSAGE
from benchmarks.servers.process import HOST, free_port, running
from benchmarks.targets import Judge, either

TITLE = "Large over gRPC"
SAVE, INTO = "durable save", "warm load into existing tensors"
BARE = "Limit: a bare grpcio stream"


class OverGrpc(Tensorhold):
    def start(self, stack: ExitStack) -> None:
        import tensorhold

        stack.enter_context(server.serve(self.folder, port := free_port()))
        self.client = tensorhold.Client(f"grpc://{HOST}:{port}", token=server.TOKEN)


def turn(contender: OverGrpc, steps: Steps) -> Samples:
    yield SAVE, steps.save(contender)
    contender.load_into(steps.tensors)  # a save leaves the page cache cold
    yield INTO, steps.load_into(contender)


def bare_turn(channel: grpc.Channel, size: int) -> Samples:
    count = size // len(MESSAGE)
    up, down = channel.stream_unary("/Bare/Up"), channel.unary_stream("/Bare/Down")
    settle()
    seconds, received = timed(up, iter([MESSAGE] * count))
    yield SAVE, seconds * size / int(received)
    seconds, received = timed(lambda: sum(map(len, down(b"%d" % count))))
    yield INTO, seconds * size / received


def run(bench: Bench) -> report.Outcome:
    if Tensorhold not in bench.kinds:
        return report.skipped(TITLE, "this case measures Tensorhold alone.")
    steps, port = Steps(workloads.large(), allocating=False), free_port()
    with ExitStack() as stack:
        command = [sys.executable, "-m", "benchmarks.servers.bare_grpc", str(port)]
        stack.enter_context(running(command, bench.folder / "bare", port, None, {}))
        options = [("grpc.enable_http_proxy", 0), ("SingleThreadedUnaryStream", 1)]
        channel = stack.enter_context(grpc.insecure_channel(f"{HOST}:{port}", options))
        turns = {
            Tensorhold.label: partial(turn, OverGrpc(bench.folder / "grpc", stack), steps),
            BARE: partial(bare_turn, channel, steps.size),
            limits.DISK: limits.disk_turn(bench.folder, steps.size, SAVE),
        }
        medians = interleave(turns, bench.rounds)
    judge = Judge(TITLE, medians)
    return report.Outcome(
        report.figure_table(TITLE, medians, report.rate(steps.size)),
        [
            either(
                judge.against(SAVE, 0.8, BARE, "grpcio"), judge.against(SAVE, 0.8, limits.DISK, "the disk")
            ),
            judge.against(INTO, 0.8, BARE, "grpcio"),
        ],
    )
