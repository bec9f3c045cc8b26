"""What a schedule asks of a CPU core, counted from the same loops that `generate` writes."""

import functools
import math

from mlsys_kit.hardware.descriptions import Device
from mlsys_kit.schedule.cpu import prefetch
from mlsys_kit.schedule.cpu.packing import stages_output
from mlsys_kit.schedule.cpu.prefetch import LINE_BYTES
from mlsys_kit.schedule.cpu.values import MAX_SHUFFLED_STRIDE
from mlsys_kit.schedule.expressions import Access
from mlsys_kit.schedule.model import Usage
from mlsys_kit.schedule.nest import Box, Nest, footprint
from mlsys_kit.schedule.space import Schedule, ceil_div

PAGE_BYTES = 4096

LATENCY_CYCLES = 4.0  # from one update of an accumulator to the next
LOAD_CYCLES = 0.5
UNALIGNED_LOAD_CYCLES = 1.0
GATHER_CYCLES_PER_LANE = 2.5
STEP_CYCLES = 0.5
LOOP_CYCLES = 3.0
TILE_CYCLES = 10.0
STORE_CYCLES = 1.0
LANE_SUM_CYCLES = 5.0
BLOCK_CYCLES = 20.0
COPY_CYCLES = 1.5  # for each vector
TRANSPOSE_CYCLES = 3.5
L2_BYTES_PER_CYCLE = 32.0
RUN_BYTES = 128.0  # what it costs to start a run in memory that the prefetcher has not met
L2_RUN_BYTES = 16.0
PREFETCH_CYCLES = 2.0
UNALIGNED_STORE_CYCLES = 2.0
PARTIAL_CYCLES = 1.0
MEMORY_WAIT = 0.3
WRITE_FACTOR = 1.5
CACHE_SHARE = 0.8
THREADS_S = 2e-6


def block_count(nest: Nest, schedule: Schedule) -> int:
    return math.prod(ceil_div(nest.extents[index], schedule.tiles[index]) for index in nest.parallel)


def scratch_bytes(nest: Nest, schedule: Schedule) -> int:
    held = [nest.operands[number] for number in schedule.packed]
    held += [nest.output] * (
        stages_output(nest, schedule) + any(schedule.tiles[i] < nest.extents[i] for i in nest.reduced)
    )
    return sum(_points(access, schedule.tiles) for access in held) * nest.output.dtype.itemsize


def registers_needed(nest: Nest, tile: Schedule) -> int:
    """The accumulators, the loads that are kept while the longest side goes by, and temporaries."""
    cells = _cells(tile)
    kept = sorted(_points(operand, cells) for operand in nest.operands)[:-1]
    return math.prod(cells.values()) + sum(kept) + (1 if nest.fuses_product and nest.costs[0] == 1 else 3)


def tile_cycles_per_point(nest: Nest, tile: Schedule, device: Device) -> float:
    """A first look at a register tile alone, as if every operand were packed and in the L1 cache."""
    cells = _cells(tile)
    packed = tuple(n for n, operand in enumerate(nest.operands) if not operand.lookups)
    loads = _load_cycles(nest, tile, packed, cells)
    step = (
        max(_arithmetic_cycles(math.prod(cells.values()) * nest.costs[0], device), loads, LATENCY_CYCLES)
        + loads / 4
    )
    steps = math.prod(
        ceil_div(extent, tile.registers.get(index, 1)) for index, extent in nest.extents.items()
    )
    tiles = math.prod(ceil_div(nest.extents[index], tile.registers.get(index, 1)) for index in nest.parallel)
    return (steps * step + tiles * _tile_cycles(nest, tile, cells)) / nest.size(nest.extents)


