"""The explorers of lab 5."""

import dataclasses

import pandas as pd
import torch

from mlsys_kit import binopt
from mlsys_kit.binopt.cubin import Cubin
from mlsys_kit.binopt.targets import Gpu
from mlsys_kit.binopt.variants import Method, rewrite
from mlsys_kit.experiments import binopt as experiments
from mlsys_kit.hardware import cuda
from mlsys_kit.lab import QUICK
from mlsys_kit.lab.explorer import Explorer, Progress, choice, slider, toggle
from mlsys_kit.views import binopt as views
from mlsys_kit.workloads.convolutions import KERNELS, LAYERS, launch_of

_LAYER = LAYERS["resnet-conv4"]
_GROUPS = {
    "kernel size": ("kernel_",),
    "output size": ("out_",),
    "image size": ("height", "width", "channels", "filters"),
    "pad, stride, dilation": ("pad_", "stride_", "dilation_"),
    "n and the grid": ("n", "gridDim", "blockDim"),
}


def determined() -> Explorer:
    """Tick the values that are determined, and see what follows in the source and in the PTX."""
    kernels = {name: binopt.Kernel.built_in(name, adaptive=False) for name in KERNELS}
    values = {name: launch_of(name, _LAYER, 1).values(kernel) for name, kernel in kernels.items()}

    def draw(name: str, method: Method, **ticked: bool) -> list[object]:
        starts = tuple(start for group, on in ticked.items() if on for start in _GROUPS[group])
        kernel = kernels[name]
        chosen = {key: value for key, value in values[name].items() if key.startswith(starts)}
        return [
            views.annotated(kernel.program.source, kernel.opportunities(chosen)),
            views.rewritten(kernel, chosen, method),
        ]

    controls = {"name": choice("kernel", KERNELS), "method": choice("method", ["recompile", "patch"])}
    return Explorer(draw, controls | {group: toggle(group, True) for group in _GROUPS})


def patched_bytes(arch: str = "sm_90") -> Explorer:
    """One cubin of im2col, patched for several image sizes. It is compiled here, with no need of a GPU."""
    kernel, pictures = binopt.Kernel.built_in("im2col", adaptive=False), dict[int, object]()
    sizes = (7, 14) if QUICK else (7, 14, 28, 56, 112)
    values = {
        size: launch_of("im2col", dataclasses.replace(_LAYER, size=size, channels=8), 1).values(kernel)
        for size in sizes
    }
    template = rewrite(kernel.analysis, values[sizes[0]], "patch")
    meanings = {hole: str(step) for hole, (step, _) in template.recipe.holes.items()}
    meanings |= {
        hole: f"top of {meanings[hole]}" for hole, (_, first) in template.recipe.holes.items() if first
    }
    code = cuda.assembler_version() and Gpu(torch.device("cuda"), arch).compile(
        kernel.program, template.module
    )
    listing = code and cuda.disassemble(code)
    for size in sizes:  # ahead of time, since the disassembler is too slow for a slider
        holes = template.recipe.fill(values[size])
        if code and listing:
            patched = cuda.disassemble(Cubin.of(code).patched(holes)) or ""
            pictures[size] = views.patched_code(listing, patched, meanings)
        else:
            table = pd.DataFrame({"holds": meanings, "value": holes})
            pictures[size] = [
                "NVIDIA's assembler and disassembler are not here, so these are the holes alone.",
                table,
            ]
    return Explorer(lambda size: pictures[size], {"size": slider("image size", sizes, 14)})


def swap(device: str) -> Explorer:
    """Every launch of a kernel that speeds itself up, until its last variant has been tried."""

    def draw(name: str, layer: str, progress: Progress) -> object:
        for seconds in (0.7, 2, 6):  # a slow or busy machine compiles for longer
            table = experiments.swap(name, layer, seconds, device)
            if (table["method"] == "recompile").any():
                break
            progress(0.5)
        return views.swap(table)

    controls = {"name": choice("kernel", KERNELS[:4]), "layer": choice("layer", LAYERS, "resnet-conv2")}
    return Explorer(draw, controls, button="Run")


def layers(times: pd.DataFrame) -> Explorer:
    """`times` has rows of `experiments.binopt.kernels`."""
    times = times.dropna(subset="time_us")

    def draw(name: str) -> list[object]:
        rows = times[times["kernel"] == name]
        table = rows.pivot_table("time_us", "layer", "variant", sort=False).round().astype(int)
        return ["Microseconds per launch:", table.rename_axis(index=None, columns=None)]

    return Explorer(draw, {"name": choice("kernel", times["kernel"].unique())})


def break_even(table: pd.DataFrame) -> Explorer:
    """`table` is from `experiments.binopt.break_even`."""

    def draw(name: str, layer: str) -> object:
        return views.break_even(table[(table["kernel"] == name) & (table["layer"] == layer)])

    controls = {
        "name": choice("kernel", table["kernel"].unique()),
        "layer": choice("layer", table["layer"].unique()),
    }
    return Explorer(draw, controls)
