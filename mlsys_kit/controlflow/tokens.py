"""The token executor: a node fires once for each tag, as soon as that tag's tokens have all arrived.

Nothing else orders the firings, so one iteration can start before the last has ended. A tag is an
`_Iteration` object here, and a dead token is the value `DEAD`.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from mlsys_kit.controlflow.dataflow import Frame, Port, Vertex
from mlsys_kit.controlflow.generate import Writer


class _Dead:
    def __repr__(self) -> str:
        return "dead"


DEAD = _Dead()
Tag = tuple[tuple[str, int], ...]  # (loop, iteration) for each loop around a firing, outermost first


@dataclass(frozen=True)
class Firing:
    vertex: Vertex
    tag: Tag
    wave: int  # when it would fire if every firing took one tick and never waited for a processor
    inputs: tuple[Any, ...]
    outputs: tuple[Any, ...]

    @property
    def dead(self) -> bool:
        deadness = [token is DEAD for token in self.inputs]
        return all(deadness) if self.vertex.kind == "Merge" else any(deadness)


@dataclass(eq=False, slots=True)
class _Node:
    """A vertex with its wiring worked out."""

    vertex: Vertex
    number: int  # within its frame
    slots: slice  # where its input tokens wait
    blank: list[None]
    fire: Callable[..., Sequence[Any]] = None  # type: ignore[assignment]
    consumers: list[list[tuple["_Node", int]]] = field(default_factory=list)  # (node, slot) for each output


@dataclass(eq=False)
class _Layout:
    """What every iteration of one loop starts from."""

    slot_count: int = 0
    missing: list[int] = field(default_factory=list)  # tokens that each node waits for
    work: int = 0  # firings and inner loops
    exits: list[_Node] = field(default_factory=list)


class _Frame:
    """One run of a loop."""

    def __init__(self, name: str, layout: _Layout, parent: "_Iteration | None") -> None:
        self.name, self.layout, self.parent = name, layout, parent
        self.tokens: list[Any] = [None] * layout.slot_count  # the constants that have entered so far
        self.missing = layout.missing.copy()
        self.iterations: dict[int, _Iteration] = {}
        self.waiting: list[tuple[_Node, Any]] = []  # tokens for an iteration that may not start yet
        self.started = 0
        self.exited = False


class _Iteration:
    __slots__ = ("frame", "inner", "missing", "number", "tokens", "work")

    def __init__(self, frame: _Frame) -> None:
        self.frame, self.number, self.work = frame, frame.started, frame.layout.work
        self.tokens, self.missing = frame.tokens.copy(), frame.missing.copy()
        self.inner: dict[str, _Frame] = {}
        frame.iterations[self.number] = self
        frame.started += 1

    @property
    def tag(self) -> Tag:
        return (*self.frame.parent.tag, (self.frame.name, self.number)) if self.frame.parent else ()


class TokenExecutor:
    def __init__(self, vertices: Sequence[Vertex], parallel_iterations: int) -> None:
        self.parallel_iterations = parallel_iterations
        self.most_in_flight = 0
        self.layouts: dict[Frame, _Layout] = {(): _Layout()}
        nodes = {vertex: self._place(vertex) for vertex in vertices}
        for frame in list(self.layouts)[1:]:
            self.layouts[frame[:-1]].work += 1
        for vertex, node in nodes.items():
            for index, port in enumerate(_sources(vertex)):
                slot = node.slots.start + (0 if _joins_iterations(vertex) else index)
                nodes[port.node].consumers[port.output].append((node, slot))
        self.inputs = [node for vertex, node in nodes.items() if vertex.kind == "Input"]
        self.outputs = [node for vertex, node in nodes.items() if vertex.kind == "Output"]
        self.sources = [
            node for vertex, node in nodes.items() if vertex.kind == "Op" and not _sources(vertex)
        ]

    def _place(self, vertex: Vertex) -> _Node:
        layout = self.layouts.setdefault(vertex.frame, _Layout())
        count = 1 if _joins_iterations(vertex) or vertex.kind == "Input" else len(_sources(vertex))
        slots = slice(layout.slot_count, layout.slot_count + count)
        node = _Node(vertex, len(layout.missing), slots, [None] * count, _firing_rule(vertex))
        node.consumers = [
            [] for _ in range(len(vertex.op.outputs) if vertex.op else 1 + (vertex.kind == "Switch"))
        ]
        layout.slot_count += count
        layout.missing.append(count)
        layout.work += 1
        if vertex.kind == "Exit":
            layout.exits.append(node)
        return node

    def __call__(self, *arguments: Any, log: list[Firing] | None = None) -> list[Any]:
        run = _Run(self, log)
        top = _Iteration(_Frame("", self.layouts[()], None))
        for node, argument in zip(self.inputs, arguments, strict=True):
            top.tokens[node.slots.start] = argument
        run.ready.extend((node, top) for node in (*self.inputs, *self.sources))
        run.drain()
        self.most_in_flight = run.most_in_flight
        return [run.results[node] for node in self.outputs]


class _Run:
    def __init__(self, executor: TokenExecutor, log: list[Firing] | None) -> None:
        self.layouts, self.limit, self.log = executor.layouts, executor.parallel_iterations, log
        self.ready: deque[tuple[_Node, _Iteration]] = deque()
        self.results: dict[_Node, Any] = {}
        self.most_in_flight = 0

    def drain(self) -> None:
        ready, log, wave = self.ready, self.log, 0
        while ready:
            for _ in range(len(ready)):
                node, iteration = ready.popleft()
                tokens, missing = iteration.tokens, iteration.missing
                inputs = tokens[node.slots]
                tokens[node.slots] = node.blank
                try:
                    outputs = node.fire(*inputs)
                except Exception as error:
                    op = node.vertex.op
                    error.add_note(f"in {node.vertex.name} at tag {iteration.tag}, from {op and op.line}")
                    raise
                if log is not None:
                    log.append(Firing(node.vertex, iteration.tag, wave, tuple(inputs), tuple(outputs)))
                if route := _ROUTES.get(node.vertex.kind):
                    route(self, node, iteration, outputs[0])
                else:  # `send`, written out because this is the hot path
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

    def send(self, node: _Node, iteration: _Iteration, token: Any) -> None:
        for consumer, slot in node.consumers[0]:
            iteration.tokens[slot] = token
            iteration.missing[consumer.number] -= 1
            if not iteration.missing[consumer.number]:
                self.ready.append((consumer, iteration))

    def start(self, frame: _Frame) -> _Iteration:
        iteration = _Iteration(frame)
        self.most_in_flight = max(self.most_in_flight, len(frame.iterations))
        return iteration

    def enter(self, node: _Node, iteration: _Iteration, token: Any) -> None:
        name = node.vertex.enters
        assert name is not None
        if name not in iteration.inner:
            iteration.inner[name] = _Frame(name, self.layouts[(*node.vertex.frame, name)], iteration)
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

    def next_iteration(self, node: _Node, iteration: _Iteration, token: Any) -> None:
        if token is DEAD:  # this is how a loop stops
            return
        frame = iteration.frame
        following = frame.iterations.get(iteration.number + 1)
        if following is None and len(frame.iterations) >= self.limit:
            frame.waiting.append((node, token))
        else:
            self.send(node, following or self.start(frame), token)

    def exit(self, node: _Node, iteration: _Iteration, token: Any) -> None:
        # Every iteration but the last sends a dead token here, which must not get out.
        if token is not DEAD and iteration.frame.parent:
            iteration.frame.exited = True
            self.send(node, iteration.frame.parent, token)

    def output(self, node: _Node, _iteration: _Iteration, token: Any) -> None:
        self.results[node] = token

    def retire(self, iteration: _Iteration) -> None:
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
            parent.work -= 1
            if not parent.work:
                self.retire(parent)


# The nodes whose token changes its tag, or leaves the graph.
_ROUTES = {
    "Enter": _Run.enter,
    "NextIteration": _Run.next_iteration,
    "Exit": _Run.exit,
    "Output": _Run.output,
}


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
    parameters = [f"token{index}" for index in range(len(_sources(vertex)))]
    writer.call_them(dict(zip(op.inputs, parameters, strict=False)))
    dead = writer.name(DEAD, "DEAD")
    writer.lines = [
        f"def fire({', '.join(parameters)}):",
        f"    if {' or '.join(f'{token} is {dead}' for token in parameters) or False}:",
        f"        return ({dead},) * {len(op.outputs)}",
        f"    return {writer.expression(op)}{'' if op.unpack else ','}",
    ]
    return writer.define("fire")


def _sources(vertex: Vertex) -> list[Port]:
    return [*vertex.inputs, vertex.control] if vertex.control else vertex.inputs


def _joins_iterations(vertex: Vertex) -> bool:
    """A loop's Merge gets one token for each tag: from the Enter at first, then from the NextIteration."""
    return vertex.kind == "Merge" and vertex.inputs[0].node.kind == "Enter"
