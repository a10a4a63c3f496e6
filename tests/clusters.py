"""Two real servers on PostgreSQL and MinIO, behind nginx, which sends each request to the next."""

import contextlib
import functools
import itertools
import os
import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

from benchmarks.servers import minio, postgres
from benchmarks.servers.process import free_port
from tensorhold.model.versions import Ref
from tensorhold_server.blobs.s3 import S3Blobs
from tests.faulty_s3 import FaultyS3
from tests.servers import COMMAND, Server, eventually, require

NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
BALANCER = """
daemon off; master_process off; pid nginx.pid; events {{ worker_connections 4096; }}
http {{
  access_log off;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  client_max_body_size 0;
  upstream http {{ {servers[http]} keepalive 32; }}
  upstream grpc {{ {servers[grpc]} keepalive 32; }}
  server {{
    listen 127.0.0.1:{ports[http]};
    location / {{
      proxy_pass http://http; proxy_http_version 1.1; proxy_set_header Connection "";
      proxy_request_buffering off; proxy_buffering off; proxy_buffer_size 256k;
      proxy_buffers 4 256k; proxy_read_timeout 10m;
    }}
  }}
  server {{
    listen 127.0.0.1:{ports[grpc]} http2;
    location / {{
      grpc_pass grpc://grpc; client_body_buffer_size 1m; grpc_buffer_size 256k; grpc_read_timeout 10m;
    }}
  }}
}}
"""
_numbers = itertools.count()


class Backends:
    """Each store has a database and a prefix of its own. The AWS_* variables point at this MinIO alone."""

    def __init__(self, database, objects):
        self.postgres, self.s3 = database, objects

    def new_store(self):
        name = f"store{next(_numbers)}"
        self.postgres.sql(f"CREATE DATABASE {name}")
        return {"storage": f"s3://{minio.BUCKET}/{name}", "catalog": self.postgres.url(name)}

    def cluster(self, folder, **settings):
        return Cluster(folder, self, **settings)


@contextlib.contextmanager
def running_backends(folder):
    for need in (minio.NEED, postgres.NEED):
        require(need.met, need.advice)
    require(NGINX, "nginx is not installed")
    with postgres.serve() as database, minio.serve(folder) as objects:
        yield Backends(database, objects)


class Cluster(Server):
    """To a client it is one server. `prefixes` start the commands of its two."""

    is_cluster = True

    def __init__(self, folder, backends, prefixes=((), ()), **settings):
        super().__init__(folder)
        self.backends, self.store = backends, backends.new_store()
        self.blobs = S3Blobs(self.store["storage"])
        self.database = self.store["catalog"].rpartition("/")[2]
        self.servers = [
            Server(self.folder / f"server{number}", prefix=prefix, **self.store | settings)
            for number, prefix in enumerate(prefixes)
        ]

    def start_servers(self):
        """Those that are not running."""
        down = [it for it in self.servers if it.process is None or it.process.poll() is not None]
        with ThreadPoolExecutor() as pool:  # at once, so that they race to make the tables
            list(pool.map(Server.start, down))

    def start(self):
        self.folder.mkdir(exist_ok=True)
        self.start_servers()
        self.is_at(free_port(), free_port())
        servers = {
            scheme: " ".join(f"server 127.0.0.1:{it.ports[scheme]} max_fails=0;" for it in self.servers)
            for scheme in self.ports
        }
        (self.folder / "nginx.conf").write_text(BALANCER.format(servers=servers, ports=self.ports))
        self.process = subprocess.Popen([NGINX, "-p", self.folder, "-e", "log", "-c", "nginx.conf"])

        def is_listening():
            with socket.socket() as probe:
                return not probe.connect_ex(("127.0.0.1", self.port))

        eventually(is_listening)
        return self

    def __enter__(self):
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.remove)
            self.start()
            on_failure.pop_all()
        return self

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

    def pack_ids(self, name, **version):
        with self.client() as client:
            opened = client.service().open(Ref(name, **version), False)
        return {use.index.id for use in opened.manifest().packs}

    def await_scan(self, name):
        with self.client() as client:
            eventually(lambda: all(it.health != "unscanned" for it in client.versions(name)))

    def await_ready(self):
        for server in self.servers:
            eventually(lambda server=server: server.ask("/readyz")[0] == 200)

    def stop_servers(self):
        assert list(map(Server.stop, self.servers)) == [0] * len(self.servers)

    def fsck(self, *options):
        where = [f"--{option}={url}" for option, url in self.store.items()]
        return subprocess.run([COMMAND, "fsck", *where, *options], capture_output=True, text=True)


class FaultyCluster(Cluster):
    """Each server reaches S3 through a proxy of its own."""

    def __init__(self, folder, backends, **settings):
        self.proxies = [FaultyS3(backends.s3.port) for _ in range(2)]
        prefixes = [("env", f"AWS_ENDPOINT_URL={proxy.url}") for proxy in self.proxies]
        super().__init__(folder, backends, prefixes, **settings)

    def break_s3(self, faults):
        """The servers use up one list of faults between them."""
        for proxy in self.proxies:
            proxy.faults = faults

    def kill_at(self, pattern):
        """Kill the first server that makes such a request, which then fails. It joins the list returned."""
        dead, lock = [], threading.Lock()

        def kill(server):
            with lock:
                if not dead:
                    dead.append(server)
                    server.kill()
            return "InternalError" if server in dead else None

        for server, proxy in zip(self.servers, self.proxies, strict=True):
            proxy.faults = {pattern: functools.partial(kill, server)}
        return dead

    def mend(self):
        self.break_s3({})
        self.start_servers()
        self.await_ready()

    def remove(self):
        try:
            super().remove()
        finally:
            for proxy in self.proxies:
                proxy.close()
