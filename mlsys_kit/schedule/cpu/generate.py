"""A nest and a schedule as one self-contained LLVM function, `void name(ptr input, ..., ptr output)`.

    for each block of the output, shared among threads:
        for each stretch of the reduction:
            pack the block's operands into scratch memory
            for each register tile of the block:
                prefetch a share of what comes next
                for each step of the stretch: update the tile's accumulators
                add them to those of earlier stretches; after the last, apply the epilogue and store

Every size and stride is a constant. All blocks and tiles have one size: a ragged one moves back.
"""

import contextlib
import ctypes
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from mlsys_kit.hardware import llvm, threads
from mlsys_kit.hardware.descriptions import Device
from mlsys_kit.schedule.cpu import packing, prefetch, screen
from mlsys_kit.schedule.cpu.builder import SCALARS, Builder, Int, Vector
from mlsys_kit.schedule.cpu.maths import Maths
from mlsys_kit.schedule.cpu.values import Values
from mlsys_kit.schedule.expressions import COMBINE, IDENTITY, Access, Call, Reduce, substitute
from mlsys_kit.schedule.nest import Box, Nest
from mlsys_kit.schedule.space import Schedule, ceil_div

_ALIGNMENT_BYTES = 64


@dataclass(frozen=True)
class Function:
    """Several can share a module: join their `definitions`, and the union of their `declarations`."""

    name: str
    parameters: tuple[str, ...]
    definitions: str
    declarations: frozenset[str]

    @property
    def source(self) -> str:
        return "\n".join([self.definitions, *sorted(self.declarations)])

    @property
    def failures(self) -> str:
        """The name of a global. A call that gets no scratch memory adds 1 to it, and returns early."""
        return _failures(self.name)

    def build(self, _device: Device) -> Callable[..., None]:
        counter = self.failures
        library = llvm.load_object(llvm.compile_object(self.source), [self.name, counter], threads.symbols())
        failures = ctypes.c_int64.from_address(library[counter])
        native = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(self.parameters))(library[self.name])

        def run(*tensors: torch.Tensor, _keeps_the_code_loaded: object = library) -> None:
            before = failures.value  # never reset, since another thread may be in this kernel too
            native(*map(torch.Tensor.data_ptr, tensors))
            if failures.value != before:
                raise MemoryError("A kernel could not get its scratch memory.")

        return run


def _failures(name: str) -> str:
    return f"{name}.failed_allocations"


def generate(nest: Nest, schedule: Schedule, name: str) -> Function:
    count, entry = len(nest.tensors), Builder()
    forms = {"blocks": _Blocks(nest, schedule)}
    work = f"@{name}.blocks"
    if screen.unsafe_values(nest):
        forms["screened"] = _Blocks(nest, schedule, screened=True)
        pointers = {tensor: f"%t{number}" for number, tensor in enumerate(nest.tensors)}
        safe = screen.passes(entry, nest, pointers, schedule.width)
        work = entry.emit(f"select i1 {safe}, ptr @{name}.screened, ptr {work}")
    table = entry.emit(f"alloca ptr, i64 {count}")
    for number in range(count):
        entry.do(f"store ptr %t{number}, ptr {entry.offset('ptr', table, number)}")
    total = math.prod(forms["blocks"].counts[index] for index in nest.parallel)
    if min(schedule.threads, total) > 1:
        items = ("i64", 0), ("i64", total), ("i64", 1)
        entry.call("i32", "parallel_for", *items, ("ptr", work), ("ptr", table))
    else:
        entry.do(f"call void {work}(i64 0, i64 {total}, ptr {table})")
    lines = [
        f"; {name}({', '.join(nest.tensors)}): {schedule}",
        f"define void @{name}({', '.join(f'ptr %t{number}' for number in range(count))}) nounwind {{",
        *entry.lines,
        "  ret void\n}\n",
    ]
    counter = f"@{_failures(name)}"
    lines.append(f"{counter} = global i64 0\n")
    for form, blocks in forms.items():
        blocks.emit(counter)
        lines += [
            f"define internal void @{name}.{form}(i64 %begin, i64 %end, ptr %tensors) nounwind noinline {{",
            *blocks.builder.lines,
            "  ret void\n}\n",
        ]
    declarations = frozenset(entry.declarations).union(*(b.builder.declarations for b in forms.values()))
    return Function(name, tuple(nest.tensors), "\n".join(lines), declarations)


