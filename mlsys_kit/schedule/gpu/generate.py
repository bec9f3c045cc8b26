"""A nest and a schedule as a Triton kernel, in which one program computes one block."""

import math
from collections.abc import Iterable

import torch

from mlsys_kit.schedule.expressions import (
    COMBINE,
    IDENTITY,
    Access,
    Affine,
    Call,
    Expr,
    affines,
    free_indices,
    walk,
)
from mlsys_kit.schedule.gpu.launch import Function
from mlsys_kit.schedule.gpu.roles import GROUP_ROWS, product_sides, roles, uses_dot
from mlsys_kit.schedule.nest import Nest
from mlsys_kit.schedule.space import Schedule, ceil_div

_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_FUNCTIONS = {
    **{
        name: f"({{0}} {sign} {{1}})"
        for name, sign in {"add": "+", "sub": "-", "mul": "*", "div": "/"}.items()
    },
    **{name: f"({{0}} {sign} {{1}}).to({{dtype}})" for name, sign in _COMPARISONS.items()},
    **{name: f"tl.{name}({{0}})" for name in ("abs", "cos", "exp", "log", "rsqrt", "sigmoid", "sin", "sqrt")},
    **{name: f"tl.{name}({{0}}, {{1}}, tl.PropagateNan.ALL)" for name in ("maximum", "minimum")},
    "neg": "(-{0})",
    "square": "({0} * {0})",
    "relu": "tl.where({0} < 0, 0, {0})",
    "where": "tl.where({0} != 0, {1}, {2})",
    "tanh": "libdevice.tanh({0})",
    "pow": "libdevice.pow({0}, {1})",
}


def generate(nest: Nest, schedule: Schedule, name: str) -> Function:
    kernel = _Kernel(nest, schedule)
    kernel.locate_block()
    result = kernel.reduce() if nest.reduction else ""
    kernel.store(result)
    lines = [
        f"# {name}({', '.join(nest.tensors)}): {schedule}",
        "@triton.jit",
        f"def {name}({', '.join(kernel.pointers.values())}):",
        *kernel.lines,
    ]
    source = "\n".join(lines) + "\n"
    return Function(name, nest.tensors, source, kernel.block_count, schedule.warps, schedule.stages)


def _type(dtype: torch.dtype) -> str:
    return str(dtype).replace("torch", "tl")


def _number(value: float) -> str:
    return repr(value) if math.isfinite(value) else f'float("{value}")'


