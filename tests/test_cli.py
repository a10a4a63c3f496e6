"""The commands that list, show and manage, their help and their errors."""

import json
import os
import re
import socket
import subprocess
import sys

import numpy as np
import pytest
import typer.main

import tensorhold
from tensorhold.cli import application
from tests.servers import COMMAND, eventually
from tests.terminals import on_terminal

STATE = {"model": {"w": np.arange(6, dtype="float32").reshape(2, 3), "b": np.ones(500)}, "epoch": 3}


def rows(text):
    return [re.split(r" {2,}", line.strip()) for line in text.splitlines()]


def save_steps(client, name, *steps):
    for step in steps:
        client.save(STATE, name, step=step, metrics={"loss": 1 / step})


def steps_of(client, name):
    return [version.step for version in client.versions(name)]


def test_ls_lists_names_and_versions(cli, client, name):
    save_steps(client, f"{name}/a", 1, 2)
    client.save(1, f"{name}/b")
    heads, first, second = rows(cli("ls", f"{name}/").out)
    assert heads == ["NAME", "VERSIONS", "LATEST", "STEP", "SIZE", "SAVED"]
    assert (first[:5], second[:4]) == ([f"{name}/a", "2", "2", "2", "4.0 kB"], [f"{name}/b", "1", "1", "0 B"])
    assert [it["versions"] for it in cli("ls", f"th://{name}/", "--json").json] == [2, 1]
    assert [row[-1] for row in rows(cli("ls", f"th://{name}/a").out)] == ["METRICS", "loss=1", "loss=0.5"]
    assert [it["step"] for it in cli("ls", f"{name}/a", "--json").json] == [1, 2]
    assert cli("ls", f"{name}/none", "--prefix", "--json").json == []


def test_show_gives_the_tree_or_a_tensor_of_a_name_or_a_file(cli, client, name):
    client.save(STATE, name)
    tensorhold.save(STATE, "state.pdparams")
    for where in (name, f"th://{name}", "state.pdparams"):
        assert rows(cli("show", where).out.partition("\n\n")[2]) == [
            ["KEY", "DTYPE", "SHAPE", "SIZE", "DETAIL"],
            ["model/", "4.0 kB", "2 tensors"],
            ["w", "float32", "[2, 3]", "24 B"],
            ["b", "float64", "[500]", "4.0 kB"],
            ["epoch", "= 3"],
        ]
        assert "float32" not in cli("show", where, "--depth", 1).out
        assert "[[3., 4., 5.]]" in cli("show", where, "model/w", "--slice", "1:").out
        found = cli("show", where, "--json").json
        assert [(it["key"], it["shape"]) for it in found["tensors"]] == [
            ("model/w", [2, 3]),
            ("model/b", [500]),
        ]
        assert found["values"] == {"epoch": "3"}
    assert "did you mean 'model/w'" in cli("show", name, "model/ww", code=3).err
    assert (
        "no file 'absent.safetensors', and nothing is stored" in cli("show", "absent.safetensors", code=3).err
    )
    os.mkdir("folder")
    assert "write ./folder" in cli("show", "folder", code=3).err


def test_names_and_keys_are_only_text(cli, client, name):
    name += "/[bold]x"
    client.save({"[red]\x1b[2J\n\x9b\u202e": np.ones(1), "note": "\x1b]0;title\x07"}, name)
    assert name in cli("ls", name[:-1]).out
    shown = cli("show", name).out
    assert r"[red]\x1b[2J\n\x9b\u202e" in shown
    others = cli("show", name, "--json").out + cli("show", name, "note").out
    others += cli("pull", name, "x.npy", code=2).err + cli("show", "./\x1b[2J", code=3).err
    assert (shown + others).replace("\n", "").isprintable()


def test_rm_deletes_only_what_it_is_sure_of(cli, client, name):
    save_steps(client, name, 1, 2, 3, 4)
    assert "pass --yes" in cli("rm", name, code=2).err
    assert cli("rm", name, "--dry-run").out == f"Would delete 4 versions of {name} (1, 2, 3, 4)\n"
    cli("rm", name, "--step", 1, "--step", 9, "--yes", code=3)
    cli("rm", "", "--prefix", "--yes", code=2)
    assert steps_of(client, name) == [1, 2, 3, 4]
    assert cli("rm", name, "--step", 2).out == f"Deleted {name} version 2 (step 2)\n"
    client.keep(name, tensorhold.Keep(last=5))
    assert [it["version"] for it in cli("rm", f"th://{name}", "--yes", "--json").json] == [1, 3, 4]
    assert (name in client.names(name), client.keep(name)) == (False, None)


