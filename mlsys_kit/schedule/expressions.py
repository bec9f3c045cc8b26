"""The language as a tree. A constant is a plain float, and an index used as a value is an Affine."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch

IDENTITY = {"sum": 0.0, "max": -math.inf, "min": math.inf}
COMBINE = {"sum": "add", "max": "maximum", "min": "minimum"}


class ExpressionError(ValueError):
    """An expression that has no meaning, or none for these tensors."""


@dataclass(frozen=True)
class Place:
    """Part of a line of the user's text."""

    line: str = ""
    start: int = 0
    end: int = 0

    def error(self, message: str) -> ExpressionError:
        carets = " " * self.start + "^" * max(self.end - self.start, 1)
        return ExpressionError(f"{message}\n    {self.line}\n    {carets}" if self.line else message)


@dataclass(frozen=True)
class Affine:
    """A sum of indices times whole numbers, plus a constant: `2*h + r - 1`."""

    terms: tuple[tuple[str, int], ...] = ()
    constant: int = 0

    @staticmethod
    def of(coefficients: Mapping[str, int], constant: int = 0) -> Affine:
        return Affine(tuple(term for term in coefficients.items() if term[1]), constant)

    @functools.cached_property
    def coefficients(self) -> dict[str, int]:
        return dict(self.terms)

    def __getitem__(self, index: str | None) -> int:
        return self.coefficients.get(index or "", 0)

    def __add__(self, other: Affine) -> Affine:
        summed = {index: self[index] + other[index] for index, _ in self.terms + other.terms}
        return Affine.of(summed, self.constant + other.constant)

    def __mul__(self, factor: int) -> Affine:
        return Affine.of({index: value * factor for index, value in self.terms}, self.constant * factor)

    @property
    def bare(self) -> str | None:
        """The index, if this is one index and nothing more."""
        return self.terms[0][0] if [value for _, value in self.terms] == [1] and not self.constant else None

    def span(self, extents: Mapping[str, int]) -> tuple[int, int]:
        """The least and greatest value as the indices run over their extents. Others count as 0."""
        ends = [value * (extents[index] - 1) for index, value in self.terms if index in extents]
        below, above = sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends)
        return self.constant + below, self.constant + above


@dataclass(frozen=True)
class Read:
    """`T[2*h + r, I[b]]`. With a `fill`, that is the value of every element outside the tensor."""

    tensor: str
    subscripts: tuple[Affine | Read, ...]
    fill: float | None = None
    place: Place = field(default=Place(), compare=False, repr=False)

    @staticmethod
    def at(tensor: str, indices: tuple[str, ...]) -> Read:
        return Read(tensor, tuple(Affine.of({index: 1}) for index in indices))


@dataclass(frozen=True)
class Access:
    """A Read once the tensor's strides are known: an offset in elements, as a function of the indices."""

    tensor: str
    dtype: torch.dtype
    offset: Affine
    lookups: tuple[tuple[Access, int], ...] = ()  # each adds a value from memory, times a stride
    bounds: tuple[tuple[Affine, int], ...] = ()  # `fill` is read unless each subscript is below its size
    fill: float = 0.0

    @functools.cached_property
    def indices(self) -> tuple[str, ...]:
        return free_indices(self)


@dataclass(frozen=True)
class Call:
    function: str
    arguments: tuple[Expr, ...]


@dataclass(frozen=True)
class Reduce:
    kind: str  # "sum", "max", "min", or "mean" until the ranges are known
    indices: tuple[str, ...]
    body: Expr


Expr = float | Affine | Read | Access | Call | Reduce


@dataclass(frozen=True)
class Statement:
    output: str
    indices: tuple[str, ...]
    value: Expr
    place: Place = field(default=Place(), compare=False, repr=False)

    @functools.cached_property
    def reads(self) -> list[Read]:
        return [node for node in walk(self.value) if isinstance(node, Read)]


def call(function: str, *arguments: Expr) -> Call:
    return Call(function, arguments)


def _children(node: Expr) -> tuple[Expr, ...]:
    match node:
        case Call():
            return node.arguments
        case Reduce():
            return (node.body,)
        case Read():
            return tuple(subscript for subscript in node.subscripts if isinstance(subscript, Read))
        case Access():
            return tuple(lookup for lookup, _ in node.lookups)
    return ()


def walk(node: Expr) -> Iterator[Expr]:
    """Every node, in the order of the text."""
    yield node
    for child in _children(node):
        yield from walk(child)


def affines(node: Expr) -> list[Affine]:
    """Those that belong to this node itself."""
    if isinstance(node, Affine):
        return [node]
    if isinstance(node, Access):
        return [node.offset, *(subscript for subscript, _ in node.bounds)]
    return [part for part in node.subscripts if isinstance(part, Affine)] if isinstance(node, Read) else []


def free_indices(node: Expr) -> tuple[str, ...]:
    """The indices that a node's value depends on."""
    found = [index for affine in affines(node) for index, _ in affine.terms]
    found += [index for child in _children(node) for index in free_indices(child)]
    reduced = node.indices if isinstance(node, Reduce) else ()
    return tuple(index for index in dict.fromkeys(found) if index not in reduced)


def rewrite(node: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Apply `rule` from the leaves up. A read is a leaf, lookups and all."""
    if isinstance(node, Call):
        node = Call(node.function, tuple(rewrite(argument, rule) for argument in node.arguments))
    elif isinstance(node, Reduce):
        node = replace(node, body=rewrite(node.body, rule))
    return rule(node)


def substitute(node: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    return rewrite(node, lambda part: replacements.get(part, part))


def factors(node: Expr) -> list[Expr]:
    """`a * b * c` as [a, b, c]."""
    if isinstance(node, Call) and node.function == "mul":
        return [factor for argument in node.arguments for factor in factors(argument)]
    return [node]
