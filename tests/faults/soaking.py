"""The quick and the long form of a test, and the figures that the long one reports."""

import random
from collections import Counter

import pytest


@pytest.fixture
def figures(record_property):
    yield (counts := Counter())
    record_property("figures", dict(counts))


@pytest.fixture
def cases(request, figures):
    """Gives all the cases in a soak, and otherwise a few that the test's name determines."""

    def choose(kind, every, few):
        every = list(every)
        if not request.config.option.soak:
            every = random.Random(request.node.name).sample(every, min(few, len(every)))
        figures[kind] += len(every)
        return every

    return choose


def pytest_terminal_summary(terminalreporter, config):
    if config.option.soak:
        total = Counter()
        for report in terminalreporter.stats.get("", []):
            total.update(dict(report.user_properties).get("figures", {}))
        for kind, count in sorted(total.items()):
            terminalreporter.write_line(f"{count:7,} {kind}")
