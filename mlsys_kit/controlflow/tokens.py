"""The token executor: a node fires once for each tag, as soon as that tag's tokens have all arrived.

Nothing else orders the firings, so one iteration can start before the last has ended. A tag is an
`Iteration` object here, and a dead token is the value `DEAD`.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from mlsys_kit.controlflow.dataflow import Frame, Vertex
from mlsys_kit.controlflow.generate import Writer


class _Dead:
    def __repr__(self) -> str:
        return "dead"

    def __reduce__(self) -> str:
        return "DEAD"  # a copy is the same object


DEAD = _Dead()
Tag = tuple[tuple[str, int], ...]  # (loop, iteration) for each loop around a firing, outermost first


@dataclass(frozen=True)
class Firing:
    vertex: Vertex
    tag: Tag
    wave: int  # when it would fire if every firing took one tick and never waited for a processor
    inputs: tuple[Any, ...]
    outputs: tuple[Any, ...]
    start_s: float  # by time.perf_counter
    time_s: float

    @property
    def dead(self) -> bool:
        deadness = [token is DEAD for token in self.inputs]
        return all(deadness) if self.vertex.kind == "Merge" else any(deadness)


class Log(Protocol):
    def append(self, firing: Firing, /) -> None: ...


@dataclass(eq=False, slots=True)
class Wired:
    """A vertex with its wiring worked out."""

    vertex: Vertex
    number: int  # within its frame
    slots: slice  # where its input tokens wait
    blank: list[None]
    fire: Callable[..., Sequence[Any]] = None  # type: ignore[assignment]
    route: str | None = None  # the method of `Run` that takes its token to another tag, or out of the graph
    consumers: list[list[tuple["Wired", int]]] = field(default_factory=list)  # (node, slot) for each output


@dataclass(eq=False)
class _Layout:
    """What every iteration of one loop starts from."""

    slot_count: int = 0
    missing: list[int] = field(default_factory=list)  # tokens that each node waits for
    work: int = 0  # firings and inner loops
    exits: list[Wired] = field(default_factory=list)


class LoopRun:
    """One run of a loop."""

    def __init__(self, name: str, layout: _Layout, parent: "Iteration | None") -> None:
        self.name, self.layout, self.parent = name, layout, parent
        self.tokens: list[Any] = [None] * layout.slot_count  # the constants that have entered so far
        self.missing = layout.missing.copy()
        self.iterations: dict[int, Iteration] = {}
        self.waiting: list[tuple[Wired, Any]] = []  # tokens for an iteration that may not start yet
        self.started = 0
        self.exited = False

    def abandon(self) -> None:
        """Undo the cycles between frames and iterations, so that a failed run frees its tensors at once."""
        while self.iterations:
            inner = self.iterations.popitem()[1].inner
            while inner:
                inner.popitem()[1].abandon()


class Iteration:
    __slots__ = ("frame", "inner", "missing", "number", "tokens", "work")

    def __init__(self, frame: LoopRun) -> None:
        self.frame, self.number, self.work = frame, frame.started, frame.layout.work
        self.tokens, self.missing = frame.tokens.copy(), frame.missing.copy()
        self.inner: dict[str, LoopRun] = {}
        frame.iterations[self.number] = self
        frame.started += 1

    @property
    def tag(self) -> Tag:
        return (*self.frame.parent.tag, (self.frame.name, self.number)) if self.frame.parent else ()


class TokenExecutor:
    """Runs the vertices of one device."""

    def __init__(self, vertices: Sequence[Vertex], parallel_iterations: int) -> None:
        self.parallel_iterations = parallel_iterations
        self.most_in_flight = 0
        self.layouts: dict[Frame, _Layout] = {(): _Layout()}
        self.nodes = {vertex: self._place(vertex) for vertex in vertices}
        for frame in list(self.layouts)[1:]:
            self.layouts[frame[:-1]].work += 1
        for vertex, node in self.nodes.items():
            for index, port in enumerate(vertex.sources if vertex.kind != "Recv" else ()):
                slot = node.slots.start + (0 if vertex.joins_iterations else index)
                self.nodes[port.node].consumers[port.output].append((node, slot))
        self.sources = [node for vertex, node in self.nodes.items() if not vertex.sources]

    def _place(self, vertex: Vertex) -> Wired:
        layout = self.layouts.setdefault(vertex.frame, _Layout())
        count = 1 if vertex.joins_iterations or vertex.kind == "Input" else len(vertex.sources)
        slots = slice(layout.slot_count, layout.slot_count + count)
        node = Wired(
            vertex, len(layout.missing), slots, [None] * count, _firing_rule(vertex), _ROUTES.get(vertex.kind)
        )
        node.consumers = [
            [] for _ in range(len(vertex.op.outputs) if vertex.op else 1 + (vertex.kind == "Switch"))
        ]
        layout.slot_count += count
        layout.missing.append(count)
        layout.work += 1
        if vertex.kind == "Exit":
            layout.exits.append(node)
        return node

    def __call__(self, *arguments: Any, log: Log | None = None) -> list[Any]:
        results = Run(self, log).finish(arguments)
        return [results[position] for position in range(len(results))]


class Run:
    """One call of an executor."""

    def __init__(self, executor: TokenExecutor, log: Log | None) -> None:
        self.executor, self.log = executor, log
        self.layouts, self.limit = executor.layouts, executor.parallel_iterations
        self.ready: deque[tuple[Wired, Iteration]] = deque()
        self.results: dict[int, Any] = {}
        self.most_in_flight = 0

    def finish(self, arguments: Sequence[Any]) -> dict[int, Any]:
        """The tokens that reached the Outputs, by position."""
        top = self.start(LoopRun("", self.layouts[()], None))
        for node in self.executor.sources:
            if node.vertex.kind == "Input":
                top.tokens[node.slots.start] = arguments[node.vertex.position]
            self.ready.append((node, top))
        try:
            self.drain()
        except BaseException:
            top.frame.abandon()
            raise
        self.executor.most_in_flight = self.most_in_flight
        return self.results

    def next_wave(self) -> int:
        """How many nodes are ready. Zero ends the run."""
        return len(self.ready)

    def drain(self) -> None:
        ready, log, wave = self.ready, self.log, 0
        routes = {name: getattr(self, name, None) for name in _ROUTES.values()}
        while count := self.next_wave():
            for _ in range(count):
                node, iteration = ready.popleft()
                tokens, missing = iteration.tokens, iteration.missing
                inputs = tokens[node.slots]
                tokens[node.slots] = node.blank
                try:
                    outputs = (
                        node.fire(*inputs) if log is None else _logged(node, inputs, iteration, wave, log)
                    )
                except Exception as error:
                    op = node.vertex.op
                    error.add_note(f"in {node.vertex.name} at tag {iteration.tag}, from {op and op.line}")
                    raise
                if node.route:
                    routes[node.route](node, iteration, outputs[0])  # type: ignore[misc]
                else:  # `send` and `settle`, written out because this is the hot path
                    for token, consumers in zip(outputs, node.consumers):  # noqa: B905
                        for consumer, slot in consumers:
                            tokens[slot] = token
                            missing[consumer.number] -= 1
                            if not missing[consumer.number]:
                                ready.append((consumer, iteration))
                iteration.work -= 1
                if not iteration.work:
                    self.retire(iteration)
            wave += 1

    def send(self, node: Wired, iteration: Iteration, token: Any) -> None:
        for consumer, slot in node.consumers[0]:
            iteration.tokens[slot] = token
            iteration.missing[consumer.number] -= 1
            if not iteration.missing[consumer.number]:
                self.ready.append((consumer, iteration))

    def start(self, frame: LoopRun) -> Iteration:
        iteration = Iteration(frame)
        self.most_in_flight = max(self.most_in_flight, len(frame.iterations))
        return iteration

    def enter(self, node: Wired, iteration: Iteration, token: Any) -> None:
        name = node.vertex.enters
        assert name is not None
        if name not in iteration.inner:
            iteration.inner[name] = LoopRun(name, self.layouts[(*node.vertex.frame, name)], iteration)
            self.start(iteration.inner[name])
        frame = iteration.inner[name]
        if not node.vertex.constant:
            self.send(node, frame.iterations[0], token)
            return
        for inner in frame.iterations.values():
            self.send(node, inner, token)
        for consumer, slot in node.consumers[0]:  # and for the iterations to come
            frame.tokens[slot] = token
            frame.missing[consumer.number] -= 1

    def next_iteration(self, node: Wired, iteration: Iteration, token: Any) -> None:
        if token is DEAD:  # this is how a loop stops
            return
        frame = iteration.frame
        following = frame.iterations.get(iteration.number + 1)
        if following is None and len(frame.iterations) >= self.limit:
            frame.waiting.append((node, token))
        else:
            self.send(node, following or self.start(frame), token)

    def exit(self, node: Wired, iteration: Iteration, token: Any) -> None:
        # Every iteration but the last sends a dead token here, which must not get out.
        if token is not DEAD and iteration.frame.parent:
            iteration.frame.exited = True
            self.send(node, iteration.frame.parent, token)

    def output(self, node: Wired, _iteration: Iteration, token: Any) -> None:
        self.results[node.vertex.position] = token

    def settle(self, iteration: Iteration) -> None:
        """One piece of an iteration's work is done."""
        iteration.work -= 1
        if not iteration.work:
            self.retire(iteration)

    def retire(self, iteration: Iteration) -> None:
        frame, parent = iteration.frame, iteration.frame.parent
        del frame.iterations[iteration.number]
        if frame.waiting:
            following, waiting, frame.waiting = self.start(frame), frame.waiting, []
            for node, token in waiting:
                self.send(node, following, token)
        elif parent and not frame.iterations:
            if not frame.exited:  # the whole loop is in a branch not taken
                for node in frame.layout.exits:
                    self.send(node, parent, DEAD)
            del parent.inner[frame.name]
            self.settle(parent)


