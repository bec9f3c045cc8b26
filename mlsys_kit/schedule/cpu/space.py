"""The schedules worth considering on a CPU: first the register tile, then the block around it."""

import itertools
import math
from collections.abc import Iterator

from mlsys_kit.hardware.descriptions import Device
from mlsys_kit.schedule.cpu import prefetch, usage
from mlsys_kit.schedule.cpu.values import MAX_SHUFFLED_STRIDE
from mlsys_kit.schedule.expressions import Access
from mlsys_kit.schedule.nest import Nest, footprint
from mlsys_kit.schedule.space import Schedule, Space, ceil_div, even, fill, next_power_of_two, unconstrained

TILES_KEPT = 6  # for each vector index
MAX_CHAIN = 4096  # terms added one after another; longer chains lose accuracy
MIN_BLOCK_POINTS = 4096
THREADS_PAY_FROM_S, ONE_THREAD_UP_TO_S = 3e-6, 30e-6  # between these, both are tried


def splits(nest: Nest, device: Device) -> list[int]:
    long = max((nest.extents[index] for index in nest.reduced), default=0) >= 256 * device.units
    few_outputs = nest.size(nest.parallel) < 128 * device.units
    return [1, device.units] if long and few_outputs and device.units > 1 else [1]


def space(nest: Nest, device: Device) -> Space:
    def blockings(tile: Schedule) -> float:
        sizes = (extent - tile.registers.get(index, 1) + 1 for index, extent in nest.extents.items())
        return math.prod(map(float, sizes)) * math.factorial(len(nest.extents))

    def cycles_per_point(tile: Schedule) -> float:
        return usage.tile_cycles_per_point(nest, tile, device)

    result = unconstrained(nest)
    tiles = [list(_register_tiles(nest, vector, device)) for vector in _vector_indices(nest)]
    result.narrow("a register tile spans at most three indices, and fits", itertools.chain(*tiles), blockings)
    best = [tile for group in tiles for tile in sorted(group, key=cycles_per_point)[:TILES_KEPT]]
    limit = 2 * min(map(cycles_per_point, best))
    best = [tile for tile in best if cycles_per_point(tile) <= limit]
    result.narrow("it is among the best at reusing loads and filling lanes", best, blockings)
    whole = (schedule for tile in best for schedule in _blockings(nest, tile, device))
    result.narrow("blocks have a few sizes, in two loop orders", whole)
    result.require(
        "what a block packs fits the L2 cache", lambda s: usage.scratch_bytes(nest, s) <= device.l2_bytes
    )
    result.require("every thread has a block", lambda s: usage.block_count(nest, s) >= s.threads)
    return result


def _representatives(nest: Nest, indices: list[str]) -> list[str]:
    """Indices that the same operands depend on give the same reuse. Keep the longest, and the innermost."""
    roles: dict[tuple[bool, ...], list[str]] = {}
    for index in indices:
        roles.setdefault(tuple(index in operand.indices for operand in nest.operands), []).append(index)
    kept = {
        index for alike in roles.values() for index in (max(alike, key=lambda i: nest.extents[i]), alike[-1])
    }
    return [index for index in indices if index in kept]


def _shared(nest: Nest, index: str) -> bool:
    """Whether a step along this index reuses some operand."""
    return any(index not in operand.indices for operand in nest.operands if operand.indices)


def _vector_indices(nest: Nest) -> list[str | None]:
    """One that is contiguous in some tensor, or along which reuse may repay packing."""
    steps = {
        index: [abs(access.offset[index]) for access in (*nest.operands, nest.output)]
        for index in nest.extents
    }
    chosen = [index for index in nest.parallel if 1 in steps[index]]
    chosen += [
        i
        for i in nest.reduced
        if max(steps[i]) <= MAX_SHUFFLED_STRIDE or (i == nest.reduced[-1] and not chosen)
    ]
    if nest.reduction:
        chosen += _representatives(nest, [index for index in nest.parallel if _shared(nest, index)])
    return list(dict.fromkeys(chosen)) or [None]


