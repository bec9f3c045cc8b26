"""Beside the baselines and torch: `python -m benchmarks.schedule PART [--device cuda] [--only TEXT]`."""

import argparse
import functools
import os
import statistics
import tempfile
import time

import pandas as pd
import torch

from benchmarks import schedule_recorded, schedule_shapes
from mlsys_kit import schedule
from mlsys_kit.experiments import schedule as experiments
from mlsys_kit.hardware import devices, timing


def show(table):
    print(table.drop(columns="origin", errors="ignore").to_string(float_format="{:.3g}".format), "\n")


def searches(device, wanted):
    """Every schedule of ten shapes is timed, and each search is replayed on those times."""
    held_out = {name: operator for name, operator in schedule_shapes.HELD_OUT.items() if wanted(name)}
    report_searches([experiments.sweep(name, operator, device) for name, operator in held_out.items()])


def report_searches(sweeps):
    quality = experiments.picks(experiments.predictions(sweeps=sweeps)).set_index("operator")
    quality = quality.drop(columns="origin")
    show(pd.concat([quality, quality.agg(["mean", "min"])]))
    raced = experiments.race(experiments.progress(sweeps=sweeps))
    for column in ("good_enough_s", "stops_s", "at_equal_time", "at_the_end"):
        table = raced.pivot_table(column, "operator", "method", sort=False)
        table["genetic / model"] = table["genetic"] / table["model"]
        if column == "good_enough_s":  # the most that any model could gain: free, and right the first time
            ideal_s = [s.listing_s + statistics.median(t.cost_s for t in s.trials.values()) for s in sweeps]
            table["genetic / ideal"] = table["genetic"] / ideal_s
        print(column)
        show(pd.concat([table, table.agg(statistics.geometric_mean).to_frame("geometric mean").T]))


def recorded(_device, _wanted):
    show(schedule_recorded.recorded())


def against_torch(device, wanted):
    rows = [
        experiments.against_torch({name: operator}, device).assign(family=family)
        for family, name, operator in schedule_shapes.listed(device)
        if wanted(f"{family} {name}")
    ]
    report_families(pd.concat(rows))


def report_families(rows):
    table = rows.set_index(["family", "operator"]).sort_index(level=0, sort_remaining=False)
    show(table[["tuning_s", "ours_s", "torch_s", "speedup", "torch_way"]])
    print(f"median tuning time: {table['tuning_s'].median():.2f} s\n")
    for label, part in ("all", table), ("where torch takes a millisecond", table[table["torch_s"] >= 1e-3]):
        print(label)
        show(part.groupby("family")["speedup"].agg(["count", statistics.geometric_mean, "min", "max"]))


def compiled(device, wanted):
    """One operator of each kind under `torch.compile(mode="max-autotune")`, from an empty cache."""
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        torch.compile(torch.sin)(torch.ones(8, device=device))  # its one-off start is not tuning
        for name, (operator, way) in schedule_shapes.COMPILED.items():
            if not wanted(name):
                continue
            inputs, start_s = operator.inputs(device), time.perf_counter()
            rival = torch.compile(way, mode="max-autotune", dynamic=False)
            expected, compile_s = rival(*inputs), time.perf_counter() - start_s
            kernel = schedule.tune(operator.op, *inputs, use_cache=False)
            torch.testing.assert_close(kernel(*inputs), expected, rtol=1e-2, atol=1e-2)
            times = timing.compare({f: functools.partial(f, *inputs) for f in (kernel, rival)}, device)
            ours_s, theirs_s = times[kernel].median_s, times[rival].median_s
            rows.append([name, kernel.tuning_s, compile_s, ours_s, theirs_s, theirs_s / ours_s])
    show(pd.DataFrame(rows, columns=["operator", "tuning_s", "compile_s", "ours_s", "compiled_s", "speedup"]))


def calls(device, _wanted):
    """On 2x2 inputs the kernel takes no time, so what is left is the cost of a call."""
    a = torch.ones(2, 2, device=device)
    kernel = schedule.tune(schedule.einsum("mk,kn->mn"), a, a, top_k=1)
    ways = {"kernel": kernel, "as_torch_op": kernel.as_torch_op(), "torch.mm": torch.mm}
    times = timing.compare(
        {name: functools.partial(way, a, a) for name, way in ways.items()}, device, repeats=15
    )
    print(*(f"{name}: {took.median_s * 1e6:.1f} us" for name, took in times.items()), sep="\n")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (searches, recorded, against_torch, compiled, calls)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--only", nargs="+", default=[""], help="operators whose family or name has this text"
    )
    arguments = parser.parse_args()
    print(
        f"{devices.describe(arguments.device)}; torch {torch.__version__}, {torch.get_num_threads()} threads"
    )
    for name in arguments.parts:
        parts[name](arguments.device, lambda text: any(only in text for only in arguments.only))
