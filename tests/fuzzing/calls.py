"""The client's calls, from their bytes into a real store."""

import contextlib
import itertools
import os
import secrets
import struct

import msgspec

from tensorhold.frameworks.live import live_source
from tensorhold.model import inspection
from tensorhold.model.access import TokenAsk
from tensorhold.model.boxes import Box
from tensorhold.model.checksums import seal
from tensorhold.model.errors import Error, InvalidDataError
from tensorhold.model.meetings import Failure, HeldPiece, Holding, Seat, Stage, World
from tensorhold.model.service import Search
from tensorhold.model.streams import ChunkReader
from tensorhold.model.tensors import Shard, Shards
from tensorhold.model.versions import Draft, Keep, Ref
from tensorhold.model.watching import Watch
from tensorhold.transfer.upload import manifest_of, upload
from tensorhold.transports import wire
from tensorhold_server import logs
from tensorhold_server.handling.calls import make_call
from tensorhold_server.settings import Settings
from tensorhold_server.store import Store, collection, recovered
from tensorhold_server.store.scanning import scan_next
from tests.fuzzing.seeds import ARRAY, FULL_TREE

_SHARDED = {"w": Shards([Shard(ARRAY, (0, 0), (6, 2)), Shard(ARRAY + 1, (3, 0), (6, 2))])}
REFS = [Ref("run", 1), Ref("run", 2)]
_OPEN = contextlib.ExitStack()
"""The process ends with the fuzzer, and the store with it."""


def filled_store(folder):
    # Ids that repeat make a finding repeat. No power is lost here, and syncs would take most of the time.
    ids = itertools.count()
    secrets.token_hex, os.fsync = lambda _: f"{next(ids):032x}", lambda _: None
    logs.configure("logfmt", "error")
    store = Store(_OPEN.enter_context(recovered(Settings(folder / "data", cpu_budget=1 << 26))))
    for step, state in enumerate((FULL_TREE, _SHARDED)):
        upload(live_source(state), store, Draft("run", step), 1)
    return store


def _examples(store):
    first, second = REFS
    opened = store.open(second, True)
    (use,), (pack,), version = opened.manifest().packs, opened.packs.values(), opened.version.id
    attempt, digests = store.begin(Draft("run", 5)), use.index.record_digests()
    pieces = [HeldPiece(0, Box((3 * at, 0), (3, 2)), digest) for at, digest in enumerate(digests)]
    holding = seal(Holding(manifest_of(live_source(_SHARDED)), pieces, [0]))
    saver, loader = Seat("a" * 32, World(0, 1), Draft("run", 6)), Seat("b" * 32, World(0, 2), ref=first)
    return [
        ("begin", Draft("other", 1, {"loss": 0.5}, keep=Keep(1))),
        ("offer", attempt, digests),
        ("put_pack", attempt, use.index.layout, pack),
        ("finish", attempt, opened.sealed_manifest),
        ("put_small", Draft("other", place="cpu"), opened.sealed_manifest, pack),
        ("open", first, True),
        ("open", Ref("run", healthy=True), True),
        ("search", Ref("run"), Search(rejected=[2])),
        ("search", Ref("run"), Search(store.open(first, False).version.id, 0, [2])),
        ("place", first, "cpu"),
        ("read", version, use.index.id, [(0, 8)]),
        ("crop", version, [(0, Box((1, 0), (4, 1)))]),
        ("join", saver, holding),
        ("wait", saver.nonce, Stage.GATHERING),
        ("deliver", saver.nonce, msgspec.msgpack.encode([])),
        ("join", loader, b""),
        ("leave", loader, Failure("conflict", "why")),
        ("report_damage", version, use.index.id),
        ("names", "r", "", 10),
        ("versions", "run", 0, 10),
        ("stats", first, inspection.StatsAsk(keys=("w",), bins=3)),
        ("diff", first, second, inspection.DiffAsk()),
        ("history", first, inspection.HistoryAsk(key="w", sample=2)),
        ("heat_map", second, inspection.HeatMapAsk("w", 2)),
        ("set_rule", "other", Keep(1, 2, ("loss", "min", 1))),
        ("hold", first, 5.0),
        ("events", Watch("run", after=0, hold=1.0), False),
        ("start_watch", Watch(prefix="r")),
        ("create_token", TokenAsk("c" * 64, "read", "run", 60.0, "note")),
        ("delete", Ref("other"), True),
    ]


def prepare(folder):
    """What parses a call, written as a list of its name and arguments, and some that succeed in turn."""
    store = filled_store(folder)

    def parse(data):
        try:
            name, *arguments = msgspec.msgpack.decode(data, type=list[msgspec.Raw])
            call = msgspec.msgpack.decode(name, type=str)
            pack = msgspec.msgpack.decode(arguments.pop(), type=bytes) if call == "put_pack" else b""
            encoded = msgspec.msgpack.encode(arguments)
        except (ValueError, IndexError, RecursionError, MemoryError):
            call, encoded, pack = sorted(wire.CALLS)[len(data) % len(wire.CALLS)], data, b""
        if call not in wire.CALLS:
            raise InvalidDataError("no such call")
        body = ChunkReader([struct.pack("<Q", len(encoded)), encoded, pack])
        answer = make_call(store, call, body, lambda ranges: list(ranges.chunks))
        try:
            if answer:
                wire.decode_answer(call, answer.encoded, "the store")
            # What a call has left behind must not break the work in the background.
            scan_next(store.parts, lambda _: None)
            collection.collect(store.parts, 0)
        except Error as error:
            raise AssertionError(f"after {call}") from error

    return parse, list(map(msgspec.msgpack.encode, _examples(store)))
