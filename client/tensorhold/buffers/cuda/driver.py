"""CUDA through the driver's own library, so that a client needs nothing but its framework."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from tensorhold.buffers.cuda.runtime import NON_BLOCKING, PORTABLE, SLEEPING_EVENT, CudaError

_LAZY_PEER_ACCESS = 1


class IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuInit": (c_uint,),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (POINTER(c_void_p),),
    "cuMemHostRegister_v2": (c_void_p, c_size_t, c_uint),
    "cuMemHostUnregister": (c_void_p,),
    "cuStreamCreate": (POINTER(c_void_p), c_uint),
    "cuEventCreate": (POINTER(c_void_p), c_uint),
    "cuEventRecord": (c_void_p, c_void_p),
    "cuEventSynchronize": (c_void_p,),
    "cuMemcpyAsync": (c_uint64, c_uint64, c_size_t, c_void_p),
    "cuIpcOpenMemHandle_v2": (POINTER(c_uint64), IpcHandle, c_uint),
    "cuIpcCloseMemHandle": (c_uint64,),
}


def load_library() -> Any:
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def _functions() -> dict[str, Any]:
    try:
        library = load_library()
    except OSError as error:
        raise CudaError(f"the NVIDIA driver is missing: {error}") from None
    functions = {name: getattr(library, name) for name in PROTOTYPES}
    for name, function in functions.items():
        function.argtypes = PROTOTYPES[name]
    return functions


def _call(name: str, *arguments: object) -> None:
    if status := _functions()[name](*arguments):
        text = c_char_p()
        _functions()["cuGetErrorName"](status, byref(text))
        raise CudaError(f"{name} failed with {text.value.decode() if text.value else status}")


def _made(kind: Any, name: str, *arguments: object) -> int:
    result = kind()
    _call(name, byref(result), *arguments)
    return result.value or 0


class Driver:
    """A `Runtime` on a GPU's primary context, which is the one that every framework uses."""

    def __init__(self, ordinal: int) -> None:
        _call("cuInit", 0)
        self._context = _made(c_void_p, "cuDevicePrimaryCtxRetain", _made(c_int, "cuDeviceGet", ordinal))

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        # Pushed and popped, so that the trainer's current device stays as it is.
        _call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            _made(c_void_p, "cuCtxPopCurrent_v2")

    def pin(self, address: int, size: int) -> None:
        _call("cuMemHostRegister_v2", address, size, PORTABLE)

    def unpin(self, address: int) -> None:
        _call("cuMemHostUnregister", address)

    def new_stream(self) -> int:
        return _made(c_void_p, "cuStreamCreate", NON_BLOCKING)

    def new_event(self) -> int:
        return _made(c_void_p, "cuEventCreate", SLEEPING_EVENT)

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        _call("cuMemcpyAsync", target, source, size, stream)

    def record(self, event: int, stream: int) -> None:
        _call("cuEventRecord", event, stream)

    def wait(self, event: int) -> None:
        _call("cuEventSynchronize", event)

    def open_shared(self, handle: bytes) -> int:
        """Map another process's allocation. The handle names its GPU, so ordinals need not agree."""
        return _made(c_uint64, "cuIpcOpenMemHandle_v2", IpcHandle.from_buffer_copy(handle), _LAZY_PEER_ACCESS)

    def close_shared(self, address: int) -> None:
        _call("cuIpcCloseMemHandle", address)
