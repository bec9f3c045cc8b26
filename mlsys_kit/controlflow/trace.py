"""A Python function to one graph that holds its forward and its backward pass."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mlsys_kit.controlflow import ops
from mlsys_kit.controlflow.errors import TraceError, Untraceable
from mlsys_kit.controlflow.gradients import pull_back
from mlsys_kit.controlflow.graph import Graph, Op, Region, Value, all_ops
from mlsys_kit.controlflow.torch_internals import pytree
from mlsys_kit.controlflow.trace_control import Blank, call
from mlsys_kit.controlflow.tracer import Tracer
from mlsys_kit.hardware.reach import CONSTANTS


@dataclass(frozen=True)
class Trace:
    """The graph's inputs are the tensor arguments, then the captured tensors.

    Its results are the function's tensors, then the new contents of the `written` inputs, then the gradients.
    """

    graph: Graph
    captured: list[torch.Tensor]
    written: list[int]  # inputs that the function writes to in place
    differentiable: list[bool]  # for each forward result
    reached: list[int]  # inputs that get a gradient
    rebuild: Callable[[Sequence[torch.Tensor]], Any]  # the function's result, from its tensors


def trace(
    function: Callable[..., Any], leaves: Sequence[Any], names: Sequence[str], device_map: Mapping[str, str]
) -> Trace:
    """Trace `function(*leaves)`."""
    tracer = Tracer(device_map)
    given = {k: leaf for k, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)}
    # An alias for each argument: a tensor passed twice, or also captured, may be two tensors next time.
    aliases = {k: leaf.detach().requires_grad_(leaf.requires_grad) for k, leaf in given.items()}
    with tracer.tracing():
        arguments = {k: tracer.local(alias, names[k]) for k, alias in aliases.items()}
        result = call(tracer, function, *(arguments.get(k, leaf) for k, leaf in enumerate(leaves)))
        returned, structure = pytree.tree_flatten(result)
        for leaf in returned:
            if not isinstance(leaf, (torch.Tensor, Blank, *CONSTANTS)):
                raise Untraceable(f"it returns a {type(leaf).__name__}, which is not a registered pytree")
        if tracer.sites.unused:
            raise TraceError(f"the device map names {min(tracer.sites.unused)!r}, which is not a call here.")
        written = tracer.written()
        tensors = [leaf for leaf in returned if isinstance(leaf, torch.Tensor)] + [w.tensor for w in written]
        results = tuple(map(tracer.value, tensors))
        differentiable = [tensor.requires_grad and torch.is_grad_enabled() for tensor in tensors]

        cotangents = {
            k: results[k].twin(strides=None, name="grad") for k, on in enumerate(differentiable) if on
        }
        tracer.root.nodes.append(Op(ops.await_gradients, (), tuple(cotangents.values()), unpack=True))
        backward_start, tracer.line = len(tracer.root.nodes), "the gradient of the function"
        seeds = [tracer.tensor(cotangents[k]) if k in cotangents else None for k in range(len(tensors))]
        found = pull_back(tracer, tracer.root, tensors, seeds, list(tracer.root.borrowed.values()))
        gradients: dict[int, Value] = {k: tracer.value(g) for k, g in enumerate(found) if g is not None}

    body = Region(tuple(tracer.root.nodes), (*results, *gradients.values()))
    if any(map(ops.is_random, all_ops(Region(body.nodes[backward_start:], ())))):
        raise Untraceable("its backward pass draws random numbers")
    inputs = list(tracer.root.borrowed.values())
    template = [None if isinstance(leaf, torch.Tensor) else [leaf] for leaf in returned]

    def rebuild(outputs: Sequence[torch.Tensor]) -> Any:
        remaining = iter(outputs)
        return pytree.tree_unflatten(
            [fixed[0] if fixed else next(remaining) for fixed in template], structure
        )

    return Trace(
        Graph(tuple(each.value for each in inputs), body),
        [each.outer for each in inputs[len(arguments) :]],
        [k for k, each in enumerate(inputs) if any(each is other for other in written)],
        differentiable,
        list(gradients),
        operator.itemgetter(0) if isinstance(result, torch.Tensor) else rebuild,  # pytree takes microseconds
    )
