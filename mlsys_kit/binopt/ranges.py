"""What is known of an integer that differs between threads: its bounds, and its distance from an index.

Bounds settle a test such as `column < width`. Distances settle a loop from `max(left, 0)` to
`min(left + 3, width)`: both ends follow `left`, so it runs at most three times, wherever `left` is.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlsys_kit.binopt import arithmetic, ptx


@dataclass(frozen=True, eq=False)
class Index:
    """A number that differs between threads. It equals only itself, and may know how it was made."""

    quotient_of: "tuple[Range, int] | None" = None
    sum_of: "frozenset[Range]" = frozenset()


class Range(NamedTuple):
    """A signed integer from `least` to `most`, which is `scale * root` plus from `low` to `high`."""

    least: int
    most: int
    root: Index | None  # None for a constant
    scale: int
    low: int
    high: int


def between(least: int, most: int, root: Index | None = None) -> Range:
    if least == most:
        return Range(least, most, None, 0, least, most)
    return Range(least, most, root or Index(), 1, 0, 0)


def _constant(value: int) -> Range:
    return between(value, value)


def _add(a: Range, b: Range) -> Range:
    least, most = a.least + b.least, a.most + b.most
    if a.root and b.root and a.root is not b.root:
        for x, y in ((a, b), (b, a)):  # x - x / d * d, as compilers write x % d
            if y.root and y.root.quotient_of == (x, -y.scale) and x.low == x.high and y.low == y.high == 0:
                return _remainder(x, _constant(-y.scale))
        return between(least, most, Index(sum_of=frozenset((a, b))))
    scale, low, high = a.scale + b.scale, a.low + b.low, a.high + b.high
    if scale == 0:
        return between(max(least, low), min(most, high))
    return Range(least, most, a.root or b.root, scale, low, high)


def _times(a: Range, factor: int) -> Range:
    least, most = sorted((a.least * factor, a.most * factor))
    low, high = sorted((a.low * factor, a.high * factor))
    return Range(least, most, a.root if factor else None, a.scale * factor, low, high)


def _subtract(a: Range, b: Range) -> Range:
    return _add(a, _times(b, -1))


def _multiply(a: Range, b: Range) -> Range:
    if not (a.root and b.root):
        return _times(a, b.least) if a.root else _times(b, a.least)
    corners = [x * y for x in (a.least, a.most) for y in (b.least, b.most)]
    return between(min(corners), max(corners))


def _minimum(a: Range, b: Range) -> Range:
    a, b = (a, b) if a.root else (b, a)
    excess = _subtract(a, b)
    if excess.most <= 0 or excess.least >= 0:
        return a if excess.most <= 0 else b
    return a._replace(least=min(a.least, b.least), most=min(a.most, b.most), low=a.low - excess.most)


def _quotient(a: Range, divisor: Range) -> Range | None:
    if divisor.root or divisor.least < 1:
        return None
    least, most = (arithmetic.quotient(end, divisor.least) for end in (a.least, a.most))
    return between(least, most, Index(quotient_of=(a, divisor.least)))


def _remainder(a: Range, positive: Range) -> Range:
    if a.least >= 0 and a.most < positive.least:
        return a
    return between(max(min(a.least, 0), 1 - positive.most), min(max(a.most, 0), positive.most - 1))


def _and(a: Range, mask: Range) -> Range | None:
    if a.least >= 0 and not mask.root:
        used = (1 << a.most.bit_length()) - 1  # the bits that `a` may have
        if mask.least & used in (0, used):
            return a if mask.least & used else _constant(0)
    ceilings = [each.most for each in (a, mask) if each.least >= 0]
    return between(0, min(ceilings)) if ceilings else None


def _or(a: Range, b: Range) -> Range | None:
    return between(0, (1 << (a.most | b.most).bit_length()) - 1) if min(a.least, b.least) >= 0 else None


def _compare(signs: str, a: Range, b: Range) -> Range | None:
    """1 if the sign of a - b is always one of `signs`, and 0 if it never is."""
    least, most, *_ = _subtract(a, b)
    possible = {"-": least < 0, "0": least <= 0 <= most, "+": most > 0}
    answers = {int(sign in signs) for sign, occurs in possible.items() if occurs}
    return between(min(answers), max(answers))


def _power(amount: Range) -> Range | None:
    return None if amount.root or not 0 <= amount.least < 31 else _constant(1 << amount.least)


_TESTS = {"lt": "-", "le": "-0", "eq": "0", "ne": "-+", "ge": "0+", "gt": "+"}
# These give the same bits whether their operands are read as signed or as unsigned.
_SIGNLESS: dict[str, Callable[..., Range | None]] = {
    "mov": lambda a: a,
    "add": _add,
    "sub": _subtract,
    "neg": lambda a: _times(a, -1),
    "not": lambda a: _subtract(_constant(-1), a),
    "mul.lo": _multiply,
    "mad.lo": lambda a, b, c: _add(_multiply(a, b), c),
    "shl": lambda a, b: (power := _power(b)) and _multiply(a, power),
    "and": _and,
    "or": _or,
}
_RULES: dict[str, Callable[..., Range | None]] = {
    **_SIGNLESS,
    "cvt": lambda a: a,
    "mul.wide": _multiply,
    "min": _minimum,
    "max": lambda a, b: _times(_minimum(_times(a, -1), _times(b, -1)), -1),
    "div": _quotient,
    "rem": lambda a, b: _remainder(a, b) if b.least > 0 else None,
    "shr": lambda a, b: _quotient(a, power) if (power := _power(b)) and a.least >= 0 else None,
    **{f"setp.{test}": functools.partial(_compare, signs) for test, signs in _TESTS.items()},
}


def result(opcode: str, sources: Sequence[object]) -> Range | None:
    """Sources are Ranges, the bits of fixed values, or unknown. A result that may overflow is unknown."""
    name, modifiers, types = ptx.split(opcode)
    key, kind = ".".join([name, *modifiers]), types[-1]
    if key not in _RULES or any(each[0] == "f" or ptx.bits(each) < 32 for each in types):
        return None
    limit = 1 << ptx.bits(kind) - 1
    operands = [_as_range(source, ptx.bits(kind)) for source in sources]
    floor = -limit if kind[0] == "s" or key in _SIGNLESS else 0
    if any(operand.least < floor or operand.most >= limit for operand in operands):
        return None
    found = _RULES[key](*operands)
    limit = 1 << ptx.bits(types[0]) * (2 if "wide" in modifiers else 1) - 1
    return found if found and -limit <= found.least <= found.most < limit else None


def is_exact(opcode: str, sources: Sequence[object]) -> bool:
    """Whether this is a sum or a product, and no step of it can overflow."""
    key, _, kind = opcode.rpartition(".")
    if key == "mad.lo" and not result(f"mul.lo.{kind}", sources[:2]):
        return False
    return key in ("add", "sub", "mul.lo", "mad.lo") and result(opcode, sources) is not None


def is_flat(value: object, indices: Mapping[str, Range]) -> bool:
    """Whether this is `blockIdx.x * blockDim.x + threadIdx.x`, and fits an int."""
    block, thread = indices.get("%ctaid.x"), indices.get("%tid.x")
    if not (block and thread and isinstance(value, Range) and value.root and value.most < 1 << 31):
        return False
    if not block.root:
        return value == thread
    parts = {_times(block, thread.most + 1), thread}
    return value.root.sum_of == parts and (value.scale, value.low, value.high) == (1, 0, 0)


def _as_range(source: object, bits: int) -> Range:
    if isinstance(source, int):
        return _constant(arithmetic.as_integer(source, f"s{bits}"))
    return source if isinstance(source, Range) else between(-(1 << bits - 1), (1 << bits - 1) - 1)
