"""The public routes, through real curl."""

import numpy as np
import pytest

from tensorhold import DenseTensor
from tensorhold.formats import dense
from tests.checks import PADDLE_DTYPES, assert_same, dense_bytes, noise, paddle, random_array, to_paddle

SMALL = dense_bytes(random_array("float32", (2, 3)))


@pytest.fixture
def file(tmp_path):
    def write(data):
        (tmp_path / "tensor").write_bytes(data)
        return tmp_path / "tensor"

    return write


@pytest.mark.paddle
@pytest.mark.parametrize("dtype", PADDLE_DTYPES)
def test_a_file_that_paddle_wrote_comes_back_byte_for_byte(server, client, name, tmp_path, dtype):
    for shape in [(), (4, 0), (3, 5)]:
        array, path = random_array(dtype, shape), tmp_path / "w.pdtensor"
        tensor = to_paddle(array)
        paddle.base.core.save_dense_tensor(tensor.get_tensor(), str(path))
        assert server.ask(f"/v1/data/{name}", "-T", path)[0] == 201
        assert server.curl(f"/v1/data/{name}", "-f").stdout == path.read_bytes()
        assert_same(client.load(name), array)


@pytest.mark.parametrize("mebibytes", [0.001, 0.3, 150])
@pytest.mark.parametrize("way", ["-T", "pipe", "--data-binary"])
def test_ways_to_upload(server, name, file, way, mebibytes):
    data = dense_bytes(noise(mebibytes))
    options = {"-T": ["-T", file(data)], "pipe": ["-T", "-"], "--data-binary": [way, f"@{file(data)}"]}[way]
    status, version = server.ask(f"/v1/data/{name}?step=5", *options, input=data)
    assert (status, version["version"], version["step"]) == (201, 1, 5)
    same = server.curl(f"/v1/data/{name}", "-f").stdout == data
    assert same


@pytest.mark.paddle
def test_a_lod_survives_and_paddle_reads_the_download(server, client, name, file):
    array, lod = random_array("int64", (5, 2)), ((0, 2, 3), (0, 2, 4, 5))
    server.ask(f"/v1/data/{name}", "-T", file(dense_bytes(array, lod)))
    assert_same(client.load(name), DenseTensor(array, lod=lod))
    tensor = paddle.base.core.DenseTensor()
    paddle.base.core.load_dense_tensor_from_memory(tensor, server.curl(f"/v1/data/{name}", "-f").stdout)
    assert tensor.lod() == [[0, 2, 3], [0, 2, 4, 5]]
    assert_same(np.array(tensor), array)


def test_one_tensor_of_a_tree(server, client, name):
    array = random_array("float16", (3, 2))
    client.save({"model": {"wte.weight": array.T}, "step": 1}, name, step=1000)
    client.save(0, name)
    url = f"/v1/data/{name}?step=1000"
    assert server.curl(f"{url}&key=model/wte.weight", "-f").stdout == dense_bytes(array.T)
    assert (
        f"content-length: {len(dense_bytes(array))}".encode()
        in server.curl(f"{url}&key=model/wte.weight", "-I").stdout.lower()
    )
    assert "cannot hold a plain value at 'step'" in server.ask(url)[1]["detail"]
    assert "did you mean 'model/wte.weight'" in server.ask(f"{url}&key=model/wte")[1]["detail"]


def test_info_names_versions_and_delete(server, client, name):
    client.save(
        {"a": DenseTensor(np.zeros((2, 3), "int8"), lod=[[0, 2]])}, name, step=7, metrics={"loss": 2.5}
    )
    client.save(0, name, step=8)
    _, info = server.ask(f"/v1/info/{name}?version=1")
    assert (info["version"], info["step"], info["place"], info["metrics"]) == (1, 7, "disk", {"loss": 2.5})
    assert info["tensors"] == [{"key": "a", "dtype": "int8", "shape": [2, 3], "lod": [[0, 2]], "nbytes": 6}]
    assert server.ask(f"/v1/names?prefix={name}")[1] == {"names": [name], "next": None}
    _, first = server.ask(f"/v1/versions/{name}?limit=1")
    _, second = server.ask(f"/v1/versions/{name}?limit=1&after={first['next']}")
    assert [page["versions"][0]["step"] for page in (first, second)] == [7, 8]
    assert second["next"] is None
    assert server.ask(f"/v1/data/{name}", "-X", "DELETE")[0] == 400
    assert server.ask(f"/v1/data/{name}?step=7", "-X", "DELETE") == (200, {"deleted": [1]})
    assert server.ask(f"/v1/data/{name}?all=true", "-X", "DELETE") == (200, {"deleted": [2]})
    assert server.ask(f"/v1/data/{name}")[0] == 404


@pytest.mark.parametrize("way", ["file", "pipe"])
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: SMALL[:-1], "24 bytes, but"),
        (lambda: SMALL + b"x", "24 bytes, but"),
        (lambda: dense_bytes(noise(70))[:-1], "73,400,320 bytes, but"),
        (lambda: dense_bytes(noise(70)) + b"x", "73,400,320 bytes, but"),
        (lambda: dense.encode_header("float32", (2**38,)) + b"x", "bytes, but"),
        (lambda: dense.encode_header("float32", (2**58,)) + b"x", "bytes"),
        (lambda: b"hello, this is no tensor", "not a Paddle dense tensor"),
        (lambda: b"", "empty"),
    ],
)
def test_a_bad_body_is_refused_and_the_last_version_stays(server, client, name, file, make, cause, way):
    client.save("before", name)
    data = make()
    status, problem = server.ask(f"/v1/data/{name}", "-T", file(data) if way == "file" else "-", input=data)
    assert (status, problem["code"]) == (400, "invalid-data")
    assert cause in problem["detail"]
    assert client.load(name) == "before"


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/v1/data/a/../b", "'..' cannot be a part"),
        ("/v1/data/%2e%2e%2fcatalog.db", "'..' cannot be a part"),
        ("/v1/data/a%0A", "no name has"),
        ("/v1/data/a%ff", "not a valid name"),
        ("/v1/data/a?setp=1", "'setp' is not a parameter"),
        ("/v1/data/a?step=x", "'step' is wrong"),
        ("/v1/data/a?step=-1", "whole number"),
        ("/v1/data/a?step=1&step=2", "given twice"),
    ],
)
def test_bad_names_and_parameters(server, file, path, cause):
    for options in ([], ["-T", file(SMALL)]):
        status, problem = server.ask(path, "--path-as-is", *options)
        assert status == 400
        assert cause in problem["detail"]


def test_a_resumed_upload_is_refused(server, name, file):
    status, problem = server.ask(f"/v1/data/{name}", "-C", "5", "-T", file(SMALL))
    assert (status, "Content-Range" in problem["detail"]) == (400, True)


def test_probes_and_unknown_routes(server):
    assert [server.ask(path)[0] for path in ("/healthz", "/readyz", "/v2")] == [200, 200, 404]
    assert "/v1/data/{name}" in server.ask("/openapi.json")[1]["paths"]
