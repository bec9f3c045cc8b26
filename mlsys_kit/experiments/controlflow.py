"""Paper 1's experiments. Each measures what this machine has, and simulates the paper's larger machines."""

import functools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pandas as pd
import torch

from mlsys_kit import controlflow as cf
from mlsys_kit import placement
from mlsys_kit.experiments.papers import published
from mlsys_kit.hardware import origin
from mlsys_kit.hardware.devices import core_count
from mlsys_kit.hardware.seeding import seeded
from mlsys_kit.hardware.timing import compare, measure
from mlsys_kit.workloads import loops
from mlsys_kit.workloads.spread_loops import Pipeline, StackedLSTM, count_everywhere

LIMITS = (1, 2, 4, 8, 16, 32)
# Assumed, not measured: 50 us across a network, and 10 us of a host's time to send or to take a message.
NETWORK = placement.Link(latency_ms=0.05, overhead_ms=0.01, contended=False)


def training_step(
    function: Callable[..., Any], arguments: Sequence[Any], parameters: Iterable[Any]
) -> Callable[[], Any]:
    parameters = list(parameters)

    def step() -> Any:
        result = function(*arguments)
        return torch.autograd.grad(
            (result[0] if isinstance(result, tuple) else result).sum(), parameters, allow_unused=True
        )

    return step


def executors(quick: bool = False, device: str = "cpu") -> pd.DataFrame:
    """The lab's workloads on each executor, against the same code with the loop in Python."""
    rows = []
    for name in loops.WORKLOADS[: 1 if quick else None]:
        work = loops.workload(name, device=device)
        functions: dict[str, Callable[..., Any]] = {
            "Python loop": work.function,
            "token executor": cf.function(work.function, executor="dataflow"),
            "compiled": cf.function(work.function),
        }
        forward = {
            key: torch.no_grad()(functools.partial(f, *work.arguments)) for key, f in functions.items()
        }
        training = {key: training_step(f, work.arguments, work.parameters) for key, f in functions.items()}
        for mode, calls in (("forward", forward), ("training", training)):
            times = compare(calls, device, warmup=3, repeats=3 if quick else 7)
            rows += [
                {"workload": name, "mode": mode, "executor": key, "time_ms": 1e3 * timing.median_s}
                | {"speedup": times["Python loop"].median_s / timing.median_s}
                for key, timing in times.items()
            ]
    return pd.DataFrame(rows).assign(origin=origin.measured(device))


def dynamic_overhead(quick: bool = False, device: str = "cpu") -> pd.DataFrame:
    """How much slower an LSTM trains as a loop in the graph than with its steps written out."""
    width, length = (32, 4) if quick else (256, 16)
    model, rows = _seeded(StackedLSTM, 1, width).to(device), []
    function = cf.function(model)
    for batch in (64, 512) if quick else (64, 128, 256, 512):
        xs = torch.randn(length, batch, width, device=device)
        calls = {flag: training_step(function, (xs, flag), model.parameters()) for flag in (False, True)}
        times = compare(calls, device, warmup=2, repeats=3 if quick else 11)
        rows.append(
            {"batch": batch, "percent_slower": 100 * (times[False].median_s / times[True].median_s - 1)}
        )
    paper = published("dynamic_overhead").rename(columns={"x": "batch", "value": "percent_slower"})
    return _beside(pd.DataFrame(rows).assign(origin=origin.measured(device)), paper)


def swapping(quick: bool = False, device: str = "cpu") -> pd.DataFrame:
    """An LSTM's training time for each iteration, against its length, when the stacks have a budget.

    Without swapping, a length whose stacks would pass the budget is not run, and has no time.
    """
    model, batch, width, budget_bytes = _swapping_case(quick, device)
    functions = {"no swapping": cf.function(model), "swapping": cf.function(model, swap_memory=budget_bytes)}
    entry_bytes, rows = stack_bytes_per_iteration(model, batch, width, device), []
    for length in (10, 100) if quick else (25, 50, 100, 200, 400):
        xs = torch.randn(1, batch, width, device=device).expand(length, -1, -1)
        fits = {
            key: f
            for key, f in functions.items()
            if key == "swapping" or length * entry_bytes <= budget_bytes
        }
        calls = {key: training_step(f, (xs,), model.parameters()) for key, f in fits.items()}
        times = compare(calls, device, repeats=1 if length > 100 else 3)
        rows += [
            {
                "series": key,
                "length": length,
                "stack_mb": length * entry_bytes / 1e6,
                "budget_mb": budget_bytes / 1e6,
            }
            | {"iteration_ms": 1e3 * times[key].median_s / length if key in times else None}
            for key in functions
        ]
    paper = published("lstm_swapping").rename(columns={"x": "length", "value": "iteration_ms"})
    return _beside(pd.DataFrame(rows).assign(origin=origin.measured(device)), paper)


