"""Tracing `cond` and `while_loop` into Cond and Loop nodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mlsys_kit.controlflow import gradients
from mlsys_kit.controlflow.errors import TraceError, Untraceable
from mlsys_kit.controlflow.graph import Cond, Loop, Value
from mlsys_kit.controlflow.python_numbers import DTYPES, is_number, marked
from mlsys_kit.controlflow.torch_internals import pytree
from mlsys_kit.controlflow.tracer import Scope, StandIn, Tracer


@dataclass(frozen=True)
class Blank:
    """The data of a TensorArray before its first write, which decides its shape and dtype."""


def trace_cond(
    tracer: Tracer, predicate: torch.Tensor, branches: Sequence[Callable[..., Any]], operands: Sequence[Any]
) -> Any:
    chosen = tracer.value(_as_predicate(tracer, predicate))
    scopes, trees = [], []
    written: dict[int, torch.Tensor] = {}
    name = tracer.scope.new_name("cond")
    for side, branch in zip(("true", "false"), branches, strict=True):
        with tracer.nested(f"{name}.{side}") as scope:
            trees.append(call(tracer, branch, *operands))
            written |= {id(each.outer): each.outer for each in tracer.written()}
        scopes.append(scope)
    leaves, structure = pytree.tree_flatten(trees[0])
    others = _leaves_like(structure, trees[1], "the two branches return different structures")
    slots = [_common_type(*pair, "between the branches") for pair in zip(leaves, others, strict=True)]

    regions, results = [], []
    for scope, returned in zip(scopes, (leaves, others), strict=True):
        with tracer.within(scope):
            tensors = [_as_tensor(leaf, slot) for leaf, slot in zip(returned, slots, strict=True) if slot]
            results.append([*tensors, *map(tracer.local, written.values())])
            regions.append(tracer.region(results[-1]))
    outputs = tuple(result.twin() for result in regions[0].results)
    node = Cond(name, chosen, (regions[0], regions[1]), outputs)
    with tracer.sites.calling(name):
        tensors = gradients.add_cond(tracer, node, scopes, results)
    numbers = [is_number(one) and is_number(other) for one, other in zip(leaves, others, strict=True)]
    return _hand_back(tensors, leaves, slots, numbers, structure, list(written.values()))


def trace_while(tracer: Tracer, test: Callable[..., Any], body: Callable[..., Any], state: Any) -> Any:
    """Trace the body until what we assume of its variables is also true of its results.

    A pass may find that a Python number is a variable, that a variable comes to need a gradient, or that the
    body writes to an outer tensor, which makes that a variable too.
    """
    leaves, structure = pytree.tree_flatten(pytree.tree_map_only(torch.Tensor, tracer.local, state))
    name, count = tracer.scope.new_name("while"), len(leaves)
    slots = [Value.of(leaf).twin(strides=None) if isinstance(leaf, torch.Tensor) else None for leaf in leaves]
    needs_grad = [_requires_grad(leaf) and torch.is_grad_enabled() for leaf in leaves]
    numbers = list(map(is_number, leaves))  # in every trip

    def enter(scope: Scope) -> tuple[list[StandIn], Any]:
        stand_ins = {k: tracer.stand_in(slot, needs_grad[k]) for k, slot in enumerate(slots) if slot}
        scope.borrowed = {id(leaves[k]): stand_ins[k] for k in range(count, len(leaves))}
        for k in range(count, len(leaves)):
            stand_ins[k].outer = leaves[k]
        seen = [marked(stand_ins[k].tensor, numbers[k]) if slots[k] else leaves[k] for k in range(count)]
        return list(stand_ins.values()), pytree.tree_unflatten(seen, structure)

    while True:
        with tracer.nested(name) as scope:
            variables, seen = enter(scope)
            returned = _leaves_like(
                structure, call(tracer, body, *seen), "the body changes the state's structure"
            )
            known = {id(leaf) for leaf in leaves[count:]}
            written = [each.outer for each in tracer.written() if id(each.outer) not in known]
            returned += [tracer.local(outer) for outer in (*leaves[count:], *written)]
        leaves += written
        assumed = [slot and slot.layout for slot in slots], needs_grad, numbers
        before = [slot or leaf for slot, leaf in zip([*slots, *[None] * len(written)], leaves, strict=True)]
        found = [
            _common_type(*pair, "from one iteration to the next")
            for pair in zip(before, returned, strict=True)
        ]
        needs_grad = [
            old or _requires_grad(new)
            for old, new in zip([*needs_grad, *map(_requires_grad, written)], returned, strict=True)
        ]
        numbers = [old and is_number(new) for old, new in zip(numbers, returned, strict=False)]
        if assumed == ([slot and slot.layout for slot in found], needs_grad, numbers):
            break
        slots = found

    with tracer.within(scope):
        results = [_as_tensor(leaf, slot) for leaf, slot in zip(returned, slots, strict=True) if slot]
        body_region = tracer.region(results)
    with tracer.nested(f"{name}.test") as test_scope:
        tested, seen = enter(test_scope)
        test_region = tracer.region([_as_predicate(tracer, call(tracer, test, *seen))])
        if tracer.written() or any(tracer.value(each.tensor) is not each.value for each in tested):
            raise Untraceable("the loop's condition writes to a tensor in place")
    initial = [_as_tensor(leaf, slot) for leaf, slot in zip(leaves, slots, strict=True) if slot]
    node = Loop(
        name,
        tuple(each.value for each in variables),
        tracer.region(initial).results,
        (test_region, body_region),
        tuple(each.value.twin() for each in variables),
    )
    with tracer.sites.calling(name):
        tensors = gradients.add_loop(tracer, node, scope, variables, initial, results)
    return _hand_back(tensors, leaves[:count], slots[:count], numbers, structure, leaves[count:])


def call(tracer: Tracer, function: Callable[..., Any], *args: Any) -> Any:
    """Run user code in the current scope."""
    with tracer.user_code():
        result = function(*args)
    return pytree.tree_map_only(torch.Tensor, tracer.local, result)


def _hand_back(
    tensors: list[torch.Tensor],
    leaves: list[Any],
    slots: list[Value | None],
    numbers: list[bool],
    structure: Any,
    written: list[Any],
) -> Any:
    """A node's outputs are the tensors among `leaves`, then the new contents of the `written` tensors."""
    remaining = iter(tensors)
    result = [marked(next(remaining), numbers[k]) if slot else leaves[k] for k, slot in enumerate(slots)]
    for outer, content in zip(written, remaining, strict=True):
        outer.copy_(content)
    return pytree.tree_unflatten(result, structure)


