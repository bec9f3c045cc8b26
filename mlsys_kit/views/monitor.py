"""Pictures of a monitored run."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection

from mlsys_kit.monitor import Profile
from mlsys_kit.monitor.events import NONE
from mlsys_kit.views.figures import COLOURS, GREY, Chart, bars, boxes, chart, legend, title

BLUE, ORANGE, GREEN, RED, PINK, SKY, _, DARK = COLOURS
# What each kind is called in the legend, and its colour. Later ones are drawn over earlier ones.
_STYLES = {
    "region": ("region", "#DDDDDD"),
    "op": ("op", SKY),
    "api": ("CUDA call", DARK),
    "input": ("input", PINK),
    **dict.fromkeys(("comm", "send", "nccl"), ("communication", ORANGE)),
    **dict.fromkeys(("sync", "idle"), ("host waits", RED)),
    "kernel": ("kernel", BLUE),
    **dict.fromkeys(("copy", "memset"), ("copy", GREEN)),
}
MAX_LANES = 12
PIXELS = 700
MAX_NAMES = 40  # text is slow to draw


class _Name(NamedTuple):
    lane: int
    start_ms: float
    end_ms: float
    text: str
    ink: str


class Timeline:
    """A run's events, sorted into lanes once, so that any window on them draws quickly."""

    def __init__(self, profile: Profile) -> None:
        events = profile.timeline
        if events.empty:
            raise ValueError("This run kept no timeline. Ask for one with Monitor(timeline=True).")
        # A lane for each rank's regions, its host's calls, and each of its streams.
        part = np.where(events.stream != NONE, events.stream, np.where(events.kind == "region", -2, -1))
        lane, lanes = pd.factorize(events["rank"].to_numpy() * 2**33 + part + 2, sort=True)
        self.labels = [_lane_label(*divmod(int(key), 2**33), len(profile.logs)) for key in lanes[:MAX_LANES]]
        self.heading = "Timeline" + f": {MAX_LANES} of {len(lanes)} lanes" * (len(lanes) > MAX_LANES)
        self.origin, self.end_ms = profile.origin, 1e3 * events.end_s.max()
        drawn = events[["kind", "name"]].assign(
            lane=lane, start_ms=1e3 * events.start_s, end_ms=1e3 * events.end_s
        )
        self.by_kind = dict(list(drawn[lane < MAX_LANES].groupby("kind")))

    def window(self, zoom: float = 1.0, position: float = 0.0) -> Chart:
        """1 / `zoom` of the run. `position` goes from 0, its start, to 1, its end."""
        width_ms = self.end_ms / zoom
        left_ms, height_in = position * (self.end_ms - width_ms), 1.45 + 0.32 * len(self.labels)
        figure, (panel,) = chart(self.origin, width_in=8.5, height_in=height_in, fast=True)
        figure.subplots_adjust(left=0.15, bottom=0.85 / height_in, top=1 - 0.45 / height_in)
        keys, named = {}, list[_Name]()
        for kind, (label, colour) in _STYLES.items():
            if kind in self.by_kind and len(events := _visible(self.by_kind[kind], left_ms, width_ms)):
                keys[label], names = _boxes(panel, events, left_ms, width_ms, colour)
                named += names
        _write(panel, named)
        panel.set(xlim=(left_ms, left_ms + width_ms), ylim=(len(self.labels) - 0.5, -0.5), xlabel="time (ms)")
        panel.set_yticks(range(len(self.labels)), self.labels)
        panel.ticklabel_format(axis="x", useOffset=False)
        figure.legend(
            keys.values(), keys, loc="lower center", ncols=8, frameon=False, fontsize=8, borderaxespad=0
        )
        title(panel, self.heading)
        return figure


def timeline(profile: Profile, zoom: float = 1.0, position: float = 0.0) -> Chart:
    """1 / `zoom` of the run. `position` goes from 0, its start, to 1, its end."""
    return Timeline(profile).window(zoom, position)


def _lane_label(rank: int, part: int, ranks: int) -> str:
    return f"rank {rank} " * (ranks > 1) + ("regions", "host", f"stream {part - 2}")[min(part, 2)]


def _visible(events: pd.DataFrame, left_ms: float, width_ms: float) -> pd.DataFrame:
    """At most one event of a lane for each pair of pixels, so that a million draw as fast as a thousand."""
    starts, ends = (
        (events[end].to_numpy() - left_ms) * (PIXELS / width_ms) for end in ("start_ms", "end_ms")
    )
    inside = np.flatnonzero((ends > 0) & (starts < PIXELS))
    place = events.lane.to_numpy()[inside]
    for pixels in (starts, ends):
        place = place * (PIXELS + 1) + pixels[inside].clip(0, PIXELS).round().astype(int)
    return events.iloc[inside[~pd.Index(place).duplicated()]].sort_values("start_ms")


