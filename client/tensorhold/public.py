"""What `import tensorhold` offers."""

from tensorhold import lod
from tensorhold.api import (
    async_save,
    load,
    load_dense_tensor,
    load_dense_tensor_from_memory,
    resume,
    save,
    save_dense_tensor,
    save_dense_tensor_to_memory,
)
from tensorhold.client import Client, Loaded
from tensorhold.formats.dtype_pairs import to_complex_dtype, to_real_dtype
from tensorhold.formats.var_desc import VarDesc, VarKindError, VarType, load_var_descs
from tensorhold.model.access import NewToken, Token
from tensorhold.model.errors import (
    ConflictError,
    CorruptError,
    DeadlineError,
    DeniedError,
    Error,
    ForbiddenError,
    InvalidDataError,
    MissedEventsError,
    NoSpaceError,
    NotFoundError,
    NoVersionError,
    UnavailableError,
    UnhealthyError,
    UnsupportedError,
)
from tensorhold.model.inspection import Change, Diff, TensorStats
from tensorhold.model.places import DeviceUse
from tensorhold.model.tensors import DenseTensor, SelectedRows, Shard, Shards
from tensorhold.model.versions import Info, Keep, TensorInfo, Version
from tensorhold.model.watching import Event, Hold
from tensorhold.printing import set_printoptions, to_dense_string, to_print_var_string, to_string
from tensorhold.transfer.background import wait

__all__ = [
    "Change",
    "Client",
    "ConflictError",
    "CorruptError",
    "DeadlineError",
    "DeniedError",
    "DenseTensor",
    "DeviceUse",
    "Diff",
    "Error",
    "Event",
    "ForbiddenError",
    "Hold",
    "Info",
    "InvalidDataError",
    "Keep",
    "Loaded",
    "MissedEventsError",
    "NewToken",
    "NoSpaceError",
    "NoVersionError",
    "NotFoundError",
    "SelectedRows",
    "Shard",
    "Shards",
    "TensorInfo",
    "TensorStats",
    "Token",
    "UnavailableError",
    "UnhealthyError",
    "UnsupportedError",
    "VarDesc",
    "VarKindError",
    "VarType",
    "Version",
    "async_save",
    "load",
    "load_dense_tensor",
    "load_dense_tensor_from_memory",
    "load_var_descs",
    "lod",
    "resume",
    "save",
    "save_dense_tensor",
    "save_dense_tensor_to_memory",
    "set_printoptions",
    "to_complex_dtype",
    "to_dense_string",
    "to_print_var_string",
    "to_real_dtype",
    "to_string",
    "wait",
]
