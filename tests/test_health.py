"""The scan for NaN and damage, and loads of the newest healthy version."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorhold
from tensorhold.model import dtypes
from tensorhold.model.access import digest_of, new_secret
from tensorhold.model.errors import UnhealthyError
from tensorhold.model.meetings import World
from tensorhold.model.service import Search
from tensorhold.model.versions import Ref
from tensorhold.transfer import packs
from tensorhold.transfer.reading import read_version
from tensorhold_server.analysis.nans import NO_NAN, has_nan, kind_of
from tensorhold_server.handling.guard import Guard
from tensorhold_server.store import examination, scanning, searching
from tests.retaining import BAD, GOOD, flip_last_byte, listed, pack_of, save, scan, still_store
from tests.servers import eventually


@pytest.fixture
def store(tmp_path):
    with still_store(tmp_path) as opened:
        yield opened


@pytest.fixture
def bytes_tested(monkeypatch):
    sizes = []

    def counting(kind, block):
        sizes.append(len(block))
        return has_nan(kind, block)

    monkeypatch.setattr(examination, "has_nan", counting)
    return sizes


@pytest.fixture
def small_packs(monkeypatch):
    monkeypatch.setattr(packs, "PACK_BYTES", 2**20)


def verdicts(store):
    return list(zip(listed(store, "health"), listed(store, "faulty_keys"), strict=True))


@pytest.mark.parametrize("dtype", sorted({*dtypes.FLOATS, "float8_e8m0fnu"}))
def test_the_bit_tests_agree_with_a_cast(dtype):
    width = dtypes.WIDTHS[dtype]
    # Every sign and exponent with the high bits of the fraction, and the same with its lowest bit.
    high = np.arange(256 if width == 1 else 2**16, dtype=f"u{width}") << 8 * max(width - 2, 0)
    elements = np.concatenate([high, high | 1]).view(dtypes.to_numpy(dtype))
    with np.errstate(invalid="ignore"):
        is_nan = np.isnan(elements.astype("float64"))
    assert not has_nan(kind_of(dtype), memoryview(elements[~is_nan].tobytes()))
    nans = elements[is_nan]
    assert len(nans)
    assert all(has_nan(kind_of(dtype), memoryview(nans[at : at + 1].tobytes())) for at in range(len(nans)))


def test_every_dtype_that_has_nan_is_tested():
    inexact = {name for name in dtypes.WIDTHS if name.startswith(("float", "bfloat", "complex"))}
    assert {name for name in dtypes.WIDTHS if kind_of(name) != NO_NAN} == {
        name for name in inexact if not name.startswith("float4")
    }


def test_nan_is_found_wherever_it_lies_and_infinity_is_no_fault(store):
    large = np.ones(2_700_001, "float32")
    save(store, 0, {"mask": np.array([-np.inf, np.inf]), "ints": np.full(3, -1), "large": large, "x": np.nan})
    large[-1] = np.nan
    save(store, 1, {"fine": np.ones(3), "large": large, "z": np.array([complex(0, np.nan)])})
    save(store, 2, {"no": "tensors"})
    assert listed(store, "health") == ["unscanned"] * 3
    scan(store)
    assert verdicts(store) == [("healthy", ()), ("nan", ("large", "z")), ("healthy", ())]


def test_a_record_is_scanned_once_for_each_dtype_that_it_has(store, bytes_tested):
    frozen = np.full(2**19, -1, "int32")
    for step in range(3):
        save(store, step, {"frozen": frozen})
    scan(store)
    assert sum(bytes_tested) == frozen.nbytes
    save(store, 3, {"frozen": frozen.view("float32")})
    scan(store)
    assert len(store.parts.blobs.ids("packs")) == 1
    assert listed(store, "health") == ["healthy"] * 3 + ["nan"]


def test_the_scan_carries_on_after_a_restart(tmp_path, small_packs, bytes_tested):
    def stop_halfway(_):
        if len(bytes_tested) >= 2:
            raise InterruptedError

    with still_store(tmp_path) as store:
        version = save(store, 0, [np.full(2**17, float(value)) for value in range(4)])
        with pytest.raises(InterruptedError):
            scanning.scan_next(store.parts, stop_halfway)
    with still_store(tmp_path) as store:
        assert listed(store, "health") == ["unscanned"]
        scan(store)
        assert (listed(store, "health"), sum(bytes_tested)) == (["healthy"], version.nbytes)


def test_the_scan_gives_way_but_does_not_starve(store, monkeypatch):
    saved = save(store, 1)
    pacer = scanning.Pacer(store.parts, threading.Event())
    monkeypatch.setattr(scanning, "_YIELD_SECONDS", 200)
    with ThreadPoolExecutor(1) as pool:
        with store.parts.activity.on("a transfer"):
            waiting = pool.submit(pacer.give_way, saved.created.timestamp())
            with pytest.raises(TimeoutError):
                waiting.result(0.3)
        waiting.result(30)
    monkeypatch.setattr(scanning, "_YIELD_SECONDS", 0)
    with store.parts.activity.on("steady traffic"):
        scanning.scan_next(store.parts, pacer.give_way)
    assert listed(store, "health") == ["healthy"]


@pytest.mark.parametrize("damage", ["flipped", "cut", "missing", "manifest"])
@pytest.mark.parametrize("scanned_before", [False, True])
def test_damage_is_flagged_and_skipped_even_if_it_came_after_the_scan(store, damage, scanned_before):
    save(store, 0)
    blobs = store.parts.blobs
    before = blobs.ids("manifests")
    key = pack_of(store, save(store, 1, {"w": np.arange(2**19)}))
    if damage == "manifest":
        key = f"manifests/{(blobs.ids('manifests') - before).pop()}"
    if scanned_before:
        scan(store)
    intact = blobs.read_bytes(key)
    {"cut": lambda: blobs.write_bytes(key, intact[:5001]), "missing": lambda: blobs.delete([key])}.get(
        damage, lambda: flip_last_byte(blobs, key)
    )()
    scan(store)
    assert listed(store, "health")[1] == ("healthy" if scanned_before else "damaged")
    opened = store.open(Ref("run", healthy=True), False)
    assert (opened.version.step, [version.health for version in opened.skipped]) == (0, ["damaged"])
    assert verdicts(store)[1] == ("damaged", () if damage == "manifest" else ("w",))
    blobs.write_bytes(key, intact)
    assert store.open(Ref("run", healthy=True), False).version.step == 1


def test_a_readers_report_flags_all_that_share_the_damage(store):
    saved = [save(store, step, np.arange(2**19)) for step in range(2)]
    scan(store)
    flip_last_byte(store.parts.blobs, key := pack_of(store, saved[0]))
    store.report_damage(saved[0].id, key.partition("/")[2])
    scan(store)
    assert listed(store, "health") == ["damaged"] * 2


def test_a_long_search_goes_in_rounds_alone_and_among_ranks(store, small_packs, monkeypatch):
    monkeypatch.setattr(searching, "ROUND_SECONDS", 0)
    monkeypatch.setattr(searching, "_PACKS_AT_ONCE", 1)
    state, ref = [np.full(2**17, float(value)) for value in range(4)], Ref("run", healthy=True)
    save(store, 0, state)
    save(store, 1, [*state, np.full(2**17, np.nan)])

    def read(opened, settle):
        settle([])
        return opened.version.step, [version.step for version in opened.skipped]

    with ThreadPoolExecutor(2) as pool:
        found = list(
            pool.map(lambda rank: read_version(store, "here", ref, World(rank, 2), 30, read), range(2))
        )
    assert found == [(0, [1])] * 2
    search = store.search(ref, Search())
    assert (search.found, search.packs_read) == (None, 1)
    save(store, 2)
    while search.found is None:
        search = store.search(ref, search)
    assert search.found.step == 0


def test_healthy_loads_say_what_they_skipped(server, client, name):
    state = {"w": np.zeros(2)}
    assert client.resume(name, into=state, healthy=True) is None
    client.save(BAD, name, step=0)
    with pytest.raises(UnhealthyError, match=r"no healthy version: version 1 \(step 0\) has NaN in 'w'"):
        client.resume(name, into=state, healthy=True)
    client.save(GOOD, name, step=1)
    assert client.resume(name, into=state, healthy=True).skipped_versions == []
    client.save(BAD, name, step=2)
    with pytest.warns(UserWarning, match=r"loaded version 2 of .*version 3 \(step 2\) has NaN in 'w'"):
        loaded = client.resume(name, into=state, healthy=True)
    assert (loaded.step, loaded.health, state["w"].tolist()) == (1, "healthy", [1, 1])
    assert [(version.step, version.faulty_keys) for version in loaded.skipped_versions] == [(2, ("w",))]
    assert np.isnan(client.load(name)["w"][1])
    with pytest.raises(UnhealthyError):
        client.load(name, step=2, healthy=True)
    with pytest.raises(tensorhold.NotFoundError, match="step 9"):
        client.resume(name, into=state, step=9, healthy=True)
    head = server.curl(f"/v1/data/{name}?healthy=true", "-fI").stdout
    assert b"tensorhold-version: 2\r" in head
    assert b"tensorhold-skipped: 3\r" in head


@pytest.mark.parametrize("where", ["shard", "own"])
def test_nan_on_one_rank_is_found_and_every_rank_is_told(client, name, where):
    def train(rank):
        for step in range(2):
            values = {"shard": np.ones(2), "own": np.full(2, float(rank))}
            values[where][0] = np.nan if step == rank == 1 else rank
            state = {
                **values,
                "shard": tensorhold.Shard(values["shard"], offset=(2 * rank,), global_shape=(4,)),
            }
            client.save(state, name, step=step, rank=rank, world_size=2)
        return client.resume(name, into=state, healthy=True, rank=rank, world_size=2)

    with warnings.catch_warnings(record=True) as said, ThreadPoolExecutor(2) as pool:
        warnings.simplefilter("always")
        loaded = list(pool.map(train, range(2)))
    assert [(it.step, it.skipped_versions[0].faulty_keys) for it in loaded] == [(0, (where,))] * 2
    assert sum(f"has NaN in '{where}'" in str(each.message) for each in said) == 2


def test_the_server_scans_by_itself_and_versions_stay_equal(server, client, name):
    saved = [client.save(state, name) for state in (GOOD, BAD)]
    eventually(lambda: [version.health for version in client.versions(name)] == ["healthy", "nan"])
    assert client.versions(name) == saved
    assert saved[0] != saved[1]
    info = server.ask(f"/v1/info/{name}")[1]
    assert (info["health"], info["faulty_keys"]) == ("nan", ["w"])


def test_a_cursor_cannot_skip_what_a_search_has_to_read(store):
    save(store, 1)
    bad = save(store, 2, BAD)
    for cursor in (Search(bad.id, 1), Search(bad.id, -1), Search(rejected=[2**63])):
        with pytest.raises(tensorhold.InvalidDataError):
            store.search(Ref("run"), cursor)
    scan(store)
    assert store.search(Ref("run"), Search(bad.id, 1)).found.step == 1


def test_a_reader_cannot_have_a_version_with_nan_recorded_as_healthy(store, small_packs):
    bad = save(store, 1, [np.full(2**17, np.nan), np.ones(2**17), np.ones(2**17)])
    secret, ask = new_secret("read", "run", None, "")
    store.create_token(ask)
    Guard(store, store.grant_of(digest_of(secret))).search(Ref("run"), Search(bad.id, 1))
    assert listed(store, "health") == ["unscanned"]
    scan(store)
    assert listed(store, "health") == ["nan"]
