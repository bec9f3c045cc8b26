"""Build, check and time schedules of one nest on real tensors. Every search runs on this."""

import contextlib
import math
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from mlsys_kit.hardware import timing
from mlsys_kit.hardware.descriptions import Device
from mlsys_kit.hardware.devices import core_count
from mlsys_kit.schedule.gpu.launch import DoesNotFit
from mlsys_kit.schedule.lowering import Step, Tensors
from mlsys_kit.schedule.memory import allocate
from mlsys_kit.schedule.nest import Nest
from mlsys_kit.schedule.reference import Evaluator
from mlsys_kit.schedule.space import Schedule

MAX_CHECKED_POINTS, MAX_CHECKED_TERMS = 64, 2**17
TIMING_S = 0.01  # for each schedule, unless two runs take longer


@dataclass(frozen=True)
class Trial:
    schedule: Schedule
    measured_s: float  # infinite, unless the status is "ok"
    cost_s: float  # to build, check and time it
    status: str = "ok"


class Bench:
    """`tensors` holds what the nest reads, and a tensor of our own for it to write."""

    def __init__(self, nest: Nest, device: Device, tensors: Tensors) -> None:
        self.nest, self.device, self.tensors = nest, device, tensors
        self.output = tensors[nest.output.tensor]
        self.steps: dict[str, Step] = {}
        self._compiling_s: dict[str, float] = {}
        count = min(
            max(MAX_CHECKED_TERMS // nest.size(nest.reduced), 2), MAX_CHECKED_POINTS, self.output.numel()
        )
        spread = torch.randint(self.output.numel(), (count,), generator=torch.Generator().manual_seed(0))
        spread[0], spread[-1] = 0, self.output.numel() - 1  # ragged tiles meet in the last corner
        self.points = spread.to(self.output.device)
        self.expected, self.tolerance = self._expect(self.points)

    def step(self, schedule: Schedule) -> Step:
        return self.steps.setdefault(repr(schedule), Step(self.nest, schedule, self.device))

    def compile_ahead(self, schedules: Iterable[Schedule]) -> None:
        """Triton is slow to compile, but lets go of the GIL for much of it, and keeps what it compiled."""

        def compile_one(schedule: Schedule) -> None:
            start_s = time.perf_counter()
            with contextlib.suppress(Exception):  # the trial compiles it again, and raises what is real
                for function in self.step(schedule).functions:
                    function.compile(self.device.arch)  # type: ignore[union-attr]
            self._compiling_s[repr(schedule)] = time.perf_counter() - start_s

        if self.device.is_gpu:
            with ThreadPoolExecutor(core_count()) as pool:
                list(pool.map(compile_one, schedules))

    def runner(self, schedule: Schedule) -> timing.Call:
        step = self.step(schedule)
        tensors = self.tensors | {
            name: allocate(layout, self.output.device) for name, layout in step.temporaries.items()
        }
        calls = [(function, [tensors[name] for name in names]) for function, names in step.built]

        def run() -> None:
            for function, arguments in calls:
                function(*arguments)

        return run

    def trial(self, schedule: Schedule) -> Trial:
        start_s = time.perf_counter() - self._compiling_s.pop(repr(schedule), 0.0)
        try:
            run = self.runner(schedule)
        except DoesNotFit:
            return Trial(schedule, math.inf, time.perf_counter() - start_s, "does not fit")
        self.output.fill_(math.nan)
        if self.device.is_gpu:
            run()  # the first launch loads the code
        (first_s,) = self.samples_s(run, warmup=0, repeats=1)
        if not self._is_right():
            return Trial(schedule, math.inf, time.perf_counter() - start_s, "wrong")
        repeats = min(int(TIMING_S / first_s), 5)
        samples_s = [first_s]
        if first_s < 10 * TIMING_S:
            samples_s += self.samples_s(run, warmup=repeats > 1, repeats=max(repeats, 1))
        # Other programs only ever add time, so the least of a few samples is the steadiest figure.
        return Trial(schedule, min(samples_s), time.perf_counter() - start_s)

    def samples_s(self, run: timing.Call, warmup: int, repeats: int) -> tuple[float, ...]:
        device = self.output.device
        return timing.measure(
            run, device, warmup=warmup, repeats=repeats, sample_s=3e-4, queued=True
        ).samples_s

    def _is_right(self) -> bool:
        """Against float64 at some points, and at some of those that are still NaN."""
        flat = self.output.view(-1)
        if not _close(flat[self.points], self.expected, self.tolerance):
            return False
        if not flat.sum().isnan():
            return True
        suspects = flat.isnan().nonzero()[:, 0]
        suspects = suspects[:: len(suspects) // len(self.points) + 1]
        return not len(suspects) or _close(flat[suspects], *self._expect(suspects))

    def _expect(self, points: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The values at these points, and how far rounding alone could take a kernel from them."""
        assert self.nest.source
        statement, extents = self.nest.source
        axes = zip(statement.indices, self.output.stride(), self.output.shape, strict=True)
        at = {index: points // stride % size for index, stride, size in axes}

        def evaluate(dtype: torch.dtype, nudge: float = 0.0) -> torch.Tensor:
            return (
                Evaluator(self.tensors, extents, dtype, nudge).value(statement.value, at).expand(len(points))
            )

        exact, epsilon = evaluate(torch.float64), torch.finfo(self.nest.compute_dtype).eps
        errors = [(evaluate(self.nest.compute_dtype, nudge * epsilon) - exact).abs() for nudge in (-64, 64)]
        scale = math.sqrt(torch.finfo(self.output.dtype).eps) * exact.abs().nan_to_num(0, 0).max()
        rounded = exact.to(self.output.dtype).double()  # which may overflow, or underflow
        return rounded, (16 * torch.maximum(*errors)).nan_to_num(math.inf, math.inf).max() + scale


def _close(got: torch.Tensor, expected: torch.Tensor, tolerance: torch.Tensor) -> bool:
    return bool((((got - expected).abs() <= tolerance) | (got == expected) | ~expected.isfinite()).all())
