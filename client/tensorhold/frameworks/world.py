"""Which rank of how many this process is. No framework is imported to find out."""

import contextlib
import os
import sys
import weakref
from typing import Any

from tensorhold.model.checksums import digest
from tensorhold.model.errors import InvalidDataError
from tensorhold.model.meetings import World
from tensorhold.model.versions import fresh_id

_OTHER_LAUNCHERS = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_group_ids: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def find_world(distributed: bool, rank: int | None, world_size: int | None) -> World | None:
    if rank is None and world_size is None:
        if not distributed:
            return None
        rank, world_size = _detect()
    return World(rank, world_size, _launch(world_size))  # type: ignore[arg-type]


def _running_torch() -> Any:
    torch = sys.modules.get("torch.distributed")
    return torch if torch and torch.is_available() and torch.is_initialized() else None


def _detect() -> tuple[int, int]:
    if torch := _running_torch():
        return torch.get_rank(), torch.get_world_size()
    if (paddle := sys.modules.get("paddle.distributed")) and paddle.get_world_size() > 1:
        return paddle.get_rank(), paddle.get_world_size()
    # Asking JAX for its process count would start its backend, and take the GPU.
    if (jax := sys.modules.get("jax")) and jax.distributed.is_initialized():
        return jax.process_index(), jax.process_count()
    if "RANK" in os.environ or "WORLD_SIZE" in os.environ:
        try:
            return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        except (KeyError, ValueError):
            raise InvalidDataError("RANK and WORLD_SIZE must both be set, to whole numbers") from None
    for variable in _OTHER_LAUNCHERS:
        if os.environ.get(variable, "1") != "1":
            raise InvalidDataError(
                f"{variable} says that there are several ranks; pass rank= and world_size="
            )
    return 0, 1


def _launch(size: object) -> str:
    if chosen := os.environ.get("TENSORHOLD_RUN_ID", "").strip():
        return chosen
    # Each node's agent counts its own restarts, so the count is the same everywhere only on one node.
    one_node = os.environ.get("GROUP_WORLD_SIZE") == "1"
    variables = ["MASTER_PORT", "TORCHELASTIC_RUN_ID", *["TORCHELASTIC_RESTART_COUNT"] * one_node]
    parts = [os.environ[variable] for variable in variables if variable in os.environ]
    if endpoints := os.environ.get("PADDLE_TRAINER_ENDPOINTS"):
        parts.append(digest(os.fsencode(endpoints)).hex()[:12])
    if (torch := _running_torch()) and torch.get_world_size() == size != 1:
        parts.append(_group_id(torch))
    return " ".join(parts)


def _group_id(torch: Any) -> str:
    """The first rank to ask leaves an id in the group's key-value store, which is no collective."""
    group = torch.group.WORLD
    if group not in _group_ids:
        # If the store's host has gone, so has a rank, and the meeting will say which.
        with contextlib.suppress(RuntimeError):
            store = torch.distributed_c10d._get_default_store()
            _group_ids[group] = store.compare_set("tensorhold/run", "", fresh_id()[:12]).decode()
    return _group_ids.get(group, "")
