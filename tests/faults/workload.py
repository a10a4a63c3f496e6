"""A store's life in steps, each with the facts that it makes and ends, and the check of what a crash left."""

import contextlib
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from tensorhold import Error, Keep
from tensorhold.frameworks.live import live_source
from tensorhold.model.access import TokenAsk
from tensorhold.model.meetings import World
from tensorhold.model.parallel import run_all
from tensorhold.model.versions import Draft, Ref
from tensorhold.transfer.saving import Save
from tensorhold_server.catalog import leases
from tensorhold_server.settings import Settings
from tensorhold_server.store.fsck import fsck
from tests.faults.states import live_versions, needed_blobs, seed_of, share_of, state_of, stored_blobs
from tests.retaining import collect, load, scan, still_store

PACK_BYTES = 6000
_SMALL, _LARGE, _DAY = 100, 9000, 86400
_TOKEN = TokenAsk("a" * 64, "read", "", None, "")
_RULE = Keep(last=1)


def data_in(root):
    return root / "srv" / "data"


class _AtOnce:
    """Takes the place of the threads that write large blobs."""

    def submit(self, job, *arguments):
        (done := Future()).set_result(job(*arguments))
        return done

    def shutdown(self):
        pass


class Machine:
    """A store that does all its work on one thread. Its `Service` is this object."""

    def __init__(self, root, thread):
        self._data, self._thread, self._stack = data_in(root), thread, contextlib.ExitStack()
        self._failed = threading.Event()
        self.store = None

    def __getattr__(self, call):
        return functools.partial(self._thread.run, getattr(self.store, call))

    def start(self):
        if not self.store:
            self.store = self._thread.run(self._stack.enter_context, still_store(self._data))
            self.store.parts.blobs._writers = _AtOnce()
            # Checkpoints of the log then come in the midst of the steps, as they do in a longer life.
            self.store.parts.catalog._writer.connection.execute("PRAGMA wal_autocheckpoint=100")

    def stop(self):
        self.store = None
        self._thread.run(self._stack.close)

    def save(self, name, step, seed, size, world=None):
        state = share_of(seed, size, world.rank, world.size) if world else state_of(seed, size)
        Save(self, "", Draft(name, step), world, 60, 1).commit(live_source(state, partial=bool(world)))

    def save_on_ranks(self, *what):
        def take_part(rank):
            try:
                self.save(*what, World(rank, 2))
            except Error as error:
                self._failure = error
                self._failed.set()
                raise

        self._failed.clear()
        run_all(take_part, range(2), 2)

    def wait(self, *arguments):
        """On a full disk the store cannot tell one rank of the other's failure, so the launcher does."""
        if self._failed.wait(0.002):
            raise self._failure
        return self._thread.run(self.store.wait, *arguments)

    def tidy(self, *laters):
        self._thread.run(scan, self.store)
        for later in laters:
            self._thread.run(collect, self.store, later)

    def rebuild(self):
        self.stop()
        assert not self._thread.run(list, fsck(Settings(self._data), rebuild=True))


class Step(NamedTuple):
    name: str
    run: Callable[[Machine], object]
    before: frozenset
    after: frozenset


def _steps():
    facts = frozenset()

    def step(name, run, makes=(), ends=()):
        nonlocal facts
        before, facts = facts, facts - {*ends} | {*makes}
        return Step(name, run, before, facts)

    one, two, three, four = (("run", number, number) for number in (1, 2, 3, 4))
    active, revoked = (("token", state) for state in ("active", "revoked"))
    rule, loose_rule = ("rule", _RULE), ("rule", Keep(last=9))
    yield step("first start", Machine.start)
    yield step("small save", lambda it: it.save("run", 1, 1, _SMALL), [one])
    yield step("save of several packs", lambda it: it.save("run", 2, 2, _LARGE), [two])
    yield step("save that reuses packs", lambda it: it.save("run", 3, 3, _LARGE), [three])
    yield step("save by two ranks", lambda it: it.save_on_ranks("run", 4, 4, _LARGE), [four])
    yield step("delete", lambda it: it.delete(Ref("run", 2), False), ends=[two])
    yield step("hold", lambda it: it.hold(Ref("run", 3), 20 * _DAY), [("hold", 3)])
    yield step("rule", lambda it: it.set_rule("run", loose_rule[1]), [loose_rule])
    yield step("new rule", lambda it: it.set_rule("run", _RULE), [rule], [loose_rule])
    yield step("token", lambda it: it.create_token(_TOKEN), [active])
    yield step("revocation", lambda it: it.revoke_token(_TOKEN.digest[:12]), [revoked], [active])
    yield step("scan and rotation", lambda it: it.tidy(0), ends=[one])
    yield step("collection", lambda it: it.tidy(_DAY, 2 * _DAY))
    yield step("stop", Machine.stop)
    yield step("rebuild", Machine.rebuild)


STEPS = list(_steps())


def facts_of(store):
    """Every version is read in full."""
    assert not store.parts.disagreement
    facts = {
        (it.name, it.version, seed_of(load(store, it.name, version=it.version)))
        for it in live_versions(store)
    }
    facts |= {("token", token.state) for token in store.tokens()}
    facts |= {("rule", rule) for rule in [store.rule("run")] if rule}
    with store.parts.catalog.reading() as db:
        return facts | {("hold", lease.number) for lease in leases.single(db)}


def reopen(root, *allowed):
    """A start needs no repair, finds one of these sets of facts, and can reclaim all else."""
    with still_store(data := data_in(root)) as store:
        assert facts_of(store) in allowed
        for days in (1, 2):
            collect(store, days * _DAY)
        assert stored_blobs(store.parts.blobs.ids) == needed_blobs(store)
        assert not list((data / "unfinished").iterdir())
    assert not list(fsck(Settings(data), rebuild=False))


def reopen_without_catalog(root, facts):
    for path in data_in(root).glob("catalog.db*"):
        path.unlink()
    assert not list(fsck(Settings(data_in(root)), rebuild=True))
    with still_store(data_in(root)) as store:
        assert facts_of(store) == facts
