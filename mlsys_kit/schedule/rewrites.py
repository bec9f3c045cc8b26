"""Rewrites from one nest to several, which spare both generators a special case."""

import functools
import math
from dataclasses import replace

from mlsys_kit.schedule.expressions import Access, Affine, Expr, Read, Reduce, Statement, substitute
from mlsys_kit.schedule.nest import Layout, Nest, reindex, simplify

PART = "(part)"  # no index of the user's can have this name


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


def copy_padding(statement: Statement, extents: dict[str, int]) -> list[tuple[Statement, dict[str, int]]]:
    """Pad a tensor once, in a statement of its own, where a reduction would test its bounds at every step.

    `O[h] = sum(pad(I[h + r - 1]) * W[r])` becomes `P[x] = pad(I[x - 1])` and `O[h] = sum(P[h + r] * W[r])`.
    """
    copies: list[tuple[Statement, dict[str, int]]] = []
    replacements: dict[Expr, Expr] = {}
    for read in dict.fromkeys(statement.reads):
        subscripts = [subscript for subscript in read.subscripts if isinstance(subscript, Affine)]
        spans = [subscript.span(extents) for subscript in subscripts]
        axes = {f"x{axis}": high - low + 1 for axis, (low, high) in enumerate(spans)}
        if read.fill is not None and 0 < 4 * math.prod(axes.values()) <= math.prod(extents.values()):
            name = f"{statement.output}.padded{len(copies)}"
            inside = tuple(Affine.of({axis: 1}, low) for axis, (low, _) in zip(axes, spans, strict=True))
            copies.append((Statement(name, tuple(axes), replace(read, subscripts=inside)), axes))
            shifted = (old + Affine((), -low) for old, (low, _) in zip(subscripts, spans, strict=True))
            replacements[read] = Read(name, tuple(shifted))
    return [*copies, (replace(statement, value=substitute(statement.value, replacements)), extents)]