def usage(nest: Nest, schedule: Schedule, device: Device) -> Usage:
    block, tile, cells = schedule.tiles, schedule.registers, _cells(schedule)
    staged = stages_output(nest, schedule)
    counts = {index: ceil_div(extent, block[index]) for index, extent in nest.extents.items()}
    blocks, stretches = (math.prod(counts[i] for i in indices) for indices in (nest.parallel, nest.reduced))

    def tiles_along(index: str) -> int:
        size, moved_back = tile.get(index, 1), counts[index] * block[index] - nest.extents[index]
        return counts[index] * ceil_div(block[index], size) - (0 if staged else moved_back // size)

    def moves(access: Access) -> int:
        """A block of a tensor stays the same until a loop that it depends on takes a step."""
        loops = [index for index in (*schedule.order, *nest.reduced) if counts[index] > 1]
        while loops and loops[-1] not in access.indices:
            loops.pop()
        return max(math.prod(counts[index] for index in loops), min(schedule.threads, blocks))

    tiles = math.prod(map(tiles_along, nest.parallel))
    steps = tiles * math.prod(ceil_div(nest.extents[index], tile.get(index, 1)) for index in nest.reduced)
    results = math.prod(count for index, count in cells.items() if index in nest.parallel)
    per_point, per_result = nest.costs
    step_cycles = _arithmetic_cycles(math.prod(cells.values()) * per_point, device)
    load_cycles = _load_cycles(nest, schedule, schedule.packed, cells)
    lanes = device.lanes if nest.output.dtype.itemsize == 4 else device.float64_lanes

    setup = blocks * stretches * BLOCK_CYCLES + tiles * stretches * _tile_cycles(nest, schedule, cells)
    setup += tiles * (stretches - 1) * results * PARTIAL_CYCLES
    if len(nest.reduced) > 1:
        innermost = schedule.vector if schedule.vector in nest.reduced else nest.reduced[-1]
        setup += LOOP_CYCLES * steps / ceil_div(block[innermost], tile.get(innermost, 1))
    for number in schedule.packed:
        setup += moves(nest.operands[number]) * _copy_cycles(nest.operands[number], schedule)
    for access in ((*nest.operands, nest.output)[number] for number in schedule.prefetched):
        lines = math.prod(count for _, count in prefetch.lines(access, block))
        setup += moves(access) * lines * PREFETCH_CYCLES + tiles * stretches * LOOP_CYCLES
    if staged:
        setup += blocks * _copy_cycles(nest.output, schedule)

    copied = (*schedule.packed, len(nest.operands)) if staged else schedule.packed
    boxes = _boxes(nest, schedule)
    from_l2 = _misses(nest, boxes, device.l1_bytes, copied, L2_RUN_BYTES, ())
    from_memory = _misses(nest, boxes, device.l2_bytes, (), RUN_BYTES, schedule.prefetched)
    if (
        sum(_touched(nest, tuple(nest.extents.values()))[0])
        <= CACHE_SHARE * device.l2_bytes * schedule.threads
    ):
        from_memory = [0.0] * len(from_memory)  # it is all still there from the last call
    from_memory[-1] *= WRITE_FACTOR
    memory_bytes_per_cycle = device.memory_bytes_per_s / device.units / device.clock_hz
    # Unless it was prefetched, a copy waits for all its data, and arithmetic for some.
    late = [number for number in range(len(from_memory)) if number not in schedule.prefetched]
    waited = sum(from_memory[number] * (1 if number in copied else MEMORY_WAIT) for number in late)
    traffic = (
        steps * load_cycles,
        sum(from_l2) / L2_BYTES_PER_CYCLE,
        sum(size for number, size in enumerate(from_memory) if number not in copied or number not in late)
        / memory_bytes_per_cycle,
    )
    issued = steps * step_cycles + _arithmetic_cycles(tiles * results * per_result, device)
    chain_cycles = steps * LATENCY_CYCLES * bool(nest.reduction)
    return Usage(
        useful_cycles=(nest.size(nest.extents) * per_point + nest.size(nest.parallel) * per_result) / lanes,
        issued_cycles=issued,
        traffic_cycles=traffic,
        setup_cycles=setup + waited / memory_bytes_per_cycle,
        stall_cycles=max(chain_cycles - max(issued, *traffic), 0.0),
        blocks=blocks,
        units=schedule.threads,
        launch_s=3e-6 + THREADS_S * (schedule.threads > 1),
    )


def _cells(tile: Schedule) -> dict[str, int]:
    """How many registers a tile spans along each index."""
    return {i: ceil_div(size, tile.width) if i == tile.vector else size for i, size in tile.registers.items()}


def _points(access: Access, box: Box) -> int:
    return math.prod(box.get(index, 1) for index in access.indices)


def _arithmetic_cycles(vector_operations: int, device: Device) -> float:
    return vector_operations * device.vector_bytes / (4 * device.lanes)


def _aligned(access: Access, tile: Schedule) -> bool:
    """Whether its vectors keep within cache lines."""
    return all(
        (tile.registers[index] if index == tile.vector else step) % tile.width == 0
        for index, step in access.offset.terms
    )


def _load_cycles(nest: Nest, tile: Schedule, packed: tuple[int, ...], cells: Box) -> float:
    """For one step of one register tile."""
    total = STEP_CYCLES
    for number, operand in enumerate(nest.operands):
        stride = operand.offset[tile.vector]
        if tile.vector not in operand.indices or number in packed:
            each = LOAD_CYCLES
        elif stride == 1:
            each = LOAD_CYCLES if _aligned(operand, tile) else UNALIGNED_LOAD_CYCLES
        elif 1 < stride <= MAX_SHUFFLED_STRIDE:
            each = UNALIGNED_LOAD_CYCLES * stride
        else:
            each = GATHER_CYCLES_PER_LANE * tile.width
        total += each * _points(operand, cells)
    return total


def _tile_cycles(nest: Nest, tile: Schedule, cells: Box) -> float:
    """To start a register tile, and to finish and store it."""
    results = math.prod(count for index, count in cells.items() if index in nest.parallel)
    if tile.vector in nest.reduced:
        return TILE_CYCLES + results * (LANE_SUM_CYCLES + cells[tile.vector or ""])
    gathers = sum(_points(read, cells) for read in nest.epilogue_reads if read.offset[tile.vector] > 1)
    return (
        TILE_CYCLES * bool(nest.reduction)
        + results
        * (
            STORE_CYCLES
            if stages_output(nest, tile) or _aligned(nest.output, tile)
            else UNALIGNED_STORE_CYCLES
        )
        + gathers * GATHER_CYCLES_PER_LANE * tile.width
    )


def _copy_cycles(access: Access, schedule: Schedule) -> float:
    along = schedule.tiles.get(schedule.vector or "", 1) if access.offset[schedule.vector] else schedule.width
    vectors = _points(access, schedule.tiles) / along * ceil_div(along, schedule.width)
    if access.offset[schedule.vector] == 1:
        return vectors * COPY_CYCLES
    _, run_bytes, _ = footprint(access, schedule.tiles)
    run = run_bytes // access.dtype.itemsize
    if run == 1 or 1 not in access.offset.coefficients.values():
        return vectors * GATHER_CYCLES_PER_LANE * schedule.width
    return vectors * TRANSPOSE_CYCLES * ceil_div(run, schedule.width) * schedule.width / run


def _boxes(nest: Nest, schedule: Schedule) -> list[tuple[int, ...]]:
    """The box of indices that has been covered as each loop ends, from the innermost outwards."""
    box = {i: schedule.tiles[i] if i in nest.reduced else schedule.registers.get(i, 1) for i in nest.extents}
    boxes = [tuple(box.values())]
    for indices, sizes in (
        (schedule.order, schedule.tiles),
        ((*schedule.order, *nest.reduced), nest.extents),
    ):
        for index in reversed(indices):
            if box[index] < sizes[index]:
                box[index] = sizes[index]
                boxes.append(tuple(box.values()))
    return boxes


@functools.lru_cache(4096)
def _touched(nest: Nest, sizes: tuple[int, ...]) -> tuple[list[int], list[int], list[int], list[int], float]:
    """For each tensor: the bytes in a box, its runs, the cache it takes, and its packed bytes."""
    box = dict(zip(nest.extents, sizes, strict=True))
    moved, runs, occupied, dense = [], [], [], []
    for access in (*nest.operands, nest.output):
        count, run_bytes, stride_bytes = footprint(access, box)
        run_bytes = ceil_div(run_bytes, LINE_BYTES) * LINE_BYTES
        moved.append(count * run_bytes)
        runs.append(count)
        # Runs that lie a power of two apart compete for the same few sets of the cache.
        occupied.append(count * max(run_bytes, math.gcd(stride_bytes, PAGE_BYTES) if stride_bytes else 0))
        dense.append(_points(access, box) * access.dtype.itemsize)
    return moved, runs, occupied, dense, nest.size(nest.extents) / math.prod(sizes)


def _misses(
    nest: Nest,
    boxes: list[tuple[int, ...]],
    cache_bytes: int,
    copied: tuple[int, ...],
    run_bytes: float,
    prefetched: tuple[int, ...],
) -> list[float]:
    """The bytes of each tensor that come into a cache.

    If one turn of a loop fits, the next turn finds what they share. So in the first box that does not fit,
    each byte still comes in only once; but from one such box to the next, nothing is kept.
    """
    for box in boxes:
        moved, runs, occupied, dense, repeats = _touched(nest, box)
        if (
            sum(dense[n] if n in copied else size for n, size in enumerate(occupied))
            > CACHE_SHARE * cache_bytes
        ):
            break
    return [
        repeats * (dense[n] if n in copied else size + runs[n] * run_bytes * (n not in prefetched))
        for n, size in enumerate(moved)
    ]
