"""The experiments of lab 5. The paper names no layers, so the five here are a reconstruction."""

import functools
import statistics
import time
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd
import torch
from torch import nn

from mlsys_kit import binopt
from mlsys_kit.binopt.dispatch import STAYS_HOT_AFTER, TRIAL_PAIRS
from mlsys_kit.binopt.variants import Method, Variant
from mlsys_kit.experiments import papers
from mlsys_kit.hardware import devices, origin, timing
from mlsys_kit.workloads.convolutions import LAYERS, Launch, launch_of

METHODS: dict[str, Method] = {"patched": "patch", "as arguments": "arguments", "recompiled": "recompile"}
HEADLINE = ("im2col", "depthwise", "max_pool")
SETTLED_AFTER = STAYS_HOT_AFTER + 2 * TRIAL_PAIRS + 4  # launches, if no build is late


def _launch(name: str, layer: str, device: str, batch: int | None) -> Launch:
    return launch_of(name, LAYERS[layer], batch or LAYERS[layer].batch_on(device), device)


def _with_speedup(times: dict[str, timing.Timing], device: str, **labels: str) -> Iterator[dict[str, object]]:
    for variant, measured in times.items():
        yield labels | {
            "variant": variant,
            "time_us": measured.median_s * 1e6,
            "spread_us": measured.spread_s * 1e6,
            "speedup": times["original"].median_s / measured.median_s,
            "origin": origin.measured(device),
        }


def kernels(
    name: str, layers: Iterable[str] = LAYERS, device: str = "cpu", batch: int | None = None, repeats: int = 9
) -> pd.DataFrame:
    """A built-in kernel at each layer's sizes: each variant, the one that `Kernel` settles on, and torch."""
    original, adaptive = (binopt.Kernel.built_in(name, adaptive=adapts) for adapts in (False, True))
    rows: list[dict[str, object]] = []
    for layer in layers:
        launch = _launch(name, layer, device, batch)
        for _ in range(SETTLED_AFTER):
            launch.on(adaptive)
            adaptive.wait()
        variants = {
            label: original.specialize(launch.values(original), m, device) for label, m in METHODS.items()
        }
        launchers: dict[str, binopt.Kernel | binopt.SpecializedKernel]
        launchers = {"original": original, **variants, "settled": adaptive}
        expected = launch.on(original).clone()
        for label, launcher in launchers.items():
            launch.tensors[-1].fill_(torch.nan)
            if not torch.equal(launch.on(launcher).view(torch.int32), expected.view(torch.int32)):
                raise AssertionError(f"The {label} variant of {name} changed the result on {layer}.")
        calls = {label: functools.partial(launch.on, launcher) for label, launcher in launchers.items()}
        times = timing.compare({**calls, "torch": launch.torch_op}, device, repeats=repeats, queued=True)
        rows += _with_speedup(times, device, kernel=name, layer=layer)
    return pd.DataFrame(rows)


@torch.no_grad()
def whole_layers(
    layers: Iterable[str] = LAYERS, device: str = "cpu", batch: int | None = None, repeats: int = 9
) -> pd.DataFrame:
    """A forward pass of `binopt.Conv2d`: im2col, and then a matrix product that nothing here changes."""
    rows: list[dict[str, object]] = []
    for name in layers:
        layer = LAYERS[name]
        sizes = (layer.channels, layer.filters, layer.kernel, layer.stride, layer.pad)
        settled = binopt.Conv2d(*sizes, device=device)
        original, theirs = (
            binopt.Conv2d(*sizes, adaptive=False, device=device),
            nn.Conv2d(*sizes, device=device),
        )
        image = _launch("im2col", name, device, batch).tensors[0]
        for _ in range(SETTLED_AFTER):
            settled(image)
            settled.kernels["im2col"].wait()
        modules = {"original": original, "settled": settled, "torch": theirs}
        calls = {label: functools.partial(module, image) for label, module in modules.items()}
        rows += _with_speedup(
            timing.compare(calls, device, repeats=repeats), device, kernel="whole layer", layer=name
        )
    return pd.DataFrame(rows)


