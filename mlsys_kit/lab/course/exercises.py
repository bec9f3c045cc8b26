"""The capstone's exercises: what to work out, or to have in hand, before each change to a program."""

import functools
import random
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

from mlsys_kit import controlflow as cf
from mlsys_kit.lab.exercise import Exercise
from mlsys_kit.lab.schedule.exercises import evaluated
from mlsys_kit.workloads import stereo


def _whole_numbers(rng: random.Random, *shape: int, below: int = 9) -> Tensor:
    return torch.randint(below, shape, generator=torch.Generator().manual_seed(rng.getrandbits(32))).float()


def _times_and_gains(rng: random.Random) -> tuple[dict[str, int], dict[str, int]]:
    times = {stage: rng.randint(1, 30) for stage in ("read", "rank", "match", "sweep")}
    return times, {stage: rng.choice([2, 4, 10]) for stage in rng.sample(list(times), 2)}


def _speedup(times: Mapping[str, float], gains: Mapping[str, float]) -> float:
    return sum(times.values()) / sum(time / gains.get(stage, 1) for stage, time in times.items())


overall_speedup = Exercise(
    inputs=_times_and_gains,
    expected=_speedup,
    hints=[
        "Times add up, and speed-ups do not. Work out the new time of each stage first.",
        "`gains.get(stage, 1)` leaves a stage without a gain as it was.",
    ],
    mistakes={
        "The stages that you did not speed up still take their time.": lambda times, gains: (
            sum(times.values()) / sum(times[stage] / gain for stage, gain in gains.items())
        ),
        "That is a weighted mean of speed-ups. Add the new times instead.": lambda times, gains: (
            sum(time * gains.get(stage, 1) for stage, time in times.items()) / sum(times.values())
        ),
    },
)

clip_time = Exercise(
    inputs=lambda rng: (rng.randint(1, 20), rng.randint(1, 20), rng.randint(1, 8)),
    expected=lambda read, work, frames: read + (frames - 1) * max(read, work) + work,
    hints=[
        "Nothing overlaps the first read, or the last frame's work.",
        "In between, each frame waits for the slower of the two.",
    ],
    mistakes={
        "The first read and the last frame's work overlap nothing.": lambda read, work, frames: (
            frames * max(read, work)
        ),
        "When reading is the slower, the work waits for it.": lambda read, work, frames: read + frames * work,
    },
)


def _cheapest_paths(costs: Tensor, jump: int) -> Tensor:
    """By trying every earlier shift, and so unlike the answer."""
    paths, rows, change = torch.zeros_like(costs[0]), [], jump * (1 - torch.eye(costs.shape[-1]))
    for row in costs:
        paths = row + (paths[..., None] + change).amin(-2)
        rows.append(paths)
    return torch.stack(rows)


def _scanned(answer: Callable[..., Tensor], costs: Tensor, jump: int) -> Tensor:
    return cf.scan(lambda paths, row: (answer(paths, row, jump),) * 2, torch.zeros_like(costs[0]), costs)[1]


next_paths = Exercise(
    inputs=lambda rng: (_whole_numbers(rng, 3, 2, 3), rng.randint(1, 4)),
    expected=_cheapest_paths,
    run=_scanned,
    hints=[
        "A path either keeps its shift for nothing, or jumps from the cheapest shift of its own line.",
        "`paths.amin(-1, keepdim=True)` and `torch.minimum` need no `if`.",
    ],
    mistakes={
        "That takes the cheapest of all lines. Each line has its own.": lambda paths, row, jump: (
            row + torch.minimum(paths, paths.min() + jump)
        ),
        "A path that keeps its shift pays no penalty.": lambda paths, row, jump: (
            row + paths.amin(-1, keepdim=True) + jump
        ),
    },
)


row_costs = Exercise(
    inputs=lambda rng: (_whole_numbers(rng, 5), _whole_numbers(rng, 7)),
    expected=lambda right, left: torch.cdist(right.unfold(0, 3, 1), left.unfold(0, 3, 1), 1).gather(
        1, torch.arange(3)[:, None] + torch.arange(3)
    ),
    run=lambda answer, right, left: evaluated(answer(), {"r": 3}, Right=right, Left=left),
    hints=[
        "Start with `Costs[x, d] = sum(...)`. An index that is not on the left, here r, is summed over.",
        "The window reads `Right[x + r]`, and the left image d further along.",
    ],
    mistakes={
        "Without abs, differences of opposite sign cancel.": lambda: (
            "Costs[x, d] = sum(Right[x + r] - Left[x + r + d])"
        ),
        "The result is indexed by x first, and then by d.": lambda: (
            "Costs[d, x] = sum(abs(Right[x + r] - Left[x + r + d]))"
        ),
    },
    trials=5,
)


@functools.cache
def _rank() -> stereo.Rank:
    return stereo.Rank(adaptive=False)


def _counted(image: Tensor, radius: int, mode: str, counts: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    side, around = 2 * radius + 1, pad(image[None], [radius] * 4, mode)[0]
    return counts(around.unfold(0, side, 1).unfold(1, side, 1), image[..., None, None]).sum((2, 3))


darker_pixels = Exercise(
    inputs=lambda rng: (_whole_numbers(rng, 3, 4, below=5), rng.randint(1, 2)),
    expected=lambda image, radius: _rank()(image, radius),
    hints=[
        '`torch.nn.functional.pad(image[None], [radius] * 4, "replicate")[0]` repeats the edge.',
        "`.unfold(0, side, 1).unfold(1, side, 1)` gives each pixel its window. Compare, and sum.",
    ],
    mistakes={
        "Past the border the edge repeats; you pad with zeros.": functools.partial(
            _counted, mode="constant", counts=torch.lt
        ),
        "An equal pixel, such as the centre itself, is not darker.": functools.partial(
            _counted, mode="replicate", counts=torch.le
        ),
    },
    trials=10,
)
