"""The gradient of a conditional is a conditional, and that of a loop is a loop.

Each control node joins the tape of the scope around it. When autograd reaches it there, it traces its own
backward node, asking autograd for the gradient of each of its regions. So no op needs a rule of ours.
A backward region reads forward values freely; `stacks.py` later arranges for them to be there.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from mlsys_kit.controlflow import ops
from mlsys_kit.controlflow import torch_internals as internals
from mlsys_kit.controlflow.errors import Untraceable, user_line
from mlsys_kit.controlflow.graph import Cond, Loop, Op, Region, Value
from mlsys_kit.controlflow.ops import aten
from mlsys_kit.controlflow.tracer import Scope, StandIn, Tracer, active

Tensors = Sequence[torch.Tensor]
Gradients = Sequence[torch.Tensor | None]  # None where no gradient flows


def add_cond(
    tracer: Tracer, cond: Cond, scopes: Sequence[Scope], results: Sequence[Tensors]
) -> list[torch.Tensor]:
    """Add a traced Cond to the current scope, and return its outputs."""
    inputs = {key: each.outer for scope in scopes for key, each in scope.borrowed.items()}

    def backward(cotangents: Gradients) -> Gradients:
        branches = []
        for scope, returned in zip(scopes, results, strict=True):
            with tracer.nested() as reverse:
                found = pull_back(tracer, scope, returned, cotangents, list(scope.borrowed.values()))
            branches.append(
                (reverse, {k: g for k, g in zip(scope.borrowed, found, strict=True) if g is not None})
            )
        reached = [key for key in inputs if any(key in found for _, found in branches)]
        regions = []
        for reverse, by_key in branches:
            with tracer.within(reverse):
                regions.append(tracer.region([_or_zeros(by_key.get(k), inputs[k]) for k in reached]))
        outputs = tuple(result.twin() for result in regions[0].results)
        tracer.scope.nodes.append(
            Cond(
                tracer.root.new_name(f"{cond.name}_grad"),
                cond.predicate,
                (regions[0], regions[1]),
                outputs,
                cond.name,
            )
        )
        by_key = dict(zip(reached, map(tracer.tensor, outputs), strict=True))
        return [by_key.get(key) for key in inputs]

    tracer.scope.nodes.append(cond)
    differentiable = [one.requires_grad or other.requires_grad for one, other in zip(*results, strict=True)]
    return _on_tape(tracer, cond.outputs, differentiable, list(inputs.values()), backward)


def add_loop(
    tracer: Tracer, loop: Loop, scope: Scope, variables: list[StandIn], initial: Tensors, results: Tensors
) -> list[torch.Tensor]:
    """Add a traced Loop to the current scope, and return its outputs.

    The backward loop makes as many trips. It carries a cotangent for each variable, and a running sum of the
    gradients of each tensor that the body borrowed.
    """
    constants = [each for each in scope.borrowed.values() if each.value not in loop.variables]
    trips = Value(name="trips")

    def backward(cotangents: Gradients) -> Gradients:
        carried = {k for k, cotangent in enumerate(cotangents) if cotangent is not None}
        while True:  # one variable's cotangent may reach another's in the next trip
            with tracer.nested() as reverse:
                incoming = {k: variables[k].value.twin() for k in sorted(carried)}
                given = [tracer.tensor(incoming[k]) if k in carried else None for k in range(len(variables))]
                found = pull_back(tracer, scope, results, given, [*variables, *constants])
            reached = {k for k, gradient in enumerate(found) if gradient is not None}
            if carried >= (passed_on := {k for k in reached if k < len(variables)}):
                break
            carried |= passed_on
        sums = {k: Value.of(inputs[k]).twin(strides=None) for k in sorted(reached - carried)}
        first = [_or_zeros(cotangents[k], inputs[k]) for k in incoming]
        with tracer.within(reverse):
            following = [_or_zeros(found[k], inputs[k]) for k in incoming]
        for k, total in sums.items():
            # A weight's sum stays on the device that uses the weight.
            with tracer.sites.at(tracer.first_read_at.get(constants[k - len(variables)].value)):
                first.append(_zeros(inputs[k]))
                with tracer.within(reverse):
                    following.append(tracer.tensor(total) + found[k])  # type: ignore[operator]
        with tracer.within(reverse):
            body = tracer.region(following)
        state = (*incoming.values(), *sums.values())
        outputs = tuple(value.twin() for value in state)
        left, more = Value(name="left"), Value(dtype=torch.bool)
        test = Region((Op(aten.gt.Scalar, (left, 0), (more,), line=tracer.line),), (more,))
        node = Loop(
            tracer.root.new_name(f"{loop.name}_grad"),
            state,
            tracer.region(first).results,
            (test, body),
            outputs,
            loop.name,
        )
        tracer.scope.nodes.append(_counting(node, left, trips, -1, Value()))
        by_index = dict(zip([*incoming, *sums], map(tracer.tensor, outputs), strict=True))
        return [by_index.get(k) for k in range(len(inputs))]

    inputs = [*initial, *(each.outer for each in constants)]
    zero = ops.filled(Value(), 0)
    tracer.scope.nodes += [zero, _counting(loop, Value(name="count"), zero.outputs[0], 1, trips)]
    differentiable = [each.leaf.requires_grad for each in variables]
    return _on_tape(tracer, loop.outputs, differentiable, inputs, backward)


def pull_back(
    tracer: Tracer, scope: Scope, results: Tensors, cotangents: Gradients, sources: Sequence[StandIn]
) -> Gradients:
    """Trace the gradient of one scope's results with respect to its stand-ins."""
    pairs = [(r, c) for r, c in zip(results, cotangents, strict=True) if c is not None and r.requires_grad]
    leaves = [each.leaf for each in sources if each.leaf.requires_grad]
    if not pairs or not leaves:
        return [None] * len(sources)
    outputs, given = zip(*pairs, strict=True)
    _check_sealed(scope, outputs)
    found = iter(torch.autograd.grad(outputs, leaves, given, retain_graph=True, allow_unused=True))
    return [next(found) if each.leaf.requires_grad else None for each in sources]