def swap_timeline(quick: bool = False, device: str = "cpu") -> pd.DataFrame:
    """When pages left and returned during one training step, beside the two passes."""
    model, batch, width, budget_bytes = _swapping_case(quick, device)
    function, xs = cf.function(model, swap_memory=budget_bytes), torch.randn(120, batch, width, device=device)
    for _ in range(3):  # the first call traces, and the second still grows the heap
        start_s = time.perf_counter()
        loss = function(xs).sum()
        loss.item()
        turn_s = time.perf_counter()
        torch.autograd.grad(loss, list(model.parameters()))[0].sum().item()
    spans = [("forward", start_s, turn_s), ("backward", turn_s, time.perf_counter())]
    spans += [(f"swap {each.direction}", each.start_s, each.end_s) for each in function.explain().transfers]
    rows = [(name, 1e3 * (begin - start_s), 1e3 * (end - start_s)) for name, begin, end in spans]
    return pd.DataFrame(rows, columns=["activity", "start_ms", "end_ms"]).assign(
        origin=origin.measured(device)
    )


def stack_bytes_per_iteration(model: StackedLSTM, batch: int, width: int, device: str) -> int:
    """With a budget of nothing, all that is saved is swapped, and so counted."""
    function = cf.function(model, swap_memory=0)
    function(torch.zeros(2, batch, width, device=device))
    return function.explain().bytes_swapped // 2


def _swapping_case(quick: bool, device: str) -> tuple[StackedLSTM, int, int, int]:
    batch, width, budget_bytes = (8, 32, 200_000) if quick else (64, 512, 64_000_000)
    return _seeded(StackedLSTM, 1, width).to(device), batch, width, budget_bytes


def parallel_iterations(quick: bool = False, device: str = "cpu") -> pd.DataFrame:
    """Iterations per second of a pipelined loop, against how many may be in flight."""
    devices, trips, width = _devices(device, 2), 20 if quick else 300, 256
    model = _seeded(Pipeline, devices, width).to(device).requires_grad_(False)
    arguments = torch.randn(80, width, device=device), torch.tensor(trips)
    calls = {n: functools.partial(cf.function(model, parallel_iterations=n), *arguments) for n in LIMITS}
    rows = [
        {
            "series": "2 stages",
            "limit": n,
            "iterations_per_s": trips / timing.median_s,
            "origin": origin.measured(device),
        }
        for n, timing in compare(calls, device, repeats=1 if quick else 7).items()
    ]
    stage_ms = placement.clusters.V100.time_ms(2 * 1024**3, 3 * 4 * 1024**2)
    for n in LIMITS:
        time_ms = _simulate_grid(8, 8, 200, stage_ms, 0, 4 * 1024**2, n)
        rows.append(
            {"series": "8 stages", "limit": n, "iterations_per_s": 200e3 / time_ms}
            | {"origin": origin.simulated("8 V100s, a 1024 x 1024 product on each")}
        )
    return pd.DataFrame(rows)


