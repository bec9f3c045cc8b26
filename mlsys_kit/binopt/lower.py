"""PTX to LLVM IR for the host. A thread becomes a function, which the loops of `grid` call.

Each register gets a stack slot, which LLVM turns back into a register. Threads run one after another, so
whatever makes them wait for each other (barriers, shared memory, warp operations) is refused.
"""

import re
import struct

from mlsys_kit.binopt import flow, grid, ptx
from mlsys_kit.binopt import llvm_rules as rules
from mlsys_kit.binopt.analysis import dependencies
from mlsys_kit.binopt.ptx import Instruction, KernelError
from mlsys_kit.binopt.source import Program

MAX_LOCAL_BYTES = 256 * 1024  # of one function; it has to fit a thread's stack

_FLOATS = {"f16": "half", "f32": "float", "f64": "double"}
_SPACES = {"global", "local", "const", "param", "to"}
_HINTS = {"nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "uni", "weak", "cta", "gpu", "sys"}
_ORDERINGS = {"volatile", "relaxed", "acquire", "release", "acq_rel"}
_ROUNDINGS = {"rn", "approx", "full", "ftz", "sat", *rules.DIRECTED}
# Operands whose type is not the instruction's, by position among the sources.
_SOURCE_TYPES = {"shl": {1: "u32"}, "shr": {1: "u32"}, "selp": {2: "pred"}}
_SOURCE_TYPES |= {"bfe": {1: "u32", 2: "u32"}, "bfi": {2: "u32", 3: "u32"}}
_ATOMICS = {"add": "add", "and": "and", "or": "or", "xor": "xor", "exch": "xchg"}
_ATOMICS |= {"inc": "uinc_wrap", "dec": "udec_wrap", "min": "min", "max": "max"}


class _Unsupported(Exception):
    pass


def lower(program: Program, module: ptx.Module) -> str:
    """IR that defines `work`, for `hardware.threads`: it runs a range of blocks of one launch."""
    functions = [*module.reachable(), *filter(None, [module.interior])]
    parts = [_Function(program, module, function).text() for function in functions] + [grid.work(module)]
    text = "\n".join(parts)
    parts += [_global(variable) for name, variable in module.variables.items() if f'@"{name}"' in text]
    parts += [helper for name, helper in rules.HELPERS.items() if f"@{name}(" in text]
    calls = re.findall(r"call (\w+) @(?!ptx\.)([\w.]+)\((.*)\)", "\n".join(parts))
    for name, (result, arguments) in {name: (result, given) for result, name, given in calls}.items():
        # LLVM would fold a library function that it knew, and round otherwise than the library.
        opaque = "" if name.startswith("llvm.") else "nobuiltin nounwind willreturn readnone"
        parts.append(
            f"declare {result} @{name}({', '.join(a.split()[0] for a in arguments.split(','))}) {opaque}"
        )
    return "\n".join(parts)


def _type(kind: str) -> str:
    return _FLOATS.get(kind) or f"i{ptx.bits(kind)}"


def _bits_of(operand: str, kind: str) -> int:
    value = ptx.literal(operand)
    if kind[0] == "f" and not operand.lower().startswith("0f" if kind == "f32" else "0d"):
        if operand.lower().startswith("0d") or not re.fullmatch(r"-?[\d.]+(e[-+]?\d+)?", operand):
            raise _Unsupported
        return int.from_bytes(
            struct.pack({"f16": "<e", "f32": "<f", "f64": "<d"}[kind], float(operand)), "little"
        )
    if value is None:
        raise _Unsupported
    return value & ((1 << ptx.bits(kind)) - 1)


def _global(variable: ptx.Variable) -> str:
    width = ptx.bits(variable.type) // 8
    try:
        content = b"".join(
            _bits_of(value, variable.type).to_bytes(width, "little") for value in variable.initial
        )
    except _Unsupported:
        raise KernelError(f"The CPU cannot initialise {variable.name}, which holds addresses.") from None
    size = max(variable.size_bytes, len(content))
    value = 'c"\\' + content.ljust(size, b"\0").hex("\\") + '"' if content else "zeroinitializer"
    return f'@"{variable.name}" = internal global [{size} x i8] {value}, align {variable.align_bytes}'


class _Function:
    def __init__(self, program: Program, module: ptx.Module, function: ptx.Function) -> None:
        self.program, self.module, self.function = program, module, function
        self.is_kernel = function is module.kernel or function is module.interior
        self.lines: list[str] = []
        self.special, self.run_length = grid.special(module), grid.run_length(function)
        self.sources = dependencies(function)
        self.tensors = {parameter.variable.name for parameter in program.parameters if "*" in parameter.type}
        # Told that threads are independent, LLVM also reorders one thread's loads and stores, as if no two
        # pointers were ever equal. That is harmless only if a store is the last that a thread does to memory.
        self.independent = self.is_kernel and flow.stores_last(function.blocks)
        self.memory: dict[str, str] = {}
        for prefix, variables in (
            ("@", module.variables.values()),
            ("%", (*function.returns, *function.parameters, *function.variables)),
        ):
            usable = (v for v in variables if v.space in _SPACES and ".extern" not in v.declaration)
            self.memory |= {variable.name: f'{prefix}"{variable.name}"' for variable in usable}

    def text(self) -> str:
        function, used = self.function, self.function.names()
        if (size := sum(v.size_bytes for v in function.variables if v.space == "local")) > MAX_LOCAL_BYTES:
            raise KernelError(f"The CPU allows {MAX_LOCAL_BYTES:,} bytes of local arrays, not {size:,}.")
        self.lines.append("%.carry = alloca i1")
        self.lines += [
            f'%"{r}" = alloca {_type(kind)}' for r, kind in function.registers.items() if r in used
        ]
        self.lines += [f'%"{v.name}" = alloca [{v.size_bytes} x i8], align 16' for v in function.variables]
        self.lines.append(f'br label %"{next(iter(function.blocks))}"')
        for label, block in function.blocks.items():
            self.lines.append(f'"{label}":')
            for instruction in block:
                try:
                    self._guarded(instruction)
                except (_Unsupported, IndexError, ValueError):  # the last two: operands or types are missing
                    raise KernelError(
                        f"The CPU cannot run `{instruction}` on {self.program.where(instruction.line)}. "
                        "It runs scalar kernels whose threads are independent; launch this one on a GPU."
                    ) from None
        pointers = "".join(f', ptr %"{v.name}"' for v in (*function.returns, *function.parameters))
        inline = "alwaysinline" if self.is_kernel else ""
        header = f'define internal void @"ptx {function.name}"(ptr %.special{pointers}) {inline} {{'
        return "\n".join([header, *self.lines, "}"])

    def _emit(self, text: str) -> str:
        self.lines.append(f"%.{len(self.lines)} = {text}")
        return f"%.{len(self.lines) - 1}"

    def _apply(self, rule: str, kind: str, *sources: str) -> str:
        n, signed = ptx.bits(kind), kind[0] == "s"
        names = {"t": _type(kind), "n": n, "i": f"i{n}", "w": f"i{2 * n}", "f": kind}
        names |= {
            "s": "us"[signed],
            "ext": "sext" if signed else "zext",
            **dict(zip("abcd", sources, strict=False)),
        }
        results: list[str] = []
        for step in rule.split("; "):
            try:
                results.append(self._emit(step.format(*results, **names)))
            except KeyError:
                raise _Unsupported from None
        return results[-1]

    def _convert(self, value: str, old: str, new: str) -> str:
        """The same bits as another type: cut, or extended by the sign of `old`."""
        if _type(old) == _type(new):
            return value
        before, after = ptx.bits(old), ptx.bits(new)
        value = self._emit(f"bitcast {_type(old)} {value} to i{before}") if old[0] == "f" else value
        if before != after:
            change = "trunc" if after < before else "sext" if old[0] == "s" else "zext"
            value = self._emit(f"{change} i{before} {value} to i{after}")
        return self._emit(f"bitcast i{after} {value} to {_type(new)}") if new[0] == "f" else value

    def _read(self, operand: str, kind: str) -> str:
        if declared := self.function.registers.get(operand):
            return self._convert(self._emit(f'load {_type(declared)}, ptr %"{operand}"'), declared, kind)
        if operand.startswith("!"):
            return self._emit(f"xor i1 {self._read(operand[1:], 'pred')}, true")
        if operand.startswith("{"):  # packs its parts, the lowest first
            parts, n = _parts(operand), ptx.bits(kind)
            value, width = "0", n // len(parts)
            for index, part in enumerate(parts):
                wide = self._convert(self._read(part, f"b{width}"), f"b{width}", kind)
                value = self._emit(f"or i{n} {value}, {self._emit(f'shl i{n} {wide}, {index * width}')}")
            return value
        if operand in self.special:
            place = self._emit(f"getelementptr i32, ptr %.special, i32 {self.special.index(operand)}")
            return self._convert(self._emit(f"load i32, ptr {place}"), "u32", kind)
        if operand in self.memory:
            return self._convert(self._emit(f"ptrtoint ptr {self.memory[operand]} to i64"), "u64", kind)
        value = "32" if operand == "WARP_SZ" else str(_bits_of(operand, kind))
        return self._convert(value, f"b{ptx.bits(kind)}", kind)

    def _write(self, operand: str, value: str, kind: str) -> None:
        if operand.startswith("{"):
            parts, n = _parts(operand), ptx.bits(kind)
            for index, part in enumerate(parts):
                self._write(part, self._emit(f"lshr i{n} {value}, {index * n // len(parts)}"), kind)
        elif declared := self.function.registers.get(operand):
            self.lines.append(
                f'store {_type(declared)} {self._convert(value, kind, declared)}, ptr %"{operand}"'
            )
        elif operand != "_":
            raise _Unsupported

    def _pointer(self, operand: str, extra: int = 0, is_global: bool = False) -> str:
        base, offset = ptx.address(operand)
        if base in self.memory:
            start = self.memory[base]
        elif is_global and (tensors := self.sources.get(base, set()) & self.tensors):
            # The same address, as a distance into a tensor: LLVM finds strides in that, and none in a cast.
            tensor = self._emit(f"load i64, ptr {self.memory[min(tensors)]}")
            start = self._apply(rules.INTO_TENSOR, "u64", tensor, self._read(base, "u64"))
        else:
            start = self._emit(f"inttoptr i64 {self._read(base, 'u64')} to ptr")
        return self._emit(f"getelementptr i8, ptr {start}, i64 {offset + extra}")

    def _guarded(self, instruction: Instruction) -> None:
        if not instruction.guard:
            return self._instruction(instruction)
        condition, label = self._read(instruction.guard, "pred"), f".guard{len(self.lines)}"
        self.lines += [f"br i1 {condition}, label %{label}.on, label %{label}.off", f"{label}.on:"]
        self._instruction(instruction)
        self.lines += [f"br label %{label}.off"] * (instruction.name not in ("bra", "ret", "exit"))
        self.lines.append(f"{label}.off:")

    def _instruction(self, instruction: Instruction) -> None:
        name, words, types = ptx.split(instruction.opcode)
        modifiers, operands = [word for word in words if word not in _SPACES | _HINTS], instruction.operands
        if name == "bra" and operands[0] in self.function.blocks:
            self.lines.append(f'br label %"{operands[0]}"')
        elif name == "ret" or (name == "exit" and self.is_kernel):
            self.lines.append("ret void")
        elif "flat" in modifiers and self.run_length:
            self._divide_in_run(name, types[0], *operands)
        elif name == "call":
            self._call(operands)
        elif name in ("membar", "fence"):
            self.lines.append("fence seq_cst")
        elif name in ("ld", "ldu", "st"):
            self._access(name == "st", modifiers, types[0], operands, "global" in words)
        elif name in ("atom", "red"):
            self._atomic(modifiers, types[0], operands if name == "atom" else ("_", *operands))
        elif name in ("addc", "subc", "madc") or "cc" in modifiers:
            self._with_carry(name, modifiers, types[0], operands)
        elif instruction.opcode != ".pragma":
            self._arithmetic(name, [word for word in modifiers if word != "flat"], types, operands)

    def _divide_in_run(self, name: str, kind: str, result: str, dividend: str, divisor: str) -> None:
        sources = self._read("%run", kind), str(int(divisor) // self.run_length), divisor
        self._write(result, self._apply(rules.IN_RUN[name], kind, *sources, self._read(dividend, kind)), kind)

    def _call(self, operands: tuple[str, ...]) -> None:
        (callee, *others) = (operand for operand in operands if not operand.startswith("("))
        passed = [name for operand in operands if operand.startswith("(") for name in _parts(operand)]
        if others or callee not in self.module.functions or not self.memory.keys() >= set(passed):
            raise _Unsupported
        pointers = "".join(f", ptr {self.memory[name]}" for name in passed)
        self.lines.append(f'call void @"ptx {callee}"(ptr %.special{pointers})')

    def _access(
        self, stores: bool, modifiers: list[str], kind: str, operands: tuple[str, ...], is_global: bool
    ) -> None:
        if set(modifiers) - {"v2", "v4", "volatile"}:
            raise _Unsupported
        values, place = operands[::-1] if stores else operands
        access = f"{'volatile ' * ('volatile' in modifiers)}{_type(kind)}"
        # A local array is not independent: the threads of a loop take turns in one stack slot.
        notes = f"align 1, {grid.INDEPENDENT}" if is_global and self.independent else "align 1"
        for index, value in enumerate(_parts(values)):
            pointer = self._pointer(place, index * ptx.bits(kind) // 8, is_global)
            if stores:
                self.lines.append(f"store {access} {self._read(value, kind)}, ptr {pointer}, {notes}")
            else:
                self._write(value, self._emit(f"load {access}, ptr {pointer}, {notes}"), kind)

    def _atomic(self, modifiers: list[str], kind: str, operands: tuple[str, ...]) -> None:
        (operation,) = set(modifiers) - _ORDERINGS
        pointer = self._pointer(operands[1])
        sources = ", ".join(f"{_type(kind)} {self._read(operand, kind)}" for operand in operands[2:])
        if operation == "cas":
            pair = self._emit(f"cmpxchg ptr {pointer}, {sources} seq_cst seq_cst")
            old = self._emit(f"extractvalue {{{_type(kind)}, i1}} {pair}, 0")
        elif operation in _ATOMICS:
            prefix = "f" if kind[0] == "f" else "u" * (kind[0] == "u" and operation in ("min", "max"))
            old = self._emit(f"atomicrmw {prefix}{_ATOMICS[operation]} ptr {pointer}, {sources} seq_cst")
        else:
            raise _Unsupported
        self._write(operands[0], old, kind)

    def _with_carry(self, name: str, modifiers: list[str], kind: str, operands: tuple[str, ...]) -> None:
        """Long arithmetic, as in the argument reduction of `sin`: done twice as wide, to see the carry."""
        sources, n = [self._read(operand, kind) for operand in operands[1:]], ptx.bits(kind)
        if name.startswith("mad"):
            sources = [self._apply(rules.INTEGER[f"mul.{modifiers[0]}"], kind, *sources[:2]), sources[2]]
        wide = [self._emit(f"zext i{n} {source} to i{2 * n}") for source in sources]
        carry = self._emit(f"zext i1 {self._emit('load i1, ptr %.carry')} to i{2 * n}") if name[3:] else "0"
        operation = "sub" if name.startswith("sub") else "add"
        total = self._apply(
            f"{operation} {{w}} {{a}}, {{b}}; {operation} {{w}} {{0}}, {{c}}", kind, *wide, carry
        )
        if "cc" in modifiers:
            self.lines.append(
                f"store i1 {self._apply('lshr {w} {a}, {n}; trunc {w} {0} to i1', kind, total)}, ptr %.carry"
            )
        self._write(operands[0], self._emit(f"trunc i{2 * n} {total} to i{n}"), kind)

    def _arithmetic(
        self, name: str, modifiers: list[str], types: list[str], operands: tuple[str, ...]
    ) -> None:
        kind, wide = types[-1], f"{types[-1][0]}{2 * ptx.bits(types[-1])}"
        special = {2: wide} if "wide" in modifiers else _SOURCE_TYPES.get(name, {})
        sources = [self._read(operand, special.get(i, kind)) for i, operand in enumerate(operands[1:])]
        if "ftz" in modifiers and kind == "f32":
            sources = [self._apply(rules.FLUSH, kind, source) for source in sources]
        result = "pred" if name == "setp" else "u32" if name in ("popc", "clz", "bfind") else types[0]
        result = wide if "wide" in modifiers else result
        floating = "f" in (kind[0], types[0][0])
        rest = [word for word in modifiers if not (floating and word in _ROUNDINGS)]
        direction = next((word for word in modifiers if word in rules.DIRECTED), None)
        if direction and not rest:
            value = self._directed(name, direction, result, kind, sources)
        elif name == "cvt":
            value = self._cvt(rest, result, kind, *sources)
        else:
            key, table = ".".join([name, *rest]), rules.FLOAT if floating else rules.INTEGER
            sign = kind if floating else "s" if kind[0] == "s" else "u"
            rule = rules.ANY.get(key) or table.get(key) or table.get(f"{key}.{sign}")
            if rule is None:
                raise _Unsupported
            value = self._apply(rule, kind, *sources)
        if "ftz" in modifiers and result == "f32":
            value = self._apply(rules.FLUSH, result, value)
        if "sat" in modifiers and result[0] == "f":
            value = self._apply(rules.SATURATE, result, value)
        self._write(operands[0], value, result)

    def _cvt(self, modifiers: list[str], new: str, old: str, value: str) -> str:
        for word in modifiers:
            if word not in rules.TO_WHOLE:
                raise _Unsupported
            value = self._apply(f"call {{t}} @llvm.{rules.TO_WHOLE[word]}.{{f}}({{t}} {{a}})", old, value)
        if old == new or "f" not in (old[0], new[0]):
            return self._convert(value, old, new)
        if new[0] != "f":
            n, sign = ptx.bits(new), new[0].replace("s", "si").replace("u", "ui")
            whole = self._emit(f"call i{n} @llvm.fpto{sign}.sat.i{n}.{old}({_type(old)} {value})")
            for_nan = 1 << (n - 1) if n == 64 or old == "f64" else 0
            return self._emit(
                f"select i1 {self._apply('fcmp uno {t} {a}, {a}', old, value)}, i{n} {for_nan}, i{n} {whole}"
            )
        change = (
            f"{old[0]}itofp" if old[0] != "f" else "fpext" if ptx.bits(old) < ptx.bits(new) else "fptrunc"
        )
        return self._emit(f"{change} {_type(old)} {value} to {_type(new)}")

    def _directed(self, name: str, direction: str, new: str, old: str, sources: list[str]) -> str:
        """The exact result is written as a sum of two doubles, and then rounded."""
        terms = [self._cvt([], "f64", old, source) for source in sources]
        if name in ("mul", "fma") and old == "f32":
            terms[:2] = [self._emit(f"fmul double {terms[0]}, {terms[1]}")]
        elif name == "sub":
            terms[1] = self._emit(f"fneg double {terms[1]}")
        elif name != "add" and (name != "cvt" or old in ("s64", "u64")):
            raise _Unsupported
        first, second = [*terms, "-0.0"][:2]
        total = self._emit(f"fadd double {first}, {second}")
        nearest = self._cvt([], new, "f64", total)
        lost = self._emit(f"fsub double {total}, {self._cvt([], 'f64', new, nearest)}")
        error = self._emit(f"fadd double {lost}, {self._apply(rules.SUM_ERROR, 'f64', first, second)}")
        return self._apply(rules.DIRECTED[direction], new, nearest, error)


def _parts(operand: str) -> list[str]:
    return operand.strip("{}()").replace(",", " ").split()
