"""The built-in kernels at work: the geometry of a sliding window, and a convolution layer that trains."""

import functools
import math
from dataclasses import astuple, dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from mlsys_kit.binopt.kernel import Kernel

THREADS = 256
Algorithm = Literal["auto", "im2col", "direct"]


@dataclass(frozen=True)
class Window:
    """The scalars that every built-in kernel takes after `n`, in order."""

    height: int
    width: int
    kernel_h: int
    kernel_w: int
    pad_h: int = 0
    pad_w: int = 0
    stride_h: int = 1
    stride_w: int = 1
    dilation_h: int = 1
    dilation_w: int = 1

    @functools.cached_property
    def out(self) -> tuple[int, int]:
        def positions(size: int, kernel: int, pad: int, stride: int, dilation: int) -> int:
            return (size + 2 * pad - (kernel - 1) * dilation - 1) // stride + 1

        out_h = positions(self.height, self.kernel_h, self.pad_h, self.stride_h, self.dilation_h)
        out_w = positions(self.width, self.kernel_w, self.pad_w, self.stride_w, self.dilation_w)
        if min(out_h, out_w) < 1:
            raise ValueError(f"The window is larger than the padded {self.height} x {self.width} image.")
        return out_h, out_w

    @functools.cached_property
    def scalars(self) -> tuple[int, ...]:
        return (*astuple(self), *self.out)


def launch(kernel: Any, n: int, leading: tuple[Any, ...], window: Window) -> None:
    """One thread for each of `n` items."""
    if any(isinstance(tensor, Tensor) and tensor.numel() >= 1 << 30 for tensor in leading):
        raise ValueError("The built-in kernels index with 32 bits, and take tensors of under 2**30 elements.")
    kernel[-(-n // THREADS), THREADS](*leading, n, *window.scalars)


@functools.cache
def shared_kernel(name: str, adaptive: bool) -> Kernel:
    """All layers share one `Kernel`, as they share a framework's, and so share its templates."""
    return Kernel.built_in(name, adaptive=adaptive)


class _Im2col(torch.autograd.Function):
    """[batch, channels, height, width] -> [batch, channels, taps, outputs]"""

    @staticmethod
    def forward(ctx: Any, image: Tensor, window: Window, adaptive: bool) -> Tensor:
        ctx.rest = window, adaptive
        taps, outputs = window.kernel_h * window.kernel_w, math.prod(window.out)
        columns = image.new_empty(*image.shape[:2], taps, outputs)
        launch(
            shared_kernel("im2col", adaptive), columns.numel() // taps, (image.contiguous(), columns), window
        )
        return columns

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return _Col2im.apply(gradient, *ctx.rest), None, None


class _Col2im(torch.autograd.Function):
    """The transpose of `_Im2col`, so each is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, columns: Tensor, window: Window, adaptive: bool) -> Tensor:
        ctx.rest = window, adaptive
        image = columns.new_empty(*columns.shape[:2], window.height, window.width)
        launch(shared_kernel("col2im", adaptive), image.numel(), (columns.contiguous(), image), window)
        return image

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return _Im2col.apply(gradient, *ctx.rest), None, None


def _by_columns(image: Tensor, weight: Tensor, window: Window, adaptive: bool) -> Tensor:
    batch, groups, depth = len(image), image.shape[1] // weight.shape[1], weight[0].numel()
    columns = _Im2col.apply(image, window, adaptive).view(batch, groups, depth, math.prod(window.out))
    return (weight.reshape(groups, -1, depth) @ columns).view(batch, len(weight), *window.out)


class _WithoutColumns(torch.autograd.Function):
    """Forward by the direct or the depthwise kernel; backward by columns."""

    @staticmethod
    def forward(ctx: Any, image: Tensor, weight: Tensor, window: Window, adaptive: bool) -> Tensor:
        ctx.save_for_backward(image, weight)
        ctx.rest = window, adaptive
        channels, filters = image.shape[1], len(weight)
        output = image.new_empty(len(image), filters, *window.out)
        name, counts = (
            ("direct", (channels, filters)) if weight.shape[1] == channels else ("depthwise", (channels,))
        )
        tensors = (image.contiguous(), weight.contiguous(), output)
        launch(shared_kernel(name, adaptive), output.numel(), (*tensors, *counts), window)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        image, weight = ctx.saved_tensors
        batch, groups, outputs = len(image), image.shape[1] // weight.shape[1], math.prod(gradient.shape[2:])
        gradient = gradient.reshape(batch, groups, len(weight) // groups, outputs)
        depth, to_image, to_weight = weight[0].numel(), None, None
        if ctx.needs_input_grad[0]:
            columns = (weight.reshape(groups, -1, depth).mT @ gradient).to(image.dtype)
            to_image = _Col2im.apply(
                columns.view(*image.shape[:2], depth // weight.shape[1], outputs), *ctx.rest
            )
        if ctx.needs_input_grad[1]:
            columns = _Im2col.apply(image, *ctx.rest).view(batch, groups, depth, outputs)
            to_weight = (gradient @ columns.mT).sum(0).view(weight.shape)
        return to_image, to_weight, None, None


class Conv2d(nn.Conv2d):
    """`torch.nn.Conv2d` in float32, computed by the built-in kernels.

    "im2col" copies windows into columns and multiplies matrices, as Caffe does. "direct" needs no such
    buffer. "auto" is im2col, or the depthwise kernel where each channel has one filter.
    """

    def __init__(
        self, *arguments: Any, algorithm: Algorithm = "auto", adaptive: bool = True, **options: Any
    ) -> None:
        super().__init__(*arguments, **options)
        depthwise = 1 < self.groups == self.in_channels == self.out_channels
        if algorithm not in ("auto", "im2col", "direct"):
            raise ValueError(f"algorithm is auto, im2col or direct, not {algorithm!r}.")
        if algorithm == "direct" and self.groups > 1 and not depthwise:
            raise ValueError("Direct convolution takes one group, or one for each channel. Use im2col.")
        self.algorithm = ("direct" if depthwise else "im2col") if algorithm == "auto" else algorithm
        self.adaptive = adaptive

    def forward(self, input: Tensor) -> Tensor:
        if input.dim() == 3:
            return self.forward(input[None])[0]
        if input.dim() != 4 or input.shape[1] != self.in_channels:
            raise ValueError(f"Expected [batch, {self.in_channels}, height, width], not {list(input.shape)}.")
        if {input.dtype, self.weight.dtype} != {torch.float32}:
            raise TypeError(
                f"binopt.Conv2d is float32 only, not {input.dtype} with {self.weight.dtype} weights."
            )
        padding = self.padding
        if isinstance(padding, str) or self.padding_mode != "zeros":  # the kernels pad evenly, and with zeros
            mode = self.padding_mode.replace("zeros", "constant")
            input, padding = nn.functional.pad(input, self._reversed_padding_repeated_twice, mode), (0, 0)
        window = _window(*input.shape[2:], *self.kernel_size, *padding, *self.stride, *self.dilation)
        convolve = _by_columns if self.algorithm == "im2col" else _WithoutColumns.apply
        output = convolve(input, self.weight, window, self.adaptive)
        return output if self.bias is None else output + self.bias[:, None, None]

    @property
    def kernels(self) -> dict[str, Kernel]:
        """The kernels that this layer launches, forward and backward, for their `wait` and `report`."""
        forward = [] if self.algorithm == "im2col" else ["direct" if self.groups == 1 else "depthwise"]
        return {name: shared_kernel(name, self.adaptive) for name in (*forward, "im2col", "col2im")}


_window = functools.lru_cache(maxsize=256)(Window)
