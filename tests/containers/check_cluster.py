"""docker/cluster/, with stand-ins for the images of HAProxy, SeaweedFS and PostgreSQL."""

import json
import signal

import pytest

import tensorhold
from tests.checks import assert_same
from tests.composing import CLUSTER, ROOT
from tests.containers import using
from tests.servers import eventually

SERVERS = ("server-1", "server-2")


def readiness(container, scheme="http"):
    try:
        with using.link(container, scheme) as link:
            link.request("GET", "/readyz")
            return json.load(link.getresponse())["status"]
    except OSError:
        return None


def ready(project, scheme="http"):
    """The balancer, and the token as docs/containers.md gets it."""
    eventually(lambda: readiness(project["balancer"], scheme) == "ok", 60)
    return project["balancer"], project["server-1"].execute("cat", "/secrets/token/secret").stdout.strip()


def secrets(project):
    return [path.read_text().strip() for path in sorted(project.volumes.glob("*/secret"))]


def test_the_cluster_serves_and_keeps_its_data_and_secrets(up, up_with_tls):
    with up(CLUSTER) as project:
        balancer, token = ready(project)
        state = using.save_load_and_watch(balancer, token, ("http", "grpc"), 150)
        for name in SERVERS:
            with using.client(project[name], token) as client:
                assert_same(client.load("both"), state)
        with using.client(balancer, "another") as stranger, pytest.raises(tensorhold.DeniedError):
            stranger.load("both")

        server = project["server-1"]
        assert "Every version is intact" in server.execute("sh", "/tensorhold.sh", "fsck").stdout
        for wrong, refusal in [("PGPASSWORD", "password auth"), ("AWS_SECRET_ACCESS_KEY", "Signature")]:
            script = (
                (ROOT / "docker/cluster/tensorhold.sh").read_text().replace("exec ", f"{wrong}=wrong exec ")
            )
            assert refusal in server.execute("sh", "-c", script, "sh", "fsck").stderr

        assert len(set(made := secrets(project))) == 3
        for name in ("balancer", *SERVERS, "seaweedfs", "postgres"):
            project[name].stop()
            assert not any(secret in project[name].log for secret in made)

    with up_with_tls(CLUSTER) as project:
        balancer, _ = ready(project, "https")
        assert secrets(project) == made
        with using.client(balancer, token, "https") as client:
            assert_same(client.load("both"), state)
        using.save_load_and_watch(balancer, token, ("https", "grpcs"), 3)
        assert "DOWN" not in balancer.log


def test_the_balancer_follows_the_servers(up):
    with up(CLUSTER) as project:
        balancer, token = ready(project)
        first, second = (project[name] for name in SERVERS)
        first.stop(signal.SIGKILL)
        using.save_load_and_watch(balancer, token, ("http", "grpc"), 3)

        with using.upload_under_way(balancer, token, "late") as tensor:
            second.send(signal.SIGTERM)
            eventually(lambda: "event=stopping" in second.log)
        assert second.wait() == 0

        first.start()  # at another address
        ready(project)
        with using.client(balancer, token) as client:
            assert_same(client.load("late"), tensor)

        outages = balancer.log.count("server-1 is DOWN")
        project["postgres"].stop(signal.SIGINT)
        eventually(lambda: balancer.log.count("server-1 is DOWN") > outages, 60)
        assert readiness(balancer) == 503
        project["postgres"].start()
        ready(project)
        using.save_load_and_watch(balancer, token, ("http", "grpc"), 3)
