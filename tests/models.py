"""Small torch jobs and other objects with a state dict, for tests to save and load."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore


def torch_model(order="abc"):
    model = nn.ModuleDict({name: nn.Linear(3, 3) for name in order})
    if "c" in order and "a" in order:
        model["c"].weight = model["a"].weight
        model["c"].bias.requires_grad_(False)
    return model


def torch_job(order="abc", kind=torch.optim.AdamW, lr=0.1):
    model = torch_model(order)
    groups = [
        {"params": [it for it in model.parameters() if it.ndim == ndim], "lr": lr / ndim} for ndim in (1, 2)
    ]
    optimizer = kind(groups)
    return {"opt": optimizer, "model": model, "lr": torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 4])}


def train_torch(job, steps=3):
    losses = []
    for _ in range(steps):
        hidden = torch.ones(3)
        for name in sorted(job["model"]):
            hidden = job["model"][name](hidden)
        job["opt"].zero_grad()
        (loss := hidden.square().sum()).backward()
        job["opt"].step()
        job["lr"].step()
        losses.append(loss.item())
    return losses


def trained(job):
    train_torch(job)
    return job


@contextlib.contextmanager
def as_rank(rank, size):
    """A process group whose collectives do nothing."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    try:
        yield
    finally:
        dist.destroy_process_group()


def regrouped():
    job = torch_job()
    return job | {"opt": torch.optim.AdamW(job["model"].parameters())}


def widened():
    job = torch_job()
    job["model"]["b"].bias.data = torch.zeros(4)
    return job


class Loader:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.state = state


class Noted(nn.Linear):
    notes = None

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, notes):
        self.notes = notes
