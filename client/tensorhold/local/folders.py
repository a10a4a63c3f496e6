"""What is spread over several files, as one source."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import IO

import msgspec

from tensorhold.formats import dense, paddle_checkpoints, paddle_models, safetensors
from tensorhold.formats.assembled import gathered, tensors_by_name
from tensorhold.formats.inputs import FileInput, Input, MemoryInput
from tensorhold.formats.sniff import sniff
from tensorhold.local import files
from tensorhold.local.errors import naming, system_errors
from tensorhold.model.errors import ConflictError, InvalidDataError, some
from tensorhold.model.source import Readable, Source
from tensorhold.model.tensors import TensorSpec

INDEX_SUFFIX = ".index.json"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin", "model_state.pdparams")
"""What Hugging Face and PaddleNLP call a model that is not sharded."""


def _identity(file: IO[bytes]) -> tuple[int, int, int]:
    status = os.fstat(file.fileno())
    return status.st_ino, status.st_size, status.st_mtime_ns


class _MemberBuffer(msgspec.Struct):
    path: Path
    identity: tuple[int, int, int]
    start: int
    view: None = None

    def copy_out(self, offset: int, into: memoryview) -> None:
        with system_errors(str(self.path)), self.path.open("rb") as file:
            file.seek(self.start + offset)
            if file.readinto(into) != len(into) or _identity(file) != self.identity:
                raise ConflictError(f"{self.path} changed while it was read")


class _MemberInput(FileInput):
    """Its tensors open the file anew, since a folder may have more files than a process can keep open."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        super().__init__(file)
        self._path, self._identity = path, _identity(file)

    def _buffer(self, spec: TensorSpec) -> Readable:
        return _MemberBuffer(self._path, self._identity, self.position)


@contextlib.contextmanager
def _member(path: Path) -> Iterator[tuple[IO[bytes], Input]]:
    with naming(str(path)):
        if path.exists() and not path.is_file():  # opening a pipe would hang
            raise InvalidDataError("it is not a regular file")
        with path.open("rb") as file:
            yield file, _MemberInput(file, path)


def _content(path: Path) -> bytes:
    with _member(path) as (file, _):
        return file.read()


def _inside(folder: Path, name: str) -> Path:
    """The path of a file that another file names."""
    if PurePath(name).is_absolute() or ".." in PurePath(name).parts or "\0" in name:
        raise InvalidDataError(f"{folder} lists the file {name!r}, which is outside it")
    return folder / name


def _listed_file(folder: Path, name: str, wishes: files.Wishes) -> Source:
    with _member(path := _inside(folder, name)) as (file, data):
        return files.read(file, data, wishes, str(path))


def read(folder: Path, wishes: files.Wishes) -> Source:
    names = sorted(os.listdir(folder))
    if ids := [name for name in names if re.fullmatch(r"\d+\.metadata", name)]:
        metadata = _content(folder / max(ids, key=lambda name: int(name.partition(".")[0])))
        return paddle_checkpoints.read(MemoryInput(metadata), lambda name: _listed_file(folder, name, wishes))
    options = wishes.paddle
    if options.model_filename or options.params_filename or "__model__" in names:
        program = folder / (options.model_filename or "__model__")
        return model(folder / options.params_filename if options.params_filename else folder, program)
    for whole in _WEIGHTS:
        if whole + INDEX_SUFFIX in names:
            if whole in names:
                raise InvalidDataError(f"{folder} has both {whole} and an index of shards; load one of them")
            return sharded(folder / (whole + INDEX_SUFFIX), wishes)
        if whole in names:
            return _listed_file(folder, whole, wishes)
    indexes = [name for name in names if name.endswith(INDEX_SUFFIX)]
    if len(indexes) > 1:
        raise InvalidDataError(f"{folder} has {some(indexes)}; load one of them")
    if indexes:
        return sharded(folder / indexes[0], wishes)
    paths = sorted(path for path in folder.rglob("*") if not path.is_dir())
    if not paths:
        raise InvalidDataError(f"{folder} has no files")
    return _one_tensor_files(folder, [str(path.relative_to(folder)) for path in paths])


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def sharded(index: Path, wishes: files.Wishes) -> Source:
    """A Hugging Face model, by the index that says which file has each tensor."""
    try:
        places = msgspec.json.decode(_content(index), type=_Index).weight_map
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidDataError(f"{index} is not an index of shards: {error}") from None
    shards = {name: _listed_file(index.parent, name, wishes) for name in dict.fromkeys(places.values())}
    found = {name: tensors_by_name(shard) for name, shard in shards.items()}
    for key, name in places.items():
        if key not in found[name]:
            raise InvalidDataError(f"{index} puts {key!r} in {name}, which lacks it")
    if unlisted := [key for keys in found.values() for key in keys if key not in places]:
        raise InvalidDataError(f"{index} does not list {some(unlisted)}, which its shards have")
    source = gathered({key: (shards[name], found[name][key]) for key, name in places.items()})
    metadata = [safetensors.metadata_of(shard.tree) or {} for shard in shards.values()]
    if any(metadata):
        merged = {key: text for entries in metadata for key, text in entries.items()}
        source.tree = safetensors.with_metadata(source.tree, merged)
    return source


def _one_tensor_files(folder: Path, names: list[str]) -> Source:
    found = {}
    for name in names:
        with _member(_inside(folder, name)) as (_, data):
            if sniff(data) != "dense" or (source := dense.read(data)).tree != 0:
                raise InvalidDataError(
                    "it is not one dense tensor, and its folder is no checkpoint or sharded model; "
                    "load a file rather than the folder"
                )
            found[name] = source, 0
    return gathered(found)


def program_of(prefix: str) -> Path | None:
    """The program of the model that was exported to this prefix."""
    found = list(filter(Path.is_file, (Path(prefix + ".json"), Path(prefix + ".pdmodel"))))
    # Beside a .pdmodel, a .json may be some configuration instead.
    if len(found) > 1 and b'"base_code"' not in _content(found[0]):
        return found[1]
    return next(iter(found), None)


def model(parameters: Path, program: Path, info: Path | None = None) -> Source:
    """An exported model's parameters, from a combined file or from a folder with a file for each."""
    content = _content(program)
    with naming(str(program)):
        found = paddle_models.parameters(content)
    if parameters.is_dir():
        return _one_tensor_files(parameters, sorted(found))
    with _member(parameters) as (_, data):
        source = gathered({}) if data.at_end() else dense.read(data)
        paddle_models.name_streams(source, found)
    if info and info.is_file():
        paddle_models.use_structured_names(source, _content(info))
    return files.as_paddle(source)
