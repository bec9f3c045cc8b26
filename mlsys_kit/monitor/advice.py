"""Five faults, what fixing each could save, and where it is. The sweep has already added up their costs.

Each saving assumes that only its own fault is fixed. Faults can hide the same time, so savings do not add.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING

import pandas as pd

from mlsys_kit.monitor.sweep import TINY_KERNEL_NS

if TYPE_CHECKING:
    from mlsys_kit.monitor.log import RankLog
    from mlsys_kit.monitor.profile import Profile
    from mlsys_kit.monitor.table import Row

# Smaller savings are within the noise of a run.
LEAST_SHARE = 0.05
LEAST_SAVING_S = 1e-3

FIXES = {
    "missed overlap": "The host waits for the GPU, and then the GPU waits for the host. Read results such as "
    ".item() later or less often, or copy them with non_blocking=True.",
    "pageable copies": "Copies to or from pageable memory keep the GPU from computing. Pin the memory, and "
    "copy on a second stream with non_blocking=True.",
    "tiny kernels": "Runs of kernels that each take less time than their launch. Fuse them with "
    "torch.compile, batch them, or replay them as a CUDA graph.",
    "slow input": "The program waits for its DataLoader. Prepare the data ahead of time, or add workers. "
    "Starting them takes back some of the saving at each epoch, unless persistent_workers=True.",
    "straggler": "The other ranks wait for this one. Spread the work evenly.",
}
_SUSPECTS: dict[str, Callable[[Row], bool]] = {
    "missed overlap": lambda row: row.kind in ("sync", "idle"),
    "pageable copies": lambda row: row.kind == "copy" and "Pageable" in row.name,
    "tiny kernels": lambda row: row.kind == "kernel" and row.total_ns < row.count * TINY_KERNEL_NS,
    "slow input": lambda row: row.kind == "input",
}


def advise(profile: Profile) -> pd.DataFrame:
    ranks, found = profile.ranks, []
    wall_s = ranks.wall_s.max()
    for fault, fix in FIXES.items():
        if fault == "straggler":
            if len({log.ending for log in profile.logs}) > 1:
                continue  # a rank that died has waited least, but only because its log is shorter
            # The rank that waits least is the one waited for. With even work, all would wait as little.
            rank, saving_s = ranks.comm_wait_s.idxmin(), ranks.comm_wait_s.mean() - ranks.comm_wait_s.min()
        else:
            costs_s = ranks[f"{fault.replace(' ', '_')}_s"]
            rank, saving_s = costs_s.idxmax(), costs_s.max()
        if saving_s >= max(LEAST_SHARE * wall_s, LEAST_SAVING_S):
            found.append((fault, saving_s, saving_s / wall_s, rank, *_place(fault, profile.logs, rank), fix))
    found.sort(key=lambda finding: -finding[1])
    return pd.DataFrame(found, columns=["fault", "saving_s", "wall_share", "rank", "region", "site", "fix"])


def _place(fault: str, logs: list[RankLog], rank: int) -> tuple[str, str]:
    """The region and the site most to blame. For want of a line or an op, the site is the region's line."""
    (own,) = (log.table for log in logs if log.rank == rank)
    blame: dict[tuple[str, str], float] = defaultdict(float)
    if fault == "straggler":
        # How much longer than the mean this rank spends in each region, less inner regions and communication.
        for log in logs:
            weight = (log.rank == rank) - 1 / len(logs)
            for row in log.table:
                if row.kind in ("region", "comm", "send"):
                    blame[row.region, ""] -= weight * row.total_ns
                if row.kind == "region":
                    blame[_path(row), ""] += weight * row.total_ns
    else:
        for row in filter(_SUSPECTS[fault], own):
            blame[row.region, row.site] += row.count if fault == "tiny kernels" else row.total_ns
    region, site = max(blame, key=blame.__getitem__, default=("", ""))
    lines = (row.site for row in own if row.kind == "region" and _path(row) == region)
    return region, site or next(lines, "")


def _path(region: Row) -> str:
    return f"{region.region}/{region.name}" if region.region else region.name
