"""Placement against published answers, baselines and the clock: `python -m benchmarks.placement PART ...`."""

import argparse
import contextlib
import copy
import json
import random
import resource
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from mlsys_kit import placement
from mlsys_kit.experiments.placement import UNPLACED, on_the_clock, search
from mlsys_kit.hardware import timing
from mlsys_kit.hardware.workers import devices_here
from mlsys_kit.placement import Edge, Op, Problem
from mlsys_kit.placement.replay import record_cuda_graph
from mlsys_kit.placement.simulator import score_batch
from mlsys_kit.workloads import step_graphs
from mlsys_kit.workloads.translation import Transformer

REFERENCE = Path(__file__).resolve().parents[2] / "shared" / "reference" / "placement" / "dnn-partitioning"
ON_CORES = [
    ("laptop NMT", True),
    ("laptop NMT", False),
    ("laptop transformer", True),
    ("laptop Inception", False),
    ("laptop ResNet", False),
    ("tiny NMT", True),
]


def graphs(options, layers=False):
    """Each chosen problem, with the time to beat: the best contiguous split's, or the expert's."""
    published = json.loads((options.reference / "expected.json").read_text())
    for name in [*published, "NMT-2", "NMT-4"]:
        if options.only in name and (layers or not name.startswith("layer_")):
            if name in published:
                yield (
                    name,
                    placement.load(options.reference / f"{name}.json.gz"),
                    published[name]["best_contiguous"],
                )
            else:
                problem = step_graphs.described(name)
                yield name, problem, placement.evaluate(problem, problem.expert)


def auto(options):
    for name, problem, to_beat_ms in graphs(options, layers=True):
        for seed in options.seeds:
            start_s, start_cpu_s = time.perf_counter(), time.process_time()
            cost_ms = search(problem, seconds=options.seconds, seed=seed).cost_ms
            spent = {"wall_s": time.perf_counter() - start_s, "cpu_s": time.process_time() - start_cpu_s}
            yield {"graph": name, "seed": seed, "auto_ms": cost_ms, "ahead": 1 - cost_ms / to_beat_ms} | spent


def equal(options):
    """RL and its rivals, with 10,000 evaluations each."""
    for name, problem, _ in graphs(options):
        for seed in options.seeds:
            methods = "random", "rl-untrained", "rl-regrouping", "rl"
            costs_ms = dict.fromkeys(methods, np.inf)
            for method in methods:
                with contextlib.suppress(placement.DoesNotFit):
                    costs_ms[method] = search(problem, method, evaluations=10_000, seed=seed).cost_ms
            yield {"graph": name, "seed": seed} | costs_ms


def reach(options):
    """When a 60 s RL search first comes within 10% of the best that the part `auto` saved."""
    best_ms = pd.read_json(options.results / "auto.jsonl", lines=True).groupby("graph")["auto_ms"].min()
    for name, problem, _ in graphs(options):

        def stop_when_near(_fraction, best, near_ms=1.1 * best_ms[name]):
            if best and best.cost_ms <= near_ms:
                raise KeyboardInterrupt

        for seed in options.seeds:
            found = placement.search(problem, "rl", seconds=60, seed=seed, progress=stop_when_near)
            over = found.cost_ms / best_ms[name] - 1
            yield {"graph": name, "seed": seed, "over_auto": over, "wall_s": found.history[-1].time_s}


def clock(options):
    """Simulated against measured, and against the model as torch runs it, on this machine's devices."""
    names = devices_here()
    for name, training in ON_CORES:
        if options.only in name:
            model, args = step_graphs.build(name)
            problem = placement.capture(
                model.train(training), args, devices=names, expert=model.expert(names)
            )
            found = {
                m: search(problem, m, evaluations=5000)
                for m in ("single", "expert", "metis", "heft", "anneal")
            }
            found["auto"] = search(problem, seconds=2)
            table = on_the_clock(model, args, problem, found, repeats=5).set_index("method")
            errors = (table["simulated_ms"] / table["measured_ms"] - 1).drop([UNPLACED, "auto"])
            times_ms = {
                f"{method} ms": table["measured_ms"][method] for method in (UNPLACED, "anneal", "auto")
            }
            row = {"model": name, "training": training, "winner": found["auto"].method}
            yield row | times_ms | errors.add_suffix(" error").to_dict()


def layered(ops, width, seed=0):
    """Each op reads two of the `width` before it."""
    rng = random.Random(seed)
    sizes = [10 ** rng.uniform(4, 7) for _ in range(ops)]
    nodes = [Op(str(i), ms := rng.uniform(0.05, 1), 2 * ms, size, size, size) for i, size in enumerate(sizes)]
    edges = [
        Edge(str(source), str(target), sizes[source])
        for target in range(1, ops)
        for source in {rng.randrange(max(target - width, 0), target) for _ in range(2)}
    ]
    memory_gb = 2 * sum(sizes) / 1e9  # less than one device would need
    return Problem(tuple(nodes), tuple(edges), placement.gpus(4, memory_gb=memory_gb))


