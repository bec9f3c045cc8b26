"""Pictures of lab 3: blocks and waves, the model against the clock, the race of searches, and a roofline."""

from dataclasses import asdict

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, to_rgba
from matplotlib.patches import Rectangle
from matplotlib.ticker import FuncFormatter, NullFormatter

from mlsys_kit.hardware import origin
from mlsys_kit.hardware.descriptions import Device
from mlsys_kit.schedule.model import Score
from mlsys_kit.schedule.space import ceil_div
from mlsys_kit.views import figures
from mlsys_kit.views.figures import COLOURS, GREY, Chart

_WAVE_COLOURS = ListedColormap([to_rgba(COLOURS[0], 0.75), to_rgba(COLOURS[5], 0.55)])
_METHOD_COLOURS = {"model": COLOURS[0], "genetic": COLOURS[1], "random": "#888888"}
_MOST_WAVES_DRAWN = 24


def tiling(sizes: tuple[int, int, int], block: tuple[int, int, int], device: Device, score: Score) -> Chart:
    """A matrix product under one schedule. `sizes` and `block` are rows, columns and depth."""
    label = origin.simulated(device.name[:24])
    figure, (reuse, waves, terms) = figures.chart(label, label, label, width_in=10, height_in=3.9, fast=True)
    figure.subplots_adjust(left=0.02, bottom=0.13, top=0.85, wspace=0.25)
    _reuse(reuse, sizes, block, device.units)
    _waves(waves, ceil_div(sizes[0], block[0]) * ceil_div(sizes[1], block[1]), device)
    shares = {name: share for name, share in asdict(score).items() if name != "predicted_s"}
    drawn = terms.bar([*shares], [*shares.values()], color=COLOURS[1:4])
    terms.bar_label(drawn, fmt="{:.0%}", fontsize=9)
    terms.set(ylim=(0, 1.1), yticks=[], xlabel="their product is the share of the peak speed")
    figures.title(terms, f"Predicted: {score.predicted_s * 1e3:.3g} ms")
    return figure


def _reuse(panel: Axes, sizes: tuple[int, int, int], block: tuple[int, int, int], units: int) -> None:
    """A lies left of C and B above it, so a block of C lines up with the strips that it reads."""
    (m, n, k), (rows, columns, depth) = sizes, block
    down, across, gap = ceil_div(m, rows), ceil_div(n, columns), 0.04 * m
    wave = np.arange(down * across).reshape(down, across) // units % 2
    edges = np.arange(across + 1) * columns, np.arange(down + 1) * rows
    panel.pcolormesh(*edges, wave, cmap=_WAVE_COLOURS, vmin=0, vmax=1, edgecolors="white", linewidth=0.3)
    left, top = -gap - k, -gap - k
    for corner, width, height, colour in [
        ((left, 0), k, m, "#EEEEEE"),
        ((0, top), n, k, "#EEEEEE"),
        ((left, 0), k, rows, to_rgba(COLOURS[1], 0.35)),
        ((0, top), columns, k, to_rgba(COLOURS[1], 0.35)),
        ((left, 0), depth, rows, COLOURS[3]),
        ((0, top), columns, depth, COLOURS[3]),
        ((0, 0), columns, rows, COLOURS[1]),
        ((n, 0), across * columns - n, down * rows, to_rgba("black", 0.55)),
        ((0, m), n, down * rows - m, to_rgba("black", 0.55)),
    ]:
        panel.add_patch(Rectangle(corner, width, height, facecolor=colour, linewidth=0))
    for name, x, y in [("A", left + k / 2, m / 2), ("B", n / 2, top + k / 2), ("C", n / 2, m / 2)]:
        panel.text(x, y, name, fontsize=15, ha="center", va="center")
    panel.set(xlim=(left, 1.3 * n), ylim=(1.15 * m, top), xticks=[], yticks=[])
    panel.set_xlabel("dark: wasted past the edge")
    panel.spines[["left", "bottom"]].set_visible(False)
    figures.title(panel, f"Each load feeds {rows * columns / (rows + columns):.0f} multiply-adds")


