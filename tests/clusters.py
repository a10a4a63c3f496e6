"""Two real servers on PostgreSQL and MinIO, behind nginx, which sends each request to the next."""

import contextlib
import itertools
import os
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

from benchmarks.servers import minio, postgres
from benchmarks.servers.process import free_port
from tests.servers import COMMAND, Server, eventually, require

NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
BALANCER = """
daemon off; master_process off; pid nginx.pid; events {{ worker_connections 4096; }}
http {{
  access_log off;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  upstream tensorhold {{ {servers} keepalive 32; }}
  server {{
    listen 127.0.0.1:{port};
    location / {{
      proxy_pass http://tensorhold; proxy_http_version 1.1; proxy_set_header Connection "";
      client_max_body_size 0; proxy_request_buffering off; proxy_buffering off; proxy_buffer_size 256k;
      proxy_buffers 4 256k; proxy_read_timeout 10m;
    }}
  }}
}}
"""
_numbers = itertools.count()


class Backends:
    """Each store has a database and a prefix of its own. The AWS_* variables point at this MinIO alone."""

    def __init__(self, database, objects):
        self.postgres, self.minio = database, objects

    def new_store(self):
        name = f"store{next(_numbers)}"
        self.postgres.sql(f"CREATE DATABASE {name}")
        return {"storage": f"s3://{minio.BUCKET}/{name}", "catalog": self.postgres.url(name)}


@contextlib.contextmanager
def running_backends(folder):
    for need in (minio.NEED, postgres.NEED):
        require(need.met, need.advice)
    require(NGINX, "nginx is not installed")
    with postgres.serve() as database, minio.serve(folder) as objects:
        yield Backends(database, objects)


class Cluster(Server):
    """To a client it is one server. `prefixes` start the commands of its two."""

    def __init__(self, folder, backends, prefixes=((), ()), **settings):
        super().__init__(folder)
        self.backends, self.store = backends, backends.new_store()
        self.database = self.store["catalog"].rpartition("/")[2]
        self.servers = [
            Server(self.folder / f"server{number}", prefix=prefix, **self.store | settings)
            for number, prefix in enumerate(prefixes)
        ]

    def start_servers(self):
        with ThreadPoolExecutor() as pool:  # at once, so that they race to make the tables
            list(pool.map(Server.start, self.servers))

    def start(self):
        self.folder.mkdir(exist_ok=True)
        self.start_servers()
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.ports = {**self.servers[0].ports, "http": self.port}
        self.urls = {**self.servers[0].urls, "http": self.url}
        servers = " ".join(f"server 127.0.0.1:{it.port} max_fails=0;" for it in self.servers)
        (self.folder / "nginx.conf").write_text(BALANCER.format(servers=servers, port=self.port))
        self.process = subprocess.Popen([NGINX, "-p", self.folder, "-e", "log", "-c", "nginx.conf"])

        def is_listening():
            with socket.socket() as probe:
                return not probe.connect_ex(("127.0.0.1", self.port))

        eventually(is_listening)
        return self

    __enter__ = start

    def remove(self):
        with contextlib.ExitStack() as stack:
            for server in self.servers:
                if server.process:
                    stack.callback(server.remove)
            if self.process:
                self.kill()

    @property
    def log(self):
        return "".join(server.log for server in self.servers)

    def sql(self, statement):
        return self.backends.postgres.sql(statement, self.database)

    @property
    def blobs(self):
        from tensorhold_server.blobs.s3 import S3Blobs

        return S3Blobs(self.store["storage"])

    def fsck(self, *options):
        where = [f"--{option}={url}" for option, url in self.store.items()]
        return subprocess.run([COMMAND, "fsck", *where, *options], capture_output=True, text=True)
