"""Pictures of a monitored run."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection

from mlsys_kit.monitor import Profile
from mlsys_kit.monitor.events import NONE
from mlsys_kit.views.figures import COLOURS, GREY, Chart, bars, chart, legend, title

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


def timeline(profile: Profile, zoom: float = 1.0, position: float = 0.0) -> Chart:
    """1 / `zoom` of the run. `position` goes from 0, its start, to 1, its end."""
    events = profile.timeline
    if events.empty:
        raise ValueError("This run kept no timeline. Ask for one with Monitor(timeline=True).")
    width_s = events.end_s.max() / zoom
    left_s = position * (events.end_s.max() - width_s)
    # A lane for each rank's regions, its host's calls, and each of its streams.
    part = np.where(events.stream != NONE, events.stream, np.where(events.kind == "region", -2, -1))
    lanes, lane = np.unique(events["rank"].to_numpy() * 2**33 + part + 2, return_inverse=True)
    labels = [_lane_label(*divmod(int(key), 2**33), len(profile.logs)) for key in lanes[:MAX_LANES]]
    events = events.assign(lane=lane)[
        (lane < MAX_LANES) & (events.end_s > left_s) & (events.start_s < left_s + width_s)
    ]

    height_in = 1.45 + 0.32 * len(labels)
    figure, (panel,) = chart(profile.origin, width_in=8.5, height_in=height_in, fast=True)
    figure.subplots_adjust(left=0.15, bottom=0.85 / height_in, top=1 - 0.45 / height_in)
    keys = {}
    by_kind = dict(list(events.groupby("kind")))
    for kind, (label, colour) in _STYLES.items():
        if kind in by_kind:
            keys[label] = _boxes(panel, by_kind[kind], left_s, width_s, colour)
    panel.set(
        xlim=(left_s * 1e3, (left_s + width_s) * 1e3), ylim=(len(labels) - 0.5, -0.5), xlabel="time (ms)"
    )
    panel.set_yticks(range(len(labels)), labels)
    panel.ticklabel_format(axis="x", useOffset=False)
    figure.legend(
        keys.values(), keys, loc="lower center", ncols=8, frameon=False, fontsize=8, borderaxespad=0
    )
    title(panel, "Timeline" if len(lanes) <= MAX_LANES else f"Timeline: {MAX_LANES} of {len(lanes)} lanes")
    return figure


def _lane_label(rank: int, part: int, ranks: int) -> str:
    return f"rank {rank} " * (ranks > 1) + ("regions", "host", f"stream {part - 2}")[min(part, 2)]


def _boxes(panel: Axes, events: pd.DataFrame, left_s: float, width_s: float, colour: str) -> PolyCollection:
    """At most one box for each pair of pixels, so that a million events draw as fast as a thousand."""
    pixels = ((events[["start_s", "end_s"]] - left_s) / width_s).clip(0, 1).mul(PIXELS).round()
    events = events[~pixels.assign(lane=events.lane).duplicated()].sort_values("start_s")
    starts_s, ends_s = events.start_s.clip(lower=left_s), events.end_s.clip(upper=left_s + width_s)
    ends_s = np.maximum(ends_s, starts_s + width_s / PIXELS)
    x = np.stack([starts_s, ends_s, ends_s, starts_s], axis=1) * 1e3
    y = events.lane.to_numpy()[:, None] + np.array([-0.4, -0.4, 0.4, 0.4])
    wide = (ends_s - starts_s).to_numpy() * PIXELS / width_s
    boxes = PolyCollection(
        list(np.stack([x, y], axis=2)), facecolors=colour, edgecolors="white", linewidths=0.6 * (wide > 4)
    )
    panel.add_collection(boxes, autolim=False)
    written: list[tuple[int, float, float]] = []
    for index in np.flatnonzero(wide > 45)[::-1][:24]:  # inner ones first
        lane, name, (left, right) = events.lane.iloc[index], events.name.iloc[index], x[index, :2]
        if not any(lane == other and left < end and start < right for other, start, end in written):
            written.append((lane, left, right))
            ink = "white" if colour in (BLUE, RED, GREEN) else "black"
            if colour != DARK:  # the waits inside a CUDA call are drawn over it, and have their own names
                text = name.removeprefix("void ")[: int(wide[index] / 6.5)]
                panel.text(
                    (left + right) / 2,
                    lane,
                    text,
                    ha="center",
                    va="center",
                    fontsize=7,
                    color=ink,
                    parse_math=False,
                )
    return boxes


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
