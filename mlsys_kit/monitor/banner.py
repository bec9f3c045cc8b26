"""IPM's banner: a whole run on one screen of text."""

from __future__ import annotations

import textwrap
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import pandas as pd

from mlsys_kit.monitor.events import OVERFLOW

if TYPE_CHECKING:
    from mlsys_kit.monitor.profile import Profile

WIDTH = 100
TOTALS = {
    "wall_s": "wall clock",
    "gpu_busy_s": "GPU busy",
    "gpu_compute_s": "  computing",
    "gpu_copy_s": "  copying",
    "copy_overlap_s": "    while computing",
    "gpu_comm_s": "  communicating",
    "comm_overlap_s": "    while computing",
    "sync_wait_s": "host in explicit syncs",
    "host_idle_s": "host idle in blocking copies",
    "input_wait_s": "host waiting for input",
    "host_comm_s": "host in communication calls",
}


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if abs(seconds) >= 1 else (1e3, "ms") if abs(seconds) >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:,.{2 if unit == 's' else 1}f} {unit}"


def size(size_bytes: float) -> str:
    power = min(max(int(size_bytes).bit_length() - 1, 0) // 10, 4)
    return f"{size_bytes / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}" if size_bytes else ""


def percent(share: float) -> str:
    return f"{share:.1%}" if pd.notna(share) else ""


def headline(profile: Profile) -> str:
    count, ranks = len(profile.logs), profile.ranks
    parts = [f"{count} rank{'s' * (count > 1)}"]
    if (on_gpu := ranks.gpu_utilisation.notna()).any():
        parts += [f"GPU utilisation {ranks.gpu_busy_s[on_gpu].sum() / ranks.wall_s[on_gpu].sum():.1%}"]
    else:
        parts += ["no GPU work recorded"]
    parts += [f"load imbalance {profile.imbalance:.1%}"] if count > 1 else []
    return "; ".join(parts)


def totals(profile: Profile) -> list[tuple[str, ...]]:
    """Label, mean, min, max and share of the wall clock, for the totals that are not zero."""
    columns = dict(zip(profile.ranks.columns, profile.ranks.to_numpy().T, strict=True))
    wall_s = columns["wall_s"].mean() or float("nan")
    return [
        (label, *map(duration, (times.mean(), times.min(), times.max())), percent(times.mean() / wall_s))
        for column, label in TOTALS.items()
        if (times := columns[column]).any() or column == "wall_s"
    ]


def findings(profile: Profile) -> list[tuple[str, str]]:
    """Each piece of advice, as what was found and what to do."""
    found = []
    for row in _rows(profile.advice()):
        place = [
            f"rank {row.rank}" * (len(profile.logs) > 1),
            row.region and f"region {row.region}",
            row.site,
        ]
        where = ", ".join(filter(None, place))
        saving = f"{row.fault}: could save {duration(row.saving_s)} ({row.wall_share:.0%})"
        found.append((f"{saving}; {where}" if where else saving, row.fix))
    return found


def banner(profile: Profile, rows: int, advice: bool) -> str:
    lines = [
        " ".join(filter(None, ["monitor:", profile.logs[0].program, f"({profile.origin})"])),
        headline(profile),
    ]
    for note in profile.notes:
        lines += textwrap.wrap(note, WIDTH, initial_indent="! ", subsequent_indent="  ")
    layout = "{:<30}{:>12}{:>12}{:>12}{:>10}" if len(profile.logs) > 1 else "{0:<30}{1:>12}{4:>10}"
    heading = ("", "mean" if len(profile.logs) > 1 else "time", "min", "max", "of wall")
    lines += ["", *(layout.format(*row) for row in [heading, *totals(profile)])]

    summary = profile.summary
    if len(summary):
        layout = "{:<7}{:<40.39}{:>11}{:>11}{:>9}{:>11}" + "{:>11}" * (len(profile.logs) > 1)
        lines += ["", layout.format("kind", "name", "count", "total", "of wall", "bytes", "imbalance")]
        # Overflow is never cut off the list.
        for row in _rows(summary, (summary.index < rows) | (summary.name.to_numpy() == OVERFLOW)):
            figures = (
                duration(row.total_s),
                percent(row.wall_share),
                size(row.size_bytes),
                percent(row.imbalance),
            )
            lines.append(layout.format(row.kind, row.name.removeprefix("void "), f"{row.count:,}", *figures))
        lines += [f"and {len(summary) - rows:,} more in profile.summary"] * (len(summary) > rows)

    if advice:
        found = findings(profile)
        lines += [""] if found else ["", "No fault found."]
        for number, (finding, fix) in enumerate(found, 1):
            lines += [f"{number}. {finding}", *(f"   {line}" for line in textwrap.wrap(fix, WIDTH - 3))]
    return _printable(lines)


def changes(comparison: pd.DataFrame, rows: int = 25) -> str:
    layout = "{:<7}{:<40.39}{:>12}{:>12}{:>12}"
    lines = [layout.format("kind", "name", "before", "after", "change")]
    for kind, name, *times_s in comparison.head(rows).itertuples(index=False):
        lines.append(layout.format(kind, name, *map(duration, times_s)))
    return _printable(lines)


def _rows(table: pd.DataFrame, chosen: Any = slice(None)) -> list[Any]:
    """As `table[chosen].itertuples()`, which takes longer to set up than a short run takes to watch."""
    return [SimpleNamespace(**dict(zip(table.columns, row, strict=True))) for row in table.to_numpy()[chosen]]


def _printable(lines: list[str]) -> str:
    """A name must not be able to send escape codes to a terminal."""
    return "\n".join("".join(c if c.isprintable() else "?" for c in line).rstrip() for line in lines)
