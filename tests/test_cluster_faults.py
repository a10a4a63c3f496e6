"""Servers that die, S3 that fails, and PostgreSQL that restarts."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorhold
from benchmarks.servers import postgres
from tensorhold.model.parallel import run_all
from tensorhold.model.streams import fill
from tensorhold.model.versions import Ref, fresh_id
from tensorhold_server.blobs import COMMITS, PACKS, TOMBSTONES
from tensorhold_server.blobs.s3 import S3Blobs
from tests.checks import assert_same, dense_bytes, noise, random_array
from tests.clusters import Backends, FaultyCluster
from tests.ranks import on_ranks, shard
from tests.servers import eventually

STATE = {"a": noise(3), "b": noise(2, 1)}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, backends):
    """It has a PostgreSQL of its own to crash."""
    folder = tmp_path_factory.mktemp("faulty")
    with (
        postgres.serve() as database,
        FaultyCluster(folder, Backends(database, backends.s3), read_grace=2, upload_expiry=6) as running,
    ):
        yield running


@pytest.fixture
def server(cluster):
    cluster.mend()
    yield cluster
    assert "Traceback" not in cluster.log
    for secret in (postgres.PASSWORD, "a-session-token"):
        assert secret not in cluster.log


def numbers(client, name):
    return [it.version for it in client.versions(name)]


def assert_not_ready(server, part):
    for each in server.servers:
        status, problem = each.ask("/readyz")
        assert (status, part in problem["detail"], "127.0.0.1" in problem["detail"]) == (503, True, False)
        assert each.ask("/healthz")[0] == 200


@pytest.mark.parametrize("folder", ["packs", "manifests", "commits"])
def test_a_save_carries_on_when_its_server_dies(server, client, name, folder):
    dead = server.kill_at(f"PUT .*/{folder}/")
    saved = client.save(STATE, name)
    assert (len(dead), numbers(client, name)) == (1, [1])
    assert_same(client.load(name), STATE)
    assert saved.id in server.blobs.ids(COMMITS)


@pytest.mark.parametrize("folder", ["packs", "manifests", "commits"])
def test_the_ranks_carry_on_when_a_server_dies(server, client, name, folder):
    array, dead = random_array("float32", (1200, 1000)), server.kill_at(f"PUT .*/{folder}/")
    saved = on_ranks(4, lambda rank, world: client.save(shard(array, rank, 4), name, **world))
    assert (len(dead), [it.version for it in saved], numbers(client, name)) == (1, [1] * 4, [1])
    assert_same(client.load(name), array)
    assert saved[0].id in server.blobs.ids(COMMITS)


def test_a_load_carries_on_when_its_server_dies(server, client, name):
    client.save(STATE, name)
    server.await_scan(name)
    dead = server.kill_at("GET .*/packs/")
    assert_same(client.load(name), STATE)
    assert len(dead) == 1


def test_a_read_and_a_watch_outlive_both_servers_in_turn(server, client, name):
    client.save(noise(60), name, step=0)
    watching, service = client.watch(name, timeout=60), client.service()
    opened = service.open(Ref(name), True)
    (index,) = (use.index for use in opened.manifest().packs)
    data = memoryview(bytearray(index.layout.size))
    with service.read(opened.version.id, index.id, [(0, len(data))]) as reader:
        for turn, each in enumerate(server.servers):
            server.start_servers()
            each.kill()
            client.save(turn, name)
            fill(reader, data[turn * 20 * 2**20 :][: 20 * 2**20])
            assert next(watching).version == turn + 2
        fill(reader, data[40 * 2**20 :])
    same = data == server.blobs.read_bytes(f"{PACKS}/{index.id}")
    assert same


def test_the_survivor_marks_the_last_delete_of_a_dead_server_and_collects(server, client, name):
    saved, packs = client.save(STATE, name), server.pack_ids(name)
    dead = server.kill_at(f"PUT .*/tombstones/{saved.id}")
    with pytest.raises(tensorhold.UnavailableError):
        client.delete(name, all=True)
    eventually(lambda: saved.id in server.blobs.ids(TOMBSTONES) and packs.isdisjoint(server.blobs.ids(PACKS)))
    assert len(dead) == 1


def test_a_frozen_server_holds_up_neither_saves_nor_collection(server, name):
    frozen, other = server.servers
    with other.client() as client, frozen.client() as thawed:
        client.save(STATE, name)
        packs = server.pack_ids(name)
        frozen.process.send_signal(signal.SIGSTOP)
        try:
            client.delete(name, all=True)
            client.save(STATE, name)
            eventually(lambda: packs.isdisjoint(server.blobs.ids(PACKS)), 60)
        finally:
            frozen.process.send_signal(signal.SIGCONT)
        assert thawed.save(STATE, name).version == 3


@pytest.mark.parametrize("fault", ["SlowDown", "InternalError", "no answer", "half an answer"])
def test_passing_faults_of_s3_are_ridden_out(server, client, name, fault):
    writes = {f"PUT .*/{folder}/": [fault] * 3 for folder in ("packs", "manifests", "commits")}
    server.break_s3(writes)
    saved = client.save(STATE, name)
    server.await_scan(name)
    reads = {f"{method} .*/{it}/": [fault] * 2 for method, it in [("GET", "packs"), ("GET", "manifests")]}
    server.break_s3(reads)
    assert_same(client.load(name), STATE)
    assert not any(reads.values()) and (fault == "half an answer" or not any(writes.values()))  # noqa: PT018
    assert ([it.health for it in client.versions(name)], saved.id in server.blobs.ids(COMMITS)) == (
        ["healthy"],
        True,
    )


@pytest.mark.parametrize("fault", ["AccessDenied", "NoSuchBucket"])
def test_lasting_faults_of_s3_are_reported_and_never_taken_for_damage(server, client, name, fault):
    server.break_s3({"(GET|HEAD) .*/packs/": fault, "list-type": fault})
    client.save(STATE, name)  # so its scan meets the fault
    server.break_s3({".": fault})
    assert_not_ready(server, "storage")
    for call in (lambda: client.load(name, timeout=5), lambda: client.save(0, name, timeout=5)):
        with pytest.raises(tensorhold.UnavailableError, match="object storage failed") as failure:
            call()
        assert "a-session-token" not in str(failure.value)
    assert server.ask(f"/v1/data/{name}")[0] == 503
    server.mend()
    server.await_scan(name)
    assert [it.health for it in client.versions(name)] == ["healthy"]
    assert_same(client.load(name), STATE)


def test_a_server_is_not_ready_while_s3_does_not_answer(server):
    server.break_s3({".": "no answer"})
    assert_not_ready(server, "storage")
    server.mend()


def test_a_full_bucket_refuses_saves_and_still_deletes(server, client, name):
    saved, packs = client.save(STATE, name), server.pack_ids(name)
    server.break_s3({"PUT ": "XMinioStorageFull"})
    with pytest.raises(tensorhold.NoSpaceError, match="object storage is full"):
        client.save(noise(2, 7), name)
    assert client.delete(name, all=True) == [1]
    eventually(lambda: packs.isdisjoint(server.blobs.ids(PACKS)))
    server.mend()
    eventually(lambda: saved.id in server.blobs.ids(TOMBSTONES))


def test_marks_and_deletions_that_s3_refused_are_made_up_for(server, client, name):
    server.break_s3(
        faults := {"PUT .*/(commits|tombstones)/": "AccessDenied", "delete|DELETE": "AccessDenied"}
    )
    gone, packs, kept = client.save(STATE, name), server.pack_ids(name), client.save(1, name)
    client.delete(name, version=1)
    refusals = faults["delete|DELETE"] = ["AccessDenied"] * 2
    del faults["PUT .*/(commits|tombstones)/"]
    eventually(lambda: packs.isdisjoint(server.blobs.ids(PACKS)))
    assert (refusals, kept.id in server.blobs.ids(COMMITS)) == ([], True)
    assert gone.id in server.blobs.ids(TOMBSTONES)


def test_listing_and_deleting_go_past_one_page_of_s3(server, monkeypatch):
    proxy, ids = server.proxies[0], {fresh_id() for _ in range(1100)}
    storage = f"{server.store['storage']}-paging"
    direct = S3Blobs(storage)
    run_all(lambda it: direct.write_bytes(f"{TOMBSTONES}/{it}", b""), list(ids), 8)
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
    blobs = S3Blobs(storage)
    proxy.faults = {"continuation-token": (throttled := ["SlowDown", "no answer"])}
    assert (blobs.ids(TOMBSTONES), throttled) == (ids, [])
    proxy.faults = {"continuation-token": "AccessDenied"}
    with pytest.raises(tensorhold.UnavailableError):  # half a listing would revive versions
        blobs.ids(TOMBSTONES)
    blobs.delete(f"{TOMBSTONES}/{it}" for it in [*ids, fresh_id()])
    assert direct.ids(TOMBSTONES) == set()


def test_an_outage_of_postgresql_is_told_and_waited_out(server, client, name):
    database = server.backends.postgres
    client.save(STATE, name, step=0)
    watching = client.watch(name, timeout=60)
    with ThreadPoolExecutor() as pool:
        database.crash()
        try:
            waiting = [pool.submit(client.load, name, step=0), pool.submit(client.save, STATE, name, step=1)]
            event = pool.submit(next, watching)
            assert_not_ready(server, "the catalog")
            with pytest.raises(tensorhold.UnavailableError, match="the catalog") as failure:
                client.load(name, timeout=5)
            assert postgres.PASSWORD not in str(failure.value)
            assert server.ask(f"/v1/data/{name}", "-T", "-", input=dense_bytes(np.ones(2)))[0] == 503
        finally:
            database.start()
    assert_same(waiting[0].result(), STATE)
    assert (waiting[1].result().version, event.result().version, numbers(client, name)) == (2, 2, [1, 2])
    server.await_ready()


@pytest.mark.parametrize("folder", ["packs", "manifests"])
def test_the_ranks_carry_on_when_postgresql_crashes_under_them(server, client, name, folder):
    database, array = server.backends.postgres, random_array("float32", (1200, 1000))
    server.break_s3({f"PUT .*/{folder}/": (crashes := [lambda: database.crash() or database.start()])})
    saved = on_ranks(4, lambda rank, world: client.save(shard(array, rank, 4), name, **world))
    assert (crashes, [it.version for it in saved], numbers(client, name)) == ([], [1] * 4, [1])
    assert_same(client.load(name), array)


def test_a_server_is_not_ready_on_a_database_that_takes_no_writes(server, client, name):
    database = server.backends.postgres

    def set_read_only(value):
        database.sql(f"ALTER DATABASE {server.database} SET default_transaction_read_only = {value}")
        database.crash()
        database.start()

    try:
        set_read_only("on")
        eventually(lambda: "read-only" in server.servers[0].log and "read-only" in server.servers[1].log)
        assert_not_ready(server, "the catalog")
    finally:
        set_read_only("off")
    assert client.save(0, name).version == 1


def test_after_all_this_the_store_is_whole_and_has_no_stray_blob(server, client, name):
    client.save(STATE, name)
    checked = server.fsck()
    assert (checked.returncode, checked.stdout) == (0, "Every version is intact.\n"), checked.stderr
