"""The placement paper's experiments. Its machines and models are not known, so these are reconstructions."""

import copy
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd
import torch
from torch import nn

from mlsys_kit import placement
from mlsys_kit.hardware import origin, timing
from mlsys_kit.hardware.devices import default_device
from mlsys_kit.hardware.workers import devices_here
from mlsys_kit.placement import Placement, Problem
from mlsys_kit.workloads import step_graphs

LABELS = {
    "single": "one device",
    "metis": "METIS",
    "heft": "HEFT",
    "rl": "RL",
    "rl-plain": "RL, plain",
    "rl-untrained": "RL's warm start",
    "rl-regrouping": "RL's rounds, no gradient",
    "random": "random search",
    "anneal": "annealing",
}
UNPLACED = "torch, unplaced"

search = functools.partial(placement.search, progress=False)


def comparison(quick: bool = False, models: Iterable[str] | None = None, seed: int = 0) -> pd.DataFrame:
    """A training step of vision and translation models on four simulated GPUs, by each method."""
    if models is None:
        models = ("short ResNet", "short NMT-2") if quick else ("Inception", "ResNet", "NMT-2", "NMT-4")
    rows = []
    for model in models:
        problem = step_graphs.described(model)
        # Learning gains little where the critical path is most of the work, so it gets less time there.
        work_ms, path_ms = placement.lower_bounds(problem)
        evaluations = 500 if quick else 5000 if path_ms > 2 * work_ms else 30_000
        times_ms = {
            LABELS.get(method, method): search(problem, method, evaluations=evaluations, seed=seed).cost_ms
            for method in ("single", "expert", "metis", "rl", "auto")
        }
        for method, step_ms in (times_ms | {"lower bound": max(work_ms, path_ms)}).items():
            saved = 100 * (1 - step_ms / times_ms["expert"])
            rows.append((model, method, step_ms, saved, problem.origin))
    return pd.DataFrame(rows, columns=["model", "method", "step_ms", "percent_below_expert", "origin"])


def learning(quick: bool = False, model: str | None = None, seeds: Iterable[int] = (0,)) -> pd.DataFrame:
    """The best step time so far against the placements tried, for RL and for what it has to beat."""
    problem = step_graphs.described(model or ("short NMT-2" if quick else "NMT-2"))
    budget = 300 if quick else 10_000
    curves = []
    for seed in seeds:
        for method in ("random", "rl-untrained", "rl-plain", "rl-regrouping", "rl", "anneal"):
            # The plain recipe updates after every 16 draws, which makes a draw several times dearer.
            evaluations = budget // 4 if method == "rl-plain" else budget
            found = search(problem, method, evaluations=evaluations, seed=seed)
            curves.append(history(found).assign(method=LABELS[method], seed=seed))
    expert_ms = search(problem, "expert").cost_ms
    return pd.concat(curves, ignore_index=True).assign(expert_ms=expert_ms, origin=problem.origin)


def measured_reward(quick: bool = False, devices: Sequence[str] | None = None) -> pd.DataFrame:
    """A small NMT's training step on this machine's devices, really run under each method's placement."""
    names = list(devices or devices_here())
    model, args = step_graphs.build("tiny NMT" if quick else "laptop NMT")
    problem = placement.capture(model, args, devices=names, expert=model.expert(names))
    found = {LABELS.get(method, method): search(problem, method) for method in ("single", "expert", "metis")}
    found["RL, simulated reward"] = search(problem, "rl", evaluations=300 if quick else 10_000)
    found["RL, measured reward"] = search(problem, "rl", seconds=0.5 if quick else 8, reward="measured")
    return on_the_clock(model, args, problem, found, repeats=2 if quick else 7)


def on_the_clock(
    model: nn.Module, args: Sequence[Any], problem: Problem, found: dict[str, Placement], repeats: int = 7
) -> pd.DataFrame:
    """Each placement through `apply`, as a user runs it, in turns with the model as torch runs it."""
    gpu = default_device() if any(d.kind != "cpu" for d in problem.cluster.devices) else "cpu"
    modules = {UNPLACED: copy.deepcopy(model).to(gpu)}
    modules |= {name: placement.apply(copy.deepcopy(model), best) for name, best in found.items()}
    args = [x.to(gpu) for x in args]
    steps = {name: functools.partial(_step, module, args) for name, module in modules.items()}
    rows = [
        (name, found[name].cost_ms if name in found else None, 1e3 * time.median_s, 1e3 * time.spread_s)
        for name, time in timing.compare(steps, gpu, warmup=2, repeats=repeats).items()
    ]
    table = pd.DataFrame(rows, columns=["method", "simulated_ms", "measured_ms", "spread_ms"])
    return table.assign(origin=origin.measured(gpu))


def history(found: Placement) -> pd.DataFrame:
    """A search's learning curve: time_s, evaluations, median_ms and best_ms."""
    return pd.DataFrame(map(vars, found.history), dtype=float)


def _step(module: nn.Module, args: Sequence[Any]) -> None:
    with torch.set_grad_enabled(module.training):
        output = module(*args)
    if module.training:
        module.zero_grad()
        output.sum().backward()
