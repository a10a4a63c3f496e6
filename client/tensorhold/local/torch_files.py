"""The files of `torch.save`, which torch itself reads and writes."""

import io
import pickle
import re
import sys
import zipfile
from typing import IO, Any

from tensorhold import frameworks
from tensorhold.formats.fitting import fitted
from tensorhold.formats.inputs import Input
from tensorhold.formats.pickles.allowed import refusal
from tensorhold.formats.pickles.arrays import WAY_OUT
from tensorhold.frameworks.live import live_source
from tensorhold.model.errors import InvalidDataError, UnsupportedError, some
from tensorhold.model.source import Source
from tensorhold.model.tensors import TensorSpec
from tensorhold.transfer.restore import LoadOptions, restore

_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def is_legacy(data: Input) -> bool:
    """Before 1.6, torch wrote several pickles, of which the first is a magic number."""
    return bytes(data.peek(24)).find(b"\x8a\x0a" + _LEGACY_MAGIC) in (2, 11)


def is_archive(archive: zipfile.ZipFile) -> bool:
    return any(name.endswith("/data.pkl") for name in archive.namelist())


def _torch() -> Any:
    if not frameworks.installed("torch"):
        raise UnsupportedError("torch's files are read and written by torch, which is not installed")
    frameworks.named("torch")
    return sys.modules["torch"]


def read(file: IO[bytes], path: str | None, allow_pickle: bool) -> Source:
    """An archive with a `path` is mapped, so that only the chosen tensors are read."""
    torch = _torch()
    if not allow_pickle and torch.__version__ < "2.6":
        raise UnsupportedError(
            "before 2.6, torch's weights_only loader can be made to run code; upgrade torch"
        )
    # Given a path that ends so, torch takes the file for safetensors.
    mapped = path is not None and not path.endswith(".safetensors")
    try:
        state = torch.load(path if mapped else file, "cpu", weights_only=not allow_pickle, mmap=mapped)
    except Exception as error:  # torch's loader fails in many ways
        if named := re.search(r"GLOBAL (\S+)", str(error)):
            raise refusal(named[1]) from None
        if not allow_pickle and "not in the zipfile format" in str(error):
            raise UnsupportedError(
                f"this torch's weights_only loader reads no file in the format from before 1.6; {WAY_OUT}"
            ) from None
        raise InvalidDataError(f"torch cannot read it: {error}") from error
    try:
        return live_source(state, allow_pickle=allow_pickle, objects=False)
    except UnsupportedError as error:
        raise UnsupportedError(str(error).replace("cannot save", "cannot load", 1)) from None


def _holds(spec: TensorSpec) -> bool:
    return spec.dtype not in ("int4", "uint4") and spec.dtype in vars(_torch())


def write(state: object, source: Source, file: IO[bytes], *, lossy: bool, allow_pickle: bool) -> None:
    """`source` describes `state`, which is made of it if it is None. `file` must be readable."""
    torch = _torch()
    if state is None or not all(spec.framework == "torch" and spec.is_bare for spec in source.tensors):
        source = fitted(source, "a torch file", _holds, lossy, lod=False)
        state = restore(source, LoadOptions(framework="torch", allow_pickle=allow_pickle))
    alone = file if file.readable() and not file.tell() else io.BytesIO()
    try:
        torch.save(state, alone)
    except RuntimeError as error:
        if isinstance(error.__context__, OSError):  # torch hides a full disk behind an error of its own
            raise error.__context__ from None
        raise UnsupportedError(f"torch cannot save it: {error}") from error
    if not allow_pickle and (find := getattr(torch.serialization, "get_unsafe_globals_in_checkpoint", None)):
        end = alone.tell()
        alone.seek(0)
        try:
            unsafe = find(alone)
        except pickle.UnpicklingError as error:
            unsafe = [str(error)]
        if unsafe:
            raise UnsupportedError(
                f"torch's weights_only loader would refuse {some(sorted(unsafe))}; convert such values to "
                "plain Python ones, choose format='pickle', or pass allow_pickle=True to both save and load"
            )
        alone.seek(end)
    if alone is not file:
        assert isinstance(alone, io.BytesIO)
        file.write(alone.getvalue())
