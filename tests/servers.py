"""Real server processes, and the means to reach them without the client."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import pytest

import tensorhold

COMMAND = str(Path(sys.executable).with_name("tensorhold"))


def require(condition, reason):
    """Skip for want of something that the machine lacks. CI must have it."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def oldest_python():
    """That of a client with the oldest protobuf and grpcio."""
    python = os.environ.get("OLDEST_PYTHON", "")
    require(os.path.exists(python), "`make test` installs the oldest protobuf, with python3.11 or micromamba")
    return python


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return outcome


def memory_kib(pid, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def connections(server):
    """The descriptors that clients cause. The catalog keeps some of its own once it has needed them."""
    links = []
    for entry in Path(f"/proc/{server.process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links.append(os.readlink(entry))
    return sum(any(part in link for part in ("socket:", "/packs/", "/unfinished/")) for link in links)


class Server:
    transport = "http"
    """What its clients speak, unless they are told otherwise. `--transport` sets it."""
    launch = subprocess.Popen
    is_cluster = False

    def __init__(self, folder, token="a-test-token", prefix=(), data=None, **settings):
        self.folder = Path(folder)
        self.data = data or self.folder / "data"
        self.token = token
        self.port = self.grpc_port = 0
        self.process = None
        self._prefix = prefix
        self._settings = {f"TENSORHOLD_{key.upper()}": str(value) for key, value in settings.items()}

    def start(self):
        self.folder.mkdir(exist_ok=True)
        environment = {**os.environ, **self._settings, "TENSORHOLD_ADMIN_TOKEN": self.token or ""}
        command = [*self._prefix, COMMAND, "serve", "--data", self.data, "--http-port", str(self.port)]
        command += ["--grpc-port", str(self.grpc_port)]
        with (self.folder / "log").open("w") as log:
            self.process = self.launch(command, env=environment, stderr=log)

        def ports():
            assert self.process.poll() is None, self.log
            return re.search(r"event=serving url=\S+:(\d+) grpc_url=\S+:(\d+) ", self.log)

        self.is_at(*map(int, eventually(ports, 90).groups()))
        return self

    def is_at(self, port, grpc_port):
        self.port, self.grpc_port = port, grpc_port
        self.ports = {"http": self.port, "grpc": self.grpc_port}
        secure = "s" * ("TENSORHOLD_TLS_CERT" in self._settings)
        self.urls = {scheme: f"{scheme}{secure}://127.0.0.1:{port}" for scheme, port in self.ports.items()}
        self.url = self.urls["http"]

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.process.wait(30)

    def kill(self):
        self.stop(signal.SIGKILL)

    def remove(self):
        self.kill()
        log = self.log
        shutil.rmtree(self.data, ignore_errors=True)
        _, crashed, trace = log.partition("Traceback")
        assert not crashed, trace[:4000]

    __enter__ = start

    def __exit__(self, *_):
        self.remove()

    def client(self, transport=None, **options):
        return tensorhold.Client(self.urls[transport or self.transport], **{"token": self.token, **options})

    @property
    def environment(self):
        return {**os.environ, "TENSORHOLD_URL": self.urls[self.transport], "TENSORHOLD_TOKEN": self.token}

    def files(self, *folders):
        return sorted(path for folder in folders for path in (self.data / folder).iterdir())

    def sql(self, statement):
        with contextlib.closing(sqlite3.connect(f"file:{self.data}/catalog.db?mode=ro", uri=True)) as catalog:
            return catalog.execute(statement).fetchall()

    def bulk_files(self):
        return self.files("packs", "manifests", "unfinished")

    def curl(self, path, *options, token=None, **run_options):
        authorization = ["-H", f"Authorization: Bearer {token or self.token}"]
        command = ["curl", "-sS", "-m", "120", *authorization, *map(str, options), f"{self.url}{path}"]
        return subprocess.run(command, capture_output=True, **run_options)

    def ask(self, path, *options, **run_options):
        """The status and the JSON of an answer."""
        done = self.curl(path, "-w", "\n%{http_code} %{content_type}", *options, **run_options)
        body, _, trailer = done.stdout.rpartition(b"\n")
        status, media_type = trailer.decode().split()
        assert media_type == ("application/json" if int(status) < 400 else "application/problem+json")
        return int(status), json.loads(body)

    def connect(self, transport="http"):
        return socket.create_connection(("127.0.0.1", self.ports[transport]), timeout=30)

    def head(self, method, path, length=0, *lines):
        lines = [f"{method} {path} HTTP/1.1", "Host: x", f"Authorization: Bearer {self.token}", *lines]
        if length is not None:
            lines.append(f"Content-Length: {length}")
        return "\r\n".join([*lines, "", ""]).encode()

    def python(self, script, *arguments, **options):
        """Start a client in a process of its own."""
        command = [sys.executable, "-c", script, *map(str, arguments)]
        return subprocess.Popen(command, env=self.environment, text=True, stdout=subprocess.PIPE, **options)


def read_response(stream):
    """The status, headers and body of the next response on a socket's file."""
    status = int(stream.readline().split()[1])
    lines = iter(lambda: stream.readline().decode().strip(), "")
    headers = dict(line.lower().split(": ", 1) for line in lines)
    return status, headers, stream.read(int(headers.get("content-length", 0)))
