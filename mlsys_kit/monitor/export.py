"""A profile as files for other programs: an HTML page, CSV, and a trace for Perfetto."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import TYPE_CHECKING

import jinja2
import msgspec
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


class _Details(msgspec.Struct, gc=False):
    region: str
    site: str
    bytes: int
    partner: int


class _Slice(msgspec.Struct, gc=False, tag="X", tag_field="ph"):
    cat: str
    name: str
    pid: int
    tid: int
    ts: float
    dur: float
    args: _Details


def write_perfetto(path: Path, timeline: pd.DataFrame) -> None:
    """Chrome's trace format: a process for each rank, and a track for each thread and stream."""
    on_host = timeline.stream == NONE
    keys = ["rank", timeline.thread.where(on_host, timeline.device), "stream"]
    slices = timeline.assign(
        track=timeline.groupby(keys, sort=False).ngroup() + 1,
        ts=(timeline.start_s * 1e6).round(3),
        dur=((timeline.end_s - timeline.start_s) * 1e6).round(3),
    )
    details = map(_Details, *(slices[key].tolist() for key in ("region", "site", "size_bytes", "partner")))
    columns = (slices[key].tolist() for key in ("kind", "name", "rank", "track", "ts", "dur"))
    records: list[object] = list(map(_Slice, *columns, details))
    for first in slices.drop_duplicates("track").itertuples():
        track = (
            f"thread {first.thread}" if first.stream == NONE else f"GPU {first.device} stream {first.stream}"
        )
        for what, name in (("process_name", f"rank {first.rank}"), ("thread_name", track)):
            place = {"pid": first.rank, "tid": first.track}
            records.append({"ph": "M", "name": what, **place, "args": {"name": name}})
    write_json(path, {"traceEvents": records, "format": TIMELINE_FORMAT})


def page(profile: Profile, comparison: pd.DataFrame | None) -> str:
    calls, ranks = profile.calls, profile.ranks
    block = -(-len({*ranks.index, *calls.partner[calls.kind == "send"]} - {NONE}) // PAGE_RANKS)
    sums = ["count", "size_bytes", "total_s"]
    by_place = calls.groupby(["region", "kind", "name", "site"])[sums].sum().nlargest(PAGE_ROWS, "total_s")
    return _template().render(
        profile=profile,
        banner=banner,
        block=block,
        balance=ranks.groupby(ranks.index // block * block).mean(),
        matrix=profile.matrix_of_blocks(block),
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
