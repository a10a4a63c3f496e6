"""Each parser as the product calls it, with what must hold of whatever it accepts."""

import base64
import contextlib
import functools
import hashlib
import io
import re
import tempfile
from collections.abc import Callable
from typing import NamedTuple

import msgspec
from starlette.datastructures import Headers

from tensorhold.buffers.derived import narrowed
from tensorhold.formats import dense, json_arrays, npy, npz, paddle_models, safetensors, tree_text
from tensorhold.formats.inputs import MemoryInput, StreamInput
from tensorhold.formats.pickles import reader
from tensorhold.formats.var_desc import VarDesc
from tensorhold.frameworks.live import live_source
from tensorhold.model import dtypes, slices
from tensorhold.model.checksums import seal, unseal
from tensorhold.model.errors import Error, InvalidDataError
from tensorhold.model.keys import Selection
from tensorhold.model.manifest import Manifest
from tensorhold.model.names import check_name
from tensorhold.model.streams import ChunkReader, fill, scratch
from tensorhold.model.tree import walk
from tensorhold.transfer.restore import LoadOptions, restore
from tensorhold.transfer.upload import manifest_of
from tensorhold_server.handling import uploads
from tensorhold_server.handling.queries import UploadQuery
from tensorhold_server.rest import bodies, conditions
from tests.fuzzing import calls, mutations, seeds


class Target(NamedTuple):
    parse: Callable[[bytes], object]
    seeds: list[bytes]
    mutate: Callable | None = None


@contextlib.contextmanager
def _unrefused():
    try:
        yield
    except Error as error:
        raise AssertionError("what was accepted is refused later") from error


def _contents(source):
    """Read it as an upload does."""
    elements, more = [], True
    while more:
        batch = range(len(elements), len(source.tensors))
        elements += [b"".join(map(bytes, source.chunks(tensor))) for tensor in batch]
        more = source.advance()
    manifest = manifest_of(source)
    with _unrefused():
        manifest.check_tree()
        assert list(map(len, elements)) == [spec.nbytes for spec in source.tensors]
        return seal(manifest), elements


def _export(source):
    for module in (dense, npy, safetensors, json_arrays, tree_text):
        with contextlib.suppress(Error):
            file = module.export(source, True)
            assert sum(map(len, file.chunks())) == file.size


def _trickled(data):
    return ChunkReader(data[at : at + 61] for at in range(0, len(data), 61))


def _upload(format_name, data):
    """A body means the same whether it is at hand or comes from a pipe."""
    query, outcomes = UploadQuery(format=format_name), []
    for body in (StreamInput(_trickled(data), None, tempfile.TemporaryFile), MemoryInput(data)):
        try:
            outcomes.append(_contents(uploads._parse(body, query)))
        except Error:
            outcomes.append(None)
    assert outcomes[0] == outcomes[1]
    if outcomes[0] is None:
        raise InvalidDataError("both refuse it")
    _export(uploads._parse(MemoryInput(data), query))


def _load(source):
    _contents(source)
    # A generator's state would import Paddle.
    if b"paddle.GeneratorState" not in manifest_of(source).tree_document:
        restore(source, LoadOptions(framework="numpy"))


def _variable(data):
    variable = VarDesc.parse_from_string(data)
    for accessor in ("shape", "dtype", "lod_level", "shapes", "dtypes", "lod_levels", "__repr__"):
        with contextlib.suppress(Error):
            getattr(variable, accessor)()
    with _unrefused():
        assert VarDesc.parse_from_string(variable.serialize_to_string()) == variable


def _manifest(data):
    manifest = unseal(seal(msgspec.Raw(data)), Manifest, "the manifest", InvalidDataError)
    manifest.check()
    with _unrefused():
        for key, tensor in walk.tensor_keys(manifest.tree):
            assert walk.subtree(manifest.tree, key) == tensor
        manifest.keys_of(range(len(manifest.tensors)))
        walk.select(manifest.tree, Selection(exclude="w"))


