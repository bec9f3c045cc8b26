"""From an operator and its inputs' layouts to generated functions, with nothing built or timed."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from mlsys_kit.hardware.descriptions import Device, description
from mlsys_kit.schedule import ranking, rewrites
from mlsys_kit.schedule.cpu import generate as cpu
from mlsys_kit.schedule.gpu import generate as gpu
from mlsys_kit.schedule.nest import Layout, Nest, analyse
from mlsys_kit.schedule.op import Op
from mlsys_kit.schedule.space import Schedule

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Step:
    """One nest under one schedule. It is one function, or up to three if the reduction is split."""

    nest: Nest
    schedule: Schedule
    device: Device
    name: str = "kernel"

    @property
    def temporaries(self) -> dict[str, Layout]:
        return rewrites.split_reduction(self.nest, self.schedule.split)[1]

    @functools.cached_property
    def functions(self) -> list[cpu.Function | gpu.Function]:
        (main, *others), _ = rewrites.split_reduction(self.nest, self.schedule.split)
        write = gpu.generate if self.device.is_gpu else cpu.generate
        functions = [write(main, self.schedule, self.name)]
        for number, nest in enumerate(others, 1):
            unsplit = next(s for s in ranking.ranked(nest, self.device) if s.split == 1)
            functions.append(write(nest, unsplit, f"{self.name}_{number}"))
        return functions

    @functools.cached_property
    def built(self) -> list[tuple[Callable[..., None], tuple[str, ...]]]:
        """Each function as something to call, with the names of the tensors that it takes."""
        return [(function.build(self.device), tuple(function.parameters)) for function in self.functions]


@dataclass(frozen=True)
class Problem:
    """An operator for inputs of known layouts, on a device: all that is needed to choose schedules."""

    op: Op
    device: Device
    layouts: dict[str, Layout]  # of the inputs, and of all that the nests write
    nests: tuple[Nest, ...]


@dataclass(frozen=True)
class Program:
    """Allocate the `buffers`, then call each of the `functions` on the tensors named by its `parameters`."""

    problem: Problem
    steps: tuple[Step, ...]

    @property
    def buffers(self) -> dict[str, Layout]:
        written = {
            name: layout
            for name, layout in self.problem.layouts.items()
            if name not in self.problem.op.inputs
        }
        return written | {name: layout for step in self.steps for name, layout in step.temporaries.items()}

    @property
    def functions(self) -> list[cpu.Function | gpu.Function]:
        return [function for step in self.steps for function in step.functions]

    @property
    def source(self) -> str:
        """One LLVM module, or one Python module of Triton kernels."""
        declarations = sorted({line for function in self.functions for line in function.declarations})
        return "\n\n".join(
            ["\n".join(declarations), *(function.definitions for function in self.functions)]
        ).strip()


def problem(op: Op, *tensors: torch.Tensor, device: Device | str | None = None) -> Problem:
    """Only the tensors' layouts matter, so they may be on the "meta" device if `device` names another."""
    named, dtype = op.bind(tensors)
    target = description(device or tensors[0].device)
    if dtype.itemsize == 2 and not target.is_gpu:
        raise TypeError(f"{dtype} runs only on a GPU. On the CPU use float32 or float64.")
    layouts = {name: Layout(tuple(t.shape), t.stride(), t.dtype) for name, t in named.items()}
    parts = list(op.extents({name: layout.shape for name, layout in layouts.items()}))
    if not target.is_gpu:  # a GPU masks every load at no cost
        parts = [new for old in parts for new in rewrites.copy_padding(*old)]
    parts = [new for old in parts for new in rewrites.one_reduction_each(*old)]
    nests, named_by_user = [], {statement.output for statement in op.statements}
    for statement, extents in parts if target.is_gpu else rewrites.share_passes(parts):
        written = dtype if statement.output in named_by_user else torch.promote_types(dtype, torch.float32)
        layouts[statement.output] = Layout.dense([extents[index] for index in statement.indices], written)
        if layouts[statement.output].size_bytes:
            nests.append(analyse(statement, extents, layouts))
    return Problem(op, target, layouts, tuple(nests))


def generate(
    op: Op,
    *tensors: torch.Tensor,
    device: Device | str | None = None,
    schedules: Sequence[Schedule] | None = None,
) -> Program:
    """Generated code for these inputs, under the model's first picks or the `schedules` given, one a nest.

    `device` may name a preset such as "A100".
    """
    posed = problem(op, *tensors, device=device)
    if schedules is None:
        chosen = [ranking.ranked(nest, posed.device)[0] for nest in posed.nests]
    elif len(schedules) == len(posed.nests):
        chosen = [ranking.check(n, s, posed.device) for n, s in zip(posed.nests, schedules, strict=True)]
    else:
        outputs = ", ".join(nest.output.tensor for nest in posed.nests)
        raise ValueError(f"Give one schedule for each of {outputs}; got {len(schedules)}.")
    pairs = enumerate(zip(posed.nests, chosen, strict=True))
    return Program(posed, tuple(Step(n, s, posed.device, f"kernel{number}") for number, (n, s) in pairs))
