"""PTX arithmetic on the host. Every value is a Python int that holds a register's bits."""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from mlsys_kit.binopt import division, ptx

Rule = Callable[..., int]


def quotient(a: int, b: int) -> int:
    """Rounded toward zero, as in C."""
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else 0


def _fused(a: np.float32, b: np.float32, c: np.float32) -> np.float32:
    """a * b + c, rounded once: a double holds the product, and a sum rounded to odd may be rounded again."""
    product = float(a) * float(b)
    total = product + float(c)
    error = math.fsum((product, float(c), -total)) if math.isfinite(total) else 0.0
    if error and not np.float64(total).view(np.int64) & 1:
        total = math.nextafter(total, math.copysign(math.inf, error))
    return np.float32(total)


_COMPARISONS = {f"setp.{name}": getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")}
# Each gets the width in bits, then its operands with their signs.
_INTEGER: dict[str, Rule] = {
    "add": lambda n, a, b: a + b,
    "sub": lambda n, a, b: a - b,
    "mul.lo": lambda n, a, b: a * b,
    "mul.wide": lambda n, a, b: a * b,
    "mul.hi": lambda n, a, b: a * b >> n,
    "mad.lo": lambda n, a, b, c: a * b + c,
    "mad.hi": lambda n, a, b, c: (a * b >> n) + c,
    "div": lambda n, a, b: quotient(a, b),
    "rem": lambda n, a, b: a - quotient(a, b) * b,
    "neg": lambda n, a: -a,
    "abs": lambda n, a: abs(a),
    "min": lambda n, a, b: min(a, b),
    "max": lambda n, a, b: max(a, b),
    "and": lambda n, a, b: a & b,
    "or": lambda n, a, b: a | b,
    "xor": lambda n, a, b: a ^ b,
    "not": lambda n, a: ~a,
    "setp.ne": lambda n, a, b: a != b,
    **{name: lambda n, a, b, test=test: test(a, b) for name, test in _COMPARISONS.items()},
}
# Only what IEEE 754 defines to the last bit. An approximation has to come from the device itself.
_FLOAT: dict[str, Callable[..., Any]] = {
    "add.rn": operator.add,
    "sub.rn": operator.sub,
    "mul.rn": operator.mul,
    "div.rn": operator.truediv,
    "fma.rn.f32": _fused,
    "rcp.rn": np.reciprocal,
    "sqrt.rn": np.sqrt,
    "neg": operator.neg,
    "setp.neu": operator.ne,
    **_COMPARISONS,
    **{
        f"{name}u": lambda a, b, test=test: test(a, b) or a != a or b != b
        for name, test in _COMPARISONS.items()
    },
}


def as_integer(value: int, kind: str) -> int:
    """What the low bits of `value` mean as a PTX type such as `s32`."""
    n = ptx.bits(kind)
    sign = 1 << (n - 1) if kind[0] == "s" else 0
    return ((value & ((1 << n) - 1)) ^ sign) - sign


def compute(opcode: str, sources: Iterable[Any], bits: int) -> int:
    """The result, in a register of `bits` bits, of an instruction that has a `rule`."""
    function = rule(opcode)
    assert function
    return function(*sources) & ((1 << bits) - 1)


@functools.cache
def rule(opcode: str) -> Rule | None:
    """The function from source operands to result, or None if the host cannot compute it exactly."""
    name, modifiers, types = ptx.split(opcode)
    if not types:
        return None
    key, kind, n = ".".join([name, *modifiers]), types[-1], ptx.bits(types[-1])
    mask, sign = (1 << n) - 1, 1 << (n - 1) if kind[0] == "s" else 0
    if key == "mov":
        return lambda a: a
    if key == "selp":
        return lambda a, b, predicate: a if predicate else b
    if any(each[0] == "f" for each in types):
        return _float_rule(key, types)
    if key == "cvt":
        return lambda a: as_integer(as_integer(a, kind), types[0])
    if key in ("shl", "shr"):
        # The amount is a u32 whatever the type, and one past the width counts as the width.
        shift = operator.lshift if key == "shl" else operator.rshift
        return lambda a, b: shift(as_integer(a, kind), min(b & 0xFFFFFFFF, n))
    if name == "magic":
        return lambda a: division.magic(modifiers[0], as_integer(a, kind), n, kind[0] == "s")
    if function := _INTEGER.get(key):
        return lambda *operands: function(n, *[((a & mask) ^ sign) - sign for a in operands])
    return None


def _float_rule(key: str, types: list[str]) -> Rule | None:
    result, source = (
        np.dtype(f"{kind[0].replace('s', 'i')}{ptx.bits(kind) // 8}") for kind in (types * 2)[:2]
    )
    converts = key in ("cvt", "cvt.rn") and result.kind == "f"
    function = (
        (lambda a: a.astype(result)) if converts else _FLOAT.get(key) or _FLOAT.get(f"{key}.{types[0]}")
    )
    if function is None or "f16" in types:
        return None

    def on_floats(*operands: int) -> int:
        unsigned = [as_integer(a, f"u{8 * source.itemsize}") for a in operands]
        with np.errstate(all="ignore"):
            answer = np.asarray(function(*np.array(unsigned, f"u{source.itemsize}").view(source)))
        return int(answer.view(f"u{answer.itemsize}"))

    return on_floats
