import simulated_cuda

from cupy.cuda import runtime


class Device:
    def __init__(self, device=None):
        self.id = (simulated_cuda.thread.devices or [0])[-1] if device is None else device

    def __enter__(self):
        simulated_cuda.thread.devices.append(simulated_cuda.checked(self.id))
        return self

    def __exit__(self, *_):
        simulated_cuda.thread.devices.pop()

    def __repr__(self):
        return f"<CUDA Device {self.id}>"


def get_current_stream(device_id=-1):
    return simulated_cuda.FrameworkStream("cupy", Device().id if device_id < 0 else device_id)


def is_available():
    return runtime.driverGetVersion() > 0 and simulated_cuda.GPUS > 0
