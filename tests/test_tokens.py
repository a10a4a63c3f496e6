"""What a token with rights on a prefix can do and learn, and what it cannot."""

import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest

import tensorhold
from tensorhold import DeniedError, ForbiddenError
from tensorhold.model.limits import SMALL_BYTES
from tensorhold.model.meetings import Failure, Seat, Stage, World
from tensorhold.model.service import Upload
from tensorhold.model.versions import Draft, Ref, fresh_id
from tensorhold.model.watching import Watch
from tensorhold.transports import wire
from tensorhold_server.handling.needs import needs_of
from tests.servers import COMMAND, eventually

LARGE = np.arange(SMALL_BYTES, dtype=np.float32)


@pytest.fixture
def holder_of(server, client):
    """Makes a token, and a client that has it."""
    return lambda *scope, **more: server.client(token=client.create_token(*scope, **more).secret)


def reads(client, name):
    return [
        lambda: client.load(name),
        lambda: client.load(name, healthy=True),
        lambda: client.resume(name, into={"w": LARGE.copy()}, rank=0, world_size=1),
        lambda: client.info(name),
        lambda: client.versions(name),
        lambda: client.stats(name),
        lambda: client.keep(name),
        lambda: client.release(client.hold(name, 1)),
        lambda: list(client.watch(name, after=0, timeout=0)),
    ]


def writes(client, name):
    return [
        lambda: client.save(1, name),
        lambda: client.save({"w": LARGE}, name, step=2),
        lambda: client.save({"w": LARGE}, name, step=3, rank=0, world_size=1),
        lambda: client.place(name, "cpu"),
        lambda: client.keep(name, tensorhold.Keep(last=9)),
        lambda: client.delete(name, all=True),
    ]


def refuse_all(calls):
    for call in calls:
        with pytest.raises(ForbiddenError):
            call()


def test_each_call_has_its_rights_listed():
    assert [call for call in wire.CALLS if needs_of(call) is needs_of("one that is not listed")] == []


def test_each_of_the_rights_includes_those_before_it_and_no_more(client, holder_of, name):
    client.save({"w": LARGE}, name, step=1)
    monitor, reader, writer = (holder_of(rights, name) for rights in ("monitor", "read", "write"))
    refuse_all([*reads(monitor, name), monitor.names, *writes(reader, name)])
    refuse_all([writer.tokens, lambda: writer.create_token("read", name), writer.devices])
    assert [it.version for it in client.versions(name)] == [1]
    for call in (*reads(reader, name), *reads(writer, name), *writes(writer, name)):
        call()
    assert name not in client.names()


@pytest.mark.parametrize("outside", ["{}b", "{}b/run", "{}.old", "test"])
def test_a_name_outside_the_prefix_is_denied_whether_or_not_it_exists(client, holder_of, name, outside):
    outside, admin = outside.format(name), holder_of("admin", name)
    admin.save(1, f"{name}/run")
    others = [lambda: admin.diff(f"{name}/run", outside), lambda: admin.diff(outside, f"{name}/run")]
    refuse_all([*reads(admin, outside), *writes(admin, outside), *others])
    client.save({"w": LARGE}, outside)
    refuse_all([*reads(admin, outside), *writes(admin, outside), *others])
    assert len(client.versions(outside)) == 1


def test_ids_of_other_names_open_nothing(client, holder_of, name):
    theirs, ours = client.service(), holder_of("write", f"{name}/ours").service()
    version = client.save({"w": LARGE}, f"{name}/theirs")
    opened = theirs.open(Ref(version.name), False)
    pack, upload = opened.manifest().packs[0].index.id, theirs.begin(Draft(version.name))
    seat = Seat(fresh_id(), World(0, 2), Draft(version.name, step=1))
    theirs.join(seat, b"")
    own_seat = Seat(seat.nonce, World(0, 1), Draft(f"{name}/ours"))
    refuse_all(
        [
            lambda: ours.read(version.id, pack, [(0, 8)]).__enter__(),
            lambda: ours.crop(version.id, []),
            lambda: ours.report_damage(version.id, pack),
            lambda: ours.offer(upload, []),
            lambda: ours.abort(Upload(upload.id, fresh_id())),
            lambda: ours.finish(Upload(fresh_id(), version.id), opened.sealed_manifest),
            lambda: ours.wait(seat.nonce, Stage.DONE),
            lambda: ours.leave(own_seat, None),
            lambda: holder_of("read", name).service().deliver(seat.nonce, b""),
        ]
    )
    with pytest.raises(tensorhold.NotFoundError):
        ours.open(Ref(f"{name}/ours", id=version.id), True)
    theirs.abort(upload)
    theirs.leave(seat, Failure("conflict", "the test is over"))


