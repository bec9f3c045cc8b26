"""The one figure style. A figure cannot be made without saying where its numbers come from."""

import io
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

# Okabe and Ito's palette, which stays distinct under colour blindness.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#F0E442", "#555555")
GREY = "#BBBBBB"
ORIGIN_COLOURS = {"measured": "#00734F", "recorded": "#0072B2", "simulated": "#B85C00", "paper": "#555555"}


class Chart(Figure):
    """A matplotlib figure that shows itself in a notebook without pyplot, which is slower and global."""

    def _repr_png_(self) -> bytes:
        content = io.BytesIO()
        self.savefig(content, format="png", pil_kwargs={"compress_level": 3})
        return content.getvalue()


def chart(
    *origins: str | Iterable[str], width_in: float = 7.5, height_in: float = 3.2, fast: bool = False
) -> tuple[Chart, list[Axes]]:
    """Panels side by side, one for each argument: its origin, or the `origin` column of its data.

    `fast` uses fixed margins, which halves the time to draw; `subplots_adjust` changes them.
    """
    figure = Chart(figsize=(width_in, height_in), dpi=100, layout=None if fast else "constrained")
    panels = list(figure.subplots(1, len(origins), squeeze=False)[0])
    if fast:
        figure.subplots_adjust(0.9 / width_in, 0.55 / height_in, 0.98, 1 - 0.55 / height_in, wspace=0.3)
    for panel, origin in zip(panels, origins, strict=True):
        panel.set_prop_cycle(color=COLOURS)
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(labelsize=9)
        _label(panel, [origin] if isinstance(origin, str) else list(dict.fromkeys(origin)))
    return figure, panels


def title(panel: Axes, text: str) -> None:
    """A title above the panel's origin labels."""
    labels = sum(label.get_gid() == "origin" for label in panel.texts)
    panel.set_title(text, loc="left", fontsize=11, pad=6 + 11 * labels, y=1, parse_math=False)


def legend(panel: Axes, place: str = "beside", **options: Any) -> None:
    """To the right of the panel, or at one of matplotlib's places inside it. Labels show as written."""
    where: dict = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if place == "beside" else {"loc": place}
    for text in panel.legend(frameon=False, **{"fontsize": 9, **where, **options}).get_texts():
        text.set_parse_math(False)


def lines(panel: Axes, table: pd.DataFrame, x: str, y: str, by: str | None = None, **style: Any) -> None:
    """One line for each value of the column `by`. Axes are labelled with the columns' names."""
    for name, rows in table.groupby(by, sort=False) if by else [(None, table)]:
        panel.plot(rows[x], rows[y], **{"marker": "o", "markersize": 4, "label": name, **style})
    panel.set(xlabel=_words(x), ylabel=_words(y))
    panel.grid(color="#EEEEEE")
    if by:
        legend(panel, "best")


def bars(panel: Axes, table: pd.DataFrame, name: str, value: str, by: str | None = None) -> None:
    """Horizontal bars with their values written beside them, grouped by the column `name`."""
    names = list(dict.fromkeys(table[name]))
    groups = list(table.groupby(by, sort=False)) if by else [(None, table)]
    height = 0.8 / len(groups)
    for index, (label, rows) in enumerate(groups):
        places = [names.index(row) - 0.4 + height * (index + 0.5) for row in rows[name]]
        drawn = panel.barh(places, rows[value], height, label=label)
        panel.bar_label(
            drawn, fmt=lambda x: f"{x:,.0f}" if abs(x) >= 100 else f"{x:.3g}", fontsize=8, padding=2
        )
    panel.set_yticks(range(len(names)), [str(row) for row in names], parse_math=False)
    panel.set(xlabel=_words(value), ylim=(len(names) - 0.5, -0.5))
    panel.margins(x=0.12)
    if by:
        legend(panel)


def boxes(
    panel: Axes, starts: np.ndarray, ends: np.ndarray, tops: np.ndarray, height: float, **style: Any
) -> PolyCollection:
    """The boxes of a timeline. They leave the panel's limits as they are."""
    x, y = np.stack([starts, ends, ends, starts], axis=1), tops[:, None] + np.array([0, 0, height, height])
    corners: Any = np.stack([x, y], axis=2)  # one array, or matplotlib converts each box by itself
    drawn = PolyCollection(corners, edgecolors="white", **style)
    panel.add_collection(drawn, autolim=False)
    return drawn


def _label(panel: Axes, origins: list[str]) -> None:
    for row, origin in enumerate(origins):
        kind = origin.partition(":")[0]
        if kind not in ORIGIN_COLOURS:
            raise ValueError(f"{origin!r} is not an origin; make one with mlsys_kit.hardware.origin")
        panel.annotate(
            origin,
            (0, 1),
            xytext=(0, 4 + 11 * row),
            xycoords="axes fraction",
            textcoords="offset points",
            fontsize=8,
            color=ORIGIN_COLOURS[kind],
            parse_math=False,
            gid="origin",
        )


def _words(column: str) -> str:
    """`step_time_ms` reads as `step time (ms)`."""
    *words, last = column.split("_")
    unit = words and last in ("s", "ms", "us", "ns", "bytes")
    return " ".join([*words, f"({last})" if unit else last])