def layer_per_device(quick: bool = False, device: str = "cpu") -> pd.DataFrame:
    """The speed-up in training an 8-layer LSTM, with its layers dealt to more and more devices."""
    length, batch, width = (4, 4, 16) if quick else (32, 32, 256)
    available = torch.cuda.device_count() if device != "cpu" else core_count()
    xs, rows = torch.randn(length, batch, width, device=device), []
    counts = [count for count in (1, 2, 4, 8) if count <= available]
    # Core groups share all the cores, so the one-device run is held to one group's share of them.
    threads = torch.get_num_threads()
    for count in counts[1:]:
        models = [_seeded(StackedLSTM, 8, width, _devices(device, n)).to(device) for n in (1, count)]
        steps = [training_step(cf.function(m, executor="dataflow"), (xs,), m.parameters()) for m in models]
        torch.set_num_threads(max(core_count() // count, 1))
        try:
            one, spread = compare(dict(enumerate(steps)), device, repeats=1 if quick else 5).values()
        finally:
            torch.set_num_threads(threads)
        rows.append({"devices": count, "speedup": one.median_s / spread.median_s})
    here = pd.DataFrame([{"devices": 1, "speedup": 1.0}, *rows])

    cell_ms = placement.clusters.V100.time_ms(2 * 256 * 1024 * 2048, 4 * (1024 * 2048 + 256 * 3072))
    times_ms = {n: _simulate_grid(8, n, 50, cell_ms, 2 * cell_ms, 4 * 256 * 512, 32) for n in (1, 2, 4, 8)}
    simulated = pd.DataFrame(
        {"devices": list(times_ms), "speedup": [times_ms[1] / t for t in times_ms.values()]}
    )
    simulated["origin"] = origin.simulated("V100s; 50 steps, batch 256, width 512")
    paper = published("lstm_model_parallel").rename(columns={"x": "devices", "value": "speedup"})
    return _beside(pd.concat([here.assign(origin=origin.measured(device)), simulated]), paper)


def rank_scaling(quick: bool = False, device: str = "cpu") -> pd.DataFrame:
    """Iterations per second of an all but empty loop, against the number of ranks that it spans."""
    most = 2 if quick else min(max(core_count(), 2), 8)
    rows = cf.run_ranks(most, _count_on_ranks, most, 20 if quick else 500)[0]
    for count in (1, 2, 4, 8, 16, 32, 64):
        for barrier in (False, True):
            rate = 50e3 / _simulate_counting(count, 50, barrier)
            rows.append(
                _rate(count, barrier, rate, origin.simulated("50 us latency, 10 us for each message"))
            )
    return pd.DataFrame(rows)


def _count_on_ranks(most: int, trips: int) -> list[dict[str, Any]]:
    function, rows = cf.function(count_everywhere, executor="dataflow"), []
    for count in (count for count in (1, 2, 4, 8) if count <= most):
        for barrier in (False, True):
            call = functools.partial(
                function, torch.tensor(trips), [f"rank:{k}" for k in range(count)], barrier
            )
            # One call in each sample: ranks that judged for themselves would make different numbers of calls.
            rows.append(
                _rate(
                    count, barrier, trips / measure(call, repeats=3, sample_s=0).median_s, origin.measured()
                )
            )
    return rows


def _rate(ranks: int, barrier: bool, rate: float, source: str) -> dict[str, Any]:
    return {
        "series": "barrier" if barrier else "no barrier",
        "ranks": ranks,
        "iterations_per_s": rate,
        "origin": source,
    }


def _simulate_grid(
    stages: int, count: int, trips: int, forward_ms: float, backward_ms: float, size_bytes: int, limit: int
) -> float:
    """Stage k of trip i needs stage k - 1, its own last trip, and the end of trip i - limit."""
    grid = [(i, k) for i in range(trips) for k in range(stages)]
    edges = [placement.Edge(str((i, k - 1)), str((i, k)), size_bytes) for i, k in grid if k]
    edges += [placement.Edge(str((i - 1, k)), str((i, k)), size_bytes) for i, k in grid if i]
    edges += [placement.Edge(str((i - limit, stages - 1)), str((i, 0)), 0, 1) for i in range(limit, trips)]
    ops = tuple(placement.Op(str(cell), forward_ms, backward_ms) for cell in grid)
    problem = placement.Problem(ops, tuple(edges), placement.gpus(count))
    return placement.evaluate(problem, {str((i, k)): f"gpu:{k * count // stages}" for i, k in grid})


def _simulate_counting(count: int, trips: int, barrier: bool) -> float:
    """Machine 0 sends each trip's predicate to all. With a barrier, it first hears from all."""
    ops, edges, where = [], [], {}
    for i in range(trips):
        for name, machine in ((f"test {i}", 0), *((f"add {i} {k}", k) for k in range(count))):
            ops.append(placement.Op(name, 0.005))
            where[name] = f"rank:{machine}"
        edges += [placement.Edge(f"test {i}", f"add {i} {k}") for k in range(count)]
        edges += [placement.Edge(f"add {i - 1} {k}", f"test {i}") for k in range(count) if barrier and i]
    cluster = placement.Cluster(tuple(placement.Device(f"rank:{k}", "cpu") for k in range(count)), NETWORK)
    return placement.evaluate(placement.Problem(tuple(ops), tuple(edges), cluster), where)


def _devices(device: str, count: int) -> list[str]:
    if device == "cpu":
        return [f"cpu:{k}" for k in range(count)]
    return [f"gpu:{k}" if count <= torch.cuda.device_count() else f"gpu:0/stream:{k}" for k in range(count)]


def _seeded(make: Callable[..., Any], *arguments: Any) -> Any:
    with seeded(0):
        return make(*arguments)


def _beside(ours: pd.DataFrame, paper: pd.DataFrame) -> pd.DataFrame:
    return pd.concat([ours, paper[[column for column in paper if column in ours]]], ignore_index=True)
