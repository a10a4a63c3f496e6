"""Checkpoints of other shapes than Large and Many, with random values."""

import torch

from benchmarks.workloads import Tensors


def resnet50() -> Tensors:
    """Its 320 tensors, from scalars to 9 MB."""
    tensors = {"fc.weight": torch.randn(1000, 2048), "fc.bias": torch.randn(1000)}

    def add_layer(name: str, inputs: int, outputs: int, kernel: int) -> None:
        tensors[f"{name}.conv.weight"] = torch.randn(outputs, inputs, kernel, kernel)
        for part in ("weight", "bias", "running_mean", "running_var"):
            tensors[f"{name}.bn.{part}"] = torch.randn(outputs)
        tensors[f"{name}.bn.num_batches_tracked"] = torch.tensor(1)

    add_layer("stem", 3, inputs := 64, 7)
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        add_layer(f"layer{width}.downsample", inputs, 4 * width, 1)
        for block in range(blocks):
            for at, sizes in enumerate([(inputs, width, 1), (width, width, 3), (width, 4 * width, 1)]):
                add_layer(f"layer{width}.{block}.{at}", *sizes)
            inputs = 4 * width
    return tensors


def language_model() -> Tensors:
    """A decoder of 360 million parameters with grouped attention, in bfloat16."""
    width, narrow, wide = 960, 320, 2560
    layer = {"q": (width, width), "k": (narrow, width), "v": (narrow, width), "o": (width, width)}
    layer |= {
        "gate": (wide, width),
        "up": (wide, width),
        "down": (width, wide),
        "ln1": (width,),
        "ln2": (width,),
    }
    shapes = {f"layers.{at}.{name}.weight": shape for at in range(32) for name, shape in layer.items()}
    shapes["embed.weight"] = (49152, width)
    return {key: torch.rand(shape).bfloat16() for key, shape in shapes.items()}


def huge() -> Tensors:
    return {f"table{at}": torch.rand(800_003, 128) for at in range(2)}


def strided() -> Tensors:
    """Transposed matrices, convolutions in channels-last order, and columns of a wider matrix."""
    tensors = {}
    for at in range(8):
        tensors[f"transposed{at}"] = torch.rand(3072, 1536).T
        tensors[f"channels_last{at}"] = torch.rand(512, 512, 3, 3).to(memory_format=torch.channels_last)
        tensors[f"columns{at}"] = torch.rand(2048, 3 * 1024)[:, 1024:2048]
    return tensors


SHAPES = {"ResNet-50": resnet50, "bfloat16 LM": language_model, "Two huge": huge, "Strided": strided}
