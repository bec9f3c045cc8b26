"""Lowers Cond and Loop to the paper's five primitives: Switch, Merge, Enter, Exit and NextIteration.

```
cond:   each value read by a branch -> Switch -> branch -> Merge
while:  Enter -> Merge -> test -> Switch -> body -> NextIteration -> back to the Merge
                                    `-> Exit
```
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from mlsys_kit.controlflow.graph import Cond, Graph, Loop, Op, Region, Value

Kind = Literal["Input", "Output", "Op", "Switch", "Merge", "Enter", "Exit", "NextIteration"]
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


def lower(graph: Graph) -> list[Vertex]:
    """The flat graph. Its Inputs and its Outputs are in the order of the graph's."""
    lowering = _Lowering()
    top = _Context((), fetch=dict[Value, Port]().__getitem__, pivot=lambda: None)
    for value in graph.inputs:
        top.ports[value] = Port(lowering.add("Input", top, [], value.name or "input"))
    for port in lowering.region(graph.body, top):
        lowering.add("Output", top, [port], "output")
    return lowering.vertices


class _Lowering:
    def __init__(self) -> None:
        self.vertices: list[Vertex] = []
        self._counts: dict[str, int] = {}

    def add(self, kind: Kind, context: _Context, inputs: Sequence[Port], label: str = "") -> Vertex:
        # A loop's constants are always live. With no other input, a node would fire even on the way out.
        control = context.pivot() if all(port.node.constant for port in inputs) else None
        label = label or kind
        self._counts[label] = self._counts.get(label, 0) + 1
        name = label if self._counts[label] == 1 else f"{label} {self._counts[label]}"
        self.vertices.append(Vertex(kind, name, context.frame, list(inputs), control))
        return self.vertices[-1]

    def region(self, region: Region, context: _Context) -> list[Port]:
        for node in region.nodes:
            if isinstance(node, Op):
                vertex = self.add(
                    "Op", context, [context.port(value) for value in node.inputs], node.name.rstrip("_")
                )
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
        return [Port(self.add("Merge", outer, pair)) for pair in zip(true, false, strict=True)]

    def loop(self, loop: Loop, outer: _Context) -> list[Port]:
        constants: dict[Value, Port] = {}

        def enter(value: Value) -> Vertex:
            vertex = self.add("Enter", outer, [outer.port(value)])
            vertex.enters = loop.name
            return vertex

        def fetch(value: Value) -> Port:
            if value not in constants:
                constants[value] = Port(enter(value))
                constants[value].node.constant = True
            return constants[value]

        frame = (*outer.frame, loop.name)
        test = _Context(frame, fetch, pivot=lambda: Port(merges[0]))
        merges = [self.add("Merge", test, [Port(enter(first))]) for first in loop.initial]
        test.ports.update(zip(loop.variables, map(Port, merges), strict=True))
        (predicate,) = self.region(loop.test, test)
        switches = [self.add("Switch", test, [Port(merge), predicate]) for merge in merges]
        body = _Context(frame, fetch, pivot=lambda: Port(switches[0], TRUE))
        body.ports.update((v, Port(switch, TRUE)) for v, switch in zip(loop.variables, switches, strict=True))
        for merge, result in zip(merges, self.region(loop.body, body), strict=True):
            merge.inputs.append(Port(self.add("NextIteration", body, [result])))
        return [Port(self.add("Exit", test, [Port(switch, FALSE)])) for switch in switches]
