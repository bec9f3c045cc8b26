"""PTX as data: a module of functions, each a dict of basic blocks. `parse` reads it and `str` prints it.

Operands stay the strings that PTX spells, such as `%r1`, `[%rd2+4]` and `{%f1, %f2}`. The parser knows no
instruction but the jumps, so whatever a GPU can run passes through it.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

NAME = re.compile(r"(?<![\w$.])[A-Za-z_$%][\w$]*(?:\.[xyz]\b)?")
TYPE = re.compile(r"pred|[bsuf](?:8|16|32|64)")

_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)
_FUNCTION = re.compile(
    r"(?:\.(?:visible|weak|extern)\s+)*\.(entry|func)\s*(?:\(([^()]*)\))?\s*([\w$]+)\s*(?:\(([^()]*)\))?([^{;]*)"
)
_STATEMENT = re.compile(r"\s*([{}]|[\w$]+\s*:(?!:)|\.loc\b[^\n]*|[^;]*;)")
_INSTRUCTION = re.compile(r"(?:@(\S+)\s+)?([\w.:]*)(.*);", re.DOTALL)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|\([^)]*\)|[^,\s][^,]*")
_VARIABLE = re.compile(r"((?:\.[\w:]+\s*(?:\d+\s+)?)+)([\w$%]+)\s*((?:\[\d*\])*)\s*(?:=(.*))?", re.DOTALL)
_GLOBAL = re.compile(
    r"^[ \t]*((?:\.(?:visible|weak|extern)\s+)*\.(?:global|const|shared)\s[^;]*);", re.MULTILINE
)


class KernelError(ValueError):
    """A kernel cannot be compiled, or cannot run where it was launched."""


class Instruction(NamedTuple):
    opcode: str
    operands: tuple[str, ...] = ()
    guard: str = ""  # `%p1` or `!%p1`
    line: int = 0  # in the user's source

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]

    def __str__(self) -> str:
        return (
            f"{f'@{self.guard} ' if self.guard else ''}{self.opcode} {', '.join(self.operands)}".strip() + ";"
        )


Blocks = dict[str, list[Instruction]]
"""By label, the entry first. Each ends in `bra`, `ret` or `exit`, perhaps after one guarded `bra`."""


@dataclass(frozen=True)
class Variable:
    """Named memory: a parameter, a local array or a global."""

    declaration: str
    name: str
    space: str
    type: str
    size_bytes: int
    align_bytes: int
    initial: tuple[str, ...]

    @staticmethod
    def of(declaration: str) -> "Variable":
        match = _VARIABLE.fullmatch(declaration.strip())
        if not match:
            raise KernelError(f"Cannot read the PTX declaration `{declaration.strip()[:80]}`.")
        qualifiers, name, extents, initial = match.groups()
        space = re.search(r"\.(param|local|shared|global|const|reg)\b", qualifiers)
        kind = next(filter(TYPE.fullmatch, re.findall(r"\w+", qualifiers)), "b64")
        size = element = max(bits(kind) // 8, 1)
        for extent in re.findall(r"\d+", extents):
            size *= int(extent)
        # After `.ptr`, an alignment describes what is pointed to.
        align = re.search(r"\.align\s+(\d+)", qualifiers.partition(".ptr")[0])
        values = tuple(re.findall(r"[^\s,{}]+", initial or ""))
        return Variable(
            match[0], name, space[1] if space else "", kind, size, int(align[1]) if align else element, values
        )


@dataclass(frozen=True)
class Function:
    name: str
    returns: tuple[Variable, ...]
    parameters: tuple[Variable, ...]
    directives: str  # such as `.maxntid 256`
    variables: tuple[Variable, ...]
    registers: Mapping[str, str]  # name -> type
    blocks: Blocks

    def instructions(self) -> Iterator[Instruction]:
        return itertools.chain.from_iterable(self.blocks.values())

    def names(self) -> set[str]:
        """Every register, variable, label and function that the code mentions."""
        return set(NAME.findall(" ".join(" ".join((i.guard, *i.operands)) for i in self.instructions())))

    def listing(self) -> list[str | Instruction]:
        """Labels and instructions, less the jumps to the next line and the labels that nothing jumps to."""
        following = dict(itertools.pairwise(self.blocks))
        blocks = {
            label: block[:-1] if block[-1][:2] == ("bra", (following.get(label),)) else block
            for label, block in self.blocks.items()
        }
        targets = {i.operands[0] for block in blocks.values() for i in block if i.name == "bra"}
        return [item for label, block in blocks.items() for item in [label] * (label in targets) + block]

    def __str__(self) -> str:
        used = self.names()
        lines = [f".reg .{kind} {name};" for name, kind in self.registers.items() if name in used]
        lines += [f"{variable.declaration};" for variable in self.variables]
        lines += [f"{item}:" if isinstance(item, str) else f"  {item}" for item in self.listing()]
        parameters = ",\n  ".join(parameter.declaration for parameter in self.parameters)
        return "\n".join(
            [f".visible .entry {self.name}(\n  {parameters})", self.directives, "{", *lines, "}"]
        )


@dataclass(frozen=True)
class Module:
    """One kernel, with the functions and variables around it."""

    preamble: str  # the text of everything but kernels
    variables: Mapping[str, Variable]
    functions: Mapping[str, Function]
    kernel: Function
    kernel_text: str = ""  # as it was written, until it is rewritten
    holes: tuple[str, ...] = ()  # symbols whose addresses stand for numbers
    sizes: Mapping[str, int] = field(default_factory=dict)  # those it was specialised for, as `%ntid.x`
    interior: Function | None = None  # a simpler kernel, right for blocks that are not last along any axis

    def reachable(self) -> list[Function]:
        """The kernel and whatever it calls."""
        found = [self.kernel]
        for function in found:
            names = sorted(function.names() - {known.name for known in found})
            found += [self.functions[name] for name in names if name in self.functions]
        return found

    def __str__(self) -> str:
        holes = [f".visible .global .align 1 .b8 {hole}[1];" for hole in self.holes]
        text = "\n".join([self.preamble, *holes, self.kernel_text or str(self.kernel)])
        text = re.sub(r"\.(?:loc|file)\s[^\n]*|\.section[^{]*\{[^}]*\}", "", text)
        return "\n".join(line for line in text.splitlines() if line.strip())


def bits(kind: str) -> int:
    return 1 if kind == "pred" else int(kind[1:])


def split(opcode: str) -> tuple[str, list[str], list[str]]:
    """`cvt.rn.f32.s32` is ("cvt", ["rn"], ["f32", "s32"]): a name, modifiers and types."""
    name, *rest = opcode.split(".")
    return name, [word for word in rest if not TYPE.fullmatch(word)], list(filter(TYPE.fullmatch, rest))


def literal(operand: str) -> int | None:
    """An integer, or the bits of a float written in hexadecimal. None for any other operand."""
    if re.fullmatch(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}", operand):
        return int(operand[2:], 16)
    return (
        int(operand.rstrip("U"), 0) if re.fullmatch(r"-?(0|[1-9]\d*|0[xX][0-9a-fA-F]+)U?", operand) else None
    )


def address(operand: str) -> tuple[str, int]:
    """`[%rd1+-4]` is ("%rd1", -4)."""
    base, _, offset = operand.strip("[] ").partition("+")
    return base.strip(), int(offset or "0", 0)


def offsets(variables: Iterable[Variable]) -> list[int]:
    """Where each variable starts when they are laid out as a C struct, and then where the last one ends."""
    starts, end = [], 0
    for variable in variables:
        starts.append(end + -end % variable.align_bytes)
        end = starts[-1] + variable.size_bytes
    return [*starts, end]


def parse(text: str, source_file: str | None = None) -> dict[str, Module]:
    """A module for each kernel. Lines are those of `source_file` by the `.loc` directives, or else of `text`.

    Float arithmetic gets an explicit `.rn`. Without it the assembler may fuse a multiplication with an
    addition in one variant and not in another, and their last bits would differ.
    """
    text = _COMMENT.sub(lambda found: found[1] or "\n" * found[0].count("\n"), text)
    text = re.sub(
        r"(?<![\w.])(add|sub|mul)((?:\.ftz)?(?:\.sat)?\.b?f(?:16|16x2|32|32x2|64))\b", r"\1.rn\2", text
    )
    file = source_file and re.search(rf'\.file\s+(\d+)\s+"{re.escape(source_file)}"', text)
    preamble, outside, functions, kernels, position = "", "", {}, [], 0
    while header := _FUNCTION.search(text, position):
        kind, returns, name, parameters, directives = header.groups()
        before, position = text[position : header.start()], header.end() + 1
        preamble, outside = preamble + before, outside + before
        if not text.startswith(";", header.end()):  # a prototype has no body
            body = _Body(text, position, file[1] if file else None)
            position = body.position
            head = (name, _declarations(returns), _declarations(parameters), directives.strip())
            function = Function(*head, tuple(body.variables), body.registers, body.blocks())
            if kind == "entry":
                kernels.append((function, text[header.start() : position]))
                continue
            functions[name] = function
        preamble += text[header.start() : position]
    variables = {v.name: v for v in map(Variable.of, _GLOBAL.findall(outside + text[position:]))}
    return {
        kernel.name: Module(preamble + text[position:], variables, functions, kernel, written)
        for kernel, written in kernels
    }


def _declarations(text: str | None) -> tuple[Variable, ...]:
    return tuple(Variable.of(part) for part in (text or "").split(",") if part.strip())


@dataclass
class _Scope:
    start: int  # its first item
    registers: dict[str, str] = field(default_factory=dict)  # `%r<9>` is kept as `%r<`
    variables: list[Variable] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)


class _Body:
    """Reads from an opening brace to its partner. Inner braces go, and their names are made unique."""

    def __init__(self, text: str, position: int, file: str | None) -> None:
        self.items: list[Instruction] = []  # a label is an instruction with the opcode ":"
        self.registers: dict[str, str] = {}
        self.variables: list[Variable] = []
        scopes, text_line, source_line = [_Scope(0)], text.count("\n", 0, position) + 1, 0
        while scopes:
            match = _STATEMENT.match(text, position)
            if not match:
                raise KernelError(f"The PTX is cut short, or lacks a semicolon, after line {text_line}.")
            statement, position = match[1], match.end()
            text_line += match[0].count("\n")
            if statement == "{":
                scopes.append(_Scope(len(self.items)))
            elif statement == "}":
                self._close(scopes.pop(), f"_{position}" if scopes else "")
            elif re.match(r"\.loc\b", statement):  # the first place in the user's file, inlined or not
                place = re.search(rf"(?:\.loc|inlined_at)\s+{file}\s+([1-9]\d*)", statement)
                source_line = int(place[1]) if place else source_line
            else:
                self._add(statement, scopes[-1], source_line if file else text_line)
        self.position = position

    def _add(self, statement: str, scope: _Scope, line: int) -> None:
        if statement.endswith(":"):
            scope.labels.append(statement[:-1].strip())
            self.items.append(Instruction(":", (scope.labels[-1],)))
        elif declared := re.fullmatch(rf"\.reg\s*\.({TYPE.pattern})\s+([^;]*);", statement):
            scope.registers |= dict.fromkeys(re.findall(r"(?<![<\d])[\w$%]+<?", declared[2]), declared[1])
        elif statement.startswith((".local", ".shared", ".param")):
            scope.variables.append(Variable.of(statement[:-1]))
        elif parts := _INSTRUCTION.fullmatch(statement):
            operands = tuple(" ".join(operand.split()) for operand in _OPERAND.findall(parts[3]))
            self.items.append(Instruction(parts[2], operands, parts[1] or "", line))

    def _close(self, scope: _Scope, suffix: str) -> None:
        own = {*scope.labels, *(variable.name for variable in scope.variables)}

        def rename(found: re.Match[str]) -> str:
            name = found[0]
            kind = scope.registers.get(name) or scope.registers.get(name.rstrip("0123456789") + "<")
            if kind:
                self.registers[name + suffix] = kind
            return name + suffix if kind or name in own else name

        self.items[scope.start :] = [
            Instruction(opcode, tuple(NAME.sub(rename, o) for o in operands), NAME.sub(rename, guard), line)
            for opcode, operands, guard, line in self.items[scope.start :]
        ]
        self.variables += [Variable.of(NAME.sub(rename, v.declaration)) for v in scope.variables]

    def blocks(self) -> Blocks:
        current: list[Instruction] = []
        blocks = {"$start": current}
        last = [] if self.items and self.items[-1][:3] == ("ret", (), "") else [Instruction("ret")]
        for number, item in enumerate(self.items + last):
            ended = bool(current) and current[-1].name in ("bra", "ret", "exit")
            if item.opcode == ":" or ended:
                label = item.operands[0] if item.opcode == ":" else f"$after{number}"
                if not ended or current[-1].guard:
                    current.append(Instruction("bra", (label,)))
                current = blocks[label] = []
            if item.opcode != ":":
                current.append(item)
        return blocks
