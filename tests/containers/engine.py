"""Runs a compose set-up with `buildah run`, each service in a network namespace of its own.

It honours the commands, variables, users, volumes, read-only roots, capabilities, health checks and
order of the services. No port is published: tests connect to a service's address.
"""

import contextlib
import graphlib
import itertools
import os
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

from tests import composing
from tests.containers.images import BUILDAH, PROGRAMS, buildah, configuration

ADDRESSES = [f"10.74.70.{number}" for number in range(1, 100)]
_GATEWAY = ADDRESSES[0]
_START_SECONDS = 90
_FILES = "1024:20000"
_POSTGRES = """
export PGDATA=/var/lib/postgresql/data
if [ ! -e $PGDATA/PG_VERSION ]; then
  initdb -E UTF8 --auth=scram-sha-256 --username="$POSTGRES_USER" --pwfile="$POSTGRES_PASSWORD_FILE"
  echo "host all all all scram-sha-256" >>$PGDATA/pg_hba.conf
  echo "CREATE DATABASE $POSTGRES_USER" | postgres --single postgres
fi
exec postgres -h '*' -k /var/run/postgresql
"""
"""What the entry point of PostgreSQL's image does."""
_hosts = itertools.count(1)


def run(*command):
    subprocess.run(list(map(str, command)), check=True)


class Container:
    def __init__(self, project, name, service):
        self.name, self.service, self.process = name, service, None
        self._project, self._folder = project, project.folder / name
        image = f"localhost/{service['build']['target'] if 'build' in service else 'stand-in'}"
        self.image = configuration(image)
        self._id = buildah("from", "--pull-never", f"--dns={_GATEWAY}", f"--ulimit=nofile={_FILES}", image)
        project.callback(buildah, "rm", self._id)
        root = Path(buildah("mount", self._id))
        self._folder.mkdir()
        self._options, self._prefix = [*self._mounts(root)], []
        if kept := service.get("cap_add"):  # buildah adds before it drops
            self._prefix = ["setpriv", "--inh-caps=-all", f"--bounding-set=-all,+{',+'.join(kept).lower()}"]
        else:
            self._options += [f"--cap-drop={it}" for it in service["cap_drop"]]
        self._options += [f"--env={key}={it}" for key, it in service.get("environment", {}).items() if it]
        self._options += [f"--user={service['user']}"] if "user" in service else []
        if service["read_only"]:
            for own in ("etc/hosts", "etc/hostname", "etc/resolv.conf"):
                (root / own).touch()
            run("mount", "--bind", "-o", "ro", root, root)
            project.callback(run, "umount", "--recursive", root)
            run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", root / "run")  # buildah writes there
        project.callback(self._end)

    def _mounts(self, root):
        mounts = {} if "build" in self.service else {PROGRAMS: (PROGRAMS, "ro")}
        for number, entry in enumerate(self.service.get("tmpfs", [])):
            (source := self._folder / f"tmp{number}").mkdir()
            source.chmod(0o1777)
            mounts[entry.partition(":")[0].replace("/var/run/", "/run/")] = source, "rw"
        for volume in self.service["volumes"]:
            source, like = Path(volume["source"]), root / volume["target"].lstrip("/")
            if volume["type"] == "volume":
                (source := self._project.volumes / source).mkdir(parents=True, exist_ok=True)
                # An empty volume gets the owner and mode of the image's folder.
                if like.exists() and not any(source.iterdir()):
                    os.chown(source, like.stat().st_uid, like.stat().st_gid)
                    shutil.copymode(like, source)
            mounts[volume["target"]] = source, "ro" if volume.get("read_only") else "rw"
        for target, (source, mode) in mounts.items():
            if target in (self.image["Volumes"] or ()):  # buildah would mount either one, by chance
                buildah("config", f"--volume={target}-", self._id)
            inside = root / str(target).lstrip("/")
            inside.mkdir(parents=True, exist_ok=True) if source.is_dir() else inside.touch()
            yield f"--volume={source}:{target}:{mode}"

    def _command(self, arguments):
        # Without env, buildah would look for the program before the volumes are there.
        inside = [*BUILDAH, "run", "--isolation=chroot", *self._options, self._id, "--", "env", *self._prefix]
        return ["ip", "netns", "exec", self._namespace, *inside, *arguments]

    def start(self):
        """Each start has a new address, as when Compose makes a container again."""
        self._namespace, self.address = self._project.join(self.name)
        service = self.service
        if service.get("image", "").startswith("postgres:"):
            arguments = ["sh", "-ec", _POSTGRES]
        elif service["entrypoint"]:
            arguments = service["entrypoint"] + (service["command"] or [])
        else:
            arguments = (self.image.get("Entrypoint") or []) + (service["command"] or self.image["Cmd"])
        with (self._folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                self._command(arguments), stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def execute(self, *arguments):
        return subprocess.run(
            self._command(arguments), stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120
        )

    def check_health(self):
        kind, *test = self.service.get("healthcheck", {}).get("test") or self.image["Healthcheck"]["Test"]
        return self.execute(*(["sh", "-c", *test] if kind == "CMD-SHELL" else test))

    def wait_until(self, condition="service_healthy"):
        if condition == "service_completed_successfully":
            assert self.process.wait(_START_SECONDS) == 0, self.log
            return
        deadline = time.monotonic() + _START_SECONDS
        while (health := self.check_health()).returncode:
            assert self.is_running, self.log
            assert time.monotonic() < deadline, health.stderr + self.log
            time.sleep(1)

    @property
    def log(self):
        return (self._folder / "log").read_text()

    @property
    def is_running(self):
        return self.process is not None and self.process.poll() is None

    def processes(self):
        """The container's own, each before its children. buildah's stand between them and this one."""
        family = [self.process.pid]
        for pid in family:
            for children in Path(f"/proc/{pid}/task").glob("*/children"):
                family += map(int, children.read_text().split())
        return [pid for pid in family if not Path(f"/proc/{pid}/cmdline").read_text().startswith("buildah")]

    def send(self, how):
        """As an engine does, it tells the first process, and kills them all."""
        for pid in self.processes()[: None if how == signal.SIGKILL else 1]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, how)

    def wait(self):
        return self.process.wait(int(self.service["stop_grace_period"].removesuffix("s")))

    def stop(self, how=signal.SIGTERM):
        self.send(how)
        return self.wait()

    def _end(self):
        while self.is_running:  # one that is still starting has no process to kill yet
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                self.send(signal.SIGKILL)
            time.sleep(0.2)


