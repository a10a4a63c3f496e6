"""Passing failures between client and server."""

import os
import pickle
import signal
import socket
import threading
import time

import numpy as np
import pytest
import torch

import tensorhold
from tensorhold.transfer import upload
from tests.checks import assert_same, noise
from tests.servers import Server, eventually

MIB = 2**20


@pytest.fixture(scope="module")
def three_packs():
    return {f"w{seed}": noise(40, seed) for seed in range(3)}


def test_only_the_pack_that_broke_is_sent_again(proxy, name, three_packs):
    proxy.faults = {
        "begin": [("cut response", 0)],
        "put_pack": [("cut request", 5 * MIB), ("cut response", 9)],
    }
    assert proxy.client.save(three_packs, name).version == 1
    assert proxy.calls["put_pack"] == 5
    assert_same(proxy.client.load(name), three_packs)


@pytest.mark.parametrize(("call", "mebibytes"), [("put_small", 0.01), ("finish", 2)])
def test_a_commit_whose_answer_was_lost_makes_one_version(proxy, name, call, mebibytes):
    proxy.faults = {call: [("cut response", 0)] * 3}
    saved = proxy.client.save(state := noise(mebibytes), name, step=1)
    assert proxy.calls[call] == 4
    assert proxy.client.versions(name) == [saved]
    assert_same(proxy.client.load(name), state)


def test_a_stalled_first_try_does_not_damage_its_retry(proxy, name):
    proxy.faults = {"put_pack": [("stall request", 3 * MIB)]}
    proxy.client.save(state := noise(8), name, timeout=2)
    assert proxy.calls["put_pack"] == 2
    assert_same(proxy.client.load(name), state)


def test_a_broken_read_carries_on_where_it_stopped(proxy, name, three_packs):
    proxy.client.save(three_packs, name)
    proxy.faults = {
        "open": [("cut response", 200)],
        "read": [("cut response", n * MIB + 7) for n in (30, 0, 9, 1)],
    }
    proxy.sent.clear()
    assert_same(proxy.client.load(name), three_packs)
    assert proxy.calls["read"] == 7
    # Starting over would take 160 MiB. At a cut, grpcio also drops what it has buffered.
    assert proxy.sent["response"] < {"http": 123, "grpc": 155}[Server.transport] * MIB


def test_bytes_garbled_on_the_way_are_moved_again(proxy, name):
    proxy.faults = {"put_pack": [("garble request", MIB)], "read": [("garble response", 2 * MIB)]}
    proxy.client.save(state := noise(4), name)
    assert_same(proxy.client.load(name), state)
    assert (proxy.calls["put_pack"], proxy.calls["read"]) == (2, 2)


@pytest.mark.parametrize("layout", [np.asarray, np.transpose])
def test_a_tensor_that_changes_while_it_is_sent_fails_the_save_by_name(proxy, name, layout):
    state = {"steady": noise(2), "moving": layout(noise(2, 1).reshape(1024, -1))}
    proxy.on_call = lambda call: call == "offer" and state["moving"][-1].fill(0)
    with pytest.raises(tensorhold.ConflictError, match=r"^'moving' changed while it was being sent"):
        proxy.client.save(state, name)
    assert proxy.client.names(name) == []


def test_a_small_tensor_that_changes_fails_the_save_by_name(client, name, monkeypatch):
    state, hash_pieces = {"steady": np.ones(3), "moving": np.ones(3)}, upload.hash_pieces
    monkeypatch.setattr(upload, "hash_pieces", lambda *given: hash_pieces(*given) or state["moving"].fill(2))
    with pytest.raises(tensorhold.ConflictError, match=r"^'moving' changed"):
        client.save(state, name)


def test_a_delete_is_not_repeated(proxy, name):
    proxy.client.save(1, name)
    proxy.faults = {"delete": [("cut response", 0)]}
    with pytest.raises(tensorhold.UnavailableError):
        proxy.client.delete(name, all=True)
    assert proxy.calls["delete"] == 1


def test_an_absent_server_is_reported_with_the_way_out():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(tensorhold.UnavailableError, match=r"cannot reach .*tensorhold serve"):
            tensorhold.Client(f"{Server.transport}://127.0.0.1:{closed.getsockname()[1]}").load("x")


def test_a_silent_server_ends_in_a_deadline_that_names_the_wait():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        client = tensorhold.Client(f"{Server.transport}://127.0.0.1:{silent.getsockname()[1]}")
        start = time.monotonic()
        with pytest.raises(tensorhold.DeadlineError, match="no progress on open"):
            client.load("x", timeout=0.4)
    assert time.monotonic() - start >= 0.4


def test_a_parameter_may_be_offloaded_while_it_is_saved(proxy, name):
    parameter = torch.nn.Parameter(torch.ones(2**24))
    proxy.on_call = lambda call: setattr(parameter, "data", torch.empty(0))
    proxy.client.save(parameter, name)
    assert proxy.client.load(name).sum() == 2**24


def test_nothing_runs_on_after_an_interrupt(proxy, name, three_packs, request):
    # A background job inherits an ignored SIGINT.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    proxy.client.save(three_packs, name)
    proxy.faults = {"read": [("stall response", MIB)] * 3}
    proxy.on_call = lambda call: (
        proxy.calls["read"] == 3 and threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    )
    with pytest.raises(KeyboardInterrupt):
        proxy.client.load(name, into={key: np.zeros_like(array) for key, array in three_packs.items()})
    eventually(lambda: not any(thread.name == "tensorhold-transfer" for thread in threading.enumerate()), 5)
    assert proxy.calls["read"] == 3


def test_a_used_client_can_be_sent_to_a_spawned_worker(client, name):
    client.save(1, name)
    assert pickle.loads(pickle.dumps(client)).load(name) == 1
