"""keys=, exclude=, dtype= and into=."""

import ml_dtypes
import numpy as np
import pytest
import torch

import tensorhold
from tensorhold import DenseTensor
from tests.checks import CONVERTERS, assert_same, noise, paddle, random_array

A, B, C = (np.full(3, value, "float32") for value in (1, 2, 3))
TREE = {
    "model": {"h.0.w": A, "h.1.w": B, "x[0]": C},
    "opt": {"state": {0: {"m": C}}, "lr": 0.1},
    "list": [A, B],
}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"keys": "model"}, {"model": TREE["model"]}),
        ({"keys": ["model/h.1.w", "opt/lr"]}, {"model": {"h.1.w": B}, "opt": {"lr": 0.1}}),
        ({"keys": "*.w", "exclude": "*.0.*"}, {"model": {"h.1.w": B}}),
        ({"keys": "model/x[0]"}, {"model": {"x[0]": C}}),
        ({"keys": "model/h.[1-5].w"}, {"model": {"h.1.w": B}}),
        ({"keys": "opt/state/0"}, {"opt": {"state": {0: {"m": C}}}}),
        ({"keys": "list/1"}, {"list": [None, B]}),
        ({"keys": []}, {}),
        ({"exclude": ["model", "opt/state", "absent"]}, {"opt": {"lr": 0.1}, "list": [A, B]}),
    ],
    ids=str,
)
def test_selection(round_trip, options, expected):
    assert_same(round_trip(TREE, **options), expected)


def test_a_key_that_matches_nothing_is_an_error_with_a_hint(round_trip):
    with pytest.raises(tensorhold.NotFoundError, match=r"'model/h.0.q'; did you mean 'model/h.0.w'"):
        round_trip(TREE, keys=["opt", "model/h.0.q"])


def test_only_the_selected_bytes_travel(proxy, name):
    proxy.client.save({"a": noise(8, 1), "b": (wanted := noise(0.1, 2)), "c": noise(8, 3)}, name)
    proxy.sent.clear()
    assert_same(proxy.client.load(name, keys="b"), {"b": wanted})
    assert proxy.sent["response"] < wanted.nbytes + 10_000


@pytest.mark.parametrize(
    "dtype",
    [
        "bfloat16",
        "BF16",
        torch.bfloat16,
        pytest.param(paddle and paddle.bfloat16, id="paddle"),
        ml_dtypes.bfloat16,
    ],
    ids=repr,
)
def test_dtype_casts_floats_as_torch_does_and_nothing_else(round_trip, dtype):
    floats = {"f32": torch.randn(700_000), "f64": torch.randn(3).double(), "f16": torch.randn(3).half()}
    floats["f8"] = torch.randn(3).to(torch.float8_e4m3fn)
    others = {"int": torch.arange(3), "mask": torch.ones(2).bool(), "complex": torch.ones(2) * 1j, "lr": 0.1}
    expected = {key: tensor.bfloat16() for key, tensor in floats.items()} | others
    assert_same(round_trip(floats | others, dtype=dtype), expected)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dtype": "int8"}, "casts floats to other floats"),
        ({"dtype": "float33"}, "not a dtype"),
        ({"framework": "tensorflow"}, "the frameworks are"),
        ({"keys": [0]}, "keys are strings"),
        ({"keys": 0}, "keys are strings"),
        ({"version": 1, "step": 1}, "not both"),
        ({"version": 0}, "whole number from 1"),
        ({"step": 1.5}, "whole number"),
        ({"timeout": -1}, "timeout"),
        ({"into": A, "framework": "torch"}, "keep their own"),
    ],
    ids=str,
)
def test_bad_options(round_trip, options, cause):
    with pytest.raises(tensorhold.InvalidDataError, match=cause):
        round_trip(A, **options)


@pytest.mark.parametrize("framework", CONVERTERS)
def test_into_fills_tensors_and_sets_plain_values(client, name, framework):
    convert, arrays = CONVERTERS[framework], [random_array("bfloat16", (900, 700)), random_array("int8", ())]
    client.save({"w": arrays, "at": {"step": 7, "losses": [1.0, 2.0], "betas": (0.9, 0.99)}}, name, step=7)
    tensors, losses = [convert(np.zeros_like(array)) for array in arrays], []
    target = {"w": tuple(tensors), "at": {"step": 0, "losses": losses, "betas": None}}
    loaded = client.load(name, into=target)
    assert (loaded.version, loaded.step, loaded.skipped) == (1, 7, {})
    assert_same(tensors, [convert(array) for array in arrays])
    assert target["at"] == {"step": 7, "losses": [1.0, 2.0], "betas": (0.9, 0.99)}
    assert losses == [1.0, 2.0]


@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_into_any_layout(client, name, framework):
    waves = random_array("float32", (600, 1400)).view("complex64")
    waves[~np.isfinite(waves)] = 0
    padded = np.zeros((600, 1400), "complex64")
    targets = [np.zeros(waves.shape, ">c8"), padded[::-1, ::2]]
    if framework == "paddle":
        targets.append(paddle.zeros([700, 600], "complex64").T)
    else:
        targets.append(torch.zeros(700, 600, dtype=torch.complex64).T)
        targets.append(torch.zeros(waves.shape, dtype=torch.complex64).conj())
    client.save([waves] * len(targets), name)
    client.load(name, into=targets)
    for target in targets:
        assert np.array_equal(target.resolve_conj() if torch.is_tensor(target) else target, waves)
    assert not padded[:, 1::2].any()