def _register_tiles(nest: Nest, vector: str | None, device: Device) -> Iterator[Schedule]:
    if vector is None:
        yield Schedule({})
        return
    extent = nest.extents[vector]
    width = min(device.vector_bytes // nest.output.dtype.itemsize, next_power_of_two(extent))
    rows = (
        _representatives(nest, [index for index in nest.parallel if index != vector])
        if nest.reduction
        else []
    )
    for vectors in sorted({even(ceil_div(extent, width), most) for most in (1, 2, 3, 4, 6, 8)}):
        # Beside the accumulators, registers hold one row of loads and two temporaries.
        room = (device.registers - 2 - vectors) // vectors
        if nest.costs[0] > 8:  # a long body needs the registers itself, and is slow to compile
            room = min(room, 4 // vectors)
        shapes: list[dict[str, int]] = [{}] if room or vectors == 1 else []
        for index in rows if room else []:
            sizes = {room, room * 3 // 4, room // 2} if _shared(nest, index) else {min(room, 8 // vectors)}
            shapes += [{index: even(nest.extents[index], max(size, 1))} for size in sizes]
        for first, second in itertools.permutations(rows, 2):
            if not _shared(nest, first) or not (_shared(nest, second) or vector in nest.reduced):
                continue
            whole = nest.extents[first]
            for size in (min(3, whole), min(4, whole)) if vector in nest.reduced else (whole,):
                for rest in range(max(room // size - 1, 2), room // size + 1):
                    shapes.append({i: even(nest.extents[i], n) for i, n in ((first, size), (second, rest))})
        for shape in dict.fromkeys(
            tuple(sorted((i, n) for i, n in shape.items() if n > 1)) for shape in shapes
        ):
            tile = Schedule(
                {}, {**dict(shape), vector: min(vectors * width, extent)}, vector=vector, width=width
            )
            if not shape or usage.registers_needed(nest, tile) <= device.registers:
                yield tile


def _blockings(nest: Nest, tile: Schedule, device: Device) -> Iterator[Schedule]:
    operations = nest.size(nest.extents) * max(nest.costs[0], 2 * len(nest.operands))
    work_s = operations / (device.lanes * device.clock_hz)
    thread_counts = {1} if work_s <= ONE_THREAD_UP_TO_S else set()
    thread_counts |= {device.units} if work_s >= THREADS_PAY_FROM_S else set()
    orders, stretches = _orders(nest, tile), _stretches(nest, tile)
    large = _worth_prefetching(nest, device)
    for packed, threads in itertools.product(_packings(nest, tile), sorted(thread_counts)):
        seen = set()
        for block, stretch in itertools.product(_blocks(nest, tile, packed, threads), stretches):
            box = block | stretch
            ahead = tuple(n for n, access in large.items() if _bytes(access, box) <= device.l2_bytes / 4)
            for order in orders:
                # Orders that differ only in loops of one step are the same schedule.
                inside = tuple(index for index in order if block[index] > tile.registers.get(index, 1))
                outside = tuple(index for index in order if block[index] < nest.extents[index])
                key = (*box.values(), inside, outside)
                if key not in seen:
                    seen.add(key)
                    for prefetched in dict.fromkeys([ahead, ()]):
                        yield Schedule(
                            box,
                            tile.registers,
                            order,
                            packed,
                            prefetched,
                            1,
                            tile.width,
                            tile.vector,
                            threads,
                        )


def _worth_prefetching(nest: Nest, device: Device) -> dict[int, Access]:
    """Tensors that outgrow the L2 caches, if there is arithmetic enough to hide their loads behind."""
    tensors = (*nest.operands, nest.output)
    if nest.size(nest.extents) < 4 * max(nest.size(access.indices) for access in tensors):
        return {}
    least_bytes = device.l2_bytes * device.units
    return {
        n: a for n, a in enumerate(tensors) if prefetch.possible(a) and _bytes(a, nest.extents) > least_bytes
    }


def _bytes(access: Access, box: dict[str, int]) -> int:
    runs, run_bytes, _ = footprint(access, box)
    return runs * run_bytes


def _by_stride(access: Access, indices: tuple[str, ...]) -> list[str]:
    return sorted((index for index in indices if access.offset[index]), key=lambda i: -abs(access.offset[i]))


def _orders(nest: Nest, tile: Schedule) -> list[tuple[str, ...]]:
    """Follow the largest tensor through memory, or finish with each part of the vector operands in turn."""
    largest = max((nest.output, *nest.operands), key=lambda access: nest.size(access.indices))
    natural = list(dict.fromkeys([*_by_stride(largest, nest.parallel), *nest.parallel]))
    held = next(
        (operand for operand in reversed(nest.operands) if tile.vector in operand.indices), nest.output
    )
    others = next((operand for operand in nest.operands if operand != held), nest.output)
    first = sorted(natural, key=lambda index: index not in others.indices)
    return [tuple(first), tuple(sorted(natural, key=lambda index: index not in held.indices))]


def _packings(nest: Nest, tile: Schedule) -> list[tuple[int, ...]]:
    """Operands that cannot be loaded as vectors; then also vector operands that are reused; then the rest."""
    stages: list[list[int]] = [[], [], []]
    for number, operand in enumerate(nest.operands):
        step = operand.offset[tile.vector]
        reused = nest.reduction and any(index not in operand.indices for index in nest.parallel)
        if operand.lookups or operand.bounds:
            continue
        if not 0 <= step <= MAX_SHUFFLED_STRIDE and (reused or 1 in operand.offset.coefficients.values()):
            stages[0].append(number)
        elif reused and step:
            stages[1].append(number)
        elif reused and nest.reduced and abs(operand.offset[nest.reduced[-1]]) > 16:
            stages[2].append(number)
    return list(dict.fromkeys(tuple(sorted(chosen)) for chosen in itertools.accumulate(stages)))


def _blocks(nest: Nest, tile: Schedule, packed: tuple[int, ...], threads: int) -> Iterator[dict[str, int]]:
    least = {index: tile.registers.get(index, 1) for index in nest.parallel}
    # What is copied must be copied in runs of whole cache lines.
    staged = [nest.output] * (nest.output.offset[tile.vector] > 1)
    for access in [*(nest.operands[number] for number in packed), *staged]:
        for index, size in fill(nest, _by_stride(access, tuple(nest.extents)), 4 * tile.width).items():
            if index in least and access.offset[tile.vector] != 1:
                least[index] = max(least[index], size)
    untiled = [index for index in nest.parallel if index not in tile.registers]
    few = nest.size(untiled) < 4 * threads * math.prod(least[index] for index in untiled)

    def sizes(index: str) -> list[int]:
        extent, step = nest.extents[index], tile.registers.get(index, 1)
        counts = {ceil_div(extent, least[index])}
        if index in tile.registers:
            middle = ceil_div(extent, max(4 * step, 96, least[index]))
            counts = {*counts, middle} if _shared(nest, index) and nest.reduction else set()
            counts |= {1, threads} if few else {1}
        return sorted({min(ceil_div(extent, count * step) * step, extent) for count in counts})

    for chosen in itertools.product(*map(sizes, nest.parallel)):
        block = dict(zip(nest.parallel, chosen, strict=True))
        if untiled:  # a small block would spend its time working out where it is
            index, points = untiled[-1], math.prod(chosen) * nest.size(nest.reduced)
            most = min(MIN_BLOCK_POINTS // points, ceil_div(nest.extents[index], threads))
            block[index] = max(block[index], even(nest.extents[index], max(most, 1)))
        yield block


def _stretches(nest: Nest, tile: Schedule) -> list[dict[str, int]]:
    loops = sorted(nest.reduced, key=lambda index: index == tile.vector)
    step = tile.registers[tile.vector] if tile.vector in nest.reduced else 1
    reuses = any(_shared(nest, index) for index in nest.parallel)
    depths = [MAX_CHAIN * step] if not reuses else [1024, 4096] if step > 1 else [192, 512, 1536]
    boxes = [fill(nest, loops, depth) for depth in depths]
    for index in loops[:-1] if reuses else []:
        if any(operand.offset[index] == 1 for operand in nest.operands):  # so it needs whole cache lines too
            lines = even(nest.extents[index], 2 * tile.width)
            others = [other for other in loops if other != index]
            boxes = [
                fill(nest, others, depth // lines) | {index: lines} if box[index] < lines else box
                for box, depth in zip(boxes, depths, strict=True)
            ]
    if step > 1:
        for box in boxes:
            box[loops[-1]] = min(ceil_div(box[loops[-1]], step) * step, nest.extents[loops[-1]])
    return boxes
