"""An operator: some statements, and what they ask of the tensors that they are given."""

import collections
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from mlsys_kit.schedule import ranges as range_inference
from mlsys_kit.schedule.expressions import ExpressionError, Place, Read, Statement, free_indices
from mlsys_kit.schedule.parse import parse
from mlsys_kit.schedule.reference import Evaluator

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
INTEGERS = (torch.int32, torch.int64)


@dataclass(frozen=True)
class Op:
    """Made by `define` or `einsum`. It says what to compute, and nothing of how."""

    text: str
    statements: tuple[Statement, ...]
    ranges: tuple[tuple[str, int], ...]
    outputs: tuple[str, ...]

    def __repr__(self) -> str:
        return self.text

    @functools.cached_property
    def inputs(self) -> tuple[str, ...]:
        """In order of first appearance."""
        written = {statement.output for statement in self.statements}
        names = (read.tensor for statement in self.statements for read in statement.reads)
        return tuple(name for name in dict.fromkeys(names) if name not in written)

    @functools.cached_property
    def lookups(self) -> list[tuple[Read, Read, int]]:
        """For each `T[..., I[...], ...]`: the read of T, the read of I, and its dimension of T."""
        reads = (read for statement in self.statements for read in statement.reads)
        return [
            (r, part, axis) for r in reads for axis, part in enumerate(r.subscripts) if isinstance(part, Read)
        ]

    def bind(self, tensors: Sequence[torch.Tensor]) -> tuple[dict[str, torch.Tensor], torch.dtype]:
        """The inputs by name, and the type to compute in."""
        if len(tensors) != len(self.inputs):
            raise TypeError(
                f"This takes {len(self.inputs)} tensor(s), {', '.join(self.inputs)}; got {len(tensors)}."
            )
        named = dict(zip(self.inputs, tensors, strict=True))
        positions = {lookup.tensor for _, lookup, _ in self.lookups}
        for name, tensor in named.items():
            if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
                raise TypeError(f"{name} must be a dense torch.Tensor, not {type(tensor).__name__}.")
            if tensor.device != tensors[0].device:
                raise TypeError(
                    f"{name} is on {tensor.device}, but {self.inputs[0]} is on {tensors[0].device}."
                )
            allowed = INTEGERS if name in positions else FLOATS
            if tensor.dtype not in allowed:
                raise TypeError(f"{name} is {tensor.dtype}, and must be {' or '.join(map(str, allowed))}.")
        dtypes = {name: tensor.dtype for name, tensor in named.items() if name not in positions}
        if len(set(dtypes.values())) != 1:
            raise TypeError(f"The inputs must have one type, but they are {dtypes}.")
        return named, next(iter(dtypes.values()))

    def extents(self, shapes: Mapping[str, Sequence[int]]) -> Iterator[tuple[Statement, dict[str, int]]]:
        """Each statement with the extents of its indices, for inputs of these shapes."""
        shapes = dict(shapes)
        for statement in self.statements:
            extents = range_inference.infer(statement, shapes, dict(self.ranges))
            shapes[statement.output] = [extents[index] for index in statement.indices]
            yield statement, extents

    def check_lookups(self, named: Mapping[str, torch.Tensor], shapes: Mapping[str, Sequence[int]]) -> None:
        """Generated code trusts the positions that it looks up."""
        for read, lookup, axis in self.lookups:
            positions = named[lookup.tensor]
            if read.tensor in shapes and positions.numel():
                size = shapes[read.tensor][axis]
                low, high = (int(end) for end in torch.aminmax(positions))
                if low < 0 or high >= size:
                    raise IndexError(
                        f"{lookup.tensor} holds {low if low < 0 else high}, which is outside "
                        f"dimension {axis} of {read.tensor} (size {size})."
                    )

    def reference(self, *tensors: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor, ...]:
        """The same meaning in plain torch, on any device, with autograd."""
        named, dtype = self.bind(tensors)
        for statement, extents in self.extents({name: tensor.shape for name, tensor in named.items()}):
            if self.lookups:
                self.check_lookups(named, {name: tensor.shape for name, tensor in named.items()})
            evaluator = Evaluator(named, extents, torch.promote_types(dtype, torch.float32))
            named[statement.output] = evaluator.statement(statement).to(dtype)
        results = tuple(named[name] for name in self.outputs)
        return results[0] if len(results) == 1 else results


def define(text: str, ranges: Mapping[str, int] | None = None, outputs: Sequence[str] | None = None) -> Op:
    """An operator from statements in Python syntax. Indices that are not on the left are reduced.

        define("C[m, n] = min(A[m, k] + B[k, n])")
        define("O[n, c, h] = max(I[n, c, 2*h + r])", ranges={"r": 2})

    `ranges` gives the extents that shapes do not. The results are the tensors that no later statement
    reads, unless `outputs` names others.
    """
    statements = parse(text)
    reads = [read for statement in statements for read in statement.reads]
    indices = {i for read in reads for i in free_indices(read)} | {i for s in statements for i in s.indices}
    for index, extent in (ranges or {}).items():
        if index not in indices:
            raise ExpressionError(
                f"ranges names {index!r}, but the indices are {', '.join(sorted(indices))}."
            )
        if not isinstance(extent, int) or extent < 0:
            raise ExpressionError(f"The range of {index} must be a whole number of values, not {extent!r}.")
    written = [statement.output for statement in statements]
    if outputs is None:
        used = {read.tensor for read in reads}
        outputs = [name for name in written if name not in used]
    outputs = [outputs] if isinstance(outputs, str) else outputs
    if not outputs or len(set(outputs) & set(written)) != len(outputs):
        raise ExpressionError(
            f"outputs must be some of {', '.join(written)}, each named once; got {outputs}."
        )
    text = "\n".join(line.strip() for line in text.strip().splitlines())
    op = Op(text, statements, tuple(sorted((ranges or {}).items())), tuple(outputs))
    if not op.inputs:
        raise statements[0].place.error("An operator must read at least one tensor.")
    return op


def einsum(equation: str) -> Op:
    """The operator of `torch.einsum(equation, ...)`, without `...` or the broadcasting of size 1."""
    equation = equation.replace(" ", "")
    matched = re.match(r"([a-zA-Z,]*)(?:->([a-zA-Z]*))?", equation)
    assert matched
    if matched.end() < len(equation):
        raise Place(equation, matched.end()).error(
            "An equation has a letter for each dimension: bnm,bkm->bnk."
        )
    operands, result = matched.groups()
    counts = collections.Counter(operands.replace(",", ""))
    if result is None:
        result = "".join(sorted(letter for letter, count in counts.items() if count == 1))
    for position, letter in enumerate(result):
        if letter not in counts:
            raise Place(equation, len(operands) + 2 + position).error(f"No operand has the index {letter}.")

    def subscripted(name: str, letters: str) -> str:
        return f"{name}[{', '.join(letters)}]" if letters else name

    product = " * ".join(subscripted(f"X{n}", letters) for n, letters in enumerate(operands.split(",")))
    value = f"sum({product})" if set(counts) - set(result) else product
    return define(f"{subscripted('Out', result)} = {value}")
