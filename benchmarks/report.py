"""Figures and targets as Markdown tables."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

Figures = Mapping[str, Mapping[str, float]]  # row -> column -> value


@dataclass(frozen=True)
class Target:
    case: str
    goal: str
    result: str
    holds: bool | None  # None when the run had nothing to compare with


@dataclass(frozen=True)
class Outcome:
    table: str
    targets: list[Target] = field(default_factory=list)


def rate(size: int) -> Callable[[float], str]:
    return lambda seconds: f"{size / seconds / 1e9:.2f} GB/s"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.{2 if seconds < 0.1 else 0}f} ms"


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f} MB"


def skipped(title: str, reason: str) -> Outcome:
    return Outcome(f"## {title}\n\nSkipped: {reason}\n")


def figure_table(title: str, figures: Figures, unit: Callable[[float], str]) -> str:
    columns = list(dict.fromkeys(column for row in figures.values() for column in row))
    rows = (
        [label, *(unit(row[column]) if column in row else "" for column in columns)]
        for label, row in figures.items()
    )
    return _table(title, ["", *columns], rows)


def target_table(targets: Iterable[Target]) -> str:
    verdicts = {True: "yes", False: "**no**", None: "not judged"}
    rows = ([target.case, target.goal, target.result, verdicts[target.holds]] for target in targets)
    return _table("Targets", ["Case", "Target", "Tensorhold", "Holds"], rows)


def _table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    cells = [header, *rows]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = (f"| {' | '.join(map(str.ljust, row, widths))} |\n" for row in cells)
    return f"## {title}\n\n{''.join(lines)}"
