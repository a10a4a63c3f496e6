"""Models, optimizers and other objects with a state dict, saved and loaded as they are."""

import collections
import copy
import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_model_state_dict

import tensorhold
from tensorhold.frameworks.world import find_world
from tests.checks import assert_same, flip_byte
from tests.models import (
    Loader,
    Noted,
    as_rank,
    regrouped,
    torch_job,
    train_torch,
    trained,
    widened,
)


@pytest.mark.parametrize("kind", ["AdamW", "NAdam", "Adafactor", "Adagrad", "SGD"])
@pytest.mark.parametrize("steps_before", [0, 1])
def test_torch_resumes_exactly_with_its_layers_in_another_order(client, name, kind, steps_before):
    unbroken, resumed = (torch_job(order, getattr(torch.optim, kind), 0.01) for order in ("abc", "cba"))
    client.save(trained(unbroken), name)
    train_torch(resumed, steps_before)
    assert client.resume(name, into=resumed).skipped == {}
    assert train_torch(resumed) == train_torch(unbroken)


def test_state_is_keyed_by_name_and_a_parameter_without_any_keeps_none(round_trip):
    job = torch_job()
    stored = round_trip(trained(job))["opt"]
    assert set(stored["state"]) == {"a.weight", "a.bias", "b.weight", "b.bias", "c.bias"}
    assert (stored["state"]["c.bias"], stored["state"]["b.bias"]["step"]) == ({}, 3)
    assert stored["param_groups"]["b.weight"]["initial_lr"] == 0.05
    round_trip(torch_job(), into=job)
    assert not job["opt"].state


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_wrappers_do_not_change_keys(round_trip):
    def state_of(model):
        return {"model": model, "opt": torch.optim.Adam(model.parameters())}

    def inner():
        return nn.Sequential(collections.OrderedDict(module=nn.Linear(2, 2), norm=nn.BatchNorm1d(2)))

    plain, wrapped = inner(), inner()
    wrapped.module = torch.compile(wrapped.module, backend="eager")
    wrapped.norm = checkpoint_wrapper(wrapped.norm)
    with as_rank(1, 2):
        assert (find_world(True, None, None).rank, find_world(True, None, None).size) == (1, 2)
        wrapped = torch.compile(
            nn.parallel.DistributedDataParallel(wrapped, init_sync=False), backend="eager"
        )
        round_trip(state_of(plain), into=state_of(wrapped))
        stored = round_trip(state_of(wrapped))
    assert_same(stored["model"], plain.state_dict())
    assert list(stored["opt"]["state"]) == [name for name, _ in plain.named_parameters()]


def test_several_models_and_loose_parameters(round_trip):
    def job(order):
        models, scale = {name: nn.Linear(2, 2) for name in order}, nn.Parameter(torch.rand(()))
        parameters = [scale, *(it for model in models.values() for it in model.parameters())]
        return {"nets": models, "scale": scale, "opt": torch.optim.Adam(parameters, torch.tensor(0.1))}

    saved, loaded = job("gd"), job("dg")
    (saved["scale"] * saved["nets"]["g"](saved["nets"]["d"](torch.ones(2)))).sum().backward()
    saved["opt"].step()
    assert list(round_trip(saved)["opt"]["state"])[:2] == ["scale", "nets.g.weight"]
    round_trip(saved, into=loaded)
    for pick in (lambda it: it["scale"], lambda it: it["nets"]["g"].weight, lambda it: it["nets"]["d"].bias):
        assert_same(loaded["opt"].state[pick(loaded)], saved["opt"].state[pick(saved)])


def test_an_optimizer_needs_names(client, name, round_trip):
    job = trained(torch_job())
    with pytest.raises(tensorhold.UnsupportedError, match=r"'opt'.*put the model itself"):
        client.save({"opt": job["opt"]}, name)
    with pytest.raises(tensorhold.InvalidDataError, match="'opt': what is stored is not keyed by parameter"):
        round_trip({key: part.state_dict() for key, part in job.items()}, into=job)
    named = torch.optim.AdamW(job["model"].named_parameters())
    assert "b.bias" in round_trip(named)["state"]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch_job(kind=torch.optim.Adam), "the state of 'AdamW' is stored, but into= has 'Adam'"),
        (regrouped, "in one group with 'a.weight', but their stored options differ"),
        (widened, r"'opt/state/b.bias/exp_avg': float32 \[3\] is stored, but into= has float32 \[4\]"),
        (lambda: torch_job("abcd"), "'opt/state/d.bias': into= has it"),
        (lambda: torch_job("ac"), "'opt/state/b.bias': it is stored, but"),
    ],
)
def test_a_fresh_optimizer_is_checked_first(round_trip, make, cause):
    job = make()
    before = copy.deepcopy([part.state_dict() for part in job.values()])
    with pytest.raises(tensorhold.InvalidDataError, match=cause):
        round_trip(trained(torch_job()), into=job, exclude="model")
    assert_same([part.state_dict() for part in job.values()], before)


