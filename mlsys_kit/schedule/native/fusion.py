"""Assignments of one shape share their loops, and pass values to each other in registers."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from mlsys_kit.schedule.native import ir, memory
from mlsys_kit.schedule.native.ir import Block, Buffer, Instruction, View

MAX_PARTS = 48  # LLVM's time grows faster than a block's length


@dataclass
class _Group:
    """An instruction, with what it reads and writes."""

    instruction: Instruction
    read: dict[Buffer, set[View]] = field(default_factory=dict)
    written: dict[Buffer, set[View]] = field(default_factory=dict)
    may_fail: bool = False

    def include(self, part: Instruction) -> "_Group":
        for view in memory.reads(part):
            self.read.setdefault(view.buffer, set()).add(view)
        for buffer in memory.writes(part):
            view = part.target if isinstance(part, ir.Assign) else buffer.view((buffer.size,))
            self.written.setdefault(buffer, set()).add(view)
        self.may_fail |= isinstance(part, ir.Assign) and part.failure is not None
        return self

    def hazards(self, later: "_Group") -> list[tuple[View, View]]:
        """The pairs of views that may share an element, where at least one is written."""
        sides = (self.written, later.read), (self.written, later.written), (self.read, later.written)
        return [
            (a, b)
            for ours, theirs in sides
            for buffer in theirs
            for a in ours.get(buffer, ())
            for b in theirs[buffer]
            if not _apart(a, b)
        ]


def fuse(block: Block, arguments: Iterable[Buffer]) -> Block:
    block = _grouped(block)
    after = memory.liveness(block, arguments)
    for group in ir.instructions(block):
        if isinstance(group, ir.Fused):
            touched = [*memory.reads(group), *(part.target for part in group.parts)]
            for part in group.parts:
                target = part.target
                same = all(view == target for view in touched if view.buffer is target.buffer)
                if same and target.is_whole and target.buffer not in after[group]:
                    group.unstored.add(part)
    return block


def _grouped(block: Block) -> Block:
    groups: list[_Group] = []
    for each in block:
        if isinstance(each, ir.Branch | ir.Loop):
            each = replace(each, blocks=(_grouped(each.blocks[0]), _grouped(each.blocks[1])))
        new = _Group(ir.Fused([each]) if isinstance(each, ir.Assign) else each).include(each)
        if isinstance(each, ir.Assign) and (host := _host(groups, new)):
            host.instruction.parts.append(each)  # type: ignore[union-attr]
            host.include(each)
        elif isinstance(each, ir.Declare):  # as early as may be, so that it holds back none of its pieces
            groups.insert(len(groups) - len(list(_passable(groups, new))), new)
        else:
            groups.append(new)
    return [group.instruction for group in groups]


def _passable(groups: list[_Group], new: _Group) -> Iterable[_Group]:
    """The latest groups, for as far back as the new one could move."""
    for group in reversed(groups):
        barrier = isinstance(group.instruction, ir.Branch | ir.Loop | ir.Allocate)
        if barrier or (group.may_fail and new.may_fail) or group.hazards(new):
            return
        yield group


def _host(groups: list[_Group], new: _Group) -> _Group | None:
    """The group that makes the new one's operands, or failing that the earliest that it can reach."""
    reach = len(list(_passable(groups, new))) + 1
    return next((group for group in groups[-reach:] if _can_join(group, new)), None)


def _can_join(group: _Group, new: _Group) -> bool:
    if not (isinstance(group.instruction, ir.Fused) and isinstance(new.instruction, ir.Fused)):
        return False
    parts = [*group.instruction.parts, *new.instruction.parts]
    if parts[0].target.shape != parts[-1].target.shape or len(parts) > MAX_PARTS:
        return False
    if not parts[0].target.shape:  # scalars run in order anyway
        return True
    return parts[0].is_parallel and parts[-1].is_parallel and all(a == b for a, b in group.hazards(new))


def _apart(a: View, b: View) -> bool:
    """Recognises different columns of one matrix, which is what `cat` writes."""
    if a.lookups or b.lookups or (a.shape, a.strides) != (b.shape, b.strides) or a.strides[-1:] != (1,):
        return False
    distance, period = abs(a.offset - b.offset), math.gcd(*a.strides[:-1])
    return a.shape[-1] <= distance % period <= period - a.shape[-1] if period else a.shape[-1] <= distance