def test_into_a_models_parameters(client, name):
    saved, model = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)
    client.save(saved.state_dict(), name)
    stale = model(torch.ones(3, requires_grad=True)).sum()
    client.load(name, into=model.state_dict())
    assert_same(model.state_dict(), saved.state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def mismatched():
    stored = dict.fromkeys(["fine", "missing", "shape", "dtype", "meta", "frozen", "spread", "none"], A)
    target = {
        "fine": np.zeros(3, "float32"),
        "shape": np.zeros(4, "float32"),
        "dtype": torch.zeros(3, dtype=torch.float64),
        "meta": torch.zeros(3, device="meta"),
        "frozen": np.frombuffer(bytes(12), "float32"),
        "spread": torch.zeros(1).expand(3),
        "none": None,
        "extra": np.zeros(3),
        "step": 0,
        "value": np.zeros(1),
    }
    reasons = {
        "missing": "it is stored, but into= has no such key",
        "shape": "float32 [3] is stored, but into= has float32 [4]",
        "dtype": "float32 [3] is stored, but into= has float64 [3]",
        "meta": "meta tensor",
        "frozen": "read-only",
        "spread": "broadcast",
        "none": "into= has a NoneType",
        "value": "a plain value is stored",
        "extra": "into= has it, but it is not stored",
    }
    return stored | {"step": 5, "value": 1}, target, reasons


def test_into_lists_every_mismatch_and_changes_nothing(round_trip):
    stored, target, reasons = mismatched()
    with pytest.raises(tensorhold.InvalidDataError, match="nothing was changed") as refusal:
        round_trip(stored, into=target)
    lines = str(refusal.value).splitlines()[1:]
    assert len(lines) == len(reasons)
    for line, (key, reason) in zip(lines, reasons.items(), strict=True):
        assert repr(key) in line
        assert reason in line
    assert (target["fine"].any(), target["step"]) == (False, 0)


def test_without_strict_the_rest_loads_and_the_skipped_are_reported(round_trip):
    stored, target, reasons = mismatched()
    loaded = round_trip(stored, into=target, strict=False)
    assert list(loaded.skipped) == list(reasons)
    assert (target["fine"].tolist(), target["step"]) == ([1, 1, 1], 5)
    assert not target["shape"].any()


def test_into_with_a_selection_ignores_the_rest_on_both_sides(round_trip):
    target = {"model": {"h.0.w": np.zeros(3, "float16"), "h.1.w": None, "head": 1}, "other": np.zeros(1)}
    round_trip(TREE, into=target, keys="model/h.*", exclude="*.1.w", dtype="float16")
    assert target["model"]["h.0.w"].tolist() == [1, 1, 1]
    with pytest.raises(tensorhold.InvalidDataError, match="'model/head': into= has it"):
        round_trip(TREE, into=target, keys="model")


def test_a_selection_deep_in_plain_values_overwrites_nothing_else(round_trip):
    target = {"groups": [{"lr": 0, "decay": 5}]}
    round_trip({"groups": [{"lr": 1, "decay": 2}]}, into=target, exclude="groups/0/decay")
    assert target == {"groups": [{"lr": 1, "decay": 5}]}


def test_into_with_ties_on_either_side(round_trip):
    big, shared = noise(3), np.zeros(3, "float32")
    apart = [np.zeros_like(big), np.zeros_like(big)]
    round_trip([big, big], into=apart)
    assert_same(apart, [big, big])
    round_trip([A, A.copy()], into=[shared, shared])
    assert_same(shared, A)
    with pytest.raises(tensorhold.InvalidDataError, match="'1': it shares memory with '0'"):
        round_trip([B, C], into=[shared, shared])


def test_into_never_drops_a_lod(round_trip):
    stored, target = DenseTensor(A, lod=[[0, 1, 3]]), DenseTensor(np.zeros(3, "float32"))
    with pytest.raises(tensorhold.InvalidDataError, match="LoD differs"):
        round_trip(stored, into=target.data)
    round_trip(stored, into=target)
    assert_same(target, stored)


def test_an_exact_key_is_no_glob(round_trip):
    assert round_trip({"w[0]": 1, "w0": 2}, keys="w[0]") == {"w[0]": 1}
    assert round_trip({"w[0]": 1, "w0": 2}, exclude="w[0]") == {"w0": 2}


def test_into_does_not_put_a_dict_in_the_place_of_an_object(round_trip):
    with pytest.raises(tensorhold.InvalidDataError, match="'lr': a dict is stored, but into= has a object"):
        round_trip({"lr": {"last_epoch": 1}}, into={"lr": object()})


def test_into_matches_dicts_in_lists_by_key(round_trip):
    stored, target = {"groups": [{"lr": 1}]}, {"groups": [{"lr": 0, "mine": 7}]}
    with pytest.raises(tensorhold.InvalidDataError, match="'groups/0/mine': into= has it"):
        round_trip(stored, into=target)
    round_trip(stored, into=target, exclude="groups/0/mine")
    assert target == {"groups": [{"lr": 1, "mine": 7}]}


def test_into_views_that_share_memory(round_trip):
    square, parameter = np.arange(9.0).reshape(3, 3), torch.nn.Parameter(torch.zeros(3))
    base = np.zeros((3, 3))
    round_trip([square, square.T, square[:, 1]], into=[base, base.T, base[:, 1]])
    assert_same(base, square)
    round_trip([A.astype(float), B.astype(float)], into=[base[:, 0], base[:, 1]])
    assert base[0].tolist() == [1, 2, 2]
    windows = np.lib.stride_tricks.sliding_window_view(np.zeros(5), 3, writeable=True)
    for stored, target in [
        ([square, square], [base, base.T]),
        ([A, B], [parameter, parameter.detach()]),
        (square, windows),
    ]:
        with pytest.raises(tensorhold.InvalidDataError, match=r"shares? memory"):
            round_trip(stored, into=target)
