"""`fsck` on a cluster, catalogs that are lost, old or foreign, and settings that are wrong."""

import os
import subprocess

import pytest

import tensorhold
from benchmarks.servers import postgres
from tensorhold.model.versions import Draft, Ref
from tensorhold_server.blobs import COMMITS, MANIFESTS, PACKS
from tests.checks import assert_same, noise
from tests.servers import COMMAND, eventually


@pytest.fixture
def server(tmp_path, backends):
    with backends.cluster(tmp_path / "cluster") as running:
        yield running


def replace_database(server, template="template1"):
    server.backends.postgres.sql(f"DROP DATABASE {server.database} WITH (FORCE)")
    server.backends.postgres.sql(f"CREATE DATABASE {server.database} TEMPLATE {template}")


def stored(server):
    return [server.blobs.ids(folder) for folder in (PACKS, MANIFESTS, COMMITS)]


def assert_blocked(server):
    for each in server.servers:
        eventually(lambda each=each: "fsck --rebuild" in each.ask("/readyz")[1].get("detail", ""))
        with each.client() as client:
            for call in (lambda: client.save(0, "run"), lambda: client.load("run"), client.names):
                with pytest.raises(tensorhold.ConflictError, match="fsck --rebuild"):
                    call()


def rebuild(server):
    server.stop_servers()
    done = server.fsck("--rebuild")
    assert done.returncode == 0, done.stderr
    server.start_servers()
    return done.stdout


def test_fsck_names_the_damage_while_the_cluster_serves(server, client):
    for seed, name in enumerate(["whole", "flipped", "lost"]):
        client.save({"w": noise(2, seed)}, name)
        server.await_scan(name)
    assert server.fsck().stdout == "Every version is intact.\n"
    flipped, lost = (f"{PACKS}/{server.pack_ids(name).pop()}" for name in ("flipped", "lost"))
    data = bytearray(server.blobs.read_bytes(flipped))
    data[-5] ^= 1
    server.blobs.write_bytes(flipped, bytes(data))
    server.blobs.delete([lost])
    done = server.fsck()
    assert (done.returncode, len(done.stdout.splitlines())) == (1, 2)
    for name in ("flipped", "lost"):
        assert f"{client.versions(name)[0].label} is damaged in 'w'" in done.stdout
        with pytest.raises(tensorhold.CorruptError):
            client.load(name)
    assert "stop them all first" in server.fsck("--rebuild").stderr
    assert_same(client.load("whole"), {"w": noise(2)})


def test_a_lost_catalog_is_rebuilt_without_what_was_deleted_or_never_committed(server, client):
    for step in range(4):
        client.save(noise(2, step), "run", step=step, metrics={"loss": step}, keep=tensorhold.Keep(last=3))
    eventually(lambda: len(client.versions("run")) == 3)
    client.delete("run", step=3)
    for value in range(5):
        client.save(value, "replaced")
    eventually(lambda: len(client.versions("replaced")) == 3)
    service = client.service()
    index = service.open(Ref("run"), False).manifest().packs[0].index
    unfinished = service.begin(Draft("unfinished"))
    stray = service.put_pack(unfinished, index.layout, [server.blobs.read_bytes(f"{PACKS}/{index.id}")])

    def contents():
        return {
            name: [(it.version, it.id, it.step, it.metrics) for it in client.versions(name)]
            for name in client.names()
        }

    expected = contents()
    server.stop_servers()
    before = stored(server)
    replace_database(server)
    server.start_servers()
    assert_blocked(server)
    assert "fsck --rebuild" in server.fsck().stderr
    assert f"{stray.pack_id} belongs to no version" in rebuild(server)
    assert (contents(), client.keep("run")) == (expected, tensorhold.Keep(last=3))
    assert before[2] == stored(server)[2]
    assert_same([client.load("run", step=step) for step in (1, 2)], [noise(2, 1), noise(2, 2)])
    assert client.save(0, "run", step=4).version == 5


@pytest.mark.parametrize("change", ["save", "delete"])
def test_a_failover_to_an_old_catalog_is_noticed_by_running_servers(server, client, change):
    for step in (1, 2):
        client.save(noise(2, step), "run", step=step)
    server.stop_servers()
    server.backends.postgres.sql(f"CREATE DATABASE {server.database}_old TEMPLATE {server.database}")
    server.start_servers()
    if change == "save":
        client.save(noise(2, 3), "run", step=3)
    else:
        client.delete("run", step=2)
    before, steps = stored(server), [it.step for it in client.versions("run")]
    replace_database(server, f"{server.database}_old")
    assert_blocked(server)
    assert_same(client.load("run", version=1), noise(2, 1))
    assert stored(server) == before
    rebuild(server)
    assert [it.step for it in client.versions("run")] == steps
    assert_same(client.load("run"), noise(2, steps[-1]))
    assert len(server.sql("SELECT 1 FROM pg_tables WHERE tablename = 'versions'")) == 2  # the old one is kept


def refusal(command, storage, catalog, **variables):
    environment = os.environ | {"TENSORHOLD_ADMIN_TOKEN": "a-test-token"} | variables
    arguments = [f"--{option}={it}" for option, it in [("storage", storage), ("catalog", catalog)] if it]
    arguments += ["--http-port=0", "--grpc-port=0"] * (command == "serve")
    done = subprocess.run(
        [COMMAND, command, *arguments], env=environment, capture_output=True, text=True, timeout=60
    )
    assert (done.returncode > 0, len(done.stderr.splitlines()), done.stdout) == (True, 1, ""), done.stderr
    assert postgres.PASSWORD not in done.stderr
    return done.stderr


def test_wrong_settings_are_refused_in_a_line(server, backends):
    storage, catalog = server.store["storage"], server.store["catalog"]
    assert "needs both" in refusal("serve", storage, None)
    assert "needs both" in refusal("serve", None, catalog)
    assert "the same on each" in refusal("serve", storage, catalog, TENSORHOLD_ADMIN_TOKEN="")
    assert "s3://BUCKET/PREFIX" in refusal("serve", "/srv/store", catalog)
    assert "object storage failed" in refusal("serve", "s3://absent-bucket/x", catalog)
    assert "object storage failed" in refusal("serve", storage, catalog, AWS_SECRET_ACCESS_KEY="wrong")
    assert "belongs to other storage" in refusal("serve", f"{storage}-other", catalog)
    assert "is not a Tensorhold store" in refusal("fsck", f"{storage}-other", catalog)
    assert "does not exist" in refusal("serve", storage, backends.postgres.url("absent"))


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://tensorhold:hush-hush@{address}/postgres",
        "postgresql://tensorhold@{address}/postgres?password=hush-hush",
        "postgresql://tensorhold:hush@hush@{address}/postgres",
        "postgresql://tensorhold:hush/hush@{address}/postgres",
        "postgresql://tensorhold:hush%hush@{address}/postgres",
        "postgresql://tensorhold:hush-hush@{address}/postgres?nonsense=1",
        "postgresql+psycopg://tensorhold:hush-hush@{address}/postgres",
    ],
)
def test_no_part_of_a_password_is_ever_shown(backends, url):
    catalog = url.format(address=f"127.0.0.1:{backends.postgres.port}")
    said = refusal("serve", backends.new_store()["storage"], catalog)
    assert ("catalog" in said, "hush" in said) == (True, False)
