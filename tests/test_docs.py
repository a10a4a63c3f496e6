"""The manual: its snippets run, in each page's order, against a real server, and its links lead somewhere."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from sybil import Sybil
from sybil.parsers.markdown import CodeBlockParser, PythonCodeBlockParser

from tests.servers import COMMAND, Server

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NEED_MORE = ("gpu.md", "containers.md")  # a GPU; an engine and sudo
WITH_SNIPPETS = [
    it for it in PAGES if re.search("```(python|sh)", it.read_text()) and it.name not in NEED_MORE
]
TORCH = """
import os, torch, tensorhold
model = torch.nn.ModuleDict({"h": torch.nn.Sequential(torch.nn.Linear(4, 2))})
opt = torch.optim.AdamW(model.parameters())
"""
DENSE = (
    'import numpy, tensorhold; tensorhold.save_dense_tensor(numpy.ones((2, 3), "float32"), "w.pdtensor")\n'
)
WEIGHTS = """
tensorhold.save({"wte.weight": numpy.ones((8, 4), "float32")}, "model.safetensors")
tensorhold.save({"model": tensorhold.load("model.safetensors")}, "th://run7", step=1000)
numpy.ones(6, "float32").tofile("w.bin")
"""
# What a page takes for granted that its reader has.
GIVEN = {
    "README.md": TORCH,
    "distributed.md": TORCH,
    "files.md": TORCH
    + """
tensorhold.save(model.state_dict(), "models/llama/model.safetensors")
torch.save(model.state_dict(), "old.pt")
""",
    "paddle.md": """
import paddle, tensorhold
model, tensor = paddle.nn.Linear(4, 2), paddle.ones([2])
optimizer = paddle.optimizer.Adam(parameters=model.parameters())
""",
    "grpc.md": DENSE
    + """
import grpc, os, subprocess, sys
options = [f"-I{ROOT}/protos/tensorhold/v1", "--python_out=.", "--grpc_python_out=.", "store.proto"]
subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *options], check=True)
sys.path.insert(0, os.getcwd())
import store_pb2, store_pb2_grpc
TOKEN = os.environ["TOKEN"]
""",
    "http.md": DENSE + WEIGHTS,
    "cli.md": DENSE + WEIGHTS,
    "inspecting.md": """
import numpy, tensorhold
for name, step in (("run7", 3000), ("run7", 4000), ("llama/base", 1), ("llama/tuned", 2)):
    tensorhold.save({"model": {"wte.weight": numpy.arange(6.0) * step}}, f"th://{name}", step=step)
""",
}
# Blocks that install, serve, reach other hosts or never end have tests of their own.
NOT_RUN = re.compile(
    r"\b(pip|make|docker|export|buildah|copy|serve|fsck)\b|curl -N|/token\)|revoke [0-9a-f]|--install"
)


@pytest.fixture(scope="module")
def fresh_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("manual")) as running:
        yield running


@pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
@pytest.mark.parametrize("page", WITH_SNIPPETS, ids=lambda it: it.name)
def test_the_snippets_run(page, fresh_server, tmp_path, monkeypatch, request):
    server = fresh_server
    for name in server.client().names():
        server.client().delete(name, all=True)
    settings = {"TENSORHOLD_URL": server.url, "TENSORHOLD_TOKEN": server.token, "TOKEN": server.token}
    for variable, value in {**settings, "RANK": "0", "WORLD_SIZE": "1"}.items():
        monkeypatch.setenv(variable, value)
    monkeypatch.setenv("PATH", str(Path(COMMAND).parent), prepend=":")
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.chdir(tmp_path)
    handler = signal.getsignal(signal.SIGTERM)
    request.addfinalizer(lambda: signal.signal(signal.SIGTERM, handler))

    def run_shell(example):
        commands = re.split(r"(?<!\\)\n", example.parsed)
        script = "\n".join(it for it in commands if not NOT_RUN.search(it))
        script = re.sub(r"curl (-N )?\.\.\.", 'curl -fsS -H "Authorization: Bearer $TOKEN"', script)
        done = subprocess.run(["bash", "-eo", "pipefail", "-c", script], capture_output=True, timeout=120)
        assert done.returncode == 0, done.stderr

    text = page.read_text().replace(":7470", f":{server.port}").replace(":7471", f":{server.grpc_port}")
    (copy := tmp_path / page.name).write_text(text)
    document = Sybil([PythonCodeBlockParser(), CodeBlockParser("sh", run_shell)]).parse(copy)
    document.namespace["ROOT"] = ROOT
    exec(GIVEN.get(page.name, ""), document.namespace)
    for example in document.examples():
        example.evaluate()


@pytest.mark.parametrize("page", PAGES, ids=lambda it: it.name)
def test_the_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings], file


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []
