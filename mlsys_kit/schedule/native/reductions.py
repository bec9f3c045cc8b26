"""ATen's products, reductions and normalisations. Results are reshaped afterwards, so `keepdim` is free."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from mlsys_kit.schedule.native import costs, ir
from mlsys_kit.schedule.native.ir import Expr, View, apply, where
from mlsys_kit.schedule.native.movement import aten, checked_index, looked_up, viewed
from mlsys_kit.schedule.native.pointwise import RULES as POINTWISE
from mlsys_kit.schedule.native.writer import Type, Writer

Dims = int | Sequence[int] | None


def _axes(x: View, dim: Dims) -> list[int]:
    """All of them, if none is named."""
    dims = [dim] if isinstance(dim, int) else dim or range(len(x.shape))
    return [axis % len(x.shape) for axis in dims if x.shape]


def _count(x: View, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _as(w: Writer, x: View, dtype: torch.dtype) -> View:
    return x if x.dtype == dtype else w.compute(x.to(dtype))


def _product(
    w: Writer, out: Type, a: View, b: View, start: View | None = None, beta: Any = 1, alpha: Any = 1
) -> View:
    """`a` is [..., m, k] and `b` is [..., k, n]. The loops are [..., m, n, k]."""
    # Few long rows make good dot products as they are, and would not repay a pass over a large weight.
    as_dots = a.shape[-2] <= costs.THIN_ROWS and b.shape[-2] >= 256 and b.strides[-2] == 1
    if b.shape[-1] > 1 and b.strides[-1] != 1 and not as_dots:
        b = w.dense_ahead(b)  # such as a weight, transposed once for all trips
    terms = viewed(aten.unsqueeze, a, -2) * viewed(aten.unsqueeze, viewed(aten.transpose, b, -1, -2), -3)
    added: Expr | None = None if start is None or beta == 0 else viewed(aten.unsqueeze, start, -1)
    added = added * beta if added and beta != 1 else added
    if alpha == 1:
        return w.reduce("sum", terms, [len(a.shape)], added)
    scaled = w.reduce("sum", terms, [len(a.shape)]) * alpha
    return w.compute(scaled + added if added else scaled)


def _column(x: View) -> View:
    return viewed(aten.unsqueeze, x, -1)


def _sum(w: Writer, out: Type, x: View, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> View:
    return w.reduce("sum", _as(w, x, out.dtype), _axes(x, dim))


def _mean(w: Writer, out: Type, x: View, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> View:
    return w.compute(_sum(w, out, x, dim) / _count(x, _axes(x, dim)))


def _var(
    w: Writer, out: Type, x: View, dim: Dims = None, *, correction: Any = None, keepdim: bool = False
) -> View:
    axes, apart = _axes(x, dim), x - _mean(w, out, x, dim)
    degrees = max(_count(x, axes) - (1 if correction is None else correction), 0)
    return w.compute(w.reduce("sum", apply("square", apart), axes) / degrees)


def _extreme(kind: str) -> Callable[..., View]:
    return lambda w, out, x, dim=None, keepdim=False: w.reduce(kind, _as(w, x, out.dtype), _axes(x, dim))


def _with_position(w: Writer, kind: str, x: View, dim: int | None) -> list[View]:
    """The first of equal extremes, or the first NaN."""
    axes = _axes(x, dim)
    best = w.reduce(kind, x, axes)
    numbers = ir.POSITIONS.view(x.shape) if dim is None or not axes else ir.positions(x.shape, axes[0])
    first = w.reduce("min", where(x.eq(best) | x.ne(x), numbers, x.size), axes)
    return [best, w.compute(first.to(torch.int64))]


def _max_or_min(kind: str, pairwise: str) -> Callable[..., Any]:
    def rule(w: Writer, out: Type, x: View, dim: Any = None, keepdim: bool = False) -> Any:
        if isinstance(dim, View):
            return POINTWISE[pairwise](w, out, x, dim)
        return w.reduce(kind, x, _axes(x, dim)) if dim is None else _with_position(w, kind, x, dim)

    return rule


def _any_or_all(kind: str) -> Callable[..., View]:
    def rule(w: Writer, out: Type, x: View, dim: Dims = None, keepdim: bool = False) -> View:
        return w.reduce(kind, x.to(torch.bool), [] if dim in ([], ()) else _axes(x, dim))

    return rule


def _norm(
    w: Writer, out: Type, x: View, ord: float = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> View:
    x = _as(w, x, out.dtype)
    if ord == 2 and _count(x, _axes(x, dim)) > 1:
        return w.compute(apply("sqrt", w.reduce("sum", x * x, _axes(x, dim))))
    if ord not in (1, 2, math.inf):
        raise NotImplementedError(f"a norm of order {ord}")
    return w.reduce("sum" if ord == 1 else "max", apply("abs", x), _axes(x, dim))


def _exponentials(w: Writer, x: View, top: Expr, axes: Sequence[int]) -> tuple[View, View]:
    powers = w.compute(apply("exp", x - top))
    return powers, w.reduce("sum", powers, axes)


def _softmax(w: Writer, out: Type, x: View, dim: int, _half_to_float: bool) -> View:
    powers, total = _exponentials(w, x, w.reduce("max", x, _axes(x, dim)), _axes(x, dim))
    return w.compute(powers * w.compute(1 / total))


def _log_softmax(w: Writer, out: Type, x: View, dim: int, _half_to_float: bool) -> View:
    top = w.reduce("max", x, _axes(x, dim))
    return w.compute(x - top - w.compute(apply("log", _exponentials(w, x, top, _axes(x, dim))[1])))


def _logsumexp(w: Writer, out: Type, x: View, dim: Dims, keepdim: bool = False) -> View:
    x = _as(w, x, out.dtype)
    top = w.reduce("max", x, _axes(x, dim))
    top = w.compute(where(apply("abs", top).eq(math.inf), 0, top))
    return w.compute(apply("log", _exponentials(w, x, top, _axes(x, dim))[1]) + top)


def _softmax_backward(w: Writer, out: Type, g: View, y: View, dim: int, _dtype: Any) -> View:
    return w.compute(y * (g - w.reduce("sum", g * y, _axes(y, dim))))


def _log_softmax_backward(w: Writer, out: Type, g: View, y: View, dim: int, _dtype: Any) -> View:
    return w.compute(g - apply("exp", y) * w.reduce("sum", g, _axes(y, dim)))


def _layer_norm(
    w: Writer, out: Type, x: View, shape: Sequence[int], weight: Any, bias: Any, eps: float
) -> list[View]:
    dims = range(-len(shape), 0)
    mean = _mean(w, out, x, dims)
    scale = w.compute(apply("rsqrt", _var(w, out, x, dims, correction=0) + eps))
    y = (x - mean) * scale
    y = y * weight if weight else y
    return [w.compute(y + bias if bias else y), mean, scale]


def _layer_norm_backward(
    w: Writer,
    out: Type,
    g: View,
    x: View,
    shape: Sequence[int],
    mean: View,
    scale: View,
    weight: Any,
    _bias: Any,
    wanted: Any,
) -> list[View | None]:
    rank = len(x.shape)
    rows, inner = range(rank - len(shape)), range(rank - len(shape), rank)
    normal, passed = w.compute((x - mean) * scale), w.compute(g * weight) if weight else g
    shift, tilt = w.reduce("sum", passed, inner), w.reduce("sum", passed * normal, inner)
    return [
        w.compute(scale * (passed - (shift + normal * tilt) / math.prod(shape))) if wanted[0] else None,
        w.reduce("sum", g * normal, rows) if wanted[1] else None,
        w.reduce("sum", g, rows) if wanted[2] else None,
    ]


def _mse_loss(w: Writer, out: Type, x: View, target: View, reduction: int = 1) -> View:
    """Torch numbers its reductions none, mean and sum."""
    apart = x.to(out.dtype) - target.to(out.dtype)
    squares = w.compute(apart * apart)
    return (_mean if reduction == 1 else _sum)(w, out, squares) if reduction else squares


def _mse_loss_backward(w: Writer, out: Type, g: View, x: View, target: View, reduction: int) -> View:
    factor = 2 / x.size if reduction == 1 else 2
    return w.compute((x.to(out.dtype) - target.to(out.dtype)) * factor * g, out.shape)


def _classes(w: Writer, x: View, target: View, weight: View | None, ignored: int) -> tuple[View, View]:
    """Each row's class as a checked index, and its weight, which is 0 if the class is the ignored one."""
    if len(x.shape) != 2:
        raise NotImplementedError("nll_loss without a batch")
    index = checked_index(
        w, w.compute(where(target.eq(ignored), 0, target)), x.shape[1], 1, False, IndexError
    )
    share = looked_up(weight, index.shape, [None], {0: index}) if weight else ir.typed(1, x.dtype)
    return index, w.compute(where(target.eq(ignored), 0, share))


