"""What a schedule asks of a CPU core, counted from the same loops that `generate` writes.

Hundreds of schedules share a few register tiles and boxes, so what depends only on those is counted once.
"""

import functools
import math
from typing import NamedTuple

from mlsys_kit.hardware.descriptions import Device
from mlsys_kit.schedule.cpu import prefetch, screen
from mlsys_kit.schedule.cpu.packing import stages_output
from mlsys_kit.schedule.cpu.prefetch import LINE_BYTES
from mlsys_kit.schedule.cpu.values import MAX_SHUFFLED_STRIDE
from mlsys_kit.schedule.expressions import Access
from mlsys_kit.schedule.model import Usage
from mlsys_kit.schedule.nest import Box, Nest, footprint
from mlsys_kit.schedule.space import Schedule, ceil_div

PAGE_BYTES = 4096
LAST_CACHE_BYTES = 2**24  # a typical L3 cache; torch does not report its size
CALL_US, THREADS_US = 3, 2

# Fitted by `benchmarks.schedule_fit`, on one AVX2 core. An out-of-order core hides most overheads.
OVERLAP = 5.0
MIXED_COST = 0.6  # of an instruction in a mix, which can use more pipes than multiply-adds alone
LATENCY_CYCLES = 4.0  # from one update of an accumulator to the next
LOAD_CYCLES = 0.5
UNALIGNED_LOAD_CYCLES = 0.75
GATHER_CYCLES_PER_LANE = 2.5
STEP_CYCLES = 0.075
LOOP_CYCLES = 0.3
TILE_CYCLES = 1.5
STORE_CYCLES = 0.5
UNALIGNED_STORE_CYCLES = 1.0
PARTIAL_CYCLES = 2.0  # to add a vector to that of earlier stretches
LANE_SUM_CYCLES = 2.5
BLOCK_CYCLES = 5.0
COPY_CYCLES = 2.0  # for each vector
TRANSPOSE_CYCLES = 4.0
PREFETCH_CYCLES = 2.4  # for each cache line
L2_BYTES_PER_CYCLE = 28.0
RUN_BYTES = 40.0  # what it costs to start a run in memory that the hardware has not met
L2_RUN_BYTES = 20.0
WRITE_FACTOR = 1.4
NEAR_FACTOR = 0.25  # the time for a byte from the last cache, over the device's nominal time for a byte
FAR_FACTOR = 1.1  # and from main memory

Sizes = tuple[int, ...]  # a box, in the order of the nest's extents


class _Tile(NamedTuple):
    """What a register tile costs."""

    results: int  # vectors of the output
    operations: float  # in one step, as vector multiply-adds
    load_cycles: float  # in one step
    finish_cycles: float  # to start it, and to finish and store it


class _Touched(NamedTuple):
    """What a box touches of one tensor."""

    moved_bytes: int  # in whole cache lines
    runs: int
    occupied_bytes: int  # of a cache, where it lies
    packed_bytes: int


def block_count(nest: Nest, schedule: Schedule) -> int:
    return math.prod([ceil_div(nest.extents[index], schedule.tiles[index]) for index in nest.parallel])


def scratch_bytes(nest: Nest, schedule: Schedule) -> int:
    *operands, output = _touched(nest, _sizes(nest, schedule.tiles))
    copies = stages_output(nest, schedule) + any(schedule.tiles[i] < nest.extents[i] for i in nest.reduced)
    return sum([operands[number].packed_bytes for number in schedule.packed]) + copies * output.packed_bytes


def registers_needed(nest: Nest, tile: Schedule) -> int:
    """The accumulators, the loads that are kept while the longest side goes by, and temporaries."""
    cells = _cells(tile)
    kept = sorted(_points(operand, cells) for operand in nest.operands)[:-1]
    return math.prod(cells.values()) + sum(kept) + (1 if nest.fuses_product and nest.costs[0] == 1 else 3)


