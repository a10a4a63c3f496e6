"""Judging Tensorhold's figures. Speeds count only as ratios within one run."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.contenders import CONTENDERS, Tensorhold
from benchmarks.report import Target
from benchmarks.rounds import Medians


@dataclass(frozen=True)
class Judge:
    """Compares the speeds of one case."""

    case: str
    medians: Medians

    def against(self, metric: str, factor: float, label: str | None, called: str) -> Target:
        """Tensorhold must reach `factor` times the speed of the row `label`."""
        case, goal = f"{self.case}, {metric}", f"{factor:g}x {called}"
        if label is None or label not in self.medians:
            return Target(case, goal, "no peer in this run", None)
        ratio = self.medians[label][metric] / self.medians[Tensorhold.label][metric]
        return Target(case, goal, f"{ratio:.2f}x {label.removeprefix('Limit: ')}", ratio >= factor)

    def against_best_peer(self, metric: str, factor: float) -> Target:
        labels = (kind.label for kind in CONTENDERS.values() if kind is not Tensorhold)
        times = {label: self.medians[label][metric] for label in labels if label in self.medians}
        return self.against(metric, factor, min(times, key=times.__getitem__, default=None), "the best peer")


def either(first: Target, second: Target) -> Target:
    """The lower of two bars. One that was not judged might have been the lower."""
    verdicts = (first.holds, second.holds)
    holds = True if True in verdicts else None if None in verdicts else False
    return Target(first.case, f"{first.goal}, or {second.goal}", f"{first.result}; {second.result}", holds)


def at_most(case: str, value: float, bound: float, unit: Callable[[float], str], why: str = "") -> Target:
    return Target(case, f"at most {unit(bound)}{why}", unit(value), value <= bound)
