"""Metrics, the log and the probes."""

import json
import os
import re
import subprocess

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

import tensorhold
from tensorhold.frameworks.live import live_source
from tests.servers import COMMAND, eventually


def scrape(server, **options):
    families = text_string_to_metric_families(server.curl("/metrics", "-f", **options).stdout.decode())
    return {(it.name, *it.labels.values()): it.value for family in families for it in family.samples}


def test_a_commit_that_is_repeated_counts_once(start_server):
    server, state = start_server(), np.zeros(4)
    save = server.client().start_save("run")
    assert save.commit(live_source(state)) == save.commit(live_source(state))
    found = scrape(server)
    assert found["tensorhold_commits_total",] == 1
    assert found["tensorhold_committed_bytes_total",] == state.nbytes


def test_metrics_count_what_happened_and_name_no_name(start_server):
    server, state = start_server(), np.zeros(2_000_000, np.float32)
    server.client("http").save(state, "secret/a", place="cpu")
    last = server.client("grpc").save(np.array([np.nan]), "secret/b", step=1)
    assert server.curl("/v1/data/secret/a?format=raw").stdout == state.tobytes()
    for path in ("/v1/info/secret/c", "/secret", "/v1/calls/secret"):
        server.curl(path)
    server.curl("/v1/names", "-X", "PATCH")
    assert server.ask("/metrics", token="wrong")[0] == 401
    token = server.client().create_token("monitor", "").secret
    eventually(lambda: scrape(server)["tensorhold_versions", "unscanned"] == 0)
    found = scrape(server, token=token)
    expected = {
        ("tensorhold_ready",): 1,
        ("tensorhold_commits_total",): 2,
        ("tensorhold_committed_bytes_total",): state.nbytes + 8,
        ("tensorhold_version_bytes",): state.nbytes + 8,
        ("tensorhold_versions", "healthy"): 1,
        ("tensorhold_versions", "nan"): 1,
        ("tensorhold_open_uploads",): 0,
        ("tensorhold_last_commit_timestamp_seconds",): pytest.approx(last.created.timestamp(), abs=1e-3),
        ("tensorhold_requests_total", "put_small", "ok", "grpc"): 1,
        ("tensorhold_requests_total", "finish", "ok", "http"): 1,
        ("tensorhold_requests_total", "GET /v1/info/{name}", "no-version", "http"): 1,
        ("tensorhold_requests_total", "GET /v1/data/{name}", "ok", "http"): 1,
        ("tensorhold_requests_total", "other", "denied", "http"): 1,
    }
    assert {key: found.get(key) for key in expected} == expected
    for key in (("tensorhold_received_bytes_total",), ("tensorhold_read_bytes_total",)):
        assert found[key] == pytest.approx(state.nbytes, rel=0.01)
    assert found["tensorhold_device_used_bytes", "cpu"] >= state.nbytes
    assert min(found["tensorhold_disk_free_bytes",], found["process_resident_memory_bytes",]) > 0
    assert "secret" not in str(found)


@pytest.mark.one_machine
def test_each_request_has_an_id_in_its_answer_and_in_the_log(server, name):
    def sent(*options):
        head = server.curl(f"/v1/data/{name}", "-i", "-d", "[1]", *options).stdout.decode()
        return re.search(r"x-request-id: (\S+)", head)[1]

    ids = [sent(), sent(), sent("-H", "X-Request-Id: proxy-7"), sent("-H", 'X-Request-Id: a" b=c')]
    assert (len(set(ids)), ids[2], len(ids[3])) == (4, "proxy-7", 16)
    assert re.findall(rf"event=committed name={name} .*request_id=(\S+)", server.log) == ids
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel:
        with pytest.raises(grpc.RpcError) as denied:
            channel.unary_unary("/tensorhold.v1.Store/Delete")(b"")
        request_id = dict(denied.value.trailing_metadata())["x-request-id"]
    assert re.search(f"denied.*request_id={request_id}", server.log)


def test_a_client_s_text_stays_text_in_the_log(server):
    server.curl("/v1/info/%1b%5b2J%0alevel=error", token="wrong")
    assert "\x1b" not in server.log
    assert "\nlevel=error" not in server.log


def test_the_log_can_be_json(tmp_path):
    command = [COMMAND, "serve", "--data", tmp_path, "--http-port=0", "--grpc-port=0"]
    settings = {"TENSORHOLD_LOG_FORMAT": "json", "TENSORHOLD_LOG_LEVEL": "debug"}
    with subprocess.Popen(command, env=os.environ | settings, stderr=subprocess.PIPE) as process:
        try:
            tensorhold.Client(json.loads(process.stderr.readline())["url"]).save(1, "a")
        finally:
            process.terminate()
        lines = {line["event"]: line for line in map(json.loads, process.stderr)}
    assert lines["committed"]["request_id"] == lines["answered"]["request_id"]
    assert (lines["answered"]["operation"], lines["answered"]["outcome"]) == ("put_small", "ok")


def test_both_ports_tell_when_storage_goes_and_comes_back(start_server):
    server, request = start_server(), health_pb2.HealthCheckRequest(service="tensorhold.v1.Store")
    states = health_pb2.HealthCheckResponse
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel:
        health = health_pb2_grpc.HealthStub(channel)
        changes = health.Watch(request, timeout=60)
        assert next(changes).status == states.SERVING
        (server.data / "packs").rename(server.data / "away")
        assert next(changes).status == states.NOT_SERVING
        assert (server.ask("/readyz")[0], server.ask("/healthz")[0]) == (503, 200)
        assert scrape(server)["tensorhold_ready",] == 0
        (server.data / "away").rename(server.data / "packs")
        assert (health.Check(request).status, server.ask("/readyz")[0]) == (states.SERVING, 200)
