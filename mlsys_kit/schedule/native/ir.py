"""What a native program is made of: buffers, views of them, and instructions that assign to views.

All the views in one instruction have one shape, which is also its loop nest. A stride of 0 is a broadcast
where the view is read, and a reduction where it is written.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from mlsys_kit.schedule.nest import Layout

ADDRESS = torch.uint64  # the type of a pointer, and so of a stack
DTYPES = (torch.bool, torch.int32, torch.int64, torch.float32, torch.float64)
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


@dataclass(eq=False)
class Buffer:
    """Memory. Unless it has a `base`, the compiler finds it a place."""

    dtype: torch.dtype
    size: int
    depth: int = 0  # the loops around it that change it
    base: Buffer | None = None  # it lies `at_bytes` past the address that this holds
    at_bytes: int = 0
    pinned: bool = False  # it shares its memory with no other buffer

    @property
    def size_bytes(self) -> int:
        return self.size * self.dtype.itemsize

    def view(self, shape: Sequence[int] = ()) -> View:
        return View(self, tuple(shape), Layout.dense(shape, self.dtype).strides)


SLOTS = Buffer(ADDRESS, 1, pinned=True)  # holds the address of a call's table of arguments
POSITIONS = Buffer(torch.int32, 2**31, pinned=True)  # element k is k, so it needs no memory


def _operator(function: str, reflected: bool = False) -> Callable[..., Expr]:
    return lambda *operands: apply(function, *(operands[::-1] if reflected else operands))


class Expr:
    """A value at each point of a loop nest. Python's operators build larger ones; `==` stays identity."""

    dtype: torch.dtype

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __neg__, eq, ne = _operator("neg"), _operator("eq"), _operator("ne")

    def __invert__(self) -> Expr:
        return self ^ (True if self.dtype == torch.bool else -1)

    def to(self, dtype: torch.dtype) -> Expr:
        if dtype == self.dtype:
            return self
        return self.ne(0) if dtype == torch.bool else Apply("cast", dtype, (self,))


@dataclass(frozen=True)
class View(Expr):
    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    lookups: tuple[tuple[View, int], ...] = ()  # each adds an int64 from memory, times a stride

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.buffer.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_whole(self) -> bool:
        """Whether it has each element of its buffer once."""
        expected = 1
        for stride, extent in sorted(zip(self.strides, self.shape, strict=True)):
            if extent > 1 and stride != expected:
                return False
            expected *= extent
        return expected == self.buffer.size and not self.offset and not self.lookups

    def arranged(self, shape: Sequence[int], axes: Sequence[int | None]) -> View:
        """A view of this `shape`. Its axis k is our `axes[k]`, or a broadcast if that is None."""
        strides = [0 if axis is None or self.shape[axis] == 1 else self.strides[axis] for axis in axes]
        lookups = [(index.arranged(shape, axes) if index.shape else index, s) for index, s in self.lookups]
        return View(self.buffer, tuple(shape), tuple(strides), self.offset, tuple(lookups))

    def broadcast(self, shape: Sequence[int]) -> View:
        extra = len(shape) - len(self.shape)
        if extra < 0 or any(own not in (1, new) for own, new in zip(self.shape, shape[extra:], strict=True)):
            raise ValueError(f"shape {list(self.shape)} does not broadcast to {list(shape)}")
        return self.arranged(shape, [*[None] * extra, *range(len(self.shape))])

    def narrow(self, axis: int, start: int, length: int) -> View:
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return replace(self, shape=shape, offset=self.offset + start * self.strides[axis])


@dataclass(frozen=True, eq=False)
class Constant(Expr):
    value: float
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class Apply(Expr):
    function: str
    dtype: torch.dtype
    arguments: tuple[Expr, ...]


def typed(value: Any, dtype: torch.dtype) -> Expr:
    """An expression or a Python number, as this type. Whether a number may overflow is left to torch."""
    if isinstance(value, Expr):
        return value.to(dtype)
    if dtype == torch.bool and isinstance(value, int | float):
        return Constant(bool(value), dtype)
    if isinstance(value, int | float):
        limits = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype)
        if limits.min <= value <= limits.max or (dtype.is_floating_point and not math.isfinite(value)):
            return Constant(value, dtype)
    raise NotImplementedError(f"{value!r} is not a {dtype}")