def _leaves_like(structure: Any, tree: Any, problem: str) -> list[Any]:
    try:
        leaves = structure.flatten_up_to(tree)  # which takes a dict's keys in any order
        if all(map(pytree.tree_is_leaf, leaves)):
            return leaves
    except (ValueError, TypeError):
        pass
    outlines = [_outline(each) for each in (structure, pytree.tree_structure(tree))]
    raise TraceError(f"{problem}: {outlines[0]} and {outlines[1]}.")


def _outline(structure: Any) -> str:
    return repr(pytree.tree_unflatten([...] * structure.num_leaves, structure)).replace("Ellipsis", "*")


def _common_type(first: Any, second: Any, where: str) -> Value | None:
    """The type of a value that is either of these, or None if both are the same Python constant."""
    pair = [Value.of(each) if isinstance(each, torch.Tensor) else each for each in (first, second)]
    values = [each for each in pair if isinstance(each, Value)]
    numbers: list[Any] = [each for each in pair if type(each) in DTYPES]
    if len(numbers) == 2 and (type(first), first) != (type(second), second):
        return Value(dtype=torch.promote_types(*(DTYPES[type(number)] for number in numbers)))
    if (
        first is not second
        and hasattr(first, "__dataclass_fields__")
        and not isinstance(first, Value | Blank)
    ):
        raise Untraceable(f"its state has a {type(first).__name__}; make that a NamedTuple or a dict")
    if not values and (first is second or (type(first) is type(second) and first == second)):
        return None
    if len(values) + len(numbers) + pair.count(Blank()) < 2:
        shown = ["a tensor" if isinstance(each, Value) else repr(each) for each in pair]
        raise TraceError(f"only tensors and numbers may differ {where}, but {shown[0]} meets {shown[1]}.")
    shapes = [each.shape if isinstance(each, Value) else () for each in pair if each != Blank()]
    if shapes[0] != shapes[-1]:
        raise Untraceable(f"a shape changes {where}: {list(shapes[0])} and {list(shapes[-1])}")
    dtypes = [each.dtype for each in values]
    dtypes += [torch.result_type(torch.empty(0, dtype=dtypes[0]), number) for number in numbers]
    if dtypes[0] != dtypes[-1]:
        raise Untraceable(f"a dtype changes {where}: {dtypes[0]} and {dtypes[-1]}")
    devices = {each.device for each in values if each.shape or each.device.type != "cpu"}  # as in torch
    if len(devices) > 1:
        raise Untraceable(f"a tensor's device changes {where}")
    return Value(shapes[0], dtypes[0], next(iter(devices), torch.device("cpu")))


def _as_tensor(leaf: Any, slot: Value) -> torch.Tensor:
    if isinstance(leaf, torch.Tensor):
        return leaf.to(slot.device)
    return torch.full(slot.shape, 0 if leaf == Blank() else leaf, dtype=slot.dtype, device=slot.device)


def _as_predicate(tracer: Tracer, predicate: Any) -> torch.Tensor:
    if not isinstance(predicate, torch.Tensor):
        return torch.full((), bool(predicate))
    if predicate.numel() != 1:
        raise TraceError(f"a condition must have one element, not shape {list(predicate.shape)}. Try .any().")
    predicate = tracer.local(predicate)
    return (predicate.reshape(()) if predicate.ndim else predicate).bool()


def _requires_grad(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.requires_grad
