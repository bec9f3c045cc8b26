"""What `tune` returns."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import torch
from torch.autograd.forward_ad import unpack_dual

from mlsys_kit.hardware.descriptions import description
from mlsys_kit.schedule import tables, torch_op
from mlsys_kit.schedule.bench import Trial
from mlsys_kit.schedule.lowering import Program
from mlsys_kit.schedule.runner import PLAIN, Runner, Runners, require_memory, signature

if TYPE_CHECKING:
    import pandas as pd


def _is_tracked(tensor: torch.Tensor) -> bool:
    """By autograd, in either direction."""
    return (tensor.requires_grad and torch.is_grad_enabled()) or unpack_dual(tensor).tangent is not None


class Kernel:
    """Call it on tensors. Inputs of another shape, stride, type or device get the model's first pick."""

    def __init__(
        self, program: Program, trials: Sequence[Sequence[Trial]], tensors: Sequence[torch.Tensor]
    ) -> None:
        self.op, self.program, self.trials = program.problem.op, program, trials
        self.tuning_s = 0.0
        self.cached = False  # whether the schedules came from the disk cache
        self.time_s: float | None = None  # of a call, and of the same in torch, where there is a way to time
        self.torch_s: float | None = None
        self._device, self._tuned_for = tensors[0].device, signature(tensors)
        self._runners = Runners(self.op)
        self._build()

    def _build(self) -> None:
        self._runner = self._runners.tuned[self._tuned_for] = Runner(self.program, self._device)
        self._signature = list(self._tuned_for)

    def __getstate__(self) -> dict[str, Any]:
        """Schedules are saved, and never code."""
        kept = ("op", "trials", "tuning_s", "cached", "time_s", "torch_s", "_device", "_tuned_for")
        unbuilt = Program(self.program.problem, tuple(map(replace, self.program.steps)))
        return {"program": unbuilt, **{name: getattr(self, name) for name in kept}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """On other hardware than it was tuned for, every input gets the model's first pick."""
        vars(self).update(state, _runners=Runners(state["op"]), _signature=None)
        is_here = self._device.type == "cpu" or self._device.index < torch.cuda.device_count()
        if is_here and description(self._device) == self.program.problem.device:
            self._build()

    def __deepcopy__(self, _memo: dict[int, Any]) -> Self:
        return self  # as with a function, there is nothing in it that a copy could change

    def __call__(self, *tensors: torch.Tensor) -> Any:
        """A tensor, or a tuple if the operator has several outputs."""
        if self._is_as_tuned(tensors):
            results = self._runner(tensors)
        else:
            if not all(type(tensor) in PLAIN and tensor.layout is torch.strided for tensor in tensors):
                require_memory(self.op, tensors)
            tracked = any(map(_is_tracked, tensors))
            results = (
                torch_op.Differentiable.apply(self._runners, *tensors) if tracked else self._runners(*tensors)
            )
        return results[0] if len(results) == 1 else tuple(results)

    def _is_as_tuned(self, tensors: Sequence[torch.Tensor]) -> bool:
        """The usual case, in one loop, since a small kernel takes less time than these checks."""
        found = []
        for t in tensors:
            if type(t) not in PLAIN or t.layout is not torch.strided or t.is_neg() or _is_tracked(t):
                return False
            found.append((t.shape, t.stride(), t.dtype, t.device))
        return found == self._signature

    @property
    def source(self) -> str:
        """LLVM IR for a CPU, Triton for a GPU."""
        return self.program.source

    @functools.cached_property
    def candidates(self) -> "pd.DataFrame":
        """A row for each schedule that was built, with the model's terms and its measured time."""
        return tables.candidates(self.program, self.trials)

    def as_torch_op(self) -> Callable[..., Any]:
        """The same function as a registered operator, which torch.compile and torch.export can trace."""
        return self._registered

    @functools.cached_property
    def _registered(self) -> Callable[..., Any]:
        return torch_op.Operator(self._runners, self)

    def __repr__(self) -> str:
        how = (
            "Read from the cache"
            if self.cached
            else f"Tuned on {sum(map(len, self.trials))} timed schedule(s)"
        )
        lines = [self.op.text, f"{how} in {self.tuning_s:.2f} s, for {self.program.problem.device.name}."]
        lines += [f"  {step.nest.output.tensor}: {step.schedule}" for step in self.program.steps]
        if self.time_s and self.torch_s:
            ratio = self.torch_s / self.time_s
            verdict = (
                f"this is {ratio:.2f} times as fast"
                if ratio >= 1
                else f"torch is faster, by {1 / ratio:.2f} times"
            )
            lines.append(
                f"A call takes {self.time_s * 1e3:.3g} ms and torch {self.torch_s * 1e3:.3g} ms: {verdict}."
            )
        return "\n".join(lines)