def apply(function: str, *operands: Any) -> Expr:
    """The operands are numbers, and expressions of one type."""
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Expr))
    arguments = tuple(typed(operand, dtype) for operand in operands)
    return Apply(function, torch.bool if function in COMPARISONS else dtype, arguments)


def where(test: Expr, a: Any, b: Any) -> Expr:
    dtype = (a if isinstance(a, Expr) else b).dtype
    return Apply("where", dtype, (test, typed(a, dtype), typed(b, dtype)))


def positions(shape: Sequence[int], axis: int) -> View:
    """At each point, its index along this axis."""
    return View(POSITIONS, tuple(shape), tuple(int(k == axis) for k in range(len(shape))))


def walk(*roots: Expr | None) -> Iterator[Expr]:
    for root in filter(None, roots):
        yield root
        if isinstance(root, Apply):
            yield from walk(*root.arguments)
        elif isinstance(root, View):
            yield from walk(*(index for index, _ in root.lookups))


def with_views(root: Expr, change: Callable[[View], View]) -> Expr:
    if isinstance(root, Apply):
        return replace(root, arguments=tuple(with_views(argument, change) for argument in root.arguments))
    return change(root) if isinstance(root, View) else root


@dataclass(frozen=True)
class Failure:
    error: type[Exception]
    message: str  # "{value}" in it stands for the value at fault
    note: str = ""


@dataclass(frozen=True, eq=False)
class Assign:
    """`target = value`, or `target = combine(target, value)`, point by point in order."""

    target: View
    value: Expr
    combine: str | None = None
    holds: Expr | None = None  # where this is false the program stops, and reports `culprit`
    culprit: Expr | None = None
    failure: Failure | None = None

    @property
    def operands(self) -> list[Expr | None]:
        return [self.value, self.holds, self.culprit, self.target if self.combine else None]

    @property
    def is_parallel(self) -> bool:
        """Whether its points may run in any order."""
        views = [node for node in walk(self.target, self.value) if isinstance(node, View)]
        scattered = any(index.shape for view in views for index, _ in view.lookups)
        return not (self.failure or scattered or 0 in self.target.strides)

    @property
    def is_copy(self) -> bool:
        source, target = self.value, self.target
        alike = isinstance(source, View) and source.strides == target.strides and source.is_whole
        return alike and target.is_whole and not (self.combine or self.failure)


@dataclass(frozen=True, eq=False)
class Reduce:
    """`target = start + kind(value)`, over the axes where the target's stride is 0. For floats only."""

    target: View
    kind: str
    value: Expr
    start: Expr | None = None

    @property
    def operands(self) -> list[Expr | None]:
        return [self.value, self.start]


@dataclass(frozen=True, eq=False)
class Fused:
    """Assignments of one shape that share their loops."""

    parts: list[Assign]
    unstored: set[Assign] = field(default_factory=set)  # whose values are needed only in these loops


@dataclass(frozen=True, eq=False)
class Declare:
    """Starts the life of a buffer that is written in pieces, or never."""

    buffer: Buffer


@dataclass(frozen=True, eq=False)
class Allocate:
    """Point `entry` at new memory for these fields, which have it as their base."""

    entry: Buffer
    fields: list[Buffer]
    size_bytes: int


@dataclass(frozen=True, eq=False)
class Branch:
    predicate: View
    blocks: tuple[Block, Block]


@dataclass(frozen=True, eq=False)
class Loop:
    predicate: View
    blocks: tuple[Block, Block]  # the test and the body
    keeps_stacks: bool  # or else no stack outlives the trip that made it


Instruction = Assign | Reduce | Fused | Declare | Allocate | Branch | Loop
Block = list[Instruction]


def instructions(block: Block) -> Iterator[Instruction]:
    """At any depth, in program order."""
    for instruction in block:
        yield instruction
        if isinstance(instruction, Branch | Loop):
            yield from instructions([*instruction.blocks[0], *instruction.blocks[1]])


def with_all_views(instruction: Any, change: Callable[[View], View]) -> Any:
    """An Assign or a Reduce, with `change` applied to its target and to what it reads."""
    expressions = {name: each for name, each in vars(instruction).items() if isinstance(each, Expr)}
    return replace(instruction, **{name: with_views(each, change) for name, each in expressions.items()})
