"""Any nest seen as a batched matrix product, so that a block has at most four sides to choose."""

import functools

from mlsys_kit.schedule.expressions import Access, Call, Expr, free_indices, walk
from mlsys_kit.schedule.nest import Nest
from mlsys_kit.schedule.space import Schedule

Roles = dict[str, tuple[str, ...]]
MIN_DOT_SIDE = 16
GROUP_ROWS = 8  # blocks are numbered down this many rows before moving across, so a wave is nearly square


@functools.lru_cache(64)
def roles(nest: Nest) -> Roles:
    """Indices with the same role are laid end to end, the last running fastest.

    Along the `rows` one operand is reused, along the `columns` another, and along the `batch` none.
    `depth` is the reduction.
    """
    if not nest.reduction:
        return _elementwise_roles(nest)
    sides = product_sides(nest) or sorted(nest.operands, key=lambda a: -nest.size(a.indices))[:2]
    first, second = (free_indices(sides[n]) if sides else () for n in (0, -1))
    rows = tuple(index for index in nest.parallel if index in first and index not in second)
    columns = tuple(index for index in nest.parallel if index in second and index not in first)
    if nest.parallel[-1:] and nest.parallel[-1] in rows:  # the output's contiguous side goes last
        rows, columns = columns, rows
    batch = tuple(index for index in nest.parallel if index not in rows + columns)
    return {"batch": batch, "rows": rows, "columns": columns, "depth": nest.reduced}


def _elementwise_roles(nest: Nest) -> Roles:
    """A transposed input needs a side of its own, so that its loads are contiguous too."""
    contiguous = {index for operand in nest.operands for index, step in operand.offset.terms if step == 1}
    inner = [index for index in nest.parallel if index in contiguous and nest.output.offset[index] > 1]
    moves = [i for i in inner if any(a.offset[i] == 1 and a.offset[nest.parallel[-1]] for a in nest.operands)]
    return {
        "batch": (),
        "rows": tuple(moves),
        "columns": tuple(i for i in nest.parallel if i not in moves),
        "depth": (),
    }


def product_sides(nest: Nest) -> tuple[Expr, ...]:
    """The two factors, if the nest sums a product."""
    body = nest.reduction.body if nest.reduction and nest.reduction.kind == "sum" else None
    if not isinstance(body, Call) or body.function != "mul":
        return ()
    reads = [any(isinstance(node, Access) for node in walk(side)) for side in body.arguments]
    return body.arguments if all(reads) else ()


def uses_dot(nest: Nest, schedule: Schedule) -> bool:
    """`tl.dot` stages its operands in shared memory, and uses tensor cores for 16-bit types."""
    sides = [schedule.tiles[role] for role in ("rows", "columns", "depth")]
    return bool(product_sides(nest)) and schedule.tiles["batch"] == 1 and min(sides) >= MIN_DOT_SIDE