def mean_speedups(table: pd.DataFrame) -> pd.DataFrame:
    """Geometric means over the layers."""
    groups = table.groupby(["kernel", "variant", "origin"], sort=False, as_index=False)
    return groups["speedup"].agg(statistics.geometric_mean)


def five_layers(quick: bool = False, device: str | None = None) -> pd.DataFrame:
    """The paper's experiment: a row for each kernel, layer and variant, their means, and the paper's mean."""
    device = device or devices.default_device()
    layers = ["lenet-conv2", "resnet-conv4"] if quick else list(LAYERS)
    tables = [kernels(name, layers, device) for name in (HEADLINE[::2] if quick else HEADLINE)]
    if not quick:  # on a CPU, one image of a ResNet layer already takes a tenth of a second
        batch = 1 if torch.device(device).type == "cpu" else None
        tables.append(kernels("direct", layers, device, batch, repeats=3))
    table = pd.concat([*tables, whole_layers(layers, device)])
    paper = papers.published("binopt_gain")
    paper = paper[["origin"]].assign(kernel="five layers", variant="paper", speedup=1 + paper["value"] / 100)
    return pd.concat(
        [table, pd.concat([mean_speedups(table), paper]).assign(layer="mean")], ignore_index=True
    )


def swap(name: str, layer: str, seconds: float = 1.0, device: str = "cpu") -> pd.DataFrame:
    """A program that launches a new `Kernel` again and again and never waits: each time, and what ran."""
    kernel, launch = binopt.Kernel.built_in(name), _launch(name, layer, device, None)
    dispatcher, rows = kernel.dispatcher(device), list[tuple[int, float, str]]()
    threads, end_s = torch.get_num_threads(), time.perf_counter() + seconds
    torch.set_num_threads(max(1, min(threads, devices.core_count() - 1)))  # the paper's idle core
    try:
        while time.perf_counter() < end_s:
            before = {variant: variant.launches for variant in dispatcher.variants}
            time_s = timing.measure(lambda: launch.on(kernel), device, warmup=0, repeats=1).median_s
            ran = next((v for v, count in before.items() if v.launches > count), dispatcher.original)
            rows.append((len(rows) + 1, time_s * 1e6, ran.method))
    finally:
        torch.set_num_threads(threads)
    kernel.wait()
    return pd.DataFrame(rows, columns=["launch", "time_us", "method"]).assign(origin=origin.measured(device))


def readiness(
    name: str, layers: Iterable[str] = LAYERS, device: str = "cpu", repeats: int = 5
) -> pd.DataFrame:
    """From determined values to loaded code, once a template exists."""
    kernel, rows = binopt.Kernel.built_in(name, adaptive=False), []
    builder = kernel.dispatcher(device).builder
    for layer in layers:
        values = _launch(name, layer, device, None).values(kernel)
        for label in ("patched", "recompiled"):
            builds = [Variant(label, values) for _ in range(repeats + 1)]
            for variant in builds:
                builder.build(variant, METHODS[label])
            ready_s = statistics.median(variant.ready_s or 0.0 for variant in builds[1:])
            rows.append((name, layer, label, ready_s * 1e3, origin.measured(device)))
    return pd.DataFrame(rows, columns=["kernel", "layer", "variant", "ready_ms", "origin"])


def break_even(times: pd.DataFrame, ready: pd.DataFrame) -> pd.DataFrame:
    """The launches after which a variant has saved the time it took to make; infinite if it is no faster."""
    table = times.merge(ready.drop(columns="origin"))
    saved_us = (table["time_us"] * (table["speedup"] - 1)).clip(lower=0)
    return table.assign(saved_us=saved_us, launches=np.ceil(table["ready_ms"] * 1e3 / saved_us))
