"""Enumerate a nest's schedules for a device, and put them in the model's order."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from mlsys_kit.hardware.descriptions import Device
from mlsys_kit.schedule import model
from mlsys_kit.schedule.cpu import space as cpu_space
from mlsys_kit.schedule.cpu import usage as cpu_usage
from mlsys_kit.schedule.gpu import space as gpu_space
from mlsys_kit.schedule.gpu import usage as gpu_usage
from mlsys_kit.schedule.gpu.roles import roles
from mlsys_kit.schedule.nest import Nest
from mlsys_kit.schedule.rewrites import split_reduction
from mlsys_kit.schedule.space import Schedule, Space
from mlsys_kit.schedule.space import check as check_rules

VARIED_PICKS = 16
HANDICAP = 0.3  # for repeating an earlier pick; it halves with each choice that differs


@functools.lru_cache(16)
def space(nest: Nest, device: Device) -> Space:
    target = gpu_space if device.is_gpu else cpu_space
    whole = Space([], {})
    for parts in target.splits(nest, device):
        (main, *_), _ = split_reduction(nest, parts)
        part = target.space(main, device)
        whole.schedules += [
            replace(schedule, split=parts) if parts > 1 else schedule for schedule in part.schedules
        ]
        whole.sizes = {
            constraint: whole.sizes.get(constraint, 0) + size for constraint, size in part.sizes.items()
        }
    return whole


def check(nest: Nest, schedule: Schedule, device: Device) -> Schedule:
    """The schedule, or a ValueError that names the rule it breaks."""
    longest = max((nest.extents[index] for index in nest.reduced), default=1)
    if schedule.split not in range(1, longest + 1):
        raise ValueError(f"split must be from 1 to {longest}, not {schedule.split!r}.")
    (main, *_), _ = split_reduction(nest, schedule.split)
    sides = {role: main.size(indices) for role, indices in roles(main).items()}
    check_rules(main, schedule, sides if device.is_gpu else main.extents, device.is_gpu)
    return schedule


def usage(nest: Nest, schedule: Schedule, device: Device) -> model.Usage:
    (main, *others), temporaries = split_reduction(nest, schedule.split)
    counted = (gpu_usage if device.is_gpu else cpu_usage).usage(main, schedule, device)
    if not others:
        return counted
    # The parts are read once more, by further launches.
    part_bytes = sum(layout.size_bytes for layout in temporaries.values())
    return replace(
        counted, launch_s=counted.launch_s * (1 + len(others)) + part_bytes / device.memory_bytes_per_s
    )


def score(nest: Nest, schedule: Schedule, device: Device) -> model.Score:
    return model.score(usage(nest, schedule, device), device)


def ranked(nest: Nest, device: Device) -> list[Schedule]:
    schedules = space(nest, device).schedules
    predicted_s = [score(nest, schedule, device).predicted_s for schedule in schedules]
    return [schedules[number] for number in picking_order(schedules, predicted_s)]


def picking_order(schedules: Sequence[Schedule], predicted_s: Sequence[float]) -> list[int]:
    """The fastest first, but varied: near-copies of an earlier pick would share the model's error."""
    order = sorted(range(len(schedules)), key=predicted_s.__getitem__)
    close = {
        n: set(schedules[n].choices().items()) for n in order if predicted_s[n] < 1.3 * predicted_s[order[0]]
    }
    handicaps, picks = dict.fromkeys(close, 1.0), dict[int, float]()
    while handicaps and len(picks) < VARIED_PICKS:
        pick = min(handicaps, key=lambda number: predicted_s[number] * handicaps[number])
        picks[pick] = handicaps.pop(pick)
        for number in handicaps:
            handicaps[number] += HANDICAP * 0.5 ** len(close[number] - close[pick])
    return [*picks, *(number for number in order if number not in picks)]