class _Blocks:
    """Writes the function that computes the blocks from %begin to %end."""

    def __init__(self, nest: Nest, schedule: Schedule, screened: bool = False) -> None:
        self.nest, self.schedule, self.builder = nest, schedule, Builder()
        self.screened = screened  # whether no term is NaN
        self.kind = Vector(SCALARS[nest.output.dtype], schedule.width)
        self.block = {index: schedule.tiles.get(index, 1) for index in nest.extents}
        self.tile = {index: schedule.registers.get(index, 1) for index in nest.extents}
        self.counts = {index: ceil_div(extent, self.block[index]) for index, extent in nest.extents.items()}
        self.stretches = math.prod(self.counts[index] for index in nest.reduced)
        # Vectors along a reduced index are summed across their lanes, which leaves scalars.
        self.result_kind = Vector(self.kind.scalar, 1) if schedule.vector in nest.reduced else self.kind
        self.cells = self._cells({index: self.tile[index] for index in schedule.order})
        self.lanes = min(self.tile.get(schedule.vector or "", 1), self.result_kind.width)

        copied = [nest.operands[number] for number in schedule.packed]
        copied += [nest.output] * packing.stages_output(nest, schedule)
        copies = {access: packing.packed(access, nest, schedule, n) for n, access in enumerate(copied)}
        self.copies = {access: copy for access, (copy, _) in copies.items()}
        self.scratch_sizes = {copy.tensor: size for copy, size in copies.values()}
        self.tile_count = math.prod(ceil_div(self.block[index], self.tile[index]) for index in nest.parallel)
        if self.stretches > 1:
            self.scratch_sizes["(partial)"] = self.tile_count * len(self.cells) * self.result_kind.width

        self.bases: dict[str, str] = {}  # where each tensor and each piece of scratch memory starts
        self.pointers: dict[str, str] = {}  # the same, with scratch moved so that the indices address it
        self.origin: dict[str, Int] = {}  # the block's corner
        self.skipped: dict[str, Int] = {}  # how far it moved back from the edge

    def emit(self, failures: str) -> None:
        build, nest = self.builder, self.nest
        for place, name in enumerate(nest.tensors):
            self.bases[name] = build.emit(f"load ptr, ptr {build.offset('ptr', '%tensors', place)}")
        memory = self._allocate(failures) if self.scratch_sizes else None
        self.pointers = dict(self.bases)
        # Some cores have adders apart from their multipliers. Combining keeps the adders busy, so terms are
        # added on the multipliers, as a*1 + b. LLVM would undo that if it knew this value to be 1.
        always = build.emit("icmp sle i64 %begin, %end")
        self.one = build.splat(self.kind, build.emit(f"uitofp i1 {always} to {self.kind.scalar}"))
        operands = [access for access in self.copies if access != nest.output]
        held = ["null"] * len(operands)  # where each packed block came from
        with build.loop("%begin", "%end", held, "ptr", sure=True) as number:
            self._move_to(number, self.schedule.order)
            with build.loop(0, self.stretches, held, "ptr") as stretch:
                self._move_to(stretch, nest.reduced)
                for copy in self.copies.values():
                    self.pointers[copy.tensor] = self._corner(copy, -1)
                held[:] = [self._pack(access, last) for access, last in zip(operands, held, strict=True)]
                self._register_tiles(stretch, self._coming(number, stretch))
            if nest.output in self.copies:
                self._copy(self.copies[nest.output], nest.output, self._corner(nest.output))
        if memory:
            build.call("void", "free", ("ptr", memory))

    def _allocate(self, failures: str) -> str:
        """From the heap, since a thread's stack may be as small as 512 KiB."""
        build, itemsize = self.builder, self.nest.output.dtype.itemsize
        sizes = [
            ceil_div(n * itemsize, _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES for n in self.scratch_sizes.values()
        ]
        memory = build.call("ptr", "malloc", ("i64", sum(sizes) + _ALIGNMENT_BYTES))
        with build.returning_if(build.emit(f"icmp eq ptr {memory}, null")):
            build.emit(f"atomicrmw add ptr {failures}, i64 1 monotonic")
        past = build.offset("i8", memory, _ALIGNMENT_BYTES - 1)
        aligned = build.call("ptr", "llvm.ptrmask.p0.i64", ("ptr", past), ("i64", -_ALIGNMENT_BYTES))
        for name, start in zip(self.scratch_sizes, itertools.accumulate([0, *sizes]), strict=False):
            self.bases[name] = build.offset("i8", aligned, start)
        return memory

    def _locate(self, number: Int, indices: tuple[str, ...]) -> tuple[dict[str, Int], dict[str, Int]]:
        """The corner of the block or stretch of that number, and how far it moved back."""
        build = self.builder
        origin: dict[str, Int] = {}
        skipped: dict[str, Int] = {}
        for index in reversed(indices):
            number, digit = build.divmod(number, self.counts[index])
            extent, size = self.nest.extents[index], self.block[index]
            start = build.linear((digit, size))
            origin[index], skipped[index] = start, 0
            if extent % size:
                origin[index] = build.at_most(start, extent - size)
                skipped[index] = build.linear((start, 1), (origin[index], -1))
        return origin, skipped

    def _move_to(self, number: Int, indices: tuple[str, ...]) -> None:
        origin, skipped = self._locate(number, indices)
        self.origin |= origin
        self.skipped |= skipped

    def _coming(self, number: Int, stretch: Int) -> list[tuple[Access, str, Int]]:
        """Each prefetched tensor, its corner in the next stretch or block, and whether that has moved."""
        if not self.schedule.prefetched:
            return []
        build, nest, coming = self.builder, self.nest, []
        following = build.linear((number, self.stretches), (stretch, 1), (1, 1))
        origin, _ = self._locate(following, (*self.schedule.order, *nest.reduced))
        for access in ((*nest.operands, nest.output)[n] for n in self.schedule.prefetched):
            now, then = (
                build.linear(*((at[i], step) for i, step in access.offset.terms))
                for at in (self.origin, origin)
            )
            start = build.linear((then, 1), (access.offset.constant, 1))
            corner = build.offset(self.kind.scalar, self.bases[access.tensor], start)
            coming.append((access, corner, build.differs(now, then)))
        return coming

    def _corner(self, access: Access, sign: int = 1) -> str:
        start = self.builder.linear(*((self.origin[i], sign * step) for i, step in access.offset.terms))
        return self.builder.offset(self.kind.scalar, self.bases[access.tensor], start)

    def _pack(self, access: Access, last: str) -> str:
        """Skipped if the block before had the same part of this operand."""
        build, corner = self.builder, self._corner(access)
        with build.loop(0, build.differs(*(build.emit(f"ptrtoint ptr {p} to i64") for p in (corner, last)))):
            self._copy(access, self.copies[access], corner)
        return corner

    def _copy(self, source: Access, target: Access, corner: str) -> None:
        (tensor,) = {source.tensor, target.tensor} & set(self.nest.tensors)
        packing.copy(
            self.builder, {**self.bases, tensor: corner}, source, target, self.block, self.kind.width
        )

    def _register_tiles(self, stretch: Int, coming: list[tuple[Access, str, Int]]) -> None:
        build, nest = self.builder, self.nest
        value = substitute(nest.value, dict(self.copies.items()))
        output = self.copies.get(nest.output, nest.output)
        with contextlib.ExitStack() as loops:
            position: dict[str, Int] = {}
            slot: Int = 0
            for index in self.schedule.order:
                size, tile = self.block[index], self.tile[index]
                skipped = self.skipped[index] if output == nest.output else 0  # staged blocks are whole
                number, start = packing.tile_loop(build, loops, size, tile, skipped)
                position[index] = build.linear((self.origin[index], 1), (start, 1))
                slot = build.linear((slot, ceil_div(size, tile)), (number, 1))
            for access, corner, moved in coming:
                prefetch.share(build, access, self.block, corner, slot, self.tile_count, moved)
            results = [""] * len(self.cells)
            if nest.reduction:
                reduction = substitute(nest.reduction, dict(self.copies.items()))
                assert isinstance(reduction, Reduce)
                results = self._reduce(reduction, position)
                if self.stretches > 1:
                    self._add_earlier_stretches(reduction.kind, results, slot, stretch)
                    loops.enter_context(build.loop(build.differs(stretch, self.stretches - 1), 1))
                value = nest.value  # the epilogue reads its tensors in place
            values = Values(build, self.pointers, position, self.schedule.vector, self.result_kind)
            for cell, result in zip(self.cells, results, strict=True):
                values.store(output, cell, self.lanes, values.value(value, cell, self.lanes, result))

    def _reduce(self, reduction: Reduce, position: dict[str, Int]) -> list[str]:
        """One stretch of the reduction, for each cell of a register tile."""
        build, vector = self.builder, self.schedule.vector or ""
        across_lanes = vector in reduction.indices
        chains = ceil_div(self.tile[vector], self.kind.width) if across_lanes else 1
        totals = [self.kind.constant(IDENTITY[reduction.kind])] * (len(self.cells) * chains)
        with contextlib.ExitStack() as loops:
            for index in reduction.indices:
                if index != vector:
                    step = loops.enter_context(
                        build.loop(self.skipped[index], self.block[index], totals, self.kind, sure=True)
                    )
                    position = {**position, index: build.linear((self.origin[index], 1), (step, 1))}
            if across_lanes:
                self._walk_vector_index(reduction, position, totals)
            else:
                self._update(reduction, position, totals, [(cell, self.lanes) for cell in self.cells])
        if not across_lanes:
            return totals
        return [
            self._across_lanes(reduction.kind, totals[n :: len(self.cells)]) for n in range(len(self.cells))
        ]

    def _walk_vector_index(self, reduction: Reduce, position: dict[str, Int], totals: list[str]) -> None:
        """A term must not count twice, so here a ragged end is masked instead of moved back."""
        build, index, width = self.builder, self.schedule.vector or "", self.kind.width
        step, size, origin = self.tile[index], self.block[index], self.origin[index]

        def update(start: Int, length: int) -> None:
            starts = range(0, length, width)
            cells = [({**cell, index: at}, min(width, length - at)) for at in starts for cell in self.cells]
            self._update(reduction, {**position, index: start}, totals, cells)

        whole, ragged = build.divmod(build.linear((size, 1), (self.skipped[index], -1)), step)
        with build.loop(0, whole, totals, self.kind) as number:
            update(build.linear((origin, 1), (self.skipped[index], 1), (number, step)), step)
        if left_over := self.nest.extents[index] % step:
            with build.loop(0, build.differs(ragged, 0), totals, self.kind):
                update(build.linear((origin, 1), (size - left_over, 1)), left_over)

    def _update(
        self, reduction: Reduce, position: dict[str, Int], totals: list[str], cells: Sequence[tuple[Box, int]]
    ) -> None:
        values = Values(self.builder, self.pointers, position, self.schedule.vector, self.kind)
        body = reduction.body
        combine = (
            {"max": "larger", "min": "smaller"}[reduction.kind] if self.screened else COMBINE[reduction.kind]
        )
        if not self.nest.fuses_product:
            values.maths = Maths(self.builder, self.kind, self.one)
        for number, (cell, lanes) in enumerate(cells):
            if self.nest.fuses_product and isinstance(body, Call):
                pair = [values.value(body.arguments[side], cell, lanes) for side in (0, -1)]
                total = values.maths("fma", *pair, totals[number])
            else:
                total = Maths(self.builder, self.kind)(
                    combine, totals[number], values.value(body, cell, lanes)
                )
            if lanes < self.kind.width and self.schedule.vector in reduction.indices:
                total = self.builder.select(self.kind, values.first_lanes(lanes), total, totals[number])
            totals[number] = total

    def _across_lanes(self, kind: str, chains: list[str]) -> str:
        build, total, width = self.builder, chains[0], self.kind.width
        for chain in chains[1:]:
            total = Maths(build, self.kind)(COMBINE[kind], total, chain)
        while width > 1:
            whole, width = Vector(self.kind.scalar, width), width // 2
            halves = [build.shuffle(whole, total, "poison", range(at, at + width)) for at in (0, width)]
            total = Maths(build, Vector(whole.scalar, width))(COMBINE[kind], *halves)
        return total

    def _add_earlier_stretches(self, kind: str, results: list[str], slot: Int, stretch: Int) -> None:
        """Each stretch starts from nothing, so a long sum rounds like two short ones."""
        build, vector = self.builder, self.result_kind
        first = build.offset(str(vector), self.bases["(partial)"], build.linear((slot, len(results))))
        places = [build.offset(str(vector), first, number) for number in range(len(results))]
        with build.loop(0, build.differs(stretch, 0), results, vector):
            earlier = [build.emit(f"load {vector}, ptr {place}") for place in places]
            results[:] = [
                Maths(build, vector)(COMBINE[kind], *pair) for pair in zip(earlier, results, strict=True)
            ]
        for place, result in zip(places, results, strict=True):
            build.do(f"store {vector} {result}, ptr {place}")

    def _cells(self, tile: Box) -> list[dict[str, int]]:
        """The shortest side varies fastest, so that the fewest loads have to stay in registers."""
        width, steps = self.kind.width, {}
        for index, size in tile.items():
            last = max(size - width, 0)
            along = index == self.schedule.vector
            steps[index] = [min(at, last) for at in range(0, size, width)] if along else list(range(size))
        order = sorted(steps, key=lambda index: -len(steps[index]))
        return [dict(zip(order, cell, strict=True)) for cell in itertools.product(*(steps[i] for i in order))]
