"""ATen's ops that only move elements: views, fills, joins and indexing."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from mlsys_kit.schedule.native import ir
from mlsys_kit.schedule.native.ir import View, where
from mlsys_kit.schedule.native.writer import Type, Writer

aten = torch.ops.aten
VIEWS = ["t", "transpose", "permute", "expand", "squeeze", "unsqueeze", "select", "slice", "diagonal"]
VIEWS += ["split", "split_with_sizes", "unbind", "alias", "detach"]
_ZEROS = ["zeros_like", "empty", "empty_like", "new_empty", "new_empty_strided", "_efficientzerotensor"]
MAX_ROW_READ_AT_ONCE = 16  # elements


def viewed(op: Callable[..., Any], x: View, *args: Any, **kwargs: Any) -> Any:
    """Torch works out the strides, on a tensor without data."""
    result = op(torch.empty_strided(x.shape, x.strides, device="meta"), *args, **kwargs)

    def view(like: Any) -> View:
        return View(x.buffer, tuple(like.shape), like.stride(), x.offset + like.storage_offset(), x.lookups)

    return view(result) if isinstance(result, torch.Tensor) else list(map(view, result))


def _view(op: Any) -> Callable[..., Any]:
    return lambda w, out, *args, **kwargs: viewed(op, *args, **kwargs)


def reshape(w: Writer, x: View, shape: Sequence[int]) -> View:
    try:
        return viewed(torch.Tensor.view, x, list(shape))
    except (RuntimeError, ValueError):
        return viewed(torch.Tensor.view, w.compute(x), list(shape))


def _filled(w: Writer, out: Type, value: Any) -> View:
    """One element, broadcast."""
    return w.compute(ir.typed(value, out.dtype), ()).broadcast(out.shape)


def _converted(w: Writer, out: Type, x: View) -> View:
    return (x if x.dtype == out.dtype else w.compute(x.to(out.dtype))).broadcast(out.shape)


def _arange(w: Writer, out: Type, *bounds: Any, **_: Any) -> View:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    if not out.dtype.is_floating_point and not all(isinstance(bound, int) for bound in bounds):
        raise NotImplementedError("a range of integers between floats")
    wide = torch.float64 if out.dtype.is_floating_point else torch.int64
    return w.compute((ir.positions(out.shape, 0).to(wide) * step + start).to(out.dtype))


def _above_diagonal(shape: Sequence[int]) -> ir.Expr:
    return ir.positions(shape, len(shape) - 1) - ir.positions(shape, len(shape) - 2)


def _cat(w: Writer, out: Type, pieces: Sequence[View], dim: int = 0) -> View:
    result, start, dim = w.declare(out.shape, out.dtype), 0, dim % len(out.shape)
    for piece in pieces:
        w.assign(result.narrow(dim, start, piece.shape[dim]), piece)
        start += piece.shape[dim]
    return result


def _stack(w: Writer, out: Type, pieces: Sequence[View], dim: int = 0) -> View:
    return _cat(w, out, [viewed(aten.unsqueeze, piece, dim) for piece in pieces], dim)


def _flip(w: Writer, out: Type, x: View, dims: Sequence[int]) -> View:
    flipped = {dim % len(x.shape) for dim in dims if x.shape}
    strides = tuple(-stride if axis in flipped else stride for axis, stride in enumerate(x.strides))
    last = sum((x.shape[axis] - 1) * x.strides[axis] for axis in flipped)
    return w.compute(replace(x, strides=strides, offset=x.offset + last))


def _roll(w: Writer, out: Type, x: View, shifts: Sequence[int], dims: Sequence[int] = ()) -> View:
    if not dims:
        raise NotImplementedError("roll without dims")
    for shift, dim in zip(shifts, (dim % len(x.shape) for dim in dims), strict=True):
        if moved := shift % x.shape[dim]:
            kept = x.shape[dim] - moved
            x = _cat(w, out, [x.narrow(dim, kept, moved), x.narrow(dim, 0, kept)], dim)
    return x


def _pad(w: Writer, out: Type, x: View, pad: Sequence[int], value: Any = 0) -> View:
    inside = result = w.compute(_filled(w, out, value))
    for axis, before, after in zip(reversed(range(len(x.shape))), pad[::2], pad[1::2], strict=False):
        length = x.shape[axis] + min(before, 0) + min(after, 0)
        x, inside = x.narrow(axis, max(-before, 0), length), inside.narrow(axis, max(before, 0), length)
    return _assigned(w, result, inside, x)


def _assigned(w: Writer, whole: View, part: View, value: Any, combine: str | None = None) -> View:
    if min(part.shape, default=1) < 1:
        raise NotImplementedError("an empty tensor")
    w.assign(part, value, combine)
    return whole


def _scatter_into(op: Any) -> Callable[..., View]:
    """A copy of x, in which the view `op(x, ...)` holds the source."""

    def rule(w: Writer, out: Type, x: View, source: View, *args: Any, **kwargs: Any) -> View:
        source, result = w.compute(source), w.compute(x)  # in this order, so that x may become the result
        return _assigned(w, result, viewed(op, result, *args, **kwargs), source)

    return rule


def _gradient_of(op: Any) -> Callable[..., View]:
    return lambda w, out, g, _sizes, *args: _scatter_into(op)(w, out, _filled(w, out, 0), g, *args)


def checked_index(w: Writer, index: View, size: int, dim: int, wraps: bool, error: type[Exception]) -> View:
    """As an int64 from 0 to size. If it `wraps`, a negative one counts from the end."""
    if index.dtype not in (torch.int32, torch.int64):
        raise NotImplementedError(f"an index of {index.dtype}")
    given = index.to(torch.int64)
    message = f"index {{value}} is out of range for dimension {dim} with size {size}"
    holds = (given >= (-size if wraps else 0)) & (given < size)
    return w.checked(where(given < 0, given + size, given) if wraps else given, holds, error, message, given)


def looked_up(x: View, shape: Sequence[int], axes: Sequence[int | None], indices: dict[int, View]) -> View:
    """`x.arranged(shape, axes)`, where the other axes of x are read at checked indices that broadcast."""
    view = x.arranged(shape, axes)
    lookups = [
        (index.broadcast(shape) if index.shape else index, x.strides[k]) for k, index in indices.items()
    ]
    return replace(view, lookups=(*view.lookups, *lookups))


def _indexed(
    w: Writer,
    x: View,
    indices: Sequence[View | None],
    wraps: bool = True,
    error: type[Exception] = IndexError,
) -> View:
    """`x[*indices]`, where None stands for a colon."""
    given = {
        k: checked_index(w, index, x.shape[k], k, wraps, error) for k, index in enumerate(indices) if index
    }
    picked = torch.broadcast_shapes(*(index.shape for index in given.values()))
    others: list[int | None] = [axis for axis in range(len(x.shape)) if axis not in given]
    at = min(given) if max(given) - min(given) < len(given) else 0  # as in NumPy, parted indices go first
    axes = [*others[:at], *[None] * len(picked), *others[at:]]
    shape = [x.shape[axis] for axis in others]  # type: ignore[index]
    trailing = [None] * len(others[at:])
    for k, index in given.items():
        if index.shape:
            given[k] = index.arranged(
                [*index.shape, *[1] * len(trailing)], [*range(len(index.shape)), *trailing]
            )
    return looked_up(x, [*shape[:at], *picked, *shape[at:]], axes, given)


def _along(x: View, dim: int, index: View) -> list[View | None]:
    if not x.shape:
        raise NotImplementedError("an index into a scalar")
    return [*[None] * (dim % len(x.shape)), index]


def take(w: Writer, x: View, dim: int, index: View) -> View:
    """`x.select(dim, index)`. A small row is read at once, so that x is free to change in place."""
    row = _indexed(w, x, _along(x, dim, index))
    return w.compute(row) if row.size <= MAX_ROW_READ_AT_ONCE else row


def _index_put(
    w: Writer,
    out: Type | None,
    x: View,
    indices: Sequence[View | None],
    values: View,
    accumulate: bool = False,
    **how: Any,
) -> View:
    mask = indices[0]
    masks = mask and mask.dtype == torch.bool and mask.shape == x.shape[: len(mask.shape)]
    if mask and masks and len(indices) == values.size == 1:  # x[mask] = number
        mask, value = (
            reshape(w, mask, [*mask.shape, *[1] * (len(x.shape) - len(mask.shape))]),
            reshape(w, values, ()),
        )
        return w.compute(where(mask, x + value if accumulate else value, x), x.shape)
    values, result = w.compute(values), w.compute(x)
    return _assigned(w, result, _indexed(w, result, indices, **how), values, "add" if accumulate else None)


def put(w: Writer, x: View, dim: int, index: View, row: View, accumulate: bool) -> View:
    """A copy of x, with `row` assigned or added to `x.select(dim, index)`."""
    return _index_put(w, None, x, _along(x, dim, index), row, accumulate)


def _index_select(w: Writer, out: Type, x: View, dim: int, index: View) -> View:
    return reshape(w, w.compute(_indexed(w, x, _along(x, dim, index), wraps=False)), out.shape)


def _index_add(w: Writer, out: Type, x: View, dim: int, index: View, source: View, alpha: Any = 1) -> View:
    source = source if alpha == 1 else w.compute(source * alpha)
    indices = _along(x, dim, reshape(w, index, [index.size]))
    return _index_put(w, out, x, indices, source, accumulate=True, wraps=False)


def _index_copy(w: Writer, out: Type, x: View, dim: int, index: View, source: View) -> View:
    return _index_put(w, out, x, _along(x, dim, reshape(w, index, [index.size])), source, wraps=False)


def _embedding_backward(
    w: Writer, out: Type, g: View, index: View, _rows: int, padding: int, scaled: bool
) -> View:
    if scaled:
        raise NotImplementedError("an embedding with scale_grad_by_freq")
    if padding >= 0:
        g = w.compute(where(viewed(aten.unsqueeze, index, -1).eq(padding), 0, g))
    return _index_put(w, out, _filled(w, out, 0), [index], g, accumulate=True, wraps=False)


def _gathered(w: Writer, x: View, dim: int, index: View) -> View:
    dim = len(_along(x, dim, index)) - 1
    if len(index.shape) != len(x.shape) or any(index.shape[k] > n for k, n in enumerate(x.shape) if k != dim):
        raise NotImplementedError("an index that does not fit its tensor")
    axes = [None if axis == dim else axis for axis in range(len(x.shape))]
    return looked_up(
        x, index.shape, axes, {dim: checked_index(w, index, x.shape[dim], dim, False, RuntimeError)}
    )


def _scatter(
    w: Writer, out: Type, x: View, dim: int, index: View, source: Any, combine: str | None = None
) -> View:
    if isinstance(source, View):
        if len(source.shape) != len(index.shape) or any(map(int.__lt__, source.shape, index.shape)):
            raise NotImplementedError("an index that does not fit its tensor")
        source = w.compute(replace(source, shape=index.shape))
    result = w.compute(x)
    return _assigned(w, result, _gathered(w, result, dim, index), source, combine)


def _repeat(w: Writer, out: Type, x: View, repeats: Sequence[int]) -> View:
    x = reshape(w, x, [*[1] * (len(repeats) - len(x.shape)), *x.shape])
    shape = [extent for pair in zip(repeats, x.shape, strict=True) for extent in pair]
    return reshape(w, x.arranged(shape, [k for axis in range(len(repeats)) for k in (None, axis)]), out.shape)


RULES: dict[str, Callable[..., Any]] = {
    **{name: _view(getattr(aten, name)) for name in VIEWS},
    "reshape": lambda w, out, x, _shape: reshape(w, x, out.shape),
    "clone": lambda w, out, x, **_: x,
    "_to_copy": lambda w, out, x, **_: _converted(w, out, x),
    "copy": lambda w, out, _x, source, _non_blocking=False: _converted(w, out, source),
    "full": lambda w, out, _shape, value, **_: _filled(w, out, value),
    "fill": lambda w, out, _x, value: _filled(w, out, value),
    **dict.fromkeys(_ZEROS, lambda w, out, *_, **__: _filled(w, out, 0)),
    "ones_like": lambda w, out, _x, **_: _filled(w, out, 1),
    "full_like": lambda w, out, _x, value, **_: _filled(w, out, value),
    "arange": _arange,
    "eye": lambda w, out, *_, **__: w.compute(_above_diagonal(out.shape).eq(0).to(out.dtype)),
    "tril": lambda w, out, x, diagonal=0: w.compute(where(_above_diagonal(x.shape) <= diagonal, x, 0)),
    "triu": lambda w, out, x, diagonal=0: w.compute(where(_above_diagonal(x.shape) >= diagonal, x, 0)),
    "cat": _cat,
    "stack": _stack,
    "flip": _flip,
    "roll": _roll,
    "repeat": _repeat,
    "constant_pad_nd": _pad,
    **{f"{name}_scatter": _scatter_into(getattr(aten, name)) for name in ("select", "slice", "diagonal")},
    **{f"{name}_backward": _gradient_of(getattr(aten, name)) for name in ("select", "slice", "diagonal")},
    "index": lambda w, out, x, indices: w.compute(_indexed(w, x, indices)),
    "index_put": _index_put,
    "index_select": _index_select,
    "index_add": _index_add,
    "index_copy": _index_copy,
    "embedding": lambda w, out, table, index, *_: _index_select(w, out, table, 0, index),
    "embedding_dense_backward": _embedding_backward,
    "gather": lambda w, out, x, dim, index, sparse_grad=False: w.compute(_gathered(w, x, dim, index)),
    "scatter": _scatter,
    "scatter_add": functools.partial(_scatter, combine="add"),
}
