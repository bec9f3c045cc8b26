"""Passes that make a traced graph cheaper on every executor. Each maps a region to a region."""

from collections import defaultdict
from dataclasses import replace
from itertools import compress

import torch

from mlsys_kit.controlflow import ops
from mlsys_kit.controlflow.graph import (
    Cond,
    Graph,
    Loop,
    Node,
    Op,
    Region,
    Value,
    all_ops,
    definitions,
    free_values,
    map_values,
    rewrite,
    substitute,
    use_counts,
    walk,
)
from mlsys_kit.controlflow.ops import aten

_FILLS = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "zero": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
_FILLED_WITH_LAST_ARGUMENT = {"full", "full_like", "new_full", "scalar_tensor", "fill"}
_READS_ONLY_THE_SHAPE = {
    "copy",
    "fill",
    "empty_like",
    "new_empty",
    "new_empty_strided",
    "rand_like",
    "randn_like",
}


def simplify(region: Region) -> Region:
    region = rewrite(rewrite(region, _forget_templates), _forget_seeds)
    region = prune(_share_repeats(_forward_copies(region)))
    return prune(hoist(prune(fuse_sums(region))))


def _forget_templates(node: Node) -> list[Node]:
    """`zeros_like(x)` becomes `full(shape, 0)`, so that `x` need not be kept for its shape."""
    if not isinstance(node, Op) or len(node.outputs) != 1:
        return [node]
    if node.outputs[0].strides is None:
        if node.name in _FILLS:
            return [ops.filled(node.outputs[0], _FILLS[node.name], node)]
        if node.name in _FILLED_WITH_LAST_ARGUMENT and not isinstance(node.args[-1], Value):
            return [ops.filled(node.outputs[0], node.args[-1], node)]
    if node.name in _READS_ONLY_THE_SHAPE and node.args[0].strides is None:
        template = ops.filled(node.args[0].twin(), 0, node)
        return [template, replace(node, args=(*template.outputs, *node.args[1:]))]
    return [node]


def _forget_seeds(node: Node) -> list[Node]:
    """A GPU's attention returns a seed even with no dropout, on a device that the trace gets wrong."""
    if not isinstance(node, Op) or "scaled_dot_product" not in node.name or ops.is_random(node):
        return [node]
    seeds = [output for output in node.outputs if output.dtype in (torch.int64, torch.uint64)]
    outputs = tuple(output.twin() if output in seeds else output for output in node.outputs)
    return [replace(node, outputs=outputs), *(ops.filled(seed, 0, node) for seed in seeds)]


def _forward_copies(region: Region) -> Region:
    """Read `x` for `x.t().t()`, for a reshape that changes nothing, and for a variable that never changes."""
    made_by = definitions(*region.nodes)
    same: dict[Value, Value] = {}
    for node in walk(*region.nodes):
        if isinstance(node, Loop):
            for variable, first, result, output in zip(
                node.variables, node.initial, node.body.results, node.outputs, strict=True
            ):
                if result is variable and variable not in free_values(node.test):
                    same[variable] = same[output] = same.get(first, first)
        elif isinstance(node, Op) and node.name in ("t", "reshape", "expand"):
            source = node.args[0]
            if node.name == "t":
                earlier = made_by.get(source)
                source = earlier.args[0] if isinstance(earlier, Op) and earlier.name == "t" else None
            if source and source.layout == node.outputs[0].layout:
                same[node.outputs[0]] = same.get(source, source)
    return substitute(region, same)


def _share_repeats(region: Region) -> Region:
    """Compute once what one region computes twice. A fill is left alone, since each may be written to."""
    same: dict[Value, Value] = {}
    inner = [each for node in walk(*region.nodes) if not isinstance(node, Op) for each in node.regions]
    for each in (region, *inner):
        seen: dict[str, Op] = {}
        for op in each.nodes:
            if isinstance(op, Op) and op.target is ops.await_gradients:
                seen = {}  # sharing with the forward pass would mean saving more
            elif isinstance(op, Op) and not ops.has_effect(op) and op.inputs:
                operands = map_values(lambda x: hex(id(same.get(x, x))), (op.args, op.kwargs))
                call = repr((op.target, operands, op.device))
                if seen.setdefault(call, op) is not op:
                    same.update(zip(op.outputs, seen[call].outputs, strict=True))
    return substitute(region, same)


