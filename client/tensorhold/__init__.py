"""Tensorhold: an exact, durable and fast store for tensors and checkpoints."""

from tensorhold.api import load, save
from tensorhold.client import Client, Loaded
from tensorhold.model.errors import (
    ConflictError,
    CorruptError,
    DeadlineError,
    DeniedError,
    Error,
    InvalidDataError,
    NoSpaceError,
    NotFoundError,
    UnavailableError,
    UnsupportedError,
)
from tensorhold.model.tensors import DenseTensor
from tensorhold.model.versions import Info, TensorInfo, Version

__all__ = [
    "Client",
    "ConflictError",
    "CorruptError",
    "DeadlineError",
    "DeniedError",
    "DenseTensor",
    "Error",
    "Info",
    "InvalidDataError",
    "Loaded",
    "NoSpaceError",
    "NotFoundError",
    "TensorInfo",
    "UnavailableError",
    "UnsupportedError",
    "Version",
    "load",
    "save",
]
