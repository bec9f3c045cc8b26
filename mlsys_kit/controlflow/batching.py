"""A weight's gradient gains a thin product in every trip. This adds those of several trips as one product.

```
while left > 0:                  while left > 0:
    dw = dw + g.t() @ h    ->        gs[left % 8], hs[left % 8] = g, h
                                     if left % 8 == 1: dw = dw + cat(gs).t() @ cat(hs)
```
A thin product does little arithmetic for each pass over the whole of `dw`, so memory sets its speed.
The rows start as zeros, which pads the first batch, and the last trip always ends one.
"""

from collections import Counter
from typing import Any, NamedTuple

import torch

from mlsys_kit.controlflow import ops
from mlsys_kit.controlflow.graph import Cond, Loop, Node, Op, Region, Value, map_values, rewrite, use_counts
from mlsys_kit.controlflow.ops import aten
from mlsys_kit.controlflow.simplify import prune

BATCH_TRIPS = 8
MAX_THIN_ROWS = 8  # a product of more is bound by arithmetic already
MIN_SIDE = 64  # for each row of the product; with a smaller weight, gathering costs what it saves


class _Thin(NamedTuple):
    columns: Value  # [n, k]
    rows: Value  # [k, m], or [m] if k is 1


def batch_products(region: Region) -> Region:
    def rule(node: Node) -> list[Node]:
        sums = _sums(node) if isinstance(node, Loop) and node.reverses else {}
        return _batched(node, sums) if isinstance(node, Loop) and sums else [node]

    return prune(rewrite(region, rule))


def _sums(loop: Loop) -> dict[int, list[Value | _Thin]]:
    """The terms of each variable that gains a thin product. Nothing else reads it, so those may come late."""
    uses = use_counts(loop.body)
    made_by = {op.outputs[0]: op for op in loop.body.nodes if isinstance(op, Op) and op.outputs}
    sums = {}
    for k, (total, result) in enumerate(zip(loop.variables, loop.body.results, strict=True)):
        plain = total.device.type == "cpu" and total.dtype in (torch.float32, torch.float64)
        if plain and len(total.shape) == 2 and min(total.shape) >= MIN_SIDE and uses[total] == 1:
            terms = _terms(result, made_by, uses)
            if total in terms and any(isinstance(term, _Thin) for term in terms):
                sums[k] = [total, *(term for term in terms if term is not total)]
    return sums


def _terms(value: Value, made_by: dict[Value, Op], uses: Counter[Value]) -> list[Value | _Thin]:
    op = made_by.get(value)
    if not op or uses[value] != 1 or op.kwargs or any(x.layout[1:3] != value.layout[1:3] for x in op.inputs):
        return [value]
    (n, m), shapes = value.shape, [x.shape for x in op.inputs]
    if op.target is aten.add.Tensor and shapes == [(n, m), (n, m)]:
        return [term for x in op.inputs for term in _terms(x, made_by, uses)]
    most_rows = min(min(n, m) // MIN_SIDE, MAX_THIN_ROWS)
    if op.target is aten.addmm.default and shapes[0] == (n, m) and 0 < shapes[1][1] <= most_rows:
        return [*_terms(op.args[0], made_by, uses), _Thin(*op.args[1:])]
    if op.target is aten.mul.Tensor and shapes == [(n, 1), (m,)]:  # the gradient of a matrix times a vector
        return [_Thin(*op.args)]
    return [value]


def _batched(loop: Loop, sums: dict[int, list[Value | _Thin]]) -> list[Node]:
    before, body, flush = list[Node](), list(loop.body.nodes), list[Node]()
    results, (left,) = list(loop.body.results), loop.test.nodes[-1].inputs
    slot = _emit(body, aten.remainder.Scalar, left, BATCH_TRIPS)
    choices: list[tuple[Value, Value, Value]] = []  # at the end of a batch, at other times, and the outcome

    def gathered(factor: Value) -> Value:
        nonlocal loop
        rows = factor.twin(shape=(BATCH_TRIPS, *factor.shape), strides=None)
        first, written, cleared, following, last = (rows.twin() for _ in range(5))
        before.append(ops.filled(first, 0))
        body.append(Op(ops.put, (rows, 0, slot, factor), (written,)))
        flush.append(ops.filled(cleared, 0))  # so that `written` has one reader, and is written in place
        choices.append((cleared, written, following))
        loop = loop.carrying(rows, first, following, last)
        results.append(following)
        return _emit(flush, aten.reshape.default, written, [-1, factor.shape[-1]])

    for k, terms in sums.items():
        total, *others = (term for term in terms if isinstance(term, Value))
        for term in others:
            total = _emit(body, aten.add.Tensor, total, term)
        thin = [term for term in terms if isinstance(term, _Thin)]
        gs = _emit(flush, aten.cat.default, [gathered(_emit(body, aten.t.default, g)) for g, _ in thin])
        hs = _emit(flush, aten.cat.default, [gathered(h) for _, h in thin])
        whole = _emit(flush, aten.addmm.default, total, _emit(flush, aten.t.default, gs), hs)
        results[k] = total.twin()
        choices.append((whole, total, results[k]))
    at_end, otherwise, outcomes = zip(*choices, strict=True)
    branches = Region(tuple(flush), at_end), Region((), otherwise)
    ends = _emit(body, aten.eq.Scalar, slot, 1)
    return [*before, loop.with_body([*body, Cond(f"{loop.name}.batch", ends, branches, outcomes)], results)]


def _emit(nodes: list[Node], target: Any, *args: Any) -> Value:
    """Append an op, and return its result."""

    def shaped(value: Value) -> torch.Tensor:
        strides = value.strides or torch.empty(value.shape, device="meta").stride()
        return torch.empty_strided(value.shape, strides, dtype=value.dtype, device="meta")

    output = Value.of(target(*map_values(shaped, args))).twin(device=torch.device("cpu"))
    nodes.append(Op(target, args, (output,)))
    return output
