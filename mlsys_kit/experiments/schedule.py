"""Paper 3's experiments: how good the model's picks are, and how soon each search finds a fast kernel."""

import functools
import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace

import numpy as np
import pandas as pd
import torch

from mlsys_kit import schedule
from mlsys_kit.hardware import origin, timing
from mlsys_kit.hardware.descriptions import Device
from mlsys_kit.schedule import lowering, ranking
from mlsys_kit.schedule.bench import Bench, Trial
from mlsys_kit.schedule.memory import allocate
from mlsys_kit.schedule.nest import Nest, footprint
from mlsys_kit.schedule.search import search
from mlsys_kit.workloads.operators import Operator

GOOD_ENOUGH = 0.95  # of the best schedule's speed


@dataclass(frozen=True)
class Sweep:
    """Every schedule of one nest, built and timed once. Searches are then replayed on these trials."""

    name: str
    nest: Nest
    device: Device
    trials: dict[str, Trial]  # by the repr of the schedule
    listing_s: float
    ranking_s: float
    origin: str

    @property
    def best_s(self) -> float:
        return min(trial.measured_s for trial in self.trials.values())

    def replay(self, method: str, seed: int = 0) -> Iterable[tuple[float, float]]:
        """After each trial: the search's time so far, and its best speed as a share of the best of all."""
        elapsed_s, found_s, best_s = (
            self.listing_s + self.ranking_s * (method == "model"),
            math.inf,
            self.best_s,
        )
        for trial in search(self.nest, self.device, lambda chosen: self.trials[repr(chosen)], method, seed):
            elapsed_s, found_s = elapsed_s + trial.cost_s, min(found_s, trial.measured_s)
            yield elapsed_s, best_s / found_s


def sweep(name: str, operator: Operator, device: str = "cpu", passes: int = 1) -> Sweep:
    """An exhaustive search of an operator of one nest. Further `passes` keep the least time."""
    inputs = operator.inputs(device)
    posed = lowering.problem(operator.op, *inputs)
    (nest,) = posed.nests
    output = {nest.output.tensor: allocate(posed.layouts[nest.output.tensor], inputs[0].device)}
    bench = Bench(nest, posed.device, dict(zip(operator.op.inputs, inputs, strict=True)) | output)
    start_s = time.perf_counter()
    schedules = ranking.space(nest, posed.device).schedules
    listed_s = time.perf_counter()
    ranking.ranked(nest, posed.device)
    ranked_s = time.perf_counter()
    # In a random order, so that a slow spell of the machine does not fall on one kind of schedule.
    trials = {repr(trial.schedule): trial for trial in search(nest, posed.device, bench.trial, "random")}
    for again in schedules * (passes - 1):
        first = trials[repr(again)]
        trials[repr(again)] = replace(first, measured_s=min(first.measured_s, bench.trial(again).measured_s))
    return Sweep(
        name, nest, posed.device, trials, listed_s - start_s, ranked_s - listed_s, origin.measured(device)
    )


def predictions(done: Sweep) -> pd.DataFrame:
    """Predicted and measured time of every schedule, in the order that the model picks them."""
    rows = [
        {"pick": number, **asdict(ranking.score(done.nest, chosen, done.device))}
        | {"measured_s": done.trials[repr(chosen)].measured_s, "schedule": str(chosen)}
        for number, chosen in enumerate(ranking.ranked(done.nest, done.device), 1)
    ]
    return pd.DataFrame(rows).assign(operator=done.name, origin=done.origin)


def pick_quality(times_in_picking_order: Iterable[float]) -> dict[str, float]:
    """Speeds as shares of the best. That of 8 random picks is their exact expectation."""
    speeds = 1 / np.array(list(times_in_picking_order))
    speeds, count, picks = speeds / speeds.max(), len(speeds), min(8, len(speeds))
    # The best of the picks is the n-th slowest of all when the others come from the n - 1 below it.
    chances = np.array([math.comb(below, picks - 1) for below in range(count)], dtype=float) / math.comb(
        count, picks
    )
    return {
        "schedules": count,
        "first pick": speeds[0],
        "top 8": speeds[:8].max(),
        "8 random picks": float(np.sort(speeds) @ chances),
    }


