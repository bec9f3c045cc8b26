"""Loops whose bodies span devices, and the long LSTM of the swapping experiment."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mlsys_kit import controlflow as cf


def count_everywhere(trips: Tensor, devices: Sequence[str], barrier: bool) -> list[Tensor]:
    """An all but empty loop: each device adds 1 to its own number. With a `barrier`, each then needs all."""

    def step(i: Tensor, numbers: list[Tensor]) -> tuple[Any, ...]:
        if barrier:
            numbers = [torch.stack(numbers).amin()] * len(numbers)
        counted = []
        for number, device in zip(numbers, devices, strict=True):
            with cf.device(device):
                counted.append(number + 1)
        return i + 1, counted

    return cf.while_loop(lambda i, _: i < trips, step, (0, [torch.zeros(()) for _ in devices]))[1]


class Pipeline(nn.Module):
    """One product on each device. It needs that device's last result, and this trip's from the one before."""

    def __init__(self, devices: Sequence[str], width: int) -> None:
        super().__init__()
        self.devices = list(devices)
        self.weights = nn.ParameterList(torch.randn(width, width) / width**0.5 for _ in devices)

    def forward(self, x: Tensor, trips: Tensor) -> Tensor:  # [batch, width]
        def step(i: Tensor, states: list[Tensor]) -> tuple[Any, ...]:
            passed = [x]
            for state, weight, device in zip(states, self.weights, self.devices, strict=True):
                with cf.device(device):
                    passed.append(torch.addmm(passed[-1], state, weight, alpha=0.5))
            return i + 1, passed[1:]

        return cf.while_loop(lambda i, _: i < trips, step, (0, [x] * len(self.devices)))[1][-1]


class StackedLSTM(nn.Module):
    """The top layer's final state. Layers are dealt to `devices` in equal runs, or all stay at home."""

    def __init__(self, layers: int, width: int, devices: Sequence[str] = ("rank:0",)) -> None:
        super().__init__()
        self.cells = nn.ModuleList(nn.LSTMCell(width, width) for _ in range(layers))
        self.devices = [devices[k * len(devices) // layers] for k in range(layers)]

    def step(self, states: list[Any], x: Tensor) -> list[Any]:
        following = []
        for cell, state, device in zip(self.cells, states, self.devices, strict=True):
            with cf.device(device):
                following.append(cell(x, state))
            x = following[-1][0]
        return following

    def forward(self, xs: Tensor, unrolled: bool = False) -> Tensor:  # [time, batch, width]
        states = [(torch.zeros_like(xs[0]),) * 2 for _ in self.cells]
        if not unrolled:
            return cf.foldl(self.step, states, xs)[-1][0]
        for x in xs.unbind():  # Python's own loop leaves a copy of the body in the graph for each step
            states = self.step(states, x)
        return states[-1][0]