def test_rm_asks_on_a_terminal(server, client, name):
    for below in "ab":
        client.save(1, f"{name}/{below}")
    for answer, expected, left in (("\n", 1, 2), ("y\n", 0, 0)):
        code, shown = on_terminal([COMMAND, "rm", f"{name}/", "--prefix"], server.environment, answer)
        assert "Delete these 2 versions for good? [y/N]" in shown
        assert (code, len(client.names(f"{name}/"))) == (expected, left)


def test_keep_shows_sets_and_clears(cli, client, name):
    save_steps(client, name, 1, 2, 3)
    assert "no rule" in cli("keep", name).out
    cli("keep", name, "--last", 1, "--best", "loss:max")
    eventually(lambda: steps_of(client, name) == [1, 3])
    assert cli("keep", name).out == f"{name} keeps --last 1 --best loss:max:1\n"
    assert cli("keep", name, "--json").json == {"last": 1, "best": ["loss", "max", 1]}
    for bad in (["--best", "loss"], ["--last", 0], ["--last", 1, "--clear"]):
        cli("keep", name, *bad, code=2)
    assert cli("keep", name, "--clear", "--json").json is client.keep(name) is None
    cli("keep", f"{name}x", code=3)


def test_place_and_devices(cli, client, name):
    client.save(STATE, name)
    assert cli("place", f"th://{name}", "cpu").out == f"{name} version 1 is on cpu\n"
    eventually(lambda: cli("devices", "--json").json[0]["used"] >= 4024)  # a cluster's others follow
    assert rows(cli("devices").out)[1][0] == client.info(name).place == "cpu"
    cli("place", name, "tape", code=2)
    assert cli("place", name, "disk", "--json").json["place"] == "disk"


def test_watch_tells_old_and_new_commits(cli, server, client, name):
    save_steps(client, f"{name}/a", 1, 2)
    told = cli("watch", f"{name}/", "--after", 0, "--timeout", 0, "--json").out
    assert [json.loads(line)["step"] for line in told.splitlines()] == [1, 2]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [COMMAND, "watch", f"{name}/a", "--count", "1", "--timeout", "60"]
    with subprocess.Popen(command, env=server.environment, **pipes) as watcher:
        assert watcher.stderr.readline().startswith("Watching")
        save_steps(client, f"{name}/a", 4)
        assert watcher.stdout.read().endswith("version 3 (step 4): 2 tensors, 4.0 kB, loss=0.25\n")
    assert watcher.returncode == 0


def test_token_show_gives_what_the_client_would_send(cli, server, start_server, monkeypatch):
    assert cli("token", "show").out == f"{server.token}\n"
    monkeypatch.delenv("TENSORHOLD_TOKEN")
    own = start_server(token=None)
    assert cli("token", "show", "--url", own.url).out.strip() == (own.data / "token").read_text().strip()
    assert cli("token", "show", code=4).out == ""


def test_errors_are_one_line_that_says_what_to_do(cli, client, monkeypatch):
    client.save(1, "spelling/llama")
    errors = {"did you mean 'spelling/llama'": cli("show", "spelling/lama", code=3).err}
    monkeypatch.setenv("TENSORHOLD_TOKEN", "another")
    errors["set TENSORHOLD_TOKEN"] = cli("ls", code=4).err
    monkeypatch.setattr("tensorhold.client.base._FIRST_CONTACT_SECONDS", 0.01)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        errors["tensorhold serve"] = cli("--url", url, "ls", code=5).err
    for advice, error in errors.items():
        assert advice in error
        assert re.fullmatch(r"tensorhold: .*\n", error)


def commands(group=None, path=()):
    group = group or typer.main.get_command(application(""))
    yield path
    for name, command in getattr(group, "commands", {}).items():
        yield from commands(command, (*path, name))


@pytest.mark.parametrize("path", list(commands()), ids=" ".join)
def test_every_help_has_an_example(cli, path):
    assert " ".join(["tensorhold", *path]) in cli(*path, "--help").out.partition("Examples:")[2]


def test_help_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", COMMAND, "pull", "--help"]
    imported = set(re.findall(r"\| +(\w+)", subprocess.run(command, capture_output=True, text=True).stderr))
    assert "typer" in imported
    assert not imported & {"numpy", "rich", "fastapi", "pydantic", "sqlalchemy", "grpc"}


def test_the_shell_completes_stored_names(server, client):
    client.save(1, "completed/run")
    asked = {
        "_TENSORHOLD_COMPLETE": "complete_bash",
        "COMP_WORDS": "tensorhold pull compl",
        "COMP_CWORD": "2",
    }
    assert subprocess.check_output(COMMAND, env=server.environment | asked, text=True) == "completed/run\n"


def test_a_closed_pipe_is_no_error_message(server, client, name):
    client.save(STATE, name)
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run(
        [COMMAND, "show", name], env=server.environment, stdout=writing, stderr=subprocess.PIPE
    )
    os.close(writing)
    assert done.stderr == b""
