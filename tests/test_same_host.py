"""Placed tensors on the server's own host, and what a container's limit does to the budget."""

import mmap
import os
import subprocess

import pytest

from tensorhold.model.versions import Ref
from tensorhold.transports.same_host import nearest
from tensorhold_server.placement.host import memory_limit
from tests.servers import eventually
from tests.test_placement import assert_weights, used, weights

pytestmark = pytest.mark.one_machine


@pytest.mark.parametrize(("switch", "reads"), [("1", False), ("0", True)])
def test_it_skips_the_network_unless_turned_off(proxy, name, monkeypatch, switch, reads):
    monkeypatch.setenv("TENSORHOLD_SAME_HOST", switch)
    proxy.client.save(weights(1), name, durable=False)
    loaded = proxy.client.load(name)
    assert ("read" in proxy.calls) == reads
    loaded["w"][:] = 0
    assert_weights(proxy.client.load(name), 1)


def test_shared_memory_cannot_be_written_and_is_never_reused(client, name):
    client.save(weights(1), name, durable=False)
    opened = client._service().open(Ref(name), True)
    index = max((use.index for use in opened.manifest().packs), key=lambda it: it.layout.size)
    with nearest(client._service(), opened)._borrowed(index.id) as (_, (descriptor,), _):
        kept = os.open(f"/proc/self/fd/{descriptor}", os.O_RDWR)
    before = os.pread(kept, index.layout.size, 0)
    for change in (
        lambda: os.write(kept, b"x"),
        lambda: os.ftruncate(kept, 0),
        lambda: mmap.mmap(kept, 4096),
    ):
        with pytest.raises(PermissionError):
            change()
    client._service().close(opened.lease)
    for seed in range(2, 7):
        client.save(weights(seed), name, durable=False)
    assert os.pread(kept, index.layout.size, 0) == before
    os.close(kept)


def test_a_reader_that_cannot_reach_the_memory_uses_the_socket(proxy, name, monkeypatch):
    proxy.client.save(weights(1), name, durable=False)
    monkeypatch.setattr("socket.AF_UNIX", 9999)
    assert_weights(proxy.client.load(name), 1)
    assert "read" in proxy.calls


_BORROW_AND_WAIT = """
import time, tensorhold
from tensorhold.model.versions import Ref
from tensorhold.transports.same_host import nearest

service = tensorhold.Client()._service()
opened = service.open(Ref("a"), True)
with nearest(service, opened)._borrowed(opened.manifest().packs[0].index.id) as (shared, *_):
    print(shared is not None, flush=True)
    time.sleep(60)
"""


def test_a_killed_reader_leaks_nothing(start_server):
    server = start_server(read_grace=2)
    with server.client() as client:
        client.save(weights(1), "a", durable=False)
        with server.python(_BORROW_AND_WAIT, stderr=subprocess.STDOUT) as reader:
            assert reader.stdout.readline() == "True\n"
            client.delete("a", all=True)
            assert used(client, "cpu")
            reader.kill()
        eventually(lambda: not used(client, "cpu"))


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"memory.max": "max"}, 8 << 30),
        ("0::/", {"memory.max": "1000"}, 1000),
        ("0::/pod/box", {"pod/memory.max": "2000", "pod/box/memory.max": "max"}, 2000),
        ("4:memory:/docker/abc\n3:cpu:/x", {"memory/memory.limit_in_bytes": "3000"}, 3000),
    ],
)
def test_the_memory_limit_is_that_of_the_container(tmp_path, groups, files, expected):
    files = {f"sys/fs/cgroup/{path}": text for path, text in files.items()}
    for path, text in {
        "proc/meminfo": f"MemTotal:  {8 << 20} kB",
        "proc/self/cgroup": groups,
        **files,
    }.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{text}\n")
    assert memory_limit(tmp_path) == expected
