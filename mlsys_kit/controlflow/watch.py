"""What a traced function read from Python, so that the next call can tell whether its graph still holds.

We follow the function's closure and globals, and from there containers, modules, and each attribute that
its code names. A place that held a tensor is read again at every call, so rebinding it costs no new trace.
"""

import contextlib
import dis
import functools
import random
import types
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from mlsys_kit.controlflow.errors import Untraceable, is_library
from mlsys_kit.controlflow.torch_internals import FunctionalTensor, module_tables
from mlsys_kit.controlflow.trace import CONSTANTS

MAX_PLACES = 200_000
MAX_ARRAY_BYTES = 16 * 2**20
_ABSENT = object()
_ALWAYS_NAMED = {"__call__", "forward", "backward", "training", "__getitem__", "__getattr__", "__iter__"}


class _Cell:
    """A closure's cell, in the manner of a dict."""

    def __init__(self, cell: types.CellType) -> None:
        self.cell = cell

    def __getitem__(self, _key: None) -> Any:
        return self.cell.cell_contents

    def __setitem__(self, _key: None, value: Any) -> None:
        self.cell.cell_contents = value


class _Contents:
    """A digest of a set or a NumPy array, which can change while staying the same object and size."""

    def __init__(self, owner: set[Any] | np.ndarray) -> None:
        if isinstance(owner, np.ndarray) and owner.nbytes > MAX_ARRAY_BYTES:
            raise Untraceable("it can reach a NumPy array too large to watch; pass a tensor", "")
        self.owner = owner

    def __getitem__(self, _key: None) -> int:
        owner = self.owner
        return hash(frozenset(owner) if isinstance(owner, set) else (owner.shape, owner.tobytes()))


def _read(holder: Any, key: Any) -> Any:
    try:
        return holder[key]
    except (LookupError, ValueError):
        return _ABSENT


class Snapshot:
    """Every place that some code can reach from the roots, and what each holds now."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.names = set(_ALWAYS_NAMED)
        self.generators: dict[Any, Any] = {each: _state(each) for each in (random, np.random)}
        known = 0
        while known < len(self.names):  # a method met late may name an attribute of an object met early
            known = len(self.names)
            self.places: list[tuple[Any, Any, Any]] = []
            self.containers: list[tuple[Any, Any]] = []  # each with a copy
            seen, waiting = {}, list(roots)
            while waiting:
                thing = waiting.pop()
                if id(thing) not in seen and not isinstance(thing, (torch.Tensor, *CONSTANTS)):
                    seen[id(thing)] = thing
                    waiting += self._visit(thing)
                if len(self.places) > MAX_PLACES:
                    raise Untraceable(f"it can reach over {MAX_PLACES:,} Python objects, too many to watch")

    def _note(self, holder: Any, keys: Iterable[Any]) -> list[Any]:
        found = [(holder, key, _read(holder, key)) for key in keys]
        self.places += found
        return [value for _, _, value in found]

    def _visit(self, thing: Any) -> Iterator[Any]:
        if isinstance(thing, set | np.ndarray):
            self._note(_Contents(thing), [None])
        if isinstance(thing, random.Random | np.random.RandomState | np.random.Generator):
            self.generators[thing] = _state(thing)
        elif isinstance(thing, dict | list | deque | set):
            self.containers.append((thing, dict(thing) if isinstance(thing, dict) else list(thing)))
            if not isinstance(thing, set):
                yield from self._note(thing, list(thing) if isinstance(thing, dict) else range(len(thing)))
        elif isinstance(thing, tuple):
            yield from self._note(thing, range(len(thing)))
        elif isinstance(thing, types.FunctionType):
            yield from self._visit_function(thing)
        elif isinstance(thing, types.ModuleType):
            if _is_users(getattr(thing, "__file__", None)):
                yield from self._note(vars(thing), self.names & vars(thing).keys())
        elif isinstance(thing, type):
            for base in thing.__mro__:
                if base.__module__.partition(".")[0] not in ("torch", "builtins"):
                    yield from self._note(vars(base), self.names & vars(base).keys())
        elif isinstance(thing, types.MethodType | functools.partial | property | staticmethod | classmethod):
            parts = ("__self__", "__func__", "func", "args", "keywords", "fget")
            yield from (getattr(thing, part, None) for part in parts)
        else:
            yield from self._visit_object(thing)

    def _visit_function(self, function: types.FunctionType) -> Iterator[Any]:
        for cell in function.__closure__ or ():
            yield from self._note(_Cell(cell), [None])
        yield from (function.__defaults__, function.__kwdefaults__)
        if not is_library(function.__code__.co_filename):
            names, global_names = _names_in(function.__code__)
            self.names |= names
            if _is_users(function.__code__.co_filename):
                yield from self._note(function.__globals__, global_names)

    def _visit_object(self, thing: Any) -> Iterator[Any]:
        attributes = getattr(thing, "__dict__", {})
        named = self.names & attributes.keys()
        if hasattr(
            thing, "__wrapped__"
        ):  # such as another cf.function, whose own state is no concern of ours
            yield thing.__wrapped__
            return
        if isinstance(thing, torch.nn.Module):
            yield from module_tables(thing)
            if any(base.__module__.startswith("torch.") for base in type(thing).__mro__[:-2]):
                named |= {name for name in attributes if not name.startswith("_")}
        if attributes:
            self.containers.append((attributes, dict(attributes)))
        yield from self._note(attributes, named)
        slots = [
            name
            for name in self.names
            if isinstance(getattr(type(thing), name, None), types.MemberDescriptorType)
        ]
        yield from self._note(_Slots(thing), slots)
        yield type(thing)

    def holds_traced_tensor(self) -> bool:
        return any(isinstance(value, FunctionalTensor) for _, _, value in self.places)

    def drawn_from(self) -> list[Any]:
        """Python's and NumPy's random generators that have moved on since."""
        return [each for each, state in self.generators.items() if repr(_state(each)) != repr(state)]

    def restore(self) -> None:
        """Undo what tracing did to Python's state."""
        for generator in self.drawn_from():
            _set_state(generator, self.generators[generator])
        for container, copy in self.containers:
            if len(container) != len(copy):
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(copy)
        for holder, key, value in self.places:
            if _read(holder, key) is not value:
                with contextlib.suppress(
                    TypeError, AttributeError
                ):  # a class's attributes are read-only here
                    holder.__delitem__(key) if value is _ABSENT else holder.__setitem__(key, value)


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.SystemRandom):
        return None
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state(legacy=False)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)


