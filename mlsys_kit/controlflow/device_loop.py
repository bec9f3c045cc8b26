"""Runs a plan as one device graph, in which loops are WHILE nodes and branches are IF nodes.

The device hands back only when a stack is full (or, going backward, empty) or the trip budget is spent.
The host then moves stack entries, lets Python see an interrupt, and launches the same graph again.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from mlsys_kit.controlflow import ops
from mlsys_kit.controlflow import torch_internals as internals
from mlsys_kit.controlflow.buffers import STACK_BYTES, Buffers, Code
from mlsys_kit.controlflow.graph import Graph, Value, all_ops
from mlsys_kit.controlflow.plan import Block, Repeat, make_plan
from mlsys_kit.controlflow.swap import Swap
from mlsys_kit.controlflow.swap import pop as pop_swapped

TRIP_BUDGET = 4096

# For each stack, the runs of entries outside its buffer. They form a stack too, of (count, *columns).
Chunks = dict[str, Any]


class Driver(Protocol):
    """What we need of a device. `hardware.cuda_graph.CudaGraphs` is the real one."""

    device: torch.device

    def capture(self, work: Callable[[], object]) -> Any: ...
    def when(self, register: torch.Tensor, first: int, last: int, nodes: Sequence[Any]) -> Any: ...
    def repeat(self, register: torch.Tensor, first: int, last: int, nodes: Sequence[Any]) -> Any: ...
    def instantiate(self, nodes: Sequence[Any]) -> Callable[[], None]: ...


class DeviceLoop:
    """A callable from a graph's inputs to its results.

    A block joins the device graph after the host has run it once, on real data. Inductor's kernels need that
    first run, and it keeps the ops of a branch that is never taken from ever running.
    """

    def __init__(
        self, graph: Graph, private_results: int, driver: Driver, *, fuse: bool, swap: Swap | None = None
    ) -> None:
        self.graph, self.plan, self.driver, self.fuse = graph, make_plan(graph), driver, fuse
        self.private_results, self.swap = private_results, swap
        self.pops = any(op.target is ops.pop for op in all_ops(graph.body))
        with torch.inference_mode(False):  # later calls write to them, in any mode
            self.buffers = Buffers(self.plan, driver.device, swap.page_bytes if swap else STACK_BYTES)
        self.problems: list[str] = []  # what could not be built, and why
        self.launches = 0  # in the latest call
        self._code: dict[int, Code] = {}
        self._captured: dict[int, Any] | None = {}  # None once a capture has failed
        self._launch: Callable[[], None] | None = None
        self._parameters = dict.fromkeys(graph.inputs, False)  # whether its buffer is the user's own
        self._lock = threading.Lock()

    def __call__(self, *arguments: Any) -> list[Any]:
        given = dict(zip(self.graph.inputs, arguments, strict=True))
        saved: Chunks = next((chunks for v, chunks in given.items() if v.kind == "stack" and chunks), {})
        chunks: Chunks = {name: saved.get(name) for name in self.plan.stacks}
        with self._lock:
            for value, tensor in given.items():
                if value in self.buffers and tensor is not None:
                    self._load(value, tensor)
            self._run(chunks)
            return [self._result(k, value, given, chunks) for k, value in enumerate(self.graph.body.results)]

    def _result(self, position: int, value: Value, given: dict[Value, Any], chunks: Chunks) -> Any:
        """A copy, which outlives the next call. An input that is only being saved needs none."""
        if value.kind == "stack":
            return chunks
        if value in given and position >= self.private_results:
            return given[value]
        return self.buffers[value].to(value.device, copy=True)

    def _load(self, value: Value, tensor: torch.Tensor) -> None:
        """A parameter stays where it is from call to call, so the graph can read it there."""
        buffer = self.buffers[value]
        if tensor.data_ptr() == buffer.data_ptr():
            return
        alike = (tensor.device, tensor.stride(), tensor.data_ptr() % 16) == (
            buffer.device,
            buffer.stride(),
            0,
        )
        if not self._code and alike and isinstance(tensor, torch.nn.Parameter):
            self.buffers[value], self._parameters[value] = tensor.detach(), True
            return
        if self._parameters[value]:  # it moved after all: give it a buffer, and capture again
            with torch.inference_mode(False):
                self.buffers[value], self._parameters[value] = torch.empty_like(buffer), False
            self._captured, self._launch = {}, None
        self.buffers[value].copy_(tensor)

    def _run(self, chunks: Chunks) -> None:
        buffers, tops = self.buffers, [self.buffers[name, "top"] for name in chunks]
        for register in (buffers["error"], *tops):
            register.zero_()
        number, heights, self.launches = 1, [0] * len(tops), 0
        push = self.swap.new_tape().push if self.swap else ops.push
        while True:
            for name, height in zip(chunks, heights, strict=True):
                chunks[name] = self._exchange(name, height, chunks[name], push, number == self.plan.done)
            if number == self.plan.done:
                return
            buffers["next"].fill_(number)
            buffers["trips"].fill_(TRIP_BUDGET)
            self._advance(number)
            number, error, *heights = torch.stack([buffers["next"], buffers["error"], *tops]).tolist()
            number = abs(number)
            if error:
                kind, message = buffers.errors[error - 1]
                raise kind(message)

    def _exchange(self, name: str, height: int, chunks: Any, push: Callable[..., Any], finished: bool) -> Any:
        """The fixed buffer holds the top of a stack. The rest grows and shrinks a chunk at a time."""
        columns, top = [self.buffers[key] for key in self.buffers.columns(name)], self.buffers[name, "top"]
        if self.pops and height == 0 and chunks:
            chunks, height, *chunk = pop_swapped(chunks) if self.swap else ops.pop(chunks)
            for column, entries in zip(columns, chunk, strict=True):
                column[:height].copy_(entries)
            top.fill_(height)
        elif not self.pops and height and (finished or height == self.buffers.capacity[name]):
            chunks = push(chunks, height, *(column[:height].clone() for column in columns))
            top.zero_()
        return chunks

    def _advance(self, number: int) -> None:
        """Launch the device graph if it can start at this block. If not, run the block from the host."""
        if number not in self._code:
            self._code[number], self._launch = self._compile(self.plan.blocks[number]), None
        elif number == 1 or number in self.plan.loops:
            if self._launch is None and self._captured is not None:
                self._build()
            if self._launch:
                self.launches += 1
                return self._launch()
        self._step(number)

    def _step(self, number: int) -> None:
        code = self._code[number]
        code.function(*(self.buffers[key] for key in code.keys))

    def _compile(self, block: Block) -> Code:
        code = self.buffers.code(block, pops=self.pops)
        if self.fuse:
            try:
                return Code(
                    internals.fuse(code.function, [self.buffers[key] for key in code.keys]), code.keys
                )
            except Exception as error:
                self.problems.append(f"Inductor could not fuse block {block.number}: {error}")
        return code

    def _build(self) -> None:
        try:
            self._launch = self.driver.instantiate(self._nodes(self.plan.steps, whole_trips=False))
        except RuntimeError as error:
            self._captured = None
            self.problems.append(f"The host steps through the blocks, since the capture failed: {error}")

    def _nodes(self, steps: Sequence[Block | Repeat], *, whole_trips: bool) -> list[Any]:
        """Each block runs under an IF on its number, unless every trip is sure to run it."""
        register, nodes = self.buffers["next"], []
        for step in steps:
            if isinstance(step, Repeat):
                unbroken = all(isinstance(each, Block) and each.number in self._code for each in step.steps)
                inner = self._nodes(step.steps, whole_trips=unbroken)
                nodes.append(self.driver.repeat(register, step.first, step.last, inner))
            elif whole_trips and not step.in_branch:
                nodes.append(self._capture(step.number))
            else:
                nodes.append(
                    self.driver.when(register, step.number, step.number, [self._capture(step.number)])
                )
        return nodes

    def _capture(self, number: int) -> Any:
        """The block's work or, if it has never run, work that hands it to the host."""
        assert self._captured is not None
        key = number if number in self._code else 0
        if key not in self._captured:
            self._captured[key] = self.driver.capture(
                lambda: self._step(key) if key else self.buffers["next"].neg_()
            )
        return self._captured[key]
