"""A profile as files for other programs: an HTML page, CSV, and a trace for Perfetto."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import TYPE_CHECKING

import jinja2
import numpy as np
import pandas as pd

from mlsys_kit.hardware.files import write_atomically
from mlsys_kit.monitor import banner
from mlsys_kit.monitor.events import NONE
from mlsys_kit.monitor.log import TIMELINE_FORMAT, write_json

if TYPE_CHECKING:
    from mlsys_kit.monitor.profile import Profile

PAGE_ROWS = 100
PAGE_RANKS = 64  # past this, the page shows neighbouring ranks together


def write_text(path: Path, text: str) -> None:
    write_atomically(path, text.encode())


def csv(table: pd.DataFrame) -> str:
    """A leading quote keeps a spreadsheet from running a name as a formula."""
    return table.replace(r"^([=+\-@\t\r])", r"'\1", regex=True).to_csv(index=False)


def write_perfetto(path: Path, timeline: pd.DataFrame) -> None:
    """Chrome's trace format: a process for each rank, and a track for each thread and stream."""
    tracks: dict[tuple[int, str], int] = {}
    records = []
    for event in timeline.itertuples():
        track = (
            f"thread {event.thread}" if event.stream == NONE else f"GPU {event.device} stream {event.stream}"
        )
        place = {"pid": event.rank, "tid": tracks.setdefault((event.rank, track), len(tracks) + 1)}
        times = {"ts": round(event.start_s * 1e6, 3), "dur": round((event.end_s - event.start_s) * 1e6, 3)}
        details = {
            "region": event.region,
            "site": event.site,
            "bytes": event.size_bytes,
            "partner": event.partner,
        }
        records.append({"ph": "X", "cat": event.kind, "name": event.name, **place, **times, "args": details})
    for (rank, track), number in tracks.items():
        for what, name in (("process_name", f"rank {rank}"), ("thread_name", track)):
            records.append({"ph": "M", "name": what, "pid": rank, "tid": number, "args": {"name": name}})
    write_json(path, {"traceEvents": records, "format": TIMELINE_FORMAT})


def page(profile: Profile, comparison: pd.DataFrame | None) -> str:
    calls, ranks, matrix = profile.calls, profile.ranks, profile.matrix
    block = -(-len(matrix) // PAGE_RANKS)

    def blocks(rank: np.ndarray) -> np.ndarray:
        return rank // block * block

    sums = ["count", "size_bytes", "total_s"]
    by_place = calls.groupby(["region", "kind", "name", "site"])[sums].sum().nlargest(PAGE_ROWS, "total_s")
    return _template().render(
        profile=profile,
        banner=banner,
        block=block,
        balance=ranks.groupby(blocks).mean(),
        matrix=matrix.groupby(blocks).sum().T.groupby(blocks).sum().T,
        calls=profile.summary.head(PAGE_ROWS),
        places=by_place.reset_index(),
        sizes=calls[calls.size_bytes > 0].groupby(["kind", "bucket_bytes"])[sums].sum().reset_index(),
        comparison=None if comparison is None else comparison.head(PAGE_ROWS),
    )


@functools.cache
def _template() -> jinja2.Template:
    loader = jinja2.PackageLoader("mlsys_kit.monitor", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(
        duration=banner.duration, size=banner.size, percent=banner.percent, n="{:,}".format
    )
    return environment.get_template("report.html")
