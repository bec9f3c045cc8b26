"""What the caller of `lower` writes a program with: ATen ops, loops, branches and stacks."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from mlsys_kit.schedule.native import costs, movement, pointwise, reductions
from mlsys_kit.schedule.native.ir import View
from mlsys_kit.schedule.native.writer import Type, Writer, dtype_of

RULES = {**pointwise.RULES, **movement.RULES, **reductions.RULES}


class Program(Writer):
    """Whatever cannot be lowered raises NotImplementedError."""

    def __init__(self) -> None:
        super().__init__()
        self.torch_calls = 0.0  # that the program stands in for, with a guess at the trips of its loops

    def apply(
        self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], outputs: Sequence[Type]
    ) -> list[Any]:
        """`op(*args, **kwargs)`, for an ATen op whose outputs are known to have these types."""
        name = op.__name__.partition(".")[0]
        if getattr(op, "namespace", None) != "aten" or name not in RULES:
            raise NotImplementedError(name)
        dtypes = list(map(dtype_of, outputs))
        try:
            results = RULES[name](self, outputs[0], *args, **kwargs)
        except TypeError:  # an overload, or an option, that the rule does not take
            raise NotImplementedError(f"this form of {name}") from None
        self._count_call()
        found = []
        for result, output, dtype in zip(
            results if isinstance(results, list) else [results], outputs, dtypes, strict=True
        ):
            if result and (result.size, result.dtype) != (torch.Size(output.shape).numel(), dtype):
                raise NotImplementedError(f"this form of {name}")
            fits = result is None or result.shape == output.shape
            found.append(result if fits else movement.reshape(self, result, output.shape))
        return found

    def take(self, x: View, dim: int, index: View) -> View:
        """`x.select(dim, index)`, for an index with no dimensions."""
        self._count_call()
        return movement.take(self, x, dim, index)

    def put(self, x: View, dim: int, index: View, row: View, accumulate: bool = False) -> View:
        """A copy of x, with `row` assigned or added to `x.select(dim, index)`."""
        self._count_call()
        return movement.put(self, x, dim, index, row, accumulate)

    def check(self, holds: View, message: str) -> None:
        """Raise RuntimeError unless a boolean holds."""
        self.checked(holds, holds.to(torch.bool), RuntimeError, message)

    def undefined(self, type_: Type) -> View:
        """A value that nothing will use, or an empty stack."""
        return self.declare(type_.shape, dtype_of(type_))

    def _count_call(self) -> None:
        self.torch_calls += costs.TRIPS ** len(self._around_loops)
