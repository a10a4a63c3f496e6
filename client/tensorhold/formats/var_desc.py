"""Paddle's descriptions of variables, and the programs (`.pdmodel`) that list them."""

import enum
import operator
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from tensorhold.formats import dense
from tensorhold.model import dtypes
from tensorhold.model.errors import Error, InvalidDataError, NotFoundError, UnsupportedError
from tensorhold.model.versions import TensorInfo

_VARIABLE, _PROGRAM = "tensorhold.paddle.VarDesc", "tensorhold.paddle.ProgramDesc"


def _protos() -> ModuleType:
    from tensorhold.formats import protos  # protobuf is slow to import, and few callers need it

    return protos


class VarKindError(Error, RuntimeError):
    """The accessor does not apply to a variable of this kind."""


class VarType(enum.IntEnum):
    """The types of elements and the kinds of variables, which Paddle numbers together."""

    BOOL = 0
    INT16 = 1
    INT32 = 2
    INT64 = 3
    FP16 = 4
    FP32 = 5
    FP64 = 6
    DENSE_TENSOR = 7
    SELECTED_ROWS = 8
    FEED_MINIBATCH = 9
    FETCH_LIST = 10
    STEP_SCOPES = 11
    LOD_RANK_TABLE = 12
    DENSE_TENSOR_ARRAY = 13
    PLACE_LIST = 14
    READER = 15
    RAW = 17
    TUPLE = 18
    SIZE_T = 19
    UINT8 = 20
    INT8 = 21
    BF16 = 22
    COMPLEX64 = 23
    COMPLEX128 = 24
    STRING = 25
    STRINGS = 26
    VOCAB = 27
    FEED_LIST = 28
    PSTRING = 29
    SPARSE_COO = 30
    SPARSE_CSR = 31
    FP8_E4M3FN = 32
    FP8_E5M2 = 33
    UINT16 = 36
    UINT32 = 37
    UINT64 = 38

    @classmethod
    def of(cls, value: object) -> "VarType":
        """The member for a number, a member's name, Paddle's own member, or any spelling of a dtype."""
        # The name comes first: `paddle.dtype` has other numbers.
        name = getattr(value, "name", value)
        if isinstance(name, str) and name in cls.__members__:
            return cls[name]
        if isinstance(name, int):
            if name not in list(map(int, cls)):
                raise InvalidDataError(f"{name} is not the number of a VarType")
            return cls(name)
        if (dtype := dtypes.parse(value)) not in dense.TYPE_NUMBERS:
            raise UnsupportedError(f"Paddle has no dtype {dtype}")
        return cls(dense.TYPE_NUMBERS[dtype])

    @property
    def dtype(self) -> str | None:
        """The name of the dtype, such as "float32", or None for a kind of variable."""
        return next((dtype for dtype, number in dense.TYPE_NUMBERS.items() if number == self), None)


# Where each kind keeps its description in the VarType message.
_LEVELLED = {VarType.DENSE_TENSOR: "dense_tensor", VarType.DENSE_TENSOR_ARRAY: "tensor_array"}
_SHAPED = {
    **{kind: f"{field}.tensor" for kind, field in _LEVELLED.items()},
    VarType.SELECTED_ROWS: "selected_rows",
    VarType.STRINGS: "strings",
    VarType.VOCAB: "vocab",
    VarType.SPARSE_COO: "sparse_coo",
}
_PLURAL = {VarType.READER: "reader"}


def _flag(field: str) -> tuple[Callable[["VarDesc"], bool], Callable[["VarDesc", bool], None]]:
    def get(self: "VarDesc") -> bool:
        return bool(getattr(self._message, field))

    def set_(self: "VarDesc", value: bool) -> None:
        setattr(self._message, field, bool(value))

    return get, set_


