"""Depth from two cameras: a rank transform (Zabih and Woodfill, 1994), window matching, and semi-global
smoothing (Hirschmueller, 2008). Costs are small whole numbers, so any order of summing gives the same bits.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils.data import DataLoader

from mlsys_kit import binopt, monitor
from mlsys_kit import controlflow as cf
from mlsys_kit.hardware import cuda
from mlsys_kit.workloads.stereo_clip import SHIFTS, Clip

RADIUS = 5  # of the rank transform's window
WINDOW = 5  # the side of the window that is matched
STEP_PENALTY, JUMP_PENALTY = 200, 1500  # for a neighbour whose shift differs by 1, and by more
THREADS = 256
KERNEL = Path(__file__).with_name("rank_transform.cu")
MATCH = """
Columns[y, u, d] = sum(abs(Right[y + r, u] - Left[y + r, u + d]))
Costs[y, x, d] = sum(Columns[y, x + s, d])
"""

Stage = Callable[..., Tensor]
_op_numbers = itertools.count()


class Rank:
    """Each pixel becomes the number of darker ones around it, which a camera's exposure does not change."""

    def __init__(self, adaptive: bool) -> None:
        file = KERNEL if cuda.nvrtc_version() else KERNEL.with_suffix(".ptx")
        self.kernel = binopt.Kernel(file.read_text(encoding="utf-8"), "rank_transform", adaptive=adaptive)

    def __call__(self, image: Tensor, radius: int = RADIUS) -> Tensor:  # [height, width]
        ranks = torch.empty_like(image)
        self.kernel[math.ceil(image.numel() / THREADS), THREADS](image, ranks, *image.shape, radius)
        return ranks


def match(right: Tensor, left: Tensor) -> Tensor:
    """MATCH in torch: how unlike each window is to the one `d` pixels along. [height, width, shifts]"""
    differences = (right[..., None] - left.unfold(1, SHIFTS, 1)).abs_()
    return differences.unfold(0, WINDOW, 1).sum(-1).unfold(1, WINDOW, 1).sum(-1)


def relax(paths: Tensor, costs: Tensor, step: float = STEP_PENALTY, jump: float = JUMP_PENALTY) -> Tensor:
    """From the cheapest path that ends at each shift, to the same one pixel further on. [..., shifts]"""
    best = paths.amin(-1, keepdim=True)
    around = pad(paths, (1, 1), value=math.inf)
    stepped = torch.minimum(around[..., 2:], around[..., :-2]) + step
    return costs + torch.minimum(torch.minimum(paths, stepped), best + jump) - best


def sweep(costs: Tensor, step: float = STEP_PENALTY, jump: float = JUMP_PENALTY) -> Tensor:
    """Paths along the first dimension and back. Both directions share one loop, which halves the calls."""
    paths, rows = costs.new_zeros(()).expand(2, *costs.shape[1:]), []
    for pair in torch.stack([costs, costs.flip(0)], 1):
        paths = relax(paths, pair, step, jump)
        rows.append(paths)
    there, back = torch.stack(rows, 1)
    return there + back.flip(0)


def sweep_by_scan(costs: Tensor) -> Tensor:
    """`sweep`, with loops that a graph can hold."""

    def advance(paths: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
        paths = relax(paths, row)
        return paths, paths

    start = torch.zeros_like(costs[0])
    return cf.scan(advance, start, costs)[1] + cf.scan(advance, start, costs, reverse=True)[1]


def padded(right: Tensor, left: Tensor) -> tuple[Tensor, Tensor]:
    """So that every window, at every shift, lies inside its image."""
    half = WINDOW // 2
    return pad(right, (half, half, half, half)), pad(left, (half, half + SHIFTS - 1, half, half))


class Stereo(nn.Module):
    """For each pixel of the right image, how far along it lies in the left. Near things shift most."""

    def __init__(self, rank: Stage, match: Stage, sweep: Stage) -> None:
        super().__init__()
        self.rank, self.match, self.sweep = rank, match, sweep

    def forward(self, right: Tensor, left: Tensor) -> Tensor:
        with monitor.region("rank"):
            right, left = self.rank(right), self.rank(left)
        with monitor.region("match"):
            costs = self.match(*padded(right, left))
        with monitor.region("sweep"):
            down, across = self.sweep(costs), self.sweep(costs.transpose(0, 1))
        with monitor.region("choose"):
            return (down + across.transpose(0, 1)).argmin(-1)

    def sealed(self) -> "Stereo":
        """Each stage as one torch operator. A tracer would unroll the loops, and cannot see into a kernel."""
        return Stereo(
            _operator("rank(Tensor image)", self.rank, torch.empty_like),
            _operator("match(Tensor right, Tensor left)", self.match, match),
            _operator("sweep(Tensor costs)", self.sweep, lambda costs: costs.new_empty(costs.shape)),
        )


def _operator(signature: str, stage: Stage, shape_of: Stage) -> Stage:
    name, _, inputs = signature.partition("(")
    name = f"mlsys_kit_stereo_{next(_op_numbers)}::{name}"  # a second use of a name would replace the first
    operator = torch.library.custom_op(name, stage, mutates_args=(), schema=f"({inputs} -> Tensor")
    operator.register_fake(shape_of)
    return operator


@dataclass(frozen=True)
class ReadAhead:
    """A thread decodes the next frame while this one is worked on. Pillow releases the interpreter's lock."""

    clip: Clip

    def __iter__(self) -> Iterator[Tensor]:
        with ThreadPoolExecutor(1) as reader:
            coming = reader.submit(self.clip.__getitem__, 0)
            for frame in range(1, len(self.clip) + 1):
                with monitor.region("read"):
                    pair = coming.result()
                if frame < len(self.clip):
                    coming = reader.submit(self.clip.__getitem__, frame)
                yield pair


@dataclass(frozen=True)
class Program:
    """From a clip's PNG files to its shifts, [frames, height, width]."""

    clip: Clip
    frames: Iterable[Tensor]
    model: nn.Module
    device: str

    def __call__(self) -> Tensor:
        return torch.stack([self.model(*pair.to(self.device)) for pair in self.frames]).cpu()

    @property
    def example(self) -> tuple[Tensor, ...]:
        return tuple(self.clip[0].to(self.device))

    def with_stage(self, **stage: Stage) -> "Program":
        stages = {name: getattr(self.model, name) for name in ("rank", "match", "sweep")}
        return replace(self, model=Stereo(**stages | stage))


def as_first_written(clip: Clip, device: str) -> Program:
    return Program(
        clip, DataLoader(clip, batch_size=None), Stereo(Rank(adaptive=False), match, sweep), device
    )
