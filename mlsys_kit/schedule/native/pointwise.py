"""ATen's element-wise ops, as functions of operands that have been promoted to one type."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from mlsys_kit.schedule.native import ir
from mlsys_kit.schedule.native.ir import Constant, Expr, View, apply, where
from mlsys_kit.schedule.native.writer import Type, Writer

_GELU_SCALE, _GELU_CUBE = math.sqrt(2 / math.pi), 0.044715


def _plain(function: str) -> Callable[..., Expr]:
    return lambda *operands: apply(function, *operands)


def _rounding(function: str) -> Callable[..., Expr]:
    return lambda x: apply(function, x) if x.dtype.is_floating_point else x


def _times(x: Expr, factor: Any) -> Expr:
    return x if (factor.value if isinstance(factor, Constant) else factor) == 1 else x * factor


def absolute(x: Expr) -> Expr:
    return apply("abs", x) if x.dtype.is_floating_point else apply("maximum", x, -x)


def _sign(x: Expr) -> Expr:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _clamp(x: Expr, min: Any = None, max: Any = None) -> Expr:
    x = x if min is None else apply("maximum", x, min)
    return x if max is None else apply("minimum", x, max)


def _log1p(x: Expr) -> Expr:
    """The rounding of 1 + x is undone by the factor beside the logarithm."""
    near = x + 1
    return where(near.eq(1) | x.eq(math.inf), x, apply("log", near) * (x / (near - 1)))


def _expm1(x: Expr) -> Expr:
    return apply("tanh", x * 0.5) * (apply("exp", x) + 1)


def _pow(x: Expr, exponent: Expr) -> Expr:
    """Torch has the same special cases."""
    known = exponent.value if isinstance(exponent, Constant) else None
    cases: dict[Any, Expr] = {0: ir.typed(1, x.dtype), 1: x, 2: x * x, 3: x * x * x}
    if x.dtype.is_floating_point:
        cases |= {0.5: apply("sqrt", x), -0.5: apply("rsqrt", x), -1: 1 / x, -2: 1 / (x * x)}
    elif known not in cases:
        raise NotImplementedError("this power of integers")
    if x.dtype == torch.float32 and known not in cases and known and math.isfinite(known) and known % 1:
        # In vectors, where the C library would take a lane at a time. Double precision absorbs the error.
        base = where(x.eq(-math.inf), math.inf, x).to(torch.float64)
        return apply("exp", apply("log", base) * exponent.to(torch.float64)).to(x.dtype)
    return cases.get(known) or apply("pow", x, exponent)


def _fmod(a: Expr, b: Expr) -> Expr:
    # The processor traps on the least integer divided by -1.
    return apply("fmod", a, b if a.dtype.is_floating_point else where(b.eq(-1), 1, b))


def _rounds_up(rest: Expr, b: Expr) -> Expr:
    """Whether a division that rounds toward zero, and leaves this rest, is one above the floor."""
    return rest.ne(0) & ((rest < 0) ^ (b < 0))


def _remainder(a: Expr, b: Expr) -> Expr:
    rest = _fmod(a, b)
    return where(_rounds_up(rest, b), rest + b, rest)


def _divide(a: Expr, b: Expr, rounding_mode: str | None = None) -> Expr:
    if not a.dtype.is_floating_point:
        quotient = where(b.eq(-1), -a, a / where(b.eq(-1), 1, b))
        return quotient - _rounds_up(_fmod(a, b), b).to(a.dtype) if rounding_mode == "floor" else quotient
    if rounding_mode != "floor":
        return apply("trunc", a / b) if rounding_mode else a / b
    rest = _fmod(a, b)  # which is exact, so that 1 // 0.1 is 9 as in Python
    quotient = (a - rest) / b - _rounds_up(rest, b).to(a.dtype)
    floor = apply("floor", quotient)
    floor = where(
        quotient.eq(0), apply("copysign", 0, a / b), where(quotient - floor > 0.5, floor + 1, floor)
    )
    return where(b.eq(0), a / b, floor)


def _lerp(a: Expr, b: Expr, weight: Expr) -> Expr:
    return where(absolute(weight) < 0.5, a + weight * (b - a), b - (b - a) * (1 - weight))


def _softplus(x: Expr, beta: Any = 1, threshold: Any = 20) -> Expr:
    return where(x * beta > threshold, x, _log1p(apply("exp", x * beta)) / beta)


def _elu(x: Expr, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Expr:
    return where(x < 0, _expm1(x * input_scale) * alpha, x) * scale


def _elu_backward(g: Expr, alpha: Expr, scale: Expr, input_scale: Expr, is_result: Constant, x: Expr) -> Expr:
    below = x + alpha * scale if is_result.value else alpha * scale * apply("exp", x * input_scale)
    return g * where(x > 0, scale, below * input_scale)


def _silu_backward(g: Expr, x: Expr) -> Expr:
    share = apply("sigmoid", x)
    return g * share * (1 + x * (1 - share))


@functools.cache
def _erfcx_coefficients(degree: int) -> list[float]:
    """Of e^(z^2) erfc(z) (z + 3), which is smooth in (z - 3) / (z + 3) for all z from 0 to infinity."""

    def exact(u: Any) -> Any:
        z = torch.from_numpy(3 * (1 + u) / (1 - u))
        return (torch.special.erfcx(z) * (z + 3)).numpy()

    return np.polynomial.chebyshev.cheb2poly(np.polynomial.chebyshev.chebinterpolate(exact, degree)).tolist()


def _gelu_gate(x: Expr, approximate: str) -> tuple[Expr, Expr]:
    """The normal distribution function, or its usual approximation, and the slope of that."""
    if approximate == "tanh":
        t = apply("tanh", _GELU_SCALE * (x + _GELU_CUBE * x * x * x))
        return 0.5 * (1 + t), 0.5 * (1 - t * t) * _GELU_SCALE * (1 + 3 * _GELU_CUBE * x * x)
    inverse, bell = 1 / (absolute(x) * math.sqrt(0.5) + 3), apply("exp", -0.5 * x * x)
    u, total = 1 - 6 * inverse, ir.typed(0, x.dtype)
    for coefficient in reversed(_erfcx_coefficients(11 if x.dtype == torch.float32 else 23)):
        total = apply("fma", total, u, coefficient)
    tail = 0.5 * bell * total * inverse
    return where(x > 0, 1 - tail, tail), bell * (_GELU_SCALE / 2)


def _gelu_backward(g: Expr, x: Expr, approximate: str = "none") -> Expr:
    gate, slope = _gelu_gate(x, approximate)
    return g * (gate + x * slope)


# Operands are promoted to the type of the result.
_ARITHMETIC: dict[str, Callable[..., Expr]] = {
    **{name: _plain(name) for name in ("mul", "neg", "maximum", "minimum", "copysign")},
    **{name: _plain(name) for name in ("exp", "log", "tanh", "sigmoid", "sqrt", "rsqrt", "sin", "cos")},
    **{f"bitwise_{name}": _plain(name) for name in ("and", "or", "xor")},
    **{name: _rounding(name) for name in ("floor", "ceil", "trunc")},
    "round": _rounding("roundeven"),
    "bitwise_not": lambda x: ~x,
    "add": lambda a, b, alpha=1: a + _times(b, alpha),
    "sub": lambda a, b, alpha=1: a - _times(b, alpha),
    "rsub": lambda a, b, alpha=1: b - _times(a, alpha),
    "addcmul": lambda x, a, b, value=1: x + _times(a, value) * b,
    "addcdiv": lambda x, a, b, value=1: x + _times(a, value) / b,
    "reciprocal": lambda x: 1 / x,
    "abs": absolute,
    "sign": _sign,
    "sgn": _sign,
    "pow": _pow,
    "log2": lambda x: apply("log", x) / math.log(2),
    "log10": lambda x: apply("log", x) / math.log(10),
    "log1p": _log1p,
    "expm1": _expm1,
    "lerp": _lerp,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "relu": lambda x: where(x < 0, 0, x),
    "threshold_backward": lambda g, x, threshold: where(x <= threshold, 0, g),
    "tanh_backward": lambda g, y: g * (1 - y * y),
    "sigmoid_backward": lambda g, y: g * (1 - y) * y,
    "hardtanh": lambda x, min_val=-1, max_val=1: _clamp(x, min_val, max_val),
    "hardtanh_backward": lambda g, x, low, high: where((x > low) & (x < high), g, 0),
    "leaky_relu": lambda x, negative_slope=0.01: where(x > 0, x, x * negative_slope),
    "leaky_relu_backward": lambda g, x, slope, _is_result: where(x > 0, g, g * slope),
    "softplus": _softplus,
    "softplus_backward": lambda g, x, beta, limit: where(x * beta > limit, g, g * apply("sigmoid", x * beta)),
    "elu": _elu,
    "elu_backward": _elu_backward,
    "silu": lambda x: x / (1 + apply("exp", -x)),
    "silu_backward": _silu_backward,
    "gelu": lambda x, approximate="none": x * _gelu_gate(x, approximate)[0],
    "gelu_backward": _gelu_backward,
    **{f"logical_{name}": _plain(name) for name in ("and", "or", "xor")},
    "logical_not": lambda x: ~x,
}
_DIVISIONS: dict[str, Callable[..., Expr]] = {
    "div": _divide,
    "floor_divide": lambda a, b: _divide(a, b, "floor"),
    "remainder": _remainder,
    "fmod": _fmod,
}
# Operands are promoted to each other's type, and the result is a boolean.
_TESTS: dict[str, Callable[..., Expr]] = {
    **{name: _plain(name) for name in ir.COMPARISONS},
    "isnan": lambda x: x.ne(x),
    "isinf": lambda x: absolute(x).eq(math.inf) if x.dtype.is_floating_point else x.ne(x),
}


def _promoted(operand: Any, dtype: torch.dtype) -> Any:
    return ir.typed(operand, dtype) if isinstance(operand, View | int | float | complex) else operand


def _arithmetic(function: Callable[..., Expr]) -> Callable[..., View]:
    def rule(w: Writer, out: Type, *args: Any, **kwargs: Any) -> View:
        value = function(*(_promoted(each, out.dtype) for each in args), **kwargs)
        return w.compute(value, out.shape)

    return rule


def _division(function: Callable[..., Expr]) -> Callable[..., View]:
    def rule(w: Writer, out: Type, a: Any, b: Any, **kwargs: Any) -> View:
        a, b = ir.typed(a, out.dtype), ir.typed(b, out.dtype)
        if out.dtype.is_floating_point or (isinstance(b, Constant) and b.value):
            return w.compute(function(a, b, **kwargs), out.shape)
        return w.checked(function(a, b, **kwargs), b.ne(0), RuntimeError, "ZeroDivisionError")

    return rule


def _test(function: Callable[..., Expr]) -> Callable[..., View]:
    def rule(w: Writer, out: Type, *args: Any) -> View:
        like = [
            torch.empty(x.shape, dtype=x.dtype, device="meta") if isinstance(x, View) else x for x in args
        ]
        dtype = torch.result_type(like[0], like[-1])
        return w.compute(function(*(ir.typed(each, dtype) for each in args)), out.shape)

    return rule


def _where(w: Writer, out: Type, test: View, a: Any, b: Any) -> View:
    return w.compute(where(test.to(torch.bool), ir.typed(a, out.dtype), ir.typed(b, out.dtype)), out.shape)


RULES: dict[str, Callable[..., Any]] = {
    **{name: _arithmetic(function) for name, function in _ARITHMETIC.items()},
    **{name: _division(function) for name, function in _DIVISIONS.items()},
    **{name: _test(function) for name, function in _TESTS.items()},
    "where": _where,
    "masked_fill": lambda w, out, x, mask, value: _where(w, out, mask, value, x),
}
