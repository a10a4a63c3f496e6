"""Variable descriptors, with Paddle's own class and messages as the oracle."""

import copy
import os
import pickle
import subprocess
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tensorhold
from tensorhold import InvalidDataError, UnsupportedError, VarDesc, VarType, load_var_descs
from tensorhold.formats import protos
from tests.checks import PADDLE_DTYPES, core, paddle
from tests.servers import oldest_python

if paddle:
    from paddle.base.proto import framework_pb2

SHAPED_KINDS = ["DENSE_TENSOR", "DENSE_TENSOR_ARRAY", "SELECTED_ROWS"]
UNBOUND = ["LOD_RANK_TABLE", "TUPLE", "SIZE_T", "FEED_LIST", "PSTRING", "SPARSE_CSR"]  # in Paddle's Python
KINDS = [kind.name for kind in VarType if kind.dtype is None and kind.name not in UNBOUND]
DTYPES = [kind.name for kind in VarType if kind.dtype]


def their_type(name):
    return getattr(core.VarDesc.VarType, name)


shapes = st.lists(st.integers(-1, 2**63 - 1), max_size=4)
dtypes = st.sampled_from(DTYPES).map(their_type)
levels = st.integers(-(2**31), 2**31 - 1)
ARGUMENTS = {
    "set_type": st.sampled_from([*KINDS, *SHAPED_KINDS, "READER"]).map(their_type),
    "set_name": st.text(max_size=3),
    "set_shape": shapes,
    "set_dtype": dtypes,
    "set_shapes": st.lists(shapes, max_size=2),
    "set_dtypes": st.lists(dtypes, max_size=2),
    **dict.fromkeys(["set_lod_level", "set_legacy_lod_level"], levels),
    **dict.fromkeys(["set_lod_levels", "set_legacy_lod_levels"], st.lists(levels, max_size=2)),
    **dict.fromkeys(
        ["set_persistable", "set_need_check_feed", "set_is_parameter", "set_stop_gradient"], st.booleans()
    ),
}
GETTERS = [setter.removeprefix("set_") for setter in ARGUMENTS]
calls = st.one_of(st.tuples(st.just(setter), values) for setter, values in ARGUMENTS.items())


def outcome(variable, accessor, *arguments):
    try:
        found = getattr(variable, accessor)(*arguments)
    except RuntimeError:
        return "refused"
    if accessor == "dtypes":
        return list(map(int, found))
    return VarType.of(found) if accessor in ("type", "dtype") else found


def program_of_two_blocks():
    program = core.ProgramDesc()
    weight = program.block(0).var(b"weight")
    weight.set_shape([-1, 3])
    weight.set_dtype(their_type("BF16"))
    weight.set_legacy_lod_level(2)
    weight.set_persistable(True)
    program.block(0).append_op().set_type("relu")
    program.append_block(program.block(0)).var(b"inner").set_type(their_type("RAW"))
    return program.serialize_to_string()


@pytest.mark.paddle
@pytest.mark.parametrize("kind", [*SHAPED_KINDS, "READER"])
@given(st.lists(calls, max_size=8))
def test_any_calls_give_paddles_answers_and_bytes(kind, calls):
    program = core.ProgramDesc()
    theirs, ours = program.block(0).var(b"v"), VarDesc("v")
    for setter, value in [("set_type", their_type(kind)), *calls]:
        assert outcome(ours, setter, value) == outcome(theirs, setter, value)
    assert ours.serialize_to_string() == theirs.serialize_to_string()
    parsed = VarDesc.parse_from_string(theirs.serialize_to_string())
    assert parsed == ours
    for getter in GETTERS:
        assert outcome(parsed, getter) == outcome(theirs, getter), getter


@pytest.mark.paddle
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_refuses_what_paddle_refuses(kind):
    program = core.ProgramDesc()
    theirs = program.block(0).var(b"v")
    theirs.set_type(their_type(kind))
    ours = VarDesc("v", their_type(kind))
    for call in [("set_shape", [2]), ("set_lod_level", 1), ("set_lod_levels", [1]), *zip(GETTERS)]:
        assert outcome(ours, *call) == outcome(theirs, *call), call
    assert ours.serialize_to_string() == theirs.serialize_to_string()


def test_a_refusal_names_the_variable():
    with pytest.raises(RuntimeError, match="'embedding', which is a SELECTED_ROWS") as refusal:
        VarDesc("embedding", VarType.SELECTED_ROWS).lod_level()
    assert isinstance(refusal.value, tensorhold.Error)


@pytest.mark.paddle
def test_the_numbers_are_paddles():
    declared = protos.POOL.FindEnumTypeByName("tensorhold.paddle.Type").values
    assert dict(VarType.__members__) == dict(framework_pb2.VarType.Type.items())
    assert dict(VarType.__members__) == {value.name: value.number for value in declared}
    assert set(core.VarDesc.VarType.__members__) == {*KINDS, *DTYPES}


@pytest.mark.paddle
@pytest.mark.parametrize("dtype", PADDLE_DTYPES)
def test_every_framework_can_spell_a_dtype(dtype):
    spellings = (dtype, getattr(paddle, dtype), getattr(torch, dtype))
    assert {VarType.of(spelling).dtype for spelling in spellings} == {dtype}


