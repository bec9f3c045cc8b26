"""A schedule as plain data, and a space of schedules with the constraints that cut it down."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from mlsys_kit.schedule.nest import Nest


@dataclass(frozen=True)
class Schedule:
    """How to run one nest. The output is cut into blocks, which cores or multiprocessors take in waves."""

    tiles: dict[str, int]  # a block's size along each index; along a reduced one, how much it takes at a time
    registers: dict[str, int] = field(default_factory=dict)  # how much of that a thread holds at once
    order: tuple[str, ...] = ()  # the parallel loops, outermost first
    packed: tuple[int, ...] = ()  # which of the nest's operands a block first copies to fast memory
    prefetched: tuple[int, ...] = ()  # CPU: which it asks for a block ahead; the output is numbered last
    split: int = 1  # the parts that the reduction is cut into, to run in parallel
    width: int = 1  # the elements in a vector
    vector: str | None = None  # CPU: the index along which vectors lie
    threads: int = 1  # CPU: the cores that share the blocks
    warps: int = 0  # GPU: in a block
    stages: int = 0  # GPU: how many steps of the reduction have their loads in flight

    def choices(self) -> dict[str, object]:
        """Every decision, with the sizes of the tiles taken one by one."""
        each = {**vars(self)}
        for box in ("tiles", "registers"):
            each |= {f"{box} {index}": size for index, size in each.pop(box).items()}
        return each

    def __str__(self) -> str:
        def sizes(box: dict[str, int]) -> str:
            return " ".join(f"{index}={size}" for index, size in box.items() if size > 1) or "1"

        parts = [f"block {sizes(self.tiles)}"]
        if self.warps:
            parts += [f"{self.warps} warps", f"{self.stages} stages"]
        else:
            parts += [f"registers {sizes(self.registers)}", f"{self.width} lanes along {self.vector}"]
            parts += [f"order {' '.join(self.order)}"] * (len(self.order) > 1)
            parts += [f"packs {' '.join(map(str, self.packed))}"] * bool(self.packed)
            parts += [f"prefetches {' '.join(map(str, self.prefetched))}"] * bool(self.prefetched)
            parts += ["one thread"] * (self.threads == 1)
        return "; ".join(parts + [f"split {self.split}"] * (self.split > 1))


def check(nest: Nest, schedule: Schedule, sides: dict[str, int], is_gpu: bool) -> None:
    """Generated code trusts its schedule, so one from outside the space is refused here.

    `sides` gives the extent of each thing that a block has a size along.
    """
    tiles, registers, tensors = schedule.tiles, schedule.registers, (*nest.operands, nest.output)

    def whole(sizes: Iterable[object]) -> bool:
        return all(isinstance(size, int) and size >= 1 for size in sizes)

    def require(holds: bool, rule: str) -> None:
        if not holds:
            raise ValueError(f"In a schedule for {nest.output.tensor}, {rule}. This is {schedule!r}.")

    counts = [*tiles.values(), *registers.values(), schedule.width, schedule.threads, schedule.split]
    require(whole(counts), "sizes and counts are whole numbers from 1")
    require(set(tiles) == set(sides), f"tiles has a size for each of {', '.join(sides)}")
    if is_gpu:
        powers = [*tiles.values(), schedule.warps]
        require(all(size.bit_count() == 1 for size in powers), "tiles and warps are powers of two")
        require(all(tiles[s] == 1 for s in sides if sides[s] == 1), "a side with no index has size 1")
        require(schedule.stages >= 1, "there is at least one stage")
        return
    require(all(tiles[i] <= sides[i] for i in sides), f"a block is no larger than the nest, {sides}")
    require(all(n <= tiles.get(i, 0) for i, n in registers.items()), "a register tile lies inside its block")
    require(sorted(schedule.order) == sorted(nest.parallel), f"order has each of {nest.parallel} once")
    require(schedule.vector in registers or not sides, "vector is an index of the register tile")
    require(schedule.width.bit_count() == 1, "width is a power of two")
    for index in nest.reduced:
        step = registers.get(index, 1)
        require(step == 1 or index == schedule.vector, "registers span a reduced index only as vectors")
        require(tiles[index] % step == 0 or tiles[index] == sides[index], f"{index} has whole vectors")
    plain = {number for number, access in enumerate(tensors) if not access.lookups and not access.bounds}
    require(set(schedule.prefetched) <= plain, f"only tensors {sorted(plain)} can be prefetched")
    plain.discard(len(nest.operands))
    require(set(schedule.packed) <= plain, f"only operands {sorted(plain)} can be packed")


@dataclass
class Space:
    """The schedules that are left, and how many there were after each constraint."""

    schedules: list[Schedule]
    sizes: dict[str, float]

    def narrow(
        self, constraint: str, left: Iterable[Schedule], each: Callable[[Schedule], float] | None = None
    ) -> None:
        """While some choices are still open, a schedule stands for `each(schedule)` of them."""
        self.schedules = list(left)
        self.sizes[constraint] = sum(map(each, self.schedules)) if each else len(self.schedules)

    def require(self, constraint: str, holds: Callable[[Schedule], bool]) -> None:
        """Constraints are rules of thumb, so one that would leave nothing is waived."""
        self.narrow(
            constraint, [schedule for schedule in self.schedules if holds(schedule)] or self.schedules
        )


def unconstrained(nest: Nest) -> Space:
    """Any block and any register tile inside it along every index, in any order of the loops."""
    tilings = math.prod(extent * (extent + 1) / 2 for extent in nest.extents.values())
    return Space([], {"none": tilings * math.factorial(len(nest.extents))})


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def even(extent: int, most: int) -> int:
    """The smallest tile that covers `extent` in as few tiles as `most` does: 13 for 26 and 14."""
    return ceil_div(extent, ceil_div(extent, most))


def fill(nest: Nest, indices: Iterable[str], size: int) -> dict[str, int]:
    """A box of about `size` points, which takes the whole of the last indices before any of the earlier."""
    box = {}
    for index in reversed(list(indices)):
        extent = nest.extents[index]
        box[index] = even(extent, max(size, 1))
        size //= extent
    return box
