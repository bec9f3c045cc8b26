"""The language, each of the model's three terms, and the search, in miniature."""

import math
import random
from collections.abc import Callable
from typing import Any

import torch

from mlsys_kit import schedule
from mlsys_kit.lab.exercise import Exercise
from mlsys_kit.schedule.space import ceil_div


def _signals(rng: random.Random) -> tuple[torch.Tensor, torch.Tensor]:
    generator = torch.Generator().manual_seed(rng.randrange(2**31))
    channels, filters, length = rng.randint(2, 3), rng.randint(2, 4), rng.randint(10, 14)
    return torch.randn(channels, length, generator=generator), torch.randn(
        filters, channels, 3, generator=generator
    )


def evaluated(text: str, ranges: dict[str, int] | None = None, **inputs: torch.Tensor) -> Any:
    """What a student's index expression gives, in whichever order it names its inputs."""
    op = schedule.define(text, ranges=ranges)
    if set(op.inputs) != set(inputs):
        raise ValueError(f"The inputs must be called {' and '.join(inputs)}, not {' and '.join(op.inputs)}.")
    return op.reference(*(inputs[name] for name in op.inputs))


convolution = Exercise(
    _signals,
    lambda signal, weights: torch.conv1d(signal, weights, stride=2, dilation=3).relu(),
    [
        "With no stride or dilation it is O[f, t] = sum(I[c, t + r] * W[f, c, r]).",
        "The stride multiplies the output's position t, and the dilation multiplies the filter's position r.",
    ],
    {
        "The stride goes with t and the dilation with r.": lambda: (
            "O[f, t] = relu(sum(I[c, 3*t + 2*r] * W[f, c, r]))"
        ),
        "The relu comes after the sum.": lambda: "O[f, t] = sum(relu(I[c, 2*t + 3*r] * W[f, c, r]))",
        "The relu is missing.": lambda: "O[f, t] = sum(I[c, 2*t + 3*r] * W[f, c, r])",
    },
    run=lambda answer, signal, weights: evaluated(answer(), I=signal, W=weights),
    trials=5,
)


def _counted_reuse(filters: int, times: int, channels: int, taps: int) -> float:
    """By listing what the block touches, which a student should not need to do."""
    positions = {t + r for t in range(times) for r in range(taps)}
    return filters * times * channels * taps / (channels * len(positions) + filters * channels * taps)


reuse = Exercise(
    lambda rng: (rng.randint(2, 16), rng.randint(2, 32), rng.randint(1, 8), rng.choice([3, 5])),
    _counted_reuse,
    [
        "The block does one multiply-add for each f, t, c and r. It reads all the weights of its filters.",
        "Windows overlap: over 8 values of t and 3 of r, t + r has 10 values.",
    ],
    {
        "Neighbouring windows overlap, and what they share is loaded once.": lambda f, t, c, r: (
            f * t * c * r / (c * t * r + f * c * r)
        ),
        "The last window reaches taps - 1 elements past the block.": lambda f, t, c, r: (
            f * t * c * r / (c * t + f * c * r)
        ),
    },
)


def _balance(m: int, n: int, rows: int, columns: int, units: int) -> float:
    waves = ceil_div(ceil_div(m, rows) * ceil_div(n, columns), units)
    return m * n / (waves * units * rows * columns)


def _only_waves(m: int, n: int, rows: int, columns: int, units: int) -> float:
    return _balance(ceil_div(m, rows), ceil_div(n, columns), 1, 1, units)


balance = Exercise(
    lambda rng: (
        *(rng.randint(100, 2000) for _ in "mn"),
        *(rng.choice([32, 64, 128]) for _ in "mn"),
        rng.choice([2, 8, 40, 108]),
    ),
    _balance,
    [
        "Count the blocks, rounding up along each side. Then count the waves, rounding up again.",
        "Every unit is paid for a whole block in every wave. Only m * n of those outputs are wanted.",
    ],
    {
        "Units also stand idle in the last wave.": lambda m, n, rows, columns, _: _balance(
            m, n, rows, columns, 1
        ),
        "A block at the edge costs as much as a full one.": _only_waves,
    },
)


def _resident(
    rows: int, columns: int, depth: int, warps: int, *, spare: int = 24, value_bytes: int = 4
) -> int:
    registers, shared_bytes = rows * columns + spare * 32 * warps, 2 * (rows + columns) * depth * value_bytes
    return min(64 // warps, 65536 // registers, 163 * 1024 // shared_bytes)


resident = Exercise(
    lambda rng: (*(rng.choice([16, 32, 64, 128]) for _ in "mn"), rng.choice([16, 64]), rng.choice([2, 4, 8])),
    _resident,
    [
        "Work out what one block needs of warps, of registers and of shared memory.",
        "Each resource allows a whole number of blocks, and the scarcest decides.",
    ],
    {
        "Each of the block's threads needs its 24 other registers too.": lambda *block: _resident(
            *block, spare=0
        ),
        "Shared memory is counted in bytes, and a float32 has four.": lambda *block: _resident(
            *block, value_bytes=1
        ),
    },
)

Times = dict[str, float]


def _timings(rng: random.Random) -> tuple[Times, Times, int]:
    predicted = {name: round(rng.uniform(1, 3), 3) for name in "abcdefghij"}
    measured = {name: round(time * math.exp(rng.gauss(0, 0.3)), 3) for name, time in predicted.items()}
    return predicted, measured, rng.randint(2, 4)


def _searched(answer: Callable[..., str], predicted: Times, measured: Times, top_k: int) -> dict[str, object]:
    timed = []

    def measure(name: str) -> float:
        timed.append(name)
        return measured[name]

    return {"chose": answer(list(predicted), predicted.get, measure, top_k), "timed": len(timed)}


def _best_of_the_top(predicted: Times, measured: Times, top_k: int) -> dict[str, object]:
    top = sorted(predicted, key=predicted.__getitem__)[:top_k]
    return {"chose": min(top, key=measured.__getitem__), "timed": top_k}


search = Exercise(
    _timings,
    _best_of_the_top,
    [
        "`sorted` and `min` both take a `key`.",
        "Sort by `predict`, keep `top_k`, and take the least `measure`.",
    ],
    {
        "That times every schedule, which is what the model is there to avoid.": (
            lambda names, _predict, measure, _top_k: min(names, key=measure)
        ),
        "The model is only roughly right, so let the clock choose among its top few.": (
            lambda names, predict, _measure, _top_k: min(names, key=predict)
        ),
    },
    run=_searched,
)
