"""Two servers as one store: whatever is done through one holds on the other."""

import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorhold
from tensorhold.frameworks.live import live_source
from tensorhold.model.streams import fill
from tensorhold.model.versions import Draft, Ref
from tensorhold.transfer.upload import upload
from tensorhold.transports.remote import RemoteService
from tensorhold_server.blobs import PACKS
from tests.checks import assert_same, dense_bytes, noise, random_array
from tests.ranks import on_ranks, shard
from tests.servers import eventually

GRACE, EXPIRY = 2, 4


@pytest.fixture(scope="module")
def server(tmp_path_factory, backends):
    settings = {"read_grace": GRACE, "upload_expiry": EXPIRY, "cpu_budget": "64MiB"}
    with backends.cluster(tmp_path_factory.mktemp("cluster"), **settings) as running:
        yield running


@pytest.fixture
def pair(server):
    """A client of each server, past the balancer."""
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(it.client()) for it in server.servers]


class Routed(RemoteService):
    """Sends the calls of one name to one server, and all others to the other."""

    def __init__(self, usual, other, call):
        self._usual, self._other, self._call = usual.service(), other.service(), call

    def call(self, name, *arguments):
        return (self._other if name == self._call else self._usual).call(name, *arguments)

    def read(self, *arguments):
        return self._usual.read(*arguments)


def steps(client, name):
    return [it.step for it in client.versions(name)]


def is_served_from_memory(client, name):
    lease = client.service().open(Ref(name), True).lease
    client.service().close(lease)
    return bool(lease)


def collected_since(server, client, name):
    """Returns when a version that is deleted now has been collected, and so any earlier one could be."""
    client.save(noise(0.1), f"{name}/marker")
    packs = server.pack_ids(f"{name}/marker")
    client.delete(f"{name}/marker", all=True)
    eventually(lambda: packs.isdisjoint(server.blobs.ids(PACKS)))


@pytest.mark.parametrize("call", ["begin", "offer", "put_pack", "finish"])
def test_any_call_of_a_save_may_go_to_the_other_server(server, pair, name, call):
    state = {"frozen": noise(3), "head": noise(2, 1)}
    pair[0].save({"frozen": state["frozen"]}, name)
    assert upload(live_source(state), Routed(*pair, call), Draft(name), 2).version == 2
    assert server.pack_ids(name, version=1) < server.pack_ids(name)
    for client in pair:
        assert_same(client.load(name), state)


def test_what_one_protocol_saves_on_one_server_the_other_loads_on_the_other(server, name):
    array = random_array("float32", (1000, 700))
    with server.servers[0].client("grpc") as client:
        client.save(array, name)
    same = server.servers[1].curl(f"/v1/data/{name}", "-f").stdout == dense_bytes(array)
    assert same


