"""PyTorch's distributed checkpoint on Tensorhold, in one process and on real ranks."""

import pickle
import socket
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict_from_keys

import tensorhold
from tensorhold.dcp import SavePlanner, StorageReader, StorageWriter
from tests.checks import assert_same
from tests.models import regrouped, torch_job, train_torch, trained, widened

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is .*unavailable")


def state_of(seed):
    torch.manual_seed(seed)
    return {
        "model": {
            "a.weight": torch.rand(4, 3).T,
            "half": torch.rand(5).bfloat16(),
            "none": torch.zeros(0, 2),
        },
        "layers": [torch.rand(()), {"bias": torch.rand(2), "rate": seed / 2}, "text" * seed],
        "plain": {"epoch": seed, "betas": (0.9, seed), "ids": [1] * seed, "dtype": [torch.int8] * seed},
        "rng": np.random.RandomState(seed).get_state(),
        "array": np.full(3, seed),
        "pair": (torch.rand(2), seed),
    }


@pytest.fixture
def save(client, name):
    def save_by_dcp(state, planner=None, **options):
        writer = StorageWriter(f"th://{name}", client=client, **options)
        return dcp.save(state, storage_writer=writer, planner=planner).storage_data

    return save_by_dcp


@pytest.fixture
def load(client, name):
    def load_by_dcp(state, planner=None, **options):
        dcp.load(
            state, storage_reader=StorageReader(f"th://{name}", client=client, **options), planner=planner
        )
        return state

    return load_by_dcp


def failure_of(action, *arguments, **options):
    with pytest.raises(dcp.CheckpointException) as caught:
        action(*arguments, **options)
    return caught.value.failures[0][0]


def test_either_side_may_be_dcp_and_neither_pickles(client, name, save, load, monkeypatch):
    for module, function in [(torch, "save"), (torch, "load"), (pickle, "dumps"), (pickle, "loads")]:
        monkeypatch.delattr(module, function)
    saved = save(state_of(1), step=10, metrics={"loss": 0.5})
    assert (saved.version, saved.step, saved.metrics) == (1, 10, {"loss": 0.5})
    client.save(state_of(2), name)
    assert_same(client.load(name, version=1), state_of(1))
    assert_same(load(state_of(3)), state_of(2))
    assert_same(load(state_of(3), step=10), state_of(1))
    assert_same(load(state_of(3), version=1), state_of(1))


def test_a_state_is_made_from_the_metadata_alone(client, name):
    client.save(state_of(1), name)
    assert_same(
        _load_state_dict_from_keys(storage_reader=StorageReader(f"th://{name}", client=client)), state_of(1)
    )


def test_our_planner_keeps_what_dcp_flattens_away(client, name, save, load):
    state = {"state": {0: {"step": 5, "moment": torch.ones(2)}}, "hooks": {}}
    save(state)
    assert_same(client.load(name), {"state": {"0": state["state"][0]}})
    save(state, SavePlanner())
    assert_same(client.load(name), state)
    save(module := {"model": torch.nn.BatchNorm1d(2).state_dict()}, SavePlanner())
    assert_same(client.load(name), module)
    assert_same(load({"state": {0: {"step": 0, "moment": torch.zeros(2)}}, "hooks": {}}, version=2), state)


def test_arrays_load_into_torch_tensors(client, name, load):
    client.save({"w": np.arange(4, dtype="float32"), "n": 1}, name)
    target = torch.zeros(4)
    load({"w": target})
    assert_same(target, torch.arange(4.0))
    assert "stored as float32 [4]" in str(failure_of(load, {"w": torch.zeros(3)}))
    assert "plain value" in str(failure_of(load, {"n": torch.zeros(1)}))


def test_nothing_is_cast(save, load):
    save({"a": torch.ones(2), "b": torch.ones(2), "n": 1})
    target = {"a": torch.zeros(2), "b": torch.zeros(2).half(), "n": 0}
    assert "'b': float32 [2] is stored, but into= has float16" in str(failure_of(load, target))
    assert (target["a"].tolist(), target["n"]) == ([0, 0], 0)


def test_objects_need_allow_pickle_twice(client, name, save, load):
    state = {"w": torch.ones(1), "third": Fraction(1, 3)}
    assert isinstance(failure_of(save, state), tensorhold.UnsupportedError)
    assert client.names(name) == []
    save(state, allow_pickle=True)
    assert "'third': it is a pickle" in str(failure_of(load, {"third": None}))
    assert load({"w": torch.zeros(1)})["w"] == 1
    assert load({"third": None}, allow_pickle=True) == {"third": Fraction(1, 3)}


