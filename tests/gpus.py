"""Each framework's tensors on a GPU: a real one with `TEST_ON_GPU=1`, and otherwise the stand-in.

The builds of torch, Paddle and JAX for the CPU are made to report their tensors as being on the stand-in.
"""

import importlib
import os
import sys
import types
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from tensorhold.model import dtypes

ON_HARDWARE = bool(os.environ.get("TEST_ON_GPU"))
STANDIN = str(Path(__file__).with_name("standin"))
_BUSY_BYTES, _BUSY_COPIES = 1 << 28, 200
"""Enough copying to keep a real GPU busy while a call that does not wait for it goes wrong."""


def prepare_environment():
    """Before any framework is imported. Servers and other processes inherit it."""
    if ON_HARDWARE:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        return
    os.environ["JAX_PLATFORMS"] = "cpu"  # or it would look for accelerators
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [STANDIN, os.environ.get("PYTHONPATH")]))
    sys.path.insert(0, STANDIN)


def environment_without_standin():
    kept = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path != STANDIN]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(kept)}


class Kit:
    """`put` and `get` take and give NumPy arrays. `copy_later` queues a copy that is slow to happen."""

    def __init__(self, patch):
        self.module = importlib.import_module(self.name)
        self._addresses, self._kept = {}, []
        if not ON_HARDWARE:
            self.cuda = importlib.import_module("cupy").simulated_cuda
            self.pretend(patch)

    def pretend(self, patch):
        pass

    def _disguise(self, tensor, address, size):
        self._kept.append(tensor)
        self._addresses[address] = self.cuda.disguise(self.cuda.host_bytes(address, size), 0)
        return tensor

    def stream(self):
        return self.cuda.FrameworkStream(self.name, 0)

    def close(self):
        for address in self._addresses.values():
            self.cuda.forget(address)


class Cupy(Kit):
    name = "cupy"

    def put(self, array):
        return self.module.asarray(array)

    def get(self, tensor):
        assert isinstance(tensor, self.module.ndarray)
        return tensor.get()

    def copy_later(self, target, source):
        if ON_HARDWARE:
            busy = self.module.empty((2, _BUSY_BYTES), np.uint8)
            for _ in range(_BUSY_COPIES):
                busy[0] = busy[1]
        target[...] = source


class Torch(Kit):
    name = "torch"

    def pretend(self, patch):
        torch, base, empty = self.module, self.module._C.TensorBase, self.module.empty
        gpu = torch.device("cuda", 0)

        def shift(tensor):
            start = tensor.untyped_storage().data_ptr()
            return self._addresses.get(start, start) - start

        def allocate(*shape, device=None, **options):
            tensor = empty(*shape, **options)
            return self._moved(tensor) if device and torch.device(device).type == "cuda" else tensor

        patch.setattr(torch.Tensor, "data_ptr", lambda it: base.data_ptr(it) + shift(it))
        patch.setattr(torch.Tensor, "is_cpu", property(lambda it: not shift(it)))
        patch.setattr(torch.Tensor, "device", property(lambda it: gpu if shift(it) else torch.device("cpu")))
        patch.setattr(torch.cuda, "current_stream", lambda device: self.stream())
        patch.setattr(torch.cuda, "device_count", lambda: 1)
        patch.setattr(torch, "empty", allocate)

    def _moved(self, tensor):
        if ON_HARDWARE:
            return tensor.cuda()
        return self._disguise(tensor, tensor.data_ptr(), tensor.nbytes) if tensor.nbytes else tensor

    def put(self, array):
        flat = self.module.from_numpy(array.reshape(-1).view(np.uint8).copy())
        return self._moved(flat.view(getattr(self.module, array.dtype.name)).reshape(array.shape))

    def get(self, tensor):
        assert tensor.device.type == "cuda"
        if not ON_HARDWARE:
            self.stream().synchronize()
        flat = tensor.cpu().contiguous().reshape(-1).view(self.module.uint8).numpy()
        return flat.view(dtypes.to_numpy(dtypes.parse(tensor.dtype))).reshape(tensor.shape)

    def copy_later(self, target, source):
        if not ON_HARDWARE:
            self.stream().enqueue(lambda: target.copy_(source))
            return
        busy = self.module.empty((2, _BUSY_BYTES), dtype=self.module.uint8, device="cuda")
        for _ in range(_BUSY_COPIES):
            busy[0].copy_(busy[1])
        target.copy_(source)


