"""Models, optimizers and other objects with a state dict, saved and loaded as they are."""

import collections
import contextlib
import copy
import gc
import subprocess
import sys
import weakref

import numpy as np
import paddle
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import tensor as dtensor
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore

import tensorhold
from tensorhold.frameworks.world import find_world
from tests.checks import assert_same, flip_byte
from tests.test_ranks import assert_all_failed, on_ranks, save


def torch_model(order="abc"):
    model = nn.ModuleDict({name: nn.Linear(3, 3) for name in order})
    if "c" in order and "a" in order:
        model["c"].weight = model["a"].weight
        model["c"].bias.requires_grad_(False)
    return model


def torch_job(order="abc", kind=torch.optim.AdamW, lr=0.1):
    model = torch_model(order)
    groups = [
        {"params": [it for it in model.parameters() if it.ndim == ndim], "lr": lr / ndim} for ndim in (1, 2)
    ]
    optimizer = kind(groups)
    return {"opt": optimizer, "model": model, "lr": torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 4])}


def train_torch(job, steps=3):
    losses = []
    for _ in range(steps):
        hidden = torch.ones(3)
        for name in sorted(job["model"]):
            hidden = job["model"][name](hidden)
        job["opt"].zero_grad()
        (loss := hidden.square().sum()).backward()
        job["opt"].step()
        job["lr"].step()
        losses.append(loss.item())
    return losses


def trained(job):
    train_torch(job)
    return job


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


@contextlib.contextmanager
def as_rank(rank, size):
    """A process group whose collectives do nothing."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    try:
        yield
    finally:
        dist.destroy_process_group()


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


def regrouped():
    job = torch_job()
    return job | {"opt": torch.optim.AdamW(job["model"].parameters())}


def widened():
    job = torch_job()
    job["model"]["b"].bias.data = torch.zeros(4)
    return job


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


class Loader:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.state = state


class Noted(nn.Linear):
    notes = None

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, notes):
        self.notes = notes


def test_extra_state_scalers_and_state_that_grows(round_trip):
    def job(scale, **loader):
        scaler = torch.amp.GradScaler("cpu", scale)
        return [nn.Sequential(Noted(1, 1)), scaler, paddle.optimizer.lr.StepDecay(scale, 2), Loader(**loader)]

    saved = job(8.0, order=np.arange(5), workers={0: [torch.ones(2), "x"]}, epoch=2)
    loaded = job(2.0, order=np.arange(0), workers=None)
    saved[0][0].notes = {"history": torch.rand(3)}
    round_trip(saved, into=loaded)
    assert_same([part.state_dict() for part in loaded], [part.state_dict() for part in saved])
    with pytest.raises(tensorhold.InvalidDataError, match="'cursor': into= has it, but it is not stored"):
        round_trip(Loader(epoch=1), into=Loader(epoch=0, cursor=0))


def test_paddles_scaler(round_trip):
    saved, loaded = (paddle.amp.GradScaler(init_loss_scaling=scale) for scale in (8.0, 2.0))
    round_trip({"scaler": saved}, into={"scaler": loaded})
    assert_same(loaded.state_dict(), saved.state_dict())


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
    [(nn.BatchNorm1d, torch.ones, "running_mean"), (paddle.nn.BatchNorm1D, paddle.ones, "_mean")],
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


def distributed(whole, mesh, placements, size=4):
    """Each rank's DTensor."""
    found = []
    for rank in range(size):
        with as_rank(rank, size):
            found.append(
                dtensor.distribute_tensor(
                    whole.clone(), DeviceMesh("cpu", mesh), placements, src_data_rank=None
                )
            )
    return found


ROWS, COLUMNS, COPIES, SQUARE = dtensor.Shard(0), dtensor.Shard(1), dtensor.Replicate(), [[0, 1], [2, 3]]
LAYOUTS = {
    "rows": ([0, 1, 2, 3], [ROWS]),
    "columns": ([0, 1, 2, 3], [COLUMNS]),
    "blocks": (SQUARE, [COLUMNS, ROWS]),
    "rows twice": (SQUARE, [ROWS, ROWS]),
    "hybrid": (SQUARE, [COPIES, ROWS]),
    "replicated": (SQUARE, [COPIES, COPIES]),
    "fsdp over tp": (SQUARE, [_StridedShard(0, split_factor=2), ROWS]),
    "strided": ([0, 1, 2, 3], [_StridedShard(0, split_factor=2)]),
    "some ranks": ([1, 2], [ROWS]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(16, 4), (5, 3), (1, 1)], ids=str)
