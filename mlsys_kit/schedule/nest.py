"""The one analysis behind both generators: a statement as loops, and each read as a map to offsets.

Once `I[n, c, h + r]` is the offset `600*n + 60*c + h + r`, a convolution, a permuted contraction and a
transposed input all look alike.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from mlsys_kit.schedule.expressions import (
    Access,
    Affine,
    Call,
    Expr,
    Read,
    Reduce,
    Statement,
    affines,
    rewrite,
    substitute,
    walk,
)

Box = Mapping[str, int]  # how many values of each index; one that is absent has a single value

# In multiply-adds. Any other function costs one.
_COSTS = {"div": 8, "sqrt": 10, "rsqrt": 18, "exp": 20, "sigmoid": 30, "tanh": 35, "log": 35}
_COSTS |= {"maximum": 2, "minimum": 2, "pow": 400, "sin": 300, "cos": 300}


@dataclass(frozen=True)
class Layout:
    """All that generated code depends on, of a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def dense(shape: Sequence[int], dtype: torch.dtype) -> Layout:
        return Layout(tuple(shape), tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), dtype)

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Nest:
    """`output = value` for all values of the parallel indices. `value` holds at most one reduction."""

    extents: dict[str, int]
    output: Access
    value: Expr
    source: tuple[Statement, dict[str, int]] | None = field(default=None, repr=False)

    @functools.cached_property
    def reduction(self) -> Reduce | None:
        return next((node for node in walk(self.value) if isinstance(node, Reduce)), None)

    @functools.cached_property
    def reduced(self) -> tuple[str, ...]:
        return self.reduction.indices if self.reduction else ()

    @functools.cached_property
    def parallel(self) -> tuple[str, ...]:
        return tuple(index for index in self.extents if index not in self.reduced)

    @functools.cached_property
    def operands(self) -> tuple[Access, ...]:
        """What the innermost loop reads."""
        return _accesses(self.reduction or self.value)

    @functools.cached_property
    def epilogue_reads(self) -> tuple[Access, ...]:
        return _accesses(substitute(self.value, {self.reduction: 0.0})) if self.reduction else ()

    @functools.cached_property
    def tensors(self) -> dict[str, torch.dtype]:
        """The arguments of the generated function, with the output last."""
        accesses = [node for node in walk(self.value) if isinstance(node, Access)]
        return {access.tensor: access.dtype for access in [*accesses, self.output]}

    @property
    def compute_dtype(self) -> torch.dtype:
        return torch.promote_types(self.output.dtype, torch.float32)

    @functools.cached_property
    def fuses_product(self) -> bool:
        """Whether one multiply-add both makes a term and adds it to the sum."""
        match self.reduction:
            case Reduce("sum", _, Call("mul" | "square")):
                return True
        return False

    @functools.cached_property
    def costs(self) -> tuple[int, int]:
        """The multiply-adds for each point of the nest, and for each element of the output after that."""
        if not self.reduction:
            return max(_cost(self.value), 1), 0
        body = self.reduction.body
        combining = 0 if self.fuses_product else 1 if self.reduction.kind == "sum" else _COSTS["maximum"]
        return _cost(body) + combining, _cost(self.value) - _cost(body)

    def size(self, indices: Iterable[str]) -> int:
        return math.prod(self.extents[index] for index in indices)


def _accesses(value: Expr) -> tuple[Access, ...]:
    """Without the positions that lookups read."""
    found = (node for node in walk(value) if isinstance(node, Access) and node.dtype.is_floating_point)
    return tuple(dict.fromkeys(found))


def _cost(value: Expr) -> int:
    return sum(_COSTS.get(node.function, 1) for node in set(walk(value)) if isinstance(node, Call))


def analyse(statement: Statement, extents: dict[str, int], layouts: Mapping[str, Layout]) -> Nest:
    """For a statement with at most one reduction, and an output that is not empty."""
    value = rewrite(statement.value, functools.partial(_resolve, extents=extents, layouts=layouts))
    reduced = [index for node in walk(value) if isinstance(node, Reduce) for index in node.indices]
    loops = {index: extents[index] for index in (*statement.indices, *reduced)}
    output = _access(Read.at(statement.output, statement.indices), extents, layouts)
    return simplify(Nest(loops, output, value, (statement, extents)))


