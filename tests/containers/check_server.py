"""The images, run as docker-compose.yml and its overlays say."""

import re
import signal
import stat
from pathlib import Path

import pytest
from packaging.utils import canonicalize_name

import tensorhold
from tests.checks import assert_same, noise
from tests.composing import GPU, ROOT, SINGLE
from tests.containers import images, using
from tests.servers import eventually

LIST_PACKAGES = (
    "import importlib.metadata as m; print(*(f'{d.name}=={d.version}' for d in m.distributions()))"
)


def ready(project):
    """The server, and its token as docs/containers.md gets it."""
    (server := project["tensorhold"]).wait_until()
    return server, server.execute("cat", "/data/token").stdout.strip()


def assert_is_pinned(server, *files):
    def pins(text):
        return {(canonicalize_name(name), number) for name, number in re.findall(r"(\S+)==([^\s;]+)", text)}

    installed = pins(server.execute("python", "-c", LIST_PACKAGES).stdout)
    pinned = pins("".join((ROOT / "requirements" / file).read_text() for file in files))
    assert {name for name, _ in installed - pinned} == {"tensorhold"}


def test_a_confined_server_serves_and_keeps_its_data_and_token(up):
    with up(SINGLE) as project:
        server, token = ready(project)
        for pid in server.processes():
            status = Path(f"/proc/{pid}/status").read_text()
            assert re.search(r"Uid:(\t10001){4}\n", status)
            assert re.search(r"CapEff:\t0+\n", status)
        assert "Read-only file system" in server.execute("touch", "/var/tmp/file").stderr
        assert stat.S_IMODE((project.volumes / "data/token").stat().st_mode) == 0o600
        assert token not in server.log
        assert_is_pinned(server, "constraints.txt", "image.txt")

        state = using.save_load_and_watch(server, token, ("http", "grpc"), 80)
        assert "both" in server.execute("tensorhold", "ls").stdout
        with using.client(server, "another") as stranger, pytest.raises(tensorhold.DeniedError):
            stranger.load("both")
        with using.client(server, token) as client:
            client.save(state, "placed", place="cpu")
            assert_same(client.load("placed"), state)
        server.stop(signal.SIGKILL)
        assert server.check_health().returncode == 1

    with up(SINGLE) as project:
        server, _ = ready(project)
        with using.client(server, token) as client:
            assert_same(client.load("both"), state)
        assert server.stop() == 0
        assert "Every version is intact" in server.execute("tensorhold", "fsck").stdout


@pytest.mark.parametrize("files", [SINGLE, GPU], ids=["cpu", "cuda"])
def test_the_image_has_its_python_with_bytecode_and_without_pip(up, files):
    with up(files) as project:
        server = project["tensorhold"]
        assert server.execute("python", "--version").stdout.split() == ["Python", images.PYTHON]
        found = server.execute("find", "/usr", "/opt", "-regex", r".*/pip[0-9.]*\(-.*\)?")
        assert (found.returncode, found.stdout) == (0, "")
        imports = server.execute("python", "-v", "-c", "import tensorhold_server.serving")
        assert imports.returncode == 0
        sources = re.findall(r"# code object from '?([^'\n]+)", imports.stderr)
        assert {Path(it).suffix for it in sources} == {".pyc"}


def test_the_page_and_the_api_docs_are_served_with_their_files(up):
    web = ROOT / "server/tensorhold_server/web"
    types = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
    with up(SINGLE) as project, using.link(ready(project)[0]) as link:

        def get(path, content_type):
            link.request("GET", path)
            answer = link.getresponse()
            assert (answer.status, answer.headers.get_content_type()) == (200, content_type), path
            return answer.read()

        assets = {f"assets/{path.relative_to(web)}" for path in web.rglob("*") if path.suffix in types}
        for path, file in [("/", "index.html"), ("/docs", "docs.html")]:
            page = get(path, "text/html")
            assert page == (web / file).read_bytes()
            assets.update(re.findall(r'"(assets/[^"]+)"', page.decode()))
        assert "assets/vendor/swagger-ui-bundle.js" in assets
        for asset in assets:
            assert get(f"/{asset}", types[Path(asset).suffix])


def test_sigterm_lets_an_upload_end(up):
    with up(SINGLE) as project:
        server, token = ready(project)
        with using.upload_under_way(server, token, "late") as tensor:
            server.send(signal.SIGTERM)
            eventually(lambda: "event=stopping" in server.log)
        assert server.wait() == 0
        server.start()
        server.wait_until()
        with using.client(server, token) as client:
            assert_same(client.load("late"), tensor)


def test_a_server_that_takes_no_saves_is_unhealthy(up):
    with up(SINGLE) as project:
        server, token = ready(project)
        with using.client(server, token) as client:
            client.save(noise(1), "w")
        server.stop()
        for file in project.volumes.glob("data/catalog.db*"):
            file.unlink()
        server.start()
        eventually(lambda: "event=serving" in server.log, 120)
        health = server.check_health()
        assert health.returncode == 1
        assert '"status":503' in health.stderr


def test_the_image_by_itself_refuses_to_serve_without_tls(up):
    with up(SINGLE) as project:
        refused = project["tensorhold"].execute("env", "-u", "TENSORHOLD_INSECURE", "tensorhold", "serve")
        assert refused.returncode
        assert "--tls-cert" in refused.stderr


def test_tls(up_with_tls):
    with up_with_tls(SINGLE) as project:
        using.save_load_and_watch(*ready(project), ("https", "grpcs"), 3)


def test_the_cuda_image_has_cupy_and_serves_without_a_driver(up):
    with up(GPU) as project:
        server, token = ready(project)
        assert_is_pinned(server, "constraints.txt", "image.txt", "image-cuda13.txt")
        using.save_load_and_watch(server, token, ("http", "grpc"), 3)
        with (
            using.client(server, token) as client,
            pytest.raises(tensorhold.Error, match="driver is missing"),
        ):
            client.save(noise(1), "w", place="cuda")
