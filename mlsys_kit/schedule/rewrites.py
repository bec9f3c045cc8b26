"""Rewrites of one statement or nest as several simpler ones, which spare both generators a special case."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from mlsys_kit.schedule.expressions import (
    Access,
    Affine,
    Expr,
    Read,
    Reduce,
    Statement,
    call,
    free_indices,
    rewrite,
    substitute,
    walk,
)
from mlsys_kit.schedule.nest import Layout, Nest, reindex, simplify

Part = tuple[Statement, dict[str, int]]  # with the extents of its indices
PART, WHICH = "(part)", "(which)"  # no index of the user's can have these names


def copy_padding(statement: Statement, extents: dict[str, int]) -> Iterator[Part]:
    """Pad a tensor once, where a reduction would test its bounds at every step.

    `O[h] = sum(pad(I[h + r - 1]) * W[r])` becomes `P[x] = pad(I[x - 1])` and `O[h] = sum(P[h + r] * W[r])`.
    """
    replacements: dict[Expr, Expr] = {}
    for read in dict.fromkeys(statement.reads):
        subscripts = [subscript for subscript in read.subscripts if isinstance(subscript, Affine)]
        spans = [subscript.span(extents) for subscript in subscripts]
        axes = {f"x{axis}": high - low + 1 for axis, (low, high) in enumerate(spans)}
        if read.fill is not None and 0 < 4 * math.prod(axes.values()) <= math.prod(extents.values()):
            name = f"{statement.output}.padded{len(replacements)}"
            inside = tuple(Affine.of({axis: 1}, low) for axis, (low, _) in zip(axes, spans, strict=True))
            yield Statement(name, tuple(axes), replace(read, subscripts=inside)), axes
            shifted = (old + Affine((), -low) for old, (low, _) in zip(subscripts, spans, strict=True))
            replacements[read] = Read(name, tuple(shifted))
    yield replace(statement, value=substitute(statement.value, replacements)), extents


def one_reduction_each(statement: Statement, extents: dict[str, int]) -> Iterator[Part]:
    """`y[n] = max(A[n, k]) - min(A[n, k])` becomes `t[n] = min(A[n, k])` and `y[n] = max(A[n, k]) - t[n]`.

    A reduction also moves out if it is the same for many elements of the output, as a softmax's sum is.
    """

    def mean_as_sum(node: Expr) -> Expr:
        if isinstance(node, Reduce) and node.kind == "mean":
            return call("div", replace(node, kind="sum"), float(math.prod(extents[i] for i in node.indices)))
        return node

    value = rewrite(statement.value, mean_as_sum)
    stays = [node for node in _reductions(value)[:1] if set(free_indices(node)) >= set(statement.indices)]
    moved: dict[Expr, Statement] = {}

    def move(node: Expr) -> Expr:
        if not isinstance(node, Reduce) or node in stays:
            return node
        free = free_indices(node)
        indices = tuple(sorted(free, key=[*statement.indices, *free].index))
        own = moved.setdefault(node, Statement(f"{statement.output}.{len(moved)}", indices, node))
        return Read.at(own.output, indices)

    last = replace(statement, value=rewrite(value, move))
    return ((part, extents) for part in (*moved.values(), last))


def share_passes(parts: Iterable[Part]) -> Iterator[Part]:
    """Reductions in a row over the same reads take one pass through memory.

    `S[n] = sum(X[n, k])` and `Q[n] = sum(X[n, k]**2)` become

        T[j, n] = sum(where(j == 0, X[n, k], X[n, k]**2));  S[n] = T[0, n];  Q[n] = T[1, n]

    A register tile that spans j loads X once, and the `where` folds away.
    """

    def loops_and_reads(part: Part) -> object:
        statement, extents = part
        for node in _reductions(statement.value):
            reads = {read for read in walk(node) if isinstance(read, Read)}
            return (
                node.kind,
                statement.indices,
                [(i, extents[i]) for i in statement.indices + node.indices],
                reads,
            )
        return statement.output

    for _, grouped in itertools.groupby(parts, loops_and_reads):
        group = list(grouped)
        if len(group) == 1:
            yield from group
            continue
        (first, extents), reductions = group[0], [_reductions(statement.value)[0] for statement, _ in group]
        body, name = reductions[0].body, f"{first.output}.shared"
        for number, reduction in enumerate(reductions[1:], 1):
            body = call("where", call("eq", Affine.of({WHICH: 1}), float(number)), reduction.body, body)
        yield (
            Statement(name, (WHICH, *first.indices), replace(reductions[0], body=body)),
            {**extents, WHICH: len(group)},
        )
        for number, ((statement, own), reduction) in enumerate(zip(group, reductions, strict=True)):
            row = Read(name, (Affine((), number), *Read.at(name, first.indices).subscripts))
            yield replace(statement, value=substitute(statement.value, {reduction: row})), own


def _reductions(value: Expr) -> list[Reduce]:
    return [node for node in walk(value) if isinstance(node, Reduce)]


@functools.lru_cache(64)
def split_reduction(nest: Nest, parts: int) -> tuple[list[Nest], dict[str, Layout]]:
    """Make a long reduction parallel. With 4 parts, `y = relu(sum(x[k]))` over 1002 values becomes

        t[part] = sum(x[250*part + k])    over 250 values of k
        t[4] = sum(x[1000 + k])           over the 2 left over
        y = relu(sum(t[part]))

    Returns the nests and the layout of `t`. No atomics are needed, so results repeat exactly.
    """
    if parts == 1 or not nest.reduction:
        return [nest], {}
    index, size = max(nest.reduced, key=lambda i: nest.extents[i]), nest.size(nest.parallel)
    length, left_over = divmod(nest.extents[index], parts)
    name, rows = f"{nest.output.tensor}.parts", parts + bool(left_over)
    partial = Access(name, nest.compute_dtype, nest.output.offset + Affine.of({PART: size}))
    first = reindex(
        Nest(nest.extents, partial, nest.reduction),
        {PART: parts, **nest.extents, index: length},
        lambda old: old + Affine.of({PART: old[index] * length}),
        nest.reduced,
    )
    rest = reindex(
        first,
        {**nest.extents, index: left_over},
        lambda old: Affine.of({**old.coefficients, PART: 0}, old.constant + old[PART] * parts),
        nest.reduced,
    )
    combined = substitute(nest.value, {nest.reduction: Reduce(nest.reduction.kind, (PART,), partial)})
    last = Nest({**{i: nest.extents[i] for i in nest.parallel}, PART: rows}, nest.output, combined)
    nests = [first, *([simplify(rest)] if left_over else []), last]
    return nests, {name: Layout.dense([rows, size], nest.compute_dtype)}
