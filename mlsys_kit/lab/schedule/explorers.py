"""The explorers of lab 3."""

import functools
import math
from dataclasses import replace

import pandas as pd
import torch

from mlsys_kit import schedule
from mlsys_kit.hardware import origin, timing
from mlsys_kit.hardware.descriptions import GPUS, Device, description
from mlsys_kit.lab.explorer import Explorer, Progress, choice, slider
from mlsys_kit.schedule import Schedule, lowering, ranking
from mlsys_kit.schedule.nest import Nest
from mlsys_kit.views import schedule as views
from mlsys_kit.workloads.operators import Way

PRODUCT = schedule.define("C[m, n] = sum(A[m, k] * B[k, n])")
SIZES = M, N, K = 1000, 900, 512
_SHAPES = (M, K), (K, N)
_MOST_ATTEMPTS = 6
_PRESET_OPERATORS: dict[str, tuple[str, list[tuple[int, ...]]]] = {
    "product": (PRODUCT.text, [(4096, 4096), (4096, 4096)]),
    "long dot products": ("Y[n] = sum(A[n, k] * B[n, k])", [(4, 2**22), (4, 2**22)]),
    "min-plus": ("C[m, n] = min(A[m, k] + B[k, n])", [(1024, 1024), (1024, 1024)]),
    "convolution": (
        "O[n, f, h, w] = relu(sum(I[n, c, h + r, w + s] * W[f, c, r, s]) + bias[f])",
        [(32, 64, 58, 58), (64, 64, 3, 3), (64,)],
    ),
}


@functools.cache
def _ranked(target: Device) -> tuple[Nest, list[Schedule]]:
    inputs = (torch.empty(shape, device="meta") for shape in _SHAPES)
    (nest,) = lowering.problem(PRODUCT, *inputs, device=target).nests
    return nest, ranking.ranked(nest, target)


def _with_block(target: Device, rows: int, columns: int, depth: int) -> Schedule | None:
    """This block, and the model's choice of all else. None if it is outside a card's space."""
    _, ranked = _ranked(target)
    if target.is_gpu:
        tiles = {"batch": 1, "rows": rows, "columns": columns, "depth": depth}
        # A split reduction would make more blocks than the picture shows.
        return next((chosen for chosen in ranked if chosen.tiles == tiles and chosen.split == 1), None)
    best = next(chosen for chosen in ranked if chosen.vector == "n")
    tiles = {"m": rows, "n": columns, "k": depth}
    registers = {index: min(size, tiles[index]) for index, size in best.registers.items()}
    return replace(best, tiles=tiles, registers=registers, prefetched=(), split=1)


def _why_not(target: Device, depth: int) -> str:
    deepest = max(chosen.tiles["depth"] for chosen in _ranked(target)[1])
    if depth > deepest:
        return f"On the {target.name}, the search tries no step deeper than {deepest}."
    return f"The {target.name} has too few registers or too little shared memory for this block."


def tiles(device: str) -> Explorer:
    """A block's three sides, on this machine or on a card that is elsewhere."""
    targets = {"this machine": description(device), **GPUS}
    for target in targets.values():
        _ranked(target)  # ahead of time, since it is too slow for a control

    def draw(name: str, rows: int, columns: int, depth: int) -> object:
        target = targets[name]
        if not (chosen := _with_block(target, rows, columns, depth)):
            return _why_not(target, depth)
        score = ranking.score(_ranked(target)[0], chosen, target)
        return [views.tiling(SIZES, (rows, columns, depth), target, score), str(chosen)]

    controls = {
        "name": choice("device", targets, "A100"),
        "rows": slider("block rows", [16, 32, 64, 128, 256], 128),
        "columns": slider("block columns", [16, 32, 64, 128, 256], 64),
        "depth": slider("depth of a step", [16, 32, 64, 128, 256, 512], 32),
    }
    return Explorer(draw, controls)


def build(sliders: Explorer, device: str) -> Explorer:
    """Build the block that the `tiles` explorer shows, and time it beside the model's pick and torch."""
    target, inputs = description(device), [torch.randn(shape, device=device) for shape in _SHAPES]
    kernels = {"the model's first pick": schedule.tune(PRODUCT, *inputs, top_k=1)}

    def draw(rows: int, columns: int, depth: int, progress: Progress, held: int = 0) -> object:
        if not (chosen := _with_block(target, rows, columns, depth)):
            return _why_not(target, depth)
        name = f"{rows} x {columns} x {depth}"
        if not target.is_gpu:  # on a GPU, Triton decides what each thread holds
            chosen = replace(chosen, registers={**chosen.registers, "m": held})
            name += f", {held} rows in registers"
        kernels[name] = schedule.build(PRODUCT, *inputs, schedules=[chosen])
        torch.testing.assert_close(kernels[name](*inputs), torch.mm(*inputs), rtol=1e-3, atol=1e-2)
        if len(kernels) > _MOST_ATTEMPTS:
            del kernels[list(kernels)[1]]
        progress(0.5)
        ways: dict[str, Way] = {"torch.mm": torch.mm, **kernels}
        times = timing.compare(
            {label: functools.partial(way, *inputs) for label, way in ways.items()}, device
        )
        predicted_s = {label: kernel.candidates["predicted_s"][0] for label, kernel in kernels.items()}
        table = [(k, 1e3 * predicted_s.get(k, math.nan), 1e3 * t.median_s) for k, t in times.items()]
        attempts = pd.DataFrame(table, columns=["attempt", "predicted_ms", "measured_ms"])
        return views.attempts(attempts.assign(origin=origin.measured(device)))

    controls = {side: sliders.controls[side] for side in ("rows", "columns", "depth")}
    if not target.is_gpu:
        controls["held"] = slider("rows in registers", [1, 2, 3, 4, 6, 8, 12, 16], 2)
    return Explorer(draw, controls, button="Build and time")


def presets() -> Explorer:
    """The ranking and the Triton code for a card that need not be here."""

    def draw(name: str, card: str, dtype: str, progress: Progress) -> list[object]:
        text, shapes = _PRESET_OPERATORS[name]
        op = schedule.define(text)
        inputs = [torch.empty(shape, dtype=getattr(torch, dtype), device="meta") for shape in shapes]
        table = schedule.rank(op, *inputs, device=card)
        source = schedule.generate(op, *inputs, device=card, schedules=[table["schedule"][0]]).source
        top = table.head(4).assign(predicted_us=(1e6 * table["predicted_s"]).round(1)).round(2)
        heading = f"{text}\n{origin.simulated(card)}; the model's first picks of {len(table)} schedules:"
        return [heading, top.drop(columns=["output", "predicted_s"]), source]

    controls = {
        "name": choice("operator", _PRESET_OPERATORS),
        "card": choice("card", GPUS, "A100"),
        "dtype": choice("type", ["float16", "float32", "float64"]),
    }
    return Explorer(draw, controls, button="Generate")