def _manifest_seeds(folder):
    store = calls.filled_store(folder)
    return [msgspec.msgpack.encode(store.open(ref, False).manifest()) for ref in calls.REFS]


_SOURCE = live_source(seeds.FULL_TREE)


def _choice(data):
    """The text of a parameter, after a byte that says which."""
    text = data[1:].decode(errors="replace")
    match data[:1]:
        case b"i":
            _export(narrowed(_SOURCE, walk.subtree(_SOURCE.tree, "w"), None, slices.parse_index(text), None))
        case b"q":
            with_lod = walk.subtree(_SOURCE.tree, "more/0")
            _export(narrowed(_SOURCE, with_lod, None, None, slices.parse_sequences(text)))
        case b"s":
            _contents(
                uploads._parse(MemoryInput(b"[1, 2]"), UploadQuery(shape=str(slices.parse_shape(text))))
            )
        case b"k":
            walk.subtree(_SOURCE.tree, text)
        case b"g":
            walk.select(_SOURCE.tree, Selection(text))
        case b"d":
            dtypes.parse(text)
        case _:
            check_name(text)


def _headers(text):
    return Headers(raw=[tuple(line.partition(b":")[::2]) for line in text.split(b"\n")])


def _range(data):
    headers, size = _headers(data), 100
    wanted = conditions.evaluate(headers, '"e"', size, 1, lambda: True)
    if isinstance(wanted, range):
        assert 0 <= wanted.start < wanted.stop <= size
        first, last = re.findall("([0-9]*)-([0-9]*)", headers["range"])[0]
        span = slice(int(first), int(last or size) + 1) if first else slice(-int(last), None)
        assert wanted == range(size)[span]


def _body(data):
    head, _, body = data.partition(b"\n\n")
    file, _ = bodies.file_in(_trickled(body), len(body), _headers(head))
    count = fill(file, found := scratch(len(body) + 1))
    assert bytes(found[:count]) in body


_DIGEST = base64.b64encode(hashlib.sha256(b"abc").digest())
_FIXED = {
    "dense": Target(functools.partial(_upload, "dense"), seeds.DENSE),
    "safetensors": Target(
        functools.partial(_upload, "safetensors"), seeds.SAFETENSORS, mutations.of_safetensors
    ),
    "npy": Target(functools.partial(_upload, "npy"), seeds.NPY),
    "npz": Target(lambda data: _load(npz.read(npz.open_archive(io.BytesIO(data)), len(data))), seeds.NPZ),
    "json": Target(functools.partial(_upload, None), seeds.JSON, mutations.of_json),
    "pickle": Target(lambda data: _load(reader.read(MemoryInput(data))), seeds.PICKLES),
    "var-desc": Target(_variable, seeds.VARIABLES),
    "program": Target(paddle_models.parameters, seeds.PROGRAMS, mutations.of_json),
    "choices": Target(
        _choice, [b"i[-2:9:2, ...]", b"i::-1,0", b"q0:1", b"s2x1", b"ko/b/0", b"g[m-p]*/?", b"d<f4", b"na/b"]
    ),
    "range": Target(_range, [b'range:bytes=5-20\nif-range:"e"', b'range:bytes=-5\nif-match:"e", *']),
    "multipart": Target(
        _body,
        [
            b'content-type:multipart/form-data; boundary="b"\n\n' + seeds.FORM,
            b"content-digest:sha-256=:%b:\n\nabc" % _DIGEST,
        ],
    ),
}
TARGETS = {
    **{name: lambda _, target=target: target for name, target in _FIXED.items()},
    "manifest": lambda folder: Target(_manifest, _manifest_seeds(folder), mutations.of_msgpack),
    "calls": lambda folder: Target(*calls.prepare(folder), mutations.of_msgpack),
}
"""Each makes its target, given an empty folder."""