def _waves(panel: Axes, blocks: int, device: Device) -> None:
    count = ceil_div(blocks, device.units)
    first = max(count - _MOST_WAVES_DRAWN, 0)
    numbers = np.arange(first * device.units, count * device.units).reshape(-1, device.units).T
    cells = np.ma.masked_where(numbers >= blocks, numbers // device.units % 2)
    edges = np.arange(first, count + 1), np.arange(device.units + 1)
    panel.pcolormesh(*edges, cells, cmap=_WAVE_COLOURS, vmin=0, vmax=1)
    panel.hlines(edges[1], first, count, "white", linewidth=min(20 / device.units, 1), snap=False)
    panel.set(xticks=[first, count], yticks=[0, device.units], facecolor="#EEEEEE")
    panel.set_xlabel("waves; grey is idle" + " (only the last are drawn)" * (first > 0))
    panel.set_ylabel("multiprocessors" if device.is_gpu else "cores", labelpad=-6)
    figures.title(panel, f"{blocks} blocks in {count} wave{'s' * (count > 1)}")


def attempts(table: pd.DataFrame) -> Chart:
    """Columns: attempt, predicted_ms, measured_ms and origin."""
    figure, (panel,) = figures.chart(table["origin"], width_in=9, height_in=1.3 + 0.45 * len(table))
    times = table.rename(columns={"predicted_ms": "predicted", "measured_ms": "measured"})
    times = times.melt("attempt", ["measured", "predicted"], "kind", "time_ms").dropna()
    figures.bars(panel, times, "attempt", "time_ms", by="kind")
    return figure


def space_growth(table: pd.DataFrame) -> Chart:
    figure, (panel,) = figures.chart(table["origin"], width_in=9)
    figures.lines(panel, table, "indices", "left", by="constraint")
    panel.set(yscale="log", ylabel="schedules left", xticks=table["indices"].unique())
    figures.legend(panel)
    figures.title(panel, "Each constraint is added to those above it")
    return figure


def _panel_each(table: pd.DataFrame) -> tuple[Chart, list[tuple[Axes, pd.DataFrame]]]:
    groups = dict(list(table.groupby("operator", sort=False)))
    origins = [rows["origin"] for rows in groups.values()]
    figure, panels = figures.chart(*origins, width_in=max(3.5 * len(groups), 5), height_in=3.5)
    for panel, name in zip(panels, groups, strict=True):
        figures.title(panel, str(name))
    return figure, list(zip(panels, groups.values(), strict=True))


def _logarithmic(panel: Axes, axes: str, multiples: tuple[int, ...] = (1, 2, 5)) -> None:
    """With plain numbers as labels."""
    for name in axes:
        panel.set(**{f"{name}scale": "log"})
        axis = getattr(panel, f"{name}axis")
        axis.get_major_locator().set_params(subs=multiples)
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axis.set_minor_formatter(NullFormatter())


def predictions(table: pd.DataFrame, top_k: int = 8) -> Chart:
    """A dot for each schedule. The model is useful if its top few are low, even where it is off the line."""
    figure, panels = _panel_each(table[np.isfinite(table["measured_s"])])
    for panel, rows in panels:
        for label, colour, size, part in [
            ("the rest", GREY, 8, rows[rows["pick"] > top_k]),
            (f"top {top_k}", COLOURS[0], 22, rows[rows["pick"] <= top_k]),
            ("first pick", COLOURS[3], 40, rows[rows["pick"] == 1]),
        ]:
            panel.scatter(1e3 * part["predicted_s"], 1e3 * part["measured_s"], size, colour, label=label)
        ends = 1e3 * rows["predicted_s"].agg(["min", "max"])
        panel.plot(ends, ends, color="#555555", linewidth=0.8, label="exact")
        _logarithmic(panel, "xy", (1, 2, 3, 5))
        panel.set(xlabel="predicted (ms)", ylabel="measured (ms)")
    figures.legend(panels[0][0], "best", fontsize=8)
    return figure


def progress(curves: pd.DataFrame) -> Chart:
    """A line for each seed of each search."""
    figure, panels = _panel_each(curves)
    for panel, rows in panels:
        for (method, seed), run in reversed(list(rows.groupby(["method", "seed"], sort=False))):
            width, alpha = (2.5, 1.0) if method == "model" else (1.0, 0.6)
            label, colour = None if seed else method, _METHOD_COLOURS[str(method)]
            panel.step(
                run["search_s"],
                100 * run["share_of_best"],
                where="post",
                c=colour,
                label=label,
                lw=width,
                alpha=alpha,
            )
        panel.axhline(95, color="#555555", linestyle=":", linewidth=1)
        _logarithmic(panel, "x", (1,))
        panel.set(
            xlabel="time spent searching (s)", ylabel="best so far (% of the best speed)", ylim=(40, 102)
        )
    figures.legend(panels[0][0], "lower right")
    return figure


def claims(table: pd.DataFrame) -> Chart:
    """Ours as bars, and the range in the paper's abstract as a band."""
    parts = {claim: table[table["claim"] == claim] for claim in ("search", "kernel")}
    figure, panels = figures.chart(*(rows["origin"] for rows in parts.values()), width_in=10.5, height_in=4)
    for panel, (claim, rows) in zip(panels, parts.items(), strict=True):
        low, high = rows[rows["operator"].isna()]["speedup"]
        panel.axvspan(low, high, facecolor="#EEEEEE", edgecolor=GREY, label=f"the paper: {low:g} to {high:g}")
        figures.bars(panel, rows.dropna(subset="operator"), "operator", "speedup", by="series")
        panel.set_xlabel("times faster than the genetic stand-in")
        figures.legend(panel, "upper center", bbox_to_anchor=(0.5, -0.2), ncols=3)
        figures.title(panel, f"Reconstruction: the {claim}")
    panels[1].set_yticklabels([])
    return figure


def roofline(table: pd.DataFrame) -> Chart:
    """Reuse is counted as if each tensor crossed the memory bus once, which no schedule can beat."""
    figure, (panel,) = figures.chart(table["origin"], width_in=9, height_in=4)
    reuse = table["terms"] / table["moved_bytes"]
    peak, bandwidth = table["peak_per_s"].iloc[0] / 1e9, table["bytes_per_s"].iloc[0] / 1e9
    xs = np.geomspace(reuse.min() / 1.5, reuse.max() * 1.5, 200)
    roof = f"roof: {bandwidth:.0f} GB/s, {peak:.0f} G/s"
    panel.plot(xs, np.minimum(peak, xs * bandwidth), color="#555555", label=roof)
    for x, row, colour in zip(reuse, table.to_dict("records"), COLOURS, strict=False):
        ours, theirs = (row["terms"] / row[column] / 1e9 for column in ("ours_s", "torch_s"))
        panel.plot([x, x], [theirs, ours], color=colour, linewidth=1)
        panel.plot(x, theirs, "o", color=colour, markerfacecolor="white")
        panel.plot(x, ours, "o", color=colour, label=f"{row['operator']}: {row['speedup']:.1f}x")
    _logarithmic(panel, "xy")
    panel.set(xlabel="multiply-adds for each byte of the tensors", ylabel="multiply-adds (billions a second)")
    figures.legend(panel)
    figures.title(panel, "Generated kernels (filled) and torch's fastest way (hollow)")
    return figure