def test_what_is_skipped_stays_as_it_was(round_trip):
    saved, job = trained(torch_job()), widened()
    saved["opt"].param_groups[0]["lr"] = 7.0
    loaded = round_trip(saved, into=job, strict=False, exclude=["opt/param_groups/*/lr", "lr/last_epoch"])
    assert set(loaded.skipped) == {"model/b.bias", "opt/state/b.bias/exp_avg", "opt/state/b.bias/exp_avg_sq"}
    assert job["model"]["b"].bias not in job["opt"].state
    assert job["opt"].state[job["model"]["b"].weight]["step"] == 3
    assert (job["opt"].param_groups[0]["lr"], job["lr"].last_epoch, job["lr"]._step_count) == (0.1, 0, 4)


def test_a_failed_transfer_leaves_the_optimizer_as_it_was(start_server):
    server, job = start_server(), trained(torch_job())
    server.client().save(trained(torch_job()), "run")
    flip_byte(server.files("packs")[0], -1)
    before = copy.deepcopy(job["opt"].state_dict())
    with pytest.raises(tensorhold.CorruptError):
        server.client().load("run", into=job)
    assert_same(job["opt"].state_dict(), before)


def test_replaced_state_is_freed_at_once(round_trip):
    job = trained(torch_job())
    old = weakref.ref(job["opt"].state[job["model"]["b"].weight]["exp_avg"])
    gc.disable()
    try:
        round_trip(job, into=job)
        assert old() is None
    finally:
        gc.enable()


def test_master_weights_are_not_rounded(round_trip):
    class Mixed(torch.optim.SGD):
        pass

    saved, loaded = (
        {"model": (it := nn.Linear(2, 2).bfloat16()), "opt": Mixed(it.parameters())} for _ in "ab"
    )
    state = {"master": torch.rand(2, 2), "codes": torch.arange(7, dtype=torch.uint8), "step": 3}
    saved["opt"].state[saved["model"].weight] = state
    round_trip(saved, into=loaded)
    assert_same(
        dict(sorted(loaded["opt"].state[loaded["model"].weight].items())), dict(sorted(state.items()))
    )


def test_extra_state_scalers_and_state_that_grows(round_trip):
    def job(scale, **loader):
        scaler = torch.amp.GradScaler("cpu", scale)
        return [nn.Sequential(Noted(1, 1)), scaler, Loader(**loader)]

    saved = job(8.0, order=np.arange(5), workers={0: [torch.ones(2), "x"]}, epoch=2)
    loaded = job(2.0, order=np.arange(0), workers=None)
    saved[0][0].notes = {"history": torch.rand(3)}
    round_trip(saved, into=loaded)
    assert_same([part.state_dict() for part in loaded], [part.state_dict() for part in saved])
    with pytest.raises(tensorhold.InvalidDataError, match="'cursor': into= has it, but it is not stored"):
        round_trip(Loader(epoch=1), into=Loader(epoch=0, cursor=0))


def test_objects_within_an_objects_state(round_trip):
    unbroken, resumed = trained(torch_job()), torch_job("cba")
    round_trip(Loader(**unbroken), into=Loader(**resumed))
    assert train_torch(resumed) == train_torch(unbroken)


def test_named_tuples_are_stored_as_dicts_and_made_anew(round_trip):
    point = collections.namedtuple("Point", "x y")
    assert round_trip(point(1, 2)) == {"x": 1, "y": 2}
    target = {"at": point(0, (array := np.zeros(2), 0))}
    round_trip({"at": point(1, (np.ones(2), 5))}, into=target)
    assert_same(target, {"at": point(1, (np.ones(2), 5))})
    assert target["at"].y[0] is array


def test_options_that_are_integers_are_compared_as_such(round_trip):
    saved = torch_job()
    for group, period in zip(saved["opt"].param_groups, (1000, 2000), strict=True):
        group.update(lr=0.1, initial_lr=0.1, period=period)
    with pytest.raises(tensorhold.InvalidDataError, match="their stored options differ"):
        round_trip(saved, into=regrouped())


def test_keys_that_a_hook_made_are_kept(round_trip):
    """torch's own helper cannot do this."""
    model = nn.Linear(2, 2)
    model.register_state_dict_post_hook(lambda module, state, *_: state.update({"scales.0": torch.ones(1)}))
    assert list(round_trip(nn.DataParallel(model))) == ["weight", "bias", "scales.0"]
    with pytest.raises(AttributeError, match="scales"):
        get_model_state_dict(model)


def test_plain_objects_import_no_framework(server, name):
    script = f"""if True:
        import sys, tensorhold
        class Counter:
            def state_dict(self): return {{"count": 1}}
            def set_state_dict(self, state): print(state)
        tensorhold.save(Counter(), "th://{name}")
        tensorhold.load("th://{name}", into=Counter())
        print({{"torch", "paddle", "jax"}} & set(sys.modules))
    """
    printed = subprocess.check_output([sys.executable, "-c", script], env=server.environment, text=True)
    assert printed == "{'count': 1}\nset()\n"
