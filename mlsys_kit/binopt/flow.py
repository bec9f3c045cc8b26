"""What holds for any values: which registers an instruction touches, where the loops are, what is dead."""

import functools
import re

from mlsys_kit.binopt.ptx import NAME, Blocks, Instruction, KernelError

_ARITHMETIC = re.compile(
    "abs|add|and|cvt|cvta|div|fma|mad|max|min|mov|mul|neg|not|or|rcp|rem|selp|setp|shl|shr|sqrt|sub|xor"
)


@functools.cache
def is_pure(opcode: str) -> bool:
    """Whether the instruction does nothing but set its first operand from the others."""
    is_arithmetic = bool(_ARITHMETIC.fullmatch(opcode.partition(".")[0])) and ".cc" not in opcode
    return is_arithmetic or opcode.startswith("ld.param")


@functools.lru_cache(maxsize=1 << 14)
def touches(instruction: Instruction) -> tuple[frozenset[str], frozenset[str]]:
    """The names that may be written, and those that may be read.

    Results come first in PTX. An instruction that we do not know may also read that operand, or skip it.
    """
    opcode, operands, guard, _ = instruction
    result = operands[0] if operands and not operands[0].startswith("[") and instruction.name != "bra" else ""
    replaces = not guard and (is_pure(opcode) or instruction.name == "ld")
    read = " ".join((guard, *operands[replaces:]))
    return frozenset(NAME.findall(result)), frozenset(NAME.findall(read))


def successors(block: list[Instruction]) -> list[str]:
    return [instruction.operands[0] for instruction in block[-2:] if instruction.name == "bra"]


def ordered(blocks: Blocks) -> Blocks:
    """The reachable blocks in reverse postorder: only the jump that repeats a loop goes backward."""
    finished, stack = [], [next(iter(blocks))]
    seen = set(stack)
    while stack:
        unseen = [label for label in successors(blocks[stack[-1]]) if label not in seen]
        if unseen:
            seen.add(unseen[0])
            stack.append(unseen[0])
        else:
            finished.append(stack.pop())
    return {label: blocks[label] for label in reversed(finished)}


def loops(blocks: Blocks) -> dict[str, list[str]]:
    """For each block of `ordered` blocks that heads a loop, the loop's blocks in order."""
    place = {label: number for number, label in enumerate(blocks)}
    predecessors: dict[str, list[str]] = {label: [] for label in blocks}
    for label, block in blocks.items():
        for target in successors(block):
            predecessors[target].append(label)
    found = {}
    for head in blocks:
        pending = [label for label in predecessors[head] if place[label] >= place[head]]
        body = {head} if pending else set()
        while pending:
            label = pending.pop()
            if place[label] < place[head]:
                raise KernelError("a jump enters the middle of a loop")
            if label not in body:
                body.add(label)
                pending += predecessors[label]
        if body:
            found[head] = sorted(body, key=place.__getitem__)
    return found


def exits(blocks: Blocks, body: list[str]) -> list[Instruction]:
    """The conditional jumps that decide whether a loop goes on."""
    return [blocks[label][-2] for label in body if set(successors(blocks[label])).difference(body)]


def stores_last(blocks: Blocks) -> bool:
    """Whether, on every path, nothing touches memory after a store has."""
    pending, seen = [(next(iter(blocks)), False)], set()
    while pending:
        label, stored = arrival = pending.pop()
        if arrival not in seen:
            seen.add(arrival)
            for instruction in blocks[label]:
                if stored and instruction.name in ("ld", "ldu", "st") and not is_pure(instruction.opcode):
                    return False
                stored |= instruction.name == "st"
            pending += [(target, stored) for target in successors(blocks[label])]
    return True


def without_dead_code(blocks: Blocks) -> Blocks:
    """Drop pure instructions whose results nothing needs, counters that only feed themselves included."""
    needed: dict[str, set[str]] = {label: set() for label in blocks}  # on entering the block
    kept: Blocks = dict(blocks)
    changed = True
    while changed:
        changed = False
        for label, block in reversed(blocks.items()):
            live: set[str] = set().union(*(needed[target] for target in successors(block)))
            kept[label] = []
            for instruction in reversed(block):
                written, read = touches(instruction)
                if not is_pure(instruction.opcode) or not live.isdisjoint(written):
                    kept[label].append(instruction)
                    live -= written
                    if instruction.name != "bra" or instruction.guard:
                        live |= read
            changed |= live != needed[label]
            needed[label] = live
    return {label: block[::-1] for label, block in kept.items()}
