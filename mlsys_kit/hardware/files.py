"""The folders that ship with the package, and writes that cannot be seen half done."""

import shutil
import uuid
from pathlib import Path
from typing import Literal

_PACKAGE = Path(__file__).resolve().parents[1]


def shipped(folder: Literal["data", "notebooks"]) -> Path:
    """A wheel carries these inside the package; a checkout has them beside it."""
    inside = _PACKAGE / folder
    return inside if inside.is_dir() else _PACKAGE.parent / folder


def write_atomically(path: Path, content: bytes) -> None:
    """A reader sees the old file or the new one, even if this process dies. Links and permissions stay."""
    if path.exists() and not path.is_file():  # a pipe or a device is written to, never replaced
        path.write_bytes(content)
        return
    target = path.resolve()
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            file.write(content)
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None  # the user's name, not ours
    finally:
        if partial.exists():
            partial.unlink()
