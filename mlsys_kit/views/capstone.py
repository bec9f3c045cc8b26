"""Pictures of the capstone: the waterfall, where the time goes, and what the program computes."""

from collections.abc import Mapping

import pandas as pd
from torch import Tensor

from mlsys_kit.hardware import origin
from mlsys_kit.views.figures import COLOURS, Chart, bars, chart, title

_LEFT, _SAVED, _LOST = COLOURS[0], "#BFE8D9", COLOURS[3]


def waterfall(table: pd.DataFrame) -> Chart:
    """A bar for the time left after each step, and beside it what the step saved or lost."""
    figure, (panel,) = chart(table["origin"], width_in=9, height_in=1.5 + 0.42 * len(table))
    rows, after = range(len(table)), table["frame_ms"]
    before = after.shift(fill_value=after.iloc[0])
    kept, change = after.clip(upper=before), after - before
    panel.barh(rows, kept, 0.7, color=_LEFT, label="time")
    panel.barh(rows, (-change).clip(lower=0), 0.7, kept, color=_SAVED, label="saved by this step")
    panel.barh(rows, change.clip(lower=0), 0.7, kept, color=_LOST, label="lost by this step")
    panel.errorbar(
        after,
        rows,
        xerr=table["spread_ms"] / 2,
        fmt="none",
        color="black",
        capsize=2,
        label="middle half of runs",
    )
    ends = (after + table["spread_ms"] / 2).clip(lower=before)
    for row, end, time_ms, speedup in zip(rows, ends, after, table["speedup"], strict=True):
        panel.text(end, row, f"  {time_ms:.3g} ms" + f", {speedup:.2f}x" * (row > 0), va="center", fontsize=9)
    panel.set_yticks(rows, table["step"], parse_math=False)
    panel.set(xlabel="time for each frame (ms)", xlim=(0, 1.25 * ends.max()), ylim=(len(table) - 0.5, -0.5))
    figure.legend(frameon=False, fontsize=9, ncols=4, loc="outside lower center")
    title(panel, "The same answer, step by step")
    return figure


def before_and_after(before: pd.DataFrame, after: pd.DataFrame) -> Chart:
    """Two tables of `experiments.capstone.stages`."""
    table = pd.concat([before.assign(when="before"), after.assign(when="after")])
    figure, (panel,) = chart(table["origin"], height_in=3.4, fast=True)
    figure.subplots_adjust(right=0.85, top=0.8)
    bars(panel, table, "stage", "frame_ms", "when")
    panel.set_xlabel("time for each frame (ms)")
    title(
        panel, f"All stages together: {before['frame_ms'].sum() / after['frame_ms'].sum():.2f} times as fast"
    )
    return figure


def depths(photograph: Tensor, shifts: Mapping[str, Tensor], most: int) -> Chart:
    """A camera's image, and beside it maps of shifts up to `most`. Brighter is nearer."""
    made_up = origin.simulated("a made-up scene")
    figure, (first, *others) = chart(*[made_up] * (1 + len(shifts)), width_in=9.5, height_in=2.9, fast=True)
    figure.subplots_adjust(0.01, 0.01, 0.99, 0.84, wspace=0.04)
    first.imshow(photograph.cpu(), cmap="gray", interpolation="nearest")
    for panel, shift in zip(others, shifts.values(), strict=True):
        panel.imshow(shift.cpu(), vmin=0, vmax=most, interpolation="nearest")
    for panel, name in zip((first, *others), ("The right camera", *shifts), strict=True):
        panel.set_axis_off()
        title(panel, name)
    return figure
