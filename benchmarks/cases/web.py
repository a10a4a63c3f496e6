"""How long the web page takes to show the largest things, from a click until all is drawn."""

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np

import tensorhold
from benchmarks import report
from benchmarks.bench import Bench
from benchmarks.browser import Visit, chromium, running_browser
from benchmarks.contenders import Tensorhold
from benchmarks.rounds import Samples, interleave, settle, timed
from benchmarks.servers.tensorhold import TOKEN, serve

TENSORS, VERSIONS = 100_000, 10_000
TITLE = f"The web page, on {VERSIONS:,} versions and on {TENSORS:,} tensors of 256 bytes"
KEY = f"layer.{TENSORS - 1}.weight"


def save_long(client: tensorhold.Client) -> None:
    for step in range(VERSIONS):
        client.save({"w": np.full(64, step, "f4")}, "long", step=step, metrics={"loss": 1 / (step + 1)})


def turn(client: tensorhold.Client, visit: Visit, steps: Iterator[int]) -> Samples:
    """Each has a new version of the many tensors, which the server has not opened for the page yet."""
    rows = np.random.default_rng().random((TENSORS, 64), "f4")
    state = {f"layer.{index}.weight": row for index, row in enumerate(rows)}
    wide = (
        f"name=wide&version={client.save(state, 'wide', step=next(steps), keep=tensorhold.Keep(2)).version}"
    )
    settle()
    views = {
        "names": "",
        "timeline": "name=long",
        "its tensor": f"name=long&version={VERSIONS}&key=w",
        "tree": wide,
        "key search": f"{wide}&contains=r.999",
        "one of the tensors": f"{wide}&key={KEY}",
        "diff": f"{wide}&view=diff",
    }
    for label, address in views.items():
        yield label, timed(visit.open, address)[0]


def measure(url: str, token: str, rounds: int) -> report.Outcome:
    with tensorhold.Client(url, token=token) as client, running_browser() as browser:
        client.save({}, "wide", step=0)
        visit = Visit(browser, url)
        visit.open(f"view=server&token={token}")
        medians = interleave({Tensorhold.label: partial(turn, client, visit, itertools.count(1))}, rounds)
        if visit.faults:
            raise RuntimeError(f"the page failed: {visit.faults}")
    return report.Outcome(report.figure_table(TITLE, medians, report.milliseconds))


def run(bench: Bench) -> report.Outcome:
    if Tensorhold not in bench.kinds or not chromium():
        return report.skipped(TITLE, "this case measures Tensorhold alone, and needs `chromium` on PATH.")
    with serve(bench.folder) as server:
        with tensorhold.Client(server.url, token=TOKEN) as client:
            save_long(client)
        return measure(server.url, TOKEN, bench.rounds)