def _nll_loss(
    w: Writer, out: Type, x: View, target: View, weight: Any, reduction: int, ignored: int
) -> list[View]:
    index, shares = _classes(w, x, target, weight, ignored)
    losses = w.compute(where(target.eq(ignored), 0, -looked_up(x, index.shape, [0], {1: index}) * shares))
    if not reduction:
        return [losses, w.compute(ir.typed(0, out.dtype))]
    loss, total = w.reduce("sum", losses, [0]), w.reduce("sum", shares, [0])
    return [w.compute(loss / total) if reduction == 1 else loss, total]


def _nll_loss_backward(
    w: Writer,
    out: Type,
    g: View,
    x: View,
    target: View,
    weight: Any,
    reduction: int,
    ignored: int,
    total: View,
) -> View:
    index, shares = _classes(w, x, target, weight, ignored)
    slopes = w.compute(where(target.eq(ignored), 0, -shares * (g / total if reduction == 1 else g)))
    chosen = ir.positions(x.shape, 1).eq(_column(index))
    return w.compute(where(chosen, _column(slopes), 0))


def _cumsum(w: Writer, out: Type, x: View, dim: int, dtype: Any = None) -> View:
    """In log n steps, each of which adds the sums from twice as far back."""
    sums = _as(
        w, _as(w, x, out.dtype), torch.float64 if out.dtype.is_floating_point else out.dtype
    )  # as torch
    for axis in _axes(x, dim):
        for step in (2**k for k in range((x.shape[axis] - 1).bit_length())):
            rest, earlier, sums = x.shape[axis] - step, sums, w.declare(x.shape, sums.dtype)
            w.assign(sums.narrow(axis, 0, step), earlier.narrow(axis, 0, step))
            w.assign(
                sums.narrow(axis, step, rest),
                earlier.narrow(axis, step, rest) + earlier.narrow(axis, 0, rest),
            )
    return _as(w, sums, out.dtype)


