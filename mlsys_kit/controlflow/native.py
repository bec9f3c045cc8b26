"""Chooses what runs as native code. The rest stays generated Python, in which a native block is one op.

```
h = embed(x)                       h = embed(x)
while test(h):                ->   while native(h):
    h = dropout(tanh(h @ w + b))       h = dropout(native(h, w, b))
```
Without the dropout, all of this would be one native block.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from mlsys_kit.controlflow import ops
from mlsys_kit.controlflow.graph import Cond, Graph, Loop, Node, Op, Region, Value, reads, use_counts, walk
from mlsys_kit.controlflow.native_block import NativeBlock

MAX_OPS = 2000  # in one block; each takes a few milliseconds to compile
CALL_S, ARGUMENT_S = 5e-6, 1e-6  # what a call of a block costs
_TOO_LARGE = "its tensors are large enough for torch to be faster"
_FILLS = (ops.aten.full.default, ops.constant, ops.new_stack, ops.nothing)


class Planner:
    """A loop and its gradient share a stack, so either both are native or neither is."""

    def __init__(self, forward: Graph, backward: Graph) -> None:
        self.native: set[str] = set()  # the names of loops and conditionals
        self.why_not: dict[str, str] = {}
        self.blocks: list[NativeBlock] = []
        self.left_to_torch: dict[str, None] = {}  # the names of ops
        self._choose([*forward.body.nodes, *backward.body.nodes])

    def _choose(self, nodes: Sequence[Node]) -> None:
        families: dict[str, list[Cond | Loop]] = defaultdict(list)
        for node in nodes:
            if not isinstance(node, Op):
                families[node.reverses or node.name].append(node)
        inside: list[Node] = []
        for name, family in families.items():
            if reason := _obstacle(family):
                self.why_not[name] = reason
                inside += [each for node in family for region in node.regions for each in region.nodes]
            else:
                self.native.update(node.name for node in family)
        if inside:
            self._choose(inside)

    def apply(self, graph: Graph) -> Graph:
        return Graph(graph.inputs, self._visit(graph.body, use_counts(graph.body)))

    def _visit(self, region: Region, uses: Counter[Value]) -> Region:
        nodes: list[Node] = []
        for lowers, run in itertools.groupby(region.nodes, self._lowers):
            for piece in _pieces(list(run)):
                nodes += (self._as_block(piece, uses) if lowers else None) or self._in_python(piece, uses)
        return Region(tuple(nodes), region.results)

    def _lowers(self, node: Node) -> bool:
        if not isinstance(node, Op):
            return node.name in self.native
        if node.target in (ops.push, ops.pop):  # the loop around it is in Python
            return False
        return _obstacle([node]) in ("", _TOO_LARGE if _is_free(node) else "")

    def _in_python(self, nodes: Sequence[Node], uses: Counter[Value]) -> Iterator[Node]:
        for node in nodes:
            if isinstance(node, Op):
                self.left_to_torch |= {node.name: None} if _computes(node) else {}
                yield node
            else:
                regions = self._visit(node.regions[0], uses), self._visit(node.regions[1], uses)
                yield replace(node, regions=regions)

    def _as_block(self, nodes: Sequence[Node], uses: Counter[Value]) -> list[Node] | None:
        """A view or a fill that is needed afterwards is made again in Python, where it costs no copy."""
        inside = Counter(reads(*nodes))
        needed = {value for node in nodes for value in node.outputs if uses[value] > inside[value]}
        again: list[Node] = []
        for node in reversed(nodes):
            if _is_free(node) and not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                again.insert(0, node)
        outputs = [v for node in nodes if not _is_free(node) for v in node.outputs if v in needed]
        has_control = not all(isinstance(node, Op) for node in nodes)
        if not has_control and sum(map(_computes, nodes)) < 3:
            return None
        block = NativeBlock(nodes, outputs)
        call_s = CALL_S + ARGUMENT_S * (len(block.inputs) + len(outputs))
        if not has_control and block.function.saves_s < call_s:
            return None
        self.blocks.append(block)
        return [Op(block, block.inputs, block.outputs, unpack=True), *again]


def _obstacle(nodes: Sequence[Node]) -> str:
    """Why these nodes should not be native, if they should not."""
    if sum(1 for _ in walk(*nodes)) > MAX_OPS:
        return f"it has over {MAX_OPS} ops, which would take too long to compile"
    try:
        saved_s = sum(NativeBlock([node], node.outputs).function.saves_s for node in nodes)
    except NotImplementedError as error:
        return f"there is no native code for {error}"
    return "" if saved_s >= 0 else _TOO_LARGE


def _pieces(nodes: list[Node]) -> Iterator[list[Node]]:
    return (nodes[start : start + MAX_OPS] for start in range(0, len(nodes), MAX_OPS))


def _is_free(node: Node) -> bool:
    return isinstance(node, Op) and (ops.is_view(node) or node.target in _FILLS)


def _computes(node: Node) -> bool:
    """Whether it is an op that has torch work out new elements."""
    makes_a_tensor = any(output.kind == "tensor" for output in node.outputs)
    return isinstance(node, Op) and makes_a_tensor and not _is_free(node) and node.name != "pop"
