"""What a statement means, in plain torch: each index is a tensor of its values, and they broadcast."""

import math
from collections.abc import Callable, Mapping

import numpy as np
import torch

from mlsys_kit.schedule.expressions import COMBINE, Affine, Call, Expr, Read, Reduce, Statement, factors

MAX_TERMS = 2**22  # held in memory at once
Tensors = Mapping[str, torch.Tensor]

_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "where": lambda test, a, b: torch.where(test != 0, a, b)
}
_REDUCTIONS: dict[str, Callable[..., torch.Tensor]] = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}


def grid(
    indices: tuple[str, ...], extents: Mapping[str, int], device: torch.device
) -> dict[str, torch.Tensor]:
    """Each index along an axis of its own."""
    return {
        index: torch.arange(extents[index], device=device).view([-1 if i == index else 1 for i in indices])
        for index in indices
    }


class Evaluator:
    """`nudge` moves each sum by that share of its terms' magnitudes, to show what rounding could do."""

    def __init__(
        self, tensors: Tensors, extents: Mapping[str, int], dtype: torch.dtype, nudge: float = 0.0
    ) -> None:
        self.tensors, self.extents, self.dtype, self.nudge = tensors, extents, dtype, nudge
        self.device = next(iter(tensors.values())).device

    def statement(self, statement: Statement) -> torch.Tensor:
        value = self.value(statement.value, grid(statement.indices, self.extents, self.device))
        return value.expand([self.extents[index] for index in statement.indices]).contiguous()

    def value(self, node: Expr, at: Tensors) -> torch.Tensor:
        match node:
            case Affine():
                return self.position(node, at).to(self.dtype)
            case Read():
                return self.read(node, at).to(self.dtype)
            case Call(function, arguments):
                apply = _FUNCTIONS.get(function) or getattr(torch, function)
                return apply(*(self.value(argument, at) for argument in arguments)).to(self.dtype)
            case Reduce("mean", indices, body):
                count = math.prod(self.extents[index] for index in indices)
                return self.value(Reduce("sum", indices, body), at) / count
            case Reduce(indices=indices):
                return self.reduce(node, at, {index: range(self.extents[index]) for index in indices})
        return torch.tensor(node, dtype=self.dtype, device=self.device)

    def read(self, node: Read, at: Tensors) -> torch.Tensor:
        tensor = self.tensors[node.tensor]
        if node.fill is not None:
            tensor = torch.nn.functional.pad(tensor, (0, 1) * tensor.dim(), value=node.fill)
        return tensor[self.positions(node, at)]

    def positions(self, node: Read, at: Tensors) -> tuple[torch.Tensor, ...]:
        """In a padded read, the position just past the end stands for all that lies outside."""
        places = zip(
            (self.position(part, at) for part in node.subscripts),
            self.tensors[node.tensor].shape,
            strict=True,
        )
        return tuple(
            p if node.fill is None else torch.where((p >= 0) & (p < size), p, size) for p, size in places
        )

    def position(self, subscript: Affine | Read, at: Tensors) -> torch.Tensor:
        if isinstance(subscript, Read):
            return self.read(subscript, at).long()
        start = torch.tensor(subscript.constant, device=self.device)
        return sum((step * at[index] for index, step in subscript.terms), start)

    def reduce(self, node: Reduce, at: Tensors, ranges: dict[str, range]) -> torch.Tensor:
        outer = math.prod(np.broadcast_shapes(*(values.shape for values in at.values())))
        inner = [len(values) for values in ranges.values()]
        parts = factors(node.body)
        is_product = node.kind == "sum" and len(parts) == 2 and not self.nudge
        held = math.prod(inner) * (math.isqrt(outer) if is_product else outer)
        if held > MAX_TERMS and max(inner, default=1) > 1:
            index, whole = max(ranges.items(), key=lambda item: len(item[1]))
            halves = (whole[: len(whole) // 2], whole[len(whole) // 2 :])
            return getattr(torch, COMBINE[node.kind])(
                *(self.reduce(node, at, {**ranges, index: h}) for h in halves)
            )
        inside = {index: values.view(*values.shape, *[1] * len(inner)) for index, values in at.items()}
        steps = grid(node.indices, dict(zip(ranges, inner, strict=True)), self.device)
        inside |= {index: steps[index] + ranges[index].start for index in ranges}

        def terms(part: Expr) -> torch.Tensor:
            """With the reduced indices flattened into the last axis."""
            value = self.value(part, inside)
            kept = value.shape[: max(value.dim() - len(inner), 0)]
            return value.expand((*kept, *inner)).reshape((*kept, math.prod(inner)))

        if is_product:
            return torch.einsum("...k,...k->...", *map(terms, parts))
        every = terms(node.body)
        result = _REDUCTIONS[node.kind](every, -1)
        return result + self.nudge * every.abs().sum(-1) if self.nudge and node.kind == "sum" else result
