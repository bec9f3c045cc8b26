"""How far each index runs, inferred from the shapes of the tensors that it subscripts."""

from collections.abc import Iterator, Mapping, Sequence

from mlsys_kit.schedule.expressions import Affine, Read, Reduce, Statement, free_indices, walk

Shapes = Mapping[str, Sequence[int]]


def infer(statement: Statement, shapes: Shapes, given: Mapping[str, int]) -> dict[str, int]:
    """Every index starts at 0 and runs as far as it can without a read leaving its tensor.

    This goes in rounds. In `I[h + r] * W[r]` the first round settles r, which lets the second settle h.
    """
    wanted = dict.fromkeys([*statement.indices, *(i for read in statement.reads for i in free_indices(read))])
    wanted.update(
        (i, None) for node in walk(statement.value) if isinstance(node, Reduce) for i in node.indices
    )
    extents = {index: given[index] for index in wanted if index in given}
    dimensions = list(_dimensions(statement, shapes))
    _check_agreement(dimensions, given)
    while missing := [index for index in wanted if index not in extents]:
        settled = _settle(dimensions, extents, padded=False) or _settle(dimensions, extents, padded=True)
        if not settled:
            index = missing[-1]
            raise statement.place.error(
                f"No shape says how far {index} runs. Pass ranges={{'{index}': ...}}."
            )
        extents.update(settled)
    for read, subscript, size in dimensions:
        low, high = subscript.span(extents)
        if read.fill is None and (low < 0 or high >= size) and all(extents[i] for i in free_indices(read)):
            raise read.place.error(
                f"This may read outside {read.tensor}: a subscript runs from {low} to {high} in a dimension "
                f"of size {size}. Narrow the ranges, or write pad({read.tensor}[...]) to read zeros there."
            )
    for node in walk(statement.value):
        if isinstance(node, Reduce) and node.kind in ("max", "min"):
            for index in node.indices:
                if extents[index] == 0:
                    raise statement.place.error(
                        f"{index} has no values, and there is no {node.kind} of none."
                    )
    return {index: extents[index] for index in wanted}


def _dimensions(statement: Statement, shapes: Shapes) -> Iterator[tuple[Read, Affine, int]]:
    for read in statement.reads:
        shape = shapes[read.tensor]
        if len(shape) != len(read.subscripts):
            raise read.place.error(
                f"{read.tensor} has shape {tuple(shape)}, so it takes {len(shape)} subscript(s)."
            )
        for subscript, size in zip(read.subscripts, shape, strict=True):
            if isinstance(subscript, Affine):
                yield read, subscript, size


def _check_agreement(dimensions: list[tuple[Read, Affine, int]], given: Mapping[str, int]) -> None:
    """Taking the shorter of two dimensions with the same plain index would hide a mistake."""
    first: dict[str, tuple[str, int]] = {}
    for read, subscript, size in dimensions:
        if subscript.bare and subscript.bare not in given and read.fill is None:
            other, other_size = first.setdefault(subscript.bare, (read.tensor, size))
            if size != other_size:
                raise read.place.error(
                    f"{subscript.bare} has {size} values in {read.tensor}, but {other_size} in {other}."
                )


def _settle(
    dimensions: list[tuple[Read, Affine, int]], known: dict[str, int], padded: bool
) -> dict[str, int]:
    """The extents that follow from subscripts with just one unknown index."""
    settled: dict[str, int] = {}
    for read, subscript, size in dimensions:
        unknown = [(index, step) for index, step in subscript.terms if index not in known]
        if len(unknown) == 1 and padded == (read.fill is not None):
            ((index, step),) = unknown
            low, high = subscript.span(known)
            margin = max(-low, 0) if padded else 0  # as much padding after the end as before the start
            room = size - 1 + margin - high if step > 0 else low
            extent = max(room // abs(step) + 1, 0)
            if extent == 0 and size > 0 and not padded:
                extent = 1  # so that the read is refused, rather than the result left empty
            settled[index] = min(extent, settled.get(index, extent))
    return settled
