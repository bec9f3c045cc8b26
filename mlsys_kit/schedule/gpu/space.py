"""The schedules worth considering on a GPU: a block's four sides, its warps and its stages."""

import itertools
import math
from collections.abc import Iterator

from mlsys_kit.hardware.descriptions import Device
from mlsys_kit.schedule.gpu import usage
from mlsys_kit.schedule.gpu.roles import MIN_DOT_SIDE, product_sides, roles, uses_dot
from mlsys_kit.schedule.nest import Nest
from mlsys_kit.schedule.space import Schedule, Space, ceil_div, next_power_of_two, unconstrained

WARPS, STAGES = (1, 2, 4, 8), (2, 3, 4)
MAX_SIDE = 2048


def splits(nest: Nest, device: Device) -> list[int]:
    """Only where the output is too small to give every multiprocessor a few blocks."""
    longest = max((nest.extents[index] for index in nest.reduced), default=0)
    groups = roles(nest)
    blocks = ceil_div(nest.size(nest.parallel), 64 * 64 if groups["rows"] and groups["columns"] else 16)
    wanted = [
        parts for parts in (4, 16, 64, 256) if blocks * parts <= 8 * device.units and longest >= 128 * parts
    ]
    return [1, *wanted[-2:]]


def space(nest: Nest, device: Device) -> Space:
    sizes = {role: nest.size(indices) for role, indices in roles(nest).items()}
    choices = len(WARPS) * len(STAGES)
    result = unconstrained(nest)
    result.sizes["indices with the same role share a side"] = math.prod(map(float, sizes.values())) * choices
    blocks = [Schedule(dict(zip(sizes, sides, strict=True))) for sides in _sides(nest, sizes)]
    result.narrow("sides are powers of two", blocks, lambda _: choices)
    is_product = (
        bool(product_sides(nest)) and min(sizes["rows"], sizes["columns"], sizes["depth"]) >= MIN_DOT_SIDE
    )
    reuses = sizes["rows"] * sizes["columns"] > 1 and not any(
        1 in (a.offset[i] for i in roles(nest)["batch"]) for a in nest.operands
    )
    blocks = [
        block
        for block in blocks
        if block.tiles["batch"] == 1 or not reuses or math.prod(sizes.values()) < 2048 * sizes["batch"]
    ]
    blocks = [
        block for block in blocks if uses_dot(nest, block) or not is_product or block.tiles["batch"] > 1
    ]
    result.narrow("a block goes where the reuse is, and a product uses tl.dot", blocks, lambda _: choices)
    whole = (schedule for block in blocks for schedule in _launches(nest, block, device))
    result.narrow("a thread holds from a few values to a register file's worth", whole)
    result.require("a block fits in shared memory", lambda s: usage.shared_bytes(nest, s) <= device.l1_bytes)
    return result


def _sides(nest: Nest, sizes: dict[str, int]) -> Iterator[tuple[int, ...]]:
    def options(role: str) -> list[int]:
        padded = MIN_DOT_SIDE if product_sides(nest) and role != "batch" and sizes[role] >= 4 else 1
        largest = min(max(next_power_of_two(sizes[role]), padded), MAX_SIDE)
        return [2**power for power in range(largest.bit_length())]

    return itertools.product(*map(options, sizes))


def _launches(nest: Nest, block: Schedule, device: Device) -> Iterator[Schedule]:
    """Triton decides which thread holds what. `registers` and `packed` record what to expect of it."""
    tiles, dot = block.tiles, uses_dot(nest, block)
    held = {role: size for role, size in tiles.items() if role != "depth" or not dot}
    everything = math.prod(
        min(next_power_of_two(nest.size(indices)), MAX_SIDE) for indices in roles(nest).values()
    )
    for warps in WARPS:
        each = math.prod(held.values()) / (32 * warps) * nest.compute_dtype.itemsize / 4
        if dot and not (4 <= each <= 128 and tiles["depth"] <= 64 and max(held.values()) <= 256):
            continue
        if not dot and not (
            warps in (1, 4) and min(8, everything / 32 / 4 if warps == 1 else 8) <= each <= 32
        ):
            continue
        registers = dict(held)
        for _ in range((32 * warps).bit_length() - 1):  # threads divide the longest side, again and again
            longest = max(registers, key=lambda role: registers[role])
            registers[longest] = max(registers[longest] // 2, 1)
        pipelined = dot and int(device.arch[3:]) >= 80 and nest.size(nest.reduced) > 2 * tiles["depth"]
        for stages in STAGES if pipelined else STAGES[:1]:
            packed = tuple(range(len(nest.operands))) if dot else ()
            width = device.vector_bytes // nest.output.dtype.itemsize
            yield Schedule(tiles, registers, packed=packed, width=width, warps=warps, stages=stages)
