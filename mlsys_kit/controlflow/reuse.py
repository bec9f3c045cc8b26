"""Lets an op overwrite an operand that nothing else can see.

A value is *owned* if an op made it afresh and it is read exactly once. That holds in whatever order the ops
run, so it serves the token executor too. It is what makes filling a TensorArray, or summing a gradient,
cost one row for each trip and not one copy of the whole.
"""

from collections import Counter
from dataclasses import replace

import torch

from mlsys_kit.controlflow import ops
from mlsys_kit.controlflow.graph import Cond, Graph, Loop, Node, Op, Region, Value, free_values
from mlsys_kit.controlflow.ops import aten
from mlsys_kit.controlflow.torch_internals import in_place_variant

_OURS = {ops.put: ops.put_, ops.add_at: ops.add_at_}
_UPDATES = ("addmm", "index_add", "index_put", "index_copy", "scatter", "scatter_add")


def reuse_buffers(graph: Graph, private_results: int) -> Graph:
    """The first `private_results` go to the caller, who may write to them. They share memory with nothing."""
    body, owned = _visit(graph.body, set())
    nodes, results = list(body.nodes), list(body.results)
    for k in range(private_results):
        results[k] = _own(results[k], owned, nodes)
    return Graph(graph.inputs, Region(tuple(nodes), tuple(results)))


def _visit(region: Region, given: set[Value]) -> tuple[Region, set[Value]]:
    """Rewrite a region that is handed the values `given`. Also returns the values that it owns."""
    reads = _reads(region)
    owned = {value for value in given if reads[value] == 1}
    nodes: list[Node] = []
    for node in region.nodes:
        if isinstance(node, Op):
            fresh = node.outputs if _allocates(node) else ()
            node = _in_place(node, owned)
        elif isinstance(node, Cond):
            (true, in_true), (false, in_false) = (_visit(branch, owned) for branch in node.regions)
            triples = zip(node.outputs, true.results, false.results, strict=True)
            fresh = tuple(output for output, a, b in triples if a in in_true and b in in_false)
            node = replace(node, regions=(true, false))
        else:
            node, fresh = _visit_loop(node, owned, nodes)
        nodes.append(node)
        owned |= {value for value in fresh if reads[value] == 1}
    return Region(tuple(nodes), region.results), owned


def _visit_loop(loop: Loop, owned: set[Value], before: list[Node]) -> tuple[Loop, tuple[Value, ...]]:
    """The body owns a variable if it also owns what it passes on. The first trip gets a copy if need be."""
    kept = {variable for variable in loop.variables if variable.kind == "tensor"} - set(
        free_values(loop.test)
    )
    while True:
        body, inside = _visit(loop.body, kept)
        still = {v for v, result in zip(loop.variables, body.results, strict=True) if {v, result} <= inside}
        if still == kept:
            break
        kept = still
    pairs = zip(loop.variables, loop.initial, strict=True)
    initial = tuple(_own(first, owned, before) if variable in kept else first for variable, first in pairs)
    fresh = tuple(output for v, output in zip(loop.variables, loop.outputs, strict=True) if v in kept)
    return replace(loop, initial=initial, regions=(_visit(loop.test, set())[0], body)), fresh


def _reads(region: Region) -> Counter[Value]:
    """A Cond reads a value as often as its greedier branch does. A loop reads it more than once."""
    counts = Counter(region.results)
    for node in region.nodes:
        counts.update(node.inputs)
        if isinstance(node, Cond):
            counts += _reads(node.regions[0]) | _reads(node.regions[1])
        elif isinstance(node, Loop):
            counts.update(2 * [*free_values(node.test), *free_values(node.body)])
    return counts


def _allocates(op: Op) -> bool:
    if op.target in _OURS or getattr(op.target, "allocates", False):
        return True
    return getattr(op.target, "namespace", None) == "aten" and not ops.is_view(op)


def _in_place(op: Op, owned: set[Value]) -> Op:
    if len(op.outputs) != 1 or not _allocates(op) or ops.is_random(op):
        return op
    orders = [op.args]
    if op.target in (aten.add.Tensor, aten.mul.Tensor) and len(op.args) == 2 and not op.kwargs:
        orders.append(op.args[::-1])
    for args in orders:
        if (
            args
            and isinstance(args[0], Value)
            and args[0] in owned
            and args[0].layout == op.outputs[0].layout
        ):
            updates = ops.has_tag(op, torch.Tag.pointwise) or op.name in _UPDATES
            target = in_place_variant(op.target) if updates else _OURS.get(op.target)
            return replace(op, target=target, args=args) if target else op
    return op


def _own(value: Value, owned: set[Value], nodes: list[Node]) -> Value:
    if value in owned:
        return value
    nodes.append(Op(aten.clone.default, (value,), (value.twin(),)))
    return nodes[-1].outputs[0]
