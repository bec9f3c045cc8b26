"""Paper 3's experiments: how good the model's picks are, and how soon each search finds a fast kernel."""

import functools
import itertools
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np
import pandas as pd
import torch

from mlsys_kit import schedule
from mlsys_kit.experiments.papers import published
from mlsys_kit.hardware import origin, timing
from mlsys_kit.hardware.descriptions import Device, description
from mlsys_kit.schedule import lowering, ranking
from mlsys_kit.schedule.bench import Bench, Trial
from mlsys_kit.schedule.memory import allocate
from mlsys_kit.schedule.nest import Nest, footprint
from mlsys_kit.schedule.search import search
from mlsys_kit.workloads import operators
from mlsys_kit.workloads.operators import Operator

GOOD_ENOUGH = 0.95  # of the best schedule's speed
PASSES = 5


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


def bench_of(operator: Operator, device: str = "cpu") -> Bench:
    """For an operator of one nest."""
    inputs = operator.inputs(device)
    posed = lowering.problem(operator.op, *inputs)
    (nest,) = posed.nests
    output = {nest.output.tensor: allocate(posed.layouts[nest.output.tensor], inputs[0].device)}
    return Bench(nest, posed.device, dict(zip(operator.op.inputs, inputs, strict=True)) | output)


def sweep(name: str, operator: Operator, device: str = "cpu") -> Sweep:
    """An exhaustive search. All schedules are then timed again alike, and keep their least time."""
    bench = bench_of(operator, device)
    nest, target = bench.nest, bench.device
    start_s = time.perf_counter()
    ranking.space(nest, target)
    listed_s = time.perf_counter()
    ranking.ranked(nest, target)
    ranked_s = time.perf_counter()
    bench.compile_ahead(ranking.space(nest, target).schedules)
    # In a random order, so that a slow spell of the machine does not fall on one kind of schedule.
    trials = {repr(trial.schedule): trial for trial in search(nest, target, bench.trial, "random")}
    # A shared machine changes speed from second to second. Quick passes give each schedule a fair moment.
    runs = {key: bench.runner(trial.schedule) for key, trial in trials.items() if trial.status == "ok"}
    for _ in range(PASSES):
        for key, run in runs.items():
            again_s = bench.samples_s(run, warmup=0, repeats=2)
            trials[key] = replace(trials[key], measured_s=min(trials[key].measured_s, *again_s))
    return Sweep(name, nest, target, trials, listed_s - start_s, ranked_s - listed_s, origin.measured(device))


@functools.cache
def _small_sweeps(device: str, quick: bool) -> list[Sweep]:
    """Shared by the experiments below, since an exhaustive search is the slow part of each."""
    if quick:
        return [sweep("batched product", operators.batch_matmul(20, 12, 16, 16), device)]
    chosen = {
        "batched product": operators.batch_matmul(200, 26, 72, 26),
        "grouped convolution": operators.group_conv(4, 16, 8, 8, 28, 28, 3, 3),
        "permuted contraction": operators.contraction("acd,db->cba", a=96, b=24, c=60, d=64),
    }
    return [sweep(name, operator, device) for name, operator in chosen.items()]


def space_growth(quick: bool = False, device: str = "cpu") -> pd.DataFrame:
    """The schedules left after each constraint, for permuted contractions of more and more indices."""
    tables = []
    for count in range(1, 3 if quick else 6):
        rows, columns = "abcde"[:count], "vwxyz"[:count]
        result = "".join(row + column for row, column in zip(rows, columns, strict=True))
        tensor = torch.empty([24] * (count + 1), device="meta")
        op = schedule.einsum(f"{rows}k,k{columns}->{result}")
        sizes = schedule.space_sizes(op, tensor, tensor, device=device)
        left = {"no constraint": sizes["before"].iloc[0], **sizes.set_index("constraint")["after"]}
        tables.append(pd.DataFrame({"indices": 2 * count + 1, "constraint": [*left], "left": left.values()}))
    return pd.concat(tables, ignore_index=True).assign(
        origin=origin.simulated(f"counted for {description(device).name}")
    )


def predictions(quick: bool = False, device: str = "cpu", sweeps: Sequence[Sweep] = ()) -> pd.DataFrame:
    """Predicted and measured time of every schedule, in the order that the model picks them."""
    rows = [
        {"operator": done.name, "pick": number, **asdict(ranking.score(done.nest, chosen, done.device))}
        | {"measured_s": done.trials[repr(chosen)].measured_s, "schedule": str(chosen), "origin": done.origin}
        for done in sweeps or _small_sweeps(device, quick)
        for number, chosen in enumerate(ranking.ranked(done.nest, done.device), 1)
    ]
    return pd.DataFrame(rows)


def picks(predicted: pd.DataFrame) -> pd.DataFrame:
    """From `predictions`: the `pick_quality` of each operator."""
    groups = predicted.groupby(["operator", "origin"], sort=False)["measured_s"]
    return pd.DataFrame({"operator": n, **pick_quality(times), "origin": at} for (n, at), times in groups)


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


