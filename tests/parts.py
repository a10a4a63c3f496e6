"""`python -m tests.parts ARGS` runs pytest in two parts, as Paddle has no wheels for the latest Python.

Paddle's tests run on `$PADDLE_PYTHON`, and all others on this Python.
"""

import os
import re
import subprocess
import sys

import pytest

LEFT_OUT = "Paddle's tests were left out: they need python3.13, or micromamba to install it."


def part_of(item):
    """A test is Paddle's by its mark, or by a parameter whose id begins with that word."""
    case = item.callspec.id if hasattr(item, "callspec") else ""
    is_paddles = item.get_closest_marker("paddle") or re.search(r"(?i)(^|-)paddle\b", case)
    return "paddle" if is_paddles else "main"


def run(python, part):
    return subprocess.call([python, "-m", "pytest", f"--part={part}", *sys.argv[1:]])


def main():
    statuses = [run(sys.executable, "main")]
    if os.path.exists(python := os.environ.get("PADDLE_PYTHON", "")):
        statuses.append(run(python, "paddle"))
    elif os.environ.get("CI"):
        return LEFT_OUT
    else:
        print(LEFT_OUT, file=sys.stderr)
    # The chosen tests may all lie in one part.
    empty = pytest.ExitCode.NO_TESTS_COLLECTED
    return max((status for status in statuses if status != empty), key=abs, default=empty)


if __name__ == "__main__":
    sys.exit(main())
