"""Counters as Python numbers: `i + 1` takes 20 ns on an int, and a hundred times that on a 0-d tensor.

Each 0-d integer or boolean gets both forms, a tensor and a number, and pruning drops the one not read.
"""

import operator
from dataclasses import replace
from typing import Any

import torch

from mlsys_kit.controlflow import ops
from mlsys_kit.controlflow.graph import (
    Cond,
    Graph,
    Loop,
    Node,
    Op,
    Region,
    Value,
    definitions,
    map_values,
    substitute,
)
from mlsys_kit.controlflow.ops import aten
from mlsys_kit.controlflow.simplify import prune

_ANY_OPERANDS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
_ON_BOOLEANS = {"bitwise_and": operator.and_, "bitwise_or": operator.or_, "bitwise_not": operator.not_}
# With a small literal these neither overflow in any feasible number of trips, nor divide by zero.
_WITH_A_LITERAL = {"add": operator.add, "sub": operator.sub, "remainder": operator.mod}
_SMALL = 2**16


def unbox_counters(graph: Graph) -> Graph:
    made_by = definitions(*graph.body.nodes)
    numbers: dict[Value, Value] = {}
    cheap: set[Value] = set()  # those whose number exists without reading a tensor

    def number(value: Value) -> Value:
        return numbers.setdefault(value, value.twin(kind="number", name=value.name))

    def either(value: Value) -> Value:
        return number(value) if value in cheap else value

    def unboxing(*values: Value, beside: Op | None = None) -> list[Node]:
        return [ops.derived(beside, ops.item, (v,), (number(v),)) for v in values if _is_counter(v)]

    def boxing(value: Value) -> Op:
        cheap.add(value)
        return ops.filled(value, number(value))

    def visit_op(op: Op) -> list[Node]:
        if op.target is aten.full.default and _is_counter(op.outputs[0]):
            cheap.add(op.outputs[0])
            exact = bool if op.outputs[0].dtype == torch.bool else int
            return [op, ops.derived(op, ops.constant, (exact(op.args[1]),), (number(op.outputs[0]),))]
        function = _python_operator(op)
        # Reading a GPU's tensor waits for the GPU, so do it only to compare with a counter on the host.
        if function and (not cheap.isdisjoint(op.inputs) or op.outputs[0].device.type == "cpu"):
            python = replace(
                op, target=function, args=map_values(number, op.args), outputs=(number(op.outputs[0]),)
            )
            return [python, boxing(op.outputs[0])]
        if op.target in (ops.take, ops.put, ops.add_at) and _is_counter(op.args[2]):
            op = replace(op, args=(*op.args[:2], number(op.args[2]), *op.args[3:]))
        elif op.target is ops.check:
            op = replace(op, args=map_values(either, op.args))
        return [op, *unboxing(*op.outputs, beside=op)]

    def visit_loop(loop: Loop) -> list[Node]:
        counters = {k for k, result in enumerate(loop.body.results) if _python_operator(made_by.get(result))}

        def mixed(values: tuple[Value, ...]) -> tuple[Value, ...]:
            return tuple(number(value) if k in counters else value for k, value in enumerate(values))

        def other_forms(values: tuple[Value, ...]) -> list[Node]:
            return [n for k, v in enumerate(values) for n in ([boxing(v)] if k in counters else unboxing(v))]

        opening = other_forms(loop.variables)
        test, body = visit(loop.test), visit(loop.body)
        # The test and the body each define the other forms for themselves.
        test = Region((*opening, *test.nodes), (either(test.results[0]),))
        test = _with_own_values(test, [value for node in opening for value in node.outputs])
        body = Region((*opening, *body.nodes), mixed(body.results))
        carried = {name: mixed(getattr(loop, name)) for name in ("variables", "initial", "outputs")}
        return [replace(loop, regions=(test, body), **carried), *other_forms(loop.outputs)]  # type: ignore[arg-type]

    def visit(region: Region) -> Region:
        nodes: list[Node] = []
        for node in region.nodes:
            if isinstance(node, Op):
                nodes += visit_op(node)
            elif isinstance(node, Cond):
                branches = visit(node.regions[0]), visit(node.regions[1])
                nodes += [
                    replace(node, predicate=either(node.predicate), regions=branches),
                    *unboxing(*node.outputs),
                ]
            else:
                nodes += visit_loop(node)
        return Region(tuple(nodes), region.results)

    body = visit(graph.body)
    return Graph(graph.inputs, prune(Region((*unboxing(*graph.inputs), *body.nodes), body.results)))


def _with_own_values(region: Region, values: list[Value]) -> Region:
    fresh = {value: value.twin() for value in values}
    nodes = [replace(node, outputs=tuple(fresh.get(x, x) for x in node.outputs)) for node in region.nodes]
    return substitute(Region(tuple(nodes), region.results), fresh)


def _is_counter(value: Value) -> bool:
    return value.kind == "tensor" and not value.shape and value.dtype in (torch.int64, torch.bool)


def _python_operator(op: Node | None) -> Any:
    """The function that does to Python numbers what this op does to 0-d tensors, if there is one."""
    if (
        not isinstance(op, Op)
        or op.kwargs
        or not op.inputs
        or not all(map(_is_counter, (*op.inputs, *op.outputs)))
    ):
        return None
    literals = [arg for arg in op.args if not isinstance(arg, Value)]
    if not all(isinstance(literal, int) for literal in literals):
        return None
    if all(value.dtype == torch.bool for value in (*op.inputs, *op.outputs)):
        return _ON_BOOLEANS.get(op.name)
    if len(op.args) == 2 and literals and 0 < abs(literals[0]) < _SMALL and op.name in _WITH_A_LITERAL:
        return _WITH_A_LITERAL[op.name] if isinstance(op.args[0], Value) else None
    return _ANY_OPERANDS.get(op.name)
