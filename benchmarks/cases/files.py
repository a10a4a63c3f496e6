"""Local files against Paddle itself: the dense-tensor codec, and loading a .pdparams.

Both sides are timed in one process, on `$PADDLE_PYTHON` if this Python has no Paddle.
"""

import json
import os
import subprocess
import sys
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import tensorhold
from benchmarks import needs, report
from benchmarks.bench import Bench
from benchmarks.contenders import Tensorhold
from benchmarks.rounds import Medians, Samples, interleave, settle, timed
from benchmarks.targets import Judge
from tensorhold.api import load_dense_tensor_from_memory, save_dense_tensor_to_memory

TITLE = "Local files"
PADDLE = "Paddle"
SMALL, LARGE = 4 << 10, 1 << 30
FIGURES = "figures.json"
SMALL_CALLS = 20_000
STATE_DICTS = {"128 tensors of 4 MiB": (128, 4 << 20), "10,000 tensors of 4 KiB": (10_000, SMALL)}

Actions = dict[str, Callable[[], object]]


def microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:.2f} µs"


def small_turn(actions: Actions) -> Samples:
    for metric, action in actions.items():
        yield metric, timeit.timeit(action, number=SMALL_CALLS) / SMALL_CALLS


def large_turn(actions: Actions, size: int) -> Samples:
    for metric, action in actions.items():
        settle(size)
        yield metric, timed(action)[0]


def codec(size: int, rounds: int) -> Medians:
    """Each side on its own bare type, NumPy's array or Paddle's DenseTensor, and both on a paddle.Tensor."""
    import paddle
    from paddle.base import core

    array = np.random.default_rng(0).random(size // 4, np.float32)
    tensor = paddle.to_tensor(array)
    bare = tensor.get_tensor()
    stream = core.save_dense_tensor_to_memory(bare)
    if not (save_dense_tensor_to_memory(array) == stream == save_dense_tensor_to_memory(tensor)):
        raise RuntimeError("the two codecs write different bytes")

    def paddle_decode() -> object:
        core.load_dense_tensor_from_memory(loaded := core.DenseTensor(), stream)
        return loaded

    actions: dict[str, Actions] = {
        Tensorhold.label: {
            "encode": lambda: save_dense_tensor_to_memory(array),
            "decode": lambda: load_dense_tensor_from_memory(stream, framework="numpy"),
            "encode a paddle.Tensor": lambda: save_dense_tensor_to_memory(tensor),
            "decode to a paddle.Tensor": lambda: load_dense_tensor_from_memory(stream),
        },
        PADDLE: {
            "encode": lambda: core.save_dense_tensor_to_memory(bare),
            "decode": paddle_decode,
            "encode a paddle.Tensor": lambda: core.save_dense_tensor_to_memory(tensor.get_tensor()),
            "decode to a paddle.Tensor": lambda: paddle.Tensor(paddle_decode()),
        },
    }
    turn = small_turn if size == SMALL else partial(large_turn, size=size)
    return interleave({label: partial(turn, its) for label, its in actions.items()}, rounds)


def pdparams(folder: Path, rounds: int) -> Medians:
    """From the page cache, of files that Paddle wrote."""
    import paddle

    paths = {metric: str(folder / f"{count}.pdparams") for metric, (count, _) in STATE_DICTS.items()}
    for metric, (count, size) in STATE_DICTS.items():
        paddle.save({f"layer.{at}.weight": paddle.rand([size // 4]) for at in range(count)}, paths[metric])
    largest = max(count * size for count, size in STATE_DICTS.values())
    turns = {
        label: partial(large_turn, {metric: partial(load, path) for metric, path in paths.items()}, largest)
        for label, load in ((Tensorhold.label, tensorhold.load), (PADDLE, paddle.load))
    }
    return interleave(turns, rounds)


def measure(folder: str, rounds: str) -> None:
    figures = [codec(SMALL, int(rounds)), codec(LARGE, int(rounds)), pdparams(Path(folder), int(rounds))]
    Path(folder, FIGURES).write_text(json.dumps(figures))


def run(bench: Bench) -> report.Outcome:
    python = sys.executable if needs.package("paddle").met else os.environ.get("PADDLE_PYTHON", "")
    if Tensorhold not in bench.kinds or not os.path.exists(python):
        return report.skipped(TITLE, "this case needs Tensorhold, and Paddle, which needs Python 3.13.")
    script = f"import sys, {__name__} as case; case.measure(*sys.argv[1:])"
    subprocess.run([python, "-c", script, bench.folder, str(bench.rounds)], check=True)
    small, large, loads = json.loads((bench.folder / FIGURES).read_text())
    results = [
        ("Dense codec, 4 KiB", small, microseconds, 1),
        ("Dense codec, 1 GiB", large, report.rate(LARGE), 2),
        ("Loading a .pdparams", loads, report.milliseconds, 1),
    ]
    tables = [report.figure_table(title, medians, unit) for title, medians, unit, _ in results]
    targets = [
        Judge(title, medians).against(metric, factor, PADDLE, PADDLE)
        for title, medians, _, factor in results
        for metric in medians[PADDLE]
    ]
    return report.Outcome("\n".join(tables), targets)
