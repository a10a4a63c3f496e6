"""A stand-in for two GPUs that is as unforgiving as CUDA allows.

Device addresses lie outside the address space, so the host cannot touch them. Nothing that is queued on a
stream happens until something waits for that very work, so a missing wait gives wrong bytes.
"""

import bisect
import ctypes
import itertools
import mmap
import os
import struct
import threading
from collections import Counter, defaultdict, deque

import numpy as np

GPUS = int(os.environ.get("STANDIN_GPUS", 2))
TOTAL_BYTES = int(os.environ.get("STANDIN_TOTAL", 8 << 30))
OTHER_USERS_BYTES = int(os.environ.get("STANDIN_TAKEN", 0))
INVALID_VALUE, OUT_OF_MEMORY, INVALID_DEVICE, INVALID_CONTEXT, MAP_FAILED = 1, 2, 101, 201, 205
_FIRST_ADDRESS, _SPAN = 1 << 60, 1 << 36

counts = Counter()
"""Bytes by the way that they went, and waits."""
refused = set()
"""The names of calls that are to fail."""

_lock = threading.RLock()
_numbers = itertools.count(16)
_allocations = {}
_files = {}
_pinned = []
_queues = defaultdict(deque)
_events = {}


class Failure(Exception):
    def __init__(self, status):
        self.status = status


class _Thread(threading.local):
    def __init__(self):
        self.devices = []
        """The stack of current devices."""


thread = _Thread()


def _require(condition, status=INVALID_VALUE):
    if not condition:
        raise Failure(status)


def current():
    _require(thread.devices, INVALID_CONTEXT)
    return thread.devices[-1]


def checked(device):
    _require(0 <= device < GPUS, INVALID_DEVICE)
    return device


def host_bytes(address, size):
    return np.frombuffer((ctypes.c_ubyte * size).from_address(address), np.uint8)


def disguise(memory, device):
    """The address on a device of these bytes."""
    address = _FIRST_ADDRESS + next(_numbers) * _SPAN
    _allocations[address] = memory, device
    return address


def forget(address):
    del _allocations[address]


def device_bytes(address, size):
    offset = address % _SPAN
    memory, _ = _allocations.get(address - offset, (None, None))
    _require(memory is not None and offset + size <= len(memory))
    return memory[offset : offset + size]


def free_bytes():
    held = (_allocations.get(address, ((), None)) for address in list(_files))
    return TOTAL_BYTES - OTHER_USERS_BYTES - sum(len(it) for it, device in held if device == current())


def malloc(size):
    _require(size <= free_bytes(), OUT_OF_MEMORY)
    file = ctypes.CDLL(None).memfd_create(b"standin", 1)  # many builds of Python lack it; 1 is CLOEXEC
    os.ftruncate(file, size)
    memory = np.frombuffer(mmap.mmap(file, size), np.uint8)
    memory[:] = 0xDD  # what an earlier user left
    _files[address := disguise(memory, current())] = file
    return address


def free(address):
    os.close(_files.pop(address))
    forget(address)


def export(address):
    _require(address in _files)
    return struct.pack("2q48x", os.getpid(), _files[address])


def open_exported(handle):
    process, file = struct.unpack("2q48x", handle)
    _require(process != os.getpid(), INVALID_CONTEXT)
    _require("open_exported" not in refused, MAP_FAILED)
    with open(f"/proc/{process}/fd/{file}", "r+b") as opened:
        counts["open handles"] += 1
        return disguise(np.frombuffer(mmap.mmap(opened.fileno(), 0), np.uint8), current())


def close_exported(address):
    counts["open handles"] -= 1
    forget(address)


def pin(address, size, flags):
    current()
    _require("pin" not in refused, OUT_OF_MEMORY)
    with _lock:
        _require(flags == 1 and not _is_pinned(address, 1))
        bisect.insort(_pinned, (address, size))
        counts["pinned"] += size


def unpin(address):
    current()
    with _lock:
        _pinned.remove(next(it for it in _pinned if it[0] == address))


def _is_pinned(address, size):
    at = bisect.bisect(_pinned, (address + 1,))
    return at and address + size <= sum(_pinned[at - 1])


def new_stream(flags):
    _require(flags == 1)
    return next(_numbers) * GPUS + current()


def new_event(flags):
    _require(flags == 3)
    return next(_numbers) * GPUS + current()


def enqueue(stream, work):
    with _lock:
        _queues[stream].append((next(_numbers), work))


def finish(stream, before=float("inf")):
    with _lock:
        counts["waits"] += 1
        queue = _queues[stream]
        while queue and queue[0][0] < before:
            queue.popleft()[1]()


def copy(target, source, size, stream):
    _require(stream % GPUS == current() and size)
    sides = ["device" if address >= _FIRST_ADDRESS else "host" for address in (source, target)]
    with _lock:
        counts[" to ".join(sides)] += size
        if min(source, target) < _FIRST_ADDRESS and not _is_pinned(min(source, target), size):
            counts["unpinned"] += size

    def at(address):
        return (device_bytes if address >= _FIRST_ADDRESS else host_bytes)(address, size)

    at(target), at(source)
    enqueue(stream, lambda: np.copyto(at(target), at(source)))


def record(event, stream):
    _require(event % GPUS == stream % GPUS == current())
    _events[event] = stream, next(_numbers)


def wait(event):
    if event in _events:
        finish(*_events[event])


class FrameworkStream:
    """The current stream of a framework, on a device and a thread. Our own streams do not wait for it."""

    def __init__(self, framework, device):
        self._key = framework, device, threading.get_ident()

    def enqueue(self, work):
        enqueue(self._key, work)

    def synchronize(self):
        finish(self._key)
