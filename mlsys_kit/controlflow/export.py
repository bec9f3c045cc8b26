"""A loop's body as a plain graph of the user's calls, so that `placement` can choose their devices."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mlsys_kit.controlflow.dataflow import Vertex
from mlsys_kit.controlflow.devices import placed
from mlsys_kit.controlflow.executors import Tokens
from mlsys_kit.controlflow.graph import Graph, Loop, Node, Op, Value, reads, walk
from mlsys_kit.controlflow.program import Program
from mlsys_kit.controlflow.simplify import reachable
from mlsys_kit.controlflow.tokens import Firing
from mlsys_kit.controlflow.torch_internals import below_autograd


@dataclass(frozen=True)
class LoopBody:
    """Each dict holds the arguments of a `placement.Op`, or of a `placement.Edge`. Producers come first."""

    ops: list[dict[str, Any]]
    edges: list[dict[str, Any]]


class _Stopwatch:
    """A log that keeps times and lets the tokens go."""

    def __init__(self, loop: str) -> None:
        self.loop, self.trips = loop, set[Any]()
        self.times_s: dict[Vertex, list[float]] = defaultdict(list)

    def append(self, firing: Firing) -> None:
        vertex = firing.vertex
        if vertex.op and not firing.dead and any(frame.startswith(self.loop) for frame in vertex.frame):
            self.times_s[vertex].append(firing.time_s)
        elif vertex.kind == "NextIteration" and not firing.dead and vertex.frame[-1] == self.loop:
            self.trips.add(firing.tag)

    def take_ms(self) -> dict[str, float]:
        """Each call's time in a trip, since the last take. A median leaves out a slow first firing."""
        totals_ms: dict[str, float] = defaultdict(float)
        for vertex, times_s in self.times_s.items():
            assert vertex.op
            call = _child(self.loop, vertex.op.call)
            totals_ms[call] += 1e3 * statistics.median(times_s) * len(times_s) / len(self.trips)
        self.times_s.clear()
        return totals_ms


def loop_body(program: Program, arguments: Sequence[Any], name: str, keep_recurrences: bool) -> LoopBody:
    joint = placed(program.joint, lambda _: "")
    loops = {n.name: n for n in walk(*joint.body.nodes) if isinstance(n, Loop) and not n.reverses}
    if name not in loops:
        raise ValueError(f"no loop is called {name!r}; there are {list(loops)}")
    loop = loops[name]
    forward_ms, backward_ms = _measure(program, joint, arguments, name)

    calls: dict[str, list[Value]] = {}
    made_by: dict[Value, str] = {}
    edges: dict[tuple[Value, str], dict[str, Any]] = {}
    for node in loop.body.nodes:
        if call := _child(name, _call(node)):
            outputs = calls.setdefault(call, [])
            for value in reads(node):
                if (source := made_by.get(value, call)) != call:
                    edge = {"source": source, "target": call, "size_bytes": value.size_bytes}
                    edges[value, call] = edge | {"output": calls[source].index(value)}
            outputs += node.outputs
            made_by |= dict.fromkeys(node.outputs, call)

    cycles = _recurrences(loop, list(calls), made_by) if keep_recurrences else {}
    ops = [
        {"name": call, "forward_ms": forward_ms[call], "backward_ms": backward_ms[call]}
        | {"output_bytes": outputs[-1].size_bytes if outputs else 0, "colocate": cycles.get(call, "")}
        for call, outputs in calls.items()
    ]
    return LoopBody(ops, list(edges.values()))


def _measure(
    program: Program, joint: Graph, arguments: Sequence[Any], loop: str
) -> tuple[dict[str, float], dict[str, float]]:
    tokens, stopwatch = Tokens(joint, program.result_count, 1), _Stopwatch(loop)
    with below_autograd():
        forward = tokens.build(tokens.forward, program.result_count, "forward")
        saved = forward(*arguments, log=stopwatch)[program.result_count :]
        if not stopwatch.trips:
            raise ValueError(f"{loop!r} makes no trip with these arguments, so it cannot be timed")
        forward_ms = stopwatch.take_ms()
        tokens.build(tokens.backward, 0, "backward")(*tokens.backward_arguments(saved), log=stopwatch)
    return forward_ms, stopwatch.take_ms()


def _recurrences(loop: Loop, calls: list[str], made_by: dict[Value, str]) -> dict[str, str]:
    """For each call that lies on a cycle with others, the first call of that cycle."""
    made_by = made_by | {
        variable: made_by[result]
        for variable, result in zip(loop.variables, loop.body.results, strict=True)
        if result in made_by
    }
    needs: dict[Any, list[Any]] = defaultdict(list)
    for node in loop.body.nodes:
        needs[_child(loop.name, _call(node))] += [made_by[value] for value in reads(node) if value in made_by]
    upstream: dict[Any, Any] = {call: reachable([call], needs) for call in calls}  # type: ignore[list-item]
    cycles = {a: [b for b in calls if b in upstream[a] and a in upstream[b]] for a in calls}
    return {call: cycle[0] for call, cycle in cycles.items() if len(cycle) > 1}


def _call(node: Node) -> str:
    return node.call if isinstance(node, Op) else node.name


def _child(loop: str, call: str) -> str:
    """The call in the loop's own body that this call is, or is inside; "" if there is none."""
    inside = call.removeprefix(f"{loop}.")
    return "" if inside == call else f"{loop}.{inside.partition('.')[0]}"