def test_dtensors_are_boxes_of_one_tensor(client, name, layout, shape):
    whole = torch.rand(shape)
    saved, targets = (distributed(it, *LAYOUTS[layout]) for it in (whole, torch.zeros(shape)))
    save(client, name, 4, saved.__getitem__)
    assert_same(client.load(name), whole)
    assert on_ranks(4, lambda rank, world: client.load(name, into=targets[rank], **world).skipped) == [{}] * 4
    assert_same([it.to_local() for it in targets], [it.to_local() for it in saved])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_fsdp_is_loaded_while_its_parameters_are_gathered(round_trip):
    saved, model = trained(torch_job()), nn.Sequential(collections.OrderedDict(torch_model()))
    with as_rank(1, 2):
        fully_shard(model, mesh=DeviceMesh("cpu", [0, 1]))
        groups = [{"params": [it for it in model.parameters() if it.ndim == ndim]} for ndim in (1, 2)]
        optimizer = torch.optim.AdamW(groups)
        model.unshard()
        round_trip(saved, into={"opt": optimizer, "model": model}, exclude="lr")
    tied = saved["model"]["c"].weight
    assert_same(model.c.weight.to_local().detach(), tied.detach()[2:])
    assert_same(
        optimizer.state[model.c.weight]["exp_avg"].to_local(), saved["opt"].state[tied]["exp_avg"][2:]
    )


def test_only_a_replicated_dtensor_can_be_saved_alone(round_trip):
    whole = torch.rand(4, 4)
    assert_same(round_trip(distributed(whole, *LAYOUTS["replicated"])[1]), whole)
    with pytest.raises(tensorhold.UnsupportedError, match="'w': it is only a shard"):
        round_trip({"w": distributed(whole, *LAYOUTS["rows"])[1]})
    with as_rank(0, 2):
        partial = dtensor.DTensor.from_local(whole, DeviceMesh("cpu", [0, 1]), [dtensor.Partial()])
    with pytest.raises(tensorhold.UnsupportedError, match="'w': it is placed as Partial"):
        round_trip({"w": partial})
    with pytest.raises(tensorhold.InvalidDataError, match="'w': it is placed as Partial"):
        round_trip({"w": whole}, into={"w": partial})


def paddle_job(order, kind="AdamW", dtype="float32", scheduled=True, **options):
    model = paddle.nn.LayerDict({name: paddle.nn.Linear(3, 3) for name in order})
    model["c"].weight = model["a"].weight
    model["c"].bias.stop_gradient = True
    model.to(dtype=dtype)
    groups = [{"params": [it for it in model.parameters() if it.ndim == ndim]} for ndim in (1, 2)]
    rate = paddle.optimizer.lr.StepDecay(0.01, 2) if scheduled else 0.01 * (1 + order.index("a"))
    optimizer = getattr(paddle.optimizer, kind)(learning_rate=rate, parameters=groups, **options)
    return {"opt": optimizer, "model": model}


def train_paddle(job, steps=3):
    for _ in range(steps):
        for at, name in enumerate("abc"):
            for parameter in job["model"][name].parameters():
                if not parameter.stop_gradient:
                    (parameter.astype("float32") - at).square().sum().backward()
        job["opt"].step()
        job["opt"].clear_grad()
        if not isinstance(rate := job["opt"]._learning_rate, float):
            rate.step()
    return {name: it.tolist() for name, it in job["model"].state_dict().items()}


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kind": "Momentum", "scheduled": False},
        {"kind": "Adam", "use_multi_tensor": True},
        {"kind": "RMSProp"},
        {"kind": "SGD"},
    ],
    ids=str,
)
def test_paddle_resumes_exactly_with_its_layers_in_another_order(round_trip, options, steps_before):
    unbroken, resumed = paddle_job("abc", **options), paddle_job("cba", **options)
    train_paddle(unbroken)
    train_paddle(resumed, steps_before)
    round_trip(unbroken, into=resumed)
    assert train_paddle(resumed) == train_paddle(unbroken)
    assert len(resumed["opt"].state_dict()) == len(unbroken["opt"].state_dict())


def test_paddles_master_weights(round_trip):
    saved, loaded = (paddle_job(order, dtype="float16", multi_precision=True) for order in ("abc", "cba"))
    # The CPU has no kernel for such a step, so the state is made as a step would make it.
    weight = saved["model"]["b"].weight
    saved["opt"]._create_accumulators(paddle.base.framework.default_main_program().global_block(), [weight])
    saved["opt"]._master_weights[weight.name].set_value(master := paddle.rand([3, 3]))
    round_trip(saved, into=loaded)
    weight = loaded["model"]["b"].weight
    assert_same(loaded["opt"].state_dict()["master_weights"], {weight.name: master})
    assert loaded["opt"]._get_accumulator_master("moment1", weight).dtype == paddle.float32


def test_a_fresh_paddle_optimizer_is_checked_first(round_trip):
    saved, job = paddle_job("abc"), paddle_job("abc", amsgrad=True)
    train_paddle(saved)
    with pytest.raises(tensorhold.InvalidDataError, match=r"'opt/state/b.bias/moment2_max': into= has it"):
        round_trip(saved, into=job)
    assert list(job["opt"].state_dict()) == ["LR_Scheduler"]
    assert job["opt"]._learning_rate.last_epoch == 0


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
