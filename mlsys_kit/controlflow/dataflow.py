"""Lowers Cond and Loop to the paper's five primitives: Switch, Merge, Enter, Exit and NextIteration.

```
cond:   each value read by a branch -> Switch -> branch -> Merge
while:  Enter -> Merge -> test -> Switch -> body -> NextIteration -> back to the Merge
                                    `-> Exit
```
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from mlsys_kit.controlflow.devices import device_of
from mlsys_kit.controlflow.graph import Cond, Graph, Loop, Op, Region, Value, definitions

Kind = Literal["Input", "Output", "Op", "Switch", "Merge", "Enter", "Exit", "NextIteration", "Send", "Recv"]
Frame = tuple[str, ...]  # the names of the loops around a node, outermost first
FALSE, TRUE = 0, 1  # a Switch's outputs


class Port(NamedTuple):
    node: "Vertex"
    output: int = 0


@dataclass(eq=False)
class Vertex:
    """A node of the flat graph. It fires once for each tag of its frame."""

    kind: Kind
    name: str
    frame: Frame  # where it fires: an Enter in the outer frame, an Exit in the inner
    inputs: list[Port]
    control: Port | None = None  # an edge that carries only life or death
    op: Op | None = None
    enters: str | None = None  # the loop that an Enter leads into
    constant: bool = False  # an Enter whose token goes to every iteration
    value: Value | None = None  # what an Input gives, or a Send carries
    position: int = 0  # of an Input or an Output, among the graph's
    device: str = ""

    @property
    def sources(self) -> list[Port]:
        return [*self.inputs, self.control] if self.control else self.inputs

    @property
    def joins_iterations(self) -> bool:
        """A loop's Merge gets one token for each tag: from its Enter, then from its NextIteration."""
        return self.kind == "Merge" and self.inputs[0].node.kind == "Enter"


@dataclass
class _Context:
    """Where a region is being lowered."""

    frame: Frame
    fetch: Callable[[Value], Port]  # brings in a value from outside
    pivot: Callable[[], Port | None]  # a port that is live exactly when the region runs
    ports: dict[Value, Port] = field(default_factory=dict)

    def port(self, value: Value) -> Port:
        if value not in self.ports:
            self.ports[value] = self.fetch(value)
        return self.ports[value]


def lower(graph: Graph, input_devices: Mapping[Value, str] | None = None) -> list[Vertex]:
    """The flat graph. A primitive is on the device of its data."""
    lowering = _Lowering(graph)
    top = _Context((), fetch=dict[Value, Port]().__getitem__, pivot=lambda: None)
    for position, value in enumerate(graph.inputs):
        vertex = lowering.add("Input", top, [], value.name or "input", (input_devices or {}).get(value, ""))
        vertex.value, vertex.position, top.ports[value] = value, position, Port(vertex)
    for position, port in enumerate(lowering.region(graph.body, top)):
        lowering.add("Output", top, [port], "output").position = position
    return lowering.vertices


class _Lowering:
    def __init__(self, graph: Graph) -> None:
        self.vertices: list[Vertex] = []
        self._counts: dict[str, int] = {}
        self._made_by = definitions(*graph.body.nodes)

    def add(
        self,
        kind: Kind,
        context: _Context,
        inputs: Sequence[Port],
        label: str = "",
        device: str | None = None,
    ) -> Vertex:
        # A loop's constants are always live. With no other input, a node would fire even on the way out.
        control = context.pivot() if all(port.node.constant for port in inputs) else None
        label = label or kind
        self._counts[label] = self._counts.get(label, 0) + 1
        name = label if self._counts[label] == 1 else f"{label} {self._counts[label]}"
        device = inputs[0].node.device if device is None else device
        self.vertices.append(Vertex(kind, name, context.frame, list(inputs), control, device=device))
        return self.vertices[-1]

    def region(self, region: Region, context: _Context) -> list[Port]:
        for node in region.nodes:
            if isinstance(node, Op):
                inputs = [context.port(value) for value in node.inputs]
                vertex = self.add("Op", context, inputs, node.name.strip("_"), node.device)
                vertex.op = node
                outputs = [Port(vertex, index) for index in range(len(node.outputs))]
            else:
                outputs = self.cond(node, context) if isinstance(node, Cond) else self.loop(node, context)
            context.ports.update(zip(node.outputs, outputs, strict=True))
        return [context.port(result) for result in region.results]

    def cond(self, cond: Cond, outer: _Context) -> list[Port]:
        switches: dict[Value, Vertex] = {}

        def branch(side: int) -> _Context:
            def fetch(value: Value) -> Port:
                if value not in switches:
                    switches[value] = self.add(
                        "Switch", outer, [outer.port(value), outer.port(cond.predicate)]
                    )
                return Port(switches[value], side)

            return _Context(outer.frame, fetch, pivot=lambda: fetch(cond.predicate))

        true, false = self.region(cond.regions[0], branch(TRUE)), self.region(cond.regions[1], branch(FALSE))
        return [
            Port(self.add("Merge", outer, pair, device=device_of(output, self._made_by)))
            for output, *pair in zip(cond.outputs, true, false, strict=True)
        ]

    def loop(self, loop: Loop, outer: _Context) -> list[Port]:
        constants: dict[Value, Port] = {}

        def enter(value: Value, device: str | None = None) -> Vertex:
            vertex = self.add("Enter", outer, [outer.port(value)], device=device)
            vertex.enters = loop.name
            return vertex

        def fetch(value: Value) -> Port:
            if value not in constants:
                constants[value] = Port(enter(value))
                constants[value].node.constant = True
            return constants[value]

        frame = (*outer.frame, loop.name)
        test = _Context(frame, fetch, pivot=lambda: Port(merges[0]))
        merges = [
            self.add("Merge", test, [Port(enter(first, device_of(variable, self._made_by)))])
            for variable, first in zip(loop.variables, loop.initial, strict=True)
        ]
        test.ports.update(zip(loop.variables, map(Port, merges), strict=True))
        (predicate,) = self.region(loop.test, test)
        switches = [self.add("Switch", test, [Port(merge), predicate]) for merge in merges]
        body = _Context(frame, fetch, pivot=lambda: Port(switches[0], TRUE))
        body.ports.update((v, Port(switch, TRUE)) for v, switch in zip(loop.variables, switches, strict=True))
        for merge, result in zip(merges, self.region(loop.body, body), strict=True):
            merge.inputs.append(Port(self.add("NextIteration", body, [result], device=merge.device)))
        return [Port(self.add("Exit", test, [Port(switch, FALSE)])) for switch in switches]
