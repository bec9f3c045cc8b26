"""The paper's model: a schedule's speed is the peak, times its locality, load balance and parallelism.

`cpu.usage` and `gpu.usage` count what a schedule asks of a device. The three terms come from those counts
in the same way for both.
"""

from dataclasses import dataclass

from mlsys_kit.hardware.descriptions import Device
from mlsys_kit.schedule.space import ceil_div


@dataclass(frozen=True)
class Usage:
    """Cycles are those of one unit doing all the blocks."""

    useful_cycles: float  # arithmetic that the result needs, at the peak rate
    issued_cycles: float  # the same with what is wasted in ragged tiles
    traffic_cycles: tuple[float, ...]  # moving data, at each level of memory, while arithmetic goes on
    setup_cycles: float  # moving data, while it does not: packing, and starting and storing tiles
    stall_cycles: float  # waiting for results, with too little independent work to fill the time
    blocks: int
    units: int  # that the blocks are offered to
    launch_s: float
    overlap: float  # work that overlaps takes a little longer than its slowest part: this norm of the parts


@dataclass(frozen=True)
class Score:
    """Each term is a share of the peak, from 0 to 1."""

    locality: float  # the time spent on arithmetic rather than on moving data
    balance: float  # the arithmetic that is useful, after ragged tiles and a last wave that is not full
    parallelism: float  # the device that has work, with enough in flight to hide latency
    predicted_s: float


def score(usage: Usage, device: Device) -> Score:
    parts = [cycles**usage.overlap for cycles in (usage.issued_cycles, *usage.traffic_cycles)]
    busy_cycles = sum(parts) ** (1 / usage.overlap) + usage.setup_cycles
    locality = usage.issued_cycles / busy_cycles

    active = min(usage.blocks, usage.units)
    waves = ceil_div(usage.blocks, active)
    balance = usage.useful_cycles / usage.issued_cycles * usage.blocks / (waves * active)

    parallelism = active / device.units * busy_cycles / (busy_cycles + usage.stall_cycles)

    peak_s = usage.useful_cycles / (device.units * device.clock_hz)
    return Score(locality, balance, parallelism, peak_s / (locality * balance * parallelism) + usage.launch_s)
