"""Power cuts, full disks and failed syncs, at the system calls that the code really makes."""

import contextlib
import random
import re
from pathlib import Path
from typing import NamedTuple

import pytest
from structlog.testing import capture_logs

import tensorhold
from tensorhold_server.serving import _own_token
from tests.faults.disks import Disk, write_image
from tests.faults.states import seed_of, small_packs, state_of
from tests.faults.tracing import SYNCS, TracedThread, injection, points_of_failure
from tests.faults.workload import PACK_BYTES, STEPS, Machine, facts_of, reopen, reopen_without_catalog

each_step = pytest.mark.parametrize("step", STEPS, ids=lambda step: step.name)
BY_NAME = {step.name: step for step in STEPS}
PROBE = ("probe", 1, 0)


def pytest_generate_tests(metafunc):
    if "costly_step" in metafunc.fixturenames:
        quick = ("small save", "save by two ranks", "revocation", "collection")
        names = BY_NAME if metafunc.config.option.soak else quick
        metafunc.parametrize("costly_step", [BY_NAME[name] for name in names], ids=list(names))


class Recording(NamedTuple):
    disk: Disk
    """As it was before the calls."""
    calls: list

    def disk_at(self, position):
        (disk := self.disk.copy()).replay(self.calls[:position])
        return disk

    def cuts(self):
        """Each different image that a cut before a call may leave, with that call's position."""
        disk, chance, last = self.disk.copy(), random.Random(0), None
        for position, call in enumerate(self.calls):
            if (image := disk.after_a_cut()) != last:
                yield position, (last := image)
            # Before a sync the most is at stake, and a part of that may be what any earlier cut leaves.
            if call.name in SYNCS and (image := disk.after_a_cut(lambda: chance.random() < 0.7)) != last:
                yield position, image
            disk.apply(call)

    def syncs(self):
        return [position for position, call in enumerate(self.calls) if call.name in SYNCS]


@pytest.fixture(scope="module")
def thread(tmp_path_factory):
    log = tmp_path_factory.mktemp("trace") / "log"
    # A full disk would stop the store's log too.
    with contextlib.closing(TracedThread(log)) as traced, small_packs(PACK_BYTES), capture_logs():
        yield traced


def record(thread, disk, work, options=()):
    """Run it and bring the disk up to date. Returns the calls, and what it raised if calls were to fail."""
    failure = None
    with thread.recording(options) as calls:
        try:
            work()
        except (tensorhold.Error, OSError) as error:
            if not options:
                raise
            failure = error
    disk.replay(calls)
    disk.assert_true_to_life()
    assert any(call.injected for call in calls) == bool(options)
    return calls, failure


@contextlib.contextmanager
def machine_on(root, thread):
    try:
        yield (machine := Machine(root, thread))
    finally:
        machine.stop()


@pytest.fixture(scope="module")
def life(tmp_path_factory, thread):
    """The recording of each step of one unbroken run."""
    disk, recordings = Disk(root := tmp_path_factory.mktemp("life")), {}
    with machine_on(root, thread) as machine:
        for step in STEPS:
            before = disk.copy()
            recordings[step] = Recording(before, record(thread, disk, lambda it=step: it.run(machine))[0])
    return recordings


@contextlib.contextmanager
def noting(recording, position):
    try:
        yield
    except Exception as error:
        error.add_note(f"at call {position}, the last of {recording.calls[: position + 1][-8:]}")
        raise


def check_acknowledged(recording, step, root):
    image = recording.disk_at(None).after_a_cut()
    reopen(write_image(root, image), step.after)
    reopen_without_catalog(write_image(root, image), step.after)


def check_cuts(recording, step, root, cuts):
    for position, image in cuts:
        with noting(recording, position):
            reopen(write_image(root, image), step.before, step.after)


@each_step
def test_what_was_acknowledged_outlives_the_power_and_the_catalog(life, step, tmp_path):
    check_acknowledged(life[step], step, tmp_path)


