"""What every place must do, and then what only memory has: budgets, eviction and restarts."""

import threading

import numpy as np
import pytest

import tensorhold
from tensorhold.model.versions import Ref
from tests.servers import eventually

MIB = 1 << 20
IN_MEMORY = ["cpu", "cuda:0"]
in_memory = pytest.mark.parametrize("place", IN_MEMORY)
everywhere = pytest.mark.parametrize("place", ["disk", *IN_MEMORY])


def weights(seed, mib=6):
    random = np.random.default_rng(seed)
    return {"w": random.random((mib, MIB // 8)), "b": random.random(7), "none": np.zeros(0), "step": seed}


def assert_weights(loaded, seed, mib=6):
    np.testing.assert_equal(loaded, weights(seed, mib))


def places(client, name):
    return [version.place for version in client.versions(name)]


def used(client, place):
    return next(device.used for device in client.devices() if device.name == place)


def hide_packs(server):
    for pack in server.files("packs"):
        pack.write_bytes(b"")


@pytest.fixture
def budgeted(start_server):
    """Room for two of `weights`, and not for three."""
    return start_server(cpu_budget="17MiB", gpu_budget="17MiB", read_grace=0.3)


@everywhere
@pytest.mark.parametrize("same_host", ["0", "1"])
@pytest.mark.parametrize("mib", [0, 6, 70])
def test_every_way_to_read(client, server, name, place, same_host, mib, monkeypatch):
    monkeypatch.setenv("TENSORHOLD_SAME_HOST", same_host)
    state = weights(1, mib)
    assert client.save(state, name, place=place).place == place
    assert client.info(name).place == place == server.ask(f"/v1/info/{name}")[1]["place"]
    assert_weights(client.load(name), 1, mib)
    into = weights(2, mib)
    client.load(name, into=into)
    assert_weights(into, 1, mib)
    np.testing.assert_equal(client.load(name, keys="w", slice=np.s_[:, 5:9])["w"], state["w"][:, 5:9])
    assert server.curl(f"/v1/data/{name}?key=w&format=raw").stdout == state["w"].tobytes()
    client.delete(name, all=True)


@everywhere
def test_curl_sets_the_place(server, name, place, tmp_path):
    np.save(tmp_path / "w.npy", weights(1)["w"])
    status, saved = server.ask(f"/v1/data/{name}?place={place}", "-T", tmp_path / "w.npy")
    assert (status, saved["place"], saved["durable"]) == (201, place, True)
    for other in ("disk", *IN_MEMORY):
        assert server.ask(f"/v1/place/{name}?place={other}", "-X", "PUT")[1]["place"] == other
        assert server.curl(f"/v1/data/{name}?format=npy").stdout == (tmp_path / "w.npy").read_bytes()


@everywhere
def test_ranks_save_to_a_place_and_load_from_it(server, name, place):
    whole, results = weights(1)["w"], {}

    def run(rank):
        with server.client() as client:
            part = tensorhold.Shard(
                whole[3 * rank :][:3].copy(), offset=(3 * rank, 0), global_shape=whole.shape
            )
            world = {"rank": rank, "world_size": 2}
            durable = place == "disk" or server.is_cluster
            saved = client.save({"w": part}, name, place=place, durable=durable, **world)
            results[rank] = saved.place, client.load(name, **world)["w"]

    ranks = [threading.Thread(target=run, args=[rank]) for rank in range(2)]
    for action in (threading.Thread.start, threading.Thread.join):
        for rank in ranks:
            action(rank)
    np.testing.assert_equal(results, {0: (place, whole), 1: (place, whole)})


@in_memory
def test_reads_come_from_the_place(start_server, place, monkeypatch):
    server = start_server()
    with server.client() as client:
        client.save(weights(1), "a")
        client.save(weights(2), "b", place=place)
        assert client.place("a", place).place == place
        eventually(lambda: all(client.info(name).health == "healthy" for name in "ab"))
        hide_packs(server)
        for same_host in "01":
            monkeypatch.setenv("TENSORHOLD_SAME_HOST", same_host)
            assert_weights(client.load("a"), 1)
            assert_weights(client.load("b"), 2)


@in_memory
def test_a_durable_version_gives_its_place_to_the_next(budgeted, place):
    with budgeted.client() as client:
        for step in range(3):
            client.save(weights(step, 12), "a", step=step, place=place)
        client.save(weights(3, 12), "a", step=3)
        assert places(client, "a") == ["disk", "disk", place, "disk"]
        client.place("a", place, step=0)
        assert places(client, "a") == [place, "disk", "disk", "disk"]
        for step in range(4):
            assert_weights(client.load("a", step=step), step, 12)
        assert client.place("a", "disk", step=0).place == "disk"
        assert used(client, place) == 0


@in_memory
@pytest.mark.parametrize("durable", [True, False])
def test_unchanged_bytes_are_placed_too(start_server, place, durable):
    server, state = start_server(), weights(1)
    with server.client() as client:
        client.save(state, "a", place="disk" if durable else place, durable=durable)
        state["b"] += 1
        assert client.save(state, "a", place=place, durable=durable).place == place
        assert used(client, place) < 12 * MIB
        hide_packs(server)
        np.testing.assert_equal(client.load("a"), state)


@in_memory
def test_a_restart_brings_back_the_durable_and_tells_of_the_lost(start_server, place):
    server = start_server()
    with server.client() as client:
        client.save(weights(1), "kept", place=place)
        client.save(weights(2), "mixed")
        packs = server.files("packs")
        assert not client.save(weights(3), "mixed", place=place, durable=False).durable
        assert server.files("packs") == packs
        server.kill()
        server.start()
        eventually(lambda: places(client, "kept") == [place])
        assert_weights(client.load("kept"), 1)
        assert places(client, "mixed") == ["disk", "lost"]
        for ask in (
            client.load,
            lambda it: client.resume(it, into=weights(0)),
            lambda it: client.place(it, place),
        ):
            with pytest.raises(tensorhold.NotFoundError, match=r"in memory only .* lost"):
                ask("mixed")
        assert server.ask("/v1/data/mixed")[0] == 404
        assert_weights(client.load("mixed", version=1), 2)


@pytest.mark.one_machine
def test_the_last_two_in_memory_only_stay_and_displace_no_other(client, name):
    client.save(weights(0, 2), name)
    client.save(weights(1, 2), name, step=1)
    before = used(client, "cpu")
    for seed in range(2, 7):
        assert client.save(weights(seed, 2), name, step=seed, durable=False).place == "cpu"
    assert [version.version for version in client.versions(name)] == [1, 2, 6, 7]
    assert 4 * MIB < used(client, "cpu") - before < 5 * MIB
    with pytest.raises(tensorhold.ConflictError, match="in memory only"):
        client.place(name, "disk")
    client.delete(name, all=True)
    assert used(client, "cpu") == before


@in_memory
@pytest.mark.one_machine
def test_a_read_outlasts_the_displacement_of_its_version(client, name, place):
    client.save(weights(1), name, place=place, durable=False)
    source = client._source(client._service(), client._service().open(Ref(name), True))
    for seed in (2, 3, 4):
        client.save(weights(seed), name, place=place, durable=False)
    assert b"".join(map(bytes, source.chunks(0))) == weights(1)["w"].tobytes()
    before = used(client, place)
    source.close()
    assert before - used(client, place) > 6 * MIB


@in_memory
def test_a_full_place_is_refused_before_the_upload(budgeted, place, tmp_path):
    with budgeted.client() as client:
        client.save(weights(1), "explicit", place=place)
        client.save(weights(2), "fleeting", place=place, durable=False)
        client.save(weights(3), "cold")
        files = budgeted.bulk_files()
        full = f"bytes are needed, but {place} has room for"
        with pytest.raises(tensorhold.NoSpaceError, match=full):
            client.save(weights(3), "more", place=place)
        with pytest.raises(tensorhold.NoSpaceError, match=full):
            client.place("cold", place)
        np.save(tmp_path / "w.npy", weights(1)["w"])
        assert budgeted.ask(f"/v1/data/more?place={place}", "-T", tmp_path / "w.npy")[0] == 507
        assert budgeted.bulk_files() == files
        assert [places(client, name) for name in client.names()] == [["disk"], [place], [place]]
        listed = {it.pop("name"): it for it in budgeted.ask("/v1/devices")[1]["devices"]}
        assert listed[place] == {"budget": 17 * MIB, "used": used(client, place), "versions": 2}


def test_auto_evicts_the_least_recently_used_and_never_one_that_is_read(start_server):
    with start_server(cpu_budget="17MiB", gpu_budget=0).client() as client:

        def where():
            return {name: client.info(name).place for name in client.names()}

        client.save(weights(1), "a", place="auto")
        client.save(weights(2), "b", place="auto")
        client.load("a")
        client.save(weights(3), "c", place="auto")
        assert where() == {"a": "cpu", "b": "disk", "c": "cpu"}
        reading = client._service().open(Ref("c"), True)
        client.load("a")
        client.save(weights(4), "d", place="cpu")
        assert where() == {"a": "disk", "b": "disk", "c": "cpu", "d": "cpu"}
        assert client.save(weights(5), "e", place="auto").place == "disk"
        client._service().close(reading.lease)
        assert_weights(client.load("b"), 2)
        client.delete("d", all=True)
        eventually(lambda: where()["e"] == "cpu")


def test_auto_prefers_a_gpu_and_then_the_cpu(start_server):
    with start_server(cpu_budget="7MiB", gpu_budget="9MiB").client() as client:
        devices = [it.name for it in client.devices() if it.name != "cpu"]
        for seed, expected in enumerate([*devices, "cpu"]):
            assert client.save(weights(seed), f"v{seed}", place="auto", durable=False).place == expected
            assert_weights(client.load(f"v{seed}"), seed)
        assert devices[0] == "cuda:0"
        assert client.save(weights(9), "last", place="auto").place == "disk"


@in_memory
def test_damage_on_the_disk_is_never_placed(start_server, place):
    server = start_server()
    with server.client() as client:
        client.save(weights(1), "a")
        with max(server.files("packs"), key=lambda it: it.stat().st_size).open("r+b") as pack:
            pack.seek(MIB)
            pack.write(b"rot")
        with pytest.raises(tensorhold.CorruptError, match="'w' of 'a' is damaged"):
            client.place("a", place)
        assert (client.info("a").place, used(client, place)) == ("disk", 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"place": "ram"}, "not a place"),
        ({"place": "cuda:99"}, "no place cuda:99"),
        ({"place": "disk", "durable": False}, "in memory only"),
        ({"durable": "no"}, "True or False"),
        ({"durable": False, "step": 1, "keep": tensorhold.Keep(last=1)}, "for durable versions"),
    ],
)
def test_bad_places(client, name, options, message):
    with pytest.raises(tensorhold.Error, match=message):
        client.save(weights(1), name, **options)
    assert name not in client.names(name)


@pytest.mark.one_machine
def test_an_absent_place_is_refused_before_the_body_is_asked_for(server, name):
    with server.connect() as link:
        link.sendall(server.head("PUT", f"/v1/data/{name}?place=cuda:99", 1 << 30, "Expect: 100-continue"))
        assert link.recv(12) == b"HTTP/1.1 400"
