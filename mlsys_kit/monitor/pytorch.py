"""Collectors for PyTorch: torch.distributed, DataLoader and ops. All of our private torch names are here."""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from time import perf_counter_ns as now_ns
from typing import Any

import torch
import torch.distributed as dist
from torch._C._dynamo import eval_frame
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode, _pop_mode_temporarily
from torch.utils.data import dataloader

from mlsys_kit.monitor import recorder as recording
from mlsys_kit.monitor.events import AHEAD, FIRST_BATCH, NONE, Kind
from mlsys_kit.monitor.hooks import wrap
from mlsys_kit.monitor.recorder import Recorder

# Dispatcher op: our name for it, and the argument whose bytes count.
_CALLS = {
    **dict.fromkeys(("allreduce_", "allreduce_coalesced_"), ("all_reduce", 0)),
    **dict.fromkeys(
        ("allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_"),
        ("all_gather", 1),
    ),
    **dict.fromkeys(
        ("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
        ("reduce_scatter", 1),
    ),
    **dict.fromkeys(("alltoall_", "alltoall_base_"), ("all_to_all", 1)),
    **dict.fromkeys(("gather_", "gather_into_tensor_"), ("gather", 1)),
    **dict.fromkeys(("barrier", "monitored_barrier_"), ("barrier", None)),
    "broadcast_": ("broadcast", 0),
    "reduce_": ("reduce", 0),
    "scatter_": ("scatter", 0),
}
# A method of ProcessGroup: our name for it, and the parameter that holds the partner.
_MESSAGES = {"send": ("isend", "dstRank"), "recv": ("irecv", "srcRank"), "recv_anysource": ("irecv", "")}
_C10D = "torch.distributed.distributed_c10d"
_BELOW_US = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


def attach(undo: ExitStack, recorder: Recorder, ops: bool) -> None:
    recording.compiling = torch.compiler.is_dynamo_compiling
    _watch_input(undo, recorder, ops)
    if dist.is_available():
        _Communication(undo, recorder)
    if ops:
        undo.enter_context(_Ops(recorder))


def profiler_is_on() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def cuda_is_started() -> bool:
    return torch.cuda.is_initialized()


def before_profiler(undo: ExitStack, action: Callable[[], None]) -> None:
    def prepare(original: Callable[..., None], *arguments: Any) -> None:
        action()
        original(*arguments)

    wrap(undo, torch.autograd.profiler.profile, "_prepare_trace", prepare)


def finish_device_work(timeout_s: float) -> None:
    """A kernel has no record until it ends. But one that waits for a dead rank never ends."""
    if torch.cuda.is_initialized():
        has_context = torch._C._cuda_hasPrimaryContext  # type: ignore[attr-defined]
        used = list(filter(has_context, range(torch.cuda.device_count())))
        waiter = threading.Thread(target=lambda: list(map(torch.cuda.synchronize, used)), daemon=True)
        waiter.start()
        waiter.join(timeout_s)


def _uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """After a graph break, torch.compile would compile any Python that runs, ours and all that it calls."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


_uncompiled(recording.region.__enter__)
_uncompiled(recording.region.__exit__)


def _watch_input(undo: ExitStack, recorder: Recorder, ops: bool) -> None:
    # A thread that reads ahead keeps nobody waiting. But work may be on the thread that started the Monitor.
    working = {threading.main_thread().ident, threading.get_ident()}

    @_uncompiled
    def next_batch(original: Callable[..., Any], iterator: Any) -> Any:
        if recording.active is not recorder:
            return original(iterator)
        name = "DataLoader" if iterator._num_yielded else FIRST_BATCH
        head = recorder.head(Kind.INPUT, name if threading.get_ident() in working else AHEAD)
        start_ns = now_ns()
        if ops and isinstance(_get_current_dispatch_mode(), _Ops):
            with _pop_mode_temporarily():  # timing a loader's many small ops would itself make input slow
                batch = original(iterator)
        else:
            batch = original(iterator)
        recorder.record(head, start_ns, now_ns())
        return batch

    wrap(undo, dataloader._BaseDataLoaderIter, "__next__", next_batch)


class _Communication:
    """Every collective passes through the dispatcher, also those that are started from C++.

    Messages to one partner start in Python, and are caught there, which costs far less. In both places a call
    is only started. A blocking call then waits at once, so its event is held back for that wait.
    """

    def __init__(self, undo: ExitStack, recorder: Recorder) -> None:
        self.recorder = recorder
        self.held: dict[int, tuple[bytes, int, int]] = {}  # by thread
        self.watched_backward = NONE
        self._find_place()
        library = torch.library.Library("c10d", "IMPL")
        undo.callback(library._destroy)
        for op, (name, payload) in _CALLS.items():
            if hasattr(torch.ops.c10d, op):
                kernel = self._kernel(getattr(torch.ops.c10d, op).default, name, payload)
                library.impl(op, kernel, "BackendSelect", with_keyset=True)
        for method, (name, peer) in _MESSAGES.items():
            wrap(undo, dist.ProcessGroup, method, self._message(name, peer))
        wrap(undo, dist.Work, "wait", self._wait)
        undo.callback(self._release_all)

    def _find_place(self) -> None:
        if self.recorder.place is None and dist.is_initialized():
            self.recorder.place = dist.get_rank(), dist.get_world_size()

    def _message(self, name: str, peer: str) -> Callable[..., Any]:
        kind = Kind.SEND if name == "isend" else Kind.COMM

        @_uncompiled
        def call(original: Callable[..., Any], group: Any, tensors: list, *rest: Any, **keywords: Any) -> Any:
            start_ns, caller = now_ns(), sys._getframe(2).f_back
            work = original(group, tensors, *rest, **keywords)
            blocking = caller and caller.f_code.co_name == name[1:] and caller.f_globals["__name__"] == _C10D
            partner = _world_rank(group, rest[0] if rest else keywords[peer]) if peer else NONE
            self._hold(start_ns, kind, name[1:] if blocking else name, _size_bytes(tensors), partner)
            return work

        return call

    def _kernel(self, op: Any, name: str, payload: int | None) -> Callable[..., Any]:
        places = {argument.name: place for place, argument in enumerate(op._schema.arguments)}
        group, root = places.get("process_group", 0), places.get("root_rank")

        @_uncompiled
        def kernel(keys: Any, *arguments: Any) -> Any:
            start_ns, caller, partner = now_ns(), sys._getframe().f_back, NONE
            if caller is None or caller.f_code.co_name == "_engine_run_backward":
                self._watch_backward()
            if root is not None:
                partner = _world_rank(dist.ProcessGroup.unbox(arguments[group]), arguments[root])
            size_bytes = 0 if payload is None else _size_bytes(arguments[payload])
            result = op.redispatch(keys & _BELOW_US, *arguments)
            self._hold(start_ns, Kind.COMM, name, size_bytes, partner)
            return result

        return kernel

    def _hold(self, start_ns: int, kind: Kind, name: str, size_bytes: int, partner: int) -> None:
        end_ns, thread = now_ns(), threading.get_ident()
        self._release(thread)
        self._find_place()
        self.held[thread] = self.recorder.head(kind, name, size_bytes, partner), start_ns, end_ns

    def _release(self, thread: int) -> None:
        if event := self.held.pop(thread, None):
            self.recorder.record(*event)

    def _release_all(self) -> None:
        for thread in list(self.held):
            self._release(thread)

    @_uncompiled
    def _wait(self, original: Callable[..., bool], *arguments: Any, **keywords: Any) -> bool:
        start_ns, thread, caller = now_ns(), threading.get_ident(), sys._getframe(2)
        # torch.distributed waits from a function only for the call that it has just started.
        if thread in self.held and caller.f_globals["__name__"] == _C10D and caller.f_code.co_name != "wait":
            head, start_ns, _ = self.held.pop(thread)
        else:
            self._release(thread)
            head = self.recorder.head(Kind.COMM, "wait")
        try:
            return original(*arguments, **keywords)
        finally:
            self.recorder.record(head, start_ns, now_ns())

    def _watch_backward(self) -> None:
        """DistributedDataParallel waits in a C++ callback after backward. Put one of ours on each side."""
        task = torch._C._current_graph_task_id()
        if task in (NONE, self.watched_backward):
            return
        self.watched_backward, queue = task, torch.autograd.Variable._execution_engine.queue_callback

        @_uncompiled
        def before() -> None:
            head, start_ns = self.recorder.head(Kind.COMM, "wait for gradients"), now_ns()
            queue(_uncompiled(lambda: self.recorder.record(head, start_ns, now_ns())))

        queue(before)


def _size_bytes(payload: torch.Tensor | list) -> int:
    if isinstance(payload, list):
        return sum(map(_size_bytes, payload))
    return payload._values().nbytes + payload._indices().nbytes if payload.is_sparse else payload.nbytes


def _world_rank(group: Any, rank: int) -> int:
    try:
        return dist.get_global_rank(group, rank)
    except ValueError:  # a group that torch.distributed did not make
        return NONE


class _Ops(TorchDispatchMode):
    """Times each op that this thread runs, backward ones too. Compiled code stays compiled."""

    supports_higher_order_operators = True

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's way to skip it imports it, which takes a second

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @_uncompiled
    def __torch_dispatch__(self, op: Any, _types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if recording.active is not self.recorder:
            return op(*arguments, **(keywords or {}))
        head, start_ns = self.recorder.head(Kind.OP, op.name()), now_ns()
        result = op(*arguments, **(keywords or {}))
        self.recorder.record(head, start_ns, now_ns())
        return result
