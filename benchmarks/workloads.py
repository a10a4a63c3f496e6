"""The checkpoints that are saved, and how they are changed and checked."""

from collections.abc import Iterator

import torch
import xxhash

Tensors = dict[str, torch.Tensor]


def gpt2_file() -> str:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    source = ("openai-community/gpt2", "model.safetensors")
    cached = try_to_load_from_cache(*source)
    return cached if isinstance(cached, str) else hf_hub_download(*source)


def large() -> Tensors:
    """GPT-2's real weights with two Adam moments: 444 tensors, 1.49 GB."""
    return dict(large_items())


def large_items() -> Iterator[tuple[str, torch.Tensor]]:
    """One tensor at a time, and the same in every process."""
    from safetensors.torch import load_file

    chance = torch.Generator().manual_seed(0)
    for key, weight in load_file(gpt2_file()).items():
        if not key.endswith(".attn.bias"):  # a causal mask, not a parameter
            yield f"model.{key}", weight.clone()
            yield f"exp_avg.{key}", torch.randn(weight.shape, generator=chance).mul_(1e-3)
            yield f"exp_avg_sq.{key}", torch.rand(weight.shape, generator=chance).mul_(1e-6)


def uniform(count: int, size: int = 4096) -> Tensors:
    """`count` random float32 tensors of `size` bytes, each with its own storage."""
    return {f"layer.{index}.weight": torch.rand(size // 4) for index in range(count)}


def size_of(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def change(tensors: Tensors) -> None:
    """Move every value by one unit in the last place, so that a save can skip nothing."""
    for tensor in tensors.values():
        _bits(tensor).add_(1)


def erase(tensors: Tensors) -> None:
    for tensor in tensors.values():
        tensor.zero_()


def fingerprint(tensors: Tensors) -> str:
    """A 128-bit hash of every key, dtype, shape and bit. It needs no second copy, so it also serves 15 GB."""
    digest = xxhash.xxh3_128()
    for key in sorted(tensors):
        tensor = tensors[key]
        digest.update(f"{key} {tensor.dtype} {tensor.shape}".encode())
        digest.update(_bits(tensor).contiguous().reshape(-1).numpy().data)
    return digest.hexdigest()


def check(loaded: Tensors, expected: str, label: str) -> None:
    if fingerprint(loaded) != expected:
        raise RuntimeError(f"{label} loaded something other than what was saved")
