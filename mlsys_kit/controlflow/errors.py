"""What can go wrong while tracing, and how to point at the user's line."""

import os
import sys
from types import FrameType

from mlsys_kit.hardware.reach import is_library


class TraceError(TypeError):
    """The function is written in a way that no graph can mean. The message says where, and what to do."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"{user_line()}: {problem}")


class Untraceable(Exception):
    """The function is fine, but our graphs cannot hold it. It runs as plain Python instead."""

    def __init__(self, reason: str, line: str | None = None) -> None:
        line = user_line() if line is None else line
        super().__init__(f"{reason} ({line})" if line else reason)


def user_line() -> str:
    frame: FrameType | None = sys._getframe()
    while frame and is_library(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is None:
        return ""
    file = os.path.basename(frame.f_code.co_filename)
    in_cell = file[:-3].isdigit() or file.startswith("<ipython-input")  # as Jupyter and IPython name them
    return f"{'cell' if in_cell else file}, line {frame.f_lineno}"