def speed(_options):
    """Simulations a second on 1,000 ops, through both interfaces, with every op on a random device."""
    tight = layered(1000, 20)
    batch = np.random.default_rng(0).integers(4, size=(200, 1000))
    devices = {op.name: f"gpu:{device}" for op, device in zip(tight.ops, batch[0], strict=True)}
    for memory, problem in (("tight", tight), ("ample", tight.on(placement.gpus(4, memory_gb=1e3)))):
        for objective in ("step", "pipeline"):
            p = replace(problem, objective=objective)
            searching_s = timing.measure(lambda p=p: score_batch(p.tables, batch)).median_s / len(batch)
            evaluate_s = timing.measure(lambda p=p: placement.evaluate(p, devices)).median_s
            yield {
                "memory": memory,
                "objective": objective,
                "in_search": 1 / searching_s,
                "evaluate": 1 / evaluate_s,
            }


def large(options):
    """20,000 ops, from making the problem to having its placement."""
    for objective, method in (("step", "auto"), ("pipeline", "auto"), ("step", "rl")):
        start_s = time.perf_counter()
        problem = replace(layered(20_000, 50), objective=objective)
        best = search(problem, method, seconds=options.seconds)
        yield {"objective": objective, "method": method, "winner": best.method} | {
            "over_bound": best.cost_ms / max(placement.lower_bounds(problem)),
            "wall_s": time.perf_counter() - start_s,
            "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6,
        }


def streams(options):
    """Needs a GPU. Inception at batch 1 on four streams, against the model in a one-stream CUDA graph."""
    model, (x,) = step_graphs.build("laptop Inception")
    model, x = model.cuda().eval(), x.cuda()
    problem = placement.capture(model, (x,), devices=[f"gpu:0/stream:{n}" for n in range(4)])
    placed = placement.apply(model, search(problem, seconds=options.seconds))
    with torch.no_grad():
        torch.testing.assert_close(placed(x), model(x), rtol=1e-3, atol=1e-3)
        _, replay = record_cuda_graph(lambda: model(x), x.device)
        yield rivals({"one stream": replay, "placed": lambda: placed(x)})


def offload(options):
    """Needs a GPU and accelerate. A transformer that gets GPU memory for two thirds of its weights."""
    import accelerate

    model = Transformer(12, 1024).eval()
    args = [x.cuda() for x in model.example(batch=1, steps=16)]
    cap_bytes = sum(p.nbytes for p in model.parameters()) * 2 // 3
    theirs = copy.deepcopy(model)
    blocks = ["TransformerEncoderLayer", "TransformerDecoderLayer"]
    device_map = accelerate.infer_auto_device_map(theirs, {0: cap_bytes, "cpu": "64GB"}, blocks)
    theirs = accelerate.dispatch_model(theirs, device_map)
    problem = placement.capture(model, args, devices=["gpu:0", "cpu:0"], memory_bytes={"gpu:0": cap_bytes})
    placed = placement.apply(model, search(problem, seconds=options.seconds))
    with torch.no_grad():
        torch.testing.assert_close(placed(*args), theirs(*args), rtol=1e-3, atol=1e-3)
        yield rivals({"accelerate": lambda: theirs(*args), "placed": lambda: placed(*args)})


def rivals(calls):
    times_ms = {
        name: 1e3 * t.median_s for name, t in timing.compare(calls, "cuda", warmup=3, sample_s=0.05).items()
    }
    baseline_ms, placed_ms = times_ms.values()
    return times_ms | {"speedup": baseline_ms / placed_ms}


def summary(options):
    """What the searching parts have saved: the least, the median and the most over the seeds."""
    for part in ("auto", "equal", "reach"):
        table = pd.read_json(options.results / f"{part}.jsonl", lines=True)
        table = table.drop_duplicates(["graph", "seed"], keep="last").set_index(["graph", "seed"])
        print(table.groupby("graph").agg(["min", "median", "max"]).round(3).to_string(), end="\n\n")
        if part == "auto":
            ratios = 1 - table["ahead"].filter(like="op_", axis=0)
            print("Ahead on the op_ graphs:", 1 - ratios.groupby("seed").agg(statistics.geometric_mean), "\n")
    return ()


if __name__ == "__main__":
    parts = {
        part.__name__: part for part in (auto, equal, reach, summary, clock, speed, large, streams, offload)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--only", default="", help="the graphs or models whose names contain this")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--reference", type=Path, default=REFERENCE, help="the dnn-partitioning workloads")
    parser.add_argument(
        "--results",
        type=Path,
        default=Path(tempfile.gettempdir(), "placement-results"),
        help="rows are appended here",
    )
    options = parser.parse_args()
    options.results.mkdir(parents=True, exist_ok=True)
    for part in options.parts:
        for row in parts[part](options):
            print(
                *(f"{k}={v:.4g}" if isinstance(v, float) else f"{k}={v}" for k, v in row.items()), flush=True
            )
            with open(options.results / f"{part}.jsonl", "a") as file:
                print(json.dumps(row), file=file)
