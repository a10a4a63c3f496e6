"""`tensorhold serve`: its token, its lock and its messages."""

import contextlib
import socket
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import tensorhold
from tests.servers import COMMAND


def serve(*options):
    return subprocess.run([COMMAND, "serve", *map(str, options)], capture_output=True, text=True, timeout=60)


def test_the_default_token_is_private_lasting_and_found_by_the_client(start_server):
    server = start_server(token=None)
    token = (server.data / "token").read_text().strip()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (server.data, server.data / "token")] == [
        0o700,
        0o600,
    ]
    assert len(token) >= 32
    assert token not in server.log
    client = tensorhold.Client(f"http://localhost:{server.port}")
    client.save(1, "x")
    assert server.curl("/v1/names", "-f").returncode == 22
    server.kill()
    server.start()
    assert client.load("x") == 1
    assert tensorhold.Client(server.url, token=token).load("x") == 1


def test_the_default_token_goes_to_no_other_server(start_server):
    mine, other = start_server(token=None), start_server()
    with pytest.raises(tensorhold.DeniedError, match="a token is needed"):
        tensorhold.Client(other.url).names()

    used = tensorhold.Client(mine.url, timeout=0.2)
    used.names()
    mine.kill()
    with socket.create_server(("127.0.0.1", mine.port)) as successor, ThreadPoolExecutor(1) as pool:
        for client in (tensorhold.Client(mine.url, timeout=0.2), used):
            assert isinstance(pool.submit(client.names).exception(), tensorhold.Error)
        successor.setblocking(False)
        heard = b""
        with contextlib.suppress(BlockingIOError):
            while True:
                with successor.accept()[0] as connection:
                    heard += connection.recv(4096)
    assert b"POST" in heard
    assert b"Authorization" not in heard


@pytest.mark.one_machine
def test_a_second_server_on_one_folder_is_refused(server, client, name):
    second = serve("--data", server.data, "--http-port", 0)
    assert (second.returncode, second.stderr) == (
        1,
        f"tensorhold: another Tensorhold process is using {server.data}\n",
    )
    assert client.save(1, name).version == 1


@pytest.mark.parametrize("transport", ["http", "grpc"])
def test_a_port_in_use_is_one_line(server, tmp_path, transport):
    ports = (server.port, 0) if transport == "http" else (0, server.grpc_port)
    refused = serve("--data", tmp_path, "--http-port", ports[0], "--grpc-port", ports[1])
    assert refused.returncode == 1
    assert (
        refused.stderr
        == f"tensorhold: cannot listen on 127.0.0.1 port {max(ports)}: Address already in use\n"
    )


def test_a_damaged_catalog_is_one_line(tmp_path):
    (tmp_path / "catalog.db").write_bytes(b"x" * 5000)
    assert (
        serve("--data", tmp_path).stderr
        == "tensorhold: the catalog is damaged; run `tensorhold fsck --rebuild`\n"
    )
