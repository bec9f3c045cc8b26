"""What a traced function read from Python, so that the next call can tell whether its graph still holds.

A place that held a tensor is read again at every call, so rebinding it costs no new trace.
"""

import random
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from mlsys_kit.controlflow.errors import Untraceable
from mlsys_kit.controlflow.torch_internals import FunctionalTensor
from mlsys_kit.hardware.reach import CONSTANTS, Check, Reach

MAX_PLACES = 200_000
MAX_ARRAY_BYTES = 16 * 2**20
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class Snapshot(Reach):
    """What a function can reach, if that is little enough to watch, and where its random generators stand."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.generators: dict[Any, Any] = {each: _state(each) for each in (random, np.random)}
        super().__init__([root for root in roots if not isinstance(root, torch.Tensor)])
        self._undo = self.undoing()

    def visit(self, at: int, thing: Any) -> None:
        if isinstance(thing, np.ndarray) and thing.nbytes > MAX_ARRAY_BYTES:
            raise Untraceable("it can reach a NumPy array too large to watch; pass a tensor", "")
        if isinstance(thing, random.Random | np.random.RandomState | np.random.Generator):
            self.generators[thing] = _state(thing)
        super().visit(at, thing)
        if len(self.places) > MAX_PLACES:
            raise Untraceable(f"it can reach over {MAX_PLACES:,} Python objects, too many to watch")

    def visit_globals(self, at: int, table: dict[str, Any], names: Iterable[str]) -> None:
        """Of an installed package's, only the flags. One call to pandas would lead to all of its code."""
        if "-packages" in (table.get("__file__") or ""):
            names = [name for name in names if name in table and isinstance(table[name], CONSTANTS)]
        super().visit_globals(at, table, names)

    def holds_traced_tensor(self) -> bool:
        return any(isinstance(place.value, FunctionalTensor) for place in self.places)

    def drawn_from(self) -> list[Any]:
        """Python's and NumPy's random generators that have moved on since."""
        return [each for each, state in self.generators.items() if repr(_state(each)) != repr(state)]

    def restore(self) -> None:
        """Undo what tracing did to Python's state."""
        for generator in self.drawn_from():
            _set_state(generator, self.generators[generator])
        self._undo()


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


class Watch:
    def __init__(self, snapshot: Snapshot, captured: Sequence[torch.Tensor]) -> None:
        index = {id(tensor): k for k, tensor in enumerate(captured)}
        tensors = [place for place in snapshot.places if isinstance(place.value, torch.Tensor)]
        others = [place for place in snapshot.places if not isinstance(place.value, torch.Tensor)]
        self._check = Check(others, snapshot.containers)
        self._reads = [(place.read, index.get(id(place.value))) for place in tensors if place.read]
        found = {k for _, k in self._reads} - {index.get(id(p.value)) for p in tensors if not p.read}
        self._fixed = [None if k in found else tensor for k, tensor in enumerate(captured)]  # as in a tuple
        self._signatures = list(map(signature, captured))

    def captured(self) -> list[Any] | None:
        """The tensors that the function would capture now, or None if it must be traced again."""
        if not self._check.holds():
            return None
        tensors = self._fixed.copy()
        for read, k in self._reads:
            try:
                new = read()
            except ValueError:  # its cell was emptied
                return None
            if not isinstance(new, torch.Tensor):
                return None
            if k is not None:
                if tensors[k] is not None and tensors[k] is not new:  # two names for one tensor have parted
                    return None
                tensors[k] = new
        return tensors if not tensors or list(map(signature, tensors)) == self._signatures else None


def signature(tensor: Any) -> tuple[Any, ...]:
    """All that a trace assumes of a tensor."""
    plain = type(tensor) in _PLAIN_TENSORS and tensor.layout is torch.strided
    if not plain or tensor.is_nested:
        return (type(tensor),)
    return (
        tensor.shape,
        tensor.dtype,
        tensor.device,
        tensor.requires_grad,
        tensor.is_contiguous() or tensor.stride(),
    )
