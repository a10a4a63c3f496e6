"""Start a server, save and load a checkpoint the size of GPT-2, move a tensor with curl, and stop."""

import contextlib
import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import tensorhold
from tensorhold.formats import dense

LAYER = {"attn.qkv": (768, 2304), "attn.out": (768, 768), "mlp.up": (768, 3072), "mlp.down": (3072, 768)}
SHAPES = {"wte": (50257, 768), **{f"h.{n}.{part}": shape for n in range(12) for part, shape in LAYER.items()}}


@contextlib.contextmanager
def server(folder: Path) -> Iterator[tuple[str, str]]:
    """Yields the URL and the token of a server on a free port."""
    command = [Path(sys.executable).with_name("tensorhold"), "serve", "--data", folder, "--http-port", "0"]
    command += ["--grpc-port", "0"]
    token = secrets.token_hex()
    environment = {**os.environ, "TENSORHOLD_ADMIN_TOKEN": token, "TENSORHOLD_HOST": "127.0.0.1"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            first_line = process.stderr.readline()
            if not (url := re.search(r"url=(\S+)", first_line)):
                sys.exit(f"The server did not start: {first_line}")
            yield url[1], token
        finally:
            process.terminate()
            process.communicate()


@contextlib.contextmanager
def timed(what: str, size: int) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds = time.perf_counter() - start
    print(f"  {what:<34}{size / 1e6:5.0f} MB in {seconds:5.2f} s  {size / seconds / 1e9:5.2f} GB/s")


def confirm(same: bool) -> None:
    if not same:
        sys.exit("What came back differs from what was sent.")
    print("  What came back is identical, bit for bit.")


def save_and_load(client: tensorhold.Client) -> None:
    random = np.random.default_rng(0)
    model = {key: random.random(shape, np.float32) for key, shape in SHAPES.items()}
    size = sum(weight.nbytes for weight in model.values())

    def equals_model(other: dict[str, np.ndarray]) -> bool:
        return all(other[key].tobytes() == weight.tobytes() for key, weight in model.items())

    print(f"A checkpoint of {len(model)} tensors, from Python:")
    with timed("save, durably", size):
        client.save({"model": model, "epoch": 3}, "demo/run", step=1000)
    with timed("load into fresh arrays", size):
        loaded = client.load("demo/run")
    same = equals_model(loaded["model"])
    for weight in loaded["model"].values():
        weight.fill(0)
    with timed("load into existing arrays", size):
        client.load("demo/run", into=loaded)
    confirm(same and equals_model(loaded["model"]))


def put_and_get(url: str, token: str, folder: Path) -> None:
    tensor = np.arange(16 * 2**20, dtype=np.float32).reshape(4096, 4096)
    sent, received = folder / "w.pdtensor", folder / "back.pdtensor"
    sent.write_bytes(dense.encode_header("float32", tensor.shape) + tensor.tobytes())

    def curl(*options: str | Path) -> None:
        command = ["curl", "-fsS", "--noproxy", "*", "-H", "@-", *options, f"{url}/v1/data/demo/w"]
        subprocess.run(
            command, input=f"Authorization: Bearer {token}".encode(), check=True, stdout=subprocess.PIPE
        )

    print("A Paddle dense-tensor file, with curl:")
    with timed("curl -T w.pdtensor, durably", tensor.nbytes):
        curl("-T", sent)
    with timed("curl -o back.pdtensor", tensor.nbytes):
        curl("-o", received)
    confirm(received.read_bytes() == sent.read_bytes())


def main() -> None:
    # /tmp may be memory, which would flatter the figures.
    with tempfile.TemporaryDirectory(prefix="tensorhold-demo-", dir="/var/tmp") as temporary:
        folder = Path(temporary)
        with server(folder / "data") as (url, token), tensorhold.Client(url, token=token) as client:
            print(f"Started a server at {url}, on a folder and SQLite.")
            save_and_load(client)
            put_and_get(url, token, folder)
            print(f"Stored names: {', '.join(client.names())}")
    print("Stopped the server and removed its folder. `make serve` keeps one running.")


if __name__ == "__main__":
    main()