def fuse_sums(region: Region) -> Region:
    """Add a term straight into its total, which is how gradients gather in a backward loop.

    ```
    total + a @ b                      ->  addmm(total, a, b)
    total + add_at(zeros, i, row)      ->  add_at(total, i, row)
    total + embedding_backward(g, i)   ->  index_add(total, i, g)
    total + cond(p, term, zeros)       ->  cond(p, total + term, total)
    ```
    """
    made_by, uses = definitions(*region.nodes), use_counts(region)

    def is_zeros(value: Value) -> bool:
        op = made_by.get(value)
        return isinstance(op, Op) and op.target is aten.full.default and op.args[1] == 0

    def fused(add: Op, total: Value, term: Value, nearby: list[Node]) -> list[Node] | None:
        op = made_by.get(term)
        if not isinstance(op, Op) or uses[term] != 1 or op not in nearby:
            return None
        if op.target is aten.mm.default:
            return [ops.derived(op, aten.addmm.default, (total, *op.args), add.outputs)]
        if op.target is ops.add_at and is_zeros(op.args[0]) and total.shape == term.shape:
            return [replace(add, target=ops.add_at, args=(total, *op.args[1:]))]
        if op.target is aten.embedding_dense_backward.default and op.args[3:] == (-1, False):
            rows, index = op.args[:2]
            if len(index.shape) == 1 and total.shape == term.shape:
                return [ops.derived(op, aten.index_add.default, (total, 0, index, rows), add.outputs)]
        return None

    def visit(inner: Region, variables: tuple[Value, ...]) -> Region:
        nodes: list[Node] = []
        for node in inner.nodes:
            if not isinstance(node, Op):
                carried = node.variables if isinstance(node, Loop) else ()
                nodes.append(
                    replace(node, regions=(visit(node.regions[0], ()), visit(node.regions[1], carried)))
                )
            elif not _is_plain_sum(node):
                nodes.append(node)
            elif (
                node.args[0] in variables and uses[node.args[1]] == 1 and (at := branching(nodes, node)) >= 0
            ):
                nodes[at] = sunk(nodes[at], node)  # type: ignore[arg-type]
            else:
                a, b = node.args
                nodes += fused(node, a, b, nodes) or fused(node, b, a, nodes) or [node]
        return Region(tuple(nodes), inner.results)

    def branching(nodes: list[Node], add: Op) -> int:
        """Where the Cond is that gives this sum's term."""
        alike = add.args[1].layout == add.outputs[0].layout == add.args[0].layout
        found = [k for k, node in enumerate(nodes) if isinstance(node, Cond) and add.args[1] in node.outputs]
        return found[0] if found and alike else -1

    def sunk(cond: Cond, add: Op) -> Cond:
        total, k = add.args[0], cond.outputs.index(add.args[1])
        regions = []
        for branch in cond.regions:
            term, nodes, result = branch.results[k], list(branch.nodes), total
            if not is_zeros(term):
                result = total.twin()
                inner = replace(add, args=(total, term), outputs=(result,))
                nodes += fused(inner, total, term, nodes) or [inner]
            regions.append(Region(tuple(nodes), (*branch.results, result)))
        return replace(cond, regions=(regions[0], regions[1]), outputs=(*cond.outputs, *add.outputs))

    return visit(region, ())


def _is_plain_sum(op: Op) -> bool:
    if op.target is not aten.add.Tensor or op.kwargs or len(op.inputs) != 2:
        return False
    (total,) = op.outputs
    alike = all((each.dtype, each.device) == (total.dtype, total.device) for each in op.inputs)
    # In half precision a fused sum would round differently.
    rounds_alike = total.dtype not in (torch.float16, torch.bfloat16)
    return alike and rounds_alike and total.strides is None and any(x.shape == total.shape for x in op.inputs)


def hoist(region: Region) -> Region:
    """Move what is the same in every iteration ahead of its loop, if it cannot fail: the loop may not run."""
    loops = {node.name: node for node in walk(*region.nodes) if isinstance(node, Loop)}

    def rule(node: Node) -> list[Node]:
        if not isinstance(node, Loop):
            return [node]
        varying = set(definitions(node, *([loops[node.reverses]] if node.reverses in loops else [])))
        ahead: list[Node] = []
        regions = []
        for inner in node.regions:
            kept = []
            for each in inner.nodes:
                if isinstance(each, Op) and _cannot_fail(each) and varying.isdisjoint(each.inputs):
                    ahead.append(each)
                    varying -= set(each.outputs)
                else:
                    kept.append(each)
            regions.append(Region(tuple(kept), inner.results))
        loops[node.name] = replace(node, regions=(regions[0], regions[1]))
        return [*ahead, loops[node.name]]

    return rewrite(region, rule)


