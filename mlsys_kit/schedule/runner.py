"""Run programs: build one for each layout of the inputs on first sight, and keep the next call short."""

import contextlib
import operator
from collections.abc import Callable, Sequence

import torch

from mlsys_kit.hardware.descriptions import Device
from mlsys_kit.schedule import lowering, ranking
from mlsys_kit.schedule.gpu.launch import DoesNotFit
from mlsys_kit.schedule.lowering import Program, Step
from mlsys_kit.schedule.memory import allocator
from mlsys_kit.schedule.nest import Nest
from mlsys_kit.schedule.op import Op

MAX_LAYOUTS = 256  # of those that were not tuned for
PLAIN = frozenset([torch.Tensor, torch.nn.Parameter])


class Runner:
    """A built program, with every name turned into a position in one list of tensors."""

    def __init__(self, program: Program, device: torch.device) -> None:
        self.program, self.op = program, program.problem.op
        self.shapes = {name: layout.shape for name, layout in program.problem.layouts.items()}
        place = {name: number for number, name in enumerate([*self.op.inputs, *program.buffers])}
        self.allocations = [allocator(layout, device) for layout in program.buffers.values()]
        self.calls = [
            (run, _picker([place[name] for name in names]))
            for step in program.steps
            for run, names in step.built
        ]
        self.outputs = _picker([place[name] for name in self.op.outputs])

    def __call__(self, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        if self.op.lookups:
            self.op.check_lookups(dict(zip(self.op.inputs, inputs, strict=True)), self.shapes)
        tensors = list(inputs)
        for allocate in self.allocations:
            tensors.append(allocate())
        for run, arguments in self.calls:
            run(*arguments(tensors))
        return self.outputs(tensors)


def _picker(places: list[int]) -> Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]:
    """Those items of a list, without a loop in Python."""
    return (
        operator.itemgetter(*places)
        if len(places) > 1
        else operator.itemgetter(slice(places[0], places[0] + 1))
    )


def require_memory(op: Op, tensors: Sequence[torch.Tensor]) -> None:
    """Generated code reads addresses, and a subclass that does its own dispatch may have no memory at all."""
    if not isinstance(op, Op):
        raise TypeError(f"The operator comes from define(text) or einsum(equation); got {op!r}.")
    for name, tensor in op.bind(tensors)[0].items():
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise TypeError(
                f"{name} is a {type(tensor).__name__}. To trace a kernel, use kernel.as_torch_op()."
            )


def signature(tensors: Sequence[torch.Tensor]) -> tuple[object, ...]:
    return tuple([(t.shape, t.stride(), t.dtype, t.device) for t in tensors])


def first_pick(nest: Nest, device: Device) -> Step:
    """Only Triton knows for certain how much shared memory a kernel takes."""
    for schedule in ranking.ranked(nest, device):
        with contextlib.suppress(DoesNotFit):
            if (step := Step(nest, schedule, device)).built:
                return step
    raise DoesNotFit(f"No schedule fits the shared memory of {device.name}.")


class Runners:
    """One operator's runners, by the signature of their inputs."""

    def __init__(self, op: Op) -> None:
        self.op = op
        self.tuned: dict[tuple[object, ...], Runner] = {}
        self.others: dict[tuple[object, ...], Runner] = {}

    def __call__(self, *given: torch.Tensor) -> list[torch.Tensor]:
        # A view such as z.conj().imag keeps its minus sign outside its memory.
        tensors = [tensor.resolve_neg() if tensor.is_neg() else tensor for tensor in given]
        key = signature(tensors)
        runner = self.tuned.get(key) or self.others.get(key)
        if runner is None:
            problem = lowering.problem(self.op, *tensors)
            program = Program(problem, tuple(first_pick(nest, problem.device) for nest in problem.nests))
            if len(self.others) >= MAX_LAYOUTS:
                self.others.clear()
            runner = self.others[key] = Runner(program, tensors[0].device)
        return list(runner(tensors))