def _boxes(
    panel: Axes, events: pd.DataFrame, left_ms: float, width_ms: float, colour: str
) -> tuple[PolyCollection, list[_Name]]:
    """Draws each at least a pixel wide. Also returns the names of the wide ones, cut to fit."""
    lanes, starts_ms = events.lane.to_numpy(), events.start_ms.to_numpy().clip(left_ms)
    ends_ms = events.end_ms.to_numpy().clip(None, left_ms + width_ms).clip(starts_ms + width_ms / PIXELS)
    pixels = (ends_ms - starts_ms) * PIXELS / width_ms
    edges = 0.6 * (pixels > 4)
    drawn = boxes(panel, starts_ms, ends_ms, lanes - 0.4, 0.8, facecolors=colour, linewidths=edges)
    ink, names = "white" if colour in (BLUE, RED, GREEN, DARK) else "black", []
    for index in np.flatnonzero(pixels > 45):
        name, room = events.name.iloc[index].removeprefix("void "), int(pixels[index] / 6.5)
        text = name if len(name) <= room else f"{name[: room - 1]}\N{HORIZONTAL ELLIPSIS}"
        names.append(_Name(lanes[index], starts_ms[index], ends_ms[index], text, ink))
    return drawn, names


def _write(panel: Axes, names: list[_Name]) -> None:
    """Of boxes that overlap, only the one on top is named: the wait, and not the CUDA call around it."""
    written: list[_Name] = []
    for name in reversed(names):
        rivals = (other for other in written if other.lane == name.lane)
        if not any(name.start_ms < other.end_ms and other.start_ms < name.end_ms for other in rivals):
            written.append(name)
    for lane, start_ms, end_ms, text, ink in written[:MAX_NAMES]:
        middle_ms = (start_ms + end_ms) / 2
        panel.text(middle_ms, lane, text, color=ink, ha="center", va="center", fontsize=7, parse_math=False)


def balance(profile: Profile) -> Chart:
    """Each rank's work and wait."""
    ranks = profile.ranks
    figure, (panel,) = chart(profile.origin, height_in=1.3 + 0.3 * min(len(ranks), MAX_LANES))
    names = [f"rank {rank}" for rank in ranks.index]
    panel.barh(names, ranks.work_s * 1e3, label="work")
    panel.barh(names, ranks.comm_wait_s * 1e3, left=ranks.work_s * 1e3, label="waiting for other ranks")
    panel.set(xlabel="time (ms)", ylim=(len(ranks) - 0.5, -0.5))
    legend(panel)
    title(panel, f"Load imbalance: {profile.imbalance:.0%}")
    return figure


def three_views(table: pd.DataFrame) -> Chart:
    views = list(table.groupby("view", sort=False))
    figure, panels = chart(*(rows.origin for _, rows in views), width_in=10.5, height_in=2.4)
    for panel, (view, rows) in zip(panels, views, strict=True):
        bars(panel, rows, "name", "time_ms")
        panel.set(xlim=(0, 1.2 * table.time_ms.max()), ylim=(table.name.nunique() - 0.5, -0.5))
        title(panel, str(view).capitalize())
    return figure


def _grouped(table: pd.DataFrame, heading: str) -> Chart:
    """Bars for a table whose first three columns are the name, the series and the value."""
    name, series, value = table.columns[:3]
    figure, (panel,) = chart(table.origin, height_in=1.3 + 0.2 * len(table))
    bars(panel, table, name, value, series)
    title(panel, heading)
    return figure


def predictions(table: pd.DataFrame) -> Chart:
    return _grouped(table, "What each fix saves")


def accuracy(table: pd.DataFrame) -> Chart:
    return _grouped(table, "Median time of one call, by each tool")


def application(table: pd.DataFrame) -> Chart:
    return _grouped(table, "Molecular dynamics, by rank")


def overhead(table: pd.DataFrame) -> Chart:
    figure, (panel,) = chart(table.origin, height_in=2.8)
    low_ms, high_ms = table.time_ms.quantile([0, 0.95])
    for series, colour in (("plain", GREY), ("monitored", BLUE)):
        times_ms = table.time_ms[table.series == series]
        label = f"{series}: median {times_ms.median():.2f} ms"
        style: dict = {"histtype": "stepfilled" if series == "plain" else "step", "linewidth": 1.5}
        panel.hist(
            times_ms.clip(upper=high_ms), 25, range=(low_ms, high_ms), color=colour, label=label, **style
        )
    panel.set(xlabel="run time (ms); the last bin holds all longer runs", ylabel="runs")
    legend(panel, "best")
    title(panel, "Molecular dynamics, with and without monitoring")
    return figure
