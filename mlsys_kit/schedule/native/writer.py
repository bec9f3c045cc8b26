"""Writes a program down. A tensor is a view of a buffer, and is not written to once it has been made."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from mlsys_kit.schedule.native import ir
from mlsys_kit.schedule.native.ir import ADDRESS, Block, Buffer, Expr, View

ALIGNMENT_BYTES = 64


class Type(Protocol):
    """`strides` is None if contiguous. `kind` is "tensor", "number" (an int or a bool) or "stack"."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def strides(self) -> tuple[int, ...] | None: ...
    @property
    def kind(self) -> str: ...


def dtype_of(type_: Type) -> torch.dtype:
    if type_.kind == "stack":
        return ADDRESS
    if type_.dtype not in ir.DTYPES or 0 in type_.shape:
        raise NotImplementedError("an empty tensor" if 0 in type_.shape else str(type_.dtype))
    return type_.dtype


class Writer:
    """The instructions of the rules, and the control flow between them."""

    def __init__(self) -> None:
        self.block: Block = []
        self.note = ""  # is added to the errors of what is written next
        self._around_loops: list[Block] = []  # the block in which each open loop stands
        self._hoisted: dict[View, tuple[View, Block]] = {}

    def new(self, shape: Sequence[int], dtype: torch.dtype) -> View:
        return Buffer(dtype, torch.Size(shape).numel(), len(self._around_loops)).view(shape)

    def declare(self, shape: Sequence[int], dtype: torch.dtype) -> View:
        """A tensor whose elements are written later, if they are read at all."""
        view = self.new(shape, dtype)
        self.block.append(ir.Declare(view.buffer))
        return view

    def assign(self, target: View, value: Any, combine: str | None = None, **check: Any) -> None:
        assignment = ir.Assign(target, ir.typed(value, target.dtype), combine, **check)
        self.block.append(_over(assignment, target.shape))

    def compute(self, value: Expr, shape: Sequence[int] | None = None, **check: Any) -> View:
        """Store an expression. Unless it is given, the shape is that to which its views broadcast."""
        result = self.new(_shape(value, check.get("holds")) if shape is None else shape, value.dtype)
        self.assign(result, value, **check)
        return result

    def checked(
        self, value: Expr, holds: Expr, error: type[Exception], message: str, culprit: Any = 0
    ) -> View:
        failure = ir.Failure(error, message, self.note)
        return self.compute(value, holds=holds, culprit=ir.typed(culprit, torch.int64), failure=failure)

    def reduce(self, kind: str, value: Expr, axes: Sequence[int], start: Expr | None = None) -> View:
        """The "sum", "max" or "min" along these axes, which remain with one element each."""
        shape, dtype = _shape(value), value.dtype
        result = self.new([1 if axis in axes else extent for axis, extent in enumerate(shape)], dtype)
        floats = {node.dtype for node in ir.walk(value, start) if node.dtype.is_floating_point}
        if dtype.is_floating_point and len(floats) > 1:
            raise NotImplementedError("a reduction of mixed types")  # the generator's statements have one
        if dtype.is_floating_point and result.size < torch.Size(shape).numel():
            self.block.append(_over(ir.Reduce(result, kind, value, start), shape))
        elif dtype.is_floating_point:
            self.assign(result, value if start is None else value + start)
        else:
            low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
            identity, combine = {"sum": (0, "add"), "max": (low, "maximum"), "min": (high, "minimum")}[kind]
            self.assign(result, identity if start is None else start)
            self.assign(result.broadcast(shape), value, combine)
        return result

    def dense_ahead(self, view: View) -> View:
        """A contiguous copy, made ahead of the loops that leave the view as it is, if there are any."""
        if view.lookups or view.buffer.depth >= len(self._around_loops):
            return view
        block = self._around_loops[view.buffer.depth]
        if view not in self._hoisted or self._hoisted[view][1] is not block:
            copy = Buffer(view.dtype, view.size, view.buffer.depth).view(view.shape)
            block.append(_over(ir.Assign(copy, view), view.shape))
            self._hoisted[view] = copy, block
        return self._hoisted[view][0]

    def loop(
        self, initial: Sequence[View], test: Callable[..., View], body: Callable[..., Sequence[View]]
    ) -> list[View]:
        """`state = initial`, then `while test(*state): state = body(*state)`."""
        state = [self.compute(first) for first in initial]
        outer, blocks = self.block, (Block(), Block())
        self._around_loops.append(outer)
        for variable in state:
            variable.buffer.depth += 1
        self.block = blocks[0]
        predicate = test(*state)
        self.block = blocks[1]
        # A result may be another variable, so all are copied first. Most of these copies are removed later.
        for variable, result in zip(state, [self.compute(each) for each in body(*state)], strict=True):
            self.assign(variable, result)
        for variable in state:
            variable.buffer.depth -= 1
        self.block = self._around_loops.pop()
        outer.append(ir.Loop(predicate, blocks, any(variable.dtype == ADDRESS for variable in state)))
        return state

    def cond(self, predicate: View, *branches: Callable[[], Sequence[View]]) -> list[View]:
        """The results of the first branch if the predicate holds, or else those of the second."""
        outer, blocks, outputs = self.block, (Block(), Block()), list[View]()
        for self.block, branch in zip(blocks, branches, strict=True):
            results = branch()
            outputs = outputs or [self.new(result.shape, result.dtype) for result in results]
            for output, result in zip(outputs, results, strict=True):
                self.assign(output, result)
        self.block = outer
        outer.append(ir.Branch(predicate, blocks))
        return outputs

    # A stack is the address of its latest entry, which holds the stack as it was before, then the values.

    def push(self, stack: View, *values: View) -> View:
        entry = self._entry()
        fields, size_bytes = self._fields(entry, [(each.shape, each.dtype) for each in (stack, *values)])
        # At the start of the block, so that values can be computed where they are to be kept.
        self.block.insert(0, ir.Allocate(entry.buffer, [field.buffer for field in fields], size_bytes))
        for field, value in zip(fields, (stack, *values), strict=True):
            self.assign(field, value)
        return entry

    def pop(self, stack: View, types: Sequence[Type]) -> list[View]:
        """The rest of the stack, then the values of its latest entry, which have these types."""
        entry = self._entry()
        self.assign(entry, stack)
        fields, _ = self._fields(entry, [((), ADDRESS), *((each.shape, dtype_of(each)) for each in types)])
        for field in fields:
            field.buffer.pinned = True
        return fields

    def _entry(self) -> View:
        return Buffer(ADDRESS, 1, len(self._around_loops), pinned=True).view()

    def _fields(self, entry: View, types: list[tuple[Any, torch.dtype]]) -> tuple[list[View], int]:
        fields, end = [self.new(shape, dtype) for shape, dtype in types], 0
        for buffer in sorted((field.buffer for field in fields), key=lambda buffer: -buffer.size_bytes):
            buffer.base, buffer.at_bytes = entry.buffer, aligned(end, buffer.size_bytes)
            end = buffer.at_bytes + buffer.size_bytes
        return fields, end


def aligned(at_bytes: int, size_bytes: int) -> int:
    """Large things start on a cache line, and small ones on a word."""
    return at_bytes + -at_bytes % (ALIGNMENT_BYTES if size_bytes >= ALIGNMENT_BYTES else 8)


def _shape(*values: Expr | None) -> tuple[int, ...]:
    shapes = {node.shape for node in ir.walk(*values) if isinstance(node, View)}
    rank = max(map(len, shapes), default=0)
    return tuple(max(shape[k] for shape in shapes if len(shape) >= -k) for k in range(-rank, 0))


def _over(instruction: Any, shape: Sequence[int]) -> Any:
    """With all its views broadcast to this shape, and without the axes that have one element."""
    axes = [axis for axis, extent in enumerate(shape) if extent > 1]
    extents = [shape[axis] for axis in axes]
    return ir.with_all_views(instruction, lambda view: view.broadcast(shape).arranged(extents, axes))
