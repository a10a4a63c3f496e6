"""Which rank of how many this process is. No framework is imported to find out."""

import os
import sys

from tensorhold.model.errors import InvalidDataError
from tensorhold.model.meetings import World

_OTHER_LAUNCHERS = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


def find_world(distributed: bool, rank: int | None, world_size: int | None) -> World | None:
    if rank is not None or world_size is not None:
        return World(rank, world_size, _launch())  # type: ignore[arg-type]
    return World(*_detect(), _launch()) if distributed else None


def _detect() -> tuple[int, int]:
    torch = sys.modules.get("torch.distributed")
    if torch and torch.is_available() and torch.is_initialized():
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


def _launch() -> str:
    if chosen := os.environ.get("TENSORHOLD_RUN_ID"):
        return chosen
    # Each node's agent counts its own restarts, so the count is the same everywhere only on one node.
    one_node = os.environ.get("GROUP_WORLD_SIZE") == "1"
    variables = ["MASTER_PORT", "TORCHELASTIC_RUN_ID", *["TORCHELASTIC_RESTART_COUNT"] * one_node]
    return " ".join(os.environ[variable] for variable in variables if variable in os.environ)
