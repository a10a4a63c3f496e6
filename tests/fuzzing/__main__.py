"""Run atheris on each parser. Only Tensorhold's own errors may escape, in bounded time and memory."""

import argparse
import contextlib
import os
import re
import resource
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import atheris

_GUIDED = [
    "tensorhold.formats",
    "tensorhold.model",
    "tensorhold.transports.wire",
    "tensorhold_server.rest.bodies",
]
_GUIDED += ["tensorhold_server.rest.conditions", "tensorhold_server.handling.uploads"]
_BOUNDS = ["-timeout=20", "-rss_limit_mb=1000", "-max_len=20000"]
_ADDRESS_SPACE = 4 << 30
"""An allocation that is never touched does not show as resident, but fails here."""


def _options():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzzing", description=__doc__)
    parser.add_argument("parsers", nargs="*", help="the default is all")
    parser.add_argument("--seconds", type=int, default=20, help="for each parser")
    parser.add_argument("--runs", type=int, help="so many inputs for each parser, instead of a time")
    parser.add_argument("--seed", type=int, default=0, help="0 picks one")
    parser.add_argument("--findings", type=Path, default=Path("build/fuzz"), help="where failing inputs go")
    parser.add_argument("--replay", type=Path, help="give this input to the parsers, and stop")
    return parser.parse_args()


def _import_guided(guided):
    """atheris can only instrument whole packages, and all of ours would take long."""
    from tests.fuzzing.targets import TARGETS

    for name, module in list(sys.modules.items()):
        if name.startswith(tuple(guided)):
            for value in list(vars(module).values()):
                members = vars(value).values() if isinstance(value, type) else [value]
                for function in members:
                    if getattr(getattr(function, "__code__", None), "co_filename", "") == module.__file__:
                        atheris.instrument_func(function)
    return TARGETS


def _fuzz(name, make_target, options, folder):
    """In a child, since libFuzzer ends the process."""
    from tensorhold.model.errors import Error

    os.dup2(os.open(folder / "log", os.O_WRONLY | os.O_CREAT), 2)
    os.dup2(2, 1)
    resource.setrlimit(resource.RLIMIT_AS, (_ADDRESS_SPACE, _ADDRESS_SPACE))
    target = make_target(folder)
    (corpus := folder / "corpus").mkdir()
    for number, seed in enumerate(target.seeds):
        target.parse(seed)  # a seed that is refused would leave most of the parser unvisited
        (corpus / str(number)).write_bytes(seed)

    def parse(data):
        with contextlib.suppress(Error):
            target.parse(data)

    length = f"-runs={options.runs}" if options.runs else f"-max_total_time={options.seconds}"
    flags = [length, f"-seed={options.seed}", f"-artifact_prefix={options.findings}/{name}-", *_BOUNDS]
    inputs = options.replay or corpus
    atheris.Setup([name, *flags, "-reload=0", str(inputs)], parse, custom_mutator=target.mutate)
    atheris.Fuzz()


def main():
    options, failed = _options(), False
    options.findings.mkdir(parents=True, exist_ok=True)
    targets = _import_guided(_GUIDED if options.runs else [*_GUIDED, "tensorhold_server.store"])
    warnings.simplefilter("error")  # input must not make the library print
    for name in options.parsers or targets:
        folder = Path(tempfile.mkdtemp(prefix="fuzz-"))
        if not (child := os.fork()):
            _fuzz(name, targets[name], options, folder)
        _, status, usage = os.wait4(child, 0)
        log = (folder / "log").read_text(errors="replace")
        shutil.rmtree(folder)
        if status or options.replay:
            failed = failed or bool(status)
            print(f"{name}: {'FAILED' if status else 'passed'}\n{log[-5000:]}", flush=True)
        else:
            runs, branches = map(int, re.search(r"#(\d+)\s+DONE\s+cov: (\d+)", log).groups())
            print(f"{name}: {runs:,} inputs, {branches} branches, {usage.ru_maxrss >> 10} MiB", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
