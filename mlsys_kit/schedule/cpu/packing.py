"""Copy a block of a tensor to or from scratch memory, where its vectors are contiguous."""

import contextlib
from collections.abc import Mapping

from mlsys_kit.schedule.cpu.builder import SCALARS, Builder, Int, Vector
from mlsys_kit.schedule.cpu.values import Values
from mlsys_kit.schedule.expressions import Access, Affine
from mlsys_kit.schedule.nest import Box, Nest, simplify
from mlsys_kit.schedule.space import Schedule, ceil_div

SCRATCH = "(scratch)"


def packed(access: Access, nest: Nest, schedule: Schedule, number: int = 0) -> tuple[Access, int]:
    """How the scratch copy is read, and its size in elements. It is laid out in the order of use."""
    loops = [index for index in (*schedule.order, *nest.reduced) if index != schedule.vector]
    strides, size = {}, 1
    for index in [schedule.vector or "", *reversed(loops)]:
        if access.offset[index]:
            if size * access.dtype.itemsize % 1024 == 0:
                size += schedule.width  # or the rows would all fall in the same few sets of the cache
            strides[index] = size
            size *= schedule.tiles.get(index, 1)
            if index == schedule.vector:
                size = ceil_div(size, schedule.width) * schedule.width
    return Access(f"{SCRATCH}{number}", access.dtype, Affine.of(strides)), size


def stages_output(nest: Nest, schedule: Schedule) -> bool:
    """Vectors that do not lie along the output's rows are stored in scratch memory, and transposed later."""
    return nest.output.offset[schedule.vector] > 1


def copy(
    builder: Builder, pointers: Mapping[str, str], source: Access, target: Access, box: Box, width: int
) -> None:
    """Both pointers are to the corner of the box."""
    nest = simplify(Nest({index: box.get(index, 1) for index in target.indices}, target, source))
    (source,), target = nest.operands, nest.output
    along = next((index for index in nest.extents if target.offset[index] == 1), None)
    across = next((index for index in nest.extents if source.offset[index] == 1 and index != along), None)
    if along is None or source.offset[along] == 1:
        across = None
    kind = Vector(SCALARS[source.dtype], width if along else 1)
    steps = {index: min(width, nest.extents[index]) for index in (along, across) if index}
    tensor = target if source.tensor.startswith(SCRATCH) else source  # the side that may miss the cache
    outermost_first = sorted(nest.extents, key=lambda index: -abs(tensor.offset[index]))
    with contextlib.ExitStack() as loops:
        position = {
            i: tile_loop(builder, loops, nest.extents[i], steps.get(i, 1))[1] for i in outermost_first
        }
        writer = Values(builder, pointers, position, along, kind)
        lanes = steps.get(along or "", 1)
        if along and across:
            reader = Values(builder, pointers, position, across, kind)
            rows = [reader.value(source, {along: row}, steps[across]) for row in range(lanes)]
            for column, value in enumerate(_transpose(builder, kind, rows)[: steps[across]]):
                writer.store(target, {across: column}, lanes, value)
        else:
            writer.store(target, {}, lanes, writer.value(source, {}, lanes))


def tile_loop(
    builder: Builder,
    loops: contextlib.ExitStack,
    extent: int,
    tile: int,
    skipped: Int = 0,
    carried: list[str] | None = None,
    kind: Vector | None = None,
) -> tuple[Int, Int]:
    """Open a loop over tiles, and give a tile's number and its start.

    A ragged last tile moves back to end at the edge. It repeats a little work, and needs no code of its own.
    """
    count = ceil_div(extent, tile)
    first = builder.divmod(skipped, tile)[0] if count > 1 else 0
    number = loops.enter_context(builder.loop(first, count, carried, kind, sure=True))
    start = builder.linear((number, tile))
    return number, builder.at_most(start, extent - tile) if extent % tile else start


def _transpose(builder: Builder, kind: Vector, rows: list[str]) -> list[str]:
    """Riffling the two halves of a square log2(width) times transposes it."""
    width, half = kind.width, kind.width // 2
    rows = rows + ["poison"] * (width - len(rows))
    riffles = [[start + lane // 2 + lane % 2 * width for lane in range(width)] for start in (0, half)]
    for _ in range(half.bit_length()):
        rows = [
            builder.shuffle(kind, rows[i], rows[i + half], lanes) for i in range(half) for lanes in riffles
        ]
    return rows