def progress(quick: bool = False, device: str = "cpu", sweeps: Sequence[Sweep] = ()) -> pd.DataFrame:
    """The best speed so far against the time spent searching, for each method and seed."""
    seeds = range(3 if quick else 9)
    rows = [
        (done.name, method, seed, elapsed_s, share, done.origin)
        for done in sweeps or _small_sweeps(device, quick)
        for method, seed in [("model", 0), *itertools.product(("genetic", "random"), seeds)]
        for elapsed_s, share in done.replay(method, seed)
    ]
    return pd.DataFrame(rows, columns=["operator", "method", "seed", "search_s", "share_of_best", "origin"])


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
            equal = shares[max(np.searchsorted(seconds, budget_s, "right") - 1, 0)]
            rows.append(
                {
                    "operator": name,
                    "method": method,
                    "origin": run["origin"].iloc[0],
                    "good_enough_s": seconds[min(np.searchsorted(shares, GOOD_ENOUGH), len(run) - 1)],
                    "stops_s": budget_s if method == "model" else seconds[-1],
                    "at_equal_time": equal,
                    "at_the_end": equal if method == "model" else shares[-1],
                }
            )
    return pd.DataFrame(rows).groupby(["operator", "method", "origin"], sort=False).median().reset_index()


def claims(quick: bool = False, device: str = "cpu", sweeps: Sequence[Sweep] = ()) -> pd.DataFrame:
    """The paper's two claims: how many times better the model does than the genetic search."""
    raced = race(progress(quick, device, sweeps)).set_index(["method", "operator", "origin"])
    ours, theirs = (raced.xs(method) for method in ("model", "genetic"))
    ratios = {
        ("search", "to finish"): theirs["stops_s"] / ours["stops_s"],
        ("search", "to reach 95%"): theirs["good_enough_s"] / ours["good_enough_s"],
        ("kernel", "at equal time"): ours["at_equal_time"] / theirs["at_equal_time"],
        ("kernel", "at the end"): ours["at_the_end"] / theirs["at_the_end"],
    }
    tables = [
        ratio.rename("speedup").reset_index().assign(claim=claim, series=series)
        for (claim, series), ratio in ratios.items()
    ]
    bounds = [
        published(f"schedule_{claim}_speedup").rename(columns={"value": "speedup"}).assign(claim=claim)
        for claim in ("search", "kernel")
    ]
    return pd.concat([*tables, *bounds], ignore_index=True)[
        ["claim", "operator", "series", "speedup", "origin"]
    ]


def against_torch(chosen: Mapping[str, Operator], device: str = "cpu", repeats: int = 5) -> pd.DataFrame:
    """Tune each operator, check it, and time it in turns with every way of writing it in torch."""
    rows = []
    for name, operator in chosen.items():
        inputs = operator.inputs(device)
        kernel = schedule.tune(operator.op, *inputs, use_cache=False)
        ways: dict[str, operators.Way] = {"ours": kernel, **operator.torch_ways}
        calls = {way: functools.partial(run, *inputs) for way, run in ways.items()}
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
                "terms": sum(nest.size(nest.extents) for nest in nests),
                "moved_bytes": sum(runs * run_bytes for runs, run_bytes, _ in touched),
            }
        )
    return pd.DataFrame(rows).assign(origin=origin.measured(device))


def roofline(quick: bool = False, device: str = "cpu") -> pd.DataFrame:
    """`against_torch` for operators of little reuse and of much, with the device's two roofs as columns."""
    scale = 4 if device != "cpu" else 1
    chosen = {
        "row sums": operators.TENSOR_COMPREHENSIONS["sum"](64 if quick else 1024, 24576),
        "product": operators.matmul(*[(96 if quick else 640) * scale] * 3),
    }
    if not quick:
        chosen |= {
            "tensordot": operators.tensordot(256 * scale, 8, 16, 2, 17, 25),
            "batched product": operators.batch_matmul(500 * scale, 26, 72, 26),
            "grouped convolution": operators.group_conv(8 * scale, 32, 4, 4, 56, 56, 3, 3),
            "permuted contraction": operators.contraction("acd,db->cba", a=192, b=24, c=188 * scale, d=192),
        }
    return against_torch(chosen, device).assign(**_roofs(device, quick))


def _roofs(device: str, quick: bool) -> dict[str, float]:
    """The most multiply-adds and the most bytes from memory in a second that our own kernels reach here."""
    side = 4096 if device != "cpu" else 192 if quick else 768
    square, stream = (
        torch.ones(side, side, device=device),
        torch.ones(64 if quick else 1024, 2**15, device=device),
    )
    product = schedule.tune(schedule.einsum("mk,kn->mn"), square, square, top_k=3)
    total = schedule.tune(schedule.einsum("nk->n"), stream, top_k=1)
    times = timing.compare({"product": lambda: product(square, square), "sum": lambda: total(stream)}, device)
    return {
        "peak_per_s": side**3 / min(times["product"].samples_s),
        "bytes_per_s": stream.nbytes / min(times["sum"].samples_s),
    }
