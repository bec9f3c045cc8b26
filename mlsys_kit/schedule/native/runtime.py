"""A lowered program as a Python function: its arguments go into a table of slots, and one call runs it."""

import ctypes
import functools
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from mlsys_kit.hardware import llvm, threads
from mlsys_kit.schedule.native import control, costs, fusion, ir, memory
from mlsys_kit.schedule.native.ir import Buffer, View
from mlsys_kit.schedule.native.program import Program
from mlsys_kit.schedule.native.writer import Type, dtype_of
from mlsys_kit.schedule.nest import Layout

_CPU = torch.device("cpu")
# Inductor's allocator, and the one private name of torch here. `torch.empty_strided` takes twice as long.
_empty = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]


class _Slots(array):
    """A call's table. It keeps the chunks that the call's stacks grew in, and any that those point to."""

    borrowed: Sequence["Stack"] = ()
    _free = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyMem_RawFree", ctypes.pythonapi))
    _word_at = ctypes.c_int64.from_address

    def __del__(self) -> None:
        while chunk := self[control.CHUNK]:
            self[control.CHUNK] = self._word_at(chunk).value
            self._free(chunk)


class Stack(NamedTuple):
    """A stack between two native calls. The one that pops it must name the types that were pushed."""

    address: int
    owner: _Slots


class Native:
    """Call it with the inputs, for a list of new outputs. It is compiled at the first call."""

    def __init__(
        self, write: Callable[..., Sequence[View]], inputs: Sequence[Type], outputs: Sequence[Type]
    ) -> None:
        self.inputs = [(each.kind, each.shape, dtype_of(each), _strides(each)) for each in inputs]
        self.outputs = [(each.kind, each.shape, dtype_of(each), _packed(each)) for each in outputs]
        views = [
            _argument(k, *each) for k, each in enumerate(self.inputs + self.outputs, control.FIRST_ARGUMENT)
        ]
        program = Program()
        for output, result in zip(views[len(inputs) :], write(program, *views[: len(inputs)]), strict=True):
            program.assign(output, result)
        self._arguments = [view.buffer for view in views]
        self._block = memory.coalesce(program.block, self._arguments)
        self._keeps_stacks = any(isinstance(each, ir.Allocate) for each in ir.instructions(self._block))
        self._keeps_stacks |= any(each.kind == "stack" for each in outputs)
        self._torch_calls = program.torch_calls

    @property
    def saves_s(self) -> float:
        """An estimate of the time saved against a call of torch for each op. Negative if torch is faster."""
        # Beside a loop, the copies in and out are as large as its results, and those grow with its trips.
        loops = ir.Block(each for each in self._block if isinstance(each, ir.Loop))
        return self._torch_calls * costs.TORCH_CALL_S - costs.lost_s(loops or self._block)

    @property
    def source(self) -> str:
        return self._generated[0]

    @functools.cached_property
    def _generated(self) -> tuple[str, list[ir.Failure]]:
        generated = control.Control(fusion.fuse(self._block, self._arguments), self._arguments)
        return generated.source, generated.failures

    @functools.cached_property
    def _run(self) -> Any:
        return _compiled(self.source)

    def __call__(self, *inputs: Any) -> list[Any]:
        held, words = [], [0] * control.FIRST_ARGUMENT
        for given, (kind, shape, dtype, strides) in zip(inputs, self.inputs, strict=True):
            if kind == "tensor":
                fits = given is not None and given.dtype is dtype and given.shape == shape and given.is_cpu
                address = fits and given.stride() == strides and not given.is_neg() and given.data_ptr()
                if not address:
                    held.append(_laid_out(given, shape, dtype, strides))
                words.append(address or held[-1].data_ptr())
            else:
                words.append(0 if given is None else given.address if kind == "stack" else given)
        results: list[Any] = [
            _empty(shape, strides, dtype) if kind == "tensor" else None
            for kind, shape, dtype, strides in self.outputs
        ]
        words += [0 if result is None else result.data_ptr() for result in results]
        slots: Any = (_Slots if self._keeps_stacks else array)("q", words)
        if failed := self._run(slots.buffer_info()[0]):
            failure = self._generated[1][failed - 1]
            error = failure.error(failure.message.replace("{value}", str(slots[control.CULPRIT])))
            if failure.note:
                error.add_note(failure.note)
            raise error
        for k, (kind, _, dtype, _) in enumerate(self.outputs):
            if kind != "tensor":
                word = slots[k - len(results)]
                if kind == "stack":
                    slots.borrowed = [given for given in inputs if isinstance(given, Stack)]
                results[k] = (
                    Stack(word, slots) if kind == "stack" else bool(word) if dtype == torch.bool else word
                )
        return results


def _strides(type_: Type) -> tuple[int, ...]:
    return type_.strides or Layout.dense(type_.shape, type_.dtype).strides


def _packed(type_: Type) -> tuple[int, ...]:
    """The type's strides, unless they leave gaps or repeat elements."""
    whole = View(Buffer(type_.dtype, torch.Size(type_.shape).numel()), type_.shape, _strides(type_)).is_whole
    return _strides(type_) if whole else Layout.dense(type_.shape, type_.dtype).strides


def _argument(
    slot: int, kind: str, shape: tuple[int, ...], dtype: torch.dtype, strides: tuple[int, ...]
) -> View:
    """A slot holds a number or a stack itself, and of a tensor the address."""
    if kind != "tensor":
        return Buffer(dtype, 1, base=ir.SLOTS, at_bytes=8 * slot).view()
    address = Buffer(ir.ADDRESS, 1, base=ir.SLOTS, at_bytes=8 * slot)
    return View(Buffer(dtype, _span(shape, strides), base=address), shape, strides)


def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))


def _laid_out(
    given: Any, shape: tuple[int, ...], dtype: torch.dtype, strides: tuple[int, ...]
) -> torch.Tensor:
    """The tensor in the layout that the code was written for. None stands for a value that is never used."""
    if given is None:
        return torch.zeros(_span(shape, strides), dtype=dtype, device=_CPU)
    if (given.shape, given.dtype, given.device) != (shape, dtype, _CPU):
        raise ValueError(
            f"native code for {dtype} {list(shape)} on the CPU "
            f"was given {given.dtype} {list(given.shape)} on {given.device}"
        )
    steps = zip(shape, strides, given.stride(), strict=True)
    if all(extent == 1 or a == b for extent, a, b in steps) and not given.is_neg() and given.data_ptr():
        return given
    memory_ = torch.empty(_span(shape, strides), dtype=dtype, device=_CPU)
    offsets = torch.arange(len(memory_), device=_CPU).as_strided(shape, strides)
    return memory_.index_put_((offsets,), given.detach())


@functools.lru_cache(32)  # a trace that is made again, as after `model.eval()`, often has the same code
def _compiled(source: str) -> Any:
    python = {
        name: ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0
        for name in control.PYTHON_FUNCTIONS
    }
    library = llvm.load_object(llvm.compile_object(source), ["run"], python | threads.symbols())
    run = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(library["run"])
    run.library = library  # type: ignore[attr-defined]  # the code stays loaded while this is referenced
    return run
