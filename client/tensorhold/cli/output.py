"""All that the commands print. Names and keys come from anyone, so no control character gets through."""

import json
import sys
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tensorhold.model.versions import Keep, Version


def plain(text: str) -> str:
    return text if text.isprintable() else "".join(it if it.isprintable() else ascii(it)[1:-1] for it in text)


def say(text: str) -> None:
    print(plain(text), flush=True)


def note(text: str) -> None:
    """For what is not the command's result."""
    print(plain(text), file=sys.stderr)


def say_json(document: object, *, one_line: bool = False) -> None:
    import msgspec

    # msgspec knows our types and makes NaN null, and the second pass escapes all but ASCII.
    print(json.dumps(json.loads(msgspec.json.encode(document)), indent=None if one_line else 2), flush=True)


def say_table(heads: Sequence[str], rows: Sequence[Sequence[object]], right: Collection[str] = ()) -> None:
    """A line for each row, never cut or wrapped, so that grep works. An empty column is left out."""
    from rich.cells import cell_len

    columns = []
    for head, *values in zip(heads, *rows, strict=True):
        cells = [head, *("" if value is None else plain(str(value)) for value in values)]
        if any(cells[1:]):
            width = max(map(cell_len, cells))
            gaps = [(cell, " " * (width - cell_len(cell))) for cell in cells]
            columns.append([gap + cell if head in right else cell + gap for cell, gap in gaps])
    for line in zip(*columns, strict=True):
        print("  ".join(line).rstrip())


def size(count: int) -> str:
    from rich.filesize import decimal

    return f"{count} B" if count < 1000 else decimal(count)


def figure(number: float | None) -> str:
    return "" if number is None else str(number) if type(number) is int else f"{number:.4g}"


def keyed(key: str, rank: int) -> str:
    return f"{key} (rank {rank})".lstrip() if rank else key


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def when(version: "Version") -> str:
    return f"{version.created.astimezone():%Y-%m-%d %H:%M:%S}"


def metrics(version: "Version") -> str:
    return " ".join(
        f"{name}={value:{'d' if type(value) is int else '.6g'}}" for name, value in version.metrics.items()
    )


def title(version: "Version") -> str:
    step = "" if version.step is None else f" (step {version.step})"
    return f"{version.name} version {version.version}{step}"


def summary(version: "Version") -> str:
    parts = [counted(version.tensor_count, "tensor"), size(version.nbytes), metrics(version)]
    return f"{title(version)}: {', '.join(filter(None, parts))}"


def rule(keep: "Keep") -> str:
    """As the options of `keep` that would set it."""
    best = keep.best and ":".join(map(str, keep.best))
    parts = {"last": keep.last, "every": keep.every, "best": best}
    return " ".join(f"--{option} {value}" for option, value in parts.items() if value)
