"""Students work on copies of the labs, so that no upgrade can overwrite their work."""

import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path

from mlsys_kit.hardware.files import shipped, write_atomically


def copy_labs(folder: Path) -> list[Path]:
    """Copy the labs that `folder` lacks, and return the paths of all of them."""
    folder.mkdir(parents=True, exist_ok=True)
    copies = []
    for notebook in sorted(shipped("notebooks").glob("*.ipynb")):
        copies.append(folder / notebook.name)
        if not copies[-1].exists():
            write_atomically(copies[-1], notebook.read_bytes())
    return copies


def open_labs(folder: Path, options: Sequence[str] = ()) -> None:
    """JupyterLab keeps its defaults: it listens on loopback and asks for a token."""
    if importlib.util.find_spec("jupyterlab") is None:
        sys.exit('JupyterLab is not installed. In a clone of mlsys_kit, run: pip install ".[lab]"')
    from jupyterlab.labapp import LabApp

    try:
        first, *_ = copy_labs(folder)
    except OSError as error:
        sys.exit(f"Cannot put the labs in {folder}: {error.strerror}")
    start = [f"--ServerApp.root_dir={folder.resolve()}", f"--LabApp.default_url=/lab/tree/{first.name}"]
    LabApp.launch_instance([*start, *options])
