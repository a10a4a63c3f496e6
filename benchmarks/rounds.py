"""Timing, in rounds that interleave the contenders so that all meet the same noise."""

import gc
import mmap
import os
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

T = TypeVar("T")

Samples = Iterator[tuple[str, float]]  # (metric, seconds)
Turn = Callable[[], Samples]  # one contender's share of one round
Medians = dict[str, dict[str, float]]  # label -> metric -> seconds

# The hungriest contender holds a payload three times: page cache, download and tensors.
COPIES_IN_FLIGHT = 3

# Waits for what a server still does after it has answered, which must not run on another's clock.
BACKGROUND_WORK: list[Callable[[], None]] = []


def timed(action: Callable[..., T], *args: object) -> tuple[float, T]:
    start = time.perf_counter()
    result = action(*args)
    return time.perf_counter() - start, result


def settle(payload: int = 0) -> None:
    """Give the next timed step the same start, whatever ran before it."""
    for wait in BACKGROUND_WORK:
        wait()
    gc.collect()
    os.sync()  # or the next fsync pays for what another left dirty
    if payload:
        # A hypervisor takes back memory that lies free, and its next touch is many times slower. Touching
        # and freeing some now spares a contender from depending on what the one before it freed.
        with mmap.mmap(-1, COPIES_IN_FLIGHT * payload, mmap.MAP_PRIVATE) as memory:
            memory.madvise(mmap.MADV_HUGEPAGE)
            memory[:: mmap.PAGESIZE] = bytes(len(range(0, len(memory), mmap.PAGESIZE)))


def order(count: int, round_number: int) -> list[int]:
    """A row of a Williams Latin square: unlike a rotation, it also varies who follows whom."""
    first_row = [(place + 1) // 2 if place % 2 else -place // 2 for place in range(count)]
    return [(index + round_number) % count for index in first_row]


def interleave(turns: Mapping[str, Turn], rounds: int) -> Medians:
    """Give everyone a turn in each round. Round 0 only warms up."""
    labels = list(turns)
    kept: dict[str, dict[str, list[float]]] = {label: defaultdict(list) for label in labels}
    for number in range(rounds + 1):
        for label in (labels[index] for index in order(len(labels), number)):
            samples: dict[str, list[float]] = defaultdict(list)
            for metric, seconds in turns[label]():
                samples[metric].append(seconds)
                if number:
                    kept[label][metric].append(seconds)
            figures = ", ".join(f"{metric} {seconds:.3g} s" for metric, seconds in _medians(samples).items())
            print(f"  {f'round {number}' if number else 'warm-up'}  {label}: {figures}", file=sys.stderr)
    return {label: _medians(samples) for label, samples in kept.items()}


def _medians(samples: Mapping[str, list[float]]) -> dict[str, float]:
    return {metric: statistics.median(values) for metric, values in samples.items()}
