"""Objects with a state dict on several ranks: pipeline stages, buffers and each rank's own state."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import tensorhold
from tests.checks import assert_same, paddle
from tests.models import Loader, Noted, torch_job, trained
from tests.ranks import assert_all_failed, on_ranks, save


def test_pipeline_stages_load_on_another_number_of_ranks(client, name):
    stages = [trained(torch_job(order)) for order in ("a", "b", "d", "e")]
    save(client, name, 4, stages.__getitem__)
    jobs = [torch_job("ad"), torch_job("eb")]
    assert on_ranks(2, lambda rank, world: client.resume(name, into=jobs[rank], **world).skipped) == [{}, {}]
    for job, layer, stage in [(jobs[0], "d", stages[2]), (jobs[1], "b", stages[1])]:
        assert_same(*(it["opt"].state[it["model"][layer].weight] for it in (job, stage)))
        assert job["opt"].param_groups[1]["lr"] == stage["opt"].param_groups[1]["lr"]
    jobs = [torch_job("ad"), torch_job("b")]
    refusals = on_ranks(2, lambda rank, world: client.resume(name, into=jobs[rank], **world))
    assert_all_failed(refusals, tensorhold.InvalidDataError, "no rank's into= has such a key")
    assert not jobs[0]["opt"].state


@pytest.mark.parametrize(
    ("make", "ones", "mean"),
    [
        pytest.param(nn.BatchNorm1d, torch.ones, "running_mean", id="torch"),
        pytest.param(paddle and paddle.nn.BatchNorm1D, paddle and paddle.ones, "_mean", id="paddle"),
    ],
)
@pytest.mark.parametrize("lower", [lambda it: it, lambda it: it.state_dict()], ids=["object", "state dict"])
def test_buffers_are_each_ranks_own_or_else_rank_0s(client, name, make, ones, mean, lower):
    saved = [make(2) for _ in range(3)]
    for rank, model in enumerate(saved):
        model(ones([4, 2]) * (rank + 1))
    save(client, name, 3, lambda rank: {"nets": [lower(saved[rank])]})
    means = [getattr(model, mean).tolist() for model in saved]

    def load(rank, world):
        client.load(name, into={"nets": [fresh[rank]]}, **world)
        return getattr(fresh[rank], mean).tolist()

    fresh = [make(2) for _ in range(3)]
    assert on_ranks(3, load) == means
    assert on_ranks(2, load) == [means[0]] * 2


def test_parameters_that_differ_by_rank_are_not_taken_for_buffers(client, name):
    save(client, name, 2, [nn.Linear(2, 2, bias=False).state_dict() for _ in "ab"].__getitem__)
    with pytest.raises(tensorhold.InvalidDataError, match="'weight' differed among the 2 ranks"):
        client.load(name, into=nn.Linear(2, 2, bias=False), rank=0, world_size=1)


@pytest.mark.parametrize("blank", [dict, lambda: None], ids=["empty", "none"])
@pytest.mark.parametrize("which", [{}, {"version": 1}], ids=str)
def test_objects_and_extra_state_get_only_their_ranks_keys(client, name, blank, which):
    def job(files, **more):
        (model := Noted(1, 1)).notes = copy.copy(files)
        return {"loader": Loader(files=files, epoch=0, **more), "model": model}

    def kept(job):
        return job["loader"].state, job["model"].notes

    saved = [job({f"file{rank}": np.full(2, rank)}, **{f"worker{rank}": rank}) for rank in range(2)]
    save(client, name, 2, saved.__getitem__)
    jobs = [job(blank()) for _ in saved]
    skipped = on_ranks(2, lambda rank, world: client.load(name, into=jobs[rank], **world, **which).skipped)
    assert skipped == [{}, {}]
    assert_same(list(map(kept, jobs)), list(map(kept, saved)))


def test_stages_within_an_object_may_be_cut_elsewhere(client, name):
    def stage(layers, scale):
        weights = {layer: np.full(2, scale * ord(layer)) for layer in layers}
        return Loader(model=weights, moments={layer: {"mean": -it} for layer, it in weights.items()})

    def load(rank, world):
        return client.load(name, into=stages[rank], **world).skipped

    save(client, name, 2, lambda rank: stage(["ab", "cd"][rank], 1))
    stages = [stage("abc", 0), stage("d", 0)]
    assert on_ranks(2, load) == [{}, {}]
    assert_same(stages[0].state, stage("abc", 1).state)
    assert_same(stages[1].state["model"], stage("d", 1).state["model"])
    stages = [stage("ab", 0), stage("d", 0)]
    assert_all_failed(on_ranks(2, load), tensorhold.InvalidDataError, "'model/c': it is stored, but no rank")


def test_a_dict_is_not_an_optimizer_by_its_keys(client, name):
    states = [{"kind": "loader", "state": {f"file{rank}": rank}} for rank in range(2)]
    save(client, name, 2, states.__getitem__)
    assert client.load(name) == states[0]


def test_stages_without_any_state_yet_are_united_in_a_background_save(client, name):
    stages = [torch_job(order) for order in "ab"]
    saves = on_ranks(2, lambda rank, world: client.async_save(stages[rank], name, **world).result().version)
    assert saves == [1, 1]
    assert list(client.load(name)["opt"]["param_groups"]) == ["a.bias", "a.weight", "b.bias", "b.weight"]
