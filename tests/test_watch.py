"""Watching commits, from Python and as server-sent events."""

import contextlib
import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

import tensorhold
from tensorhold.model.errors import MissedEventsError
from tensorhold.model.versions import Keep
from tensorhold.model.watching import Watch
from tensorhold.transports.following import follow
from tensorhold_server.catalog import events
from tensorhold_server.settings import Settings
from tensorhold_server.store.fsck import fsck
from tests.retaining import collect, save, settled, still_store
from tests.servers import eventually

DAY = 86400


@pytest.fixture
def store(tmp_path):
    with still_store(tmp_path) as opened:
        yield opened


def told(store, **what):
    return [event.version for event in follow(store, Watch(**what), 0)]


def frames(server, query, *options):
    text = server.curl(f"/v1/events?timeout=0&{query}", "-f", *options, check=True).stdout.decode()
    return [dict(line.split(": ", 1) for line in frame.splitlines()) for frame in text.split("\n\n") if frame]


def read_until(stream, wanted):
    received = b""
    while wanted not in received:
        received += (chunk := stream.recv(65536))
        assert chunk
    return received


def test_a_watch_starts_when_it_is_called_and_tells_each_commit(client, name):
    client.save(0, name, step=0)
    watching = client.watch(name, timeout=60)
    client.save(0, f"{name}/other")
    client.save(0, name, step=1, metrics={"loss": 2.5})
    event = next(watching)
    assert (event.version, event.step, event.metrics, event.deleted) == (2, 1, {"loss": 2.5}, False)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(next, watching)
        client.save(0, name)
        assert waiting.result().version == 3
    assert [event.version for event in client.watch(name, after=1, timeout=0)] == [2, 3]
    assert list(client.watch(f"{name}/absent", timeout=0.1)) == []
    for wrong in ({"after": -1}, {"hold": 0}, {"timeout": -1}):
        with pytest.raises(tensorhold.InvalidDataError):
            client.watch(name, **wrong)


def test_none_is_missed_across_a_broken_answer(proxy, client, name):
    watching = proxy.client.watch(name, timeout=0)
    for _ in range(2):
        client.save(0, name)
    proxy.faults["events"] = [("cut response", 20)]
    assert [event.version for event in watching] == [1, 2]
    assert not proxy.faults["events"]


def test_restarts_lose_no_event_and_watchers_hold_neither_threads_nor_the_stop(start_server):
    server = start_server()
    client = server.client()
    watching = client.watch("run", timeout=60)
    with contextlib.ExitStack() as streams:
        for _ in range(80):
            stream = streams.enter_context(server.connect())
            stream.sendall(server.head("GET", "/v1/events?name=run"))
            read_until(stream, b"id: 0")
        assert len(os.listdir(f"/proc/{server.process.pid}/task")) < 80
        client.save(0, "run")
        assert b"event: commit" in read_until(stream, b"id: 1")
        assert server.stop() == 0
        read_until(stream, b"0\r\n\r\n")  # the stream was ended, not cut when time ran out
    server.start()
    for _ in range(4):
        client.save(0, "run")
    server.kill()
    server.start()
    found = [next(watching) for _ in range(5)]
    assert [(event.version, event.deleted) for event in found] == [(n, n < 3) for n in range(1, 6)]


def test_an_event_outlives_its_version_until_the_log_is_full(store, monkeypatch):
    monkeypatch.setattr(events, "KEPT", 5)
    for _ in range(7):
        save(store)
    for days in (1, 2):
        collect(store, days * DAY)
    assert told(store, name="run", after=2) == told(store, after=2) == [3, 4, 5, 6, 7]
    for behind in ({"name": "run", "after": 1}, {"after": 1}, {"after": 8}):
        with pytest.raises(MissedEventsError):
            told(store, **behind)


def test_after_a_rebuild_a_name_carries_on_and_a_prefix_learns_of_the_gap(tmp_path):
    with still_store(tmp_path) as store:
        for step in range(3):
            save(store, step)
    assert list(fsck(Settings(tmp_path), rebuild=True)) == []
    with still_store(tmp_path) as store:
        now = store.start_watch(Watch())
        save(store, 3)
        assert told(store, name="run", after=1) == [2, 3, 4]
        assert told(store, after=now) == [4]
        with pytest.raises(MissedEventsError):
            told(store, after=1)


def test_a_slow_evaluator_loses_nothing_to_the_rule(store):
    for step in (0, 1):
        save(store, step, keep=Keep(last=1))
    assert settled(store) == [1]
    watching = follow(store, Watch("run", after=0, hold=30), 0)
    for step in (2, 3, 4):
        save(store, step)
    assert settled(store) == [1, 2, 3, 4]
    gone, first, second = (next(watching) for _ in range(3))
    assert (gone.deleted, gone.hold, first.deleted, first.hold.version) == (True, None, False, 2)
    store.release("run", second.hold.id)
    assert settled(store) == [1, 3, 4]
    assert settled(store, later=31) == [4]


def test_events_by_curl(server, client, name):
    (start,) = frames(server, f"prefix={name}/")
    for suffix in ("/a", "x", "/b", "/a"):
        client.save(0, name + suffix)
    _, *commits = frames(server, f"prefix={name}/", "-H", f"Last-Event-ID: {start['id']}")
    assert [json.loads(frame["data"])["name"] for frame in commits] == [f"{name}/{it}" for it in "aba"]
    assert (
        frames(server, f"prefix={name}/&after=0", "-H", f"Last-Event-ID: {commits[1]['id']}")[1]["id"]
        == (commits[2]["id"])
    )
    _, held = frames(server, f"name={name}/a&after=1&hold=60")
    assert (held["event"], held["id"], json.loads(held["data"])["hold"]["version"]) == ("commit", "2", 2)
    assert server.ask("/v1/events?after=99999999999")[0] == 410
    for wrong in ("name=a&prefix=b", "name=a//b", "hold=-1", "after=-1", "since=1"):
        assert server.ask(f"/v1/events?{wrong}")[0] == 400


def test_a_stream_that_was_left_holds_nothing_more(server, client, name):
    client.keep(name, Keep(last=1))
    with server.connect() as stream:
        stream.sendall(server.head("GET", f"/v1/events?prefix={name}&hold=600"))
        read_until(stream, b"id: ")
        stream.shutdown(socket.SHUT_WR)
        while stream.recv(65536):
            pass
    for step in range(3):
        client.save(0, name, step=step)
    eventually(lambda: [version.step for version in client.versions(name)] == [2])
