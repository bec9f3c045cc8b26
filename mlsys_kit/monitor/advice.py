"""Five faults, what fixing each could save, and where it is. The sweep has already added up their costs.

Each saving assumes that only its own fault is fixed. Two faults can hide the same time, so savings do not add.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import pandas as pd

from mlsys_kit.monitor.sweep import TINY_KERNEL_NS

if TYPE_CHECKING:
    from mlsys_kit.monitor.profile import Profile

# Smaller savings are within the noise of a run.
LEAST_SHARE = 0.05
LEAST_SAVING_S = 1e-3

FIXES = {
    "missed overlap": "The host waits for the GPU, and then the GPU waits for the host. Read results such as "
    ".item() later or less often, or copy them with non_blocking=True.",
    "pageable copies": "Copies to or from pageable memory keep the GPU from computing. Pin the memory, and copy "
    "on a second stream with non_blocking=True.",
    "tiny kernels": "Runs of kernels that each take less time than their launch. Fuse them with torch.compile, "
    "batch them, or replay them as a CUDA graph.",
    "slow input": "The program waits for its DataLoader. Add workers, or prepare the data ahead of time.",
    "straggler": "The other ranks wait for this one. Spread the work evenly.",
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
            found.append((fault, saving_s, saving_s / wall_s, rank, *_place(fault, profile.calls, rank), fix))
    advice = pd.DataFrame(found, columns=["fault", "saving_s", "wall_share", "rank", "region", "site", "fix"])
    return advice.sort_values("saving_s", ascending=False, ignore_index=True)


def _place(fault: str, calls: pd.DataFrame, rank: int) -> tuple[str, str]:
    """The region and the site that are most to blame. For want of a line or an op, the site is the region's line."""
    own = calls[calls["rank"] == rank]
    if fault == "straggler":
        blame = _excess_s(calls, rank)
    else:
        suspects = {
            "missed overlap": own.kind.isin(["sync", "idle"]),
            "pageable copies": (own.kind == "copy") & own.name.str.contains("Pageable"),
            "tiny kernels": (own.kind == "kernel") & (own.total_s < own["count"] * TINY_KERNEL_NS / 1e9),
            "slow input": own.kind == "input",
        }[fault]
        blame = (
            own[suspects].groupby(["region", "site"])["count" if fault == "tiny kernels" else "total_s"].sum()
        )
    if blame.empty:
        return "", ""
    region, site = blame.idxmax()
    lines = own.site[(own.kind == "region") & (_paths(own) == region)]
    return region, site or next(iter(lines), "")


def _excess_s(calls: pd.DataFrame, rank: int) -> pd.Series:
    """How much longer than the mean rank `rank` spends in each region, less inner regions and communication."""
    regions, inner = calls[calls.kind == "region"], calls[calls.kind.isin(["region", "comm", "send"])]
    parts = pd.concat([regions.assign(region=_paths(regions)), inner.assign(total_s=-inner.total_s)])
    own_s = parts.assign(site="").groupby(["region", "site", "rank"]).total_s.sum().unstack(fill_value=0.0)
    return own_s.get(rank, 0.0) - own_s.mean(axis=1)


def _paths(regions: pd.DataFrame) -> pd.Series:
    return (regions.region + "/" + regions.name).where(regions.region != "", regions.name)
