"""The fixed buffers of a plan, and each block as a function that works in place on them.

No block reads a value on the host, so each can be fused by Inductor and captured in a CUDA graph.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from mlsys_kit.controlflow import ops
from mlsys_kit.controlflow.graph import Op, Value, map_values
from mlsys_kit.controlflow.ops import aten
from mlsys_kit.controlflow.plan import Block, Plan, imports

STACK_BYTES = 64 * 2**20
MAX_STACK_ENTRIES = 4096

Key = Value | str | tuple[str, int | str]  # a value, a register, or a stack's top or one of its columns


@dataclass(frozen=True)
class Code:
    """`function(*(buffers[key] for key in keys))` runs one block."""

    function: Callable[..., Any]
    keys: list[Key]


class Buffers(dict[Key, torch.Tensor]):
    """Besides values and stacks there are three registers.

    "next" is the block to run, negated when the host must step in first. "trips" is what is left of the trip
    budget. "error" is 0, or the number of the first check that failed.
    """

    def __init__(self, plan: Plan, device: torch.device, stack_bytes: int) -> None:
        self.plan, self.device = plan, device
        self.errors: list[tuple[type[Exception], str]] = []
        self.capacity: dict[str, int] = {}
        for value in plan.buffered:
            dense = value.strides and _is_dense(value)
            self[value] = self._zeros(value.shape, value.dtype, value.strides if dense else None)
        for register in ("next", "trips", "error"):
            self[register] = self._zeros((), torch.int64)
        for name, entry in plan.stacks.items():
            entry_bytes = max(sum(value.size_bytes for value in entry), 1)
            self.capacity[name] = min(max(stack_bytes // entry_bytes, 1), MAX_STACK_ENTRIES)
            self[name, "top"] = self._zeros((), torch.int64)
            for column, value in enumerate(entry):
                self[name, column] = self._zeros((self.capacity[name], *value.shape), value.dtype)

    def _zeros(self, shape: tuple[int, ...], dtype: torch.dtype, strides: Any = None) -> torch.Tensor:
        if strides:
            return torch.empty_strided(shape, strides, dtype=dtype, device=self.device).zero_()
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def columns(self, stack: str) -> list[Key]:
        return [(stack, column) for column in range(len(self.plan.stacks[stack]))]

    def code(self, block: Block, *, pops: bool) -> Code:
        exports = [v for v in dict.fromkeys(v for op in block.ops for v in op.outputs) if v in self]
        entered = [self.plan.loops[number].stack for number in block.following if number in self.plan.loops]
        keys: list[Key] = [*imports(block), *exports, "next", "trips", "error"]
        keys += [(stack, "top") for stack in (block.stack, *entered) if stack in self.plan.stacks]
        if any(op.target in (ops.push, ops.pop) for op in block.ops):
            keys += self.columns(block.stack)
        keys = list(dict.fromkeys(keys))

        def function(*tensors: torch.Tensor) -> None:
            buffers = dict(zip(keys, tensors, strict=True))
            state = _State(self, block.stack, buffers)
            for op in block.ops:
                state.run(op)
            following = state.following(block, pops)
            # All at once, since one variable's new value may lie in another's buffer.
            new = {v: state.values[v] for v in exports if state.values[v] is not None}
            new = {v: t.clone() if v in state.borrowed else t for v, t in new.items() if t is not buffers[v]}
            for value, tensor in new.items():
                buffers[value].copy_(tensor)
            buffers["next"].copy_(following)

        return Code(function, keys)


class _State:
    """One run of a block. Its methods are the ops that would otherwise need the host."""

    def __init__(self, owner: Buffers, stack: str, buffers: dict[Key, torch.Tensor]) -> None:
        self.owner, self.stack, self.buffers = owner, stack, buffers
        self.values: dict[Any, Any] = dict(buffers)
        self.borrowed = set(buffers)  # values that may share memory with a buffer

    def run(self, op: Op) -> None:
        args, kwargs = map_values(self.values.__getitem__, (op.args, op.kwargs))
        if "device" in kwargs:  # a counter made on the CPU lives on the device with the rest
            kwargs["device"] = self.owner.device
        target = op.target if op.target not in _ON_DEVICE else getattr(self, op.name)
        result = target(*args, **kwargs)
        shares = [source in self.borrowed for source in op.inputs]
        if op.name != "move":
            shares = [ops.is_view(op) and op.target is not ops.take and shares[0]] * len(op.outputs)
        self.borrowed -= set(op.outputs)
        self.borrowed |= {output for output, flag in zip(op.outputs, shares, strict=True) if flag}
        self.values.update(zip(op.outputs, result if op.unpack else [result], strict=False))

    def following(self, block: Block, pops: bool) -> torch.Tensor:
        numbers: list[Any] = [torch.full_like(self.buffers["next"], number) for number in block.following]
        if loop := self.owner.plan.loops.get(block.following[0]):
            may_run = (self.buffers["trips"].sub_(1) >= 0) & (self.buffers["error"] == 0)
            if loop.stack in self.owner.capacity:
                top = self.buffers[loop.stack, "top"]
                may_run &= top > 0 if pops else top < self.owner.capacity[loop.stack]
            numbers[0] = torch.where(may_run, numbers[0], -numbers[0])
        return (
            torch.where(self.values[block.predicate], numbers[0], numbers[1])
            if block.predicate
            else numbers[0]
        )

    def push(self, *values: torch.Tensor) -> None:
        top = self.buffers[self.stack, "top"]
        for key, value in zip(self.owner.columns(self.stack), values, strict=True):
            self.buffers[key].index_put_((top[None],), value[None])
        top.add_(1)

    def pop(self) -> list[torch.Tensor]:
        top = self.buffers[self.stack, "top"].sub_(1)
        rows = [self.buffers[key].index_select(0, top[None])[0] for key in self.owner.columns(self.stack)]
        return list(map(_as_traced, rows, self.owner.plan.stacks[self.stack]))

    def check(self, holds: torch.Tensor, message: str, kind: type[Exception] = RuntimeError) -> None:
        """A device-side assertion would end the CUDA context, so note the failure for the host."""
        errors, error = self.owner.errors, self.buffers["error"]
        if (kind, message) not in errors:
            errors.append((kind, message))
        error.copy_(torch.where(holds | (error != 0), error, errors.index((kind, message)) + 1))

    def take(self, x: torch.Tensor, dim: int, index: torch.Tensor) -> torch.Tensor:
        return aten.index(x, self._indices(x, dim, index)).squeeze(dim)

    def put(self, x: torch.Tensor, dim: int, index: torch.Tensor, row: torch.Tensor) -> torch.Tensor:
        return aten.index_put(x, self._indices(x, dim, index), row.unsqueeze(dim))

    def add_at(self, x: torch.Tensor, dim: int, index: torch.Tensor, row: torch.Tensor) -> torch.Tensor:
        return self.put(x, dim, index, self.take(x, dim, index) + row)

    def _indices(self, x: torch.Tensor, dim: int, index: torch.Tensor) -> list[torch.Tensor | None]:
        size = x.shape[dim]
        inside = (index >= -size) & (index < size)
        self.check(inside, f"an index is out of range for a dimension of size {size}", IndexError)
        return [*[None] * (dim % x.ndim), torch.where(inside, index, 0).long()[None]]


_ON_DEVICE = (ops.push, ops.pop, ops.check, ops.take, ops.put, ops.add_at)


def _as_traced(row: torch.Tensor, value: Value) -> torch.Tensor:
    """With the strides that it was saved with, which kernels such as attention's gradient expect."""
    if value.strides and _is_dense(value):
        return row.new_empty_strided(value.shape, value.strides).copy_(row)
    return row


def _is_dense(value: Value) -> bool:
    span = 1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.strides or (), strict=True))
    return span * value.dtype.itemsize == value.size_bytes