RULES: dict[str, Callable[..., Any]] = {
    "mm": _product,
    "bmm": _product,
    "addmm": lambda w, out, start, a, b, **scales: _product(w, out, a, b, start, **scales),
    "baddbmm": lambda w, out, start, a, b, **scales: _product(w, out, a, b, start, **scales),
    "mv": lambda w, out, a, x: _product(w, out, a, _column(x)),
    "addmv": lambda w, out, start, a, x, **scales: _product(w, out, a, _column(x), _column(start), **scales),
    "dot": lambda w, out, a, b: _product(w, out, viewed(aten.unsqueeze, a, 0), _column(b)),
    "sum": _sum,
    "mean": _mean,
    "var": _var,
    "std": lambda w, *args, **kwargs: w.compute(apply("sqrt", _var(w, *args, **kwargs))),
    "amax": _extreme("max"),
    "amin": _extreme("min"),
    "max": _max_or_min("max", "maximum"),
    "min": _max_or_min("min", "minimum"),
    "argmax": lambda w, out, x, dim=None, keepdim=False: _with_position(w, "max", x, dim)[1],
    "argmin": lambda w, out, x, dim=None, keepdim=False: _with_position(w, "min", x, dim)[1],
    "any": _any_or_all("max"),
    "all": _any_or_all("min"),
    "linalg_vector_norm": _norm,
    "logsumexp": _logsumexp,
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
    "_softmax_backward_data": _softmax_backward,
    "_log_softmax_backward_data": _log_softmax_backward,
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "nll_loss_forward": _nll_loss,
    "nll_loss_backward": _nll_loss_backward,
    "cumsum": _cumsum,
    "mse_loss": _mse_loss,
    "mse_loss_backward": _mse_loss_backward,
}
