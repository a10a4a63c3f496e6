"""The gRPC client in the set-ups that it meets: forks, TLS, the wrong port, and no grpcio."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import tensorhold


def run(server, script, *arguments):
    environment = server.environment | {"TENSORHOLD_URL": server.urls["grpc"]}
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def test_forks_during_a_save_are_advised_and_leave_it_alone(server, name):
    script = """if True:
        import os, sys, numpy, tensorhold
        client, (name, http_url) = tensorhold.Client(), sys.argv[1:]
        client.save(1, name)
        saving = client.async_save(numpy.arange(10**7), name)
        for _ in range(3):
            if not os.fork():
                for each in (client, tensorhold.Client()):
                    try:
                        each.load(name)
                    except tensorhold.Error as error:
                        print(error)
                assert tensorhold.Client(http_url).load(name, version=1) == 1
                sys.exit()
            assert os.wait()[1] == 0
        saving.result()
        assert client.load(name)[-1] == 10**7 - 1
    """
    done = run(server, script, name, server.url)
    assert done.returncode == 0, done.stderr
    assert ["'spawn'" in line for line in done.stdout.splitlines()] == [True] * 6


def test_a_child_forked_before_the_first_call_works(server, client, name):
    script = """if True:
        import os, sys, tensorhold
        client = tensorhold.Client()
        if child := os.fork():
            assert os.wait()[1] == 0
        client.save(bool(child), sys.argv[1])
    """
    done = run(server, script, name)
    assert done.returncode == 0, done.stderr
    assert [client.load(name, version=number) for number in (1, 2)] == [False, True]


def test_a_missing_grpcio_names_the_extra(server):
    script = "import sys; sys.modules['grpc'] = None; import tensorhold; tensorhold.Client()"
    assert "with its extra [grpc]" in run(server, script).stderr


def test_the_wrong_port_is_an_error_that_names_the_url(server):
    for url in (f"grpc://127.0.0.1:{server.port}", f"http://127.0.0.1:{server.grpc_port}"):
        with pytest.raises(tensorhold.Error, match=url):
            tensorhold.Client(url, token=server.token, timeout=0.5).names()


def test_grpcs_checks_the_certificate(server, name, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    make += ["-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost"]
    subprocess.run([*make, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    credentials = grpc.ssl_server_credentials([(key.read_bytes(), certificate.read_bytes())])

    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}") as plain, ThreadPoolExecutor(4) as pool:

        def forward(requests, context):
            call = plain.stream_stream("/tensorhold.v1.Store/Call")
            yield from call(requests, metadata=context.invocation_metadata())

        methods = {"Call": grpc.stream_stream_rpc_method_handler(forward)}
        front = grpc.server(pool, [grpc.method_handlers_generic_handler("tensorhold.v1.Store", methods)])
        port = front.add_secure_port("127.0.0.1:0", credentials)
        front.start()

        def save(host):
            with tensorhold.Client(f"grpcs://{host}:{port}", token=server.token) as client:
                return client.save(1, name)

        try:
            with pytest.raises(tensorhold.Error, match="not trusted"):
                save("localhost")
            monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
            with pytest.raises(tensorhold.Error, match="not trusted"):
                save("127.0.0.1")
            assert save("localhost").version == 1
        finally:
            front.stop(0).wait()