class VarDesc:
    """The name, kind, shape and dtype of a variable, with the accessors of Paddle's class of that name."""

    def __init__(self, name: str, type: object = VarType.DENSE_TENSOR) -> None:
        self._message: Any = _protos().message(_VARIABLE)()
        self.set_name(name)
        self.set_type(type)

    @classmethod
    def describe(cls, tensor: TensorInfo, name: str | None = None) -> Self:
        """A stored tensor, from `Client.info(...).tensors`, as a persistable variable named by its key."""
        kind = VarType.DENSE_TENSOR if tensor.height is None else VarType.SELECTED_ROWS
        variable = cls(tensor.key if name is None else name, kind)
        variable.set_dtype(tensor.dtype)
        # The shape of selected rows is that of the tensor which they are rows of.
        variable.set_shape(tensor.shape if tensor.height is None else (tensor.height, *tensor.shape[1:]))
        if tensor.lod:
            variable.set_legacy_lod_level(len(tensor.lod))
        variable.set_persistable(True)
        return variable

    @classmethod
    def parse_from_string(cls, data: bytes) -> Self:
        return cls._holding(_protos().parse(_VARIABLE, data))

    @classmethod
    def _holding(cls, message: Any) -> Self:
        if not message.HasField("name") or not isinstance(message.name, str):
            raise InvalidDataError("not a Paddle variable: it has no name, or one that is not UTF-8")
        if not message.type.HasField("type"):
            raise InvalidDataError(f"the kind of the variable {message.name!r} is missing or unknown")
        variable = cls.__new__(cls)
        variable._message = message
        return variable

    def serialize_to_string(self) -> bytes:
        return bytes(self._message.SerializeToString())

    def name(self) -> str:
        return str(self._message.name)

    def set_name(self, name: str) -> None:
        try:
            self._message.name = str.encode(name)
        except (TypeError, ValueError):
            raise InvalidDataError(f"the name of a variable is text, not {name!r}") from None

    def type(self) -> VarType:
        return VarType(self._message.type.type)

    def set_type(self, type: object) -> None:
        self._message.type.type = VarType.of(type)

    persistable, set_persistable = _flag("persistable")
    need_check_feed, set_need_check_feed = _flag("need_check_feed")
    is_parameter, set_is_parameter = _flag("is_parameter")
    stop_gradient, set_stop_gradient = _flag("stop_gradient")

    def shape(self) -> list[int]:
        return list(self._part("shape", _SHAPED).dims)

    def set_shape(self, shape: Iterable[int]) -> None:
        _put_shape(self._part("set_shape", _SHAPED), self._integers(shape, 64))

    def dtype(self) -> VarType:
        return self._dtype_in(self._part("dtype", _SHAPED))

    def set_dtype(self, dtype: object) -> None:
        self._part("set_dtype", _SHAPED).data_type = self._element_type(dtype)

    def legacy_lod_level(self) -> int:
        return int(self._part("legacy_lod_level", _LEVELLED).legacy_lod_level)

    def set_legacy_lod_level(self, level: int) -> None:
        self._part("set_legacy_lod_level", _LEVELLED).legacy_lod_level = self._integers([level], 32)[0]

    def shapes(self) -> list[list[int]]:
        return [list(each.tensor.dims) for each in self._part("shapes", _PLURAL).dense_tensor]

    def set_shapes(self, shapes: Iterable[Iterable[int]]) -> None:
        reader = self._part("set_shapes", _PLURAL)
        for each, shape in _resized(reader, [self._integers(shape, 64) for shape in shapes]):
            _put_shape(each.tensor, shape)

    def dtypes(self) -> list[VarType]:
        return [self._dtype_in(each.tensor) for each in self._part("dtypes", _PLURAL).dense_tensor]

    def set_dtypes(self, dtypes: Iterable[object]) -> None:
        reader = self._part("set_dtypes", _PLURAL)
        for each, dtype in _resized(reader, list(map(self._element_type, dtypes))):
            each.tensor.data_type = dtype

    def legacy_lod_levels(self) -> list[int]:
        return [each.legacy_lod_level for each in self._part("legacy_lod_levels", _PLURAL).dense_tensor]

    def set_legacy_lod_levels(self, levels: Iterable[int]) -> None:
        reader = self._part("set_legacy_lod_levels", _PLURAL)
        for each, level in _resized(reader, self._integers(levels, 32)):
            each.legacy_lod_level = level

    lod_level, set_lod_level = legacy_lod_level, set_legacy_lod_level
    lod_levels, set_lod_levels = legacy_lod_levels, set_legacy_lod_levels

    def __eq__(self, other: object) -> bool:
        return isinstance(other, VarDesc) and self.serialize_to_string() == other.serialize_to_string()

    def __reduce__(self) -> tuple[Callable[[bytes], Self], tuple[bytes]]:
        # Classes that were built at run time cannot be pickled.
        return self.parse_from_string, (self.serialize_to_string(),)

    def __repr__(self) -> str:
        shape = f" {self.shape()}" if self.type() in _SHAPED else ""
        return f"<VarDesc {self.name()!r}: {self.type().name}{shape}>"

    def _part(self, accessor: str, paths: dict[VarType, str]) -> Any:
        if (kind := self.type()) not in paths:
            raise VarKindError(
                f"{accessor}() is unavailable for the variable {self.name()!r}, which is a {kind.name}; "
                f"it is for {', '.join(fit.name for fit in paths)}"
            )
        return operator.attrgetter(paths[kind])(self._message.type)

    def _dtype_in(self, tensor: Any) -> VarType:
        if _protos().has_unknown_value(tensor, "data_type"):
            raise UnsupportedError(f"the variable {self.name()!r} has an unknown dtype")
        return VarType(tensor.data_type)

    def _element_type(self, dtype: object) -> VarType:
        try:
            if (found := VarType.of(dtype)).dtype is None:
                raise InvalidDataError(f"{found.name} is not a dtype")
        except InvalidDataError as error:
            raise error.__class__(f"the variable {self.name()!r}: {error}") from None
        return found

    def _integers(self, values: Iterable[int], bits: int) -> list[int]:
        """Checked up front, so that a refused setter changes nothing."""
        try:
            numbers = list(map(operator.index, values))
            if all(-(1 << bits - 1) <= number < 1 << bits - 1 for number in numbers):
                return numbers
        except TypeError:
            pass
        raise InvalidDataError(f"the variable {self.name()!r} takes {bits}-bit integers, not {values!r}")


