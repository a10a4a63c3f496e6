"""TLS on both ports, and what the server refuses to expose."""

import json
import os
import pickle
import ssl
import subprocess

import numpy as np
import pytest
import trustme

import tensorhold
from tensorhold.transports import tokens
from tests.servers import COMMAND, Server, eventually, read_response

STATE = np.arange(5_000_000, dtype=np.float32)
SIZE = 1_500_001
TRANSPORTS = pytest.mark.parametrize("transport", ["http", "grpc"])


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("pem"), trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca")
    issued.cert_chain_pems[0].write_to_path(folder / "cert")
    issued.private_key_pem.write_to_path(folder / "key")
    authority.private_key_pem.write_to_path(folder / "other key")
    lock = ["openssl", "pkey", "-in", "key", "-aes256", "-passout", "pass:word", "-out", "locked key"]
    subprocess.run(lock, cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def secured(pem):
    with Server(pem / "server", tls_cert=pem / "cert", tls_key=pem / "key") as running:
        yield running


@TRANSPORTS
def test_a_private_ca_is_trusted_only_when_it_is_named(secured, pem, name, transport, monkeypatch):
    with pytest.raises(tensorhold.Error, match=r"not trusted.*TENSORHOLD_CA"):
        secured.client(transport).names()
    client = pickle.loads(pickle.dumps(secured.client(transport, ca=pem / "ca")))
    client.save(STATE, name)
    monkeypatch.setenv("TENSORHOLD_CA", str(pem / "ca"))
    assert np.array_equal(secured.client(transport).load(name), STATE)
    with pytest.raises(tensorhold.Error, match="not trusted"):
        tensorhold.Client(secured.urls[transport].replace("127.0.0.1", "localhost"), token="x").names()


def test_curl_moves_files_over_tls_and_hears_refusals(secured, pem, name, tmp_path):
    np.save(file := tmp_path / "w.npy", STATE)
    trust = ("--cacert", pem / "ca")
    assert secured.ask(f"/v1/data/{name}", "-T", file, *trust)[0] == 201
    assert secured.curl(f"/v1/data/{name}?format=npy", *trust).stdout == file.read_bytes()
    assert secured.ask(f"/v1/data/{name}?format=dense", "-T", file, *trust)[0] == 400
    assert secured.ask(f"/v1/data/{name}", "-T", file, "-H", "Expect:", *trust, token="wrong")[0] == 401


def test_tls_connections_are_reused_pipelined_and_cut_without_harm(secured, pem, name):
    def connect():
        context = ssl.create_default_context(cafile=pem / "ca")
        return context.wrap_socket(secured.connect(), server_hostname="127.0.0.1")

    def put(value):
        return secured.head("PUT", f"/v1/data/{name}?dtype=uint8&shape={SIZE}", SIZE) + bytes([value]) * SIZE

    get = secured.head("GET", f"/v1/data/{name}?format=raw")
    with connect() as link, link.makefile("rb") as answers:
        for value in (1, 2):
            link.sendall(put(value))
            assert read_response(answers)[0] == 201
            link.sendall(get + get)
            assert [read_response(answers)[2] for _ in range(2)] == [bytes([value]) * SIZE] * 2
        link.sendall(put(3) + get)
        status, headers, _ = read_response(answers)
        assert status == 201
        assert headers.get("connection") == "close" or read_response(answers)[2] == b"\3" * SIZE
    with connect() as link:
        link.sendall(secured.head("GET", "/healthz"))
        with link.makefile("rb") as answers:
            assert read_response(answers)[0] == 200
        assert link.unwrap().recv(1) == b""
    for ending in (b"", b"\x17\3\3\0\x20" + bytes(32)):
        with connect() as link:
            link.sendall(put(4)[:-1])
            os.write(link.fileno(), ending)
    eventually(lambda: secured.sql("SELECT * FROM uploads") == [])
    assert len(secured.client(ca=pem / "ca").versions(name)) == 3


@TRANSPORTS
def test_the_wrong_scheme_is_named_at_once(secured, server, transport):
    plain, secure = secured.urls[transport].replace("s:", ":"), server.urls[transport].replace(":", "s:", 1)
    with pytest.raises(tensorhold.Error, match=f"speaks TLS; .* {secured.urls[transport]}"):
        tensorhold.Client(plain, token="x").names()
    with pytest.raises(tensorhold.Error, match=f"does not speak TLS; .* {server.urls[transport]}"):
        tensorhold.Client(secure, token="x").names()


@TRANSPORTS
@pytest.mark.parametrize("tls", ["", "s"])
def test_the_other_transports_port_is_named(secured, server, pem, transport, tls):
    other = "grpc" if transport == "http" else "http"
    right = (secured if tls else server).urls[other]
    with pytest.raises(tensorhold.UnavailableError, match=f"(?i){other} port; .* {right}$"):
        tensorhold.Client(right.replace(other, transport), token="x", ca=pem / "ca").names()


def test_failed_handshakes_leave_the_log_in_its_format(pem, tmp_path):
    tls = ["--tls-cert", pem / "cert", "--tls-key", pem / "key", "--log-format=json"]
    command = [COMMAND, "serve", "--data", tmp_path, "--http-port=0", "--grpc-port=0", *tls]
    environment = {key: value for key, value in os.environ.items() if key != "GRPC_VERBOSITY"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=environment) as running:
        try:
            url = json.loads(running.stderr.readline())["grpc_url"]
            with pytest.raises(tensorhold.Error, match="speaks TLS"):
                tensorhold.Client(url.replace("s:", ":"), token="x").names()
        finally:
            running.terminate()
        assert [line for line in running.stderr if not line.startswith(b"{")] == []


def test_a_token_that_is_not_text_is_refused(server):
    with pytest.raises(tensorhold.InvalidDataError, match=r"\.secret, not NewToken"):
        server.client(token=server.client().create_token("read", "a"))


def test_a_ca_that_is_none_is_refused(pem):
    for file, why in (("absent", "No such file"), ("key", "no PEM certificate")):
        with pytest.raises(tensorhold.InvalidDataError, match=why):
            tensorhold.Client("https://127.0.0.1", ca=pem / file)


@pytest.mark.parametrize(
    ("options", "why"),
    [
        (["--host", "0.0.0.0"], "--tls-cert and --tls-key; or --insecure"),
        (["--host", "::", "--no-token", "--insecure"], "loopback only"),
        (["--tls-cert", "cert"], "both --tls-cert and --tls-key"),
        (["--tls-cert", "cert", "--tls-key", "other key"], "do not belong together"),
        (["--tls-cert", "key", "--tls-key", "cert"], "PEM form"),
        (["--tls-cert", "cert", "--tls-key", "locked key"], "has a password"),
        (["--admin-token-file", os.devnull], "has no token"),
    ],
)
def test_an_unsafe_or_broken_start_is_refused_before_anything_is_made(pem, tmp_path, options, why):
    command = [COMMAND, "serve", "--data", tmp_path / "data", "--http-port=0", "--grpc-port=0", *options]
    done = subprocess.run(command, cwd=pem, capture_output=True, text=True, timeout=60)
    assert (done.returncode, why in done.stderr, done.stderr.count("\n")) == (2, True, 1), done.stderr
    assert not (tmp_path / "data").exists()


def test_without_a_token_only_this_host_and_no_foreign_page_is_served(start_server, name):
    server = start_server(token=None, no_token=1)
    for transport in ("http", "grpc"):
        server.client(transport).save(1, name)
    assert server.ask("/v1/names", "-H", f"Origin: {server.url}") == (200, {"names": [name], "next": None})
    for header in ("Origin: http://example.org", "Origin: null", "Host: 127.0.0.1.example.org"):
        assert server.ask(f"/v1/data/{name}", "-d", "[1]", "-H", header)[0] == 403


def test_a_token_file_may_come_from_any_editor(start_server, tmp_path):
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfsesame\r\n")
    assert start_server(token=None, admin_token_file=tmp_path / "token").client(token="sesame").names() == []


def test_files_and_settings_may_come_from_windows(start_server, pem, tmp_path, monkeypatch):
    for name in ("ca", "cert", "key"):
        (tmp_path / name).write_text((pem / name).read_text(), "utf-8-sig", newline="\r\n")
    (data := tmp_path / "data").mkdir()
    (data / "token").write_text("secret\r\n", "utf-8-sig")
    files = {f"tls_{name}": f"{tmp_path / name}\r" for name in ("cert", "key")}
    server = start_server(data=data, token=None, log_level="INFO\r", log_format="logfmt ", **files)
    monkeypatch.setenv("TENSORHOLD_CA", f"{tmp_path / 'ca'}\r")
    for transport in ("http", "grpc"):
        assert server.client(transport, token="secret").names() == []


@pytest.mark.parametrize(("text", "encoding"), [("secret", "utf-16"), ("one\ntwo", "utf-8")])
def test_a_token_file_that_is_unclear_is_named(tmp_path, text, encoding):
    (tmp_path / "token").write_text(text, encoding)
    with pytest.raises(tensorhold.InvalidDataError, match=r"token must have .* on one line, saved as UTF-8"):
        tokens.read(tmp_path / "token")
