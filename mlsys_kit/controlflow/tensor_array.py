"""An array of tensors that a loop fills one slot at a time."""

import itertools
from typing import Any

import torch

from mlsys_kit.controlflow.ops import aten
from mlsys_kit.controlflow.torch_internals import pytree
from mlsys_kit.controlflow.trace_control import Blank
from mlsys_kit.controlflow.tracer import active, check


class TensorArray:
    """`size` slots for tensors of one shape and dtype. Each slot is written once, and read freely.

    `write` returns a new array, so carry the array as loop state.
    """

    def __init__(self, size: int) -> None:
        if not isinstance(size, int) or size < 0:
            raise ValueError(f"a TensorArray's size is a Python int, 0 or more, not {size!r}")
        self.size = size
        self._rows: Any = Blank()
        self._written: Any = Blank()
        # In plain Python a write is only noted, since a copy for each would take quadratic time. Arrays share
        # their notes, {slot: (order, value)}, and this one's are the first `_noted`.
        self._notes: dict[int, tuple[int, torch.Tensor]] = {}
        self._noted = 0

    @staticmethod
    def unstack(rows: torch.Tensor) -> "TensorArray":
        """An array whose slot i holds `rows[i]`."""
        return _array(len(rows), rows.clone(), torch.ones(len(rows), dtype=torch.bool))

    def write(self, index: Any, value: torch.Tensor) -> "TensorArray":
        tracing = active.get() is not None
        rows, written = self._tensors() if tracing else (self._rows, self._written)
        if isinstance(rows, Blank):
            rows, written = zero_rows(self.size, value), torch.zeros(self.size, dtype=torch.bool)
        if (rows.shape[1:], rows.dtype) != (value.shape, value.dtype):
            held, given = f"{rows.dtype} {list(rows.shape[1:])}", f"{value.dtype} {list(value.shape)}"
            raise ValueError(f"this TensorArray holds {held}, not {given}")
        free = ~written[index]
        check(free if tracing else free and self._note(index) is None, "a TensorArray slot was written twice")
        if tracing:
            return _array(
                self.size, add_row(rows, index, value), add_row(written, index, torch.full((), True))
            )
        array = _array(self.size, rows, written)
        array._notes = self._notes if len(self._notes) == self._noted > 0 else self._own_notes()
        array._notes[range(self.size)[index]], array._noted = (self._noted, value.clone()), self._noted + 1
        return array

    def read(self, index: Any) -> torch.Tensor:
        self._check_started()
        if active.get() is None and (value := self._note(index)) is not None:
            return value.clone()
        rows, written = self._tensors() if active.get() else (self._rows, self._written)
        check(written[index], "a TensorArray slot was read before it was written")
        return rows[index].clone()

    def stack(self) -> torch.Tensor:
        """All the slots as one tensor, with zeros for those never written."""
        self._check_started()
        return self._tensors()[0].clone()

    def _check_started(self) -> None:
        if isinstance(self._rows, Blank):
            raise RuntimeError("nothing has been written to this TensorArray, so it has no shape yet")

    def _note(self, index: Any) -> torch.Tensor | None:
        order, value = self._notes.get(range(self.size)[index], (self._noted, None))
        return value if order < self._noted else None

    def _own_notes(self) -> dict[int, tuple[int, torch.Tensor]]:
        return dict(itertools.islice(self._notes.items(), self._noted))

    def _tensors(self) -> tuple[Any, Any]:
        """The rows, and which of them are written."""
        if not (notes := self._own_notes()):
            return self._rows, self._written
        slots, values = (torch.tensor(list(notes)),), torch.stack([value for _, value in notes.values()])
        return self._rows.index_put(slots, values), self._written.index_put(slots, torch.full((), True))

    def __len__(self) -> int:
        return self.size

    def __repr__(self) -> str:
        return f"TensorArray({self.size})"


def zero_rows(length: int, like: torch.Tensor) -> torch.Tensor:
    return torch.zeros((length, *like.shape), dtype=like.dtype, device=like.device)


def add_row(rows: torch.Tensor, index: Any, row: torch.Tensor) -> torch.Tensor:
    """Fill a row that is still zero. Unlike an assignment, a sum passes its cotangent on with no copy."""
    tracer = active.get()
    if tracer and isinstance(index, torch.Tensor):
        with tracer.user_code(False):
            index = tracer.indices.ticket(tracer.value(tracer.local(index)))
    return rows + aten.select_backward(row, rows.shape, 0, int(index))


def _array(size: int, rows: Any, written: Any) -> TensorArray:
    array = TensorArray(size)
    array._rows, array._written = rows, written
    return array


pytree.register_pytree_node(
    TensorArray,
    lambda array: (list(array._tensors()), array.size),
    lambda leaves, size: _array(size, *leaves),
)
