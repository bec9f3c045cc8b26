"""binopt beside the unspecialised kernel and torch: `python -m benchmarks.binopt PART [--device cuda]`."""

import argparse
import ctypes
import functools
import itertools
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import pandas as pd
import torch

from mlsys_kit import binopt
from mlsys_kit.binopt.cubin import Cubin
from mlsys_kit.binopt.signature import dimensions
from mlsys_kit.binopt.targets import Gpu
from mlsys_kit.binopt.variants import rewrite
from mlsys_kit.experiments import binopt as experiments
from mlsys_kit.experiments.binopt import HEADLINE
from mlsys_kit.hardware import devices, timing
from mlsys_kit.workloads.convolutions import LAYERS, Layer, launch_of

INDEX = "int i = blockIdx.x * blockDim.x + threadIdx.x;"
# Kernels as users write them, on 300 x 500 floats: the last block is ragged. Each is a body and its scalars.
OWN = {
    "transpose": ("if (i < h * w) y[i % w * h + i / w] = x[i];", {"h": 300, "w": 500}),
    "bias and ReLU": (
        "if (i < n) y[i] = fmaxf(x[i] + x[i / hw % c], 0);",
        {"n": 150_000, "c": 30, "hw": 625},
    ),
    "scale": ("for (; i < n; i += blockDim.x * gridDim.x) y[i] = 2 * x[i] + 1;", {"n": 150_000}),
    "upsample": ("if (i < n) y[i] = x[i / w / s * w + i % w / s];", {"n": 150_000, "w": 500, "s": 2}),
    "stencil": (
        """int r = i / w, c = i % w; bool inside = r > 0 && c > 0 && r < h - 1 && c < w - 1;
        if (r < h) y[i] = inside ? x[i - 1] + x[i + 1] + x[i - w] + x[i + w] : x[i];""",
        {"h": 300, "w": 500},
    ),
    "matrix product": (
        """if (i >= m * n) return; float sum = 0;
        for (int j = 0; j < k; ++j) sum += x[i / n * k + j] * x[j * n + i % n]; y[i] = sum;""",
        {"m": 300, "n": 500, "k": 64},
    ),
    "GELU": ("if (i < n) y[i] = x[i] / 2 * (1 + erff(x[i] * 0.7071f));", {"n": 150_000}),
    "escape time": (
        """if (i >= n) return; float z = 0; int j = 0;
        for (; j < most && z < 2; ++j) z = z * z + x[i]; y[i] = j;""",
        {"n": 150_000, "most": 50},
    ),
}
HOST_BUILD = """#include <algorithm>
#include <cmath>
#include <bit>
using std::min, std::max, std::isnan;
#define __global__ static inline __attribute__((always_inline))
#define __int_as_float std::bit_cast<float>
struct Dim {{ unsigned x; }};
{source}
extern "C" void run(float** tensors, const int* scalars) {{
  for (unsigned block = 0; block < {blocks}; ++block)
    for (unsigned thread = 0; thread < {threads}; ++thread)
      {name}({{{blocks}}}, {{{threads}}}, {{block}}, {{thread}}, {arguments});
}}"""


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


def own(device):
    x = torch.randn(150_000, generator=torch.Generator().manual_seed(0)).to(device)
    y, rows = torch.empty_like(x), {}
    for name, (body, scalars) in OWN.items():
        parameters = "".join(f", int {scalar}" for scalar in scalars)
        source = f"__global__ void f(const float* x, float* y{parameters}) {{ {INDEX} {body} }}"
        original, adaptive = (binopt.Kernel(source, "f", adaptive=on) for on in (False, True))
        patched = original.specialize(scalars | {"gridDim.x": 586, "blockDim.x": 256}, device=device)
        launchers = {"original": original, "patched": patched, "settled": adaptive}
        calls = {k: functools.partial(v[586, 256], x, y, *scalars.values()) for k, v in launchers.items()}
        for _ in range(experiments.SETTLED_AFTER):
            calls["settled"]()
            adaptive.wait()
        times = timing.compare(calls, device, repeats=15)
        rows[name] = {label: times["original"].median_s / times[label].median_s for label in times}
    table = pd.DataFrame(rows).T.drop(columns="original")
    table.loc["geometric mean"] = table.agg(statistics.geometric_mean)
    print(table.round(2).to_string())


def compiler(_device):
    """On one thread, beside the same source built by g++: with its values as arguments, and as constants."""
    threads, rows = torch.get_num_threads(), {}
    torch.set_num_threads(1)
    for name, layer in itertools.product(HEADLINE, LAYERS):
        kernel = binopt.Kernel.built_in(name, adaptive=False)
        launch = launch_of(name, LAYERS[layer], LAYERS[layer].batch_on("cpu"))
        recompiled = kernel.specialize(launch.values(kernel), "recompile", "cpu")
        calls = {
            "original": functools.partial(launch.on, kernel),
            "recompiled": functools.partial(launch.on, recompiled),
            "g++": host_build(kernel, launch, constants=False),
            "g++, constants": host_build(kernel, launch, constants=True),
        }
        for call in calls.values():
            launch.tensors[-1].zero_()
            call()
            torch.testing.assert_close(launch.tensors[-1], launch.torch_op(), atol=1e-3, rtol=0)
        times = timing.compare(calls)
        rows[name, layer] = {label: times["original"].median_s / times[label].median_s for label in times}
    torch.set_num_threads(threads)
    table = pd.DataFrame(rows).T.drop(columns="original")
    print(table.round(2).to_string(), table.agg(statistics.geometric_mean).round(2).to_string(), sep="\n")


def host_build(kernel, launch, constants):
    name, numbers = kernel.program.name, (*launch.scalars, launch.blocks, 256)
    *scalars, blocks, threads = (n if constants else f"(unsigned)scalars[{i}]" for i, n in enumerate(numbers))
    text = HOST_BUILD.format(
        source=kernel.program.source.replace(
            f"{name}(", f"{name}(Dim gridDim, Dim blockDim, Dim blockIdx, Dim threadIdx, "
        ),
        name=name,
        blocks=blocks,
        threads=threads,
        arguments=", ".join([*(f"tensors[{i}]" for i in range(len(launch.tensors))), *map(str, scalars)]),
    )
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        flags = ["-std=c++20", "-O3", "-march=native", "-shared", "-fPIC", "-x", "c++"]
        subprocess.run(["g++", *flags, "-", "-o", library], input=text, text=True, check=True)
        run = ctypes.CDLL(str(library)).run
    tensors = (ctypes.c_void_p * len(launch.tensors))(*(tensor.data_ptr() for tensor in launch.tensors))
    return functools.partial(run, tensors, (ctypes.c_int * len(numbers))(*numbers))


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
    parts = {
        part.__name__: part for part in (kernels, others, own, compiler, ready, cubins, dispatch, shapes)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--device", default=devices.default_device())
    options = parser.parse_args()
    print(devices.describe(options.device), f"({torch.get_num_threads()} threads), torch {torch.__version__}")
    for name in options.parts:
        print(f"\n== {name}")
        parts[name](options.device)