def _cannot_fail(op: Op) -> bool:
    if ops.has_effect(op) or op.target is ops.take:
        return False
    if ops.has_tag(op, torch.Tag.pointwise):
        return op.outputs[0].dtype.is_floating_point or op.name not in (
            "div",
            "remainder",
            "fmod",
            "floor_divide",
        )
    return ops.is_view(op) or op.name in (
        "full",
        "mm",
        "addmm",
        "bmm",
        "cat",
        "sum",
        "_to_copy",
        "item",
        "constant",
    )


def dependencies(region: Region) -> dict[Value, list[Value]]:
    """For each value, those that it is computed from, and the predicates that decide whether it is."""
    needs: dict[Value, list[Value]] = defaultdict(list)
    for node in walk(*region.nodes):
        if isinstance(node, Op):
            for output in node.outputs:
                needs[output] += node.inputs
            continue
        for k, output in enumerate(node.outputs):
            if isinstance(node, Cond):
                needs[output] += [branch.results[k] for branch in node.regions]
            else:
                needs[output].append(node.variables[k])
                needs[node.variables[k]] += [node.initial[k], node.body.results[k]]
        for value in definitions(node):
            needs[value].append(_predicate(node))
    return needs


def reachable(roots: list[Value], edges: dict[Value, list[Value]]) -> set[Value]:
    found, waiting = set(roots), list(roots)
    while waiting:
        new = set(edges.get(waiting.pop(), ())) - found
        found |= new
        waiting += new
    return found


def prune(region: Region) -> Region:
    """Drop the ops, branch results and loop variables that no result or effect depends on."""
    roots = [*region.results, *(x for op in all_ops(region) if ops.has_effect(op) for x in op.inputs)]
    controls = [node for node in walk(*region.nodes) if not isinstance(node, Op) and _has_effect(node)]
    needs = dependencies(region)
    live = reachable([*roots, *map(_predicate, controls)], needs)
    idle = [node for node in controls if isinstance(node, Loop) and live.isdisjoint(node.variables)]
    live |= reachable([loop.variables[-1] for loop in idle], needs)  # tokens need one variable to go round

    def rule(node: Node) -> list[Node]:
        if isinstance(node, Op):
            return [node] if ops.has_effect(node) or not live.isdisjoint(node.outputs) else []
        carried = node.variables if isinstance(node, Loop) else node.outputs

        def kept(values: tuple[Value, ...]) -> tuple[Value, ...]:
            return tuple(value for value, each in zip(values, carried, strict=True) if each in live)

        if isinstance(node, Cond):
            true, false = (Region(branch.nodes, kept(branch.results)) for branch in node.regions)
            node = replace(node, regions=(true, false), outputs=kept(node.outputs))
            return [node] if node.outputs or true.nodes or false.nodes else []
        node = node.with_body(node.body.nodes, kept(node.body.results))
        node = replace(
            node, variables=kept(node.variables), initial=kept(node.initial), outputs=kept(node.outputs)
        )
        return [node] if node.variables else []

    return rewrite(region, rule)


def _predicate(node: Cond | Loop) -> Value:
    return node.predicate if isinstance(node, Cond) else node.test.results[0]


def _has_effect(node: Node) -> bool:
    """The user's loops count, since one may never end."""
    return any(
        ops.has_effect(each) if isinstance(each, Op) else isinstance(each, Loop) and not each.reverses
        for each in walk(node)
    )


def without_cotangents(backward: Graph, absent: set[Value], present: set[Value]) -> tuple[Graph, list[bool]]:
    """Replace with zeros all that only the absent cotangents feed. Also says which gradients remain.

    To run it on zeros would waste time, and turn 0 * inf into NaN where autograd has no path at all.
    """
    feeds: dict[Value, list[Value]] = defaultdict(list)
    for value, sources in dependencies(backward.body).items():
        for source in sources:
            feeds[source].append(value)
    zero = reachable(list(absent), feeds) - reachable(list(present), feeds)

    def rule(node: Node) -> list[Node]:
        if isinstance(node, Op) and node.outputs and zero.issuperset(node.outputs):
            return [ops.filled(output, 0, node) for output in node.outputs]
        return [node]

    body = rewrite(backward.body, rule)
    nodes = (*(ops.filled(value, 0) for value in absent), *body.nodes)
    inputs = tuple(value for value in backward.inputs if value not in absent)
    remains = [result not in zero for result in body.results]
    return Graph(inputs, prune(Region(nodes, tuple(compress(body.results, remains))))), remains
