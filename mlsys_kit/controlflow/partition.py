"""Cuts a flat graph into one partition for each device.

```
a -> b                         becomes     a -> Send ... Recv -> b
a loop on several devices      gains, on each of them,     Enter -> Merge -> Switch -> NextIteration
```
A Send passes on dead tokens too, so the far side of an untaken branch never waits. The small control loop
follows the predicate and starts that device's iterations, so no device waits for another's to end.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mlsys_kit.controlflow import ops
from mlsys_kit.controlflow.dataflow import TRUE, Frame, Kind, Port, Vertex
from mlsys_kit.controlflow.devices import memory_of
from mlsys_kit.controlflow.graph import Op, Value


@dataclass(frozen=True)
class SharedLoop:
    leader: str  # the device that computes the predicate
    followers: tuple[str, ...]


@dataclass(frozen=True)
class Partitions:
    vertices: list[Vertex]  # only a Recv has an input on another device: its Send
    loops: dict[Frame, SharedLoop]

    @property
    def devices(self) -> list[str]:
        return sorted({vertex.device for vertex in self.vertices})


def partition(vertices: Sequence[Vertex], returned: int, callers: Sequence[str] = ("",)) -> Partitions:
    """The first `returned` results go to each of the `callers`. Saved values stay where they are.

    The vertices are rewired in place.
    """
    results = [vertex for vertex in vertices if vertex.kind == "Output" and vertex.position < returned]
    copies = [replace(result, inputs=[*result.inputs], device=name) for result in results for name in callers]
    cutter = _Cutter([*(vertex for vertex in vertices if vertex not in results), *copies])
    for vertex in vertices:
        if vertex.op and "device" in vertex.op.kwargs and (memory := memory_of(vertex.device)):
            vertex.op = replace(vertex.op, kwargs={**vertex.op.kwargs, "device": memory})
    cutter.spread_constants()
    loops = cutter.add_control_loops()
    cutter.cut_edges()
    return Partitions(cutter.vertices, loops)


class _Cutter:
    def __init__(self, vertices: list[Vertex]) -> None:
        self.vertices = vertices
        self.predicates = {v.frame: v.inputs[0].node.inputs[1] for v in vertices if v.kind == "Exit"}
        self.heartbeats: dict[tuple[Frame, str], Port] = {}  # live once in every iteration on that device

    def add(self, kind: Kind, frame: Frame, device: str, *inputs: Port, name: str = "") -> Vertex:
        self.vertices.append(Vertex(kind, name or kind, frame, list(inputs), device=device))
        return self.vertices[-1]

    def spread_constants(self) -> None:
        """A loop's constant enters on each device that reads it: a weight crosses once, not once a trip."""
        shared = {vertex for vertex in self.vertices if _repeats_a_constant(vertex)}
        copies: dict[tuple[Vertex, str], Vertex] = {}

        def local(port: Port, device: str) -> Port:
            if port.node not in shared:
                return port
            if (port.node, device) not in copies:
                copies[port.node, device] = rewire(replace(port.node, device=device))
            return Port(copies[port.node, device], port.output)

        def rewire(vertex: Vertex) -> Vertex:
            vertex.inputs = [local(port, vertex.device) for port in vertex.inputs]
            vertex.control = vertex.control and local(vertex.control, vertex.device)
            return vertex

        self.vertices = [rewire(vertex) for vertex in self.vertices if vertex not in shared]
        self.predicates = {frame: local(port, port.node.device) for frame, port in self.predicates.items()}
        self.vertices += copies.values()

    def add_control_loops(self) -> dict[Frame, SharedLoop]:
        users: dict[Frame, set[str]] = defaultdict(set)
        for vertex in self.vertices:
            for depth in range(len(vertex.frame)):
                users[vertex.frame[: depth + 1]].add(vertex.device)
        variables = {vertex.inputs[0].node for vertex in self.vertices if vertex.kind == "Exit"}
        loops: dict[Frame, SharedLoop] = {}
        pivots: dict[tuple[Frame, str], Port] = {}
        for frame in sorted(self.predicates, key=len):
            leader = self.predicates[frame].node.device
            if followers := tuple(sorted(users[frame] - {leader})):
                loops[frame] = SharedLoop(leader, followers)
                pivots |= {(frame, name): self._control_loop(frame, name) for name in (leader, *followers)}
        for vertex in self.vertices:
            if vertex.control and vertex.control.node in variables:
                vertex.control = pivots.get((vertex.frame, vertex.device), vertex.control)
        return loops

    def _control_loop(self, frame: Frame, device: str) -> Port:
        """Returns a port that is live when the body runs."""
        if (frame[:-1], device) not in self.heartbeats:
            start = self.add("Op", (), device, name="start")
            start.op = Op(ops.constant, (0,), (Value(kind="number"),), device=device)
            self.heartbeats[(), device] = Port(start)
        enter = self.add(
            "Enter", frame[:-1], device, self.heartbeats[frame[:-1], device], name="control Enter"
        )
        enter.enters = frame[-1]
        merge = self.add("Merge", frame, device, Port(enter), name="control Merge")
        switch = self.add("Switch", frame, device, Port(merge), self.predicates[frame], name="control Switch")
        again = self.add("NextIteration", frame, device, Port(switch, TRUE), name="control NextIteration")
        merge.inputs.append(Port(again))
        self.heartbeats[frame, device] = Port(merge)
        return Port(switch, TRUE)

    def cut_edges(self) -> None:
        received: dict[tuple[Port, str, bool], Port] = {}

        def local(port: Port, reader: Vertex, *, data: bool) -> Port:
            key = port, reader.device, data
            if port.node.device != reader.device and key not in received:
                send = self.add("Send", reader.frame, port.node.device, port)
                send.value = _carried(port) if data else None
                if port.node.constant:  # which by itself would not make it fire
                    send.control = self.heartbeats[reader.frame, send.device]
                received[key] = Port(self.add("Recv", reader.frame, reader.device, Port(send)))
            return received.get(key, port)

        for vertex in list(self.vertices):
            vertex.inputs = [local(port, vertex, data=True) for port in vertex.inputs]
            vertex.control = vertex.control and local(vertex.control, vertex, data=False)


def _repeats_a_constant(vertex: Vertex) -> bool:
    """A constant's Enter, or a Switch that takes the constant into a branch."""
    return vertex.constant or (vertex.kind == "Switch" and _repeats_a_constant(vertex.inputs[0].node))


def _carried(port: Port) -> Value:
    while not (port.node.op or port.node.value):
        port = port.node.inputs[0]
    return port.node.value or port.node.op.outputs[port.output]  # type: ignore[union-attr]
