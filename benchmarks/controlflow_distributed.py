"""controlflow across devices, and swapping: `python -m benchmarks.controlflow_distributed [PART ...]`."""

import functools
import resource
import sys
from pathlib import Path

import torch

from mlsys_kit import controlflow as cf
from mlsys_kit.experiments import controlflow as experiments
from mlsys_kit.hardware.devices import core_count, default_device
from mlsys_kit.hardware.ranks import RankError
from mlsys_kit.hardware.timing import compare, measure
from mlsys_kit.workloads.spread_loops import Pipeline, StackedLSTM

DEVICE = default_device()
BATCH, WIDTH = 64, 512
CAP_BYTES, BUDGET_BYTES = 256 * 2**20, 32 * 2**20


def pipeline():
    """Two stages on two core groups, at several stage times."""
    trips, width = 400, 256
    model = Pipeline(["cpu:0", "cpu:1"], width).requires_grad_(False)
    for batch in (20, 80, 320):
        x = torch.randn(batch, width)
        torch.set_num_threads(max(core_count() // 2, 1))
        stage_us = 1e6 * measure(functools.partial(torch.addmm, x, x, model.weights[0])).median_s
        torch.set_num_threads(core_count())
        functions = {n: cf.function(model, parallel_iterations=n) for n in (1, 32)} | {"Python": model}
        times = compare({n: functools.partial(f, x, torch.tensor(trips)) for n, f in functions.items()})
        one, many, python = (1e6 * timing.median_s / trips for timing in times.values())
        print(
            f"stage {stage_us:.0f} us: limit 1 {one:.0f} us a trip, limit 32 {many:.0f} ({one / many:.2f}x); "
            f"a Python loop on all cores {python:.0f}"
        )


def _training(length, swap_memory):
    torch.manual_seed(0)
    model = StackedLSTM(1, WIDTH).to(DEVICE)
    xs = torch.randn(1, BATCH, WIDTH, device=DEVICE).expand(length, -1, -1)
    return experiments.training_step(cf.function(model, swap_memory=swap_memory), (xs,), model.parameters())


def swap_time():
    """The same sequence with and without swapping, with every core computing and with one left free."""
    for threads in (core_count(), max(core_count() - 1, 1)):
        torch.set_num_threads(threads)
        steps = {swap: _training(300, swap) for swap in (False, BUDGET_BYTES)}
        torch.testing.assert_close(*(step() for step in steps.values()), rtol=1e-4, atol=1e-5)
        plain, swapped = (
            1e3 * t.median_s / 300 for t in compare(steps, DEVICE, warmup=0, repeats=5).values()
        )
        print(
            f"{threads} threads: {plain:.2f} ms a trip, {swapped:.2f} swapping ({swapped / plain - 1:+.1%})"
        )
    torch.set_num_threads(core_count())


def _fits(length, swap_memory):
    """Runs in a process of its own, which may allocate CAP_BYTES more than it needs for a short sequence."""
    _training(8, swap_memory)()
    step = _training(length, swap_memory)
    if DEVICE == "cuda":
        total_bytes = torch.cuda.get_device_properties().total_memory
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + CAP_BYTES) / total_bytes)
    else:
        held_bytes = 1024 * int(Path("/proc/self/status").read_text().partition("VmData:")[2].split()[0])
        resource.setrlimit(resource.RLIMIT_DATA, (held_bytes + CAP_BYTES,) * 2)
    return all(gradient.isfinite().all() for gradient in step())


def swap_length():
    """Under a real cap on the process's memory (Linux), or on the GPU's."""
    for swap_memory, lengths in ((False, (100, 200, 300)), (BUDGET_BYTES, (2400,))):
        for length in lengths:
            try:
                outcome = "trains" if cf.run_ranks(1, _fits, length, swap_memory)[0] else "is not finite"
            except RankError as error:
                outcome = f"fails: {str(error).strip().splitlines()[-1][:110]}"
            print(f"swap_memory={swap_memory}: length {length} {outcome}")


def table(experiment):
    def show():
        rows = experiment(device=DEVICE)
        print(rows[rows["origin"].str.startswith("measured")].drop(columns="origin").to_string(index=False))

    return show


PARTS = {
    "pipeline": pipeline,
    "swap-time": swap_time,
    "swap-length": swap_length,
    "unrolled": table(experiments.dynamic_overhead),
    "layers": table(experiments.layer_per_device),
    "ranks": table(experiments.rank_scaling),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        print(f"\n{name}")
        PARTS[name]()
