"""Pictures of lab 5: annotated source, PTX before and after, patched machine code, and timings."""

import html
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import pandas as pd

from mlsys_kit.binopt import Kernel
from mlsys_kit.binopt.holes import PREFIX
from mlsys_kit.binopt.variants import Method, rewrite
from mlsys_kit.views import figures

# Pale, and under black text, so that they read in a dark theme too.
TINTS = {"division": "#FBD3B9", "loop bound": "#BFE8D9", "dead branch": "#EBCDE0", "hoisted value": "#CBE4F5"}
_HOLE_TINT = "#F8F1A4"
_METHOD_COLOURS = {"original": "#888888", "patch": figures.COLOURS[0], "recompile": figures.COLOURS[2]}
_DISASSEMBLED = re.compile(r"/\*([0-9a-f]{4})\*/\s+(.*?) ?;\s+/\* 0x([0-9a-f]{16})")


@dataclass(frozen=True)
class Markup:
    text: str

    def _repr_html_(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return "Markup(...)"


def _tinted(text: str, tint: str | None) -> str:
    escaped = html.escape(text)
    return f'<span style="background:{tint};color:black">{escaped}</span>' if tint else escaped


def _box(title: str, lines: Iterable[str], height_px: int = 520, note: str = "") -> str:
    style = "margin:2px 0;font-size:12px;line-height:1.3;white-space:pre-wrap;word-break:normal;overflow:auto"
    heading, body = f"<b>{html.escape(title)}</b> <small>{html.escape(note)}</small>", "\n".join(lines)
    code = f'<pre style="{style};max-height:{height_px}px">{body}</pre>'
    return f'<div style="flex:1;min-width:0">{heading}{code}</div>'


def annotated(source: str, opportunities: pd.DataFrame) -> Markup:
    """The source, with what `Kernel.opportunities` found written beside each line."""
    lines, found = [], set(zip(opportunities["line"], opportunities["kind"], strict=True))
    for number, text in enumerate(source.splitlines(), 1):
        kinds = [kind for kind in TINTS if (number, kind) in found]
        tags = "".join(
            " " + _tinted(f" {kind} ".replace(" ", "\N{NO-BREAK SPACE}"), TINTS[kind]) for kind in kinds
        )
        lines.append(f"{number:3} {_tinted(text, TINTS[kinds[0]] if kinds else None)}  <i>{tags}</i>")
    return Markup(_box("Source", lines))


def rewritten(kernel: Kernel, values: Mapping[str, object], method: Method) -> Markup:
    """The PTX before and after, as a GPU gets it, with divisions and holes marked."""
    after = rewrite(kernel.analysis, kernel.signature.bits(values), method).module.kernel
    functions = {
        "Original": kernel.program.module.kernel,
        "Recompiled" if method == "recompile" else "Template": after,
    }
    boxes = []
    for title, function in functions.items():
        items, lines = function.listing(), []
        names = [item.name for item in items if not isinstance(item, str)]
        for item in items:
            if isinstance(item, str):
                lines.append(html.escape(f"{item}:"))
                continue
            tint = TINTS["division"] if item.name in ("div", "rem") else _HOLE_TINT * (PREFIX in str(item))
            lines.append("  " + _tinted(str(item).replace(f"{function.name}_", ""), tint))
        counts = (len(names), names.count("div") + names.count("rem"), names.count("bra"))
        boxes.append(_box(title, lines, 330, "{} instructions, {} div or rem, {} bra".format(*counts)))
    return Markup(f'<div style="display:flex;gap:16px">{"".join(boxes)}</div>')


def patched_code(template: str, patched: str, meanings: Mapping[str, str]) -> Markup:
    """The instructions that differ between two disassemblies, with the bytes that were written."""
    lines = [f"{'at':4}  {'template':24} {'first 8 bytes':23}  {'patched':22} the hole holds"]
    kernel_only = (
        re.sub(r"(?s)\.text\.binopt_witness:.*?(\.section|\Z)", "", text) for text in (template, patched)
    )
    before, after = map(_DISASSEMBLED.findall, kernel_only)
    for (address, old, _), (_, new, word) in zip(before, after, strict=True):
        if hole := re.search(rf"{PREFIX}\d+", old):
            content = bytes.fromhex(word)[::-1]
            shown = f"{content[:4].hex(' ')} {_tinted(content[4:].hex(' '), _HOLE_TINT)}"
            short = re.sub(r"32@lo\(binopt_(\w+)\)", r"\1", old)
            left, right = html.escape(f"{short:24}"), html.escape(f"{new:22} {meanings[hole[0]]}")
            lines.append(f"{address}  {left} {shown}  {right}")
    return Markup(_box(f"{len(lines) - 1} of {len(before)} machine instructions were patched", lines))


def swap(table: pd.DataFrame) -> figures.Chart:
    figure, (panel,) = figures.chart(table["origin"])
    figures.title(panel, "Every launch of one running program")
    for method, rows in table.groupby("method", sort=False):
        label = f"{method}: median {rows['time_us'].median():,.0f} us"
        panel.plot(rows["launch"], rows["time_us"], ".", color=_METHOD_COLOURS[str(method)], label=label)
    slowest_us = table.groupby("method")["time_us"].median().max()  # however few launches it had
    panel.set(xlabel="launch", ylabel="time (us)", ylim=(0, 1.6 * slowest_us))
    figures.legend(panel)
    return figure


def speedups(table: pd.DataFrame, by: str, title: str) -> figures.Chart:
    """Our variants for each value of the column `by`. Torch is left to a table: it is off this scale."""
    rows = table[~table["variant"].isin(["original", "torch", "paper"])]
    figure, (panel,) = figures.chart(rows["origin"], height_in=1.1 + 0.16 * len(rows))
    figures.title(panel, title)
    figures.bars(panel, rows, by, "speedup", "variant")
    panel.axvline(1, color="#555555", linewidth=0.8, zorder=0)
    panel.set_xlabel("speedup over the original kernel")
    return figure


def five_layers(table: pd.DataFrame) -> figures.Chart:
    """The means of `experiments.binopt.five_layers`, beside the paper's."""
    means = table[table["layer"] == "mean"]
    ours = means[means["variant"].isin(["patched", "settled"])]
    paper = means[means["variant"] == "paper"].assign(kernel="five layers\non a GPU")
    figure, panels = figures.chart(ours["origin"], paper["origin"], width_in=9.5, height_in=3.2)
    titles = ("Ours: geometric mean over the layers", "The paper")
    for panel, rows, title in zip(panels, (ours, paper), titles, strict=True):
        figures.title(panel, title)
        figures.bars(panel, rows, "kernel", "speedup", "variant" if rows is ours else None)
        panel.axvline(1, color="#555555", linewidth=0.8, zorder=0)
        panel.set_xlim(0, 1.15 * max(ours["speedup"].max(), 1.2))
        panel.set_ylim(ours["kernel"].nunique() - 0.5, -0.5)
    return figure


def break_even(table: pd.DataFrame) -> figures.Chart:
    """Time saved against launches, for rows of `experiments.binopt.break_even`."""
    figure, (panel,) = figures.chart(table["origin"], fast=True)
    figures.title(panel, "Time saved, less the time to make the variant")
    end = 2 * max([count for count in table["launches"] if math.isfinite(count)], default=50)
    for row in table.to_dict("records"):
        pays = f"pays from launch {row['launches']:,.0f}" if math.isfinite(row["launches"]) else "never pays"
        label = f"{row['variant']}: ready in {row['ready_ms']:.3g} ms, {pays}"
        panel.plot([0, end], [-row["ready_ms"], end * row["saved_us"] / 1e3 - row["ready_ms"]], label=label)
    panel.axhline(0, color="#555555", linewidth=0.8)
    panel.set(xlabel="launches", ylabel="net gain (ms)")
    figures.legend(panel, "lower right")
    return figure
