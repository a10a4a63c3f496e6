"""Train a small transformer with FSDP2 on the CPU. Kill it at any moment, and run it again to go on.

tensorhold serve &
torchrun --standalone --nproc-per-node 4 examples/train_fsdp.py --steps 100
torchrun --standalone --nproc-per-node 3 examples/train_fsdp.py --steps 200
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tensorhold

VOCABULARY, WIDTH, LENGTH, BATCH = 50, 32, 16, 12


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0.1, batch_first=True) for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.tokens(tokens) + self.positions(torch.arange(LENGTH))
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(hidden)


def batch_of(step: int) -> torch.Tensor:
    """This rank's rows of sequences that count upwards."""
    starts = torch.randint(VOCABULARY, (BATCH, 1), generator=torch.Generator().manual_seed(step))
    return ((starts + torch.arange(LENGTH + 1)) % VOCABULARY)[dist.get_rank() :: dist.get_world_size()]


def report(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def train(name: str, fork: str | None, steps: int, every: int) -> None:
    torch.manual_seed(0)
    model, mesh = Transformer(), init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    torch.manual_seed(1 + dist.get_rank())  # each rank drops out other units

    client = tensorhold.Client()
    state = {"model": model, "opt": optimizer, "lr": scheduler, "rng": torch.get_rng_state()}
    # The same number of ranks each get their own generator back. Another number keep their fresh ones.
    last = client.resume(name, into=state, distributed=True, per_rank={"rng": "skip"})
    torch.set_rng_state(state["rng"])
    start = last.step if last else 0
    report(f"starting after step {start}")
    if fork:
        client.save(state, name := fork, step=start, distributed=True)

    for step in range(start + 1, steps + 1):
        tokens = batch_of(step)
        loss = nn.functional.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        dist.all_reduce(total := loss.detach())
        mean = total.item() / dist.get_world_size()
        report(f"step {step} loss {mean}")
        if step % every == 0:
            state["rng"] = torch.get_rng_state()
            client.save(state, name, step=step, metrics={"loss": mean}, distributed=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small transformer, resuming if there is a version.")
    parser.add_argument("--name", default="examples/fsdp")
    parser.add_argument("--fork", metavar="NAME", help="go on under this name, from a copy of the state")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--every", type=int, default=10, help="steps between saves")
    parser.add_argument("--init-method", default="env://", help="where torch's ranks find each other")
    arguments = parser.parse_args()
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", arguments.init_method, rank=rank, world_size=size)
    train(arguments.name, arguments.fork, arguments.steps, arguments.every)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
