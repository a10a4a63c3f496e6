"""`save` and `load`: on `th://` names through a client made from the environment, or on local files.

The code for files is imported at its first use, which keeps `import tensorhold` quick.
"""

import functools
import io
import os
from concurrent.futures import Future
from typing import Any

from tensorhold.client import SCHEME, Client, Loaded
from tensorhold.local import codec
from tensorhold.local.codec import load_dense_tensor_from_memory, save_dense_tensor_to_memory
from tensorhold.local.places import place_of, reading, writing
from tensorhold.model.errors import InvalidDataError
from tensorhold.model.versions import Version

__all__ = [
    "async_save",
    "load",
    "load_dense_tensor",
    "load_dense_tensor_from_memory",
    "resume",
    "save",
    "save_dense_tensor",
    "save_dense_tensor_to_memory",
]

Where = str | os.PathLike[str] | io.BytesIO


def save(obj: Any, path: Where, protocol: int = 4, **options: Any) -> Version | None:
    """Store a tensor or a tree: as the next version of `th://NAME`, or in a file or an `io.BytesIO`.

    A name takes the options of `Client.save`, and gives the new version. A file is replaced atomically
    and durably. It takes `paddle.save`'s options, `allow_pickle`, and these:

    Args:
        format: "pickle", "dense", "safetensors", "npy", "npz" or "torch". By default the suffix decides,
            and any that names no format means Paddle's pickle.
        lossy: Go without what the format cannot hold, rather than refuse the save.
    """
    if isinstance(path, str) and path.startswith(SCHEME):
        return _client().save(obj, path, protocol=protocol, **options)
    from tensorhold.local import saving

    saving.save(obj, place_of(path), protocol=protocol, **options)
    return None


def load(path: Where, **options: Any) -> Any:
    """Give back what is in `th://NAME`, a file, a folder or an `io.BytesIO`.

    The options are `Client.load`'s. What is local takes none of those for versions, ranks or `timeout`.
    """
    if isinstance(path, str) and path.startswith(SCHEME):
        return _client().load(path, **options)
    from tensorhold.local import loading

    return loading.load(place_of(path), **options)


def async_save(obj: Any, name: str, **options: Any) -> Future[Version]:
    """`save` to `th://NAME` in the background. It returns once later changes cannot reach the version."""
    return _client().async_save(obj, _stored_name(name), **options)


def resume(name: str, *, into: Any, **options: Any) -> Loaded | None:
    """`load` `th://NAME` into this state, or give None if it has no version yet."""
    return _client().resume(_stored_name(name), into=into, **options)


def _stored_name(name: object) -> str:
    if not (isinstance(name, str) and name.startswith(SCHEME)):
        raise InvalidDataError(f"this function is for a str of the form th://NAME, not for {name!r}")
    return name


def save_dense_tensor(tensor: Any, path: Where) -> int:
    """Write one tensor's dense stream to a file, or at a buffer's position. Returns where it ends."""
    place, export = place_of(path), codec.export(tensor)
    with writing(place) as file:
        file.writelines(export.chunks())
    return export.size if isinstance(place, str) else place.tell()


def load_dense_tensor(
    path: Where, *, offset: int | None = None, framework: str | None = None
) -> tuple[Any, int]:
    """Read one dense stream. Returns the tensor and where it ends, which is the `offset` of the next.

    By default a file is read from its start, and a buffer from its position.
    """
    if offset is not None and (type(offset) is not int or offset < 0):
        raise InvalidDataError(f"offset is a whole number from 0, not {offset!r}")
    with reading(place_of(path), offset) as (_, data):
        return codec.decode(data, framework), data.position


def _client() -> Client:
    return _client_of(os.environ.get("TENSORHOLD_URL"), os.environ.get("TENSORHOLD_TOKEN"))


@functools.lru_cache(maxsize=8)
def _client_of(url: str | None, token: str | None) -> Client:
    return Client(url, token=token)