_ROUTES = {"Enter": "enter", "NextIteration": "next_iteration", "Exit": "exit", "Output": "output"}
_ROUTES |= {"Send": "post"}  # see `rendezvous.py`


def _logged(node: Wired, inputs: list[Any], iteration: Iteration, wave: int, log: Log) -> Sequence[Any]:
    start_s = time.perf_counter()
    outputs = node.fire(*inputs)
    if node.vertex.op and torch.cuda.is_initialized():  # or the time would be that of the launch
        torch.cuda.current_stream().synchronize()
    time_s = time.perf_counter() - start_s
    log.append(Firing(node.vertex, iteration.tag, wave, tuple(inputs), tuple(outputs), start_s, time_s))
    return outputs


def switch(data: Any, predicate: Any, control: Any = None) -> tuple[Any, Any]:
    """The data goes to the output that the predicate picks, and a dead token to the other."""
    if data is DEAD or predicate is DEAD or control is DEAD:
        return DEAD, DEAD
    return (DEAD, data) if predicate else (data, DEAD)


def merge(first: Any, second: Any = DEAD) -> tuple[Any]:
    """The live input goes on."""
    return (second if first is DEAD else first,)


def _pass_on(data: Any, control: Any = None) -> tuple[Any]:
    return (DEAD if control is DEAD else data,)


def _firing_rule(vertex: Vertex) -> Callable[..., Sequence[Any]]:
    """From input tokens to output tokens. With a dead input an op does not run, and its outputs are dead."""
    op = vertex.op
    if op is None:
        return {"Switch": switch, "Merge": merge}.get(vertex.kind, _pass_on)  # type: ignore[return-value]
    writer = Writer()
    parameters = [f"token{index}" for index in range(len(vertex.sources))]
    writer.call_them(dict(zip(op.inputs, parameters, strict=False)))
    dead = writer.name(DEAD, "DEAD")
    writer.lines = [
        f"def fire({', '.join(parameters)}):",
        f"    if {' or '.join(f'{token} is {dead}' for token in parameters) or False}:",
        f"        return ({dead},) * {len(op.outputs)}",
        f"    return {writer.expression(op)}{'' if op.unpack else ','}",
    ]
    return writer.define("fire")