def _check_sealed(scope: Scope, results: Tensors) -> None:
    """`Function.apply` is the one call that the tracer cannot see, so its arguments are not borrowed."""
    nodes: list[Any] = [torch.autograd.graph.get_gradient_edge(result).node for result in results]
    seen = set(nodes)
    while nodes:
        node = nodes.pop()
        if hasattr(node, "variable"):
            traced = isinstance(node.variable, internals.FunctionalTensor)
            if not traced or internals.unwrap(node.variable, catch_up=False).traced_scope is not scope.mark:
                raise Untraceable("a custom autograd Function takes a tensor from outside its branch or body")
        new = {parent for parent, _ in node.next_functions if parent is not None} - seen
        seen |= new
        nodes += new


def _counting(loop: Loop, counter: Value, initial: Value, step: int, output: Value) -> Loop:
    advance = Op(aten.add.Tensor, (counter, step), (Value(),))
    loop = loop.with_body((*loop.body.nodes, advance), loop.body.results)
    return loop.carrying(counter, initial, advance.outputs[0], output)


def _zeros(like: torch.Tensor) -> torch.Tensor:
    return torch.zeros(like.shape, dtype=like.dtype, device=like.device)


def _or_zeros(gradient: torch.Tensor | None, like: torch.Tensor) -> torch.Tensor:
    return _zeros(like) if gradient is None else gradient


def _on_tape(
    tracer: Tracer,
    outputs: Sequence[Value],
    differentiable: Sequence[bool],
    inputs: Tensors,
    backward: Callable[[Gradients], Gradients],
) -> list[torch.Tensor]:
    # Autograd's nodes get only a number. The collector cannot see a cycle through them, so a closure there
    # would keep the user's model alive.
    tracer.control_nodes.append((outputs, differentiable, backward, user_line()))
    return list(_ControlNode.apply(len(tracer.control_nodes) - 1, *inputs)) if outputs else []


class _ControlNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, number: int, *_inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        tracer: Any = active.get()
        outputs, differentiable, _, _ = tracer.control_nodes[number]
        tensors = tuple(map(tracer.tensor, outputs))
        ctx.number = number
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(t for t, flag in zip(tensors, differentiable, strict=True) if not flag))
        return tensors

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        tracer: Any = active.get()
        _, _, backward, line = tracer.control_nodes[ctx.number]
        if torch.is_grad_enabled():
            raise Untraceable("it takes a second derivative of a loop or a conditional", line)
        previous, tracer.line = tracer.line, f"the gradient of {line}"
        try:
            return None, *backward(cotangents)
        finally:
            tracer.line = previous
