"""libcuda on the stand-in. Its functions are C function pointers, so arguments are converted as for C."""

import ctypes
import traceback
import types

import simulated_cuda as cuda

from tensorhold.buffers.cuda import driver

_CONTEXT = 0x7F00_0000_0000
"""Handles need more than 32 bits."""
_NAMES = {1: b"INVALID_VALUE", 2: b"OUT_OF_MEMORY", 101: b"INVALID_DEVICE", 201: b"INVALID_CONTEXT"}
_NAMES[205] = b"MAP_FAILED"
_TEXTS = {status: ctypes.create_string_buffer(b"CUDA_ERROR_" + name) for status, name in _NAMES.items()}


def _giving(function):
    return lambda result, *arguments: result.__setitem__(0, function(*arguments))


_FUNCTIONS = {
    "cuGetErrorName": lambda status, text: text.__setitem__(0, ctypes.addressof(_TEXTS[status])),
    "cuInit": lambda flags: None,
    "cuDeviceGet": _giving(cuda.checked),
    "cuDevicePrimaryCtxRetain": _giving(lambda device: _CONTEXT + device),
    "cuCtxPushCurrent_v2": lambda context: cuda.thread.devices.append(cuda.checked(context - _CONTEXT)),
    "cuCtxPopCurrent_v2": _giving(lambda: _CONTEXT + cuda.thread.devices.pop()),
    "cuMemHostRegister_v2": cuda.pin,
    "cuMemHostUnregister": cuda.unpin,
    "cuStreamCreate": _giving(cuda.new_stream),
    "cuEventCreate": _giving(cuda.new_event),
    "cuEventRecord": cuda.record,
    "cuEventSynchronize": cuda.wait,
    "cuMemcpyAsync": cuda.copy,
    "cuIpcOpenMemHandle_v2": _giving(lambda handle, flags: cuda.open_exported(bytes(handle))),
    "cuIpcCloseMemHandle": cuda.close_exported,
}


def _exported(name):
    def call(*arguments):
        try:
            _FUNCTIONS[name](*arguments)
        except cuda.Failure as failure:
            return failure.status
        except Exception:
            traceback.print_exc()
            return cuda.INVALID_VALUE
        return 0

    return ctypes.CFUNCTYPE(ctypes.c_int, *driver.PROTOTYPES[name])(call)


def install():
    driver.load_library = lambda: types.SimpleNamespace(**{name: _exported(name) for name in _FUNCTIONS})
