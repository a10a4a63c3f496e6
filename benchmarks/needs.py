"""What a contender needs installed, and how to get it."""

import shutil
from dataclasses import dataclass
from importlib.util import find_spec


@dataclass(frozen=True)
class Need:
    met: bool
    advice: str


def program(name: str, install: str) -> Need:
    return Need(shutil.which(name) is not None, f"`{name}` is not on PATH: {install}.")


def package(name: str, distribution: str = "") -> Need:
    return Need(
        find_spec(name) is not None, f"`{name}` is not installed: `pip install {distribution or name}`."
    )