def test_listings_events_hints_and_metrics_show_the_prefix_alone(server, client, name):
    token = client.create_token("read", f"th://{name}/a/").secret
    reader = server.client(token=token)
    start = reader.service().start_watch(Watch())
    inside = [f"{name}/a", f"{name}/a/x", f"{name}/a/y"]
    for each in [f"{name}/a-hidden", *inside, f"{name}/a0hidden", f"{name}/ahidden"]:
        client.save(np.zeros(2), each)
    assert reader.names() == reader.names(name) == inside
    assert reader.names(f"{name}/ah") == []
    page = reader.service().names("", "", 1)
    assert (page.names, page.next) == ([inside[0]], inside[0])
    assert [it.name for it in reader.service().events(Watch(after=start), False).events] == inside
    refuse_all([lambda: reader.service().start_watch(Watch(prefix=f"{name}/ah"))])
    with pytest.raises(tensorhold.NotFoundError, match="did you mean") as missing:
        reader.load(f"{name}/a/hidden")
    assert str(missing.value).count("hidden") == 1
    with pytest.raises(tensorhold.NotFoundError) as missing:
        reader.load(f"{name}/a/hidden", rank=0, world_size=1)
    assert str(missing.value).count("hidden") == 1
    figures = server.curl("/metrics", token=token).stdout.decode()
    assert "tensorhold_version_bytes 48.0" in figures
    assert not any(word in figures for word in ("requests", "device", "disk", "process", "commits"))


