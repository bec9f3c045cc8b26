"""Holes: numbers that a template leaves out, and the recipe by which the host computes them.

A hole is the low 32 bits of a symbol's address. A compiler cannot fold what only the loader knows, and it
leaves a relocation that names the very bytes to fill. A marker such as 0xC0FFEE would not do: the assembler
may negate it, add to it or shift it, and nothing says where.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from mlsys_kit.binopt import arithmetic, ptx
from mlsys_kit.binopt.ptx import Instruction

PREFIX = "binopt_hole"
_REGISTERS = {"%hole": "b64", "%hole_low": "b32", "%hole_high": "b32"}


@dataclass(frozen=True, eq=False)
class Determined:
    """One step on the host: an instruction on earlier steps, constants and launch values by name."""

    number: int
    opcode: str
    sources: tuple["Determined | int | str", ...]
    bits: int

    @property
    def placeholder(self) -> str:
        return f"#{self.number}"

    def __str__(self) -> str:
        """Such as `mul(height, width)`. Moves and conversions are left out."""
        name, modifiers, _ = ptx.split(self.opcode)
        sources = ", ".join(map(str, self.sources))
        return (
            sources
            if name in ("mov", "cvt")
            else f"{modifiers[0] if name in ('magic', 'setp') else name}({sources})"
        )


Value = Determined | int


@dataclass(frozen=True)
class Recipe:
    steps: tuple[Determined, ...]
    holes: Mapping[str, tuple[Determined, int]]  # symbol -> a step, and the first bit to take of its result

    def fill(self, values: Mapping[str, int]) -> dict[str, int]:
        results: dict[Determined | int | str, int] = dict(values.items())
        for step in self.steps:
            results[step] = arithmetic.compute(
                step.opcode, map(results.get, step.sources, step.sources), step.bits
            )
        return {symbol: results[step] >> first & 0xFFFFFFFF for symbol, (step, first) in self.holes.items()}


def with_holes(module: ptx.Module, steps: list[Determined], as_arguments: bool) -> tuple[ptx.Module, Recipe]:
    """Replace each `mov` of a placeholder by code that reads a hole or, to compare, a new parameter."""
    by_placeholder = {step.placeholder: step for step in steps}
    symbols: dict[tuple[Determined, int], str] = {}

    def word(register: str, step: Determined, first: int = 0) -> list[tuple[str, ...]]:
        symbol = symbols.setdefault((step, first), f"{PREFIX}{len(symbols)}")
        if as_arguments:
            return [("ld.param.u32", register, f"[{symbol}]")]
        return [("mov.u64", "%hole", symbol), ("cvt.u32.u64", register, "%hole")]

    def expand(instruction: Instruction) -> list[Instruction]:
        step = by_placeholder.get(instruction.operands[-1]) if instruction.operands else None
        if step is None:
            return [instruction]
        register, code = instruction.operands[0], word("%hole_low", step)
        if step.bits == 64:
            code += [*word("%hole_high", step, 32), ("mov.b64", register, "{%hole_low, %hole_high}")]
        elif step.bits == 1:
            code += [("setp.ne.u32", register, "%hole_low", "0")]
        elif instruction.opcode == "mov.b32":
            code = word(register, step)
        else:
            code += [("mov.b32" if step.bits == 32 else f"cvt.u{step.bits}.u32", register, "%hole_low")]
        return [Instruction(opcode, tuple(operands), line=instruction.line) for opcode, *operands in code]

    kernel = module.kernel
    blocks = {label: [new for old in block for new in expand(old)] for label, block in kernel.blocks.items()}
    kernel = replace(kernel, blocks=blocks, registers={**kernel.registers, **_REGISTERS})
    if as_arguments:
        added = tuple(ptx.Variable.of(f".param .u32 {symbol}") for symbol in symbols.values())
        module = replace(module, kernel=replace(kernel, parameters=kernel.parameters + added))
    else:
        module = replace(module, kernel=kernel, holes=tuple(symbols.values()))
    needed: set[object] = {step for step, _ in symbols}
    for step in reversed(steps):
        if step in needed:
            needed.update(step.sources)
    holes = {symbol: place for place, symbol in symbols.items()}
    return module, Recipe(tuple(step for step in steps if step in needed), holes)
