"""What a user can ask of a cf.function: its graph, its firings, and which path ran."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from mlsys_kit.controlflow.dataflow import Vertex, lower
from mlsys_kit.controlflow.generate import generate
from mlsys_kit.controlflow.graph import Graph
from mlsys_kit.controlflow.tokens import Firing, TokenExecutor
from mlsys_kit.controlflow.torch_internals import below_autograd


class Explanation(str):
    """A few sentences on the latest call, with their facts as attributes."""

    executor: str  # "compiled", "dataflow" or "python"
    path: str
    iterations_in_flight: int

    @staticmethod
    def of(executor: str, path: str, in_flight: int, notes: Sequence[str]) -> "Explanation":
        explanation = Explanation(
            "\n".join([f"Ran as {path}, with {in_flight} iteration(s) in flight.", *notes])
        )
        explanation.executor, explanation.path, explanation.iterations_in_flight = executor, path, in_flight
        return explanation

    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True, repr=False)
class FunctionGraph:
    """One pass of a traced function, with its arguments. It draws itself, and prints as Python."""

    name: str
    structured: Graph
    arguments: Sequence[Any]
    gradient: Graph | None = None  # None if no result needs one, or this is the backward pass

    @cached_property
    def vertices(self) -> list[Vertex]:
        """The flat graph of the five primitives."""
        return lower(self.structured)

    @cached_property
    def backward(self) -> "FunctionGraph":
        """The backward pass, for the gradient of the sum of the results."""
        if self.gradient is None:
            raise ValueError("there is no backward graph: no result of this pass requires a gradient")
        with below_autograd():
            results = generate(self.structured, self.name)(*self.arguments)
        saved = dict(zip(self.structured.body.results, results, strict=True))
        arguments = [
            saved[v] if v in saved else torch.ones(v.shape, dtype=v.dtype, device=v.device)
            for v in self.gradient.inputs
        ]
        return FunctionGraph("backward", self.gradient, arguments)

    def firings(self, parallel_iterations: int = 32) -> list[Firing]:
        """Run on the token executor, and return every firing in order. The arguments are left as they are."""
        log: list[Firing] = []
        with below_autograd():
            TokenExecutor(self.vertices, parallel_iterations)(*self.arguments, log=log)
        return log

    def __repr__(self) -> str:
        return generate(self.structured, self.name).source  # type: ignore[attr-defined]

    def _repr_png_(self) -> bytes:
        from mlsys_kit.views.controlflow import draw_graph

        return draw_graph(self.vertices)._repr_png_()
