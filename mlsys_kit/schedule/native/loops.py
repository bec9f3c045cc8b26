"""The loops around fused assignments: whole vectors, then one shorter vector for the rest."""

import contextlib

from mlsys_kit.schedule.cpu.builder import Builder, Int
from mlsys_kit.schedule.native import ir, memory
from mlsys_kit.schedule.native.ir import Buffer, View
from mlsys_kit.schedule.native.points import Place, Point, Stop

_LONG_CHAINS = ("exp", "log", "tanh", "sigmoid", "sin", "cos")
_VECTORS_IN_FLIGHT = 4  # on a long chain, each fills the waits of the others


class Loops:
    """For a group that is not scalar. No point is computed twice, so it may update in place."""

    def __init__(self, group: ir.Fused, vector_bytes: int) -> None:
        self.group = group
        nodes = list(ir.walk(*(each for part in group.parts for each in (part.target, *part.operands))))
        self.views = list(dict.fromkeys(node for node in nodes if isinstance(node, View) and node.shape))
        *self.outer, (self.last, self.extent) = _merged_axes(group.parts[0].target.shape, self.views).items()
        self.width = vector_bytes // 4
        scattered = any(any(index.strides[-1:]) for view in self.views for index, _ in view.lookups)
        if scattered or group.parts[0].failure:
            self.width = 1
        elif any(isinstance(node, ir.Apply) and node.function in _LONG_CHAINS for node in nodes):
            widest = max(node.dtype.itemsize for node in nodes if node.dtype.is_floating_point)
            self.width = _VECTORS_IN_FLIGHT * vector_bytes // widest

    @property
    def steps(self) -> int:
        """Of the outermost loop."""
        return self.outer[0][1] if self.outer else self.extent // self.width

    def starts(self, point: Point) -> dict[View, str]:
        """The address of each view, or null if it never touches memory."""
        in_memory = {*memory.writes(self.group), *_read_before_written(self.group)}
        return {view: point.start(view) if view.buffer in in_memory else "null" for view in self.views}

    def emit(
        self, builder: Builder, place: Place, stop: Stop, starts: dict[View, str], begin: Int, end: Int
    ) -> None:
        """The steps from `begin` to `end` of the outermost loop."""

        def run(position: dict[int, Int], lanes: int) -> None:
            Point(builder, place, position, lanes, starts).run(self.group, stop)

        vectors, rest = divmod(self.extent, self.width)
        bounds: list[tuple[Int, Int]] = [(0, count) for _, count in self.outer]
        *outer, inner = [(begin, end), *[*bounds, (0, vectors)][1:]]
        with contextlib.ExitStack() as loops:
            indices = [loops.enter_context(builder.loop(*each, sure=True)) for each in outer]
            position = {axis: index for (axis, _), index in zip(self.outer, indices, strict=True)}
            if vectors:
                with builder.loop(*inner, sure=True) as number:
                    run(position | {self.last: builder.linear((number, self.width))}, self.width)
            if rest:
                with builder.loop(builder.differs(inner[1], vectors), 1):  # by whoever reaches the end
                    run(position | {self.last: self.extent - rest}, rest)


def _read_before_written(group: ir.Fused) -> set[Buffer]:
    found, written = set[Buffer](), {ir.POSITIONS}
    for part in group.parts:
        found |= {view.buffer for view in memory.reads(part)} - written
        written.add(part.target.buffer)
    return found


def _merged_axes(shape: tuple[int, ...], views: list[View]) -> dict[int, int]:
    """The extent of each loop. Axes that every view lays end to end share the loop of the inner one."""
    extents = dict(enumerate(shape))
    for axis in range(1, len(shape)):
        if all(view.strides[axis - 1] == view.strides[axis] * shape[axis] for view in views):
            extents[axis] *= extents.pop(axis - 1)
    return extents
