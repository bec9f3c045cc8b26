"""Gradients of sums of products. Each is itself a sum of products, so it gets a generated kernel too."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from mlsys_kit.schedule.expressions import Call, Expr, Read, Reduce, Statement, call, free_indices, walk
from mlsys_kit.schedule.op import Op
from mlsys_kit.schedule.reference import Evaluator, grid
from mlsys_kit.schedule.runner import Runners

_UPSTREAM, _RESULT = "(upstream)", "(gradient)"
_runners = functools.lru_cache(256)(Runners)


def gradients(
    op: Op, inputs: Sequence[torch.Tensor], upstream: Sequence[torch.Tensor], needed: Sequence[bool]
) -> list[torch.Tensor]:
    """For each input that is `needed`, given the gradients of the outputs."""
    named = dict(zip(op.inputs, inputs, strict=True))
    asked = [name for name, need in zip(op.inputs, needed, strict=True) if need]
    wanted = set(asked)
    for statement in op.statements:
        wanted |= {statement.output for read in statement.reads if read.tensor in wanted}
    statements = list(op.extents({name: tensor.shape for name, tensor in named.items()}))
    if between := tuple(statement.output for statement in op.statements[:-1]):  # computed again, not saved
        earlier = replace(op, statements=op.statements[:-1], outputs=between)
        named |= zip(between, _run(earlier, named), strict=True)

    totals = dict(zip(op.outputs, upstream, strict=True))
    for statement, extents in reversed(statements):
        if statement.output not in totals:
            continue
        named[_UPSTREAM] = totals[statement.output]
        seed = Read.at(_UPSTREAM, statement.indices)
        for read, term, loops in _pull(statement, statement.value, seed, statement.indices, extents, wanted):
            kept = free_indices(read)
            summed = Statement(_RESULT, kept, Reduce("sum", tuple(i for i in loops if i not in kept), term))
            (part,) = _run(Op("", (summed,), tuple(extents.items()), (_RESULT,)), named)
            part = _scatter(part, read, named, extents)
            totals[read.tensor] = totals[read.tensor] + part if read.tensor in totals else part
    return [totals[name] if name in totals else named[name].new_zeros(named[name].shape) for name in asked]


def _run(op: Op, named: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
    return _runners(op)(*(named[name] for name in op.inputs))


def _pull(
    statement: Statement,
    node: Expr,
    above: Expr,
    loops: tuple[str, ...],
    extents: Mapping[str, int],
    wanted: set[str],
) -> Iterator[tuple[Read, Expr, tuple[str, ...]]]:
    """The chain rule: each wanted read, the gradient that reaches it, and the loops that it stands in."""
    if not any(isinstance(part, Read) and part.tensor in wanted for part in walk(node)):
        return
    below: list[tuple[Expr, Expr]] = []
    match node:
        case Read():
            yield node, above, loops
        case Reduce("sum" | "mean", indices, body):
            count = float(math.prod(extents[index] for index in indices))
            below = [(body, call("div", above, count) if node.kind == "mean" else above)]
            loops += indices
        case Call("add", (a, b)):
            below = [(a, above), (b, above)]
        case Call("sub", (a, b)):
            below = [(a, above), (b, call("neg", above))]
        case Call("neg", (a,)):
            below = [(a, call("neg", above))]
        case Call("mul", (a, b)):
            below = [(a, call("mul", above, b)), (b, call("mul", above, a))]
        case Call("square", (a,)):
            below = [(a, call("mul", above, call("add", a, a)))]
        case Call("div", (a, float() as b)):
            below = [(a, call("div", above, b))]
        case Call(name) | Reduce(name):
            raise NotImplementedError(
                f"Only sums of products have gradients, and {name} is not one:\n    {statement.place.line}\n"
                "Apply it in torch after the kernel, or differentiate op.reference."
            )
    for child, gradient in below:
        yield from _pull(statement, child, gradient, loops, extents, wanted)


def _scatter(
    part: torch.Tensor, read: Read, named: Mapping[str, torch.Tensor], extents: Mapping[str, int]
) -> torch.Tensor:
    """From a gradient for each value of the read's indices to one for each element of its tensor."""
    indices, shape = free_indices(read), named[read.tensor].shape
    if read == Read.at(read.tensor, indices) and part.shape == shape:
        return part
    positions = Evaluator(named, extents, part.dtype).positions(read, grid(indices, extents, part.device))
    total = part.new_zeros([size + (read.fill is not None) for size in shape])
    total.index_put_(positions, part, accumulate=True)
    return total[tuple(map(slice, shape))].contiguous()