class _Kernel:
    """An expression is written over some `axes`: the roles along which the block has more than one value."""

    def __init__(self, nest: Nest, schedule: Schedule) -> None:
        self.nest, self.schedule, self.tiles, self.roles = nest, schedule, schedule.tiles, roles(nest)
        self.sizes = {role: nest.size(indices) for role, indices in self.roles.items()}
        self.counts = {role: ceil_div(size, self.tiles[role]) for role, size in self.sizes.items()}
        self.block_count = math.prod(count for role, count in self.counts.items() if role != "depth")
        self.role_of = {index: role for role, indices in self.roles.items() for index in indices}
        self.axes = tuple(role for role in ("batch", "rows", "columns") if self.tiles[role] > 1)
        self.dtype = _type(nest.compute_dtype)
        # The user's names could be anything, such as `tl`.
        self.pointers = {name: f"t{n}_{_letters(name)}" for n, name in enumerate(nest.tensors)}
        self.names = {index: f"i{n}_{_letters(index)}" for n, index in enumerate(nest.extents)}
        maps = [affine for node in (nest.output, *walk(nest.value)) for affine in affines(node)]
        reach = [abs(a.constant) + sum(abs(step) * nest.extents[i] for i, step in a.terms) for a in maps]
        self.wide = ".to(tl.int64)" if max(*reach, *self.sizes.values()) >= 2**30 else ""
        self.lines: list[str] = []
        self.indent = 1
        self.known: dict[tuple[Expr, tuple[str, ...]], str] = {}

    def write(self, line: str) -> None:
        self.lines.append("    " * self.indent + line)

    def locate_block(self) -> None:
        down, across = self.counts["rows"], self.counts["columns"]
        self.write(f"block = tl.program_id(0){self.wide}")
        numbers = {"batch": f"block // {down * across}", "rows": f"block // {across} % {down}"}
        numbers["columns"] = f"block % {across}"
        if down > 1 and across > 1:
            self.write(f"place = block % {down * across}  # numbered down {GROUP_ROWS} rows, then across")
            self.write(f"top = place // {GROUP_ROWS * across} * {GROUP_ROWS}")
            self.write(f"height = tl.minimum({down} - top, {GROUP_ROWS})")
            numbers["rows"] = f"(top + place % {GROUP_ROWS * across} % height)"
            numbers["columns"] = f"place % {GROUP_ROWS * across} // height"
        for role, number in numbers.items():
            self.positions(role, f"{number} * {self.tiles[role]}")

    def positions(self, role: str, start: str) -> None:
        """The block's places along one side, and from them the value of each of that side's indices."""
        indices = self.roles[role]
        if indices:
            self.write(
                f"{role} = {start}"
                + f" + tl.arange(0, {self.tiles[role]}){self.wide}" * (self.tiles[role] > 1)
            )
        for number, index in enumerate(indices):
            inner = self.nest.size(indices[number + 1 :])
            digit = role + f" // {inner}" * (inner > 1) + f" % {self.nest.extents[index]}" * (number > 0)
            self.write(f"{self.names[index]} = {digit}")

    def reduce(self) -> str:
        reduction, dot = self.nest.reduction, uses_dot(self.nest, self.schedule)
        assert reduction
        axes = self.axes if dot or self.tiles["depth"] == 1 else (*self.axes, "depth")
        identity = _number(IDENTITY[reduction.kind])
        self.write(f"total = tl.full({[self.tiles[role] for role in axes]}, {identity}, {self.dtype})")
        self.write(f"for step in range({self.counts['depth']}):")
        self.indent += 1
        self.positions(
            "depth", f"{'tl.cast(step, tl.int64)' if self.wide else 'step'} * {self.tiles['depth']}"
        )
        if dot:
            sides = sorted(
                product_sides(self.nest), key=lambda side: self.roles["rows"][0] not in free_indices(side)
            )
            a, b = map(self.factor, sides, [("rows", "depth"), ("depth", "columns")])
            self.write(f'total = tl.dot({a}, {b}, total, input_precision="ieee", out_dtype={self.dtype})')
        else:
            term = self.value(reduction.body, axes)
            if ragged := self.inside(["depth"], axes):
                term = f"tl.where({ragged[0]}, {term}, {identity})"
            self.write(f"total = {_FUNCTIONS[COMBINE[reduction.kind]].format('total', term)}")
        self.indent -= 1
        self.known.clear()
        if "depth" in axes:
            last = len(axes) - 1
            across = f"tl.{reduction.kind}(total, {last})"
            if reduction.kind != "sum":  # Triton's own max and min pass over NaN
                across = (
                    f'tl.where(tl.max((total != total).to(tl.int32), {last}) > 0, float("nan"), {across})'
                )
            self.write(f"total = {across}")
        return "total"

    def factor(self, side: Expr, axes: tuple[str, ...]) -> str:
        """One operand of `tl.dot`: a full tile, zero past the end of the reduction."""
        value = self.value(side, axes)
        plain = isinstance(side, Access) and not side.fill and "depth" in map(self.role_of.get, side.indices)
        if not plain and (ragged := self.inside(["depth"], axes)):
            value = f"tl.where({ragged[0]}, {value}, 0)"
        if {*axes} - {self.role_of[index] for index in free_indices(side)}:
            value = f"tl.broadcast_to({value}, {[self.tiles[role] for role in axes]})"
        reads_halves = all(isinstance(s, Access) and s.dtype.itemsize == 2 for s in product_sides(self.nest))
        return f"{value}.to({_type(side.dtype)})" if reads_halves and isinstance(side, Access) else value

    def store(self, result: str) -> None:
        value = self.value(self.nest.value, self.axes, result)
        address, mask = self.address(self.nest.output, self.axes)
        self.write(f"tl.store({address}, {value}{f', {mask}' if mask else ''})")

    def value(self, node: Expr, axes: tuple[str, ...], reduced: str = "") -> str:
        if isinstance(node, float):
            return f"tl.full([], {_number(node)}, {self.dtype})"
        if isinstance(node, Affine):
            return f"tl.cast({self.affine(node, axes)}, {self.dtype})"
        if not isinstance(node, Access | Call):
            return reduced
        if (node, axes) not in self.known:
            if isinstance(node, Call):
                arguments = [self.value(argument, axes, reduced) for argument in node.arguments]
                if node.function == "pow":  # libdevice does not broadcast
                    self.write(f"base, exponent = tl.broadcast({', '.join(arguments)})")
                    arguments = ["base", "exponent"]
                text = _FUNCTIONS[node.function].format(*arguments, dtype=self.dtype)
            else:
                address, mask = self.address(node, axes)
                floating = node.dtype.is_floating_point
                masking = f", {mask}, {_number(node.fill) if floating else 0}" if mask else ""
                text = f"tl.load({address}{masking})"
                wanted = self.dtype if floating else "tl.int64"
                text += f".to({wanted})" * (wanted != _type(node.dtype))
            self.known[node, axes] = f"v{len(self.lines)}"
            self.write(f"{self.known[node, axes]} = {text}")
        return self.known[node, axes]

    def address(self, access: Access, axes: tuple[str, ...]) -> tuple[str, str]:
        """The pointers, and the mask of those that may be used."""
        parts = [self.pointers[access.tensor], self.affine(access.offset, axes)]
        parts += [f"{self.value(lookup, axes)} * {stride}" for lookup, stride in access.lookups]
        tests = self.inside((self.role_of[index] for index in access.indices), axes)
        for subscript, size in access.bounds:
            place = self.affine(subscript, axes)
            tests += [f"({place} >= 0)", f"({place} < {size})"]
        return " + ".join(parts), " & ".join(tests)

    def affine(self, affine: Affine, axes: tuple[str, ...]) -> str:
        terms = [
            self.names[i] + self.spread(self.role_of[i], axes) + f" * {step}" * (step != 1)
            for i, step in affine.terms
        ]
        return f"({' + '.join(terms + [str(affine.constant)] * (affine.constant != 0 or not terms))})"

    def inside(self, used: Iterable[str], axes: tuple[str, ...]) -> list[str]:
        """A test for each of these sides that ends in a ragged tile."""
        ragged = [role for role in dict.fromkeys(used) if self.sizes[role] % self.tiles[role]]
        return [f"({role}{self.spread(role, axes)} < {self.sizes[role]})" for role in ragged]

    def spread(self, role: str, axes: tuple[str, ...]) -> str:
        if role not in axes or len(axes) == 1:
            return ""
        return f"[{', '.join(':' if axis == role else 'None' for axis in axes)}]"


def _letters(name: str) -> str:
    return "".join(letter for letter in name if letter.isascii() and letter.isalnum())
