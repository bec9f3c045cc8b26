"""The language's functions on whole vectors. LLVM would call the C library once for each lane."""

import math

from mlsys_kit.schedule.cpu.builder import Builder, Vector

_INSTRUCTIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "sin": "sin", "cos": "cos", "pow": "pow", "fma": "fmuladd"}
FLOAT_COMPARISONS = {"lt": "olt", "le": "ole", "gt": "ogt", "ge": "oge", "eq": "oeq", "ne": "une"}
# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469057e-4

Value = str | float


class Maths:
    """Results are within a few units in the last place, and NaN and infinity behave as in torch."""

    def __init__(self, builder: Builder, kind: Vector, one: str = "") -> None:
        """Given `one`, a vector of ones, additions are written as multiply-adds. The results are the same."""
        self.builder, self.kind, self.one = builder, kind, one
        self.single = kind.scalar == "float"
        self.integers = kind.of("i32" if self.single else "i64")
        self.mantissa_bits, self.bias = (23, 127) if self.single else (52, 1023)

    def __call__(self, function: str, *arguments: Value) -> str:
        values = [self._named(argument) for argument in arguments]
        if function in ("add", "sub") and self.one:
            return self("fma", values[1], self.one if function == "add" else self.neg(self.one), values[0])
        if function in _INSTRUCTIONS:
            return self.builder.emit(f"{_INSTRUCTIONS[function]} {self.kind} {', '.join(values)}")
        if function in _INTRINSICS:
            return self.builder.intrinsic(_INTRINSICS[function], self.kind, *values)
        if function in FLOAT_COMPARISONS:
            return self.choose(FLOAT_COMPARISONS[function], values[0], values[1], 1.0, 0.0)
        return getattr(self, function)(*values)

    def neg(self, x: str) -> str:
        return self.builder.emit(f"fneg {self.kind} {x}")

    def square(self, x: str) -> str:
        return self("mul", x, x)

    def rsqrt(self, x: str) -> str:
        return self("div", 1.0, self("sqrt", x))

    def relu(self, x: str) -> str:
        return self.choose("olt", x, 0.0, 0.0, x)

    def where(self, test: str, a: str, b: str) -> str:
        return self.choose("une", test, 0.0, a, b)

    def maximum(self, a: str, b: str) -> str:
        return self.choose("ord", a, a, self.larger(a, b), a)

    def minimum(self, a: str, b: str) -> str:
        return self.choose("ord", a, a, self.smaller(a, b), a)

    def larger(self, a: str, b: str) -> str:
        """For an `a` that is not NaN."""
        return self.choose("ogt", a, b, a, b)

    def smaller(self, a: str, b: str) -> str:
        return self.choose("olt", a, b, a, b)

    def exp(self, x: str) -> str:
        limit = float(self.bias)  # far enough to overflow and to underflow
        n, small = self._reduce_exponent(self._at_most(self.choose("olt", x, -limit, -limit, x), limit))
        # 2^n is applied in two halves, since it may be out of range when the result is not.
        half = self._integer("ashr", n, 1)
        scaled = self("mul", self("add", small, 1.0), self._power_of_two(half))
        return self("mul", scaled, self._power_of_two(self._integer("sub", n, half)))

    def sigmoid(self, x: str) -> str:
        return self("div", 1.0, self("add", self.exp(self.neg(x)), 1.0))

    def tanh(self, x: str) -> str:
        """(e^2x - 1) / (e^2x + 1), with the numerator computed so that nothing cancels near 0."""
        n, small = self._reduce_exponent(self._at_most(self("mul", self("abs", x), 2.0), 40.0))
        scale = self._power_of_two(n)
        above = self("fma", scale, small, self("sub", scale, 1.0))
        return self.builder.intrinsic("copysign", self.kind, self("div", above, self("add", above, 2.0)), x)

    def log(self, x: str) -> str:
        """With x = m 2^n and m near 1, this is n ln 2 + 2 atanh((m - 1) / (m + 1))."""
        smallest = 2.0 ** (1 - self.bias)
        normal = self.choose("olt", x, smallest, self("mul", x, 2.0**60), x)
        n = self._integer("sub", self._bits(normal), self._bits(self._named(math.sqrt(0.5))))
        n = self._integer("ashr", n, self.mantissa_bits)
        m = self._float(self._integer("sub", self._bits(normal), self._integer("shl", n, self.mantissa_bits)))
        exponent = self.builder.emit(f"sitofp {self.integers} {n} to {self.kind}")
        exponent = self("sub", exponent, self.choose("olt", x, smallest, 60.0, 0.0))
        s = self("div", self("sub", m, 1.0), self("add", m, 1.0))
        series = self._polynomial(self.square(s), [2 / (2 * k + 1) for k in range(5 if self.single else 11)])
        result = self("fma", exponent, math.log(2), self("mul", s, series))
        result = self.choose("ogt", x, 0.0, result, self.choose("oeq", x, 0.0, -math.inf, math.nan))
        return self.choose("oeq", x, math.inf, x, result)

    def _reduce_exponent(self, x: str) -> tuple[str, str]:
        """The integer n and the small e^r - 1, where x = n ln 2 + r."""
        # Adding this number pushes the fraction out of a float, and leaves the integer in its low bits.
        shifter = self._named(1.5 * 2.0**self.mantissa_bits)
        shifted = self("fma", x, 1 / math.log(2), shifter)
        n = self("sub", shifted, shifter)
        r = self("fma", n, -_LN2_LOW, self("fma", n, -_LN2_HIGH, x))
        taylor = [1 / math.factorial(k) for k in range(1, 8 if self.single else 14)]
        whole = self._integer("sub", self._bits(shifted), self._bits(shifter))
        return whole, self("mul", r, self._polynomial(r, taylor))

    def _polynomial(self, x: str, coefficients: list[float]) -> str:
        total = self._named(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = self("fma", total, x, coefficient)
        return total

    def _power_of_two(self, n: str) -> str:
        return self._float(self._integer("shl", self._integer("add", n, self.bias), self.mantissa_bits))

    def _at_most(self, x: str, limit: float) -> str:
        return self.choose("ogt", x, limit, limit, x)

    def choose(self, comparison: str, a: Value, b: Value, if_true: Value, if_false: Value) -> str:
        mask = self.builder.emit(f"fcmp {comparison} {self.kind} {self._named(a)}, {self._named(b)}")
        return self.builder.select(self.kind, mask, self._named(if_true), self._named(if_false))

    def _integer(self, instruction: str, a: str, b: str | int) -> str:
        second = self.integers.constant(b) if isinstance(b, int) else b
        return self.builder.emit(f"{instruction} {self.integers} {a}, {second}")

    def _bits(self, x: str) -> str:
        return self.builder.emit(f"bitcast {self.kind} {x} to {self.integers}")

    def _float(self, bits: str) -> str:
        return self.builder.emit(f"bitcast {self.integers} {bits} to {self.kind}")

    def _named(self, value: Value) -> str:
        return value if isinstance(value, str) else self.kind.constant(value)
