"""Valid inputs for the fuzzer to start from."""

import io
import json
import pickle
import struct
from collections import OrderedDict, defaultdict, deque
from pathlib import PosixPath

import numpy as np

from tensorhold.formats import dense, safetensors
from tensorhold.formats.var_desc import VarDesc, VarType
from tensorhold.frameworks.live import live_source
from tensorhold.model.tensors import DenseTensor, SelectedRows

ARRAY = np.arange(6, dtype="float32").reshape(3, 2)
ARRAYS = [ARRAY, np.asfortranarray(ARRAY), ARRAY.astype(">i2"), np.array(True), np.zeros((0, 2), "c8")]
WRAPPED = [DenseTensor(ARRAY, [[0, 2], [0, 1, 3]]), SelectedRows(ARRAY, [4, 0, 4], 9)]
PLAIN = [None, 2**70, 1j, b"x", {1}, frozenset("a"), PosixPath("a"), np.float16(1), 0.5]
TREE = {"w": ARRAY, "o": OrderedDict(a=ARRAYS[2], b=(ARRAY + 1, 3)), (1, "k"): PLAIN}
FULL_TREE = {**TREE, "more": [*WRAPPED, range(3), bytearray(2), deque([1], 2), defaultdict(list, a=[])]}


def _exported(format_module, state):
    return b"".join(map(bytes, format_module.export(live_source(state)).chunks()))


def _saved(save, *arrays):
    save(file := io.BytesIO(), *arrays)
    return file.getvalue()


DENSE = [_exported(dense, state) for state in (ARRAY, *WRAPPED, [ARRAY, np.array(1)])]
DENSE.append(dense.encode_header("int8", [2], align_from=0) + b"ab")
NPY = [_saved(np.save, array) for array in ARRAYS]
NPZ = [_saved(save, *ARRAYS[:3]) for save in (np.savez, np.savez_compressed)]

_described = OrderedDict(a=ARRAY, b=np.zeros(0, "u1"), c=np.array(1))
_described.metadata = {"format": "pt"}
SAFETENSORS = [_exported(safetensors, state) for state in (ARRAY, _described)]

JSON = [
    json.dumps(document).encode()
    for document in (
        [[1, 2.5], ["NaN", -3]],
        {"w": [True], "cfg": {"n": ["a"], "x": None}, "list": [{"dtype": "bf16", "data": [1]}]},
        {"dtype": "complex64", "shape": [2], "lod": [[0, 2]], "data": [[1, 2], [3, 4]]},
        {"dtype": "u8", "shape": [1, 2], "rows": [3], "height": 5, "data": [1, 2]},
    )
]

_noted = np.ones(2, np.dtype("u2", metadata={"tensorhold": {"dtype": "bfloat16", "lod": [[0, 2]]}}))
_pieces = {
    "a": ARRAY[0],
    "b": ARRAY[1],
    "UnpackBigParamInfor@@": {"w": {"OriginShape": (2, 2), "slices": "ab"}},
}
_named = {"w": _noted, "v": ARRAY, "u": ARRAY + 1, "StructuredToParameterName@@": {"w": "linear_0.w_0"}}
PICKLES = [pickle.dumps(state, 4) for state in (TREE, _pieces, _named, ("name", ARRAYS[1]))]
PICKLES += [pickle.dumps(_named, protocol) for protocol in (2, 3, 5)]


def _field(number, payload):
    return struct.pack("BB", number << 3 | 2, len(payload)) + payload


_tensor, _reader = VarDesc("w"), VarDesc("r", VarType.READER)
_tensor.set_shape([-1, 3])
_tensor.set_dtype("float32")
_tensor.set_persistable(True)
_reader.set_shapes([[1], [2, 3]])
_pir = {"#": "p", "OA": [1], "A": [0, 0, 0, "w"], "O": {"TT": {"D": [0, [2, 3]]}}}
VARIABLES = [variable.serialize_to_string() for variable in (_tensor, _reader)]
PROGRAMS = [
    _field(1, b"\x08\0\x10\0" + b"".join(_field(3, variable) for variable in VARIABLES)),
    json.dumps({"program": {"regions": [{"blocks": [{"ops": [_pir]}]}]}}).encode(),
]

FORM = b'--b\r\nContent-Disposition: form-data; name="f"; filename="x"\r\n\r\nabc\r\n--b--\r\n'
