"""Partial evaluation: run the kernel once with only its determined values, and keep what is left to do.

A register holds an int if its value is fixed, a `Determined` if the host can compute it from values that
will be patched in, and at most a `Range` if it varies. With `width` a hole and `k` fixed at 2:

    ld.param.u32 %r1, [width]                    mov.u32 %r2, hole0         // width * 2, from the host
    ld.param.u32 %r9, [k]                        add.s32 %r4, %r3, %r2
    mul.lo.s32   %r2, %r1, %r9          ->
    add.s32      %r4, %r3, %r2

Every known result is written as a `mov`, so no register ever lacks its value; most are then dead and go.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

from mlsys_kit.binopt import arithmetic, division, flow, ptx, ranges
from mlsys_kit.binopt.analysis import DIMENSIONS, SIZE_OF, THREAD, Analysis
from mlsys_kit.binopt.holes import Determined, Recipe, Value, with_holes
from mlsys_kit.binopt.ptx import Instruction
from mlsys_kit.binopt.ranges import Range

MAX_UNROLLED_INSTRUCTIONS = 3000  # for one loop, before dead code goes
MAX_UNROLLED_BY_RANGE = 8  # iterations of a loop that each thread counts in its own way

State = dict[str, Value | Range]
_CHEAP = ("add", "sub", "mul", "mad", "shl", "cvt")


class Finding(NamedTuple):
    kind: str  # "hoisted value", "division", "loop bound" or "dead branch"
    instruction: Instruction


@dataclass(frozen=True)
class Specialized:
    module: ptx.Module
    recipe: Recipe
    findings: frozenset[Finding]


def specialize(
    analysis: Analysis, fixed: Mapping[str, int], holes: Collection[str], as_arguments: bool, for_llvm: bool
) -> Specialized:
    """The kernel for launches that have the `fixed` values and on which the host knows those of `holes`.

    LLVM divides well by a constant, and learns the result's range. NVIDIA's assembler does not.
    """
    evaluator = _Evaluator(analysis, fixed, holes, for_llvm)
    kernel = evaluator.kernel()
    sizes = {register: fixed[name] for register, name in DIMENSIONS.items() if name in fixed}
    module = replace(analysis.program.module, kernel=kernel, kernel_text="", sizes=sizes)
    if for_llvm and not holes:
        module = replace(module, interior=_interior(analysis, fixed, kernel))
    module, recipe = with_holes(module, list(evaluator.determined.values()), as_arguments)
    return Specialized(module, recipe, frozenset(evaluator.findings))


def _interior(analysis: Analysis, fixed: Mapping[str, int], kernel: ptx.Function) -> ptx.Function | None:
    """Only a last block fails `i < n`. The test costs a GPU nothing, but makes a CPU mask every vector."""
    fewer = {name: size - 1 for name, size in fixed.items() if name.startswith("gridDim") and size > 1}
    if not (fewer and _tests(kernel)):
        return None
    evaluator = _Evaluator(analysis, fixed, (), for_llvm=True)
    evaluator.indices = _indices({**fixed, **fewer})
    interior = replace(evaluator.kernel(), name=f"interior of {kernel.name}")
    return interior if _tests(interior) < _tests(kernel) else None


def _tests(kernel: ptx.Function) -> int:
    return sum(instruction.name == "setp" for instruction in kernel.instructions())


def _indices(sizes: Mapping[str, int]) -> dict[str, Range]:
    """The ranges of `%tid.x` and its kin."""
    counts = {index: sizes.get(DIMENSIONS[size], 0) for index, size in SIZE_OF.items()}
    return {index: ranges.between(0, count - 1) for index, count in counts.items() if 0 < count < 1 << 31}


class _Evaluator:
    def __init__(
        self,
        analysis: Analysis,
        fixed: Mapping[str, int],
        holes: Collection[str],
        for_llvm: bool,
    ) -> None:
        self.analysis, self.fixed, self.for_llvm = analysis, fixed, for_llvm
        self.registers = {**analysis.kernel.registers, **division.REGISTERS}
        self.determined: dict[tuple[object, ...], Determined] = {}
        widths = {
            parameter.name: 8 * parameter.variable.size_bytes for parameter in analysis.program.parameters
        }
        known: dict[str, Value] = dict(fixed)
        known |= {name: self._intern("mov.b64", (name,), widths.get(name, 32)) for name in holes}
        self.launch = {symbol: known[name] for symbol, name in analysis.names.items() if name in known}
        self.indices = _indices(fixed)
        # Loops worth trying to unroll. One that fails is not tried again.
        self.unrollable = {head for head, names in analysis.bounds.items() if names <= {THREAD, *fixed}}
        self.loop_exits = {
            jump for body in analysis.loops.values() for jump in flow.exits(analysis.blocks, body)
        }
        self.output: list[tuple[str, list[Instruction]]] = []
        self.findings: list[Finding] = []
        self.copies: Counter[str] = Counter()  # how often each block has been written
        self.arrivals: dict[str, State] = {next(iter(analysis.blocks)): {}}  # at blocks not yet written
        self.unrolling = 0  # how many open loops are being unrolled
        self.rolled: frozenset[str] = frozenset()  # heads of the open loops that stay loops

    def kernel(self) -> ptx.Function:
        self.walk(list(self.analysis.blocks))
        blocks = flow.without_dead_code(dict(self.output))
        return replace(self.analysis.kernel, registers=self.registers, blocks=blocks)

    def walk(self, labels: list[str]) -> None:
        """Visit the blocks that something jumps to. The first is the kernel's entry or a loop's head."""
        self._block(labels[0])
        for label in labels[1:]:
            if label in self.arrivals:
                (self._loop if label in self.analysis.loops else self._block)(label)

    def _loop(self, head: str) -> None:
        body = self.analysis.loops[head]
        if head in self.unrollable and self._unroll(body):
            return
        self.unrollable.discard(head)
        # One copy serves every iteration, so it may assume nothing of a register that the loop writes.
        written = {name for label in body for i in self.analysis.blocks[label] for name in flow.touches(i)[0]}
        self.arrivals[head] = {
            name: value for name, value in self.arrivals[head].items() if name not in written
        }
        self.rolled |= {head}
        self.walk(body)
        self.rolled -= {head}

    def _unroll(self, body: list[str]) -> bool:
        """Write iterations until none jumps back. If that takes too many, take them all back."""
        blocks, findings = len(self.output), len(self.findings)
        before = self.copies.copy(), self.arrivals.copy()
        size, head = 0, body[0]
        by_range = THREAD in self.analysis.bounds[head]
        self.unrolling += 1
        for _ in range(MAX_UNROLLED_BY_RANGE if by_range else MAX_UNROLLED_INSTRUCTIONS):
            start = len(self.output)
            self.walk(body)
            size += sum(len(block) for _, block in self.output[start:])
            if head not in self.arrivals or size > MAX_UNROLLED_INSTRUCTIONS:
                break
        self.unrolling -= 1
        if head not in self.arrivals:
            return True
        del self.output[blocks:], self.findings[findings:]
        self.copies, self.arrivals = before
        return False

    def _block(self, label: str) -> None:
        state = dict(self.arrivals.pop(label))
        self.output.append((f"{label}_{self.copies[label]}", []))
        self.copies[label] += 1
        for instruction in self.analysis.blocks[label]:
            condition = state.get(instruction.guard.lstrip("!"))
            if isinstance(condition, int):
                kind = "loop bound" if instruction in self.loop_exits else "dead branch"
                self.findings.append(Finding(kind, instruction))
                if bool(condition) == instruction.guard.startswith("!"):
                    continue
                instruction = instruction._replace(guard="")
            if instruction.name == "bra":
                self._jump(instruction, state)
                if not instruction.guard:
                    return
            elif instruction.opcode != ".pragma" or label in self.rolled:
                self._evaluate(instruction, state)

    def _jump(self, jump: Instruction, state: State) -> None:
        (target,) = jump.operands
        backward = target in self.rolled
        if not backward:  # where paths meet, only what they agree on is still known
            other = self.arrivals.get(target, state)
            self.arrivals[target] = dict(state.items() & other.items())
        self._emit(jump._replace(operands=(f"{target}_{self.copies[target] - backward}",)))

    def _evaluate(self, instruction: Instruction, state: State) -> None:
        opcode, operands, guard, line = instruction
        sources: list[Value | None]
        if instruction.name == "ld" and (symbol := self._parameter(instruction)):
            kind = opcode.rpartition(".")[2]  # a load into a wider register converts
            widens = self.registers[operands[0]][1:] != kind[1:]
            opcode, sources = f"cvt.{kind}.{kind}" if widens else "mov.b64", [self.launch[symbol]]
        else:
            sources = [self._operand(operand, state) for operand in operands[1:]]
        if guard or not operands or operands[0] not in self.registers or not arithmetic.rule(opcode):
            self._keep(instruction, [], state)
        elif (value := self._result(instruction, opcode, sources)) is not None:
            self._assign(operands[0], value, state, line)
            if instruction.name not in ("ld", "mov") and operands[0] not in division.REGISTERS:
                self.findings.append(Finding("hoisted value", instruction))
        else:
            self._varying(instruction, sources, state)

    def _varying(self, instruction: Instruction, sources: list[Value | None], state: State) -> None:
        """Arithmetic that the host cannot do. The ranges of its operands may still settle or simplify it."""
        opcode, (register, *operands), _, line = instruction
        known = [
            state.get(operand, self.indices.get(operand)) if source is None else source
            for operand, source in zip(operands, sources, strict=True)
        ]
        span = ranges.result(opcode, known)
        if span and span.least == span.most:
            self._assign(register, span.least % (1 << ptx.bits(self.registers[register])), state, line)
            return
        if opcode in division.OPCODES and sources[1] is not None:
            self._divide(instruction, sources, known[0] if span else None, state)
        elif self.for_llvm and ranges.is_exact(opcode, known):
            self._keep(instruction._replace(opcode=opcode + ".exact"), sources, state)
        else:
            self._keep(instruction, sources, state)
        # `cvt` may write a register that is wider than its type.
        if span and (instruction.name != "cvt" or opcode.split(".")[1][1:] == self.registers[register][1:]):
            state[register] = span

    def _divide(
        self, instruction: Instruction, sources: list[Value | None], dividend: object, state: State
    ) -> None:
        """Division by a determined value. `dividend` is a Range only if the divisor is fixed and positive."""
        self.findings.append(Finding("division", instruction))
        opcode, (result, *operands), _, line = instruction
        divisor = sources[1]
        natural = isinstance(dividend, Range) and dividend.least >= 0 and divisor != 1
        if not (self.for_llvm and isinstance(divisor, int)):
            for step in division.sequence(opcode, result, operands[0], operands[1], natural):
                self._evaluate(Instruction(*step, line=line), state)
        elif natural:  # `.flat` is ours, and tells `grid` that the dividend is the thread's number
            flat = divisor < 1 << 31 and ranges.is_flat(dividend, self.indices)
            opcode = opcode.replace(".s", ".u") + ".flat" * flat
            self._keep(Instruction(opcode, (result, operands[0], str(divisor)), line=line), [], state)
        else:
            self._keep(instruction, sources, state)

    def _result(self, instruction: Instruction, opcode: str, sources: list[Value | None]) -> Value | None:
        """The instruction's result, if it is for the host to compute."""
        known = tuple(source for source in sources if source is not None)
        if len(known) < len(sources):
            return None
        bits = ptx.bits(self.registers[instruction.operands[0]])
        if all(isinstance(source, int) for source in known):
            return arithmetic.compute(opcode, known, bits)
        # Holes for each iteration's offsets would slow the patch, and loading one costs as much as adding.
        if self.unrolling and instruction.name in _CHEAP:
            return None
        return self._intern(opcode, known, bits)

    def _keep(self, instruction: Instruction, sources: list[Value | None], state: State) -> None:
        """Leave the instruction to the device, with fixed integers as immediates."""
        if sources and instruction.name != "cvt" and not re.search(r"\.f\d", instruction.opcode):
            result, *operands = instruction.operands
            instruction = instruction._replace(operands=(result, *map(self._spell, sources, operands)))
        self._emit(instruction)
        for name in flow.touches(instruction)[0]:
            state.pop(name, None)

    def _parameter(self, load: Instruction) -> str | None:
        """The kernel's parameter that this instruction loads from its first byte, if it does."""
        if not load.opcode.startswith("ld.param") or load.operands[0] not in self.registers:
            return None
        symbol, offset = ptx.address(load.operands[1])
        return symbol if offset == 0 and symbol in self.launch else None

    def _operand(self, operand: str, state: State) -> Value | None:
        if operand in self.registers:
            value = state.get(operand)
            return None if isinstance(value, Range) else value
        return self.launch.get(operand) if operand in DIMENSIONS else ptx.literal(operand)

    def _intern(self, opcode: str, sources: tuple[Value | str, ...], bits: int) -> Determined:
        """The same computation is the same object, so it needs one hole and survives where paths meet."""
        if opcode.startswith("mov") and isinstance(sources[0], Determined) and sources[0].bits == bits:
            return sources[0]
        key = (opcode, sources, bits)
        return self.determined.setdefault(key, Determined(len(self.determined), opcode, sources, bits))

    def _spell(self, value: Value | None, operand: str) -> str:
        kind = self.registers.get(operand, "pred")
        is_immediate = isinstance(value, int) and kind != "pred"
        return str(arithmetic.as_integer(cast(int, value), f"s{ptx.bits(kind)}")) if is_immediate else operand

    def _assign(self, register: str, value: Value, state: State, line: int) -> None:
        state[register] = value
        kind = self.registers[register]
        if isinstance(value, Determined):
            text = value.placeholder
        elif kind in ("f32", "f64"):
            text = f"0f{value:08X}" if kind == "f32" else f"0d{value:016X}"
        else:
            text = str(arithmetic.as_integer(value, f"s{ptx.bits(kind)}"))
        self._emit(Instruction(f"mov.{kind.replace('f16', 'b16')}", (register, text), line=line))

    def _emit(self, instruction: Instruction) -> None:
        self.output[-1][1].append(instruction)
