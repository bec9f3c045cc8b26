"""Division by a determined value as a multiplication and shifts (Granlund and Montgomery, PLDI 1994).

One sequence serves every divisor, so the divisor can be patched in later. The instructions named `magic`
are ours: they depend on the divisor alone, so the host computes them. Dividing by zero, which PTX leaves
unspecified, gives a quotient of zero.
"""

_SIGNED = [
    "magic.multiplier.s{n} {m}, {d}",
    "magic.shift.s{n} {s}, {d}",
    "magic.sign.s{n} {t}, {d}",
    "mad.hi.s{n} {q}, {x}, {m}, {x}",
    "shr.s{n} {q}, {q}, {s}",
    "shr.u{n} {m}, {x}, {top}",  # shifting rounded down, so a negative quotient is one too small
    "add.s{n} {q}, {q}, {m}",
    "mul.lo.s{n} {q}, {q}, {t}",
]
_UNSIGNED = [
    "magic.multiplier.u{n} {m}, {d}",
    "mul.hi.u{n} {t}, {x}, {m}",
    "sub.u{n} {q}, {x}, {t}",  # t + (x - t) / 2 is (x + t) / 2 with no overflow
    "magic.halve.u{n} {s}, {d}",
    "shr.u{n} {q}, {q}, {s}",
    "add.u{n} {q}, {q}, {t}",
    "magic.shift.u{n} {s}, {d}",
    "shr.u{n} {q}, {q}, {s}",
]
# For a dividend that is known not to be negative, and a divisor that is fixed and at least 2.
_NATURAL = [*_SIGNED[:2], "mul.hi.u{n} {q}, {x}, {m}", "shr.u{n} {q}, {q}, {s}"]
_RESULT = {"div": ["mov.b{n} {r}, {q}"], "rem": ["mul.lo.s{n} {q}, {q}, {d}", "sub.s{n} {r}, {x}, {q}"]}

OPCODES = {f"{name}.{sign}{n}" for name in _RESULT for sign in "su" for n in (16, 32, 64)}
REGISTERS = {f"%div_{letter}{n}": f"b{n}" for letter in "mtq" for n in (16, 32, 64)} | {"%div_s": "b32"}


def magic(part: str, divisor: int, bits: int, signed: bool) -> int:
    size = abs(divisor)
    log = max((size - 1).bit_length(), signed)  # the smallest with 2**log >= size
    if part == "multiplier":  # 2**bits more than fits, which the sequence makes good by adding x
        return (1 << (bits + log - signed)) // size + 1 - (1 << bits) if size else 0
    if part == "shift":
        return max(log - 1, 0) if size else bits
    return min(log, 1) if part == "halve" else (divisor > 0) - (divisor < 0)


def sequence(
    opcode: str, result: str, dividend: str, divisor: str, natural: bool
) -> list[tuple[str, tuple[str, ...]]]:
    """The opcodes and operands that replace one `div` or `rem`."""
    name, kind = opcode.split(".")
    n = int(kind[1:])
    names = {letter: f"%div_{letter}{n}" for letter in "mtq"} | {"r": result, "x": dividend, "d": divisor}
    steps = (_NATURAL if natural else _SIGNED if kind[0] == "s" else _UNSIGNED) + _RESULT[name]
    words = (step.format(**names, s="%div_s", n=n, top=n - 1).replace(",", "").split() for step in steps)
    return [(first, tuple(rest)) for first, *rest in words]
