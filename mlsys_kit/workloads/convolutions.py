"""Layers of LeNet and ResNet as launches of binopt's built-in kernels, and a small network that uses them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from mlsys_kit import binopt
from mlsys_kit.binopt.analysis import DIMENSIONS
from mlsys_kit.binopt.layers import THREADS, Window


@dataclass(frozen=True)
class Layer:
    channels: int
    size: int
    filters: int
    kernel: int
    pad: int
    stride: int
    pool: tuple[int, int, int]  # the kernel, pad and stride of its network's max pooling
    batch: int  # on a GPU; the CPU takes a sixteenth

    def batch_on(self, device: torch.device | str) -> int:
        return self.batch if torch.device(device).type == "cuda" else self.batch // 16


LAYERS = {
    "lenet-conv1": Layer(1, 28, 20, 5, 0, 1, (2, 0, 2), 256),
    "lenet-conv2": Layer(20, 12, 50, 5, 0, 1, (2, 0, 2), 256),
    "resnet-conv1": Layer(3, 224, 64, 7, 3, 2, (3, 1, 2), 32),
    "resnet-conv2": Layer(64, 56, 64, 3, 1, 1, (3, 1, 2), 32),
    "resnet-conv4": Layer(256, 14, 256, 3, 1, 1, (3, 1, 2), 32),
}
KERNELS = ("im2col", "depthwise", "max_pool", "col2im", "direct")


@dataclass(frozen=True)
class Launch:
    """One launch of a built-in kernel, beside the torch op that means the same."""

    tensors: tuple[Tensor, ...]  # the output last
    scalars: tuple[int, ...]
    torch_op: Callable[[], Tensor]
    blocks: int

    def on(self, kernel: binopt.Kernel | binopt.SpecializedKernel) -> Tensor:
        kernel[self.blocks, THREADS](*self.tensors, *self.scalars)
        return self.tensors[-1]

    def values(self, kernel: binopt.Kernel) -> dict[str, int]:
        """Every scalar and dimension by name, as `Kernel.specialize` takes them."""
        names = [parameter.name for parameter in kernel.program.parameters[len(self.tensors) :]]
        sizes = zip(DIMENSIONS.values(), (self.blocks, 1, 1, THREADS, 1, 1), strict=True)
        return dict(zip(names, self.scalars, strict=True)) | dict(sizes)


def launch_of(name: str, layer: Layer, batch: int, device: torch.device | str = "cpu") -> Launch:
    """The kernel `name` at a layer's sizes. Pooling takes the convolution's output, as in a network."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device)

    def square(size: int, kernel: int, pad: int, stride: int) -> Window:
        return Window(size, size, kernel, kernel, pad, pad, stride, stride)

    channels, size, k, pad, stride = layer.channels, layer.size, layer.kernel, layer.pad, layer.stride
    window = square(size, k, pad, stride)
    image, scalars = random(batch, channels, size, size), window.scalars
    inputs: tuple[Tensor, ...] = (image,)
    counts: tuple[int, ...] = ()
    if name == "im2col":
        op = partial(functional.unfold, image, k, 1, pad, stride)
    elif name == "col2im":
        inputs = (random(batch, channels * k * k, math.prod(window.out)),)
        op = partial(functional.fold, inputs[0], size, k, 1, pad, stride)
    elif name == "direct":
        inputs, counts = (image, random(layer.filters, channels, k, k)), (channels, layer.filters)
        op = partial(torch.conv2d, image, inputs[1], None, stride, pad)
    elif name == "depthwise":
        inputs, counts = (image, random(channels, 1, k, k)), (channels,)
        op = partial(torch.conv2d, image, inputs[1], None, stride, pad, 1, channels)
    else:
        inputs, pool = (random(batch, layer.filters, *window.out),), square(window.out[0], *layer.pool)
        scalars = pool.scalars[:8] + pool.out  # it has no dilation
        op = partial(functional.max_pool2d, inputs[0], pool.kernel_h, pool.stride_h, pool.pad_h)
    output = torch.empty_like(op())
    n = output.numel() // (k * k if name == "im2col" else 1)
    return Launch((*inputs, output), (*counts, n, *scalars), op, -(-n // THREADS))


def lenet(convolution: Callable[..., nn.Module] = nn.Conv2d, **options: Any) -> nn.Sequential:
    """Caffe's LeNet, for images of 1 x 28 x 28."""
    features = [
        convolution(1, 20, 5, **options),
        nn.MaxPool2d(2),
        convolution(20, 50, 5, **options),
        nn.MaxPool2d(2),
    ]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, 10))
