"""Tensors on a GPU: across the bus, and from the server's part of the card to the caller's."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from benchmarks import needs, report, workloads
from benchmarks.bench import Bench
from benchmarks.contenders import Tensorhold
from benchmarks.rounds import Samples, Turn, interleave, settle, timed
from benchmarks.targets import Judge
from benchmarks.workloads import Tensors

TENSOR_BYTES = 4 << 20
TO_HOST, TO_GPU, PLACED = "to the host", "to the GPU", "same host, fresh on the GPU"
PINNED, SAFETENSORS = "Limit: one pinned copy", "safetensors file, from the page cache"


def _check(loaded: dict[str, Any], expected: str) -> None:
    on_host = {key: torch.from_numpy(array.get()) for key, array in loaded.items()}
    workloads.check(on_host, expected, Tensorhold.label)


def _tensorhold_turn(client: Any, tensors: Tensors, expected: str) -> Turn:
    import cupy

    arrays = {key: cupy.asarray(tensor.numpy()) for key, tensor in tensors.items()}
    blank = cupy.asarray(torch.zeros(TENSOR_BYTES // 4).numpy())
    client.save(arrays, "placed", place="cuda:0", durable=False)

    def turn() -> Samples:
        settle()
        seconds, future = timed(partial(client.async_save, arrays, "passed", durable=False))
        yield TO_HOST, seconds
        future.result()
        for array in arrays.values():
            array[...] = blank
        cupy.cuda.get_current_stream().synchronize()
        settle()
        yield TO_GPU, timed(partial(client.load, "passed", into=arrays))[0]
        _check(arrays, expected)
        settle()
        seconds, loaded = timed(client.load, "placed")
        yield PLACED, seconds
        _check(loaded, expected)

    return turn


def _pinned_turn(size: int) -> Turn:
    import cupy

    from tensorhold.buffers.cuda.buffer import gpu
    from tensorhold.buffers.pages import Pages

    pages, array = Pages(size), cupy.empty(size, "uint8")
    pages.pin(gpu(0).runtime)

    def copy(target: int, source: int) -> None:
        with gpu(0).one() as lane:
            lane.start([(target, source, size)])

    def turn() -> Samples:
        settle()
        yield TO_HOST, timed(copy, pages.address, array.data.ptr)[0]
        yield TO_GPU, timed(copy, array.data.ptr, pages.address)[0]

    return turn


def _safetensors_turn(bench: Bench, tensors: Tensors, expected: str) -> Turn:
    from safetensors.torch import load_file, save_file

    save_file(tensors, path := bench.folder / "peer.safetensors")

    def load() -> Tensors:
        loaded = load_file(path, device="cuda:0")
        torch.cuda.synchronize()
        return loaded

    def turn() -> Samples:
        settle()
        seconds, loaded = timed(load)
        yield PLACED, seconds
        workloads.check({key: tensor.cpu() for key, tensor in loaded.items()}, expected, SAFETENSORS)

    return turn


def run(bench: Bench, count: int = 356) -> report.Outcome:
    """As many bytes as Large has, but random ones, so that nothing is downloaded."""
    import cupy

    title = f"GPU ({cupy.cuda.runtime.getDeviceProperties(0)['name'].decode()})"
    if Tensorhold not in bench.kinds:
        return report.skipped(title, "Tensorhold is not among the contenders.")
    tensors = workloads.uniform(count, TENSOR_BYTES)
    size, expected = workloads.size_of(tensors), workloads.fingerprint(tensors)
    has_peer = torch.cuda.is_available() and needs.package("safetensors").met
    with ExitStack() as stack:
        client = Tensorhold(bench.folder / Tensorhold.name, stack).client
        turns = {Tensorhold.label: _tensorhold_turn(client, tensors, expected), PINNED: _pinned_turn(size)}
        if has_peer:
            turns[SAFETENSORS] = _safetensors_turn(bench, tensors, expected)
        medians = interleave(turns, bench.rounds)
    judge = Judge(title, medians)
    left_out = (
        "" if has_peer else "\n**Left out: safetensors.** It needs that package, and torch with CUDA.\n"
    )
    return report.Outcome(
        report.figure_table(title, medians, report.rate(size)) + left_out,
        [
            *(judge.against(way, 0.85, PINNED, "a pinned copy") for way in (TO_HOST, TO_GPU)),
            judge.against(PLACED, 10, SAFETENSORS, "safetensors to cuda"),
        ],
    )
