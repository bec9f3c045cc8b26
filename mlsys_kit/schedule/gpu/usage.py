"""What a schedule asks of a multiprocessor. It describes any tiled kernel, not only ours."""

import math

from mlsys_kit.hardware.descriptions import Device
from mlsys_kit.schedule.expressions import Access
from mlsys_kit.schedule.gpu.roles import GROUP_ROWS, Roles, roles
from mlsys_kit.schedule.model import Usage
from mlsys_kit.schedule.nest import Box, Nest, footprint
from mlsys_kit.schedule.space import Schedule, ceil_div

# From the CUDA programming guide.
WARP_THREADS, SECTOR_BYTES = 32, 32
MAX_BLOCKS, MAX_REGISTERS = 16, 255  # resident on a multiprocessor; of a thread
SCHEDULERS = 4  # each issues one instruction of one warp in a cycle
SHARED_BYTES_PER_CYCLE = 128  # the L1 cache is the same memory
# Round estimates.
L2_BYTES_PER_CYCLE = 32
LOAD_LATENCY_CYCLES, ARITHMETIC_LATENCY_CYCLES = 400, 4
LOADS_IN_FLIGHT = 4  # of a thread that loads as it goes
SPARE_REGISTERS = 24  # for addresses and counters
BLOCK_INSTRUCTIONS, STEP_INSTRUCTIONS = 50, 10  # likewise, for each warp
LAUNCH_S = 4e-6
OVERLAP = 2.5


def shared_bytes(nest: Nest, schedule: Schedule, groups: Roles | None = None) -> int:
    box = _box(nest, schedule.tiles, groups or roles(nest))
    if groups:
        return sum(_bytes(nest.operands[number], box) for number in schedule.packed) * schedule.stages
    # Triton stages whole tiles, padding and repeats included.
    rows, columns, depth = (schedule.tiles[role] for role in ("rows", "columns", "depth"))
    itemsize = nest.operands[0].dtype.itemsize if schedule.packed else 0
    return (rows + columns) * depth * itemsize * schedule.stages


def resident_blocks(nest: Nest, schedule: Schedule, device: Device, groups: Roles | None = None) -> int:
    """Occupancy: how many blocks a multiprocessor has the warps, registers and shared memory for."""
    registers = min(_registers(nest, schedule), MAX_REGISTERS)
    return max(
        min(
            MAX_BLOCKS,
            device.warps // schedule.warps,
            device.registers // (registers * WARP_THREADS * schedule.warps),
            device.l1_bytes // max(shared_bytes(nest, schedule, groups), 1),
        ),
        1,
    )


