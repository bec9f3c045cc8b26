"""What a user can ask of a cf.function: its graph, its firings, and which path ran."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from mlsys_kit.controlflow.dataflow import Vertex
from mlsys_kit.controlflow.executors import Tokens
from mlsys_kit.controlflow.export import LoopBody, loop_body
from mlsys_kit.controlflow.generate import generate
from mlsys_kit.controlflow.graph import Graph
from mlsys_kit.controlflow.partition import Partitions
from mlsys_kit.controlflow.program import Program
from mlsys_kit.controlflow.swap import Transfer
from mlsys_kit.controlflow.tokens import Firing, Log
from mlsys_kit.controlflow.torch_internals import below_autograd


class Explanation(str):
    """A few sentences on the latest call, with their facts as attributes."""

    executor: str  # "compiled", "dataflow" or "python"
    path: str
    iterations_in_flight: int
    bytes_swapped: int
    transfers: tuple[Transfer, ...]  # each page that was swapped out or in

    @staticmethod
    def of(
        executor: str,
        path: str,
        in_flight: int,
        notes: Sequence[str],
        transfers: Sequence[Transfer] | None = None,
    ) -> "Explanation":
        swapped = sum(each.size_bytes for each in transfers or () if each.direction == "out")
        lines = [f"Ran as {path}, with {in_flight} iteration(s) in flight.", *notes]
        lines += [] if transfers is None else [f"It swapped out {swapped:,} bytes."]
        explanation = Explanation("\n".join(lines))
        explanation.executor, explanation.path, explanation.iterations_in_flight = executor, path, in_flight
        explanation.bytes_swapped, explanation.transfers = swapped, tuple(transfers or ())
        return explanation

    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True, repr=False)
class FunctionGraph:
    """One pass of a traced function, with its arguments. It draws itself, and prints as Python."""

    name: str
    structured: Graph
    arguments: Sequence[Any]
    _program: Program
    _tokens: Tokens

    @staticmethod
    def of(program: Program, arguments: Sequence[Any]) -> "FunctionGraph":
        tokens = Tokens(program.joint, program.result_count, 1)
        return FunctionGraph("forward", tokens.forward, arguments, program, tokens)

    @cached_property
    def _partitions(self) -> Partitions:
        returned = self._program.result_count if self.name == "forward" else len(self.structured.body.results)
        return self._tokens.partitions(self.structured, returned)

    @property
    def vertices(self) -> list[Vertex]:
        """The flat graph of the five primitives, with Send and Recv where it spans devices."""
        return self._partitions.vertices

    @property
    def home(self) -> str:
        """The device that vertices call ""."""
        return self._tokens.home

    @cached_property
    def backward(self) -> "FunctionGraph":
        """The backward pass, for the gradient of the sum of the results."""
        if self.name != "forward" or not self._program.reached:
            raise ValueError("there is no backward graph: no result of this pass requires a gradient")
        saved = self._run(32, None)[self._program.result_count :]
        arguments = self._tokens.backward_arguments(saved)
        return replace(self, name="backward", structured=self._tokens.backward, arguments=arguments)

    def firings(self, parallel_iterations: int = 32) -> list[Firing]:
        """Run on the token executor, and return every firing in order. The arguments are left as they are."""
        log: list[Firing] = []
        self._run(parallel_iterations, log)
        return log

    def loop_body(self, name: str = "while", *, keep_recurrences: bool = True) -> LoopBody:
        """One trip of a loop as plain data for `placement`, with times measured by running the function.

        `keep_recurrences` ties together calls that feed each other from trip to trip, as a pipeline needs.
        """
        if self.name != "forward":
            raise ValueError("take the loop body from the forward graph; it holds the backward times too")
        return loop_body(self._program, self.arguments, name, keep_recurrences)

    def _run(self, parallel_iterations: int, log: Log | None) -> list[Any]:
        with below_autograd():
            return self._tokens.wired(self._partitions, parallel_iterations)(*self.arguments, log=log)

    def __repr__(self) -> str:
        return generate(self.structured, self.name).source  # type: ignore[attr-defined]

    def _repr_png_(self) -> bytes:
        from mlsys_kit.views.controlflow_graph import draw_graph

        return draw_graph(self)._repr_png_()
