"""What a case is given: a scratch folder, the contenders and the number of rounds."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from benchmarks.contenders import Contender

C = TypeVar("C", bound=Contender)


@dataclass(frozen=True)
class Bench:
    folder: Path
    kinds: list[type[Contender]]
    rounds: int

    @contextmanager
    def contenders(self, having: type[C] = Contender) -> Iterator[list[C]]:
        """Start the chosen contenders that derive from `having`, each with an empty server of its own."""
        with ExitStack() as stack:
            yield [kind(self.folder / kind.name, stack) for kind in self.kinds if issubclass(kind, having)]
