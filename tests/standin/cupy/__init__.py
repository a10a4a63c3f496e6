"""As much of CuPy as Tensorhold uses, on the stand-in. Importing it also stands in for the driver."""

import types
import weakref

import numpy as np
import simulated_cuda
import simulated_driver

from cupy import cuda

simulated_driver.install()


class ndarray:
    def __init__(self, values, base=None):
        self._values, self._base = values, base
        self.shape, self.dtype, self.strides = values.shape, values.dtype, values.strides
        self.itemsize, self.flags = values.itemsize, values.flags
        if base is None:
            self.device = cuda.Device()
            address = simulated_cuda.disguise(values.reshape(-1).view(np.uint8), self.device.id)
            weakref.finalize(self, simulated_cuda.forget, address)
        else:
            self.device = base.device
            address = base.data.ptr + values.ctypes.data - base._values.ctypes.data
        self.data = types.SimpleNamespace(ptr=address)

    def __getitem__(self, index):
        return ndarray(self._values[index], self)

    def __setitem__(self, index, other):
        assert cuda.Device().id == self.device.id
        cuda.get_current_stream().enqueue(lambda: self._values.__setitem__(index, other._values))

    @property
    def T(self):
        return ndarray(self._values.T, self)

    def view(self, dtype=None, type=None):
        return ndarray(self._values.view(dtype), self)

    def get(self, stream=None, order="C", out=None, blocking=True):
        cuda.get_current_stream(self.device.id).synchronize()
        out = np.empty(self.shape, self.dtype) if out is None else out
        out[...] = self._values
        return out


def empty(shape, dtype=float, order="C"):
    return ndarray(np.empty(shape, dtype))


def asarray(a, dtype=None, order=None, *, copy=None, blocking=False):
    return ndarray(np.array(a, order="C"))