def tile_cycles_per_point(nest: Nest, schedule: Schedule, device: Device) -> float:
    """A first look at a register tile alone, as if every operand were packed and in the L1 cache."""
    tile = _tile(nest, schedule, tuple(n for n, operand in enumerate(nest.operands) if not operand.lookups))
    arithmetic = _arithmetic_cycles(tile.operations, device)
    step = max(arithmetic, tile.load_cycles, LATENCY_CYCLES) + tile.load_cycles / 4
    counts = {i: ceil_div(extent, schedule.registers.get(i, 1)) for i, extent in nest.extents.items()}
    tiles = math.prod(counts[index] for index in nest.parallel)
    return (math.prod(counts.values()) * step + tiles * tile.finish_cycles) / nest.size(nest.extents)


def usage(nest: Nest, schedule: Schedule, device: Device) -> Usage:
    block, registers, extents = schedule.tiles, schedule.registers, nest.extents
    tile, staged = _tile(nest, schedule, schedule.packed), stages_output(nest, schedule)
    counts = {index: ceil_div(extent, block[index]) for index, extent in extents.items()}
    blocks = stretches = tiles = steps = 1
    for index in nest.parallel:
        size, moved_back = registers.get(index, 1), counts[index] * block[index] - extents[index]
        blocks *= counts[index]
        tiles *= counts[index] * ceil_div(block[index], size) - (0 if staged else moved_back // size)
    for index in nest.reduced:
        stretches *= counts[index]
        steps *= ceil_div(extents[index], registers.get(index, 1))
    steps *= tiles

    setup = blocks * stretches * BLOCK_CYCLES + tiles * stretches * tile.finish_cycles
    setup += tiles * (stretches - 1) * tile.results * PARTIAL_CYCLES
    if len(nest.reduced) > 1:
        innermost = schedule.vector if schedule.vector in nest.reduced else nest.reduced[-1]
        setup += LOOP_CYCLES * steps / ceil_div(block[innermost], registers.get(innermost, 1))
    tensors, sizes = (*nest.operands, nest.output), _sizes(nest, block)
    copied = (*schedule.packed, len(nest.operands)) if staged else schedule.packed
    for number in copied:
        moves = _moves(tensors[number], nest, schedule, counts) if number in schedule.packed else blocks
        setup += moves * _copy_cycles(nest, number, sizes, schedule.vector, schedule.width)
    for number in schedule.prefetched:
        lines = _moves(tensors[number], nest, schedule, counts) * _line_count(nest, number, sizes)
        setup += lines * PREFETCH_CYCLES + tiles * stretches * LOOP_CYCLES

    l2_cycles, memory_cycles, waiting_cycles = _cache_cycles(nest, schedule, device, copied)
    traffic = (steps * tile.load_cycles, l2_cycles, memory_cycles)
    issued = _arithmetic_cycles(steps * tile.operations + tiles * tile.results * nest.costs[1], device)
    useful = nest.size(extents) * _term_cost(nest) + nest.size(nest.parallel) * nest.costs[1]
    chain_cycles = steps * LATENCY_CYCLES * bool(nest.reduction)
    return Usage(
        useful_cycles=useful / (device.lanes if nest.output.dtype.itemsize == 4 else device.float64_lanes),
        issued_cycles=issued,
        traffic_cycles=traffic,
        setup_cycles=setup + waiting_cycles,
        stall_cycles=max(chain_cycles - max(issued, *traffic), 0.0),
        blocks=blocks,
        units=schedule.threads,
        launch_s=1e-6 * (CALL_US + THREADS_US * (schedule.threads > 1)),
        overlap=OVERLAP,
    )


def _sizes(nest: Nest, box: Box) -> Sizes:
    return tuple([box[index] for index in nest.extents])


def _cells(tile: Schedule) -> dict[str, int]:
    """How many registers a tile spans along each index."""
    return {i: ceil_div(size, tile.width) if i == tile.vector else size for i, size in tile.registers.items()}


def _points(access: Access, box: Box) -> int:
    return math.prod([box.get(index, 1) for index in access.indices])


def _arithmetic_cycles(vector_operations: float, device: Device) -> float:
    return vector_operations * device.vector_bytes / (4 * device.lanes)


@functools.lru_cache(64)
def _term_cost(nest: Nest) -> float:
    """In multiply-adds. `Nest.costs` counts two for a max or min: one too many or too few, on a CPU."""
    instructions = nest.costs[0]
    if nest.reduction and nest.reduction.kind != "sum":
        instructions += -1 if screen.unsafe_values(nest) else 1
    return max(instructions * MIXED_COST, 1) if instructions > 1 else instructions


def _tile(nest: Nest, schedule: Schedule, packed: tuple[int, ...]) -> _Tile:
    return _count_tile(nest, tuple(schedule.registers.items()), schedule.vector, schedule.width, packed)


@functools.lru_cache(1024)
def _count_tile(
    nest: Nest, registers: tuple[tuple[str, int], ...], vector: str | None, width: int, packed: Sizes
) -> _Tile:
    tile = Schedule({}, dict(registers), vector=vector, width=width)
    cells, loads = _cells(tile), STEP_CYCLES
    for number, operand in enumerate(nest.operands):
        stride = operand.offset[vector]
        if vector not in operand.indices or number in packed:
            each = LOAD_CYCLES
        elif stride == 1:
            each = LOAD_CYCLES if _aligned(operand, tile) else UNALIGNED_LOAD_CYCLES
        elif 1 < stride <= MAX_SHUFFLED_STRIDE:
            each = UNALIGNED_LOAD_CYCLES * stride
        else:
            each = GATHER_CYCLES_PER_LANE * width
        loads += each * _points(operand, cells)

    results = math.prod(count for index, count in cells.items() if index in nest.parallel)
    finish = TILE_CYCLES * bool(nest.reduction)
    if vector in nest.reduced:
        finish += results * (LANE_SUM_CYCLES + cells[vector])
    else:
        whole = stages_output(nest, tile) or _aligned(nest.output, tile)
        gathers = sum(_points(read, cells) for read in nest.epilogue_reads if read.offset[vector] > 1)
        finish += results * (STORE_CYCLES if whole else UNALIGNED_STORE_CYCLES)
        finish += gathers * GATHER_CYCLES_PER_LANE * width
    return _Tile(results, math.prod(cells.values()) * _term_cost(nest), loads, finish)


def _aligned(access: Access, tile: Schedule) -> bool:
    """Whether its vectors keep within cache lines."""
    return all(
        (tile.registers[index] if index == tile.vector else step) % tile.width == 0
        for index, step in access.offset.terms
    )


def _moves(access: Access, nest: Nest, schedule: Schedule, counts: Box) -> int:
    """A block of a tensor stays the same until a loop that it depends on takes a step."""
    moves = steps = 1
    for index in (*schedule.order, *nest.reduced):
        steps *= counts[index]
        if counts[index] > 1 and index in access.indices:
            moves = steps
    return max(moves, min(schedule.threads, steps))


@functools.lru_cache(4096)
def _line_count(nest: Nest, number: int, sizes: Sizes) -> int:
    access, block = (*nest.operands, nest.output)[number], dict(zip(nest.extents, sizes, strict=True))
    return math.prod(count for _, count in prefetch.lines(access, block))


@functools.lru_cache(4096)
def _copy_cycles(nest: Nest, number: int, sizes: Sizes, vector: str | None, width: int) -> float:
    access, block = (*nest.operands, nest.output)[number], dict(zip(nest.extents, sizes, strict=True))
    along = block[vector] if vector and access.offset[vector] else width
    vectors = _points(access, block) / along * ceil_div(along, width)
    if access.offset[vector] == 1:
        return vectors * COPY_CYCLES
    run = footprint(access, block)[1] // access.dtype.itemsize
    if run == 1 or 1 not in access.offset.coefficients.values():
        return vectors * GATHER_CYCLES_PER_LANE * width
    return vectors * TRANSPOSE_CYCLES * ceil_div(run, width) * width / run


def _cache_cycles(
    nest: Nest, schedule: Schedule, device: Device, copied: Sizes
) -> tuple[float, float, float]:
    """Moving data from the L2 cache, prefetching it from beyond, and waiting for what was not prefetched."""
    boxes = _boxes(nest, schedule)
    repeats, touched = _first_too_large(nest, boxes, device.l1_bytes, copied)
    from_l2 = 0.0
    for number, part in enumerate(touched):
        from_l2 += part.packed_bytes if number in copied else part.moved_bytes + part.runs * L2_RUN_BYTES
    l2_cycles = repeats * from_l2 / L2_BYTES_PER_CYCLE

    everything = sum([part.moved_bytes for part in _touched(nest, boxes[-1])])
    if everything <= device.l2_bytes * schedule.threads:
        return l2_cycles, 0.0, 0.0  # it is all still there from the last call
    repeats, touched = _first_too_large(nest, boxes, device.l2_bytes, ())
    slowness = FAR_FACTOR if everything > LAST_CACHE_BYTES else NEAR_FACTOR
    cycles_per_byte = slowness * repeats * device.units * device.clock_hz / device.memory_bytes_per_s
    ahead_bytes = late_bytes = 0.0
    for number, part in enumerate(touched):
        factor = WRITE_FACTOR if number == len(nest.operands) else 1
        if number in schedule.prefetched:
            ahead_bytes += factor * part.moved_bytes
        else:
            late_bytes += factor * (part.moved_bytes + part.runs * RUN_BYTES)
    return l2_cycles, ahead_bytes * cycles_per_byte, late_bytes * cycles_per_byte


def _boxes(nest: Nest, schedule: Schedule) -> tuple[Sizes, ...]:
    """The box of indices that has been covered as each loop ends, from the innermost outwards."""
    box = {i: schedule.tiles[i] if i in nest.reduced else schedule.registers.get(i, 1) for i in nest.extents}
    boxes = [tuple(box.values())]
    in_a_block, all_blocks = (schedule.order, schedule.tiles), (schedule.order + nest.reduced, nest.extents)
    for indices, sizes in (in_a_block, all_blocks):
        for index in reversed(indices):
            if box[index] < sizes[index]:
                box[index] = sizes[index]
                boxes.append(tuple(box.values()))
    return tuple(boxes)


@functools.lru_cache(4096)
def _first_too_large(
    nest: Nest, boxes: tuple[Sizes, ...], cache_bytes: int, copied: Sizes
) -> tuple[float, list[_Touched]]:
    """What comes into a cache: how many such boxes there are, and what each touches.

    If one turn of a loop fits, the next turn finds what they share. So in the first box that does not fit,
    each byte still comes in only once; but from one such box to the next, nothing is kept.
    """
    for box in boxes:
        touched = _touched(nest, box)
        held = [part.packed_bytes if n in copied else part.occupied_bytes for n, part in enumerate(touched)]
        if sum(held) > cache_bytes:
            break
    return nest.size(nest.extents) / math.prod(box), touched


@functools.lru_cache(4096)
def _touched(nest: Nest, sizes: Sizes) -> list[_Touched]:
    """For each operand, and then the output."""
    box, found = dict(zip(nest.extents, sizes, strict=True)), []
    for access in (*nest.operands, nest.output):
        runs, run_bytes, stride_bytes = footprint(access, box)
        # A run starts anywhere in a cache line that the steps between runs allow.
        alignment = math.gcd(run_bytes, stride_bytes, LINE_BYTES)
        run_bytes += LINE_BYTES - alignment
        # Runs that lie a power of two apart compete for the same few sets of the cache.
        occupied = runs * max(run_bytes, math.gcd(stride_bytes, PAGE_BYTES) if stride_bytes else 0)
        found.append(_Touched(runs * run_bytes, runs, occupied, _points(access, box) * access.dtype.itemsize))
    return found
