"""Gets each forward value to the backward node that reads it, and parts the two passes.

```
while test:                        while test:
    h = tanh(x)                        h = tanh(x); stack = push(stack, h)
while trips left:           ->     while trips left:
    g = tanh_backward(g, h)            stack, h = pop(stack); g = tanh_backward(g, h)
```
A branch needs no stack: it returns the value, and the loop around it, if any, saves that.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from mlsys_kit.controlflow import ops
from mlsys_kit.controlflow.devices import device_of
from mlsys_kit.controlflow.graph import (
    Cond,
    Graph,
    Loop,
    Node,
    Op,
    Region,
    Value,
    definitions,
    free_values,
    rewrite,
    substitute,
    walk,
)
from mlsys_kit.controlflow.simplify import prune


def halves(joint: Graph, result_count: int) -> tuple[Graph, Graph]:
    """The forward and the backward graph of a trace, with their stacks."""
    return split(Graph(joint.inputs, save_values(joint.body)), result_count)


def save_values(region: Region) -> Region:
    """Innermost nodes go first: what they save becomes a value of the forward region around them."""
    latest = {node.name: node for node in walk(*region.nodes) if not isinstance(node, Op)}

    def current(node: Any) -> Any:
        if isinstance(node, Op):
            return node
        node = latest[node.name]
        return replace(
            node, regions=tuple(Region(tuple(map(current, r.nodes)), r.results) for r in node.regions)
        )

    def read_saved(node: Node) -> list[Node]:
        if not isinstance(node, Op) and node.reverses in latest:
            through: Any = _through_stacks if isinstance(node, Loop) else _through_results
            pair = through(current(latest[node.reverses]), current(node))
            latest.update((each.name, each) for each in walk(*pair) if not isinstance(each, Op))
        return [node]

    def start_stacks(node: Node) -> list[Node]:
        firsts = node.initial if isinstance(node, Loop) and not node.reverses else ()
        return [*(Op(ops.new_stack, (), (first,)) for first in firsts if first.kind == "stack"), node]

    rewrite(region, read_saved)
    return prune(rewrite(Region(tuple(map(current, region.nodes)), region.results), start_stacks))


def _through_stacks(forward: Loop, backward: Loop) -> tuple[Loop, Loop]:
    """One stack for each device, so that a value waits where it was made."""
    body, saved = recompute_views(backward.body, forward.body.nodes, forward.variables)
    restored = {value: value.twin() for value in saved}
    body = substitute(body, restored)
    backward = backward.with_body(body.nodes, body.results)
    made_by, by_device = definitions(forward), defaultdict(list)
    for value in saved:
        by_device[device_of(value, made_by)].append(value)
    for device, values in by_device.items():
        empty, stack, pushed, full, rest, popped, spent = (
            Value(kind="stack", name="stack") for _ in range(7)
        )
        push = Op(ops.push, (stack, *values), (pushed,), device=device)
        pop = Op(ops.pop, (rest,), (popped, *(restored[v] for v in values)), unpack=True, device=device)
        forward = forward.with_body((*forward.body.nodes, push), forward.body.results)
        backward = backward.with_body((pop, *backward.body.nodes), backward.body.results)
        forward = forward.carrying(stack, empty, pushed, full)
        backward = backward.carrying(rest, full, popped, spent)
    return forward, backward


def _through_results(forward: Cond, backward: Cond) -> tuple[Cond, Cond]:
    nodes = [list(branch.nodes) for branch in forward.regions]
    results = [list(branch.results) for branch in forward.regions]
    outputs, regions = list(forward.outputs), []
    for taken, branch in enumerate(backward.regions):
        branch, saved = recompute_views(branch, forward.regions[taken].nodes)
        restored = {value: value.twin() for value in saved}
        for value in saved:
            nodes[1 - taken].append(Op(ops.nothing, (), (absent := value.twin(),)))
            results[taken].append(value)
            results[1 - taken].append(absent)
        outputs += restored.values()
        regions.append(substitute(branch, restored))
    true, false = (Region(tuple(nodes[k]), tuple(results[k])) for k in (0, 1))
    forward = replace(forward, regions=(true, false), outputs=tuple(outputs))
    return forward, replace(backward, regions=(regions[0], regions[1]))


def recompute_views(
    reader: Region, source: Collection[Node], variables: Collection[Value] = ()
) -> tuple[Region, list[Value]]:
    """Let `reader` make its own views of what `source` defines. Also returns what it still reads from there.

    A view costs nothing to make again, while a fixed buffer would have to hold a copy of it.
    """
    wanted, repeated = set(free_values(reader)), []
    for node in reversed(list(source)):
        if isinstance(node, Op) and ops.is_view(node) and not wanted.isdisjoint(node.outputs):
            wanted.update(node.inputs)
            repeated.append(node)
    again = {output: output.twin() for op in repeated for output in op.outputs}
    views = [replace(op, outputs=tuple(again[output] for output in op.outputs)) for op in reversed(repeated)]
    reader = substitute(Region((*views, *reader.nodes), reader.results), again)
    defined = {*definitions(*source), *variables}
    return reader, [value for value in free_values(reader) if value in defined]


def split(graph: Graph, result_count: int) -> tuple[Graph, Graph]:
    """The forward graph, which also returns what it saved, and the backward graph, which takes that first."""
    nodes, results = graph.body.nodes, graph.body.results
    at = next(
        k for k, node in enumerate(nodes) if isinstance(node, Op) and node.target is ops.await_gradients
    )
    backward, saved = recompute_views(
        Region(nodes[at + 1 :], results[result_count:]), nodes[:at], graph.inputs
    )
    forward = prune(Region(nodes[:at], (*results[:result_count], *saved)))
    return Graph(graph.inputs, forward), Graph((*saved, *nodes[at].outputs), backward)
