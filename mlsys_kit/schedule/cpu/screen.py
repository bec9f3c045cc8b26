"""A max or min that passes NaN on takes three instructions on x86, and one that need not takes one.

So a kernel such as `min(A[m, k] + B[k, n])` first looks over its operands. If no term can be NaN it runs
the short form, and otherwise the careful one.
"""

import contextlib
import math

from mlsys_kit.schedule.cpu.builder import SCALARS, Builder, Vector
from mlsys_kit.schedule.cpu.maths import Maths
from mlsys_kit.schedule.cpu.packing import tile_loop
from mlsys_kit.schedule.cpu.values import Values
from mlsys_kit.schedule.expressions import IDENTITY, Access, Call, Reduce
from mlsys_kit.schedule.nest import Nest, simplify

MIN_REUSE = 16  # terms for each element looked at; with fewer, looking costs more than it saves


def unsafe_values(nest: Nest) -> set[float]:
    """The infinities that could make a term NaN. Empty, unless looking for them is possible and pays."""
    match nest.reduction:
        case Reduce("max" | "min" as kind, _, body):
            while isinstance(body, Call) and body.function in ("abs", "neg", "square"):
                (body,) = body.arguments
        case _:
            return set()
    match body:
        case Call("add" | "sub" | "mul" as function, (Access() as a, Access() as b)):
            plain = not (a.lookups or a.bounds or b.lookups or b.bounds)
            if plain and nest.size(nest.extents) >= MIN_REUSE * (nest.size(a.indices) + nest.size(b.indices)):
                # Infinities of one sign add up safely, and they are how a graph says "no edge".
                return {-IDENTITY[kind]} if function == "add" else {-math.inf, math.inf}
    return set()


def passes(builder: Builder, nest: Nest, pointers: dict[str, str], width: int) -> str:
    """An i1: whether no operand holds NaN or an unsafe value."""
    kind = Vector(SCALARS[nest.output.dtype], width)
    maths, safe = Maths(builder, kind), [kind.constant(1.0)]
    for operand in nest.operands:
        own = simplify(Nest({index: nest.extents[index] for index in operand.indices}, operand, operand))
        access = own.output
        indices = sorted(own.extents, key=lambda index: -abs(access.offset[index]))
        steps = {index: min(width, own.extents[index]) for index in indices[-1:]}
        with contextlib.ExitStack() as loops:
            position = {
                i: tile_loop(builder, loops, own.extents[i], steps.get(i, 1), 0, safe, kind)[1]
                for i in indices
            }
            values = Values(builder, pointers, position, next(iter(steps), None), kind)
            value = values.value(access, {}, math.prod(steps.values()))
            for limit in sorted(unsafe_values(nest)):
                safe[0] = maths.choose("olt" if limit > 0 else "ogt", value, limit, safe[0], 0.0)
    least = builder.call(kind.scalar, f"llvm.vector.reduce.fmin.{kind.suffix}", (kind, safe[0]))
    return builder.emit(f"fptoui {kind.scalar} {least} to i1")
