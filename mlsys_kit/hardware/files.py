"""The folders that ship with the package, and writes that cannot be seen half done."""

import uuid
from pathlib import Path
from typing import Literal

_PACKAGE = Path(__file__).resolve().parents[1]


def shipped(folder: Literal["data", "notebooks"]) -> Path:
    """A wheel carries these inside the package; a checkout has them beside it."""
    inside = _PACKAGE / folder
    return inside if inside.is_dir() else _PACKAGE.parent / folder


def write_atomically(path: Path, content: bytes) -> None:
    """A reader sees the old file or the new one, even if this process dies."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
