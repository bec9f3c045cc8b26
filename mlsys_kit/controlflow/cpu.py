"""The compiled executor for whatever is not a CUDA graph."""

from collections.abc import Callable
from typing import Any

from mlsys_kit.controlflow.batching import batch_products
from mlsys_kit.controlflow.generate import generate
from mlsys_kit.controlflow.graph import Graph
from mlsys_kit.controlflow.native import Planner
from mlsys_kit.controlflow.reuse import reuse_buffers
from mlsys_kit.controlflow.scalars import unbox_counters
from mlsys_kit.controlflow.stacks import halves
from mlsys_kit.controlflow.swap import Swap


class GeneratedCode:
    """Python with one call for each op."""

    name = "compiled"
    path = "generated Python"

    def __init__(self, joint: Graph, result_count: int, reason: str = "", swap: Swap | None = None) -> None:
        passes = halves(unbox_counters(joint), result_count)
        self.forward, self.backward = map(swap.apply, passes) if swap else passes
        self.reason = reason

    def build(self, graph: Graph, private_results: int, name: str) -> Callable[..., list[Any]]:
        return generate(reuse_buffers(graph, private_results), name)

    def notes(self) -> list[str]:
        return [self.reason] if self.reason else []

    def in_flight(self) -> int:
        return 1


class NativeCode(GeneratedCode):
    """Loops as native functions. Python calls those, and torch for what is left."""

    def __init__(self, joint: Graph, result_count: int, reason: str = "", swap: Swap | None = None) -> None:
        super().__init__(Graph(joint.inputs, batch_products(joint.body)), result_count, reason, swap)
        self.planner = Planner(self.forward, self.backward)

    @property
    def path(self) -> str:  # type: ignore[override]
        if not self.planner.blocks:
            return GeneratedCode.path
        return "generated Python with native blocks" if self.planner.why_not else "native code"

    def build(self, graph: Graph, private_results: int, name: str) -> Callable[..., list[Any]]:
        return super().build(self.planner.apply(graph), private_results, name)

    def notes(self) -> list[str]:
        notes = [f"`{name}` stays in Python: {reason}." for name, reason in self.planner.why_not.items()]
        if self.planner.left_to_torch:
            notes.append(f"It calls torch for {', '.join(self.planner.left_to_torch)}.")
        return [*notes, *super().notes()]
