"""Which launch values each register depends on, and so which of them shape the loops."""

import functools
from collections import defaultdict
from collections.abc import Mapping

from mlsys_kit.binopt import flow, ptx
from mlsys_kit.binopt.ptx import KernelError
from mlsys_kit.binopt.source import Program

DIMENSIONS = {
    f"%{register}.{axis}": f"{name}.{axis}"
    for register, name in (("nctaid", "gridDim"), ("ntid", "blockDim"))
    for axis in "xyz"
}
SIZE_OF = {size.replace("%n", "%"): size for size in DIMENSIONS}  # %tid.x is less than %ntid.x
THREAD = "this thread"  # stands for its place in the grid
VARYING = "any value"  # stands for memory, and for whatever else no launch value predicts
MAX_FIXED_VALUE = 16


def dependencies(function: ptx.Function) -> dict[str, set[str]]:
    """For each register, the parameters, special registers and variables that flow into it.

    The order of instructions is ignored, and so are branches: a counter that starts at 0 depends on nothing.
    """
    found: dict[str, set[str]] = {register: set() for register in function.registers}
    readers: dict[str, list[str]] = defaultdict(list)
    for instruction in function.instructions():
        written, read = flow.touches(instruction)
        for name in read if flow.is_pure(instruction.opcode) else [VARYING]:
            readers[name] += written & found.keys()
    pending = [(name, {name}) for name in readers if name not in found]
    while pending:
        name, sources = pending.pop()
        for register in readers[name]:
            if new := sources - found[register]:
                found[register] |= new
                pending.append((register, new))
    return found


class Analysis:
    """What is known of a kernel before any values are. A kernel that must not be rewritten is refused."""

    def __init__(self, program: Program) -> None:
        _check_rewritable(program)
        self.program, self.kernel = program, program.module.kernel
        self.blocks = flow.ordered(self.kernel.blocks)
        self.loops = flow.loops(self.blocks)
        self.names = DIMENSIONS | dict.fromkeys(SIZE_OF, THREAD)
        self.names |= {parameter.variable.name: parameter.name for parameter in program.parameters}
        self._dependencies = dependencies(self.kernel)

    def depends_on(self, instruction: ptx.Instruction, last_only: bool = False) -> set[str]:
        """The names of the launch values behind an instruction's operands; perhaps THREAD and VARYING too."""
        read = (
            instruction.operands[-1:] if last_only else flow.touches(instruction)[1].difference(self.blocks)
        )
        sources = {source for name in read for source in self._dependencies.get(name, [name])}
        return {self.names.get(source, VARYING) for source in sources}

    @functools.cached_property
    def bounds(self) -> dict[str, set[str]]:
        """For each loop that can end whatever memory holds, the launch values that end it, or THREAD too."""
        found = {}
        for head, body in self.loops.items():
            exits = map(self.depends_on, flow.exits(self.blocks, body))
            if counted := [names for names in exits if names and VARYING not in names]:
                found[head] = min(counted, key=lambda names: THREAD in names)
        return found

    def shaping(self, values: Mapping[str, int]) -> set[str]:
        """The values that a template fixes: the bounds of loops that are short enough to unroll."""
        small = {name for name, value in values.items() if value <= MAX_FIXED_VALUE}
        return set().union(*(names for names in self.bounds.values() if names <= small))


def _check_rewritable(program: Program) -> None:
    module = program.module
    for instruction in module.kernel.instructions():
        if instruction.opcode.startswith((".", "brx")) and instruction.opcode != ".pragma":
            raise KernelError(f"`{instruction.opcode}` on {program.where(instruction.line)} is not analysed")
    # Each variant is a module with globals of its own, so one that is written would fork the kernel's state.
    state = {name for name, variable in module.variables.items() if variable.space == "global"}
    state = {name for name in state if not name.startswith(("$str", "__unnamed"))}  # string literals
    for function in module.reachable() if state else []:
        sources = dependencies(function)
        for instruction in function.instructions():
            if not flow.is_pure(instruction.opcode) and instruction.name != "ld":
                reached = {
                    source for name in flow.touches(instruction)[1] for source in sources.get(name, [name])
                }
                if written := reached & state:
                    raise KernelError(
                        f"{program.where(instruction.line)} may write the variable {min(written)}"
                    )
