"""One rank of a job that test_dcp.py starts."""

import os
import sys
from datetime import timedelta

import pytest
import torch
from torch import distributed
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor, init_device_mesh
from torch.utils._pytree import tree_map_only

import tensorhold
from tensorhold.dcp import StorageReader, StorageWriter


def job_of(mesh, seed):
    """Its shards are uneven, and some are empty."""
    torch.manual_seed(seed)
    model = fully_shard(torch.nn.Sequential(torch.nn.Linear(7, 5), torch.nn.Linear(5, 1)), mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters(), lr=seed / 100)
    model(torch.rand(3, 7)).sum().backward()
    optimizer.step()
    return {"model": model, "opt": optimizer}


def trained(mesh, seed):
    return in_torchs_layout(job_of(mesh, seed))


def in_torchs_layout(job):
    weights, moments = get_state_dict(job["model"], job["opt"])
    return {"model": dict(weights), "opt": moments}


def gathered(state):
    return tree_map_only(DTensor, DTensor.full_tensor, state)


def save(url, rank, mesh):
    state = trained(mesh, 1)
    whole = gathered(state)
    if rank == 0:
        tensorhold.save(whole, f"{url}/whole")
    tensorhold.save(job_of(mesh, 1), f"{url}/objects", distributed=True)
    (norm := torch.nn.BatchNorm1d(1)).running_mean.fill_(rank + 5)
    dcp.save({"norm": norm}, storage_writer=StorageWriter(f"{url}/norm"))
    state |= {"cursor": 10 * rank, "epoch": 7}
    dcp.save(state, storage_writer=StorageWriter(url, step=1))
    for step, kind in enumerate(AsyncCheckpointerType, 2):
        done = dcp.async_save(
            state, storage_writer=StorageWriter(url, step=step), async_checkpointer_type=kind
        )
        assert done.result().storage_data.step == step

    with pytest.raises(dcp.CheckpointException, match="rank 1 failed: cannot save 'bad'"):
        dcp.save({"bad": object() if rank else 0}, storage_writer=StorageWriter(url, step=4))
    client = tensorhold.Client(token="wrong" if rank else None)
    with pytest.raises(dcp.CheckpointException, match="DeniedError"):
        dcp.save(state, storage_writer=StorageWriter(url, step=4, client=client))

    own = {"cursor": None}
    dcp.load(own, storage_reader=StorageReader(url))
    assert own == {"cursor": 10 * rank}


def load(url, rank, mesh):
    whole = tensorhold.load(f"{url}/whole")

    def check(state):
        torch.testing.assert_close(gathered(state["model"]), whole["model"], rtol=0, atol=0)
        torch.testing.assert_close(gathered(state["opt"]["state"]), whole["opt"]["state"], rtol=0, atol=0)
        assert state["opt"]["param_groups"] == whole["opt"]["param_groups"]

    for source in (url, f"{url}/whole", f"{url}/objects"):
        state = trained(mesh, 2)
        state["model"]["0.weight"] = distribute_tensor(torch.zeros(5, 7), mesh, [Shard(1)])
        dcp.load(state, storage_reader=StorageReader(source))
        check(state)
    job = job_of(mesh, 2)
    job["opt"].state.clear()
    tensorhold.load(url, into=job, keys=list(job), distributed=True)
    check(in_torchs_layout(job))
    tensorhold.load(f"{url}/norm", into={"norm": (norm := torch.nn.BatchNorm1d(1))}, distributed=True)
    assert norm.running_mean == 5

    for per_rank, expected in [("first", 0), ({"cursor": "skip"}, None)]:
        dcp.load(own := {"cursor": None}, storage_reader=StorageReader(url, per_rank=per_rank))
        assert own == {"cursor": expected}
    with pytest.raises(dcp.CheckpointException, match="'cursor' differed among the 2 ranks"):
        dcp.load(own, storage_reader=StorageReader(url, per_rank=None))

    class Racing(StorageReader):
        def read_metadata(self):
            """Each rank finds another version to be the latest."""
            for turn in range(mesh.size()):
                if turn == rank:
                    tensorhold.save({"w": torch.full([2], rank)}, f"{url}/race")
                    metadata = super().read_metadata()
                distributed.barrier()
            return metadata

    dcp.load(state := {"w": torch.full([2], -1)}, storage_reader=(reader := Racing(f"{url}/race")))
    assert (state["w"].tolist(), reader.loaded.version) == ([0, 0], 1)


def main():
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = distributed.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=60)
    )
    {"save": save, "load": load}[sys.argv[1]](f"th://{sys.argv[2]}", rank, init_device_mesh("cpu", (size,)))
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
