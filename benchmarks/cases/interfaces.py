"""Checkpoints of several shapes, through each way into the store."""

import os
import subprocess
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks import report, workloads
from benchmarks.bench import Bench
from benchmarks.cases import curl
from benchmarks.cases.over_grpc import OverGrpc
from benchmarks.cases.steps import Steps
from benchmarks.contenders import Contender, SafetensorsFiles, Tensorhold
from benchmarks.contenders.tensorhold import NAME
from benchmarks.rounds import Samples, interleave, settle, timed
from benchmarks.servers import tensorhold as server
from benchmarks.servers.process import HOST
from benchmarks.shapes import SHAPES

TITLE = "Other shapes, through each interface: durable save, and warm load"


class OverTls(Tensorhold):
    def start(self, stack: ExitStack) -> None:
        import trustme

        import tensorhold

        authority, ca, certificate = trustme.CA(), self.folder / "ca.pem", self.folder / "server.pem"
        self.folder.mkdir()
        authority.cert_pem.write_to_path(ca)
        authority.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(certificate)
        tls = dict.fromkeys(["TENSORHOLD_TLS_CERT", "TENSORHOLD_TLS_KEY"], str(certificate))
        started = stack.enter_context(server.serve(self.folder, ca=ca, **tls))
        self.client = tensorhold.Client(f"https://{HOST}:{started.port}", token=server.TOKEN, ca=ca)


def python_turn(contender: Contender, steps: Steps, shape: str) -> Samples:
    yield f"{shape}: save", steps.save(contender)
    contender.load()  # a save leaves the page cache cold
    yield f"{shape}: load", steps.load_into(contender)


def file_turn(
    push: list, pull: list, file: Path, settings: dict[str, str], steps: Steps, shape: str
) -> Samples:
    from safetensors.torch import load_file, save_file

    run = partial(subprocess.run, check=True, env=os.environ | settings)
    workloads.change(steps.tensors)
    save_file({key: tensor.contiguous() for key, tensor in steps.tensors.items()}, file)
    settle()
    yield f"{shape}: save", timed(run, push)[0]
    run(pull)
    file.unlink()
    settle(steps.size)
    yield f"{shape}: load", timed(run, pull)[0]
    workloads.check(load_file(file), workloads.fingerprint(steps.tensors), str(pull[0]))


def run(bench: Bench) -> report.Outcome:
    if Tensorhold not in bench.kinds:
        return report.skipped(TITLE, "this case is about Tensorhold.")
    figures: dict[str, dict[str, float]] = {}
    kinds = {"Python, HTTP": Tensorhold, "Python, HTTPS": OverTls, "Python, gRPC": OverGrpc}
    kinds |= {SafetensorsFiles.label: SafetensorsFiles} if SafetensorsFiles in bench.kinds else {}
    with ExitStack() as stack:
        clients = {label: kind(bench.folder / kind.__name__, stack) for label, kind in kinds.items()}
        plain, file = clients["Python, HTTP"], bench.folder / "file.safetensors"
        settings = {"TENSORHOLD_URL": plain.server.url, "TENSORHOLD_TOKEN": server.TOKEN}
        by_curl = [*curl.CURL, *plain.curl_arguments()]
        commands = {
            "curl": ([*by_curl, "-T", file, "-o", os.devnull], [*by_curl, "-o", file]),
            "The command line": (
                [server.PROGRAM, "push", "-q", file, NAME],
                [server.PROGRAM, "pull", "-q", NAME, file],
            ),
        }
        for shape, make in SHAPES.items():
            steps = Steps(make())
            turns = {label: partial(python_turn, each, steps, shape) for label, each in clients.items()}
            turns |= {
                it: partial(file_turn, *pair, file, settings, steps, shape) for it, pair in commands.items()
            }
            for label, times in interleave(turns, min(bench.rounds, 3)).items():
                figures.setdefault(label, {}).update({step: it / steps.size for step, it in times.items()})
    return report.Outcome(report.figure_table(TITLE, figures, report.rate(1)))