class Project(contextlib.ExitStack):
    """`compose up` on entry and `compose down` on exit. The volumes stay in `volumes`."""

    def __init__(self, files, folder, volumes, **variables):
        super().__init__()
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this by `make test-containers`"
        self.folder, self.volumes = folder, volumes
        self._services = composing.read(files, **variables)["services"]
        self._containers = {}

    def __getitem__(self, name):
        return self._containers[name]

    def __enter__(self):
        try:
            self._make_network()
            needs = {name: service.get("depends_on", {}) for name, service in self._services.items()}
            for name in graphlib.TopologicalSorter(needs).static_order():
                self._containers[name] = Container(self, name, self._services[name])
                for other, need in needs[name].items():
                    self[other].wait_until(need["condition"])
                self[name].start()
        except BaseException:
            self.close()
            raise
        return self

    def _make_network(self):
        (names := self.folder / "names").mkdir(parents=True)
        run("ip", "link", "set", "lo", "up")
        run("ip", "link", "add", "bridge0", "up", "type", "bridge")
        self.callback(run, "ip", "link", "delete", "bridge0")
        run("ip", "address", "add", f"{_GATEWAY}/24", "dev", "bridge0")
        command = [
            "dnsmasq",
            "--no-daemon",
            "--conf-file=/dev/null",
            "--no-resolv",
            "--no-hosts",
            "--local=//",
        ]
        self._names = subprocess.Popen([*command, f"--addn-hosts={names}"], stderr=subprocess.DEVNULL)
        self.callback(self._names.wait)
        self.callback(self._names.kill)

    def join(self, name):
        """A new namespace on the network, and its address, to which the name now leads."""
        number = next(_hosts)
        space, address = f"th{os.getpid()}-{number}", ADDRESSES[number]
        run("ip", "netns", "add", space)
        self.callback(run, "ip", "netns", "delete", space)
        run("ip", "link", "add", space, "type", "veth", "peer", "name", "eth0", "netns", space)
        self.callback(run, "ip", "link", "delete", space)
        run("ip", "link", "set", space, "master", "bridge0", "up")
        run("ip", "-n", space, "address", "add", f"{address}/24", "dev", "eth0")
        for link in ("lo", "eth0"):
            run("ip", "-n", space, "link", "set", link, "up")
        (self.folder / "names" / name).write_text(f"{address} {name}\n")
        self._names.send_signal(signal.SIGHUP)
        return space, address