class _Slots:
    """The attributes of an object with `__slots__`, in the manner of a dict."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def __getitem__(self, name: str) -> Any:
        return getattr(self.owner, name, _ABSENT)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self.owner, name, value)


class Watch:
    def __init__(self, snapshot: Snapshot, captured: Sequence[torch.Tensor]) -> None:
        index = {id(tensor): k for k, tensor in enumerate(captured)}
        self._sizes = [(container, len(copy)) for container, copy in snapshot.containers]
        self._objects = [place for place in snapshot.places if not isinstance(place[2], torch.Tensor)]
        self._tensors = [
            (h, key, index.get(id(t))) for h, key, t in snapshot.places if isinstance(t, torch.Tensor)
        ]
        placed = {k for _, _, k in self._tensors}
        self._unplaced = [None if k in placed else tensor for k, tensor in enumerate(captured)]
        self._signatures = list(map(signature, captured))

    def captured(self) -> list[Any] | None:
        """The tensors that the function would capture now, or None if it must be traced again."""
        for holder, key, old in self._objects:
            new = _read(holder, key)
            if new is not old and not (isinstance(old, CONSTANTS) and constant_key(new) == constant_key(old)):
                return None
        for container, size in self._sizes:
            if len(container) != size:
                return None
        tensors = self._unplaced.copy()
        for holder, key, k in self._tensors:
            new = _read(holder, key)
            if not isinstance(new, torch.Tensor):
                return None
            if k is not None:
                if tensors[k] is not None and tensors[k] is not new:  # two names for one tensor have parted
                    return None
                tensors[k] = new
        return tensors if list(map(signature, tensors)) == self._signatures else None


def signature(tensor: Any) -> tuple[Any, ...]:
    """All that a trace assumes of a tensor."""
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    if not plain or tensor.is_nested:
        return (type(tensor),)
    return (
        tensor.shape,
        tensor.dtype,
        tensor.device,
        tensor.requires_grad,
        tensor.is_contiguous() or tensor.stride(),
    )


def constant_key(value: Any) -> Any:
    """Tells 1 from 1.0 and True, and 0.0 from -0.0, and finds NaN equal to itself."""
    return (
        (type(value), repr(value) if isinstance(value, float | np.floating) else value)
        if isinstance(value, CONSTANTS)
        else None
    )


def _is_users(filename: str | None) -> bool:
    return filename is not None and not is_library(filename) and "-packages" not in filename


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> tuple[set[str], set[str]]:
    """All the names that the code and the functions inside it mention, and those of them that are globals."""
    names = {*code.co_names, *(each for each in code.co_consts if isinstance(each, str))}
    global_names = {each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")}
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            more, more_globals = _names_in(inner)
            names, global_names = names | more, global_names | more_globals
    return names, global_names
