"""The Python values that a trace has built in, such as a dropout rate or an entry of a config.

From the model we follow members, containers and functions, and each attribute or global that their code
names. So a list of losses that only the training loop touches costs no new trace.
"""

import dis
import enum
import functools
import itertools
import logging
import operator
import sys
import types
from collections import UserDict, UserList, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mlsys_kit.placement import private

_CONSTANTS = (int, float, complex, str, bytes, type(None), np.generic, enum.Enum, torch.dtype, torch.device)
_PLAIN = (int, float, str, tuple, types.FunctionType, type(None))  # on a module, these count though unnamed
_CALLED_BY_PYTHON = {"forward", "__call__", "__getattr__", "__getitem__", "__iter__", "__len__", "__bool__"}
_READS_ANY_NAME = {"getattr", "vars", "__dict__", "asdict", "astuple"}
_WRAPPERS = (types.MethodType, functools.partial, property, staticmethod, classmethod)
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "mlsys_kit"}
_IN_CODE = "<code>"  # starts the path of what is reached through a function, and not held by the model
_kind_of_tensor = operator.attrgetter("requires_grad", "dtype")


@dataclass(frozen=True)
class _Identity:
    address: int
    thing: Any = field(compare=False)  # kept alive, so that nothing else takes its address


class Settings:
    """A model's settings at one moment. Moments with equal `key`s can share a trace."""

    def __init__(self, model: nn.Module, earlier: "Settings | None" = None) -> None:
        """The names that were met at an `earlier` moment save going over the model twice."""
        self._names: set[str] = set(earlier._names if earlier else _CALLED_BY_PYTHON)
        known = 0
        self._modules = set(map(id, model.modules()))
        while known < len(self._names):  # a method met late may name an attribute of an object met early
            known = len(self._names)
            self._found: dict[str, Any] = {}  # by path
            self._paths: dict[int, str] = {}
            self._views: list[Collection[Any]] = []  # live: they show what a container holds now
            self._readers: list[Callable[[], Any]] = []
            self.tensors: list[Tensor] = []
            self._arrays: list[np.ndarray] = []
            self._waiting: deque[tuple[str, Any]] = deque([("", model)])
            while self._waiting:
                path, thing = self._waiting.popleft()
                self._found[path] = self._describe(path, thing)
        self._objects_then, self._facts_then = list(self._objects()), self._facts()

    @functools.cached_property
    def key(self) -> frozenset[Any]:
        return frozenset(self._found.items())  # which, unlike a tuple, is hashed only once

    @property
    def numbers(self) -> dict[str, Any]:
        """The counters and flags that the model holds, by path."""
        held = ((path, found) for path, found in self._found.items() if not path.startswith(_IN_CODE))
        return {path: found for path, found in held if found[0] in (int, float, bool)}

    def still_hold(self) -> bool:
        """True if nothing was touched. This runs on every call, so all its loops are in C."""
        same_objects = map(operator.is_, self._objects(), self._objects_then)
        return self._facts() == self._facts_then and all(same_objects)

    def _objects(self) -> Iterable[Any]:
        return itertools.chain(*self._views, map(operator.call, self._readers))

    def _facts(self) -> list[Any]:
        return [*map(len, self._views), *map(_kind_of_tensor, self.tensors), *map(_digest, self._arrays)]

    def _describe(self, path: str, thing: Any) -> tuple[Any, ...]:
        """What a trace may assume of a thing. Its parts join those that wait to be described."""
        if isinstance(thing, _CONSTANTS):
            return type(thing), repr(thing) if isinstance(thing, float) else thing  # NaN must equal itself
        if isinstance(thing, tuple):
            self._waiting += ((f"{path}[{index}]", item) for index, item in enumerate(thing))
            return type(thing), len(thing)
        if (first := self._paths.setdefault(id(thing), path)) != path:  # as tied weights are
            return "the same as", first
        if isinstance(thing, dict | UserDict):
            self._views += thing.keys(), thing.values()
            self._waiting += ((f"{path}[{key!r}]", value) for key, value in thing.items())
            contents: Any = tuple(thing)
        elif isinstance(thing, list | UserList | deque | set):
            self._views.append(thing)
            self._waiting += ((f"{path}[{index}]", item) for index, item in enumerate(thing))
            contents = len(thing)
        elif isinstance(thing, np.ndarray):
            self._arrays.append(thing)
            contents = _digest(thing)
        else:
            contents = _Identity(id(thing), thing)
        if isinstance(thing, Tensor):
            self.tensors.append(thing)
            return contents, *signature(thing)
        self._follow(path, thing)
        return type(thing), contents

    def _follow(self, path: str, thing: Any) -> None:
        if isinstance(thing, types.FunctionType):
            self._follow_function(f"{_IN_CODE}{path}", thing)
        elif isinstance(thing, _WRAPPERS):
            for part in ("__self__", "__func__", "func", "args", "keywords", "fget"):
                self._waiting.append((f"{path}.{part}", getattr(thing, part, None)))
        elif isinstance(thing, types.ModuleType):
            if not _is_library(thing.__name__):
                self._watch_named(path, vars(thing), self._names)
        elif isinstance(thing, type):
            for depth, base in enumerate(thing.__mro__):
                if not _is_library(base.__module__):
                    self._watch_named(f"{_IN_CODE}{path}.{depth}", vars(base), self._names)
        elif not isinstance(thing, logging.Logger):  # one logger leads to all the others
            self._follow_object(path, thing)

    def _follow_function(self, path: str, function: types.FunctionType) -> None:
        self._waiting.append((f"{path}.defaults", (function.__defaults__, function.__kwdefaults__)))
        for number, cell in enumerate(function.__closure__ or ()):
            self._watch(f"{path}.{number}", functools.partial(_cell_contents, cell))
        if not _is_library(function.__globals__.get("__name__", "")):
            names, global_names = _names_in(function.__code__)
            self._names |= names
            self._watch_named(path, function.__globals__, global_names)

    def _follow_object(self, path: str, thing: Any) -> None:
        kind, attributes = type(thing), getattr(thing, "__dict__", {})
        slots, is_torchs = _traits(kind)  # type: ignore[arg-type]
        any_name = not self._names.isdisjoint(_READS_ANY_NAME)
        prefix, is_module = f"{path}." if path else "", isinstance(thing, nn.Module)
        parts = [
            (name, value)
            for name, value in attributes.items()
            if (name in self._names or name == "__wrapped__")
            or ((is_torchs or any_name) and not name.startswith("_"))
            or (is_module and isinstance(value, _PLAIN))
        ]
        self._views.append(attributes.values())
        if is_module:
            for table in private.tables(thing):
                self._views.append(table.values())
                parts += table.items()
        for name, value in parts:
            if isinstance(value, Tensor) and id(thing) in self._modules:
                # A trace reads such a tensor afresh on each call, so another of its kind will do.
                self.tensors.append(value)
                first = self._paths.setdefault(id(value), f"{prefix}{name}")
                self._found[f"{prefix}{name}"] = first, *signature(value)
            else:
                self._waiting.append((f"{prefix}{name}", value))
        for name in slots:
            if any_name or name in self._names:
                self._watch(f"{prefix}{name}", functools.partial(getattr, thing, name, None))
        self._waiting.append((f"{prefix}__class__", kind))

    def _watch_named(self, path: str, table: Mapping[str, Any], names: Collection[str]) -> None:
        for name in sorted(table.keys() & names):
            self._watch(f"{path}.{name}", functools.partial(table.get, name))

    def _watch(self, path: str, read: Callable[[], Any]) -> None:
        self._readers.append(read)
        self._waiting.append((path, read()))


