"""An experiment's table as a GPU measured it, kept in `data/recordings/` for machines that have none."""

import datetime
import importlib.metadata
import json
import platform
from pathlib import Path
from typing import Literal

import msgspec
import pandas as pd
import torch

from mlsys_kit.hardware import origin
from mlsys_kit.hardware.files import write_atomically

MAX_BYTES = 32_000_000  # the largest table, of every schedule's time, takes under 2 MB
_PACKAGES = ("mlsys-kit", "torch", "triton", "cuda-bindings", "llvmlite", "numba")


class Recording(msgspec.Struct, kw_only=True):
    version: Literal[1]
    hardware: str
    date: datetime.date
    versions: dict[str, str]
    columns: dict[str, list[bool | int | float | str | None]]

    @property
    def table(self) -> pd.DataFrame:
        """What was measured then is recorded now, whatever the file calls it."""
        table = pd.DataFrame(self.columns)
        labels = [origin.as_recorded(str(label), str(self.date)) for label in self.columns["origin"]]
        return table.assign(origin=labels)


def path(data: Path, name: str) -> Path:
    return data / "recordings" / f"{name}.json"


def write(file: Path, table: pd.DataFrame, hardware: str) -> None:
    """Refuses a table that was not measured on `hardware`."""
    if not any(label.startswith(origin.MEASURED) and hardware in label for label in table["origin"]):
        raise ValueError(f"nothing in it was measured on {hardware}: {'; '.join(table['origin'].unique())}")
    columns = {str(name): column.tolist() for name, column in table.items()}
    recording = Recording(
        version=1, hardware=hardware, date=datetime.date.today(), versions=_versions(), columns=columns
    )
    file.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(file, msgspec.json.encode(recording) + b"\n")


def read(file: Path) -> Recording:
    try:
        if file.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES:,} bytes")
        recording = msgspec.convert(json.loads(file.read_bytes()), Recording)
        if "origin" not in recording.columns or len(set(map(len, recording.columns.values()))) > 1:
            raise ValueError("it needs columns of one length, and `origin` among them")
        for name, column in recording.columns.items():
            if len({isinstance(value, str) for value in column if value is not None}) > 1:
                raise ValueError(f"its column {name!r} mixes text and numbers")
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise ValueError(f"{file} is not a recording, as plain JSON of version 1: {error}") from None
    return recording


def _versions() -> dict[str, str]:
    installed = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in _PACKAGES}
    versions = {name: package.version for name, package in installed.items() if package}
    cuda = {"cuda": torch.version.cuda} if torch.version.cuda else {}
    return {"python": platform.python_version(), **versions, **cuda}
