"""The Python state that traced code can reach, and a quick check that it has not changed.

A trace builds in every Python value that it read. From the roots we follow containers, modules and functions,
and each attribute or global that their code names. So a list of losses that only the training loop touches
costs no new trace.
"""

import contextlib
import dis
import logging
import os
import sys
import sysconfig
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from functools import lru_cache, partial
from itertools import chain, compress, groupby
from operator import call, delitem, getitem, is_not, setitem
from pathlib import Path
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, NoneType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

# Python values that mean the same whenever they are equal.
CONSTANTS = (int, float, complex, str, bytes, range, NoneType, Enum, np.generic, torch.dtype, torch.device)
_INDEXED = (dict, list, deque)
CONTAINERS = (*_INDEXED, set, np.ndarray)

_ABSENT = object()
_ALWAYS_NAMED = {"forward", "backward", "training", "__wrapped__"}
_CALLED_BY_PYTHON = {"__call__", "__getattr__", "__getitem__", "__iter__", "__len__", "__bool__"}
_READS_ANY_NAME = {"getattr", "vars", "__dict__", "asdict", "astuple"}
_WRAPPERS = (MethodType, partial, property, staticmethod, classmethod)
_WRAPPED = ("__self__", "__func__", "func", "args", "keywords", "fget")
_MEMBERS = ("_parameters", "_buffers", "_modules", "_forward_pre_hooks", "_forward_hooks", "_backward_hooks")

_CORE = {"torch", "numpy", "collections", *sys.builtin_module_names}
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + os.sep, "<frozen")
_OURS = Path(__file__).parents[1]
_LIBRARIES = tuple(f"{folder}{os.sep}" for folder in (*torch.__path__, *np.__path__, _OURS))
_APPLICATIONS = tuple(f"{_OURS / package}{os.sep}" for package in ("workloads", "experiments", "lab"))


class Place(NamedTuple):
    """Where a value was found."""

    owner: int  # the index of the place whose value has this one; -1 for a root
    key: Any
    value: Any
    is_item: bool = False  # reached as owner[key], and not as owner.key
    holder: Any = None  # the dict, list, cell, class or object with slots; None if it cannot change
    read: Any = None  # a function that gives what is there now

    def write(self, value: Any) -> None:
        put, remove = (setitem, delitem) if isinstance(self.holder, _INDEXED) else (setattr, delattr)
        remove(self.holder, self.key) if value is _ABSENT else put(self.holder, self.key, value)


