"""Statistics and diffs by curl and on the command line."""

import json
import math
import sys

import msgspec
import numpy as np
import pytest

from tests.figures import assert_change
from tests.test_stats import HUGE, normal

ODD_KEY = "[bold]\x1b[2J"
OLD = {"zero": np.zeros(2), "w": np.array([[3.0, 4.0]]), "bad": np.ones(2), "lr": 0.1, "gone": np.ones(1)}
NEW = {
    "zero": np.ones(2),
    "w": np.array([[3.0, 4.5]]),
    "bad": np.array([np.nan, 1]),
    "lr": 0.2,
    "huge": np.full(4, HUGE),
    ODD_KEY: np.array([2**63 - 1]),
}


@pytest.fixture
def run(client, name):
    client.save(OLD, name, step=1)
    client.save(NEW, name, step=2, metrics={"loss": math.nan})
    return name


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def plain(structs):
    return json.loads(json.dumps(msgspec.to_builtins(structs)), parse_constant=str)


def pages(server, path, field):
    found, after = [], 0
    while after is not None:
        page = strict(server.curl(f"{path}&after={after}", "-f", check=True).stdout)
        found.append(page[field])
        after = page["next"]
    return found


def test_rest_gives_what_python_does_in_pages_of_valid_json(server, client, run):
    stats = plain(client.stats(run, bins=3))
    assert pages(server, f"/v1/stats/{run}?bins=3&limit=3", "tensors") == [stats[:3], stats[3:]]
    assert (stats[3]["norm"], stats[4]["max"]) == ("Infinity", 2**63 - 1)
    changes = plain(client.diff(run).changes)
    assert pages(server, f"/v1/diff/{run}?limit=4", "changes") == [changes[:4], changes[4:]]
    assert [(it["key"], it["relative"]) for it in changes[:3]] == [
        ("bad", 0),
        ("zero", "Infinity"),
        ("w", 0.1),
    ]
    assert pages(server, f"/v1/history/{run}?key=w&limit=1", "points") == [
        [it] for it in plain(client.history(run, "w"))
    ]
    assert server.ask(f"/v1/heat-map/{run}?key=w&step=1")[1]["mean"] == [[3, 4]]


@pytest.mark.parametrize(
    ("route", "query", "keys"),
    [
        ("stats", "nan=true", ["bad"]),
        ("stats", "version=1&contains=O", ["zero", "gone"]),
        ("stats", "key=z*", ["zero"]),
        ("diff", "order=tree&contains=e", ["zero", "huge", "gone"]),
        ("diff", "old_step=2&step=2&unchanged=true&key=w", ["w"]),
        ("diff", "old_version=2", []),
    ],
)
def test_rest_chooses(server, run, route, query, keys):
    page = server.ask(f"/v1/{route}/{run}?{query}")[1]
    assert [it["key"] for it in page["tensors" if route == "stats" else "changes"]] == keys
    assert page["total"] == len(keys)


def test_rest_compares_two_names(server, client, run):
    client.save(NEW, other := f"{run}/base")
    page = server.ask(f"/v1/diff/{run}?old={other}")[1]
    assert (page["old"]["name"], page["new"]["name"], page["counts"]["unchanged"]) == (other, run, len(NEW))


@pytest.mark.parametrize(
    ("path", "status", "cause"),
    [
        ("stats/{}?bins=9999", 400, "bins must be from 0 to 4,096"),
        ("stats/{}?limit=0", 400, "limit must be"),
        ("stats/{}?healthy=true", 400, "not a parameter"),
        ("stats/{}?key=nope", 404, "no key matches"),
        ("stats/{}/not", 404, "/not"),
        ("diff/{}?order=size", 400, "'order' is wrong"),
        ("diff/{}?version=1", 404, "no version before"),
        ("diff/{}?old=", 400, "name"),
        ("diff/{}?wait=nan", 400, "'wait' is wrong"),
        ("history/{}?after=-1", 400, "after must be"),
        ("heat-map/{}", 400, "is not a tensor"),
        ("heat-map/{}?key=w&cells=257", 400, "cells must be"),
    ],
)
def test_rest_refuses(server, run, path, status, cause):
    found, problem = server.ask(f"/v1/{path.format(run)}")
    assert (found, cause in problem["detail"]) == (status, True), problem


