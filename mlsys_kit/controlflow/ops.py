"""The few ops that ATen lacks, and what the passes need to know about any op."""

from dataclasses import replace
from typing import Any

import torch

from mlsys_kit.controlflow.graph import Op, Value

aten = torch.ops.aten

# `index` below is a number, or a 0-d tensor whose value is not known until the graph runs.


def take(x: torch.Tensor, dim: int, index: Any) -> torch.Tensor:
    return x.select(dim, index)


def put_(x: torch.Tensor, dim: int, index: Any, row: torch.Tensor) -> torch.Tensor:
    x.select(dim, index).copy_(row)
    return x


def put(x: torch.Tensor, dim: int, index: Any, row: torch.Tensor) -> torch.Tensor:
    return put_(x.clone(), dim, index, row)


def add_at_(x: torch.Tensor, dim: int, index: Any, row: torch.Tensor) -> torch.Tensor:
    x.select(dim, index).add_(row)
    return x


def add_at(x: torch.Tensor, dim: int, index: Any, row: torch.Tensor) -> torch.Tensor:
    return add_at_(x.clone(), dim, index, row)


def check(holds: Any, message: str) -> None:
    if not holds:
        raise RuntimeError(message)


def constant(value: Any) -> Any:
    return value


def item(x: torch.Tensor) -> Any:
    return x.item()


# A stack is a chain of (rest, *values) tuples. A push makes a new stack and leaves the old one as it was,
# so ordinary data edges keep pushes in order, and a second backward pass can pop the same entries.


def new_stack() -> None:
    return None


def push(stack: Any, *values: Any) -> Any:
    return (stack, *values)


def pop(stack: Any) -> Any:
    return stack


def nothing() -> None:
    """What a branch gives in place of a value that only the other branch saves."""


def await_gradients() -> None:
    """Parts the forward half of a traced graph from the backward half. Its outputs are the cotangents."""


def filled(output: Value, fill: Any, beside: Op | None = None) -> Op:
    options = {"dtype": output.dtype, "device": output.device}
    return derived(beside, aten.full.default, (list(output.shape), fill), (output,), options)


def derived(source: Op | None, *fields: Any) -> Op:
    """A new op, with the line and the device of the one that it stands for or serves."""
    op = Op(*fields)
    return replace(op, line=source.line, call=source.call, device=source.device) if source else op


def is_view(op: Op) -> bool:
    """Whether the outputs may share memory with the first argument."""
    return op.target is take or getattr(op.target, "is_view", False)


def has_tag(op: Op, tag: torch.Tag) -> bool:
    return tag in getattr(op.target, "tags", ())


def is_random(op: Op) -> bool:
    if "scaled_dot_product" in op.name:  # tagged as random even when its dropout is zero
        return not op.name.endswith("backward") and any(isinstance(x, float) and x > 0 for x in op.args)
    return has_tag(op, torch.Tag.nondeterministic_seeded)


def has_effect(op: Op) -> bool:
    """Whether the op must run even if nothing reads its outputs."""
    return not op.outputs or op.target is await_gradients or is_random(op)
