"""Memory swapping: past a budget, the oldest stack entries leave, and come back just ahead of their pops.

Entries are gathered into pages, and a thread of its own moves them while the loop computes: from a GPU to
pinned host memory on a copy stream, and from host memory to a temporary file. The file has no name, so the
system removes it however the process ends.
"""

import os
import tempfile
import time
import weakref
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import IO, Any, Literal, NamedTuple

import torch

from mlsys_kit.controlflow import ops, raw
from mlsys_kit.controlflow.graph import Graph, Node, Op, Region, Value, rewrite
from mlsys_kit.hardware.copies import copy_stream

DEFAULT_BUDGET_BYTES = 256 * 2**20
PAGES_IN_BUDGET = 8
MAX_PAGE_BYTES = 8 * 2**20
_FETCHED_PAGES = 3  # the one being popped, and its neighbours
_SWAPPED = object()  # holds a tensor's place in an entry


class Transfer(NamedTuple):
    direction: Literal["out", "in"]
    size_bytes: int
    start_s: float  # by time.perf_counter
    end_s: float


@dataclass
class Swap:
    """A function's budget for each device, and what its latest call moved."""

    budget_bytes: int
    transfers: list[Transfer] = field(default_factory=list)

    @property
    def page_bytes(self) -> int:
        return min(self.budget_bytes // PAGES_IN_BUDGET, MAX_PAGE_BYTES)

    def new_tape(self) -> "Tape":
        return Tape(self)

    def apply(self, graph: Graph) -> Graph:
        """The graph with pushes and pops that swap."""
        tapes: dict[str, Value] = {}

        def rule(node: Node) -> list[Node]:
            if isinstance(node, Op) and node.target is ops.push:
                tape = tapes.setdefault(node.device, Value(kind="stack", name="tape"))
                return [replace(node, target=Tape.push, args=(tape, *node.args))]
            return [replace(node, target=pop) if isinstance(node, Op) and node.target is ops.pop else node]

        body = rewrite(graph.body, rule)
        starts = [Op(self.new_tape, (), (tape,), device=device) for device, tape in tapes.items()]
        return Graph(graph.inputs, Region((*starts, *body.nodes), body.results))


class _Mover:
    """Carries one tape's pages out and back, in the order asked."""

    def __init__(self, transfers: list[Transfer]) -> None:
        self.transfers = transfers
        self.fetched: deque[weakref.ref[_Page]] = deque()
        self._thread = ThreadPoolExecutor(1, "swap")
        self._file: IO[bytes] | None = None

    def move(
        self, direction: Literal["out", "in"], tensors: list[torch.Tensor], places: list[Any]
    ) -> Future[Any]:
        """A place is a pinned tensor, or an offset in the file. Returns the tensors if they came in."""
        computed = {
            gpu: torch.cuda.current_stream(gpu).record_event()
            for gpu in {t.device for t in tensors if t.is_cuda}
        }
        streams = {gpu: copy_stream(gpu, torch.device("cpu")) for gpu in computed}

        def work() -> list[torch.Tensor] | None:
            for event in computed.values():
                event.synchronize()
            start_s = time.perf_counter()
            with torch.inference_mode():  # which may write to tensors made in any mode
                for k, tensor in enumerate(tensors):
                    if tensor.is_cuda:
                        with torch.cuda.stream(streams[tensor.device]):
                            places[k] = _copy(tensor, places[k])
                    else:
                        places[k] = self._spill(tensor, places[k])
            for stream in streams.values():
                stream.synchronize()
            size_bytes = sum(tensor.nbytes for tensor in tensors)
            self.transfers.append(Transfer(direction, size_bytes, start_s, time.perf_counter()))
            return tensors if direction == "in" else None

        return self._thread.submit(work)

    def _spill(self, tensor: torch.Tensor, offset: int | None) -> int:
        """Write the tensor at the file's end or, given its offset, read it back."""
        if self._file is None:
            self._file = tempfile.TemporaryFile(prefix="mlsys-kit-swap-")  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        content = raw.memory(tensor).numpy()
        if offset is None:
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(content.data)
        else:
            self._file.seek(offset)
            self._file.readinto(content.data)  # type: ignore[attr-defined]
        return offset


def _copy(tensor: torch.Tensor, pinned: torch.Tensor | None) -> torch.Tensor:
    """Copy the tensor to pinned memory or, given that copy, back from it."""
    if pinned is None:
        return raw.Form.of(tensor).empty(device="cpu", pin_memory=True).copy_(tensor, non_blocking=True)
    tensor.copy_(pinned, non_blocking=True)
    return pinned


class _Page:
    def __init__(self, mover: _Mover, earlier: "_Page | None") -> None:
        self.mover, self.earlier = mover, earlier and weakref.ref(earlier)
        self.tensors: list[torch.Tensor] | None = []  # None once it has left
        self.size_bytes = 0
        self.returning: Future[list[torch.Tensor]] | None = None

    def leave(self) -> Future[None]:
        tensors, self.tensors = list(map(raw.dense, self.tensors or ())), None
        self.forms = [(raw.Form.of(tensor), tensor.device) for tensor in tensors]
        self.places: list[Any] = [None] * len(tensors)
        self.left = self.mover.move("out", tensors, self.places)
        return self.left

    def fetch(self) -> None:
        """Start bringing it back. It keeps its place outside, for a second backward pass."""
        if self.tensors is None and self.returning is None:
            fetched = self.mover.fetched
            if len(fetched) == _FETCHED_PAGES and (oldest := fetched.popleft()()):
                oldest.returning = None
            fetched.append(weakref.ref(self))
            tensors = [form.empty(device=device) for form, device in self.forms]
            self.returning = self.mover.move("in", tensors, self.places)

    def read(self) -> list[torch.Tensor]:
        self.fetch()
        tensors, returning = self.tensors, self.returning
        if earlier := self.earlier and self.earlier():
            earlier.fetch()
        if tensors is not None:
            return tensors
        self.left.result()  # raises if the disk was full
        return returning.result()  # type: ignore[union-attr]


class Tape:
    """The pages of all the stacks of one device, in one call. Pops come in the reverse order of pushes."""

    def __init__(self, swap: Swap) -> None:
        self.page_bytes = swap.page_bytes
        self.room_bytes = swap.budget_bytes - (_FETCHED_PAGES + 1) * self.page_bytes  # and the top page
        self.page = _Page(_Mover(swap.transfers), None)
        self.full: deque[_Page] = deque()
        self.leaving: Future[None] | None = None

    def push(self, stack: Any, *values: Any) -> Any:
        page = self.page
        assert page.tensors is not None
        start = len(page.tensors)
        for value in values:
            if isinstance(value, torch.Tensor):
                page.tensors.append(value)
                page.size_bytes += value.nbytes
        entry = page, start, (stack, *(_SWAPPED if isinstance(v, torch.Tensor) else v for v in values))
        if page.size_bytes > self.page_bytes:
            self.full.append(page)
            self.room_bytes -= page.size_bytes
            self.page = _Page(page.mover, page)
            while self.room_bytes < 0:
                if self.leaving:  # a loop that outruns the copies must wait, or it would outgrow the budget
                    self.leaving.result()
                oldest = self.full.popleft()
                self.room_bytes += oldest.size_bytes
                self.leaving = oldest.leave()
        return entry


def pop(stack: Any) -> list[Any]:
    """The rest of the stack, then the values of its top entry."""
    page, start, values = stack
    tensors = iter(page.read()[start : start + len(values)])
    return [next(tensors) if value is _SWAPPED else value for value in values]