@pytest.mark.parametrize("route", ["stats", "diff", "history", "heat-map"])
def test_each_route_is_described_and_needs_the_token(server, run, route, monkeypatch):
    assert f"/v1/{route}/{{name}}" in server.ask("/openapi.json")[1]["paths"]
    monkeypatch.setattr(server, "token", "wrong")
    assert server.ask(f"/v1/{route}/{run}")[0] == 401


def test_show_prints_statistics(cli, client, run):
    lines = [line.split() for line in cli("show", run, "--stats").out.splitlines()]
    assert lines[2] == ["KEY", "DTYPE", "SHAPE", "MIN", "MAX", "MEAN", "STD", "NORM", "ZEROS", "NAN", "INF"]
    assert lines[4] == ["w", "float64", "[1,", "2]", "3", "4.5", "3.75", "0.75", "5.408", "0", "0", "0"]
    assert lines[-1][0] == r"[bold]\x1b[2J"
    document = strict(cli("show", run, "--stats", "--json").data)
    assert (document["step"], document["tensors"]) == (2, plain(client.stats(run)))
    assert [it["key"] for it in cli("show", run, "--nan", "--json").json["tensors"]] == ["bad"]
    assert cli("show", run, "--stats", "--healthy", "--json").json["step"] == 1
    assert "No such tensor has NaN" in cli("show", run, "--nan", "--step", 1).err
    bars = [line.split() for line in cli("show", run, "w", "--bins", 3).out.splitlines()[-3:]]
    assert bars == [["3", "3.5", "1", "#" * 50], ["3.5", "4", "0"], ["4", "4.5", "1", "#" * 50]]


def test_show_refuses_what_statistics_cannot_do(cli, run):
    assert "push the file" in cli("show", "./w.npy", "--stats", code=2).err
    assert "--slice" in cli("show", run, "--stats", "--slice", "0", code=2).err
    assert "no key matches" in cli("show", run, "nope", "--stats", code=3).err


def test_diff_prints_the_largest_change_first(cli, client, run):
    title, _, *rows = cli("diff", run).out.splitlines()
    assert (
        title == f"From {run} version 1 (step 1) to {run} version 2 (step 2): 4 changed, 2 added, 1 removed"
    )
    assert [" ".join(row.split()) for row in rows] == [
        "KEY STATUS RELATIVE LARGEST DIFFERING NONFINITE DETAIL",
        "bad changed 0 0 1 1 float64 [2]",
        "zero changed inf 1 2 float64 [2]",
        "w changed 0.1 0.5 1 float64 [1, 2]",
        "lr changed 0.1 -> 0.2",
        "huge added float64 [4]",
        r"[bold]\x1b[2J added int64 [1]",
        "gone removed float64 [1]",
    ]
    assert strict(cli("diff", run, "--json").data)["changes"] == plain(client.diff(run).changes)
    options = ["--old-step", 2, "--version", 1, "--only", "w", "--only", "zero", "--order", "tree", "--json"]
    assert [it["relative"] for it in cli("diff", run, run, *options).json["changes"]] == pytest.approx(
        [1, 0.5 / math.hypot(3, 4.5)]
    )
    assert "no version before" in cli("diff", run, "--step", 1, code=3).err
    cli("diff", run, "--order", "size", code=2)


def test_work_of_many_turns(start_server):
    hurried = """if True:
        import runpy, sys
        from tensorhold_server.store.inspection import folding, turns
        turns.TURN_SECONDS, folding._WINDOW_BYTES = 0, 1024
        runpy.run_path(sys.argv.pop(1), run_name="__main__")"""
    server = start_server(prefix=[sys.executable, "-c", hurried])
    arrays = [normal(1024, seed=seed) for seed in range(4)]
    with server.client() as client:
        for step, array in enumerate(arrays):
            client.save(array, "run", step=step)
        assert_change(*client.diff("run", step=1).changes, *arrays[:2])
        answers = [server.ask("/v1/diff/run?wait=0") for _ in range(4)]
        assert [(status, it.get("done")) for status, it in answers] == [
            (202, 0.25),
            (202, 0.5),
            (202, 0.75),
            (200, None),
        ]
        assert [it["step"] for it in answers[0][1]["versions"]] == [2, 3]
        assert server.ask("/v1/stats/run?bins=5")[1]["tensors"] == plain(client.stats("run", bins=5))
        assert server.ask("/v1/history/run")[1] == {"points": plain(client.history("run")), "next": None}
        assert server.ask("/v1/history/run?wait=0")[1]["next"] == 1
        assert server.ask("/v1/history/run?limit=3")[1]["next"] == 3
