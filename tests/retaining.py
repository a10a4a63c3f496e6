"""A store whose scan and collection run only when a test says so."""

import contextlib
import time

import numpy as np

from tensorhold.frameworks.live import live_source
from tensorhold.model.versions import Draft, Ref
from tensorhold.transfer.download import StoredSource
from tensorhold.transfer.restore import LoadOptions, restore
from tensorhold.transfer.upload import upload
from tensorhold_server.settings import Settings
from tensorhold_server.store import Store, collection, recovered
from tensorhold_server.store.parts import pack_key
from tensorhold_server.store.scanning import scan_next

GOOD, BAD = {"w": np.ones(2)}, {"w": np.array([1, np.nan])}
settings_for = Settings


@contextlib.contextmanager
def still_store(folder):
    with recovered(settings_for(folder)) as parts:
        yield Store(parts)


def save(store, step=None, state=GOOD, keep=None, name="run", **metrics):
    return upload(live_source(state), store, Draft(name, step, metrics, keep=keep), 2)


def load(store, name="run", **which):
    return restore(StoredSource(store, store.open(Ref(name, **which), False)), LoadOptions())


def scan(store):
    while scan_next(store.parts, lambda _: None):
        pass


def collect(store, later=0):
    while collection.collect(store.parts, time.time() + later):
        pass


def listed(store, field="step"):
    return [getattr(version, field) for version in store.versions("run", 0, 10_000).versions]


def settled(store, field="step", later=0):
    scan(store)
    collect(store, later)
    return listed(store, field)


def pack_of(store, version):
    manifest = store.open(Ref(version.name, version.version), False).manifest()
    return pack_key(manifest.packs[-1].index.id)


def flip_last_byte(blobs, key):
    data = blobs.read_bytes(key)
    blobs.write_bytes(key, data[:-1] + bytes([data[-1] ^ 0x10]))
