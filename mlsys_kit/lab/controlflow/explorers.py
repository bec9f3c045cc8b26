"""The explorers of labs 1 and 1b."""

from collections.abc import Mapping
from typing import Any

import torch

from mlsys_kit import controlflow as cf
from mlsys_kit.controlflow.inspection import FunctionGraph
from mlsys_kit.lab.explorer import Explorer, choice, slider, toggle
from mlsys_kit.views import controlflow as views
from mlsys_kit.views.controlflow_graph import draw_graph, token_table, with_tokens
from mlsys_kit.workloads.spread_loops import Pipeline

LIMITS = (1, 2, 3, 4, 8, 32)


def step_through(graph: FunctionGraph, tick: int = 0) -> Explorer:
    """The nodes that fire at each tick, lit on the graph, with their tokens."""
    diagram, firings = draw_graph(graph, fold=False), graph.firings()

    def draw(tick: int) -> list[Any]:
        now = [firing for firing in firings if firing.wave == tick]
        return [with_tokens(diagram, graph.vertices, now), token_table(now)]

    return Explorer(draw, {"tick": slider("tick", range(firings[-1].wave + 1), tick)})


def overlap(graphs: Mapping[str, FunctionGraph]) -> Explorer:
    """How far a loop's iterations overlap under each limit."""
    firings = {(name, limit): graphs[name].firings(limit) for name in graphs for limit in LIMITS}
    most_ticks = max(run[-1].wave for run in firings.values()) + 2
    return Explorer(
        lambda loop, limit: views.overlap(firings[loop, limit], most_ticks),
        {"loop": choice("loop", graphs), "limit": slider("parallel iterations", LIMITS, 3)},
    )


def passes(graphs: Mapping[str, FunctionGraph]) -> Explorer:
    """The forward and backward graphs of several programs, drawn or printed."""

    def both(graph: FunctionGraph) -> dict[str, list[Any]]:
        return {each.name: [draw_graph(each), repr(each)] for each in (graph, graph.backward)}

    ready = {name: both(graph) for name, graph in graphs.items()}
    controls = {"program": choice("program", graphs), "half": choice("pass", ["backward", "forward"])}
    return Explorer(
        lambda program, half, as_code: ready[program][half][as_code],
        controls | {"as_code": toggle("as code")},
    )


def pipeline() -> Explorer:
    """Really runs a two-stage loop on two core groups, and draws what each did when."""
    model = Pipeline(["cpu:0", "cpu:1"], 256).requires_grad_(False)
    function = cf.function(model)
    graphs = {rows: function.graph(torch.randn(rows, 256), torch.tensor(8)) for rows in (64, 256, 1024)}

    def draw(limit: int, rows: int) -> Any:
        graphs[rows].firings(limit)  # wakes the workers and warms their caches
        return views.device_timeline(graphs[rows].firings(limit), graphs[rows].home)

    controls = {"limit": slider("parallel iterations", LIMITS, 4), "rows": slider("batch", graphs, 256)}
    return Explorer(draw, controls)


def swap_budget() -> Explorer:
    """Really trains a loop under each budget, and counts what left memory."""
    weight, x = torch.randn(128, 128).div(12).requires_grad_(), torch.randn(32, 128)

    def run(trips: torch.Tensor) -> torch.Tensor:
        return cf.while_loop(lambda i, _: i < trips, lambda i, h: (i + 1, torch.tanh(h @ weight)), (0, x))[1]

    def gradient(function: Any, trips: int) -> torch.Tensor:
        return torch.autograd.grad(function(torch.tensor(trips)).sum(), weight)[0]

    functions = {size: cf.function(run, swap_memory=size * 2**20) for size in (1, 2, 4, 8, 16)}
    for function in functions.values():
        gradient(function, 1)  # traces

    def draw(budget_mib: int, trips: int) -> str:
        error = (gradient(functions[budget_mib], trips) - gradient(run, trips)).abs().max()
        pages = sum(each.direction == "out" for each in functions[budget_mib].explain().transfers)
        return (
            f"{functions[budget_mib].explain()}\n{pages} page(s) went out and came back.\n"
            f"The gradient differs from plain Python's by at most {error:.1g}."
        )

    controls = {
        "budget_mib": slider("budget (MiB)", functions, 2),
        "trips": slider("trips", (25, 50, 100, 200), 100),
    }
    return Explorer(draw, controls)