def test_ranks_save_and_load_with_tokens_of_their_own(holder_of, name):
    def save(rank):
        shard = tensorhold.Shard(
            LARGE[rank::2].copy(), offset=(rank * len(LARGE) // 2,), global_shape=LARGE.shape
        )
        return holder_of("write", name).save({"w": shard}, name, step=1, rank=rank, world_size=2).version

    def load(rank):
        return holder_of("read", name).resume(name, into={"w": LARGE.copy()}, rank=rank, world_size=2).version

    with ThreadPoolExecutor(2) as pool:
        assert [*pool.map(save, [0, 1]), *pool.map(load, [0, 1])] == [1] * 4


@pytest.mark.one_machine
def test_curl_is_told_401_or_403_before_it_sends_a_file(server, client, name, tmp_path):
    made = server.ask(f"/v1/tokens?rights=read&prefix={name}&expires=1h&note=ci", "-X", "POST")[1]
    (file := tmp_path / "w.bin").write_bytes(LARGE.tobytes())
    upload = (f"/v1/data/{name}?dtype=float32&shape={len(LARGE)}", "-T", file)
    assert server.curl(*upload, "-w", "%{http_code} %{size_upload}", token=made["secret"]).stdout.endswith(
        b"403 0"
    )
    assert server.ask(*upload)[0] == 201
    assert server.curl(f"/v1/data/{name}?format=raw", token=made["secret"]).stdout == LARGE.tobytes()
    assert server.ask(f"/v1/data/{name}b", token=made["secret"])[0] == 403
    assert made["id"] in [it["id"] for it in server.ask("/v1/tokens")[1]["tokens"]]
    assert server.ask(f"/v1/tokens?id={made['id']}", "-X", "DELETE")[1]["revoked"][0]["state"] == "revoked"
    assert server.ask(f"/v1/info/{name}", token=made["secret"])[0] == 401
    assert server.ask("/v1/tokens?rights=read&prefix=", "-X", "POST")[0] == 400


def test_a_token_expires(server, client, name):
    lasting, brief = (client.create_token("read", name, expires=it) for it in ("2h", 0.05))
    assert lasting.expires - lasting.created == timedelta(hours=2)
    eventually(lambda: {it.id: it.state for it in client.tokens()}[brief.id] == "expired")
    with pytest.raises(DeniedError, match="expired on"):
        server.client(token=brief.secret).names()
    assert server.client(token=lasting.secret).names() == []


def test_revoking_ends_a_token_its_streams_and_its_offspring(server, client, name):
    lead = client.create_token("admin", name, expires="1d")
    leader = server.client(token=lead.secret)
    child = leader.create_token("admin", f"{name}/a")
    grandchild = server.client(token=child.secret).create_token("read", f"{name}/a/b")
    assert grandchild.expires == lead.expires
    command = [
        "curl",
        "-sNm60",
        "-H",
        f"Authorization: Bearer {grandchild.secret}",
        f"{server.url}/v1/events",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as stream:
        assert "cursor" in stream.stdout.readline()
        assert [it.id for it in client.revoke_token(lead.secret)] == [lead.id, child.id, grandchild.id]
        for token in (lead, child, grandchild):
            with pytest.raises(DeniedError, match="revoked"):
                server.client(token=token.secret).names()
        assert "revoked" in stream.stdout.read()


def test_an_admin_of_a_prefix_gives_and_sees_no_more_than_it_has(client, holder_of, name):
    other, admin = client.create_token("read", f"{name}b"), holder_of("admin", name, expires="1h")
    wider = [lambda prefix=prefix: admin.create_token("read", prefix) for prefix in ("", "test", f"{name}b")]
    refuse_all([*wider, lambda: admin.create_token("read", name, expires="2h")])
    assert [it.prefix for it in admin.tokens()] == [name]
    with pytest.raises(tensorhold.NotFoundError):
        admin.revoke_token(other)


@pytest.mark.parametrize(
    ("rights", "prefix", "more"),
    [
        ("owner", "a", {}),
        *(("read", prefix, {}) for prefix in ("a/*", "/", "th://", "th:///", "a//", None)),
        *(("read", "a", {"expires": it}) for it in ("30", "soon", 0, float("nan"), True, "1e9d")),
        ("read", "a", {"note": "\x1b[2J"}),
    ],
)
def test_a_malformed_token_is_refused(client, rights, prefix, more):
    with pytest.raises(tensorhold.InvalidDataError):
        client.create_token(rights, prefix, **more)


def test_the_command_line_makes_lists_and_revokes(cli, name, monkeypatch):
    assert "--all" in cli("token", "create", "read", "", code=2).err
    secret = cli("token", "create", "write", name, "--expires", "30d", "--note", "[red]team").out.strip()
    (listed,) = [it for it in cli("token", "list", "--json").json if it["prefix"] == name]
    assert "[red]team" in cli("token", "list").out
    with monkeypatch.context() as patch:
        patch.setenv("TENSORHOLD_TOKEN", secret)
        assert f"only for {name!r}" in cli("show", "other", code=4).err
    assert listed["id"] in cli("token", "revoke", listed["id"]).out
    assert listed["id"] not in cli("token", "list").out
    assert listed["id"] in cli("token", "list", "--all").out


def test_tokens_are_hashed_unlogged_and_outlive_the_catalog(start_server):
    server = start_server(log_level="debug")
    kept, revoked = (server.client().create_token("write", "team") for _ in range(2))
    assert kept.secret not in repr(kept)
    server.stop()
    shutil.copy(server.data / "catalog.db", backup := server.folder / "backup")
    server.start().client(token=kept.secret).names()
    server.client().revoke_token(revoked.secret)
    server.ask(f"/v1/names?token={kept.secret}", token=f"{kept.secret}x")
    server.ask(f"/v1/tokens?id={kept.secret}", "-X", "DELETE")
    server.stop()
    assert f"token_id={kept.id}" in server.log
    stored = b"".join(path.read_bytes() for path in server.folder.rglob("*") if path.is_file())
    assert not any(secret.encode() in stored for secret in (kept.secret, revoked.secret, server.token))

    shutil.copy(backup, server.data / "catalog.db")
    status, answer = server.start().ask("/v1/info/team?version=1", token=revoked.secret)
    assert (status, "revocation" in json.dumps(answer)) == (409, True)
    server.stop()
    subprocess.run([COMMAND, "fsck", "--rebuild", "--data", server.data], check=True)
    assert server.start().client(token=kept.secret).save(1, "team").version == 1
    with pytest.raises(DeniedError, match="revoked"):
        server.client(token=revoked.secret).load("team")