@pytest.mark.parametrize(
    ("kind", "setter", "value"),
    [
        ("DENSE_TENSOR", "set_shape", [1, 2.5]),
        ("DENSE_TENSOR", "set_shape", [2**63]),
        ("DENSE_TENSOR", "set_lod_level", 2**31),
        ("DENSE_TENSOR", "set_dtype", VarType.READER),
        ("DENSE_TENSOR", "set_dtype", "int4"),
        ("DENSE_TENSOR", "set_dtype", 99),
        ("READER", "set_shapes", [[1], [None]]),
        ("READER", "set_dtypes", ["float32", "text"]),
    ],
)
def test_a_bad_value_changes_nothing(kind, setter, value):
    variable = VarDesc("v", kind)
    with pytest.raises(InvalidDataError, match="variable 'v'"):
        getattr(variable, setter)(value)
    assert variable == VarDesc("v", kind)


@pytest.mark.paddle
def test_unknown_fields_survive_a_change_and_a_copy():
    theirs = framework_pb2.VarDesc(name="v", type={"type": VarType.TUPLE, "tuple": {"element_type": [5]}})
    theirs.attrs.add(name="note", type=framework_pb2.STRING, s="kept")
    ours = VarDesc.parse_from_string(theirs.SerializeToString())
    ours.set_persistable(True)
    theirs.persistable = True
    for each in (ours, copy.copy(ours), pickle.loads(pickle.dumps(ours))):
        assert framework_pb2.VarDesc.FromString(each.serialize_to_string()) == theirs


def test_an_unknown_dtype_is_not_taken_for_bool():
    variable = VarDesc("v")
    variable.set_dtype("int64")
    newer = VarDesc.parse_from_string(variable.serialize_to_string()[:-1] + bytes([99]))
    with pytest.raises(UnsupportedError, match="'v' has an unknown dtype"):
        newer.dtype()


@pytest.mark.paddle
def test_a_program_gives_the_variables_of_all_blocks(tmp_path):
    (path := tmp_path / "model.pdmodel").write_bytes(program_of_two_blocks())
    weight, inner = load_var_descs(path)
    assert (weight.name(), weight.shape(), weight.dtype()) == ("weight", [-1, 3], VarType.BF16)
    assert (weight.lod_level(), weight.persistable()) == (2, True)
    assert (inner.name(), inner.type(), inner.persistable()) == ("inner", VarType.RAW, False)
    assert load_var_descs(str(path)) == load_var_descs(path.read_bytes()) == [weight, inner]
    with pytest.raises(tensorhold.NotFoundError, match="absent"):
        load_var_descs(tmp_path / "absent")


@pytest.mark.paddle
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: b"\x0a\x00",
        lambda data: b'{"base_code": {}}',
        lambda data: data[:20],
        lambda data: data.replace(b"weight", b"\xffeight"),
        lambda data: data.replace(b"\x12\x02\x08\x11", b"\x12\x02\x08\x63"),
    ],
    ids=["empty", "bare block", "json", "cut off", "name", "kind"],
)
def test_a_damaged_program_is_refused(damage):
    with pytest.raises(InvalidDataError):
        load_var_descs(damage(program_of_two_blocks()))


@pytest.mark.paddle
def test_stored_tensors_are_described(client, name):
    state = {
        "words": tensorhold.DenseTensor(np.zeros((5, 1), np.int64), [[0, 2], [0, 2, 5]]),
        "gradient": tensorhold.SelectedRows(np.zeros((2, 4), np.float16), rows=[7, 1], height=10),
        "odd": torch.zeros(2, dtype=torch.float8_e5m2fnuz),
    }
    client.save(state, name)
    words, gradient, odd = client.info(name).tensors
    theirs = framework_pb2.VarDesc.FromString(VarDesc.describe(words).serialize_to_string())
    described = {"tensor": {"data_type": "INT64", "dims": [5, 1]}, "legacy_lod_level": 2}
    kind = {"type": "DENSE_TENSOR", "dense_tensor": described}
    assert theirs == framework_pb2.VarDesc(name="words", type=kind, persistable=True)
    rows = VarDesc.describe(gradient, "w@GRAD")
    assert (rows.name(), rows.type(), rows.shape()) == ("w@GRAD", VarType.SELECTED_ROWS, [10, 4])
    with pytest.raises(UnsupportedError, match="'odd': Paddle has no dtype float8_e5m2fnuz"):
        VarDesc.describe(odd)


_BESIDE_OLDEST = """
import sys, tensorhold
assert "google.protobuf" not in sys.modules
weight, inner = tensorhold.load_var_descs(sys.stdin.buffer.read())
weight.set_shape([*weight.shape(), weight.dtype(), weight.lod_level()])
print(sys.modules["google.protobuf"].__version__, weight.serialize_to_string().hex())
"""


@pytest.mark.paddle
@pytest.mark.parametrize("backend", ["upb", "python"])
def test_the_oldest_protobuf_works_and_is_imported_late(backend):
    environment = {**os.environ, "PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION": backend}
    command = [oldest_python(), "-c", _BESIDE_OLDEST]
    output = subprocess.check_output(command, input=program_of_two_blocks(), env=environment)
    version, written = output.decode().split()
    project = tomllib.loads(Path(__file__).parent.with_name("pyproject.toml").read_text())["project"]
    assert f"protobuf>={version.removesuffix('.0')}" in project["dependencies"]
    theirs = framework_pb2.VarDesc.FromString(bytes.fromhex(written))
    assert theirs.type.dense_tensor.tensor.dims == [-1, 3, VarType.BF16, 2]
