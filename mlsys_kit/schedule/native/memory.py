"""Register allocation, with whole buffers for registers: who is live, who may share, and where each lies.

The writer copies freely: into loop variables, out of branches, onto stacks, and before each change to one
row. Merging the two sides of each copy that can be merged turns all those into updates in place.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from mlsys_kit.schedule.native import ir
from mlsys_kit.schedule.native.ir import Block, Buffer, Instruction, View
from mlsys_kit.schedule.native.writer import aligned

Conflicts = dict[Buffer, set[Buffer]]


def reads(instruction: Instruction) -> list[View]:
    """Of a loop or a branch, only the predicate. The addresses that it needs count too."""
    if isinstance(instruction, ir.Fused):
        return [view for part in instruction.parts for view in reads(part)]
    if isinstance(instruction, ir.Declare | ir.Allocate):
        return []
    if isinstance(instruction, ir.Branch | ir.Loop):
        operands, written = list[ir.Expr | None]([instruction.predicate]), []
    else:
        operands = [*instruction.operands, *(index for index, _ in instruction.target.lookups)]
        written = [instruction.target]
    views = [node for node in ir.walk(*operands) if isinstance(node, View)]
    return views + [view.buffer.base.view() for view in (*views, *written) if view.buffer.base]


def writes(instruction: Instruction) -> list[Buffer]:
    match instruction:
        case ir.Fused():
            return [part.target.buffer for part in instruction.parts if part not in instruction.unstored]
        case ir.Assign() | ir.Reduce():
            return [instruction.target.buffer]
        case ir.Declare():
            return [instruction.buffer]
        case ir.Allocate():
            return [instruction.entry, *instruction.fields]
    return []


def liveness(block: Block, at_exit: Iterable[Buffer]) -> dict[Instruction, set[Buffer]]:
    """For each instruction, the buffers whose contents may be read after it."""
    after: dict[Instruction, set[Buffer]] = {}
    uses: dict[Instruction, set[Buffer]] = {}

    def before(block: Block, live: set[Buffer]) -> set[Buffer]:
        live = live.union(*(each.fields for each in block if isinstance(each, ir.Allocate)))
        for each in reversed(block):
            after[each] = live
            if isinstance(each, ir.Fused):
                live = before(list(each.parts), live)
                continue
            if each not in uses:
                uses[each] = {view.buffer for view in reads(each)}
            if isinstance(each, ir.Branch):
                live = before(each.blocks[0], live) | before(each.blocks[1], live) | uses[each]
            elif isinstance(each, ir.Loop):
                test, body = each.blocks
                live = live | uses[each]
                at_head = before(test, live | before(body, set()))
                live = before(test, live | before(body, at_head))
            elif isinstance(each, ir.Assign) and not each.target.is_whole:
                live = live | uses[each]
            else:
                live = live.difference(writes(each)) | uses[each]
        return live

    before(block, set(at_exit))
    return after


def _conflicts(block: Block, at_exit: Iterable[Buffer], in_place: bool) -> Conflicts:
    """Two buffers conflict if one is written while the other is live or is being read.

    For an update `in_place`, a read does no harm if it keeps step with the write.
    """
    after = liveness(block, at_exit)
    found: Conflicts = defaultdict(set)
    for each in ir.instructions(block):
        others = set(after[each])
        if not in_place:
            others |= {*writes(each), *(view.buffer for view in reads(each))}
        elif isinstance(each, ir.Assign) and each.is_copy:
            others.discard(each.value.buffer)  # type: ignore[attr-defined]
        elif isinstance(each, ir.Assign):
            others |= {view.buffer for view in reads(each) if each.combine or not _in_step(view, each.target)}
        elif isinstance(each, ir.Reduce):
            others |= {node.buffer for node in ir.walk(each.value) if isinstance(node, View)}
            others |= {view.buffer for view in reads(each) if not _in_step(view, each.target)}
        for buffer in writes(each):
            found[buffer] |= others
            for other in others:
                found[other].add(buffer)
    return found


def _in_step(read: View, written: View) -> bool:
    return (read.strides, read.offset, read.lookups) == (written.strides, written.offset, written.lookups)


def coalesce(block: Block, arguments: Iterable[Buffer]) -> Block:
    """`new = old; new[i] = row; old = new` becomes `old[i] = row`."""
    conflicts = _conflicts(block, arguments, in_place=True)
    _confine_fields(block, conflicts)
    merged: dict[Buffer, Buffer] = {}

    def home(buffer: Buffer) -> Buffer:
        while buffer in merged:
            buffer = merged[buffer]
        return buffer

    def urgency(pair: tuple[Buffer, Buffer]) -> tuple[int, bool]:
        return -max(buffer.depth for buffer in pair), any(buffer.base for buffer in pair)

    copies = [each for each in ir.instructions(block) if isinstance(each, ir.Assign) and each.is_copy]
    for pair in sorted(((copy.target.buffer, reads(copy)[0].buffer) for copy in copies), key=urgency):
        moved, kept = sorted(map(home, pair), key=lambda buffer: buffer.base is not None)
        free = not (moved is kept or moved.base or moved.pinned or kept.pinned)
        if free and kept not in conflicts[moved]:
            merged[moved] = kept
            conflicts[kept] |= conflicts[moved]
            for other in conflicts[moved] - {moved}:
                conflicts[other].add(kept)

    def rename(view: View) -> View:
        lookups = tuple((rename(index), stride) for index, stride in view.lookups)
        return View(home(view.buffer), view.shape, view.strides, view.offset, lookups)

    def renamed(block: Block) -> Block:
        result = Block()
        for each in block:
            if isinstance(each, ir.Branch | ir.Loop):
                blocks = renamed(each.blocks[0]), renamed(each.blocks[1])
                result.append(replace(each, predicate=rename(each.predicate), blocks=blocks))
            elif isinstance(each, ir.Assign | ir.Reduce):
                each = ir.with_all_views(each, rename)
                idle = isinstance(each, ir.Assign) and each.is_copy and each.value == each.target
                result += [] if idle else [each]
            else:
                result.append(ir.Declare(home(each.buffer)) if isinstance(each, ir.Declare) else each)
        return result

    return renamed(block)


def _confine_fields(program: Block, conflicts: Conflicts) -> None:
    """The fields of a stack's entry move on every trip, so only what stays within one trip can live there."""
    everywhere = {
        each: {*writes(each), *(v.buffer for v in reads(each))} for each in ir.instructions(program)
    }
    for block in (program, *(inner for each in everywhere for inner in getattr(each, "blocks", ()))):
        for at, allocation in enumerate(block):
            if isinstance(allocation, ir.Allocate):
                inside = set(ir.instructions(block[at:]))
                outside = set().union(*(used for each, used in everywhere.items() if each not in inside))
                for field, other in itertools.product(allocation.fields, outside):
                    conflicts[field].add(other)
                    conflicts[other].add(field)


def place(block: Block, arguments: Iterable[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Where each homeless buffer starts in one arena, and the arena's bytes. A small arena stays in cache."""
    conflicts = _conflicts(block, arguments, in_place=False)
    written = dict.fromkeys(buffer for each in ir.instructions(block) for buffer in writes(each))
    starts: dict[Buffer, int] = {}
    for buffer in sorted(written, key=lambda buffer: -buffer.size_bytes):
        if buffer.base is None and buffer.size > 1:
            at = 0
            for other in sorted(conflicts[buffer] & starts.keys(), key=starts.__getitem__):
                if at + buffer.size_bytes > starts[other]:
                    at = max(at, aligned(starts[other] + other.size_bytes, buffer.size_bytes))
            starts[buffer] = at
    return starts, max((start + buffer.size_bytes for buffer, start in starts.items()), default=0)
