"""Random kills of servers, clients and ranks at work, and the audit of what they leave."""

import contextlib
import functools
import itertools
import random
import signal
import time

from tensorhold_server.store.fsck import fsck
from tests.faults import actors
from tests.faults.actors import BY_HAND, NAMES, RULE, STEPLESS, Journal
from tests.faults.forks import Fork, forked_server
from tests.faults.states import live_versions, needed_blobs, seed_of, stored_blobs
from tests.servers import eventually

SETTINGS = {"read_grace": 0.5, "upload_expiry": 3}
_PATIENCE = 120
_LONGEST_DELAY = 0.25
"""About as long as the longest thing that an actor does, so that a kill may come at any point of it."""
_starts = itertools.count(100_000, 100_000)


class _Actor:
    """One client, or the ranks of a job. When one rank is killed, the launcher restarts them all."""

    def __init__(self, store, label, role, *ranks):
        self._store, self._role, self._log = store, role, store.folder / f"{label}.log"
        self._arguments = [(rank,) for rank in ranks] or [()]
        self.journal = Journal(store.folder / f"{label}.journal")
        self.start()

    def start(self):
        self.since, start = len(self.journal), next(_starts)
        launch = functools.partial(Fork, self._store.environment, self._log, actors.act, self._role)
        self.processes = [launch(self.journal, start, *arguments) for arguments in self._arguments]

    def has(self, kind, since):
        if any(process.poll() is not None for process in self.processes):
            self.kill()
            self.journal.note("too slow")
            self.start()
        return self.journal.entries(kind, since)

    def kill(self, first=0, delay=0):
        for process in self.processes[first:] + self.processes[:first]:
            process.send_signal(signal.SIGKILL)
            status = process.wait(_PATIENCE)
            assert status in (-signal.SIGKILL, actors.TOO_SLOW), self._log.read_text()[-4000:]
            time.sleep(delay)


def _await_work(among, every):
    marks = [(actor, len(actor.journal)) for actor in among]
    eventually(lambda: every([actor.has("worked", since) for actor, since in marks]), _PATIENCE)


def _kill_at_random(servers, clients, job, count, figures):
    chance, everyone = random.Random(count), [*clients, job]
    victims = list(itertools.islice(itertools.cycle(["server", "client", "rank"]), count))
    for victim in chance.sample(victims, count):
        if victim == "server":
            _await_work(everyone, any)
            time.sleep(chance.uniform(0, _LONGEST_DELAY))
            server = chance.choice(servers)
            assert server.stop(signal.SIGKILL) == -signal.SIGKILL, server.log
            assert "Traceback" not in server.log, server.log[-4000:]
            server.start()
        else:
            actor = job if victim == "rank" else chance.choice(clients)
            kind = chance.choice(["started", "worked"])
            eventually(functools.partial(actor.has, kind, actor.since), _PATIENCE)
            time.sleep(chance.uniform(0, _LONGEST_DELAY))
            actor.kill(chance.randrange(len(actor.processes)), chance.uniform(0, 0.03))
            actor.start()
        figures[f"kills of a {victim}"] += 1
    _await_work(everyone, all)


def _kept_of(name, commits):
    if name == STEPLESS:
        return {it.version for it in commits[-3:]}
    last_steps = list(dict.fromkeys(it.step for it in reversed(commits)))[: RULE.last]
    return {it.version for it in commits if it.step in last_steps or it.step % RULE.every == 0}


def _audit(client, noted):
    def listed(name):
        return {it.version for it in live_versions(client.service()) if it.name == name}

    commits = {name: list(client.watch(name, after=0, timeout=0)) for name in NAMES}
    seeds = {(it.name, it.version): it.metrics["seed"] for name in NAMES for it in commits[name]}
    assert len(set(seeds.values())) == len(seeds), "a save was committed twice"
    assert noted("saved") | noted("loaded") <= {(*key, seed) for key, seed in seeds.items()}
    for name in NAMES:
        numbers = [it.version for it in commits[name]]
        assert numbers == list(range(1, len(numbers) + 1))
        if name == BY_HAND:
            asked, done = ({number for (number,) in noted(kind)} for kind in ("deleting", "deleted"))
            assert set(numbers) - asked <= listed(name) <= set(numbers) - done
        else:
            kept = _kept_of(name, commits[name])
            assert kept <= listed(name)
            eventually(lambda name=name, kept=kept: listed(name) == kept, _PATIENCE)
    for version in live_versions(client.service()):
        loaded = client.load(version.name, version=version.version)
        assert seed_of(loaded) == seeds[version.name, version.version]


def _await_reclaimed(client, ids_in):
    needed = needed_blobs(client.service())
    eventually(lambda: stored_blobs(ids_in) == needed, _PATIENCE)


def run(store, servers, settings, ids_in, count, figures):
    """`store` is a `Server` or a `Cluster`, not yet started. `ids_in` lists a folder of its storage."""
    for server in servers:
        server.launch = forked_server
    store.start()
    with contextlib.ExitStack() as running:

        def start(*what):
            running.callback((actor := _Actor(store, *what)).kill)
            return actor

        roles = (actors.writer, actors.writer, actors.reader)
        clients = [start(f"client{number}", role) for number, role in enumerate(roles)]
        job = start("job", actors.rank, *range(actors.WORLD_SIZE))
        _kill_at_random(servers, clients, job, count, figures)

    def entries(kind):
        return [entry for actor in (*clients, job) for entry in actor.journal.entries(kind)]

    def noted(kind):
        return set(entries(kind))

    def is_idle():
        return not any(store.sql(f"SELECT 1 FROM {table}") for table in ("uploads", "meetings", "seats"))

    eventually(is_idle, _PATIENCE)
    with store.client() as client:
        _audit(client, noted)
        _await_reclaimed(client, ids_in)
        assert [server.stop() for server in servers] == [0] * len(servers)
        assert not list(fsck(settings, rebuild=False))
        for server in servers:
            assert "Traceback" not in server.log, server.log[-4000:]
            server.start()
        client.close()
        for name in client.names():
            client.delete(name, all=True)
        _await_reclaimed(client, ids_in)
    figures["saves acknowledged under kills"] += len(noted("saved"))
    figures["loads checked under kills"] += len(entries("loaded"))
    figures["deletes acknowledged under kills"] += len(noted("deleted"))
    figures["restarts of a client that was too slow"] += len(entries("too slow"))
