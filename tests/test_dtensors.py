"""torch's DTensors, as boxes of one tensor."""

import collections

import pytest
import torch
from torch import nn
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.placement_types import _StridedShard

import tensorhold
from tests.checks import assert_same
from tests.models import (
    as_rank,
    torch_job,
    torch_model,
    trained,
)
from tests.ranks import on_ranks, save


def distributed(whole, mesh, placements, size=4):
    """Each rank's DTensor."""
    found = []
    for rank in range(size):
        with as_rank(rank, size):
            found.append(
                dtensor.distribute_tensor(
                    whole.clone(), DeviceMesh("cpu", mesh), placements, src_data_rank=None
                )
            )
    return found


ROWS, COLUMNS, COPIES, SQUARE = dtensor.Shard(0), dtensor.Shard(1), dtensor.Replicate(), [[0, 1], [2, 3]]
LAYOUTS = {
    "rows": ([0, 1, 2, 3], [ROWS]),
    "columns": ([0, 1, 2, 3], [COLUMNS]),
    "blocks": (SQUARE, [COLUMNS, ROWS]),
    "rows twice": (SQUARE, [ROWS, ROWS]),
    "hybrid": (SQUARE, [COPIES, ROWS]),
    "replicated": (SQUARE, [COPIES, COPIES]),
    "fsdp over tp": (SQUARE, [_StridedShard(0, split_factor=2), ROWS]),
    "strided": ([0, 1, 2, 3], [_StridedShard(0, split_factor=2)]),
    "some ranks": ([1, 2], [ROWS]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(16, 4), (5, 3), (1, 1)], ids=str)
def test_dtensors_are_boxes_of_one_tensor(client, name, layout, shape):
    whole = torch.rand(shape)
    saved, targets = (distributed(it, *LAYOUTS[layout]) for it in (whole, torch.zeros(shape)))
    save(client, name, 4, saved.__getitem__)
    assert_same(client.load(name), whole)
    assert on_ranks(4, lambda rank, world: client.load(name, into=targets[rank], **world).skipped) == [{}] * 4
    assert_same([it.to_local() for it in targets], [it.to_local() for it in saved])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_fsdp_is_loaded_while_its_parameters_are_gathered(round_trip):
    saved, model = trained(torch_job()), nn.Sequential(collections.OrderedDict(torch_model()))
    with as_rank(1, 2):
        fully_shard(model, mesh=DeviceMesh("cpu", [0, 1]))
        groups = [{"params": [it for it in model.parameters() if it.ndim == ndim]} for ndim in (1, 2)]
        optimizer = torch.optim.AdamW(groups)
        model.unshard()
        round_trip(saved, into={"opt": optimizer, "model": model}, exclude="lr")
    tied = saved["model"]["c"].weight
    assert_same(model.c.weight.to_local().detach(), tied.detach()[2:])
    assert_same(
        optimizer.state[model.c.weight]["exp_avg"].to_local(), saved["opt"].state[tied]["exp_avg"][2:]
    )


def test_only_a_replicated_dtensor_can_be_saved_alone(round_trip):
    whole = torch.rand(4, 4)
    assert_same(round_trip(distributed(whole, *LAYOUTS["replicated"])[1]), whole)
    with pytest.raises(tensorhold.UnsupportedError, match="'w': it is only a shard"):
        round_trip({"w": distributed(whole, *LAYOUTS["rows"])[1]})
    with as_rank(0, 2):
        partial = dtensor.DTensor.from_local(whole, DeviceMesh("cpu", [0, 1]), [dtensor.Partial()])
    with pytest.raises(tensorhold.UnsupportedError, match="'w': it is placed as Partial"):
        round_trip({"w": partial})
    with pytest.raises(tensorhold.InvalidDataError, match="'w': it is placed as Partial"):
        round_trip({"w": whole}, into={"w": partial})