class Reach:
    """Every place that code can reach from the roots, nearest first, and what each holds now."""

    def __init__(self, roots: Iterable[Any], names: Iterable[str] = ()) -> None:
        """`names` that an earlier walk met save going over everything twice."""
        self.names = {*_ALWAYS_NAMED, *_CALLED_BY_PYTHON, *names}
        known = 0
        while known < len(self.names):  # a method met late may name an attribute of an object met early
            known = len(self.names)
            self.places = [Place(-1, "", root) for root in roots]
            self.containers: list[Any] = []
            self.first: dict[int, int] = {}  # by id, the index of the first place that holds a thing
            for index, place in enumerate(self.places):  # which grows meanwhile
                thing = place.value
                if issubclass(type(thing), CONSTANTS):  # several times quicker than isinstance
                    continue
                if isinstance(thing, tuple) or self.first.setdefault(id(thing), index) == index:
                    self.visit(index, thing)

    def visit(self, at: int, thing: Any) -> None:
        """Add the places of the thing at index `at`."""
        if isinstance(thing, FunctionType):
            self._visit_function(at, thing)
        elif isinstance(thing, _WRAPPERS):
            self.places += [Place(at, part, getattr(thing, part, None)) for part in _WRAPPED]
        elif isinstance(thing, ModuleType):
            if not _is_core(thing.__name__) and not is_library(vars(thing).get("__file__") or ""):
                self.visit_globals(at, vars(thing), vars(thing).keys() & self.names)
        elif isinstance(thing, type):
            if not _is_core(thing.__module__):
                self._look_up(at, vars(thing), sorted(vars(thing).keys() & self.names), holder=thing)
                self.places.append(Place(at, "__bases__", thing.__bases__))
        elif not isinstance(thing, (Tensor, logging.Logger)):  # one logger leads to all the others
            self._visit_items(at, thing)
            self._visit_attributes(at, thing)

    def visit_globals(self, at: int, table: dict[str, Any], names: Iterable[str]) -> None:
        self._look_up(at, table, sorted(names))

    def unnamed(self, thing: Any, attributes: Mapping[str, Any]) -> Iterable[str]:
        """The attributes that count though no code that we follow names them."""
        if isinstance(thing, (UserDict, UserList)):
            yield "data"
        if _is_torchs(thing.__class__) or not self.names.isdisjoint(_READS_ANY_NAME):
            yield from (name for name in attributes if not name.startswith("_"))

    def _visit_function(self, at: int, function: FunctionType) -> None:
        self.places.append(Place(at, "defaults", (function.__defaults__, function.__kwdefaults__)))
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # a cell that is still empty
                self._add(at, cell, "cell_contents", partial(getattr, cell, "cell_contents"))
        if not is_library(function.__code__.co_filename):
            names, global_names = _names_in(function.__code__)
            self.names |= names
            self.visit_globals(at, function.__globals__, global_names)

    def _visit_items(self, at: int, thing: Any) -> None:
        if isinstance(thing, CONTAINERS):
            self.containers.append(thing)
        if isinstance(thing, dict):
            for key in list(thing):
                self._add(at, thing, key, partial(dict.get, thing, key), is_item=True)
        elif isinstance(thing, (list, deque)):
            for index in range(len(thing)):
                self._add(at, thing, index, partial(getitem, thing, index), is_item=True)
        elif isinstance(thing, (tuple, set)):
            self.places += [Place(at, index, item, is_item=True) for index, item in enumerate(thing)]

    def _visit_attributes(self, at: int, thing: Any) -> None:
        kind, slots = type(thing), _slots(thing.__class__)
        if isinstance(attributes := getattr(thing, "__dict__", None), dict):
            self.containers.append(attributes)
            names = attributes.keys() & self.names | {*self.unnamed(thing, attributes)}
            if "__wrapped__" in names and kind.__module__.startswith("mlsys_kit."):
                names = {"__wrapped__"}  # a cf.function's own traces are no concern of ours
            self._look_up(at, attributes, sorted(names))
        if isinstance(thing, nn.Module):
            for members in map(vars(thing).get, _MEMBERS):
                if isinstance(members, dict):  # a scripted module keeps its own in C++
                    self.containers.append(members)
                    self._look_up(at, members, members)
        for name in sorted(slots.keys() & {*self.names, *self.unnamed(thing, slots)}) if slots else ():
            self._add(at, thing, name, partial(getattr, thing, name, _ABSENT))
        if not _is_core(kind.__module__):
            self.places.append(Place(at, "__class__", kind))

    def _look_up(self, at: int, table: Any, names: Iterable[Any], holder: Any = None) -> None:
        for name in names:
            self._add(at, table if holder is None else holder, name, partial(table.get, name, _ABSENT))

    def _add(self, at: int, holder: Any, key: Any, read: Callable[[], Any], is_item: bool = False) -> None:
        self.places.append(Place(at, key, read(), is_item, holder, read))

    def undoing(self) -> Callable[[], None]:
        """A function that puts everything back as it is now, but for the data of tensors and arrays."""
        containers = [each for each in self.containers if not isinstance(each, np.ndarray)]
        copies = [dict(each) if isinstance(each, dict) else list(each) for each in containers]

        def undo() -> None:
            for container, copy in zip(containers, copies, strict=True):
                if len(container) != len(copy) or any(map(is_not, container, copy)):
                    container.clear()
                    (container.update if isinstance(container, dict | set) else container.extend)(copy)
            for place in self.places:
                with contextlib.suppress(TypeError, AttributeError, ValueError):  # read-only, or emptied
                    if place.read and place.read() is not place.value:
                        place.write(place.value)

        return undo


