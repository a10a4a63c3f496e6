"""The routes behind the web page, and its files."""

import copy
import re
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pytest

from tensorhold.model.versions import Draft
from tensorhold_server import invitation
from tests.servers import eventually

ROOT = Path(__file__).parents[1]
WEB = ROOT / "server/tensorhold_server/web"


@pytest.fixture
def get(server):
    def ask(path):
        status, document = server.ask(f"/v1/{path}")
        assert status == 200, document
        return document

    return ask


def test_a_search_is_literal_paged_and_blind_to_case(server, client, name, get):
    for end in ("Big_run", "bigXrun", "100%", "small"):
        client.save(np.ones(4), f"{name}/{end}", step=1)
    client.save(np.full(4, np.nan), f"{name}/small", step=2)

    def found(query):
        return [it["name"].rpartition("/")[2] for it in get(f"search?prefix={name}/&{query}")["names"]]

    assert found("contains=BIG") == ["Big_run", "bigXrun"]
    assert found("contains=g_r") == ["Big_run"]
    assert found("contains=%25") == ["100%"]
    assert found(f"after={quote(get(f'search?prefix={name}/&limit=3')['next'])}") == ["small"]
    eventually(lambda: client.info(f"{name}/small").health == "nan")
    (small,) = get(f"search?prefix={name}/small")["names"]
    assert (small["versions"], small["nbytes"], small["with_nan"], small["latest"]["step"]) == (2, 64, 1, 2)
    assert [server.ask(f"/v1/search?{bad}")[0] for bad in ("contains=%00", "limit=0")] == [400, 400]


def test_a_tree_is_listed_a_container_and_a_page_at_a_time(server, client, name, get):
    model = {f"w{at}": np.full((2, 2), np.nan if at == 3 else at, "f4") for at in range(5)}
    for step in range(3):
        client.save({"model": model, "a/b": [], "epoch": 7}, name, step=step)
    eventually(lambda: client.info(name).health == "nan")
    client.delete(name, version=2)
    top = eventually(lambda: (page := get(f"tree/{name}?stats=true"))["measuring"] is None and page)
    assert top["entries"] == [
        {"key": "model", "nbytes": 80, "children": 5, "tensors": 5, "with_nan": 1},
        {"key": "a~1b", "value": "[]"},
        {"key": "epoch", "value": "7"},
    ]
    assert (top["older"], top["newer"], get(f"tree/{name}?version=1")["newer"]) == (1, None, 3)
    page = get(f"tree/{name}?key=model&after=2&limit=2&stats=true")
    assert (page["total"], page["next"]) == (5, 4)
    assert [(it["key"], it["stats"]["norm"], it["stats"]["nans"]) for it in page["entries"]] == [
        ("model/w2", 4, 0),
        ("model/w3", None, 4),
    ]
    assert [it["key"] for it in get(f"tree/{name}?contains=L/W4")["entries"]] == ["model/w4"]
    assert get(f"tree/{name}?key=model/w1")["node"]["shape"] == [2, 2]
    assert [server.ask(f"/v1/tree/{name}?{bad}")[0] for bad in ("key=modle", "after=-1")] == [404, 400]


def test_uploads_name_the_ranks_that_they_await(client, name, get):
    def save(rank):
        return client.save({"w": np.ones(3)}, name, step=9, rank=rank, world_size=6, timeout=60)

    def awaited():
        return [it["ranks"]["awaited"] for it in get(f"uploads?prefix={name}")["uploads"]]

    with ThreadPoolExecutor(6) as pool:
        saves = [pool.submit(save, rank) for rank in (0, 2)]
        eventually(lambda: awaited() == [[[1, 1], [3, 5]]])
        saves += [pool.submit(save, rank) for rank in (1, 3, 4, 5)]
        assert {it.result().version for it in saves} == {1}
    assert awaited() == []

    upload = client._service().begin(Draft(name, 10, nbytes=5000))
    lone = {"name": name, "what": "a save of step 10", "nbytes": 5000, "packs": 0, "ranks": None}
    assert get(f"uploads?prefix={name}") == {"uploads": [lone]}
    client._service().abort(upload)


def test_a_scoped_token_sees_only_its_own(server, client, name):
    uploads = []
    for end in ("a", "a/x", "ab"):
        client.save(1, f"{name}/{end}")
        uploads.append(client._service().begin(Draft(f"{name}/{end}")))
    scoped = copy.copy(server)
    scoped.token = client.create_token("read", f"{name}/a").secret
    for route, field in (("search", "names"), ("uploads", "uploads")):
        assert [it["name"] for it in scoped.ask(f"/v1/{route}")[1][field]] == [f"{name}/a", f"{name}/a/x"]
    paths = [f"tree/{name}/a", f"tree/{name}/ab", "storage"]
    assert [scoped.ask(f"/v1/{path}")[0] for path in paths] == [200, 403, 403]
    for upload in uploads:
        client._service().abort(upload)


def test_storage_counts_shared_bytes_once_on_the_disk(start_server):
    server = start_server()
    for step in range(2):
        server.client().save(np.ones(1 << 19), "same", step=step)
    _, use = server.ask("/v1/storage")
    assert (use["versions"], use["nbytes"]) == (2, 8 << 20)
    assert use["disk"]["stored"] == sum(path.stat().st_size for path in server.files("packs", "manifests"))
    assert use["disk"]["stored"] < 5 << 20
    assert 0 < use["disk"]["free"] < use["disk"]["total"]


def test_the_pages_files_are_public_and_nothing_beside_them_is(server):
    def head(path, *options):
        command = ["curl", "-sSI", "--path-as-is", *options, f"{server.url}{path}"]
        return subprocess.check_output(command, text=True)

    for path in ("/", "/docs", "/assets/main.js", "/assets/vendor/swagger-ui-bundle.js"):
        assert " 200 " in (answer := head(path))
        assert "content-security-policy: default-src 'none'; script-src 'self'; " in answer
        assert "unsafe" not in answer
    assert " 304 " in head(path, "-H", f"If-None-Match: {re.search('etag: (.*)', answer)[1]}")
    for path in ("/assets/../settings.py", "/assets/", "/v1/search", "/v1/uploads", "/v1/storage"):
        assert " 401 " in head(path)


@pytest.mark.one_machine
def test_a_log_tells_the_way_in_without_the_token(server):
    assert f"page={server.url}/ token_in=TENSORHOLD_ADMIN_TOKEN" in server.log
    assert server.token not in server.log


def test_a_terminal_gets_a_link_that_logs_in(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    invitation.invite("http://0.0.0.0:7470", "a+b &c", "a file")
    assert capsys.readouterr().err.strip() == "Open the web page: http://127.0.0.1:7470/#token=a%2Bb%20%26c"


def test_the_wheel_holds_every_file_of_the_page(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        held = {name.partition("/web/")[2] for name in wheel.namelist() if "/web/" in name}
    assert held == {str(path.relative_to(WEB)) for path in WEB.rglob("*") if path.is_file()}
    assert {"index.html", "docs.html", "vendor/uplot-LICENSE.txt"} < held
