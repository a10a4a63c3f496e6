import functools
import os
from pathlib import Path

import simulated_cuda as cuda

is_hip = False
memcpyDefault = 4


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA error {status}")
        self.status = status


def _call(function):
    @functools.wraps(function)
    def call(*arguments):
        try:
            return function(*arguments)
        except cuda.Failure as failure:
            raise CUDARuntimeError(failure.status) from None

    return call


def driverGetVersion():
    return int(os.environ.get("STANDIN_DRIVER", 13000))


def getDeviceCount():
    if driverGetVersion() < 13000 or not cuda.GPUS:
        raise CUDARuntimeError(100 if driverGetVersion() >= 13000 else 35)
    return cuda.GPUS


def getDeviceProperties(device):
    return {"name": b"Stand-in", "totalGlobalMem": cuda.TOTAL_BYTES}


@_call
def setDevice(device):
    if str(device) == os.environ.get("STANDIN_BUSY"):
        raise cuda.Failure(46)  # another process has the card for itself
    if os.path.exists(os.environ.get("STANDIN_BROKEN", "")):
        raise cuda.Failure(214)  # an uncorrectable ECC error, after which every call fails
    if folder := os.environ.get("STANDIN_CONTEXTS"):  # from CUDA 12 on, this call makes one
        Path(folder, str(device)).touch()
    cuda.thread.devices[-1:] = [cuda.checked(device)]


@_call
def memGetInfo():
    return cuda.free_bytes(), cuda.TOTAL_BYTES


@_call
def malloc(size):
    return cuda.malloc(size)


@_call
def free(ptr):
    cuda.free(ptr)


@_call
def ipcGetMemHandle(devPtr):
    return cuda.export(devPtr)


@_call
def hostRegister(ptr, size, flags):
    cuda.pin(ptr, size, flags)


@_call
def hostUnregister(ptr):
    cuda.unpin(ptr)


@_call
def streamCreateWithFlags(flags):
    return cuda.new_stream(flags)


@_call
def eventCreateWithFlags(flags):
    return cuda.new_event(flags)


@_call
def eventRecord(event, stream):
    cuda.record(event, stream)


@_call
def eventSynchronize(event):
    cuda.wait(event)


@_call
def memcpyAsync(dst, src, size, kind, stream):
    assert kind == memcpyDefault
    cuda.copy(dst, src, size, stream)
