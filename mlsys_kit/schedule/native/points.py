"""One vector of each fused assignment. The maths of floats is the generator's; this adds the other types."""

from collections.abc import Callable, Mapping

import torch

from mlsys_kit.schedule.cpu.builder import SCALARS, Builder, Int, Vector
from mlsys_kit.schedule.cpu.maths import FLOAT_COMPARISONS, Maths
from mlsys_kit.schedule.native import ir
from mlsys_kit.schedule.native.ir import Buffer, Expr, View

IN_MEMORY = {**SCALARS, torch.bool: "i8", ir.ADDRESS: "i64"}
_IN_REGISTERS = {**IN_MEMORY, torch.bool: "i1"}
_ROUNDINGS = ("floor", "ceil", "trunc", "roundeven", "copysign")
_ON_INTEGERS = {"div": "sdiv", "fmod": "srem"} | {
    name: name for name in ("add", "sub", "mul", "and", "or", "xor")
}
_ON_BOOLEANS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}
_EXTREMES = {"maximum": "smax", "minimum": "smin"}

Place = Callable[[Buffer], str]  # the pointer to a buffer that has no base
Stop = Callable[[str, ir.Failure, str], None]  # stop the program unless an i1 holds, and report an i64


class Point:
    """The straight-line code for one vector of each assignment. Each load and operation is emitted once."""

    def __init__(
        self,
        builder: Builder,
        place: Place,
        position: Mapping[int, Int],
        lanes: int = 1,
        starts: Mapping[View, str] | None = None,
    ) -> None:
        """`position` has the index along each axis that has a loop. Vectors lie along the last axis.

        `starts` has the addresses that were worked out ahead of the loops.
        """
        self.builder, self.place, self.position, self.lanes = builder, place, position, lanes
        self.starts = starts or {}
        self._loaded: dict[Buffer, dict[object, str]] = {}
        self._known: dict[object, str] = {}

    def run(self, group: ir.Fused, stop: Stop) -> None:
        for part in group.parts:
            target = part.target
            if part.failure and part.holds and part.culprit:
                stop(self.scalar(part.holds), part.failure, self.scalar(part.culprit))
            value = self.value(part.value)
            if part.combine and self.lanes > 1 and not target.strides[-1]:
                self._combine_lanes(part.combine, target, value)
                continue
            if part.combine:
                value = self._apply(part.combine, target.dtype, self.value(target), value)
            if part not in group.unstored:
                self._store(target, value)
            self._loaded[target.buffer] = {self._key(target): value}

    def scalar(self, node: Expr) -> str:
        """Of a point with one lane."""
        return self._once(f"extractelement {self._kind(node.dtype)} {self.value(node)}, i32 0")

    def value(self, node: Expr) -> str:
        if isinstance(node, ir.Constant):
            return self._kind(node.dtype).constant(node.value)
        if isinstance(node, View):
            key, loaded = self._key(node), self._loaded.setdefault(node.buffer, {})
            return loaded.get(key) or loaded.setdefault(key, self._load(node))
        assert isinstance(node, ir.Apply)
        operands, dtype = [self.value(each) for each in node.arguments], node.arguments[-1].dtype
        if node.function == "cast":
            return self._cast(operands[0], dtype, node.dtype)
        key = node.function, dtype, *operands
        return self._known.get(key) or self._known.setdefault(
            key, self._apply(node.function, dtype, *operands)
        )

    def start(self, view: View) -> str:
        """The address of a view's first element, but for its lookups that vary from point to point."""
        if view in self.starts:
            return self.starts[view]
        buffer, scalar = view.buffer, IN_MEMORY[view.dtype]
        if buffer.base in (None, ir.SLOTS):
            pointer = self.place(buffer.base or buffer)
        else:
            pointer = self._once(f"inttoptr i64 {self.scalar(buffer.base.view())} to ptr")  # type: ignore[union-attr]
        pointer = self.builder.offset("i8", pointer, buffer.at_bytes)
        lookups = [(self.scalar(index), stride) for index, stride in view.lookups if not index.shape]
        return self.builder.offset(scalar, pointer, self.builder.linear(*lookups, (view.offset, 1)))

    def _key(self, view: View) -> object:
        """A scalar index may change within a group of scalars, so the key holds its value."""
        indices = [] if view in self.starts else [self.value(index) for index, _ in view.lookups]
        return view, *indices

    def _offset(self, view: View) -> Int:
        terms = [(index, view.strides[axis]) for axis, index in self.position.items() if view.shape]
        for index, stride in view.lookups:
            if index.shape:  # it is the same in every lane
                terms.append(
                    (
                        self._once(f"extractelement {self._kind(index.dtype)} {self.value(index)}, i32 0"),
                        stride,
                    )
                )
        key = "offset", *terms
        return self._known.get(key) or self._known.setdefault(key, self.builder.linear(*terms))  # type: ignore[arg-type]

    def _pointer(self, view: View) -> str:
        return self.builder.offset(IN_MEMORY[view.dtype], self.start(view), self._offset(view))

    def _load(self, view: View) -> str:
        build, kind = self.builder, Vector(IN_MEMORY[view.dtype], self.lanes)
        stride = view.strides[-1] if view.shape else 0
        if view.buffer is ir.POSITIONS:
            first = build.emit(f"trunc i64 {build.linear((self._offset(view), 1), (view.offset, 1))} to i32")
            ramp = kind.literal(lane * stride for lane in range(self.lanes))
            return build.emit(f"add {kind} {build.splat(kind, first)}, {ramp}")
        pointer, value = self._pointer(view), "poison"
        if stride == 1 or self.lanes == 1:
            value = build.emit(f"load {kind}, ptr {pointer}, align 1")
        elif stride == 0:
            value = build.splat(kind, build.emit(f"load {kind.scalar}, ptr {pointer}, align 1"))
        else:
            for lane in range(self.lanes):
                one = build.emit(
                    f"load {kind.scalar}, ptr {build.offset(kind.scalar, pointer, lane * stride)}"
                )
                value = build.emit(f"insertelement {kind} {value}, {kind.scalar} {one}, i32 {lane}")
        return build.emit(f"icmp ne {kind} {value}, zeroinitializer") if view.dtype == torch.bool else value

    def _store(self, view: View, value: str) -> None:
        build, kind, pointer = self.builder, Vector(IN_MEMORY[view.dtype], self.lanes), self._pointer(view)
        if view.dtype == torch.bool:
            value = build.emit(f"zext {kind.of('i1')} {value} to {kind}")
        if self.lanes == 1 or view.strides[-1] == 1:
            return build.do(f"store {kind} {value}, ptr {pointer}, align 1")
        for lane in range(self.lanes):
            one = build.emit(f"extractelement {kind} {value}, i32 {lane}")
            place = build.offset(kind.scalar, pointer, lane * view.strides[-1])
            build.do(f"store {kind.scalar} {one}, ptr {place}")

    def _combine_lanes(self, combine: str, target: View, value: str) -> None:
        """The lanes are integers or booleans, and all go to one element."""
        kind, one = self._kind(target.dtype), Point(self.builder, self.place, self.position, 1, self.starts)
        name = (_ON_BOOLEANS if target.dtype == torch.bool else _EXTREMES).get(combine, combine)
        total = self.builder.call(kind.scalar, f"llvm.vector.reduce.{name}.{kind.suffix}", (kind, value))
        total = self.builder.splat(one._kind(target.dtype), total)
        one._store(target, one._apply(combine, target.dtype, one.value(target), total))

    def _apply(self, function: str, dtype: torch.dtype, *operands: str) -> str:
        build, kind = self.builder, self._kind(dtype)
        listed = f"{kind} {', '.join(operands)}"
        if function == "where":
            return build.select(kind, *operands)
        if dtype.is_floating_point:
            if function in FLOAT_COMPARISONS:
                return build.emit(f"fcmp {FLOAT_COMPARISONS[function]} {listed}")
            if function in _ROUNDINGS:
                return build.intrinsic(function, kind, *operands)
            return (
                build.emit(f"frem {listed}")
                if function == "fmod"
                else Maths(build, kind)(function, *operands)
            )
        if function in FLOAT_COMPARISONS:
            signedness = "" if function in ("eq", "ne") else "u" if dtype == torch.bool else "s"
            return build.emit(f"icmp {signedness}{function} {listed}")
        if dtype == torch.bool and function in _ON_BOOLEANS:
            return build.emit(f"{_ON_BOOLEANS[function]} {listed}")
        if function in _EXTREMES:
            return build.intrinsic(_EXTREMES[function], kind, *operands)
        if function == "neg":
            return build.emit(f"sub {kind} zeroinitializer, {operands[0]}")
        return build.emit(f"{_ON_INTEGERS[function]} {listed}")

    def _cast(self, value: str, old: torch.dtype, new: torch.dtype) -> str:
        wider = new.itemsize > old.itemsize
        if old.is_floating_point:
            how = ("fpext" if wider else "fptrunc") if new.is_floating_point else "fptosi"
        elif old == torch.bool:
            how = "uitofp" if new.is_floating_point else "zext"
        else:
            how = "sitofp" if new.is_floating_point else "sext" if wider else "trunc"
        result = self._once(f"{how} {self._kind(old)} {value} to {self._kind(new)}")
        # A float that no integer holds gives what the processor gives, as in torch, and not poison.
        return self._once(f"freeze {self._kind(new)} {result}") if how == "fptosi" else result

    def _kind(self, dtype: torch.dtype) -> Vector:
        return Vector(_IN_REGISTERS[dtype], self.lanes)

    def _once(self, instruction: str) -> str:
        return self._known.get(instruction) or self._known.setdefault(
            instruction, self.builder.emit(instruction)
        )
