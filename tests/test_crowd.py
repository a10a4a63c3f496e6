"""256 clients at once, on both ports."""

import contextlib
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests import crowds
from tests.checks import assert_same, noise
from tests.servers import connections, eventually, memory_kib

CLIENTS = 256


def usage(server):
    pid = server.process.pid
    threads, descriptors = (len(os.listdir(f"/proc/{pid}/{folder}")) for folder in ("task", "fd"))
    return {"MiB": memory_kib(pid, "VmRSS") >> 10, "threads": threads, "descriptors": descriptors}


def filled(server):
    with server.client() as client:
        client.save(np.concatenate([noise(30), np.frombuffer(crowds.BODY, "uint8")]), crowds.LARGE)
    return server


def gather(server, count, stack, label):
    """Half on each port, and of each kind in turn."""
    kinds = zip(*map(itertools.cycle, crowds.KINDS.values()), strict=False)
    chosen = itertools.islice(itertools.chain.from_iterable(kinds), count)
    crowd = [
        stack.enter_context(contextlib.closing(kind(server, f"{label}/{at}")))
        for at, kind in enumerate(chosen)
    ]
    for member in crowd:
        next(member)
    return crowd


def test_others_are_served_beside_a_slow_crowd_and_the_server_levels_off(start_server, is_long):
    server, state = start_server(idle_timeout=200), noise(3)
    idle, peaks = connections(filled(server)), []
    for wave in range(12 if is_long else 2):
        with contextlib.ExitStack() as stack:
            crowd = gather(server, CLIENTS, stack, wave)
            for transport in ("http", "grpc"):
                for member in crowd[: CLIENTS // 2]:  # the others stall
                    next(member)
                with server.client(transport) as client:
                    client.save(state := state + 1, "other")
                    assert_same(client.load("other"), state)
            peaks.append(usage(server))
            # Slow is not wrong: these finish, and the rest hang up.
            for member in crowd[:10]:
                with pytest.raises(StopIteration):
                    member.send(True)
        eventually(lambda: connections(server) <= idle and not server.files("unfinished"), 60)
        eventually(lambda: usage(server)["MiB"] < 0.95 * peaks[-1]["MiB"])
        print(f"wave {wave}: {peaks[-1]}, and after it {usage(server)}")
    assert max(peak["MiB"] for peak in peaks) < 900
    for measure, first in peaks[0].items():
        assert peaks[-1][measure] < 1.7 * first


def test_clients_that_stall_for_good_are_dropped_on_both_ports(start_server):
    server = filled(start_server(idle_timeout=2))
    stored = server.bulk_files()
    with contextlib.ExitStack() as stack:
        gather(server, 10, stack, "stalled")
        # The request for the metrics is one.
        eventually(
            lambda: b"under_way 1.0" in server.curl("/metrics").stdout and server.bulk_files() == stored, 60
        )


def test_a_crowd_that_saves_and_loads_at_one_moment_is_all_served(start_server, is_long):
    server, start = start_server(), threading.Barrier(CLIENTS, timeout=100)

    def save_and_load(number):
        state = noise(3 if is_long else 0.01, number)
        with server.client(("http", "grpc")[number % 2], timeout=200) as client:
            start.wait()
            client.save(state, f"client/{number}")
            assert_same(client.load(f"client/{number}"), state)

    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(save_and_load, range(CLIENTS)))
    print(f"at one moment: at most {memory_kib(server.process.pid, 'VmHWM') >> 10} MiB, then {usage(server)}")
