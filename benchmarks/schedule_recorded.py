"""The model against real GPU timings: each configuration of two hand-written kernels, as a Schedule."""

import functools
import math
from typing import Any

import pandas as pd
import torch

from benchmarks.schedule_shapes import REFERENCE
from mlsys_kit import schedule
from mlsys_kit.experiments.schedule import pick_quality
from mlsys_kit.hardware.descriptions import GPUS
from mlsys_kit.schedule import Schedule, lowering, model, ranking
from mlsys_kit.schedule.expressions import Access, Affine, Reduce
from mlsys_kit.schedule.gpu.roles import Roles, roles
from mlsys_kit.schedule.gpu.usage import usage
from mlsys_kit.schedule.nest import Nest
from mlsys_kit.schedule.space import ceil_div


@functools.cache
def _product_nest() -> Nest:
    square = torch.empty(4096, 4096, device="meta")
    return lowering.problem(schedule.einsum("km,kn->nm"), square, square, device="RTX 3090").nests[0]


def _product(row: Any) -> tuple[Nest, Roles, Schedule]:
    nest = _product_nest()
    tiles = {"batch": 1, "rows": row.NWG, "columns": row.MWG, "depth": row.KWG}
    registers = {"rows": row.NWG // row.NDIMC, "columns": row.MWG // row.MDIMC}
    packed, width, warps = (
        (0,) * row.SA + (1,) * row.SB,
        min(row.VWM, row.VWN, 4),
        row.MDIMC * row.NDIMC // 32,
    )
    return nest, roles(nest), Schedule(tiles, registers, packed=packed, width=width, warps=warps, stages=1)


def _convolution(row: Any) -> tuple[Nest, Roles, Schedule]:
    """A thread's outputs lie a block's width apart. The filter is in constant memory, and costs no loads."""
    sides = {"y": (row.block_size_y, row.tile_size_y), "x": (row.block_size_x, row.tile_size_x)}
    extents, groups, offsets = {"r": 15, "s": 15}, {}, {}
    for (axis, (threads, each)), unit in zip(sides.items(), (4096, 1), strict=True):
        groups[axis] = (f"{axis} block", f"{axis} thread", f"{axis} output")
        extents |= zip(groups[axis], (ceil_div(4096, threads * each), threads, each), strict=True)
        offsets |= zip(groups[axis], (unit * threads * each, unit, unit * threads), strict=True)
    image = Access("I", torch.float32, Affine.of({**offsets, "r": 4096, "s": 1}))
    nest = Nest(extents, Access("O", torch.float32, Affine.of(offsets)), Reduce("sum", ("r", "s"), image))
    tiles = {"batch": 1, "rows": math.prod(sides["y"]), "columns": math.prod(sides["x"]), "depth": 225}
    registers = {"rows": row.tile_size_y, "columns": row.tile_size_x}
    warps = ceil_div(row.block_size_x * row.block_size_y, 32)
    chosen = Schedule(tiles, registers, packed=(0,) * row.use_shmem, warps=warps, stages=1)
    return nest, {"batch": (), "rows": groups["y"], "columns": groups["x"], "depth": ("r", "s")}, chosen


def recorded(seeds: int = 20) -> pd.DataFrame:
    """Some settings mean nothing to the model. Rows are shuffled, so that those ties fall by chance."""
    rows = []
    for name, card, restate in [("gemm_3090", "RTX 3090", _product), ("conv_A100", "A100", _convolution)]:
        table = pd.read_csv(REFERENCE / "tuning" / f"{name}.csv.gz")
        restated = [restate(row) for row in table.itertuples()]
        table["schedule"] = [chosen for _, _, chosen in restated]
        usages = (usage(nest, chosen, GPUS[card], groups) for nest, groups, chosen in restated)
        table["predicted_s"] = [model.score(each, GPUS[card]).predicted_s for each in usages]
        for seed in range(seeds):
            shuffled = table.sample(frac=1, random_state=seed)
            order = ranking.picking_order(shuffled["schedule"].tolist(), shuffled["predicted_s"].tolist())
            correlation = table["predicted_s"].rank().corr(table["time_ms"].rank())
            rows.append(
                {
                    "kernel": name,
                    **pick_quality(shuffled["time_ms"].iloc[order]),
                    "rank correlation": correlation,
                }
            )
    return pd.DataFrame(rows).groupby("kernel", sort=False).mean()
