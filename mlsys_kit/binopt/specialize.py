"""Partial evaluation: run the kernel once with only its determined values, and keep what is left to do.

A register holds an int if its value is fixed, a `Determined` if the host can compute it from values that
will be patched in, and nothing if it varies. With `width` a hole and `k` fixed at 2:

    ld.param.u32 %r1, [width]                    mov.u32 %r2, hole0         // width * 2, from the host
    ld.param.u32 %r9, [k]                        add.s32 %r4, %r3, %r2
    mul.lo.s32   %r2, %r1, %r9          ->
    add.s32      %r4, %r3, %r2

Every known result is written as a `mov`, so no register ever lacks its value; most are then dead and go.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

from mlsys_kit.binopt import arithmetic, division, flow, ptx
from mlsys_kit.binopt.analysis import DIMENSIONS, Analysis
from mlsys_kit.binopt.holes import Determined, Recipe, Value, with_holes
from mlsys_kit.binopt.ptx import Instruction

MAX_UNROLLED_INSTRUCTIONS = 3000  # for one loop, before dead code goes

State = dict[str, Value]
_CHEAP = ("add", "sub", "mul", "mad", "shl", "cvt")
_SIZE_OF = {size.replace("%n", "%"): size for size in DIMENSIONS}  # %tid.x is less than %ntid.x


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
    evaluator = _Evaluator(analysis, fixed, holes, keep_constant_divisors=for_llvm)
    evaluator.walk(list(analysis.blocks))
    blocks = flow.without_dead_code(dict(evaluator.output))
    kernel = replace(analysis.kernel, registers=evaluator.registers, blocks=blocks)
    module = replace(analysis.program.module, kernel=kernel, kernel_text="")
    module, recipe = with_holes(module, list(evaluator.determined.values()), as_arguments)
    return Specialized(module, recipe, frozenset(evaluator.findings))


class _Evaluator:
    def __init__(
        self,
        analysis: Analysis,
        fixed: Mapping[str, int],
        holes: Collection[str],
        keep_constant_divisors: bool,
    ) -> None:
        self.analysis, self.fixed, self.keep_constant_divisors = analysis, fixed, keep_constant_divisors
        self.registers = {**analysis.kernel.registers, **division.REGISTERS}
        self.determined: dict[tuple[object, ...], Determined] = {}
        widths = {
            parameter.name: 8 * parameter.variable.size_bytes for parameter in analysis.program.parameters
        }
        known: dict[str, Value] = dict(fixed)
        known |= {name: self._intern("mov.b64", (name,), widths.get(name, 32)) for name in holes}
        self.launch = {symbol: known[name] for symbol, name in analysis.names.items() if name in known}
        self.loop_exits = {
            jump for body in analysis.loops.values() for jump in flow.exits(analysis.blocks, body)
        }
        self.output: list[tuple[str, list[Instruction]]] = []
        self.findings: list[Finding] = []
        self.copies: Counter[str] = Counter()  # how often each block has been written
        self.arrivals: dict[str, State] = {next(iter(analysis.blocks)): {}}  # at blocks not yet written
        self.unrolling = 0  # how many open loops are being unrolled
        self.rolled: frozenset[str] = frozenset()  # heads of the open loops that stay loops

    def walk(self, labels: list[str]) -> None:
        """Visit the blocks that something jumps to. The first is the kernel's entry or a loop's head."""
        self._block(labels[0])
        for label in labels[1:]:
            if label in self.arrivals:
                (self._loop if label in self.analysis.loops else self._block)(label)

    def _loop(self, head: str) -> None:
        body = self.analysis.loops[head]
        if (
            head in self.analysis.bounds
            and self.analysis.bounds[head] <= self.fixed.keys()
            and self._unroll(body)
        ):
            return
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
        size = 0
        self.unrolling += 1
        while body[0] in self.arrivals and size <= MAX_UNROLLED_INSTRUCTIONS:
            start = len(self.output)
            self.walk(body)
            size += sum(len(block) for _, block in self.output[start:])
        self.unrolling -= 1
        if size > MAX_UNROLLED_INSTRUCTIONS:
            del self.output[blocks:], self.findings[findings:]
            self.copies, self.arrivals = before
        return size <= MAX_UNROLLED_INSTRUCTIONS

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
        elif opcode in division.OPCODES and sources[1] is not None:
            self.findings.append(Finding("division", instruction))
            if isinstance(sources[1], int) and self.keep_constant_divisors:
                self._keep(instruction, sources, state)
            else:
                for step in division.sequence(opcode, *operands):
                    self._evaluate(Instruction(*step, line=line), state)
        else:
            self._keep(instruction, sources, state)
            if opcode == "mov.u32" and isinstance(
                size := self.launch.get(_SIZE_OF.get(operands[1], "")), int
            ):
                # Changes nothing, but tells the compiler the index's range, which settles bounds checks.
                self._emit(Instruction("min.u32", (operands[0], operands[0], str(size - 1)), line=line))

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
        if sources and instruction.name != "cvt" and ".f" not in instruction.opcode:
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
            return state.get(operand)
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