def progress(done: Sweep, seeds: int = 9) -> pd.DataFrame:
    """The best speed so far against the time spent searching, for each method and seed."""
    runs = [("model", 0)] + [(method, seed) for method in ("genetic", "random") for seed in range(seeds)]
    rows = [
        {"method": method, "seed": seed, "search_s": elapsed_s, "share_of_best": share}
        for method, seed in runs
        for elapsed_s, share in done.replay(method, seed)
    ]
    return pd.DataFrame(rows).assign(operator=done.name, origin=done.origin)


def race(curves: pd.DataFrame, top_k: int = 8) -> pd.DataFrame:
    """From `progress`, medians over seeds: when each method is good enough, and when it stops.

    `at_equal_time` is its share of the best speed when the model has timed its `top_k`. A search that has
    timed nothing by then is credited with its first trial, and one never good enough with its whole time.
    """
    rows = []
    for name, runs in curves.groupby("operator", sort=False):
        budget_s = runs[runs["method"] == "model"]["search_s"].iloc[:top_k].iloc[-1]
        for (method, _), run in runs.groupby(["method", "seed"], sort=False):
            seconds, shares = run["search_s"].to_numpy(), run["share_of_best"].to_numpy()
            rows.append(
                {
                    "operator": name,
                    "method": method,
                    "origin": run["origin"].iloc[0],
                    "good_enough_s": seconds[min(np.searchsorted(shares, GOOD_ENOUGH), len(run) - 1)],
                    "stops_s": budget_s if method == "model" else seconds[-1],
                    "at_equal_time": shares[max(np.searchsorted(seconds, budget_s, "right") - 1, 0)],
                }
            )
    return pd.DataFrame(rows).groupby(["operator", "method", "origin"], sort=False).median().reset_index()


def against_torch(operators: Mapping[str, Operator], device: str = "cpu", repeats: int = 5) -> pd.DataFrame:
    """Tune each operator, check it, and time it in turns with every way of writing it in torch."""
    rows = []
    for name, operator in operators.items():
        inputs = operator.inputs(device)
        kernel = schedule.tune(operator.op, *inputs, use_cache=False)
        calls = {
            way: functools.partial(run, *inputs)
            for way, run in {"ours": kernel, **operator.torch_ways}.items()
        }
        ours = calls["ours"]()
        for way in operator.torch_ways:
            torch.testing.assert_close(ours, calls[way](), rtol=1e-2, atol=1e-2)
        del ours
        times_s = {way: took.median_s for way, took in timing.compare(calls, device, repeats=repeats).items()}
        fastest = min(operator.torch_ways, key=times_s.__getitem__)
        nests = kernel.program.problem.nests
        touched = [footprint(a, nest.extents) for nest in nests for a in (*nest.operands, nest.output)]
        rows.append(
            {
                "operator": name,
                "tuning_s": kernel.tuning_s,
                "ours_s": times_s["ours"],
                "torch_s": times_s[fastest],
                "torch_way": fastest,
                "speedup": times_s[fastest] / times_s["ours"],
                "instructions": sum(nest.size(nest.extents) * nest.costs[0] for nest in nests),
                "moved_bytes": sum(runs * run_bytes for runs, run_bytes, _ in touched),
            }
        )
    return pd.DataFrame(rows).assign(origin=origin.measured(device))


def roofs(device: str = "cpu", quick: bool = False) -> pd.DataFrame:
    """The most multiply-adds and the most bytes from memory in a second that our own kernels reach here."""
    side = 4096 if device != "cpu" else 192 if quick else 768
    square, stream = (
        torch.ones(side, side, device=device),
        torch.ones(64, 2**14 if quick else 2**20, device=device),
    )
    product = schedule.tune(schedule.einsum("mk,kn->mn"), square, square, top_k=3)
    total = schedule.tune(schedule.einsum("nk->n"), stream, top_k=1)
    times = timing.compare({"product": lambda: product(square, square), "sum": lambda: total(stream)}, device)
    rates = {
        "instructions_per_s": side**3 / times["product"].median_s,
        "bytes_per_s": stream.nbytes / times["sum"].median_s,
    }
    return pd.DataFrame([rates]).assign(origin=origin.measured(device))