def usage(nest: Nest, schedule: Schedule, device: Device, groups: Roles | None = None) -> Usage:
    """`groups` gives the indices behind each key of the tiles, for a kernel that is not ours."""
    sides = groups or roles(nest)
    counts = {role: ceil_div(nest.size(indices), schedule.tiles[role]) for role, indices in sides.items()}
    steps = counts.pop("depth")
    blocks, depth = math.prod(counts.values()), schedule.tiles["depth"]
    threads, (per_point, per_result) = WARP_THREADS * schedule.warps, nest.costs
    results = math.prod(size for role, size in schedule.registers.items() if role != "depth")
    thread_depth = schedule.registers.get("depth", depth)

    itemsize = nest.operands[0].dtype.itemsize if nest.operands else 4
    tensor_cores = itemsize == 2 and bool(schedule.packed) and device.tensor_lanes > 0
    lanes = device.tensor_lanes if tensor_cores else device.float64_lanes if itemsize == 8 else device.lanes
    issued = (
        blocks * threads * results * (steps * thread_depth * per_point / lanes + per_result / device.lanes)
    )

    # One step of one block: from the L2 cache to the multiprocessor, and from there to each thread.
    box = _box(nest, schedule.tiles, sides)
    mine = _box(nest, {**schedule.registers, "depth": thread_depth}, sides)
    if tensor_cores:  # a warp loads as one, so its threads share their fragments
        wide = {role: size * (4 if role == "rows" else 8) for role, size in schedule.registers.items()}
        mine = _box(nest, {**wide, "batch": 1, "depth": depth}, sides)
    fetched = sum(_sector_bytes(operand, box) for operand in nest.operands)
    loads = staging = 0.0
    for number, operand in enumerate(nest.operands):
        elements = _bytes(operand, mine) / itemsize / (WARP_THREADS if tensor_cores else 1)
        staged = number in schedule.packed
        run = footprint(operand, mine)[1] // itemsize
        width = schedule.width if staged else min(schedule.width, run)
        # A wide load takes longer, and one that goes through the L1 cache's tags takes about twice as long.
        loads += elements / width * math.sqrt(width * itemsize / 4) * (1 if staged else 2)
        staging += 2 * _bytes(operand, box) / SHARED_BYTES_PER_CYCLE * staged
    load_cycles = blocks * steps * loads * schedule.warps
    setup = blocks * schedule.warps * (BLOCK_INSTRUCTIONS + steps * STEP_INSTRUCTIONS) / SCHEDULERS
    if (
        schedule.packed and schedule.stages == 1
    ):  # with no pipeline, a block stands at a barrier while it loads
        setup += blocks * steps * (staging + fetched / L2_BYTES_PER_CYCLE)
    else:
        load_cycles += blocks * steps * staging
    spilled = max(_registers(nest, schedule) - MAX_REGISTERS, 0)
    load_cycles += blocks * steps * thread_depth * schedule.warps * 2 * spilled

    resident = min(resident_blocks(nest, schedule, device, groups), ceil_div(blocks, device.units))
    stored = blocks * _sector_bytes(nest.output, box)
    memory_bytes = _memory_bytes(nest, schedule, sides, device, resident * device.units) + stored
    traffic = (
        load_cycles,
        (blocks * steps * fetched + stored) / L2_BYTES_PER_CYCLE,
        memory_bytes / (device.memory_bytes_per_s / device.units / device.clock_hz),
    )

    # While one block waits for its loads the other resident ones work, and so do its own earlier stages.
    busy = max(issued, *traffic)
    ahead = max(schedule.stages - 1, 1) if schedule.packed else 1
    unstaged = len(schedule.packed) < len(nest.operands) and "depth" not in schedule.registers
    waits = ceil_div(depth, LOADS_IN_FLIGHT) if unstaged else 1 / ahead  # in one step
    waiting = blocks * (steps * waits + 1) * LOAD_LATENCY_CYCLES / resident
    needed = SCHEDULERS * ARITHMETIC_LATENCY_CYCLES
    starved = max(needed / (resident * schedule.warps * min(results, ARITHMETIC_LATENCY_CYCLES)) - 1, 0.0)
    return Usage(
        useful_cycles=nest.size(nest.extents) * per_point / lanes
        + nest.size(nest.parallel) * per_result / device.lanes,
        issued_cycles=issued,
        traffic_cycles=traffic,
        setup_cycles=setup,
        stall_cycles=math.hypot(busy, waiting) - busy + issued * starved,
        blocks=blocks,
        units=device.units,
        launch_s=LAUNCH_S,
        overlap=OVERLAP,
    )


def _box(nest: Nest, sizes: Box, groups: Roles) -> dict[str, int]:
    """A side's length, spread over the indices that are laid end to end along it."""
    box = {}
    for role, indices in groups.items():
        left = sizes.get(role, 1)
        for index in reversed(indices):
            box[index] = min(left, nest.extents[index])
            left = ceil_div(left, nest.extents[index])
    return box


def _bytes(access: Access, box: Box) -> int:
    runs, run_bytes, _ = footprint(access, box)
    return runs * run_bytes


def _sector_bytes(access: Access, box: Box) -> int:
    """Memory moves in sectors, so loads that are not coalesced move more than they use."""
    runs, run_bytes, _ = footprint(access, box)
    return runs * ceil_div(run_bytes, SECTOR_BYTES) * SECTOR_BYTES


def _registers(nest: Nest, schedule: Schedule) -> int:
    sides = schedule.registers.values()
    return (math.prod(sides) + sum(sides)) * nest.compute_dtype.itemsize // 4 + SPARE_REGISTERS


def _memory_bytes(nest: Nest, schedule: Schedule, groups: Roles, device: Device, in_flight: int) -> float:
    """Blocks that run together share what they read through the L2 cache."""
    once = sum(_sector_bytes(operand, nest.extents) for operand in nest.operands)
    if once <= device.l2_bytes:
        return once
    wave, waves = {"depth": nest.size(groups["depth"])}, 1.0
    for role in ("rows", "columns", "batch"):
        count = ceil_div(nest.size(groups[role]), schedule.tiles[role])
        taken = max(min(count, GROUP_ROWS if role == "rows" else in_flight, in_flight), 1)
        wave[role], waves, in_flight = taken * schedule.tiles[role], waves * count / taken, in_flight // taken
    return waves * sum(_sector_bytes(operand, _box(nest, wave, groups)) for operand in nest.operands)