def test_the_ranks_of_a_save_and_of_a_load_meet_across_servers(pair, name):
    array = random_array("float32", (1200, 1000))

    def save(rank, world):
        return pair[rank % 2].save({"w": shard(array, rank, 4), "cursor": rank}, name, step=1, **world)

    assert [(it.version, it.step) for it in on_ranks(4, save)] == [(1, 1)] * 4

    def load(rank, world):
        target = {"w": shard(np.zeros_like(array), rank, 4, 1), "cursor": None}
        pair[rank // 2].load(name, into=target, **world)
        assert_same([target["w"].data, target["cursor"]], [shard(array, rank, 4, 1).data, rank])

    assert on_ranks(4, load) == [None] * 4


def test_saves_that_race_on_both_servers_get_a_number_each(pair, name):
    with ThreadPoolExecutor(8) as pool:
        saved = list(pool.map(lambda step: pair[step % 2].save(np.full(3, step), name, step=step), range(40)))
    assert sorted(it.version for it in saved) == list(range(1, 41))
    for it in saved:
        assert_same(pair[it.version % 2].load(name, version=it.version), np.full(3, it.step))


def test_a_rule_and_a_hold_bind_both_servers_and_the_space_is_freed(server, pair, name):
    pair[0].keep(name, tensorhold.Keep(last=2))
    pair[0].save(noise(0.1), name, step=0)
    hold, packs = pair[1].hold(name, 600), server.pack_ids(name)
    for step in range(1, 6):
        pair[step % 2].save(noise(0.1, step), name, step=step)
    eventually(lambda: steps(pair[0], name) == steps(pair[1], name) == [0, 4, 5])
    collected_since(server, pair[0], name)
    assert packs <= server.blobs.ids(PACKS)
    pair[0].release(hold)
    eventually(lambda: packs.isdisjoint(server.blobs.ids(PACKS)))
    assert steps(pair[1], name) == [4, 5]


def test_a_pack_stays_while_a_version_from_the_other_server_shares_it(server, pair, name):
    state = noise(3)
    for step, client in enumerate(pair):
        client.save(state, name, step=step)
    assert server.pack_ids(name, step=0) == server.pack_ids(name, step=1)
    pair[0].delete(name, step=0)
    collected_since(server, pair[0], name)
    assert_same(pair[0].load(name), state)


def test_a_read_on_one_server_keeps_a_version_that_the_other_has_deleted(server, pair, name):
    pair[0].save(noise(48), name)  # more than the sockets hold, so the read stays under way
    service = pair[0].service()
    opened = service.open(Ref(name), True)
    (index,) = (use.index for use in opened.manifest().packs)
    data = memoryview(bytearray(index.layout.size))
    with service.read(opened.version.id, index.id, [(0, len(data))]) as reader:
        fill(reader, data[:100])
        pair[1].delete(name, all=True)
        for _ in range(2):
            collected_since(server, pair[1], name)
        stored = server.blobs.read_bytes(f"{PACKS}/{index.id}")
        fill(reader, data[100:])
    same = data == stored
    assert same
    eventually(lambda: index.id not in server.blobs.ids(PACKS))


def test_an_upload_lives_while_either_server_hears_of_it_and_is_then_reclaimed(server, pair, name):
    pair[0].save(noise(2), name)
    index = pair[0].service().open(Ref(name), False).manifest().packs[0].index
    data = server.blobs.read_bytes(f"{PACKS}/{index.id}")
    begun = pair[0].service().begin(Draft(name))

    def slowly():
        yield data[: len(data) // 2]
        time.sleep(2 * EXPIRY)
        yield data[len(data) // 2 :]

    pack = pair[1].service().put_pack(begun, index.layout, slowly()).pack_id
    assert pack in server.blobs.ids(PACKS)
    eventually(lambda: pack not in server.blobs.ids(PACKS))
    with pytest.raises(tensorhold.ConflictError):
        pair[0].service().offer(begun, [])


def test_a_watcher_of_either_server_is_told_of_all_commits_in_order(server, pair, name):
    watchers = [client.watch(name, timeout=60) for client in pair]
    with ThreadPoolExecutor(6) as pool:
        told = [pool.submit(lambda it=it: [next(it).version for _ in range(20)]) for it in watchers]
        list(pool.map(lambda step: pair[step % 2].save(step, name, step=step), range(20)))
    assert [it.result() for it in told] == [list(range(1, 21))] * 2
    stream = server.servers[1].curl(f"/v1/events?timeout=0&name={name}", "-f", "-H", "Last-Event-ID: 18")
    lines = stream.stdout.decode().splitlines()
    assert [json.loads(it[6:])["version"] for it in lines if it.startswith("data: {")] == [19, 20]


def test_a_token_and_its_revocation_hold_on_the_other_server_at_once(server, pair, name):
    made = pair[0].create_token("write", name)
    with server.servers[1].client(token=made.secret) as holder:
        holder.save(0, name)
        pair[0].revoke_token(made.id)
        with pytest.raises(tensorhold.DeniedError, match="revoked"):
            holder.load(name)


def test_statistics_and_diffs_are_the_same_from_both(pair, name):
    for client, scale in zip(pair, (1, 3), strict=True):
        client.save({"w": np.arange(500_000.0) * scale, "b": np.ones(2)}, name)
    for client in pair:
        assert client.stats(name)[0].max == 499_999 * 3
    first, second = (client.diff(name) for client in pair)
    assert first.changes == second.changes != []


def test_each_server_caches_a_placed_version(server, pair, name):
    def await_copies(place):
        assert [client.info(name).place for client in pair] == [place] * 2
        eventually(lambda: [is_served_from_memory(client, name) for client in pair] == [place == "cpu"] * 2)

    state = noise(3)
    pair[0].save(state, name, place="cpu")
    await_copies("cpu")
    assert pair[1].place(name, "disk").place == "disk"
    await_copies("disk")
    assert pair[1].place(name, "cpu").place == "cpu"
    await_copies("cpu")
    server.await_scan(name)
    server.blobs.delete(f"{PACKS}/{pack}" for pack in server.pack_ids(name))
    for client in pair:
        assert_same(client.load(name), state)
    pair[0].delete(name, all=True)
    eventually(lambda: not any(it.devices()[0].used for it in pair))


def test_a_placed_save_through_the_balancer_ends_up_whole_on_both(client, pair, name):
    for seed in range(3):
        client.save(state := {"frozen": noise(3), "head": noise(2, seed + 1)}, name, place="cpu")
        assert_same(client.load(name), state)
    for each in pair:
        assert [it.place for it in each.versions(name)] == ["disk", "disk", "cpu"]
        eventually(lambda each=each: is_served_from_memory(each, name))
        assert_same(each.load(name), state)
    client.delete(name, all=True)


def test_a_place_that_is_too_small_is_refused(client, name):
    with pytest.raises(tensorhold.NoSpaceError):
        client.save(np.zeros(65 * 2**20, np.uint8), name, place="cpu")


@pytest.mark.parametrize("mebibytes", [0.1, 2])
def test_memory_only_is_refused(server, client, name, mebibytes):
    state = noise(mebibytes)
    with pytest.raises(tensorhold.InvalidDataError, match="a cluster keeps no version in memory only"):
        client.save(state, name, durable=False)
    for outcome in on_ranks(2, lambda _, world: client.save(state, name, durable=False, **world)):
        assert isinstance(outcome, tensorhold.InvalidDataError)
    status, problem = server.ask(f"/v1/data/{name}?durable=false", "-T", "-", input=dense_bytes(state))
    assert (status, "memory only" in problem["detail"]) == (400, True)
    assert name not in client.names()


def test_one_machine_grows_into_a_cluster_and_the_cluster_is_backed_up(
    cli, client, start_server, monkeypatch
):
    old, backup, frozen = start_server(), start_server(), noise(3)
    states = [{"frozen": frozen, "head": noise(0.1, step)} for step in range(4)]
    for variable in ("TENSORHOLD_FROM_TOKEN", "TENSORHOLD_TO_TOKEN"):
        monkeypatch.setenv(variable, old.token)

    def copy(*options):
        return [json.loads(it)["result"] for it in cli("copy", "grown", "--json", *options).out.splitlines()]

    with old.client() as source, backup.client() as restored:
        for step in range(3):
            source.save(states[step], "grown", step=step, keep=tensorhold.Keep(last=9))
        assert copy("--from", old.url) == ["copied"] * 3
        source.save(states[3], "grown", step=3)
        assert copy("--from", old.url) == ["present"] * 3 + ["copied"]
        assert copy("--to", backup.url) == ["copied"] * 4
        for store in (client, restored):
            assert [it.id for it in store.versions("grown")] == [it.id for it in source.versions("grown")]
            assert store.keep("grown") == tensorhold.Keep(last=9)
            assert_same([store.load("grown", step=step) for step in range(4)], states)
