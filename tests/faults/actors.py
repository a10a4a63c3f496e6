"""Clients that work until they are killed. Each notes what it is about to do, and what it was told."""

import contextlib
import itertools
import json
import random
import sys

import tensorhold
from tensorhold import Keep
from tests.faults.states import seed_of, share_of, state_of

RULE = Keep(last=2, every=10)
RULED, BY_HAND, STEPLESS, JOB = NAMES = ("ruled", "by-hand", "stepless", "job")
WORLD_SIZE = 2
TOO_SLOW = 75
"""The exit status of an actor for which the store did not wait."""
_SMALL, _LARGE = 200, 500_000


class Journal:
    """Each line is one write to the kernel, so a kill tears none."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def note(self, *entry):
        with self.path.open("a") as file:
            file.write(f"{json.dumps(entry)}\n")

    def entries(self, kind, offset=0):
        with self.path.open() as file:
            file.seek(offset)
            found = [json.loads(line) for line in file if line.endswith("\n")]
        return [tuple(entry[1:]) for entry in found if entry[0] == kind]

    def __len__(self):
        return self.path.stat().st_size


def act(role, *arguments):
    """The store's patience is cut to seconds here, and a busy machine may stall a client for longer."""
    try:
        role(*arguments)
    except (tensorhold.ConflictError, tensorhold.NotFoundError) as error:
        if not any(words in str(error) for words in ("expired", "reclaimed")):
            raise
        sys.exit(TOO_SLOW)


def _save(client, journal, state, name, seed, **options):
    version = client.save(state, name, metrics={"seed": seed}, **options)
    assert version.metrics["seed"] == seed
    journal.note("saved", name, version.version, seed)
    journal.note("worked")


def _delete_some(client, journal, chance):
    with contextlib.suppress(tensorhold.NotFoundError):
        for version in client.versions(BY_HAND)[-4:]:
            if chance.random() < 0.3:
                journal.note("deleting", version.version)
                with contextlib.suppress(tensorhold.UnavailableError):  # a delete is not repeated
                    client.delete(BY_HAND, version=version.version)
                    journal.note("deleted", version.version)


def writer(journal, start):
    client, chance = tensorhold.Client(timeout=120), random.Random(start)
    journal.note("started")
    for seed in itertools.count(start):
        name, state = chance.choice(NAMES[:3]), state_of(seed, chance.choice([_SMALL, _LARGE, _LARGE]))
        step, keep = None if name == STEPLESS else seed, RULE if name == RULED else None
        _save(client, journal, state, name, seed, step=step, keep=keep)
        if name == BY_HAND:
            _delete_some(client, journal, chance)


def reader(journal, start):
    client, chance = tensorhold.Client(timeout=120), random.Random(start)
    journal.note("started")
    while True:
        name = chance.choice(NAMES)
        with contextlib.suppress(tensorhold.NotFoundError):  # it may be deleted before it is opened
            version = chance.choice(client.versions(name)[-3:])
            journal.note("loaded", name, version.version, seed_of(client.load(name, version=version.version)))
            journal.note("worked")


def rank(journal, start, number):
    """Like a trainer, it saves again the step in which its job died, with other values."""
    client, world, last = tensorhold.Client(timeout=120), {"rank": number, "world_size": WORLD_SIZE}, 0
    journal.note("started")
    if resumed := client.resume(JOB, into=(state := state_of(0, _LARGE)), **world):
        journal.note("loaded", JOB, resumed.version, seed_of(state))
        last = resumed.step
    for seed, step in zip(itertools.count(start), itertools.count(last + 1)):
        state = share_of(seed, _LARGE, number, WORLD_SIZE)
        _save(client, journal, state, JOB, seed, step=step, keep=RULE, **world)
