"""Orbax on a local folder. Beside that it takes only Google's storage, so it alone crosses no socket."""

import shutil
from contextlib import ExitStack

import numpy as np
import torch

from benchmarks import files, needs
from benchmarks.contenders.base import Contender
from benchmarks.workloads import Tensors


class Orbax(Contender):
    name = "orbax"
    label = "Orbax, local folder, no network"
    needs = (needs.package("orbax", "orbax-checkpoint"),)
    only_in = ("large", "many")

    def start(self, stack: ExitStack) -> None:
        import orbax.checkpoint as ocp

        self.folder.mkdir()
        self.stored = self.folder / "checkpoint"
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt=True, use_zarr3=True, use_compression=False)
        self.checkpointer = stack.enter_context(ocp.Checkpointer(handler))
        self.as_numpy = ocp.RestoreArgs(restore_type=np.ndarray)
        self.keys: list[str] = []

    def save(self, tensors: Tensors) -> None:
        self.keys = list(tensors)
        self.checkpointer.save(self.stored, {key: tensor.numpy() for key, tensor in tensors.items()})
        # TensorStore syncs the arrays, and Orbax neither its own files nor the final rename.
        for path in (*self.stored.iterdir(), self.stored, self.folder):
            files.fsync(path)

    def load(self) -> Tensors:
        arrays = self.checkpointer.restore(self.stored, restore_args=dict.fromkeys(self.keys, self.as_numpy))
        return {key: torch.from_numpy(array) for key, array in arrays.items()}

    def make_room(self) -> None:
        shutil.rmtree(self.stored, ignore_errors=True)
