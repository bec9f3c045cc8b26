"""What one rank leaves behind, and the versioned JSON file that holds one or more of those."""

import gzip
from pathlib import Path
from typing import Any, Final

import msgspec
import numpy as np

from mlsys_kit.hardware.files import write_atomically
from mlsys_kit.monitor.events import EVENT, Kind
from mlsys_kit.monitor.sweep import Sweep, Totals
from mlsys_kit.monitor.table import Row

FORMAT: Final = "mlsys-kit monitor log"
VERSION: Final = 1
TIMELINE_FORMAT: Final = "mlsys-kit monitor timeline"  # marks our files for Perfetto, which are no traces
FINISHED, RUNNING = "finished", "running"
MAX_RANKS = 1 << 20


class RankLog(msgspec.Struct, kw_only=True):
    rank: int = 0
    world_size: int = 1
    program: str = ""
    origin: str
    date: str = ""
    ending: str = FINISHED  # or RUNNING, or what happened, such as "raised KeyError"
    notes: list[str] = []
    totals: Totals
    table: list[Row]
    timeline: bytes = b""  # an array of EVENT
    texts: list[str] = []  # for the timeline's numbers
    epoch_ns: int = 0  # added to the timeline's times, gives the time since 1970

    def __post_init__(self) -> None:
        if not (0 <= self.rank < MAX_RANKS and self.world_size <= MAX_RANKS):
            raise ValueError(f"rank {self.rank} of {self.world_size} is outside 0 to {MAX_RANKS:,}")
        events = np.frombuffer(self.timeline, EVENT)
        limits = {"kind": len(Kind), **dict.fromkeys(("name", "region", "site"), len(self.texts))}
        if any(((events[field] < 0) | (events[field] >= limit)).any() for field, limit in limits.items()):
            raise ValueError("the timeline is damaged")

    @staticmethod
    def of(sweep: Sweep, wall_ns: int, **fields: Any) -> "RankLog":
        """`sweep` has finished."""
        return RankLog(
            totals=sweep.totals(wall_ns),
            table=sweep.table.rows(),
            timeline=bytes(sweep.timeline.content),
            texts=list(sweep.names.texts) if len(sweep.timeline) else [],
            **fields,
        )


def write_json(path: Path, document: object) -> None:
    content = msgspec.json.encode(document)
    write_atomically(path, gzip.compress(content, 3) if path.suffix.lower() == ".gz" else content)


def write_logs(path: Path, logs: list[RankLog]) -> None:
    write_json(path, {"format": FORMAT, "version": VERSION, "ranks": logs})
