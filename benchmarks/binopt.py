"""binopt beside the unspecialised kernel and torch: `python -m benchmarks.binopt PART [--device cuda]`."""

import argparse
import itertools
import statistics
import time

import pandas as pd
import torch

from mlsys_kit import binopt
from mlsys_kit.binopt.cubin import Cubin
from mlsys_kit.binopt.signature import dimensions
from mlsys_kit.binopt.targets import Gpu
from mlsys_kit.binopt.variants import rewrite
from mlsys_kit.experiments import binopt as experiments
from mlsys_kit.hardware import devices, timing
from mlsys_kit.workloads.convolutions import LAYERS, Layer, launch_of

HEADLINE = ("im2col", "depthwise", "max_pool")


def show(table):
    speedups = table.pivot_table("speedup", ["kernel", "layer"], "variant", sort=False)
    original = table.query("variant == 'original'").set_index(["kernel", "layer"])["time_us"]
    print(speedups.assign(original=original).rename(columns={"original": "original_us"}).round(2).to_string())
    means = experiments.mean_speedups(table).pivot_table("speedup", "kernel", "variant", sort=False)
    means.loc["all"] = means.agg(statistics.geometric_mean)
    print("\ngeometric means\n", means.round(2).to_string())


def kernels(device):
    show(pd.concat(experiments.kernels(name, device=device, repeats=15) for name in HEADLINE))


def others(device):
    direct = experiments.kernels("direct", device=device, batch=1 if device == "cpu" else None)
    show(
        pd.concat(
            [experiments.kernels("col2im", device=device), direct, experiments.whole_layers(device=device)]
        )
    )


def ready(device):
    table = pd.concat(experiments.readiness(name, device=device, repeats=7) for name in HEADLINE)
    table = table.pivot_table("ready_ms", ["kernel", "layer"], "variant", sort=False)
    print(table.assign(ratio=table["recompiled"] / table["patched"]).round(2).to_string())


def cubins(_device):
    """What needs no card: from values to a finished cubin. Loading it is left out on both sides."""
    for name in HEADLINE:
        kernel = binopt.Kernel.built_in(name)
        values = launch_of(name, LAYERS["resnet-conv4"], 1).values(kernel)
        for arch in ("sm_80", "sm_90", "sm_100"):
            patch_s, recompile_s = cubin_times(kernel, values, Gpu(torch.device("cuda"), arch))
            print(
                f"{name} {arch}: patch {patch_s * 1e6:.0f} us, recompile {recompile_s * 1e3:.1f} ms,",
                f"ratio {recompile_s / patch_s:.0f}",
            )


def cubin_times(kernel, values, target):
    template = rewrite(kernel.analysis, values, "patch")
    cubin = Cubin.of(target.compile(kernel.program, template.module))
    calls = {
        "patch": lambda: cubin.patched(template.recipe.fill(values)),
        "recompile": lambda: target.compile(
            kernel.program, rewrite(kernel.analysis, values, "recompile").module
        ),
    }
    return [measured.median_s for measured in timing.compare(calls).values()]


def dispatch(device):
    """A launch with no work to do, through `Kernel` and as the bare call of already packed arguments."""
    launch = launch_of("im2col", LAYERS["resnet-conv4"], 1, device)
    arguments, sizes = (*launch.tensors, 0, *launch.scalars[1:]), dimensions((1, 1))
    adaptive, plain, drifting = (binopt.Kernel.built_in("im2col", adaptive=on) for on in (True, False, True))
    special = plain.specialize(
        launch.values(plain) | {"n": 0, "gridDim.x": 1, "blockDim.x": 1}, device=device
    )
    run, packed = plain.dispatcher(device).builder.original, plain.signature.pack(sizes, arguments)[1]
    always_new = itertools.cycle([(*launch.tensors, -n, *launch.scalars[1:]) for n in range(5000)])
    calls = {
        "bare": lambda: run(sizes, packed),
        "adaptive": lambda: adaptive[1, 1](*arguments),
        "adaptive, one value always new": lambda: drifting[1, 1](*next(always_new)),
        "adaptive=False": lambda: plain[1, 1](*arguments),
        "specialize": lambda: special[1, 1](*arguments),
    }
    for _ in range(200):
        for call in calls.values():
            call()
        adaptive.wait()
    times = timing.compare(calls, repeats=21, sample_s=0.01)
    for name, measured in times.items():
        print(
            f"{name}: {measured.median_s * 1e6:.2f} us,",
            f"{(measured.median_s - times['bare'].median_s) * 1e6:+.2f}",
        )


def shapes(device):
    """200 shapes, 50 launches of each, while the worker builds: how long the slowest launches take."""
    launches = [
        launch_of("im2col", Layer(1, 8 + i % 20, 1, 1 + i // 40, i // 20 % 2, 1, (2, 0, 2), 1), 1, device)
        for i in range(200)
    ]
    for adaptive in (False, True):
        kernel, times_us = binopt.Kernel.built_in("im2col", adaptive=adaptive), []
        kernel.dispatcher(device)
        for launch in launches:
            for _ in range(50):
                start_s = time.perf_counter()
                launch.on(kernel)
                times_us.append((time.perf_counter() - start_s) * 1e6)
        kernel.wait()
        print(f"{adaptive=}: us", pd.Series(times_us).quantile([0.5, 0.99, 0.999, 1]).round().to_dict())
        print(kernel.report()["method"].value_counts().to_dict())


if __name__ == "__main__":
    parts = {part.__name__: part for part in (kernels, others, ready, cubins, dispatch, shapes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--device", default=devices.default_device())
    options = parser.parse_args()
    print(devices.describe(options.device), f"({torch.get_num_threads()} threads), torch {torch.__version__}")
    for name in options.parts:
        print(f"\n== {name}")
        parts[name](options.device)
