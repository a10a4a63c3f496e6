"""A name with 100,000 versions against one with 1,000: the cost of each must not depend on the others."""

import os
import statistics
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import msgspec
import numpy as np

from benchmarks import machine, report
from benchmarks.bench import Bench
from benchmarks.contenders import Tensorhold
from benchmarks.rounds import timed
from benchmarks.servers.tensorhold import PROGRAM, TOKEN, serve
from benchmarks.targets import at_most

TITLE = "Many versions of one name"
COUNTS = (1_000, 100_000)
NAME, STATE = "run", {"w": np.ones(1024, "float32")}
REPEATS = 30
SAVE, STEPLESS, IN_MEMORY, LOAD = "save", "save without a step", "save in memory", "load the latest"
START, LIST, FSCK, RULE = "server start", "list all", "fsck", "a rule deletes a tenth"
CONSTANT, LINEAR = (SAVE, STEPLESS, IN_MEMORY, LOAD), (START, LIST, FSCK, RULE)
SLACK = 2


def fill(data: Path, count: int) -> None:
    """Save one version, and copy its manifest, mark and rows with no syncs. All share one pack."""
    from tensorhold.frameworks.live import live_source
    from tensorhold.model.checksums import seal
    from tensorhold.model.versions import Draft, Ref, fresh_id
    from tensorhold.transfer.upload import upload
    from tensorhold_server.blobs import COMMITS, MANIFESTS
    from tensorhold_server.catalog import holdings, versions
    from tensorhold_server.catalog.schema import BlobState, blobs, holds
    from tensorhold_server.settings import Settings
    from tensorhold_server.store import Store, recovered
    from tensorhold_server.store.scanning import scan_next

    with recovered(Settings(data)) as parts:
        upload(live_source(STATE), Store(parts), Draft(NAME, 1), 1)
        scan_next(parts, lambda _: None)
        with parts.catalog.writing() as db:
            first = versions.find(db, Ref(NAME))
            (pack,) = holdings.held_by(db, first.holder).keys() - {first.manifest}
            manifest, records = parts.sealed_manifest(first), []
            for number in range(2, count + 1):
                fresh = {"id": fresh_id(), "holder": fresh_id(), "manifest": f"{MANIFESTS}/{fresh_id()}"}
                records.append(record := msgspec.structs.replace(first, number=number, step=number, **fresh))
                (data / record.manifest).write_bytes(manifest)
                (data / COMMITS / record.id).write_bytes(seal(record.as_committed))
                versions.add(db, record)
            db.execute(blobs.insert(), [{"key": it.manifest, "state": BlobState.STORED} for it in records])
            held = [{"holder": it.holder, "key": key} for it in records for key in (it.manifest, pack)]
            db.execute(holds.insert(), held)


def measure(folder: Path, count: int) -> tuple[dict[str, float], int]:
    """The seconds of each step on a filled store, and the server's peak memory."""
    import tensorhold

    seconds = {}
    command = [PROGRAM, "fsck", "--data", folder / "data"]
    seconds[FSCK], _ = timed(subprocess.check_output, command)
    with ExitStack() as stack:
        seconds[START], server = timed(stack.enter_context, serve(folder))
        client = stack.enter_context(tensorhold.Client(server.url, token=TOKEN))
        seconds[LIST], listed = timed(client.versions, NAME)
        assert len(listed) == count

        def rotate() -> None:
            client.keep(NAME, tensorhold.Keep(last=count - count // 10))
            while client.service().versions(NAME, 0, 1).versions[0].version <= count // 10:
                time.sleep(0.02)

        steps = iter(range(count + 1, count + 1 + REPEATS))
        for metric, action in {
            LOAD: lambda: client.load(NAME),
            STEPLESS: lambda: client.save(STATE, NAME),
            IN_MEMORY: lambda: client.save(STATE, NAME, durable=False),
            SAVE: lambda: client.save(STATE, NAME, step=next(steps)),
        }.items():
            seconds[metric] = statistics.median(timed(action)[0] for _ in range(REPEATS))
        seconds[RULE], _ = timed(rotate)
        return {metric: seconds[metric] for metric in CONSTANT + LINEAR}, machine.memory_use(
            "VmHWM", server.pid
        )


def run(bench: Bench) -> report.Outcome:
    if Tensorhold not in bench.kinds:
        return report.skipped(TITLE, "this case measures Tensorhold alone.")
    figures, peaks = {}, {}
    for count in COUNTS:
        fill(bench.folder / str(count) / "data", count)
        os.sync()
        figures[f"{count:,}"], peak = measure(bench.folder / str(count), count)
        peaks[f"{count:,}"] = {"server": peak}
    (few, many), growth = figures.values(), COUNTS[1] / COUNTS[0]
    factors = dict.fromkeys(CONSTANT, SLACK) | dict.fromkeys(LINEAR, SLACK * growth)
    targets = [
        at_most(f"{TITLE}, {metric}", many[metric], factor * few[metric], report.milliseconds)
        for metric, factor in factors.items()
    ]
    times = report.figure_table(TITLE, figures, report.milliseconds)
    return report.Outcome(
        f"{times}\n{report.figure_table('Its peak memory', peaks, report.megabytes)}", targets
    )
