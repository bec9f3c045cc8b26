"""The control-flow operators. Outside `cf.function` each runs as the plain Python that defines it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from mlsys_kit.controlflow.errors import TraceError
from mlsys_kit.controlflow.tensor_array import add_row, zero_rows
from mlsys_kit.controlflow.torch_internals import pytree
from mlsys_kit.controlflow.trace_control import call, trace_cond, trace_while
from mlsys_kit.controlflow.tracer import active


def cond(
    pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Sequence[Any] = ()
) -> Any:
    """
    ```
    return true_fn(*operands) if pred else false_fn(*operands)
    ```
    """
    _check_sequence(operands, "operands")
    tracer = active.get()
    if tracer and isinstance(pred, torch.Tensor):
        with tracer.user_code(False):
            return trace_cond(tracer, pred, (true_fn, false_fn), operands)
    return true_fn(*operands) if pred else false_fn(*operands)


def while_loop(
    cond_fn: Callable[..., Any], body_fn: Callable[..., Any], carried_inputs: Sequence[Any]
) -> tuple[Any, ...]:
    """
    ```
    state = a copy of carried_inputs
    while cond_fn(*state):
        state = body_fn(*state)
    return state
    ```
    """
    _check_sequence(carried_inputs, "carried_inputs")

    def body(*state: Any) -> tuple[Any, ...]:
        result = body_fn(*state)
        result = tuple(result) if isinstance(result, tuple | list) else (result,)
        if len(result) != len(state):
            raise TraceError(f"the loop carries {len(state)} value(s), but its body returns {len(result)}.")
        return result

    if tracer := active.get():
        with tracer.user_code(False):
            return trace_while(tracer, cond_fn, body, tuple(carried_inputs))
    state = _copy(tuple(carried_inputs))
    while cond_fn(*state):
        state = body(*state)
    return state


def scan(step: Callable[[Any, Any], tuple[Any, Any]], init: Any, xs: Any, *, reverse: bool = False) -> Any:
    """
    ```
    carry = a copy of init
    for i in range(len(xs)):    # backwards if reverse
        carry, ys[i] = step(carry, xs[i])
    return carry, ys
    ```
    `xs` and `ys` are pytrees of tensors, indexed along their first dimension. `ys` may be None.
    """
    length = _length(xs)

    def advance(carry: Any, i: Any) -> tuple[Any, Any]:
        result = step(carry, pytree.tree_map(lambda x: x[i], xs))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TraceError("a scan's step must return a pair, (carry, y).")
        if not all(y is None or isinstance(y, torch.Tensor) for y in pytree.tree_leaves(result[1])):
            raise TraceError("each y of a scan, and each result of map_fn, must be made of tensors.")
        return result[0], result[1]

    if length == 0:
        raise ValueError("xs is empty, so the shape of the results is unknown")
    tracer = active.get()
    if tracer is None:
        carry, rows = _copy(init), [None] * length
        for i in reversed(range(length)) if reverse else range(length):
            carry, y = advance(carry, i)
            rows[i] = _copy(y)  # the next step may write to it
        return carry, pytree.tree_map(lambda *ys: None if ys[0] is None else torch.stack(ys), *rows)

    def body(i: torch.Tensor, carry: Any, ys: Any) -> tuple[Any, ...]:
        carry, y = advance(carry, i)
        ys = pytree.tree_map(lambda rows, row: None if row is None else add_row(rows, i, row), ys, y)
        return i + (-1 if reverse else 1), carry, ys

    with tracer.user_code(False):
        with tracer.nested():  # a rehearsal, to learn the shapes of ys
            _, y = call(tracer, lambda: advance(_copy(init), 0))
        ys = pytree.tree_map_only(torch.Tensor, lambda row: zero_rows(length, row), y)
    first = torch.full((), length - 1 if reverse else 0)
    return while_loop(lambda i, *_: i >= 0 if reverse else i < length, body, (first, init, ys))[1:]


def map_fn(fn: Callable[[Any], Any], xs: Any) -> Any:
    """
    ```
    return torch.stack([fn(x) for x in xs])
    ```
    """
    return scan(lambda _, x: (None, fn(x)), None, xs)[1]


def foldl(fn: Callable[[Any, Any], Any], init: Any, xs: Any) -> Any:
    """
    ```
    for x in xs:
        init = fn(init, x)
    return init
    ```
    """
    return _fold(fn, init, xs, reverse=False)


def foldr(fn: Callable[[Any, Any], Any], init: Any, xs: Any) -> Any:
    """
    ```
    for x in reversed(xs):
        init = fn(init, x)
    return init
    ```
    """
    return _fold(fn, init, xs, reverse=True)


def _fold(fn: Callable[[Any, Any], Any], init: Any, xs: Any, *, reverse: bool) -> Any:
    if _length(xs) == 0:
        return _copy(init)
    return scan(lambda total, x: (fn(total, x), None), init, xs, reverse=reverse)[0]


def _length(xs: Any) -> int:
    leaves = pytree.tree_leaves(xs)
    if not leaves or not all(isinstance(x, torch.Tensor) and x.ndim for x in leaves):
        raise TraceError("xs must be a tensor with at least one dimension, or a pytree of them.")
    lengths = sorted({x.shape[0] for x in leaves})
    if len(lengths) > 1:
        raise TraceError(f"the tensors in xs have different lengths: {lengths}.")
    return lengths[0]


def _copy(tree: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, torch.clone, tree)


def _check_sequence(values: Any, name: str) -> None:
    if not isinstance(values, tuple | list):
        raise TraceError(f"{name} must be a tuple, such as (x,), not a {type(values).__name__}.")
