"""The compiled executor for whatever is not a CUDA graph."""

from collections.abc import Callable
from typing import Any

from mlsys_kit.controlflow.generate import generate
from mlsys_kit.controlflow.graph import Graph
from mlsys_kit.controlflow.reuse import reuse_buffers
from mlsys_kit.controlflow.scalars import unbox_counters
from mlsys_kit.controlflow.stacks import halves


class GeneratedCode:
    """Python with one call for each op."""

    name = "compiled"
    path = "generated Python"

    def __init__(self, joint: Graph, result_count: int, reason: str = "") -> None:
        self.forward, self.backward = halves(unbox_counters(joint), result_count)
        self.reason = reason

    def build(self, graph: Graph, private_results: int, name: str) -> Callable[..., list[Any]]:
        return generate(reuse_buffers(graph, private_results), name)

    def notes(self) -> list[str]:
        return [self.reason] if self.reason else []

    def in_flight(self) -> int:
        return 1


def compiled(joint: Graph, result_count: int, reason: str) -> GeneratedCode:
    return GeneratedCode(joint, result_count, reason)
