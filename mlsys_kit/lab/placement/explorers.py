"""Place by hand, watch a policy learn, and change the machine."""

from dataclasses import replace

import torch

from mlsys_kit import placement
from mlsys_kit.experiments.placement import history
from mlsys_kit.lab import QUICK
from mlsys_kit.lab.explorer import Explorer, Progress, choice, slider
from mlsys_kit.placement import Placement, Problem
from mlsys_kit.views import placement as views
from mlsys_kit.workloads.translation import NMT

NMT_GROUPS = {
    "embeddings": ("source_embedding", "target_embedding"),
    "layer 0": ("encoder.0", "decoder.0"),
    "layer 1": ("encoder.1", "decoder.1"),
    "attention": ("attention", ""),
    "softmax": ("softmax",),
}
RECIPES = {"tuned": "rl", "plain": "rl-plain", "no learning": "rl-untrained"}


def by_hand(problem: Problem, groups: dict[str, tuple[str, ...]] | None = None) -> Explorer:
    """A menu of devices for each group of modules. By default each op is a group."""
    members = groups or {op.name: (op.name,) for op in problem.ops}
    group_of = problem.by_module({path: group for group in members for path in members[group]})
    work_ms, path_ms = placement.lower_bounds(problem)
    bounds = (
        f"Lower bounds: {work_ms:.3g} ms (the work, shared equally) and {path_ms:.3g} ms (the longest chain)."
    )

    def draw(**chosen: str) -> list[object]:
        devices = {op: chosen[group] for op, group in group_of.items()}
        return [views.timeline(problem, devices), bounds]

    return Explorer(draw, {group: choice(group, problem.cluster.names) for group in members})


def training(problem: Problem) -> Explorer:
    """The learning curve as it grows, and the graph in the colours of the best placement so far."""
    layout = views.graph(problem)

    def draw(recipe: str, evaluations: int, seed: int, progress: Progress) -> list[object]:
        def pictures(best: Placement) -> list[object]:
            curve = views.training(problem, history(best), evaluations)
            return [curve, views.recoloured(layout, problem, best.devices)]

        def show(fraction: float, best: Placement | None) -> None:
            progress(fraction, best and pictures(best))

        return pictures(
            placement.search(problem, RECIPES[recipe], evaluations=evaluations, seed=seed, progress=show)
        )

    budgets = [300, 600] if QUICK else [1000, 2000, 4000, 10_000, 30_000]
    controls = {
        "recipe": choice("recipe", RECIPES),
        "evaluations": slider("placements to try", budgets, budgets[len(budgets) // 2]),
        "seed": slider("seed", range(5)),
    }
    return Explorer(draw, controls, button="Train")


def what_if(problem: Problem, layers: int = 2) -> Explorer:
    """An NMT problem on other machines."""
    with torch.device("meta"):
        expert = NMT(layers).expert

    def draw(gpus: int, link_gb_per_s: float, memory_gb: float) -> list[object]:
        cluster = placement.gpus(gpus, memory_gb=memory_gb, link_gb_per_s=link_gb_per_s)
        other = replace(problem.on(cluster), expert=problem.by_module(expert(cluster.names)))
        try:
            best = placement.search(other, evaluations=2000, progress=False)
        except placement.DoesNotFit as refusal:
            return [str(refusal)]
        peaks = placement.peak_memory(other, best.devices).values()
        failed = ", ".join(trial.method for trial in best.trials if trial.cost_ms is None) or "none"
        used = ", ".join(f"{peak / 1e9:.2f}" for peak in peaks)
        return [views.trials(other, best), f"The winner's peak memory (GB): {used}\nOut of memory: {failed}"]

    controls = {
        "gpus": slider("GPUs", [1, 2, 3, 4, 6, 8], 4),
        "link_gb_per_s": slider("link (GB/s)", [0.1, 1, 4, 12, 50, 300], 12),
        "memory_gb": slider("memory each (GB)", [0.4, 0.6, 0.8, 1, 1.5, 2, 16], 16),
    }
    return Explorer(draw, controls)
