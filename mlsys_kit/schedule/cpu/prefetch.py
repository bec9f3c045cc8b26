"""Ask for the next block's data while this one computes. The hardware prefetches only long runs."""

import math

from mlsys_kit.schedule.cpu.builder import Builder, Int
from mlsys_kit.schedule.expressions import Access
from mlsys_kit.schedule.nest import Box, levels
from mlsys_kit.schedule.space import ceil_div

LINE_BYTES = 64


def possible(access: Access) -> bool:
    """Whether a block of it lies at known distances after its corner."""
    return not access.lookups and not access.bounds and all(step > 0 for _, step in access.offset.terms)


def lines(access: Access, block: Box) -> list[tuple[int, int]]:
    """The cache lines of a block, as loops from the innermost outwards: (bytes in a step, steps)."""
    (_, run), *outer = levels(access, block)
    size = access.dtype.itemsize
    aligned = all(length * size % LINE_BYTES == 0 for length in (run, *(stride for stride, _ in outer)))
    in_a_run = ceil_div(run * size, LINE_BYTES) + (not aligned)
    return [(LINE_BYTES, in_a_run), *((stride * size, count) for stride, count in outer)]


def share(
    builder: Builder, access: Access, block: Box, corner: str, part: Int, parts: int, wanted: Int
) -> None:
    """Prefetch one of so many `parts` of the block at `corner`, if `wanted` is 1."""
    *inner, (outermost_bytes, _) = loops = lines(access, block)
    total = math.prod(count for _, count in loops)
    each = ceil_div(total, parts)
    stop = builder.at_most(builder.linear((part, each), (each, 1)), builder.linear((wanted, total)))
    with builder.loop(builder.linear((part, each)), stop) as rest:
        terms = []
        for step_bytes, count in inner:
            rest, digit = builder.divmod(rest, count)
            terms.append((digit, step_bytes))
        line = builder.offset("i8", corner, builder.linear(*terms, (rest, outermost_bytes)))
        # To read, into the L2 cache, as data. A prefetch past the end of a tensor does not fault.
        builder.call("void", "llvm.prefetch.p0", ("ptr", line), ("i32", 0), ("i32", 2), ("i32", 1))
