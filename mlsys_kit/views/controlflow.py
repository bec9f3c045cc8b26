"""Charts of labs 1 and 1b. One that draws an experiment's table has that experiment's name."""

from collections.abc import Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, ScalarFormatter

from mlsys_kit.controlflow.tokens import Firing
from mlsys_kit.hardware import origin
from mlsys_kit.views.figures import COLOURS, GREY, ORIGIN_COLOURS, Chart, bars, chart, legend, lines, title

_HEADINGS = {
    "measured": "Here",
    "recorded": "On a GPU",
    "simulated": "At the paper's scale",
    "paper": "The paper",
}


def overlap(firings: Sequence[Firing], most_ticks: int) -> Chart:
    """Each iteration's life, tick by tick, with a mark where one of its ops ran."""
    inside = pd.DataFrame(
        [(f.tag[0][1], f.wave, f.vertex.kind == "Op" and not f.dead) for f in firings if f.tag],
        columns=["iteration", "tick", "op"],
    )
    figure, (panel,) = chart(
        origin.simulated("one tick for each firing, and a processor for every node"), fast=True
    )
    lives = inside.groupby("iteration")["tick"].agg(["min", "max"])
    panel.hlines(lives.index, lives["min"], lives["max"] + 1, color=GREY, linewidth=9)
    ran = inside[inside["op"]]
    panel.plot(ran["tick"] + 0.5, ran["iteration"], "|", markersize=9, markeredgewidth=2)
    panel.set(xlabel="tick", ylabel="iteration", xlim=(0, most_ticks), ylim=(len(lives) - 0.4, -0.6))
    title(panel, f"{firings[-1].wave + 1} ticks")
    return figure


def device_timeline(firings: Sequence[Firing], home: str, smallest_s: float = 20e-6) -> Chart:
    """When each device ran the ops that took real time, coloured by iteration."""
    ran = [f for f in firings if f.tag and f.vertex.op and f.time_s > smallest_s]
    first_s, devices = min(f.start_s for f in ran), sorted({f.vertex.device for f in ran})
    figure, (panel,) = chart(origin.measured(), height_in=2.2, fast=True)
    for row, device in enumerate(devices):
        own = [f for f in ran if f.vertex.device == device]
        spans = [(1e3 * (f.start_s - first_s), 1e3 * f.time_s) for f in own]
        panel.broken_barh(spans, (row - 0.35, 0.7), color=[COLOURS[f.tag[0][1] % len(COLOURS)] for f in own])
    panel.set_yticks(range(len(devices)), [device or home for device in devices])
    panel.set(xlabel="time (ms)", ylim=(len(devices) - 0.5, -0.5), xlim=(0, None))
    title(
        panel,
        f"{1e3 * (max(f.start_s + f.time_s for f in ran) - first_s):.1f} ms; a colour for each iteration",
    )
    return figure


def executors(table: pd.DataFrame) -> Chart:
    modes = list(table.groupby("mode", sort=False))
    figure, panels = chart(*(rows["origin"] for _, rows in modes), width_in=9.5, height_in=3.8)
    for panel, (mode, rows) in zip(panels, modes, strict=True):
        bars(panel, rows, "workload", "speedup", "executor")
        panel.set_xlabel("speed-up over the Python loop")
        title(panel, str(mode).capitalize())
    panels[0].get_legend().remove()  # type: ignore[union-attr]
    return figure


def dynamic_overhead(table: pd.DataFrame) -> Chart:
    figure, panels = _by_origin(table, "batch", "percent_slower", None, log_x=True)
    values = table["percent_slower"]
    for panel in panels:
        panel.axhline(0, color=GREY, zorder=0)
        panel.set(ylabel="% slower than unrolled", ylim=(min(values.min(), 0) - 1, values.max() + 1))
    return figure


def swapping(table: pd.DataFrame) -> Chart:
    figure, panels = _by_origin(table, "length", "iteration_ms", "series")
    for panel, (_, rows) in zip(panels, table.groupby("origin", sort=False), strict=True):
        panel.set(ylim=(0, 1.3 * rows["iteration_ms"].max()), xlabel="sequence length")
        panel.axvspan(
            rows[rows["iteration_ms"].isna()]["length"].min(), rows["length"].max(), color="#F4F4F4", zorder=0
        )
        panel.lines[0].set(marker="s", markersize=8)  # it may lie under the other line
        panel.text(
            0.94, 0.06, "too long without\nswapping", transform=panel.transAxes, ha="right", fontsize=9
        )
        legend(panel, "lower left")
    return figure


def swap_timeline(table: pd.DataFrame) -> Chart:
    figure, (panel,) = chart(table["origin"], height_in=2.4)
    activities = list(table.groupby("activity", sort=False))
    for row, (_, rows) in enumerate(activities):
        spans = list(zip(rows["start_ms"], rows["end_ms"] - rows["start_ms"], strict=True))
        panel.broken_barh(spans, (row - 0.35, 0.7), color=COLOURS[row])
    panel.set_yticks(range(len(activities)), [str(name) for name, _ in activities])
    panel.set(xlabel="time (ms)", ylim=(len(activities) - 0.5, -0.5))
    title(panel, "Pages move while the loop computes")
    return figure


def parallel_iterations(table: pd.DataFrame) -> Chart:
    figure, panels = _by_origin(table, "limit", "iterations_per_s", "series", log_x=True)
    for panel in panels:
        panel.set(xlabel="parallel iterations", ylabel="iterations per second", ylim=(0, None))
    return figure


def rank_scaling(table: pd.DataFrame) -> Chart:
    figure, panels = _by_origin(table, "ranks", "iterations_per_s", "series", log_x=True)
    rates = table["iterations_per_s"]
    for panel in panels:
        panel.set(ylabel="iterations per second", yscale="log", ylim=(rates.min() / 2, rates.max() * 2))
    return figure


def layer_per_device(table: pd.DataFrame) -> Chart:
    figure, (panel,) = chart(table["origin"], width_in=5.5, height_in=3.8)
    panel.plot([1, 8], [1, 8], ":", color=GREY, label="ideal")
    for kind, rows in table.groupby(table["origin"].str.partition(":")[0], sort=False):
        lines(panel, rows, "devices", "speedup", label=kind, color=ORIGIN_COLOURS[str(kind)], markersize=6)
    legend(panel, "best")
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    title(panel, "An 8-layer LSTM, its layers dealt to the devices")
    return figure


def _by_origin(
    table: pd.DataFrame, x: str, y: str, by: str | None, *, log_x: bool = False
) -> tuple[Chart, list[Axes]]:
    """A panel for each origin, so that no line can be taken for another machine's."""
    groups = list(table.groupby("origin", sort=False))
    figure, panels = chart(*(str(source) for source, _ in groups), width_in=4.4 * len(groups))
    for panel, (source, rows) in zip(panels, groups, strict=True):
        lines(panel, rows, x, y, by)
        title(panel, _HEADINGS[str(source).partition(":")[0]])
        if log_x:
            panel.set_xscale("log", base=2)
            panel.set_xticks(sorted(set(rows[x])))
            panel.xaxis.set_major_formatter(ScalarFormatter())
    return figure, panels
