"""The collector for mpi4py: point-to-point and collective calls, of buffers and objects, and their waits."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from time import perf_counter_ns as now_ns
from typing import Any

from mpi4py import MPI

from mlsys_kit.monitor.events import NONE, Kind
from mlsys_kit.monitor.hooks import wrap
from mlsys_kit.monitor.recorder import Recorder

_SENDS = "send bsend ssend rsend sendrecv sendrecv_replace".split()  # noqa: SIM905
_OTHERS = """recv probe mprobe barrier bcast gather gatherv scatter scatterv allgather allgatherv alltoall
alltoallv alltoallw reduce allreduce reduce_scatter reduce_scatter_block scan exscan neighbor_allgather
neighbor_allgatherv neighbor_alltoall neighbor_alltoallv neighbor_alltoallw
wait waitall waitany waitsome""".split()  # noqa: SIM905


def attach(undo: ExitStack, recorder: Recorder) -> None:
    if MPI.Is_initialized() and not MPI.Is_finalized() and MPI.COMM_WORLD.size > 1:
        recorder.place = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
    for owner, name, kind, parameters in _methods():
        wrap(undo, owner, name, _timed(recorder, name, kind, parameters))


@functools.cache
def _methods() -> list[tuple[type, str, Kind, tuple[str, ...]]]:
    """Each call has up to four spellings: Send and Isend for buffers, send and isend for objects."""
    methods: list[tuple[type, str, Kind, tuple[str, ...]]] = []
    for owner in (MPI.Comm, MPI.Intracomm, MPI.Topocomm, MPI.Request):
        for name in vars(owner):
            call = name.lower().removeprefix("i")
            if call in _SENDS + _OTHERS:
                parameters = tuple(inspect.signature(getattr(owner, name)).parameters)
                methods.append((owner, name, Kind.SEND if call in _SENDS else Kind.COMM, parameters))
    return methods


def _timed(recorder: Recorder, name: str, kind: Kind, parameters: tuple[str, ...]) -> Callable[..., Any]:
    receives, default_root = name in ("Recv", "recv"), 0 if "root" in parameters else NONE

    def call(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        given = dict(zip(parameters, arguments, strict=False), **keywords)
        if receives and given.get("status") is None and len(arguments) < len(parameters):
            given["status"] = keywords["status"] = MPI.Status()  # only MPI knows what came, and from whom
        start_ns = now_ns()
        result = original(*arguments, **keywords)
        end_ns = now_ns()
        if receives and (status := given.get("status")) is not None:
            size_bytes, peer = status.Get_count(MPI.BYTE), status.source
        else:
            peer = given.get("dest", given.get("source", given.get("root", default_root)))
            to_nobody = peer == MPI.PROC_NULL and kind == Kind.SEND
            size_bytes = 0 if to_nobody else _payload_bytes(name, given, result)
        partner = _world_rank(given["self"], peer) if peer >= 0 else NONE
        recorder.record(recorder.head(kind, f"MPI_{name}", size_bytes, partner), start_ns, end_ns)
        return result

    return call


def _payload_bytes(name: str, given: dict[str, Any], result: Any) -> int:
    """What this rank puts in or, where it puts in nothing, what it takes out. Objects count as pickled."""
    if name in ("bcast", "scatter"):
        return len(MPI.pickle.dumps(result))
    for parameter in ("obj", "sendobj"):
        if parameter in given:
            return len(MPI.pickle.dumps(given[parameter]))
    scatters = name.lower().removeprefix("i").startswith("scatter")
    for parameter in ("recvbuf", "sendbuf") if scatters else ("buf", "sendbuf", "recvbuf"):
        if (buffer := given.get(parameter)) is not None and buffer is not MPI.IN_PLACE:
            return _buffer_bytes(buffer)
    return 0


def _buffer_bytes(message: Any) -> int:
    """A message is a buffer, or a list of one, perhaps its counts and displacements, and perhaps its type."""
    buffer, *rest = message if isinstance(message, list | tuple) else [message]
    datatype = rest.pop() if rest and isinstance(rest[-1], MPI.Datatype | str) else None
    counts = rest[0] if rest else None
    if isinstance(counts, tuple) and len(counts) == 2 and len(rest) == 1:  # (counts, displacements)
        counts = counts[0]
    if counts is None or isinstance(counts, list) and isinstance(rest[-1][0], MPI.Datatype):  # noqa: RUF021
        return 0 if buffer is None else MPI.buffer(buffer).nbytes
    if isinstance(datatype, str):
        datatype = MPI.Datatype.fromcode(datatype)
    item_bytes = getattr(buffer, "itemsize", 1) if datatype is None else datatype.size
    return int(sum(counts) if hasattr(counts, "__iter__") else counts) * item_bytes


def _world_rank(communicator: Any, rank: int) -> int:
    if communicator is MPI.COMM_WORLD:
        return rank
    group = communicator.remote_group if communicator.is_inter else communicator.group
    (world_rank,) = group.Translate_ranks([rank])
    group.Free()
    return NONE if world_rank == MPI.UNDEFINED else world_rank
