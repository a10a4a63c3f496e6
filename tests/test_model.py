"""Random sequences of calls, on the store and on a plain model of it."""

import contextlib
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from structlog.testing import capture_logs

import tensorhold
from tensorhold import Keep
from tensorhold.frameworks.live import live_source
from tensorhold.model.versions import Draft, Ref
from tensorhold.transfer.download import StoredSource
from tensorhold.transfer.restore import LoadOptions, restore
from tensorhold.transfer.upload import upload
from tensorhold_server.catalog import clock
from tensorhold_server.settings import Settings
from tensorhold_server.store import collection
from tensorhold_server.store.fsck import fsck
from tests.checks import assert_same, random_array
from tests.faults.states import live_versions, needed_blobs, small_packs, stored_blobs
from tests.retaining import load, scan, still_store

DAY = 86400
NAMES = ("a", "a/b")
names = st.sampled_from([*NAMES, NAMES[0]])
picks = st.integers(0, 100)
"""Which of the versions, holds or saves that there are."""
keeps = st.builds(Keep, last=st.integers(1, 2), every=st.none() | st.just(3)) | st.builds(
    Keep, best=st.tuples(st.just("loss"), st.sampled_from(["min", "max"]), st.integers(1, 2))
)


class Content(NamedTuple):
    seeds: list[int]
    """There are few, so that versions share packs."""
    has_nan: bool
    step: int | None
    loss: int

    @property
    def state(self):
        tensors = [random_array("uint8", (1500,), seed) for seed in self.seeds]
        return {"tensors": tensors, "last": np.array([np.nan if self.has_nan else 1])}


contents = st.builds(
    Content,
    st.lists(st.integers(0, 3), max_size=4),
    st.sampled_from([False, False, True]),
    st.none() | st.integers(0, 5),
    st.integers(0, 3),
)


class Name:
    """What docs/retention.md says of a name whose versions have all been scanned."""

    def __init__(self):
        self.versions, self.last_number, self.rule, self.holds = {}, 0, None, []

    def add(self, content):
        self.last_number += 1
        self.versions[self.last_number] = content
        self.displace()
        return self.last_number

    def _newest_first(self, with_step):
        return [n for n, it in reversed(self.versions.items()) if (it.step is not None) == with_step]

    def _keep_only(self, numbers, wanted):
        healthy = [number for number in numbers if not self.versions[number].has_nan]
        for number in {*numbers} - {*wanted, *numbers[:1], *healthy[:1], *(it.version for it in self.holds)}:
            del self.versions[number]

    def displace(self):
        self._keep_only(numbers := self._newest_first(False), numbers[:3])

    def apply_rule(self):
        if not (keep := self.rule):
            return
        numbers, of = self._newest_first(True), self.versions
        steps = list(dict.fromkeys(of[number].step for number in numbers))[: keep.last or 0]
        wanted = [n for n in numbers if of[n].step in steps or (keep.every and of[n].step % keep.every == 0)]
        if keep.best:
            sign, best = 1 if keep.best[1] == "min" else -1, {}
            for _, number in sorted((sign * of[n].loss, n) for n in numbers if not of[n].has_nan):
                best.setdefault(of[number].step, number)
            wanted += list(best.values())[: keep.best[2]]
        self._keep_only(numbers, wanted)


class Unfinished:
    """A service that does all of a save but its last call."""

    def __init__(self, store):
        self._store, self.last_call = store, None

    def __getattr__(self, call):
        if call in ("finish", "put_small"):
            return lambda *arguments: setattr(self, "last_call", (call, arguments))
        return getattr(self._store, call)


