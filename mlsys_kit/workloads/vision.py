"""Two image classifiers, each with the split over devices that an expert would choose."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

Kernel = int | tuple[int, int]


def conv(inputs: int, outputs: int, kernel: Kernel = 1, stride: int = 1, pad: bool = True) -> nn.Sequential:
    height, width = (kernel, kernel) if isinstance(kernel, int) else kernel
    padding = (height // 2, width // 2) if pad else 0
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, padding, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


def chain(inputs: int, *layers: tuple[int, Kernel]) -> nn.Sequential:
    widths = [inputs, *(outputs for outputs, _ in layers)]
    return nn.Sequential(*(conv(width, *layer) for width, layer in zip(widths, layers, strict=False)))


class Branches(nn.ModuleList):
    """Runs each member on the same input, and joins their channels."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self], 1)


class Classifier(nn.Sequential):
    side: int

    def example(self, batch: int = 32, side: int | None = None) -> tuple[Tensor]:
        side = side or self.side
        return (torch.randn(batch, 3, side, side, device=next(self.parameters()).device),)

    def expert(self, devices: Sequence[str]) -> dict[str, str]:
        """One device. These models are nearly a chain, so experts copy them for data parallelism instead."""
        return {"": devices[0]}


class Inception(Classifier):
    """Inception v3, without the auxiliary head and dropout."""

    side = 299

    def __init__(self, classes: int = 1000) -> None:
        row, column = (1, 7), (7, 1)

        def pooled(inputs: int, outputs: int) -> nn.Module:
            return nn.Sequential(nn.AvgPool2d(3, 1, 1), conv(inputs, outputs))

        def halved(layers: nn.Sequential, inputs: int, outputs: int) -> nn.Module:
            return layers.append(conv(inputs, outputs, 3, 2, pad=False))

        def small(n: int, pool: int) -> nn.Module:
            return Branches(
                [
                    conv(n, 64),
                    chain(n, (48, 1), (64, 5)),
                    chain(n, (64, 1), (96, 3), (96, 3)),
                    pooled(n, pool),
                ]
            )

        def factored(w: int) -> nn.Module:
            once = chain(768, (w, 1), (w, row), (192, column))
            twice = chain(768, (w, 1), (w, column), (w, row), (w, column), (192, row))
            return Branches([conv(768, 192), once, twice, pooled(768, 192)])

        def wide(n: int) -> nn.Module:
            forks = [
                stem.append(Branches([conv(384, 384, (1, 3)), conv(384, 384, (3, 1))]))
                for stem in (chain(n, (384, 1)), chain(n, (448, 1), (384, 3)))
            ]
            return Branches([conv(n, 320), *forks, pooled(n, 192)])

        super().__init__(
            nn.Sequential(
                conv(3, 32, 3, 2, pad=False), conv(32, 32, 3, pad=False), conv(32, 64, 3), nn.MaxPool2d(3, 2),
                conv(64, 80), conv(80, 192, 3, pad=False), nn.MaxPool2d(3, 2),
            ),
            small(192, 32), small(256, 64), small(288, 64),
            Branches([
                halved(chain(288), 288, 384),
                halved(chain(288, (64, 1), (96, 3)), 96, 96),
                nn.MaxPool2d(3, 2),
            ]),
            *map(factored, (128, 160, 160, 192)),
            Branches([
                halved(chain(768, (192, 1)), 192, 320),
                halved(chain(768, (192, 1), (192, row), (192, column)), 192, 192),
                nn.MaxPool2d(3, 2),
            ]),
            wide(1280), wide(2048),
            nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2048, classes),
        )  # fmt: skip


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.path = nn.Sequential(
            conv(inputs, width), conv(width, width, 3, stride), conv(width, 4 * width)[:2]
        )
        self.shortcut = nn.Identity() if inputs == 4 * width else conv(inputs, 4 * width, 1, stride)[:2]

    def forward(self, x: Tensor) -> Tensor:
        return (self.path(x) + self.shortcut(x)).relu()


class ResNet(Classifier):
    """By default ResNet-50."""

    side = 224

    def __init__(self, depths: Sequence[int] = (3, 4, 6, 3), classes: int = 1000) -> None:
        blocks, inputs = [], 64
        for stage, depth in enumerate(depths):
            for index in range(depth):
                blocks.append(Bottleneck(inputs, 64 << stage, 2 if stage and not index else 1))
                inputs = 256 << stage
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, classes)
        super().__init__(conv(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1), *blocks, *head)