@each_step
def test_a_cut_leaves_a_step_done_or_undone(life, step, tmp_path, cases):
    check_cuts(life[step], step, tmp_path, cases("power cuts", life[step].cuts(), 1))


@pytest.mark.parametrize("left_out", range(8))
def test_the_check_fails_without_any_one_sync_of_a_small_save(life, tmp_path, left_out):
    whole = life[step := BY_NAME["small save"]]
    assert len(whole.syncs()) == 8
    position = whole.syncs()[left_out]
    lacking = Recording(whole.disk, whole.calls[:position] + whole.calls[position + 1 :])

    def check():
        check_acknowledged(lacking, step, tmp_path)
        check_cuts(lacking, step, tmp_path, (cut for cut in lacking.cuts() if cut[0] > position))

    with pytest.raises((AssertionError, tensorhold.CorruptError)):
        check()


def check_restart(recording, step, position, sync_failed, thread, root):
    disk = recording.disk_at(position)
    if sync_failed:
        disk.apply(recording.calls[position]._replace(result=-1))
    with noting(recording, position):
        with machine_on(write_image(disk.root, disk.after_a_kill()), thread) as machine:
            record(thread, disk, machine.start)
            shown = facts_of(machine.store)
            assert shown in (step.before, step.after)
            if step.before == step.after:
                record(thread, disk, lambda: machine.save("probe", 1, 0, 10))
                shown |= {PROBE}
        reopen(write_image(root, disk.after_a_cut()), shown)


def test_what_a_restart_shows_after_a_kill_outlives_the_power(life, costly_step, thread, tmp_path, cases):
    """A killed process leaves in the kernel's cache what it had not synced, or had failed to."""
    recording = life[costly_step]
    kills = [(at, False) for at in recording.syncs()]
    kills += [(at, True) for at in recording.syncs() if b"catalog.db" in recording.calls[at].strings[0]]
    for kill in cases("kills before a power cut", kills, 1):
        check_restart(recording, costly_step, *kill, thread, tmp_path)


@pytest.mark.parametrize(
    ("name", "sync", "failed"),
    [("small save", 5, False), ("small save", 5, True), ("first start", 2, False)],
)
def test_a_restart_syncs_the_commit_or_the_folder_that_it_finds(life, thread, tmp_path, name, sync, failed):
    recording = life[step := BY_NAME[name]]
    check_restart(recording, step, recording.syncs()[sync], failed, thread, tmp_path)


def test_a_rebuild_is_atomic(life, tmp_path):
    recording = life[step := BY_NAME["rebuild"]]
    renames = [at for at, call in enumerate(recording.calls) if call.name.startswith("rename")]
    check_cuts(recording, step, tmp_path, ((at, recording.disk_at(at).after_a_kill()) for at in renames))


@contextlib.contextmanager
def ready_for(step, recording, thread, root):
    with machine_on(write_image(root, recording.disk.after_a_kill()), thread) as machine:
        if step.name not in ("first start", "rebuild"):
            machine.start()
        yield machine, Disk(root)


def calls_after_a_start(step, recording, thread, root):
    with ready_for(step, recording, thread, root / "live") as (machine, disk):
        return Recording(recording.disk, record(thread, disk, lambda: step.run(machine))[0])


def check_failure(recording, step, position, lasting, thread, root):
    with noting(recording, position), ready_for(step, recording, thread, root / "live") as (machine, disk):
        options = injection(recording.calls, position, lasting)
        _, failure = record(thread, disk, lambda: step.run(machine), options)
        if failure:
            # The commands make one line of a plain OSError.
            assert isinstance(failure, tensorhold.Error) or machine.store is None
            assert re.search("disk.* full|No space|disk failed|disk I/O error|Input/output", str(failure))
        else:
            reopen(write_image(root / "cut", disk.after_a_cut()), step.after)

        def carry_on():
            machine.start()
            facts = facts_of(machine.store)
            assert facts == step.after or (failure and facts == step.before)
            if failure and facts == step.before:
                step.run(machine)
                machine.start()
            machine.save("probe", 1, 0, 10)

        record(thread, disk, carry_on)
        reopen(write_image(root / "cut", disk.after_a_cut()), step.after | {PROBE})