class StoreAndModel(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self._folder, self._running = tempfile.TemporaryDirectory(), contextlib.ExitStack()
        self.data = Path(self._folder.name)
        self.names = {name: Name() for name in NAMES}
        self.unfinished, self.finished, self.readers = [], [], []
        self._start()

    def _start(self):
        self.store = self._running.enter_context(still_store(self.data))

    def teardown(self):
        try:
            self.let_days_pass()
            self.load_all()
        finally:
            self._running.close()
            self._folder.cleanup()

    def _versions(self):
        return [(name, number) for name, model in self.names.items() for number in model.versions]

    def _pick(self, pick):
        return (versions := self._versions())[pick % len(versions)]

    def _finish(self, last_call):
        call, arguments = last_call
        return getattr(self.store, call)(*arguments)

    @initialize(first=st.lists(contents, max_size=5))
    def fill(self, first):
        for content in first:
            self.save(NAMES[0], content, None)

    @rule(name=names, content=contents, keep=st.none() | keeps)
    def begin_a_save(self, name, content, keep):
        keep, service = None if content.step is None else keep, Unfinished(self.store)
        draft = Draft(name, content.step, {"loss": content.loss}, keep=keep)
        upload(live_source(content.state), service, draft, 1)
        self.unfinished.append((service.last_call, draft, content))

    @precondition(lambda self: self.unfinished)
    @rule(pick=picks)
    def finish_a_save(self, pick):
        last_call, draft, content = self.unfinished.pop(pick % len(self.unfinished))
        model, version = self.names[draft.name], self._finish(last_call)
        scan(self.store)
        model.rule = draft.keep or model.rule
        assert version.version == model.add(content)
        self.finished.append((last_call, version))

    @rule(name=names, content=contents, keep=st.none() | keeps)
    def save(self, name, content, keep):
        self.begin_a_save(name, content, keep)
        self.finish_a_save(-1)

    @precondition(lambda self: self.finished)
    @rule(pick=picks)
    def repeat_a_commit(self, pick):
        last_call, version = self.finished[pick % len(self.finished)]
        assert self._finish(last_call) == version

    @precondition(lambda self: self.unfinished)
    @rule(pick=picks)
    def abort_a_save(self, pick):
        last_call, _, _ = self.unfinished.pop(pick % len(self.unfinished))
        if last_call[0] == "finish":
            self.store.abort(last_call[1][0])
            with pytest.raises(tensorhold.ConflictError):
                self._finish(last_call)

    @precondition(_versions)
    @rule(pick=picks, by=st.sampled_from(["version", "version", "step", "all"]))
    def delete(self, pick, by):
        name, number = self._pick(pick)
        model = self.names[name]
        if by == "all":
            ref, numbers, model.rule = Ref(name), list(model.versions), None
        elif by == "step" and (step := model.versions[number].step) is not None:
            ref, numbers = Ref(name, step=step), [n for n, it in model.versions.items() if it.step == step]
        else:
            ref, numbers = Ref(name, number), [number]
        assert self.store.delete(ref, by == "all") == numbers
        model.versions = {n: it for n, it in model.versions.items() if n not in numbers}

    @rule(name=names, keep=st.none() | keeps)
    def set_rule(self, name, keep):
        self.store.set_rule(name, keep)
        self.names[name].rule = keep

    @precondition(_versions)
    @rule(pick=picks)
    def hold(self, pick):
        name, number = self._pick(pick)
        self.names[name].holds.append(self.store.hold(Ref(name, number), DAY))

    @precondition(lambda self: any(it.holds for it in self.names.values()))
    @rule(pick=picks)
    def release(self, pick):
        holds = next(it.holds for it in self.names.values() if it.holds)
        hold = holds.pop(pick % len(holds))
        self.store.release(hold.name, hold.id)
        self.collect()

    @precondition(_versions)
    @rule(pick=picks)
    def begin_a_read(self, pick):
        name, number = self._pick(pick)
        self.readers.append((self.store.open(Ref(name, number), False), self.names[name].versions[number]))

    @rule()
    def collect(self):
        while collection.collect(self.store.parts, clock.now()):
            pass
        for model in self.names.values():
            model.displace()
            model.apply_rule()

    def _end_transfers(self):
        self.load_all()
        self.readers.clear()
        self.finished.clear()

    @rule()
    def let_days_pass(self):
        self._end_transfers()
        self.unfinished.clear()
        for model in self.names.values():
            model.holds.clear()
        for _ in range(3):  # in which versions are deleted, released, and forgotten
            clock.set_to(clock.now() + 2 * DAY)
            self.collect()
        assert stored_blobs(self.store.parts.blobs.ids) == needed_blobs(self.store)

    @rule()
    def restart(self):
        self._running.close()
        self._start()

    @rule(lost=st.booleans())
    def rebuild(self, lost):
        self._end_transfers()
        while self.unfinished:  # a rebuild would leave their packs to the operator
            self.abort_a_save(0)
        self.collect()
        self._running.close()
        if lost:
            (self.data / "catalog.db").unlink()
        assert not list(fsck(Settings(self.data), rebuild=True))
        self._start()
        scan(self.store)

    @rule()
    def load_all(self):
        for name, model in self.names.items():
            for number, content in model.versions.items():
                assert_same(load(self.store, name, version=number), content.state)
        for opened, content in self.readers:
            assert_same(restore(StoredSource(self.store, opened), LoadOptions()), content.state)

    @invariant()
    def listings_agree(self):
        listed = [(it.name, it.version, it.step, it.health == "nan") for it in live_versions(self.store)]
        pairs = ((name, *it) for name, model in self.names.items() for it in model.versions.items())
        assert listed == [(name, number, it.step, it.has_nan) for name, number, it in pairs]
        for name, model in self.names.items():
            assert self.store.rule(name) == model.rule
            if model.versions:
                assert self.store.open(Ref(name), False).version.version == max(model.versions)


def test_the_store_agrees_with_a_plain_model(request, figures):
    def machine():
        figures["sequences of the state machine"] += 1
        return StoreAndModel()

    examples = 100 if request.config.option.soak else 6
    chosen = settings(max_examples=examples, stateful_step_count=40, suppress_health_check=list(HealthCheck))
    with small_packs(4000), mock.patch.object(clock, "_offset", 0.0), capture_logs():
        run_state_machine_as_test(machine, settings=chosen)