def test_planners_of_the_users_own(client, name, save, load):
    class Halving(dcp.DefaultSavePlanner):
        def transform_object(self, item, value):
            return value.half() if torch.is_tensor(value) else super().transform_object(item, value)

    class Noting(dcp.DefaultLoadPlanner):
        def load_bytes(self, item, stream):
            self.noted = torch.load(stream)

    for number in (1, 2):
        save({"w": torch.full([2], float(number)), "n": number}, Halving(enable_plan_caching=True))
    assert_same(client.load(name), {"w": torch.full([2], 2.0).half(), "n": 2})
    load({"n": 0}, planner := Noting())
    assert planner.noted == 2


def test_the_name_may_come_from_dcp_and_must_be_one(client, name):
    dcp.save({"n": 1}, checkpoint_id=f"th://{name}", storage_writer=StorageWriter(client=client))
    assert client.load(name) == {"n": 1}
    with pytest.raises(tensorhold.InvalidDataError, match="th://NAME"):
        StorageReader("/some/folder")
    writer = StorageWriter(f"th://{name}", client=client)
    with pytest.raises(tensorhold.UnsupportedError, match="use_collectives"):
        dcp.save({}, storage_writer=writer, use_collectives=False)


def in_torchs_layout(job):
    weights, moments = get_state_dict(job["model"], job["opt"])
    return {"model": weights, "opt": moments, "lr": job["lr"]}


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
@pytest.mark.parametrize("rate", [float, torch.tensor])
def test_optimizers_go_between_objects_and_torchs_layout(client, name, save, load, kind, rate):
    """A tied weight has another first name in each order, and one parameter has no state."""
    first, second, third = (torch_job(order, kind, rate(0.01)) for order in ("abc", "cba", "bac"))
    client.save(trained(first), name)
    state = load(in_torchs_layout(second))
    set_state_dict(
        second["model"], second["opt"], model_state_dict=state["model"], optim_state_dict=state["opt"]
    )
    assert train_torch(second) == train_torch(first)
    save(
        in_torchs_layout(second) | {"lr": second["lr"].state_dict()}, SavePlanner() if rate is float else None
    )
    assert client.load(name, into=third, exclude="lr").skipped == {}
    assert train_torch(third, 2) == train_torch(first, 2)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch_job(kind=torch.optim.SGD), "momentum"),
        (regrouped, "their stored options differ"),
        (widened, "b.bias.exp_avg"),
        (lambda: torch_job("abcd"), "d.bias"),
    ],
)
def test_an_optimizer_is_checked_in_either_direction(client, name, save, load, make, cause):
    saved, job = trained(torch_job()), make()
    save(in_torchs_layout(saved))
    with pytest.raises(tensorhold.InvalidDataError, match=cause):
        client.load(name, into=job, keys="opt")
    assert not job["opt"].state
    client.save(saved, name)
    failure = str(failure_of(load, {"opt": in_torchs_layout(job)["opt"]}))
    assert cause in failure or "Missing key in checkpoint state_dict: opt.state.d.weight" in failure


def test_groups_are_matched_by_their_members_names(client, name, load):
    client.save(trained(torch_job()), name)
    groups = [{"params": ["b.weight"], "lr": 0}, {"params": ["b.bias", "a.bias"], "lr": 0}]
    load({"opt": {"param_groups": groups}})
    assert groups == [
        {"params": ["b.weight"], "lr": pytest.approx(0.005)},
        {"params": ["b.bias", "a.bias"], "lr": pytest.approx(0.01)},
    ]
    for members, cause in [([0], "stored by parameter names"), (["z"], "is not stored for 'z'")]:
        assert cause in str(failure_of(load, {"opt": {"param_groups": [{"params": members, "lr": 0}]}}))


def run_ranks(server, size, scenario, name):
    """The test hosts the rendezvous, since torch's own would listen on every address."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    _store = torch.distributed.TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    environment = server.environment | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(size),
        "GLOO_SOCKET_IFNAME": "lo",
        "DCP_USE_PREFIX_STORE": "1",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, Path(__file__).with_name("dcp_ranks.py"), scenario, name]
    ranks = [subprocess.Popen(command, env=environment | {"RANK": str(rank)}) for rank in range(size)]
    try:
        assert [rank.wait(150) for rank in ranks] == [0] * size
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()


def test_fsdp2_saves_on_two_ranks_and_loads_on_three(server, client, name):
    run_ranks(server, 2, "save", name)
    assert [version.step for version in client.versions(name)] == [1, 2, 3]
    whole = client.load(f"{name}/whole")
    for step in (1, 2, 3):
        assert_same(client.load(name, step=step, keys=["model", "opt"]), whole)
    assert client.load(name, version=1, rank=1, world_size=2, keys=["cursor", "epoch"]) == {
        "cursor": 10,
        "epoch": 7,
    }
    run_ranks(server, 3, "load", name)