def test_a_full_disk_or_failed_sync_is_told_and_work_goes_on(life, costly_step, thread, tmp_path, cases):
    recording = calls_after_a_start(costly_step, life[costly_step], thread, tmp_path)
    for point in cases("full disks and failed syncs", points_of_failure(recording.calls), 2):
        check_failure(recording, costly_step, *point, thread, tmp_path)


@pytest.mark.parametrize(
    ("name", "file", "which"), [("first start", b"-journal", 0), ("rebuild", b"catalog.db.new", -1)]
)
def test_a_failed_sync_that_sqlite_would_pass_over_is_noticed(life, thread, tmp_path, name, file, which):
    """One would leave the catalog without its log, and the other a rebuilt catalog without its rows."""
    recording = calls_after_a_start(step := BY_NAME[name], life[BY_NAME[name]], thread, tmp_path)
    syncs = [at for at in recording.syncs() if recording.calls[at].strings[0].endswith(file)]
    check_failure(recording, step, syncs[which], False, thread, tmp_path)


@pytest.mark.parametrize("name", ["small save", "delete", "revocation"])
def test_a_rebuild_keeps_what_was_acknowledged_though_its_mark_failed(life, thread, tmp_path, name):
    recording = calls_after_a_start(step := BY_NAME[name], life[BY_NAME[name]], thread, tmp_path)
    with ready_for(step, recording, thread, tmp_path / "live") as (machine, disk):
        options = injection(recording.calls, recording.syncs()[-2 - (name == "revocation")])
        assert record(thread, disk, lambda: step.run(machine), options)[1] is None
        machine.rebuild()
    reopen(tmp_path / "live", step.after)


@pytest.mark.parametrize("old", [None, 1], ids=["in new folders", "over a file"])
@pytest.mark.parametrize("path", [Path("a/b/w.pdparams"), Path("a/w.npz")], ids=["streamed", "with seeks"])
def test_a_local_save_is_whole_or_absent(thread, tmp_path, cases, path, old):
    live, cut = tmp_path / "live", tmp_path / "cut"

    def state(seed):
        return {key: value for key, value in state_of(seed, 20_000).items() if key != "seed"}

    def seed_in(image):
        if not (write_image(cut, image) / path).exists():
            return None
        loaded = tensorhold.load(cut / path, framework="numpy")
        return seed_of({"seed": 2 if (loaded["moving"] == state(2)["moving"]).all() else 1, **loaded})

    def fresh_disk():
        tensorhold.save(state(1), write_image(live, {}) / path)  # which also gets the imports done
        return Disk(live if old else write_image(live, {}))

    def save():
        thread.run(tensorhold.save, state(2), live / path)

    recording = Recording(disk := fresh_disk(), record(thread, disk.copy(), save)[0])
    assert {seed_in(image) for _, image in cases("power cuts", recording.cuts(), 100)} <= {old, 2}
    assert seed_in(recording.disk_at(None).after_a_cut()) == 2
    for position, lasting in cases("full disks and failed syncs", points_of_failure(recording.calls), 3):
        with noting(recording, position):
            options = injection(recording.calls, position, lasting)
            _, failure = record(thread, disk := fresh_disk(), save, options)
            assert isinstance(failure, tensorhold.Error)
            assert re.search(f"(No space|Input/output).*{path}", str(failure))
            assert seed_in(disk.after_a_cut()) in (old, 2)
            assert not list(live.rglob("*.tmp"))
            record(thread, disk, save)
            assert seed_in(disk.after_a_cut()) == 2


def test_the_servers_own_token_is_whole_or_absent_and_then_lasts(thread, tmp_path):
    disk, path = Disk(tmp_path), tmp_path / "token"
    recording = Recording(disk.copy(), record(thread, disk, lambda: thread.run(_own_token, path))[0])
    assert {image.get(Path("token")) for _, image in recording.cuts()} <= {None, path.read_bytes()}
    assert disk.after_a_cut() == {Path("token"): path.read_bytes()}
