"""Find what students handed in, and read the code out of it. Outputs and metadata are never looked at."""

import gzip
import json
import re
import zlib
from importlib.util import decode_source
from pathlib import Path

MAX_FILE_BYTES = 100_000_000  # a lab with all its pictures is under 2 MB
MAX_CODE_CHARACTERS = 1_000_000  # a lab has under 10,000

_CELL_MARK = re.compile(r"^# ?(?:%%|In\[).*\n", re.MULTILINE)
_OTHER_FORMATS = {b"PK\x03\x04": "a zip archive: unpack it", b"%PDF": "a PDF", b"<": "a web page"}


def find(folder: Path) -> list[Path]:
    """Every visible file at any depth, whatever its name, so that no student goes missing from the grades."""
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder")
    return sorted(
        path
        for path in folder.rglob("*")
        if path.is_file() and not any(map(_is_hidden, path.relative_to(folder).parts))
    )


def code_cells(path: Path) -> list[str]:
    """From a notebook, or from one exported as a script. A ValueError says why a file is neither."""
    content = _content(path)
    is_script = path.name.lower().removesuffix(".gz").removesuffix(".txt").endswith(".py")
    cells = _script_cells(content) if is_script else _notebook_cells(content)
    if sum(map(len, cells)) > MAX_CODE_CHARACTERS:
        raise ValueError(f"It has over {MAX_CODE_CHARACTERS:,} characters of code.")
    return cells


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__")


def _content(path: Path) -> bytes:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"It cannot be read: {error}") from None
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"It is over {MAX_FILE_BYTES:,} bytes. Clear its outputs and save it again.")
    if not content.strip():
        raise ValueError("It is empty.")
    for start, kind in _OTHER_FORMATS.items():
        if content.lstrip().startswith(start):
            raise ValueError(f"It is not a notebook but {kind}.")
    return content


def _script_cells(content: bytes) -> list[str]:
    try:
        return _CELL_MARK.split(decode_source(content))
    except (SyntaxError, UnicodeError):
        raise ValueError("It is a script that is not saved as UTF-8.") from None


def _notebook_cells(content: bytes) -> list[str]:
    try:
        cells = json.loads(content)["cells"]  # json reads UTF-8, 16 and 32, with or without a BOM
        return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    except UnicodeError:
        raise ValueError("It is not a notebook, or is not saved as UTF-8.") from None
    except ValueError as error:
        raise ValueError(f"It is not a notebook, or its JSON is cut off or damaged: {error}") from None
    except RecursionError:
        raise ValueError("Its JSON is nested too deeply for a notebook.") from None
    except (KeyError, TypeError):
        raise ValueError("It is JSON, but not a notebook of format 4 with a list of cells.") from None
