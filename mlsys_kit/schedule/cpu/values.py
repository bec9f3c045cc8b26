"""Straight-line vector code: the loads, arithmetic and stores at one position of the loops."""

from collections.abc import Mapping

from mlsys_kit.schedule.cpu.builder import SCALARS, Builder, Int, Vector
from mlsys_kit.schedule.cpu.maths import Maths
from mlsys_kit.schedule.expressions import Access, Affine, Call, Expr
from mlsys_kit.schedule.nest import Box

MAX_SHUFFLED_STRIDE = 4  # up to here, loading everything and picking lanes beats a gather


class Values:
    """A cell is a constant step from `position` along some indices; it holds one vector, along `vector`.

    Cells that need the same load share it, and that sharing is all there is to a register tile.
    """

    def __init__(
        self,
        builder: Builder,
        pointers: Mapping[str, str],
        position: Mapping[str, Int],
        vector: str | None,
        kind: Vector,
    ) -> None:
        self.builder, self.pointers, self.position = builder, pointers, position
        self.vector, self.kind, self.maths = vector, kind, Maths(builder, kind)
        self._known: dict[object, str] = {}

    def value(self, node: Expr, cell: Box, lanes: int, reduced: str = "") -> str:
        """Only the first `lanes` lanes touch memory. `reduced` is the result of the node's reduction."""
        if isinstance(node, float):
            return self.kind.constant(node)
        if isinstance(node, Affine):
            return self.builder.emit(
                f"sitofp {self.kind.of('i64')} {self._each_lane(node, cell)} to {self.kind}"
            )
        if isinstance(node, Access):
            key: object = (node, lanes, *(cell.get(index, 0) for index in node.indices))
            return self._known.get(key) or self._known.setdefault(key, self._load(node, cell, lanes))
        if isinstance(node, Call):
            key = (
                node.function,
                *(self.value(argument, cell, lanes, reduced) for argument in node.arguments),
            )
            return self._known.get(key) or self._known.setdefault(key, self.maths(*key))
        return reduced

    def store(self, access: Access, cell: Box, lanes: int, value: str) -> None:
        kind, pointer = self.kind, self._pointer(access, cell)
        if lanes == kind.width:
            self.builder.do(f"store {kind} {value}, ptr {pointer}, align 4")
        else:
            arguments = (kind, value), ("ptr", pointer), ("i32", 4), (kind.of("i1"), self.first_lanes(lanes))
            self.builder.call("void", f"llvm.masked.store.{kind.suffix}.p0", *arguments)

    def first_lanes(self, lanes: int) -> str:
        return self.kind.of("i1").literal(lane < lanes for lane in range(self.kind.width))

    def _load(self, access: Access, cell: Box, lanes: int) -> str:
        build, kind, offsets = self.builder, self.kind.of(SCALARS[access.dtype]), self.kind.of("i64")
        pointer, stride = self._pointer(access, cell), access.offset[self.vector]
        mask, scattered = self.first_lanes(lanes), []
        for lookup, step in access.lookups:
            found = self.value(lookup, cell, lanes)
            if SCALARS[lookup.dtype] != "i64":
                found = build.emit(f"sext {kind.of('i32')} {found} to {offsets}")
            if self.vector in lookup.indices:
                scattered.append(build.emit(f"mul {offsets} {found}, {offsets.constant(step)}"))
            else:
                row = build.emit(f"extractelement {offsets} {found}, i32 0")
                pointer = build.offset(kind.scalar, pointer, build.linear((row, step)))
        for subscript, size in access.bounds:
            each = self._each_lane(subscript, cell)
            inside = build.emit(f"icmp ult {offsets} {each}, {offsets.constant(size)}")  # negatives are huge
            mask = build.emit(f"and {kind.of('i1')} {mask}, {inside}")

        if not scattered and not access.bounds:
            if stride == 0:
                return build.splat(kind, build.emit(f"load {kind.scalar}, ptr {pointer}"))
            if stride == 1 and lanes == kind.width:
                return build.emit(f"load {kind}, ptr {pointer}, align 4")
            if 1 < stride <= MAX_SHUFFLED_STRIDE:
                wide = Vector(kind.scalar, kind.width * stride)
                needed = wide.of("i1").literal(lane <= (lanes - 1) * stride for lane in range(wide.width))
                everything = self._masked("load", wide, "p0", ("ptr", pointer), needed, 0.0)
                return build.shuffle(wide, everything, "poison", range(0, wide.width, stride))
        if not scattered and stride == 1:
            return self._masked("load", kind, "p0", ("ptr", pointer), mask, access.fill)
        steps = self._ramp(stride)
        for more in scattered:
            steps = build.emit(f"add {offsets} {steps}, {more}")
        addresses = build.emit(f"getelementptr {kind.scalar}, ptr {pointer}, {offsets} {steps}")
        return self._masked(
            "gather", kind, f"v{kind.width}p0", (kind.of("ptr"), addresses), mask, access.fill
        )

    def _masked(
        self, how: str, kind: Vector, suffix: str, where: tuple[object, str], mask: str, fill: float
    ) -> str:
        arguments = where, ("i32", 4), (kind.of("i1"), mask), (kind, kind.constant(fill))
        return self.builder.call(kind, f"llvm.masked.{how}.{kind.suffix}.{suffix}", *arguments)

    def _each_lane(self, affine: Affine, cell: Box) -> str:
        offsets = self.kind.of("i64")
        start = self.builder.splat(offsets, self._evaluate(affine, cell))
        return self.builder.emit(f"add {offsets} {start}, {self._ramp(affine[self.vector])}")

    def _ramp(self, step: int) -> str:
        return self.kind.of("i64").literal(lane * step for lane in range(self.kind.width))

    def _evaluate(self, affine: Affine, cell: Box) -> Int:
        terms = [(self.position[index], step) for index, step in affine.terms]
        return self.builder.linear(*terms, (affine.constant + _step(affine, cell), 1))

    def _pointer(self, access: Access, cell: Box) -> str:
        """One address is computed for each access. Its cells lie at constant distances from that."""
        scalar, key = SCALARS[access.dtype], (access.tensor, access.offset)
        if key not in self._known:
            start = self._evaluate(access.offset, {})
            self._known[key] = self.builder.offset(scalar, self.pointers[access.tensor], start)
        return self.builder.offset(scalar, self._known[key], _step(access.offset, cell))


def _step(affine: Affine, cell: Box) -> int:
    return sum(affine[index] * distance for index, distance in cell.items())