class Paddle(Kit):
    name = "paddle"

    def pretend(self, patch):
        paddle, kind = self.module, self.module.Tensor
        place, data_ptr, copy_to, empty = kind.place, kind.data_ptr, kind._copy_to, paddle._C_ops.empty
        gpu = type("Place", (types.SimpleNamespace,), {"__str__": lambda _: "Place(gpu:0)"})(
            is_cpu_place=bool, is_cuda_pinned_place=bool, is_gpu_place=lambda: True, gpu_device_id=int
        )
        self._address_of = data_ptr

        def stream(name):
            assert name == "gpu:0"
            return self.stream()

        def allocate(shape, dtype, where):
            tensor = empty(shape, dtype, paddle.CPUPlace())
            return self._moved(tensor) if where is gpu else tensor

        def place_of(tensor):
            return gpu if data_ptr(tensor) in self._addresses else place.__get__(tensor)

        def copied(tensor, where, blocking):
            copy = copy_to(tensor, paddle.CPUPlace(), blocking).clone()
            return self._moved(copy) if where is gpu else copy

        patch.setattr(kind, "data_ptr", lambda it: self._addresses.get(data_ptr(it), data_ptr(it)))
        patch.setattr(kind, "place", property(place_of))
        patch.setattr(kind, "_copy_to", copied)
        patch.setattr(paddle._C_ops, "empty", allocate)
        patch.setattr(paddle, "CUDAPlace", lambda ordinal: gpu)
        patch.setattr(paddle.device, "current_stream", stream)
        patch.setattr(paddle.device.cuda, "device_count", lambda: 1)

    def _moved(self, tensor):
        if ON_HARDWARE:
            return tensor._copy_to(self.module.CUDAPlace(0), True)
        return self._disguise(tensor, self._address_of(tensor), int(tensor.size) * tensor.element_size())

    def put(self, array):
        flat = self.module.to_tensor(array.reshape(-1).view(np.uint8), place=self.module.CPUPlace())
        return self._moved(flat.view(getattr(self.module, array.dtype.name)).reshape(array.shape))

    def get(self, tensor):
        assert tensor.place.is_gpu_place()
        if not ON_HARDWARE:
            self.stream().synchronize()
        return tensor.numpy().view(dtypes.to_numpy(dtypes.parse(tensor.dtype)))

    def copy_later(self, target, source):
        if not ON_HARDWARE:
            self.stream().enqueue(lambda: target.__setitem__(..., source))
            return
        busy = self.module.zeros([_BUSY_BYTES // 4])
        for _ in range(_BUSY_COPIES):
            busy.scale_(2.0)
        target[...] = source


class Jax(Kit):
    name = "jax"

    def pretend(self, patch):
        jax, kind = self.module, type(self.module.numpy.zeros(1))
        pointer, local_devices = kind.unsafe_buffer_pointer, jax.local_devices

        def disguised(array):
            if pointer(array) not in self._addresses:
                self._disguise(array, pointer(array), array.nbytes)
            return self._addresses[pointer(array)]

        patch.setattr("tensorhold.frameworks.jax_adapter._is_cuda", lambda device: True)
        patch.setattr("tensorhold.frameworks.jax_adapter._ordinal", lambda array: 0)
        patch.setattr(kind, "unsafe_buffer_pointer", disguised)
        patch.setattr(jax, "local_devices", lambda backend=None: local_devices())

    def put(self, array):
        return self.module.numpy.array(array)

    def get(self, tensor):
        assert all(device.platform == "gpu" or not ON_HARDWARE for device in tensor.devices())
        return np.asarray(tensor)


_SEES_GPU = {
    "cupy": lambda cupy: cupy.cuda.is_available(),
    "torch": lambda torch: torch.cuda.is_available(),
    "paddle": lambda paddle: paddle.device.cuda.device_count(),
    "jax": lambda jax: jax.default_backend() == "gpu",
}


def kits():
    """On hardware, those of the frameworks that are installed with CUDA."""
    return [
        kit
        for kit in (Cupy, Torch, Paddle, Jax)
        if not ON_HARDWARE or (find_spec(kit.name) and _SEES_GPU[kit.name](importlib.import_module(kit.name)))
    ]
