"""What the compose files promise. `make test-containers` runs them."""

import re

import pytest

from tensorhold_server import serving
from tests.composing import CLUSTER, GPU, ROOT, SINGLE, read, with_tls

SERVERS = {SINGLE: {"tensorhold"}, GPU: {"tensorhold"}, CLUSTER: {"server-1", "server-2"}}
ELSEWHERE = {"address": "192.0.2.7", "tls_folder": "/etc/tensorhold"}
each_set_up = pytest.mark.parametrize("files", SERVERS, ids=["single", "gpu", "cluster"])


def published(services):
    return {
        (name, port["host_ip"], port["published"], port["target"])
        for name, service in services.items()
        for port in service.get("ports", [])
    }


def both_ports(files, address, http=7470, grpc=7471):
    name = "balancer" if files == CLUSTER else "tensorhold"
    return {(name, address, str(http), 7470), (name, address, str(grpc), 7471)}


@each_set_up
def test_it_starts_its_own_servers_and_publishes_them_on_loopback(files):
    services = read(files, **ELSEWHERE)["services"]
    others = {"secrets", "synchronous", "postgres", "seaweedfs", "balancer"} if files == CLUSTER else set()
    assert set(services) == SERVERS[files] | others
    assert published(services) == both_ports(files, "127.0.0.1")
    assert published(read(files, http_port=1, grpc_port=2)["services"]) == both_ports(
        files, "127.0.0.1", 1, 2
    )


@each_set_up
def test_other_hosts_are_admitted_only_with_tls(files):
    services = read(with_tls(files), **ELSEWHERE)["services"]
    assert published(services) == both_ports(files, "127.0.0.1") | both_ports(files, "192.0.2.7")
    for name in SERVERS[files]:
        assert services[name]["environment"]["TENSORHOLD_INSECURE"] == "0"
        assert services[name]["environment"]["TENSORHOLD_TLS_CERT"] == "/tls/server.pem"
    for given, missing in [("address", "TENSORHOLD_TLS_FOLDER"), ("tls_folder", "TENSORHOLD_ADDRESS")]:
        with pytest.raises(ValueError, match=missing):
            read(with_tls(files), **{given: ELSEWHERE[given]})


@each_set_up
def test_every_service_is_confined_pinned_and_without_a_password(files):
    for name, service in read(files)["services"].items():
        assert (service["read_only"], service["cap_drop"]) == (True, ["ALL"])
        assert int(service["stop_grace_period"].removesuffix("s")) > 2 * serving._DRAIN_SECONDS
        assert service.get("cap_add") == (["SETUID"] if name == "synchronous" else None)
        if name in ("secrets", "synchronous"):
            assert service["network_mode"] == "none"
        elif "build" in service:
            assert "user" not in service
            assert service["pull_policy"] == "build"
        else:
            assert service["user"] in ("postgres", "seaweed", "haproxy")
            assert re.search(r":\d+\.\d+", service["image"])
        for variable, value in service.get("environment", {}).items():
            assert not re.search("(PASSWORD|TOKEN|SECRET.*)$", variable)
            assert "://" not in (value or "") or not re.search(":[^/]*@", value)
        for volume in service["volumes"]:
            assert volume["type"] == "volume" or (volume["read_only"] and (ROOT / volume["source"]).is_file())


def test_data_is_on_named_volumes_and_the_cluster_has_its_own():
    def volumes(files):
        return {volume["name"] for volume in read(files)["volumes"].values()}

    assert volumes(SINGLE) == volumes(GPU)
    assert all(name.startswith("tensorhold-cluster_") for name in volumes(CLUSTER))
    for files, name, folder in [
        (SINGLE, "tensorhold", "/data"),
        (CLUSTER, "seaweedfs", "/data"),
        (CLUSTER, "postgres", "/var/lib/postgresql/data"),
    ]:
        mounts = read(files)["services"][name]["volumes"]
        assert folder in [it["target"] for it in mounts if it["type"] == "volume" and it["source"]]


@pytest.mark.parametrize(("variables", "cuda"), [({}, "13"), ({"cuda": 12}, "12")])
def test_the_gpu_set_up_builds_the_cuda_image_and_asks_for_the_gpus(variables, cuda):
    service = read(GPU, **variables)["services"]["tensorhold"]
    assert (service["build"]["target"], service["build"]["args"]) == ("cuda", {"CUDA": cuda})
    assert f"cupy-cuda{cuda}x==" in (ROOT / f"requirements/image-cuda{cuda}.txt").read_text()
    (devices,) = service["deploy"]["resources"]["reservations"]["devices"]
    assert (devices["driver"], devices["capabilities"]) == ("nvidia", ["gpu"])
