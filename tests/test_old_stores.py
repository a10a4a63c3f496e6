"""Each archive in stores/ is a data folder that a release wrote, and every later one must open it whole.

When the stored format changes, add one: `python -m tests.test_old_stores tests/stores/format-N`.
"""

import shutil
import subprocess
import sys
import tempfile
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from tensorhold import DenseTensor, Keep, SelectedRows, Shard
from tests.checks import assert_same
from tests.servers import COMMAND, Server

GRID = np.arange(12, dtype="float32").reshape(4, 3)
FROZEN = np.arange(300_000, dtype="int32") % 7
RULE = Keep(last=5)


def tree(step):
    weight = torch.arange(4, dtype=torch.bfloat16)
    return {
        "model": OrderedDict(weight=weight, tied=weight, frozen=FROZEN),
        "wrapped": [DenseTensor(GRID, lod=[[0, 1, 4]]), SelectedRows(GRID[:2], rows=[7, 0], height=9)],
        0: (step, 2**100, None, b"x", {1.5}, np.float16(2), torch.Size([2]), np.zeros((4, 0), ">i2")),
    }


def write_sample(archive):
    with tempfile.TemporaryDirectory() as folder, Server(folder) as server:
        client = server.client()
        for step in (1, 2, 3):
            client.save(tree(step), "run", step=step, metrics={"loss": 1 / step}, keep=RULE)
        client.delete("run", step=3)

        def save_rank(rank):
            state = {"w": Shard(GRID[2 * rank : 2 * rank + 2], [2 * rank, 0], GRID.shape), "own": rank}
            client.save(state, "ranks", rank=rank, world_size=2)

        with ThreadPoolExecutor(2) as pool:
            list(pool.map(save_rank, range(2)))
        server.stop()
        shutil.make_archive(archive, "zip", server.data)


@pytest.mark.parametrize("rebuilt", [False, True], ids=["as it is", "rebuilt"])
@pytest.mark.parametrize(
    "archive", sorted(Path(__file__).with_name("stores").iterdir()), ids=lambda it: it.stem
)
def test_an_old_store_opens_whole(start_server, tmp_path, archive, rebuilt):
    shutil.unpack_archive(archive, tmp_path / "old")
    subprocess.run([COMMAND, "fsck", "--data", tmp_path / "old", *["--rebuild"] * rebuilt], check=True)
    client = start_server(data=tmp_path / "old").client()
    assert [(it.step, it.metrics) for it in client.versions("run")] == [(1, {"loss": 1}), (2, {"loss": 0.5})]
    assert_same([client.load("run", step=step) for step in (1, 2)], [tree(1), tree(2)])
    assert_same(client.load("ranks", version=1, rank=1, world_size=2), {"w": GRID, "own": 1})
    assert client.keep("run") == RULE
    assert client.save(tree(4), "run", step=4).version == 4


if __name__ == "__main__":
    write_sample(sys.argv[1])
