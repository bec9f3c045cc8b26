"""Generated kernels joined to autograd, and registered as operators that torch.compile can trace."""

import hashlib
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import has_torch_function

from mlsys_kit.schedule.gradient import gradients
from mlsys_kit.schedule.runner import PLAIN, Runners

_numbers = itertools.count()


def _in_place(needed: Sequence[bool], found: Sequence[torch.Tensor]) -> list[torch.Tensor | None]:
    remaining = iter(found)
    return [next(remaining) if need else None for need in needed]


class Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, runners: Runners, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        context.op = runners.op
        context.save_for_backward(*tensors)
        return tuple(runners(*tensors))

    @staticmethod
    def backward(context: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "A generated kernel has no second derivative. Differentiate op.reference."
            )
        needed = context.needs_input_grad[1:]
        return None, *_in_place(needed, gradients(context.op, context.saved_tensors, upstream, needed))


class Operator:
    """What `Kernel.as_torch_op` returns."""

    def __init__(self, runners: Runners, kernel: Callable[..., Any]) -> None:
        self._kernel, self._registered = kernel, _register(runners)

    def __call__(self, *tensors: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor, ...]:
        # The dispatcher costs more than a small kernel, and only a tracer needs to see the operator.
        traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or has_torch_function(tensors)
        if not traced and PLAIN.issuperset(map(type, tensors)):
            return self._kernel(*tensors)
        results = self._registered(list(tensors))
        return results[0] if len(results) == 1 else tuple(results)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.methodcaller("as_torch_op"), (self._kernel,)


def _register(runners: Runners) -> Callable[..., Any]:
    """The backward is an operator too, since torch.compile traces it with tensors that have no data."""
    op = runners.op
    # Inductor's disk cache knows an operator only by its name, so the name must say what it computes.
    digest = hashlib.sha256(repr((op.statements, op.ranges, op.outputs)).encode()).hexdigest()[:16]
    name = f"mlsys_kit::schedule_{digest}_{next(_numbers)}"

    @torch.library.custom_op(name, mutates_args=())
    def forward(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return runners(*tensors)

    @torch.library.custom_op(f"{name}_backward", mutates_args=())
    def backward(
        tensors: list[torch.Tensor], upstream: list[torch.Tensor], needed: list[bool]
    ) -> list[torch.Tensor]:
        return gradients(op, tensors, upstream, needed)

    @forward.register_fake
    def _(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        named, dtype = op.bind(tensors)
        extents = op.extents({name: tensor.shape for name, tensor in named.items()})
        shapes = {statement.output: [sizes[i] for i in statement.indices] for statement, sizes in extents}
        return [tensors[0].new_empty(shapes[name], dtype=dtype) for name in op.outputs]

    @backward.register_fake
    def _(
        tensors: list[torch.Tensor], upstream: list[torch.Tensor], needed: list[bool]
    ) -> list[torch.Tensor]:
        return [tensor.new_empty(tensor.shape) for tensor in itertools.compress(tensors, needed)]

    def save(ctx: Any, inputs: tuple[list[torch.Tensor]], output: object) -> None:
        ctx.needed = [tensor.requires_grad for tensor in inputs[0]]
        ctx.save_for_backward(*inputs[0])

    def differentiate(ctx: Any, upstream: list[torch.Tensor]) -> list[torch.Tensor | None]:
        return _in_place(ctx.needed, backward(list(ctx.saved_tensors), upstream, ctx.needed))

    forward.register_autograd(differentiate, setup_context=save)
    return forward