class Check:
    """Whether places and containers still hold what they held. It runs on every call, so it loops in C."""

    def __init__(self, places: Iterable[Place], containers: Sequence[Any]) -> None:
        self._opaque = [each for each in containers if isinstance(each, (set, np.ndarray))]
        self._empty = [each for each in containers if isinstance(each, _INDEXED) and not each]
        self._filled = [each for each in containers if isinstance(each, _INDEXED) and each]
        self._dicts = [each for each in self._filled if isinstance(each, dict)]
        self._outlines_then = self._outlines()
        self._places: list[Place] = []
        self._views: list[Iterable[Any]] = []  # a whole dict or list is read in one go, in half the time
        singles: list[Place] = []
        for _, group in groupby((place for place in places if place.read), lambda place: id(place.holder)):
            run = list(group)
            holder = run[0].holder
            if run[0].is_item and type(holder) in (dict, list) and len(run) == len(holder):
                self._views.append(holder.values() if type(holder) is dict else holder)
                self._places += run
            else:
                singles += run
        self._places += singles
        self._reads, self._values = [p.read for p in singles], [p.value for p in self._places]

    def _outlines(self) -> list[Any]:
        return [*map(len, self._filled), *chain(*self._dicts), *map(outline, self._opaque)]

    def holds(self) -> bool:
        try:
            if any(self._empty) or (self._outlines_then and self._outlines() != self._outlines_then):
                return False
            now = chain(*self._views, map(call, self._reads))
            for place in compress(self._places, map(is_not, now, self._values)):
                if (then := constant_key(place.value)) is None or constant_key(place.read()) != then:
                    return False
        except (ValueError, RuntimeError):  # a cell was emptied, or a dict's new key is a tensor
            return False
        return True


def outline(container: Any) -> Any:
    """What a container's places do not tell: its data, its members or its length."""
    if isinstance(container, np.ndarray):
        return container.shape, hash(container.tobytes())
    return frozenset(container) if isinstance(container, set) else len(container)


def constant_key(value: Any) -> Any:
    """Tells 1 from 1.0 and True, and 0.0 from -0.0, and finds NaN equal to itself. None for other objects."""
    if not issubclass(kind := type(value), CONSTANTS):
        return None
    return kind, repr(value) if issubclass(kind, (float, np.floating)) else value


def is_library(filename: str) -> bool:
    """Whether the code is Python's, torch's, NumPy's or this kit's, which reads only what it is given."""
    standard = filename.startswith(_STANDARD_LIBRARY) and "-packages" not in filename
    return standard or (filename.startswith(_LIBRARIES) and not filename.startswith(_APPLICATIONS))


def _is_core(module: str) -> bool:
    """Whether a module and its classes are taken never to change. By name, since many have no file."""
    return module.partition(".")[0] in _CORE


@lru_cache(maxsize=1024)
def _is_torchs(kind: Any) -> bool:
    """Whether torch's code, whose names we do not collect, reads a class's attributes."""
    return any(base.__module__.startswith("torch.") and base is not nn.Module for base in kind.__mro__)


@lru_cache(maxsize=1024)
def _slots(kind: Any) -> dict[str, Any]:
    members = (item for base in kind.__mro__ if not _is_core(base.__module__) for item in vars(base).items())
    return {name: member for name, member in members if isinstance(member, MemberDescriptorType)}


@lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[set[str], set[str]]:
    """All the names that the code and the functions inside it mention, and those of them that are globals."""
    names = {*code.co_names, *(each for each in code.co_consts if isinstance(each, str))}
    global_names = {each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")}
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            more, more_globals = _names_in(inner)
            names, global_names = names | more, global_names | more_globals
    return names, global_names
