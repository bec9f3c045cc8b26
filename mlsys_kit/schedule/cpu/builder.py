"""LLVM IR as text: instructions, loops, and integer arithmetic that folds constants."""

import contextlib
import itertools
import struct
from collections.abc import Iterable, Iterator, Sequence

import torch

Int = int | str  # a constant, or the name of an i64
SCALARS = {torch.float32: "float", torch.float64: "double", torch.int32: "i32", torch.int64: "i64"}
_SUFFIXES = {"float": "f32", "double": "f64"}


class Vector:
    """A vector type."""

    def __init__(self, scalar: str, width: int) -> None:
        self.scalar, self.width = scalar, width
        self.suffix = f"v{width}{_SUFFIXES.get(scalar, scalar)}"  # as in the names of intrinsics

    def __str__(self) -> str:
        return f"<{self.width} x {self.scalar}>"

    def of(self, scalar: str) -> "Vector":
        return Vector(scalar, self.width)

    def constant(self, value: float) -> str:
        if self.scalar not in _SUFFIXES:
            return f"splat ({self.scalar} {int(value)})"
        # IR spells a float as the bits of the double that equals it.
        exact = torch.tensor(value, dtype=torch.float32).item() if self.scalar == "float" else value
        return f"splat ({self.scalar} 0x{struct.pack('>d', exact).hex()})"

    def literal(self, values: Iterable[int]) -> str:
        return f"<{', '.join(f'{self.scalar} {int(value)}' for value in values)}>"


class Builder:
    """The body of one function."""

    def __init__(self) -> None:
        self.lines = ["entry:"]
        self.declarations: set[str] = set()
        self._block = "entry"
        self._numbers = itertools.count()

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def emit(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self.do(f"{name} = {instruction}")
        return name

    def call(self, result: object, function: str, *arguments: tuple[object, Int], flags: str = "") -> str:
        self.declarations.add(
            f"declare {result} @{function}({', '.join(str(kind) for kind, _ in arguments)})"
        )
        text = (
            f"call {flags}{result} @{function}({', '.join(f'{kind} {value}' for kind, value in arguments)})"
        )
        if result == "void":
            self.do(text)
            return ""
        return self.emit(text)

    def intrinsic(self, name: str, kind: Vector, *values: str) -> str:
        return self.call(kind, f"llvm.{name}.{kind.suffix}", *((kind, value) for value in values))

    def select(self, kind: Vector, mask: str, if_true: str, if_false: str) -> str:
        return self.emit(f"select {kind.of('i1')} {mask}, {kind} {if_true}, {kind} {if_false}")

    def shuffle(self, kind: Vector, first: str, second: str, lanes: Sequence[int]) -> str:
        picks = Vector("i32", len(lanes))
        return self.emit(f"shufflevector {kind} {first}, {kind} {second}, {picks} {picks.literal(lanes)}")

    def splat(self, kind: Vector, scalar: Int) -> str:
        one = self.emit(f"insertelement {kind} poison, {kind.scalar} {scalar}, i32 0")
        return self.emit(f"shufflevector {kind} {one}, {kind} poison, {kind.of('i32')} zeroinitializer")

    def linear(self, *terms: tuple[Int, int]) -> Int:
        """The sum of values times constants."""
        constant = sum(value * factor for value, factor in terms if isinstance(value, int))
        total: Int = constant
        for value, factor in terms:
            if isinstance(value, str) and factor:
                term = value if factor == 1 else self.emit(f"mul i64 {value}, {factor}")
                total = self.emit(f"add i64 {term}, {total}") if total != 0 else term
        return total

    def at_most(self, value: Int, limit: Int) -> Int:
        if isinstance(value, int) and isinstance(limit, int):
            return min(value, limit)
        return self.call("i64", "llvm.smin.i64", ("i64", value), ("i64", limit))

    def divmod(self, value: Int, divisor: int) -> tuple[Int, Int]:
        if isinstance(value, int):
            return divmod(value, divisor)
        if divisor == 1:
            return value, 0
        return self.emit(f"udiv i64 {value}, {divisor}"), self.emit(f"urem i64 {value}, {divisor}")

    def differs(self, a: Int, b: Int) -> Int:
        """1 or 0, as the trip count of a loop that stands for an `if`."""
        if isinstance(a, int) and isinstance(b, int):
            return int(a != b)
        return self.emit(f"zext i1 {self.emit(f'icmp ne i64 {a}, {b}')} to i64")

    def offset(self, scalar: str, pointer: str, elements: Int) -> str:
        return self.emit(f"getelementptr {scalar}, ptr {pointer}, i64 {elements}") if elements else pointer

    @contextlib.contextmanager
    def loop(
        self,
        start: Int,
        stop: Int,
        carried: list[str] | None = None,
        kind: object = "i64",
        sure: bool = False,
    ) -> Iterator[Int]:
        """`for i in range(start, stop)`. The body replaces the entries of `carried`, all of one `kind`.

        A loop that is `sure` to take a step gets no test before it, which spares LLVM a set of registers.
        """
        if isinstance(start, int) and stop == start + 1:
            yield start
            return
        carried = [] if carried is None else carried
        body, after, before = f"loop{next(self._numbers)}", f"after{next(self._numbers)}", self._block
        if sure := sure or (isinstance(start, int) and isinstance(stop, int) and start < stop):
            self.do(f"br label %{body}")
        else:
            self.do(f"br i1 {self.emit(f'icmp slt i64 {start}, {stop}')}, label %{body}, label %{after}")
        self._start(body)
        initial, first_phi = list(carried), len(self.lines)
        index = self.emit(f"phi i64 [{start}, %{before}]")
        carried[:] = [self.emit(f"phi {kind} [{value}, %{before}]") for value in initial]
        yield index
        following, last = self.emit(f"add nsw i64 {index}, 1"), self._block
        for line, value in enumerate([following, *carried], first_phi):
            self.lines[line] += f", [{value}, %{last}]"
        self.do(f"br i1 {self.emit(f'icmp slt i64 {following}, {stop}')}, label %{body}, label %{after}")
        self._start(after)
        if not sure:
            ends = zip(initial, carried, strict=True)
            carried[:] = [self.emit(f"phi {kind} [{old}, %{before}], [{new}, %{last}]") for old, new in ends]

    @contextlib.contextmanager
    def returning_if(self, condition: str) -> Iterator[None]:
        """`if condition:` the body, and then `return`."""
        body, after = f"leave{next(self._numbers)}", f"after{next(self._numbers)}"
        self.do(f"br i1 {condition}, label %{body}, label %{after}")
        self._start(body)
        yield
        self.do("ret void")
        self._start(after)

    def _start(self, block: str) -> None:
        self.lines.append(f"{block}:")
        self._block = block
