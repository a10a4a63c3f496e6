"""The command line. The report goes to stdout as Markdown, and progress to stderr."""

import argparse
import signal
import sys
import tempfile
from pathlib import Path

from benchmarks import machine, network, report, workloads
from benchmarks.bench import Bench
from benchmarks.cases import CASES, CASES_ON_LARGE, DEFAULT_CASES
from benchmarks.contenders import CONTENDERS, Contender


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description="Time Tensorhold beside its peers and the machine's limits."
    )
    add = parser.add_argument
    add(
        "--cases",
        nargs="+",
        choices=CASES,
        default=DEFAULT_CASES,
        help="default: all but memory-15gb and gpu",
    )
    add("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), help="default: all")
    add("--rounds", type=int, default=5, help="timed rounds, after one to warm up (default: %(default)s)")
    add("--scratch", type=Path, default="/var/tmp", help="a folder on a real disk (default: %(default)s)")
    add("--host-network", action="store_true", help="leave the peers on the machine's congestion control")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not options.scratch.is_dir():
        parser.error(f"--scratch: {options.scratch} is not a folder")
    if machine.filesystem(options.scratch) in ("tmpfs", "ramfs"):
        parser.error(
            f"--scratch: {options.scratch} is in memory, where fsync is free; name a folder on a disk"
        )
    return options


def installed(names: list[str]) -> list[type[Contender]]:
    """The contenders that can run here. The report says which cannot, and why."""
    kinds = []
    for kind in (CONTENDERS[name] for name in dict.fromkeys(names)):
        if missing := [need.advice for need in kind.needs if not need.met]:
            print(f"**Left out: {kind.label}.** {' '.join(missing)}\n")
        else:
            kinds.append(kind)
    return kinds


def main() -> None:
    options = parse_options()
    if not options.host_network:
        network.isolate(prepare=workloads.gpt2_file if CASES_ON_LARGE & set(options.cases) else None)
    # Unwind on SIGTERM as on Ctrl-C, so that no server or scratch data is left behind.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print(f"# Benchmark\n\n{machine.describe(options.scratch)}\n")
    print(f"Figures are medians. Timed rounds: {options.rounds}, after one to warm up.\n")
    kinds = installed(options.contenders)
    if not kinds:
        sys.exit("None of the chosen contenders can run.")
    targets: list[report.Target] = []
    for case in options.cases:
        print(f"{case}:", file=sys.stderr)
        with tempfile.TemporaryDirectory(prefix="tensorhold-bench-", dir=options.scratch) as folder:
            taking_part = [kind for kind in kinds if case in (kind.only_in or CASES)]
            outcome = CASES[case](Bench(Path(folder).resolve(), taking_part, options.rounds))
        print(outcome.table, flush=True)
        targets += outcome.targets
    if targets:
        print(report.target_table(targets))


if __name__ == "__main__":
    main()
