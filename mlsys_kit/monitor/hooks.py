"""Ways to get between a program and its libraries. Each is undone when `undo` closes."""

import ctypes
import functools
import gc
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_IMMUTABLE_TYPE = 1 << 8


def wrap(undo: ExitStack, owner: type | ModuleType, name: str, wrapper: Callable[..., Any]) -> None:
    """Make the method `owner.name(*arguments)` call `wrapper(original, *arguments)`."""
    stored, original = vars(owner)[name], getattr(owner, name)

    @functools.wraps(original)
    def method(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    _set(owner, name, staticmethod(method) if isinstance(stored, classmethod) else method)
    undo.callback(_set, owner, name, stored)


def _set(owner: type | ModuleType, name: str, value: object) -> None:
    if not (isinstance(owner, type) and owner.__flags__ & _IMMUTABLE_TYPE):
        setattr(owner, name, value)
        return
    # mpi4py's classes refuse setattr. A subclass would miss every communicator that the program already
    # holds, so we write to the dictionary behind the class, and tell CPython to forget what it had cached.
    gc.get_referents(vars(owner))[0][name] = value
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))


def when_imported(undo: ExitStack, module: str, action: Callable[[], None]) -> None:
    """Act now, or once the program imports `module`. Importing it ourselves would change the program."""
    if module in sys.modules:
        action()
        return

    class Watcher:
        def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
            if name != module:
                return None
            later = sys.meta_path[sys.meta_path.index(self) + 1 :]
            spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
            if spec is not None:
                execute = spec.loader.exec_module

                def execute_and_act(loaded: ModuleType) -> None:
                    execute(loaded)
                    action()

                spec.loader.exec_module = execute_and_act
            return spec

    sys.meta_path.insert(0, watcher := Watcher())
    undo.callback(sys.meta_path.remove, watcher)


def repeat(undo: ExitStack, interval_s: Callable[[], float], action: Callable[[], None]) -> None:
    """Act again and again, in a thread of our own."""
    stopped = threading.Event()

    def loop() -> None:
        while not stopped.wait(interval_s()):
            action()

    thread = threading.Thread(target=loop, name="monitor", daemon=True)
    thread.start()
    undo.callback(thread.join)
    undo.callback(stopped.set)
