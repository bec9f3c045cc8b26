"""The labs' sources, and which exercises each one sets."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mlsys_kit.hardware.files import shipped

CHECK_LINE = re.compile(r"^exercises\.(\w+)\.check\((\w+)\)$", re.MULTILINE)
_IMPORT = re.compile(r"^from (mlsys_kit\.lab\.\w+) import .*\bexercises\b", re.MULTILINE)


@dataclass(frozen=True)
class Task:
    """The student's `function` is checked by the Exercise called `exercise` in `module`."""

    module: str
    exercise: str
    function: str


def sources(prefixes: Sequence[str] = ()) -> list[Path]:
    """Every lab, or those whose names start with one of `prefixes`."""
    every = sorted((shipped("notebooks") / "source").glob("*.py"))
    for prefix in prefixes:
        if not any(source.name.startswith(prefix) for source in every):
            raise ValueError(f"No lab starts with {prefix}. There are: {', '.join(s.stem for s in every)}")
    return [source for source in every if not prefixes or source.name.startswith(tuple(prefixes))]


def tasks(source: Path) -> list[Task]:
    text = source.read_text(encoding="utf-8")
    return [Task(f"{_IMPORT.findall(text)[0]}.exercises", *names) for names in CHECK_LINE.findall(text)]
