"""The logs of all ranks of one run, as DataFrames."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from mlsys_kit.monitor import reading
from mlsys_kit.monitor.events import EVENT, NONE, OVERFLOW, Kind
from mlsys_kit.monitor.log import FINISHED, RUNNING, RankLog, write_logs
from mlsys_kit.monitor.sweep import Totals, timeline_limit
from mlsys_kit.monitor.table import Row

if TYPE_CHECKING:
    import pandas as pd

_LOSSES = {
    "dropped": "records were dropped by CUPTI, and are missing",
    "untimed": "records had no timestamps, and are left out",
    "late": "device records came too late for the busy and overlap times; the table has them",
}


class Profile:
    def __init__(self, logs: Iterable[RankLog], files: Iterable[Path] = ()) -> None:
        self.logs, self.files = sorted(logs, key=lambda log: log.rank), sorted(files)
        if not self.logs:
            raise ValueError("A profile needs the log of at least one rank")
        if len({log.rank for log in self.logs}) < len(self.logs):
            raise ValueError(
                "Two logs have the same rank. To set two runs side by side, use monitor.compare."
            )
        self.origin = self.logs[0].origin
        self.world_size = max(len(self.logs), *(log.world_size for log in self.logs))

    @cached_property
    def missing_ranks(self) -> list[int]:
        return sorted(set(range(self.world_size)) - {log.rank for log in self.logs})

    @cached_property
    def ranks(self) -> pd.DataFrame:
        """One row of totals for each rank."""
        import pandas as pd

        totals = _columns([log.totals for log in self.logs], Totals)
        wall_s, busy_s, span_s = totals["wall_s"], totals["gpu_busy_s"], totals["gpu_span_s"]
        # With NCCL the host only queues a collective; what waits for other ranks is the kernel.
        exposed_s = totals["gpu_comm_s"] - totals["comm_overlap_s"]
        comm_wait_s = np.where(totals["gpu_comm_s"] > 0, exposed_s, totals["host_comm_s"])
        derived = {
            "gpu_idle_s": span_s - busy_s,
            "gpu_utilisation": busy_s / np.where((span_s > 0) & (wall_s > 0), wall_s, np.nan),
            "comm_wait_s": comm_wait_s,
            "work_s": wall_s - comm_wait_s,
            "overflowed": [sum(row.count for row in log.table if row.name == OVERFLOW) for log in self.logs],
        }
        return pd.DataFrame(totals | derived, pd.Index([log.rank for log in self.logs], name="rank"))

    @cached_property
    def calls(self) -> pd.DataFrame:
        """IPM's table. `region` is the path around a row, and a region is itself a row of kind "region"."""
        import pandas as pd

        columns = _columns([row for log in self.logs for row in log.table], Row)
        ranks = np.repeat([log.rank for log in self.logs], [len(log.table) for log in self.logs])
        first = {name: columns[name] for name in ("region", "name", "count", "total_s", "min_s", "max_s")}
        return pd.DataFrame({"rank": ranks, **first, **columns}, copy=False)

    @cached_property
    def summary(self) -> pd.DataFrame:
        """Each call over all ranks, longest first. `imbalance` is the top rank over the mean, less 1."""
        import pandas as pd

        rows = [row for log in self.logs for row in log.table]
        numbers: dict[tuple[str, str], int] = {}
        call = np.array([numbers.setdefault((row.kind, row.name), len(numbers)) for row in rows], int)
        rank = np.repeat(np.arange(len(self.logs)), [len(log.table) for log in self.logs])
        counts, sizes, times_ns = (_column(rows, name) for name in ("count", "size_bytes", "total_ns"))
        pairs, pair = np.unique(rank * len(numbers) + call, return_inverse=True)  # a rank's own calls
        tops_ns = np.zeros(len(numbers), np.int64)
        np.maximum.at(tops_ns, pairs % max(len(numbers), 1), _sums(pair, times_ns))
        order = np.argsort(-_sums(call, times_ns), kind="stable")
        counts, sizes, totals_ns = (_sums(call, values)[order] for values in (counts, sizes, times_ns))
        kinds, names = np.array(list(numbers), object).reshape(-1, 2)[order].T
        wall_ns = sum(log.totals.wall_ns for log in self.logs) or np.nan
        figures = {"count": counts, "size_bytes": sizes, "total_s": totals_ns / 1e9}
        imbalance = tops_ns[order] / np.where(totals_ns, totals_ns, np.nan) * len(self.logs) - 1
        shares = {"wall_share": totals_ns / wall_ns, "imbalance": imbalance}
        return pd.DataFrame({"kind": kinds, "name": names, **figures, **shares})

    @property
    def imbalance(self) -> float:
        """The busiest rank's work over the mean, less 1. Work is all but waiting for other ranks."""
        work_s = self.ranks.work_s
        return float(work_s.max() / work_s.mean() - 1) if work_s.mean() > 0 else 0.0

    @cached_property
    def matrix(self) -> pd.DataFrame:
        """Bytes sent point to point, from the rank of each row to the rank of each column."""
        return self.matrix_of_blocks(1)

    def matrix_of_blocks(self, block: int) -> pd.DataFrame:
        """`matrix` with each `block` neighbouring ranks together, for jobs whose square is too large."""
        import pandas as pd

        sends = self.calls[(self.calls.kind == "send") & (self.calls.partner != NONE)]
        everyone = np.unique(np.concatenate([self.ranks.index, sends.partner]) // block * block)
        cells = tuple(np.searchsorted(everyone, sends[end] // block * block) for end in ("rank", "partner"))
        matrix = np.zeros((len(everyone), len(everyone)), np.int64)
        np.add.at(matrix, cells, sends.size_bytes.to_numpy())
        axes = pd.Index(everyone, name="rank"), pd.Index(everyone, name="partner")
        return pd.DataFrame(matrix, *axes, copy=False)

    @cached_property
    def timeline(self) -> pd.DataFrame:
        """The events that were kept, on one clock that starts at the first of them."""
        import pandas as pd

        events = np.frombuffer(b"".join(log.timeline for log in self.logs), EVENT)
        counts = [len(log.timeline) // EVENT.itemsize for log in self.logs]
        kinds = np.array([kind.name.lower() for kind in Kind], object)
        texts = np.array([text for log in self.logs for text in log.texts], object)
        first_texts = np.repeat(np.cumsum([0, *(len(log.texts) for log in self.logs[:-1])]), counts)
        epochs_ns = np.repeat([log.epoch_ns for log in self.logs], counts)
        epochs_ns -= (events["start_ns"] + epochs_ns).min() if len(events) else 0
        return pd.DataFrame(
            {
                "rank": np.repeat([log.rank for log in self.logs], counts),
                "kind": kinds[events["kind"]],
                **{field: texts[first_texts + events[field]] for field in ("name", "region", "site")},
                **{field: events[field] for field in ("thread", "device", "stream", "partner", "size_bytes")},
                **{f"{end}_s": (events[f"{end}_ns"] + epochs_ns) / 1e9 for end in ("start", "end")},
            }
        )

    @cached_property
    def notes(self) -> list[str]:
        """All that the figures lack: missing ranks, early ends, lost records."""
        about: dict[str, list[int]] = {"Missing: no log.": self.missing_ranks} if self.missing_ranks else {}
        for log in self.logs:
            ending = {
                FINISHED: [],
                RUNNING: ["Did not finish: killed, or still running. Figures are from its last checkpoint."],
            }
            for note in ending.get(log.ending, [f"Did not finish: {log.ending}."]) + log.notes:
                about.setdefault(note, []).append(log.rank)
        notes = [f"{_ranks_in_words(ranks)}. {note}" for note, ranks in about.items()]
        losses = {**_LOSSES, "overflowed": f"events found the table full, and are in its {OVERFLOW} rows"}
        counts = {words: self.ranks[name].to_numpy().sum() for name, words in losses.items()}
        return notes + [f"{count:,} {words}." for words, count in counts.items() if count]

    def advice(self) -> pd.DataFrame:
        """Faults, with the one whose fix could save most first. Empty for a clean run."""
        from mlsys_kit.monitor.advice import advise

        return advise(self)

    def banner(self, rows: int = 12, advice: bool = True) -> str:
        from mlsys_kit.monitor.banner import banner

        return banner(self, rows, advice)

    def html(self, against: Profile | None = None) -> str:
        """One self-contained page, which can also compare this run with an earlier one."""
        from mlsys_kit.monitor.export import page

        return page(self, None if against is None else compare(against, self))

    def save(self, path: str | os.PathLike[str]) -> None:
        """By the suffix: .html is the report, .csv is `calls`, and any other is a log that `load` reads."""
        from mlsys_kit.monitor import export

        path = Path(path)
        if path.suffix.lower() in (".html", ".csv"):
            export.write_text(path, self.html() if path.suffix.lower() == ".html" else export.csv(self.calls))
        else:
            write_logs(path / "profile.json" if path.is_dir() else path, self.logs)

    def save_timeline(self, path: str | os.PathLike[str]) -> None:
        """A JSON trace that Perfetto opens."""
        from mlsys_kit.monitor.export import write_perfetto

        if self.timeline.empty:
            raise ValueError(
                "This run kept no timeline. Ask for one with Monitor(timeline=True) or --timeline."
            )
        write_perfetto(Path(path), self.timeline)

    def __repr__(self) -> str:
        return self.banner()


def load(path: str | os.PathLike[str], timeline: int = True) -> Profile:
    """A file or folder of our logs or of PyTorch profiler traces. For traces, `timeline` is as in Monitor."""
    return Profile(*reading.read(Path(path).expanduser(), timeline_limit(timeline)))


def merge(profiles: Iterable[Profile]) -> Profile:
    """The profiles of a run's ranks, as one."""
    return Profile(log for profile in profiles for log in profile.logs)


def compare(before: Profile, after: Profile) -> pd.DataFrame:
    """Seconds per rank in two runs: the totals, and then the calls, with the largest change first."""
    import pandas as pd

    def side_by_side(old: pd.Series, new: pd.Series) -> pd.DataFrame:
        table = pd.concat({"before_s": old, "after_s": new}, axis=1).fillna(0.0)
        return table.assign(change_s=table.after_s - table.before_s)[table.any(axis=1)]

    runs = before, after
    totals = side_by_side(*(run.ranks.filter(regex="_s$").mean() for run in runs))
    totals.index = pd.MultiIndex.from_product([["total"], totals.index], names=["kind", "name"])
    calls = side_by_side(*(run.summary.set_index(["kind", "name"]).total_s / len(run.logs) for run in runs))
    return pd.concat([totals, calls.sort_values("change_s", key=abs, ascending=False)]).reset_index()


def _columns(rows: list, layout: type[msgspec.Struct]) -> dict[str, np.ndarray]:
    """Whole nanoseconds add up exactly, and seconds are what people read."""
    columns: dict[str, np.ndarray] = {}
    for name, kind in layout.__annotations__.items():
        values = _column(rows, name, object if kind is str else np.int64)
        columns.update({f"{name[:-3]}_s": values / 1e9} if name.endswith("_ns") else {name: values})
    return columns


def _column(rows: list, name: str, dtype: type = np.int64) -> np.ndarray:
    return np.fromiter(map(attrgetter(name), rows), dtype, len(rows))


def _sums(group: np.ndarray, values: np.ndarray) -> np.ndarray:
    """As `np.bincount(group, values)`, but in whole numbers."""
    sums = np.zeros(group.max(initial=-1) + 1, np.int64)
    np.add.at(sums, group, values)
    return sums


def _ranks_in_words(ranks: list[int]) -> str:
    """[0, 1, 2, 5] is "Ranks 0-2, 5"."""
    runs = np.split(ranks, np.flatnonzero(np.diff(ranks) > 1) + 1)
    words = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"Rank{'s' if len(ranks) > 1 else ''} {words}"