def _resolve(node: Expr, extents: Box, layouts: Mapping[str, Layout]) -> Expr:
    if isinstance(node, Read):
        return _access(node, extents, layouts)
    is_empty = isinstance(node, Reduce) and not all(extents[index] for index in node.indices)
    return 0.0 if is_empty else node


def _access(read: Read, extents: Box, layouts: Mapping[str, Layout]) -> Access:
    layout = layouts[read.tensor]
    offset, lookups, bounds = Affine(), [], []
    for subscript, size, stride in zip(read.subscripts, layout.shape, layout.strides, strict=True):
        if isinstance(subscript, Read):
            lookups.append((_access(subscript, extents, layouts), stride))
            continue
        offset += subscript * stride
        low, high = subscript.span(extents)
        if read.fill is not None and (low < 0 or high >= size):
            bounds.append((subscript, size))
    return Access(read.tensor, layout.dtype, offset, tuple(lookups), tuple(bounds), read.fill or 0.0)


def reindex(
    nest: Nest, extents: dict[str, int], change: Callable[[Affine], Affine], reduced: Iterable[str]
) -> Nest:
    """The nest over other loops, with `change` applied to every affine map."""
    indices = tuple(reduced)

    def access(old: Access) -> Access:
        lookups = tuple((access(lookup), stride) for lookup, stride in old.lookups)
        bounds = tuple((change(subscript), size) for subscript, size in old.bounds)
        return replace(old, offset=change(old.offset), lookups=lookups, bounds=bounds)

    def rule(node: Expr) -> Expr:
        if isinstance(node, Reduce):
            return replace(node, indices=indices) if indices else node.body
        return (
            access(node) if isinstance(node, Access) else change(node) if isinstance(node, Affine) else node
        )

    return Nest(extents, access(nest.output), rewrite(nest.value, rule), nest.source)


def simplify(nest: Nest) -> Nest:
    """Drop loops of one step, and merge loops that every tensor lays end to end: h and w become `h*w`."""
    maps = [affine for node in (nest.output, *walk(nest.value)) for affine in affines(node)]
    extents = {index: extent for index, extent in nest.extents.items() if extent > 1}
    names = {index: index for index in extents}
    for inner, outer in itertools.product(list(extents), repeat=2):
        alike = (
            inner != outer
            and {inner, outer} <= set(extents)
            and (inner in nest.reduced) == (outer in nest.reduced)
        )
        if alike and all(affine[outer] == affine[inner] * extents[inner] for affine in maps):
            extents[inner] *= extents.pop(outer)
            names[inner] = f"{names.pop(outer)}*{names[inner]}"
    # An index along which some operand is contiguous goes innermost in a reduction. Ties go to the largest.
    operands = sorted(nest.operands, key=lambda access: -nest.size(access.indices))
    strides = {
        i: [abs(access.offset[i]) or math.inf for access in operands] for i in nest.reduced if i in names
    }
    reduced = sorted(strides, key=lambda i: (min(strides[i], default=0), strides[i]), reverse=True)
    simpler = reindex(
        nest,
        {names[index]: extent for index, extent in extents.items()},
        lambda old: Affine.of({new: old[index] for index, new in names.items()}, old.constant),
        (names[index] for index in reduced),
    )
    return simpler if len(extents) == len(nest.extents) else simplify(simpler)


def levels(access: Access, box: Box) -> list[list[int]]:
    """What a box of indices touches, as a [stride, length] for each level, from contiguous runs outwards.

    Overlap counts once, so `I[h + r]` over 8 values of h and 3 of r is one run of 10 elements.
    """
    found = [[1, 1]]
    for stride, count in sorted((abs(step), box.get(index, 1)) for index, step in access.offset.terms):
        unit, length = found[-1]
        if stride % unit == 0 and stride <= max(unit * length, 4):
            found[-1][1] += stride // unit * (count - 1)
        elif count > 1:
            found.append([stride, count])
    return found


def footprint(access: Access, box: Box) -> tuple[int, int, int]:
    """How many runs a box of indices touches, the bytes in each, and the bytes from one to the next."""
    (_, run), *outer = levels(access, box)
    runs = math.prod([length for _, length in outer])
    runs *= math.prod(box.get(i, 1) for i in access.indices if access.lookups and not access.offset[i])
    size = access.dtype.itemsize
    return runs, run * size, outer[0][0] * size if outer else 0
