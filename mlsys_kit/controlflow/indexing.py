"""`x[i]`, where `i` is a 0-d tensor whose value is not known while tracing.

Torch would read `i`. We hand it a ticket instead: an integer too large to be an index. Torch treats
`x.select(dim, ticket)` as any other view, through writes and gradients, and the ticket comes back in the
ops that it emits.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from mlsys_kit.controlflow import ops
from mlsys_kit.controlflow.graph import Op, Value
from mlsys_kit.controlflow.ops import aten

_FIRST_TICKET = 2**60
_SELECTS = (aten.select.int, aten.select_copy.int, aten.select_scatter.default, aten.select_backward.default)


class Indices:
    def __init__(self) -> None:
        self._values: list[Value] = []

    def ticket(self, index: Value) -> int:
        self._values.append(index)
        return _FIRST_TICKET + len(self._values) - 1

    def select(
        self, x: torch.Tensor, index: Any, value_of: Callable[[torch.Tensor], Value]
    ) -> tuple[Any, Any]:
        """Apply the 0-d tensors in `x[index]`. Returns the view, and the index that is left."""
        items = index if isinstance(index, tuple) else (index,)
        if not any(map(_is_scalar_tensor, items)):
            return x, index
        skipped = x.ndim - sum(_dimensions(item) for item in items if item is not ...)
        left, dim = [], 0
        for item in items:
            if _is_scalar_tensor(item):
                x = x.select(dim, self.ticket(value_of(item)))
            else:
                left.append(item)
                dim += skipped if item is ... else _dimensions(item)
        return x, tuple(left)

    def any_valid(self, target: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The arguments with index 0 for a ticket, which gives the same shapes."""
        return (*args[:-1], 0) if target in _SELECTS and args[-1] >= _FIRST_TICKET else args

    def resolve(self, op: Op) -> list[Op]:
        """The op itself or, if it holds a ticket, ops that take the index as a value."""
        if op.target not in _SELECTS or op.args[-1] < _FIRST_TICKET:
            return [op]
        x, *_, dim, ticket = op.args
        index = self._values[ticket - _FIRST_TICKET]
        if op.target is aten.select_scatter.default:
            return [replace(op, target=ops.put, args=(x, dim, index, op.args[1]))]
        if op.target is aten.select_backward.default:
            zeros = ops.filled(op.outputs[0].twin(), 0, op)
            return [zeros, replace(op, target=ops.add_at, args=(*zeros.outputs, dim, index, x))]
        return [replace(op, target=ops.take, args=(x, dim, index))]


def _is_scalar_tensor(item: Any) -> bool:
    integers = (torch.int64, torch.int32, torch.int16, torch.int8)
    return isinstance(item, torch.Tensor) and item.ndim == 0 and item.dtype in integers


def _dimensions(item: Any) -> int:
    """How many dimensions of the indexed tensor one item of an index covers."""
    if item is None or isinstance(item, bool):
        return 0
    return item.ndim if isinstance(item, torch.Tensor) and item.dtype == torch.bool else 1