def signature(value: Any) -> tuple[Any, ...]:
    """All that a trace assumes of an argument."""
    if isinstance(value, Tensor):
        return value.shape, value.layout is torch.strided and value.stride(), value.dtype, value.requires_grad
    return type(value), value


def _digest(array: np.ndarray) -> tuple[Any, ...]:
    return array.shape, hash(array.tobytes())


def _cell_contents(cell: types.CellType) -> Any:
    return None if cell == types.CellType() else cell.cell_contents


def _is_library(module: str) -> bool:
    """Whether its code is taken to read only what it is given."""
    return module.partition(".")[0] in _LIBRARIES and not module.startswith("mlsys_kit.workloads")


@functools.lru_cache(maxsize=1024)
def _traits(kind: type) -> tuple[list[str], bool]:
    """A class's slots, and whether code of torch's, whose names we do not collect, reads its attributes."""
    own = (base for base in kind.__mro__ if not _is_library(base.__module__))
    slots = [
        name for base in own for name, x in vars(base).items() if isinstance(x, types.MemberDescriptorType)
    ]
    return slots, any(base.__module__.startswith("torch.") and base is not nn.Module for base in kind.__mro__)


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> tuple[set[str], set[str]]:
    """All the names that the code and the functions inside it mention, and those of them that are globals."""
    names = {*code.co_names, *(each for each in code.co_consts if isinstance(each, str))}
    global_names = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            more, more_globals = _names_in(inner)
            names, global_names = names | more, global_names | more_globals
    return names, global_names