def _put_shape(tensor: Any, shape: list[int]) -> None:
    tensor.SetInParent()  # a 0-d shape sets no field, but Paddle writes its empty message
    tensor.dims[:] = shape


def _resized(reader: Any, values: list[Any]) -> Iterable[tuple[Any, Any]]:
    """Pair each value with a tensor of the reader. As in Paddle, another count starts them all afresh."""
    reader.SetInParent()
    if len(reader.dense_tensor) != len(values):
        del reader.dense_tensor[:]
        for _ in values:
            reader.dense_tensor.add()
    return zip(reader.dense_tensor, values, strict=True)


def read_program(data: bytes) -> list[VarDesc]:
    """The variables of all blocks of a serialized program, in the order in which it lists them."""
    blocks = _protos().parse(_PROGRAM, data).blocks
    # Many byte strings parse as a message of unknown fields.
    if not blocks or not all(block.HasField("idx") and block.HasField("parent_idx") for block in blocks):
        raise InvalidDataError("not a Paddle program (.pdmodel): it has no blocks, or one without an index")
    return [VarDesc._holding(variable) for block in blocks for variable in block.vars]


def load_var_descs(model: str | os.PathLike[str] | bytes) -> list[VarDesc]:
    """The variables of a `.pdmodel`, given its path or its bytes."""
    if not isinstance(model, str | os.PathLike):
        return read_program(model)
    try:
        return read_program(Path(model).read_bytes())
    except FileNotFoundError:
        raise NotFoundError(f"there is no file {os.fspath(model)!r}") from None
