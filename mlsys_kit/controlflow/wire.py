"""Tokens between the ranks of torch.distributed, over a gloo group of their own.

In each call, each rank sends each other rank a greeting, its tokens, and a farewell that names its error if
it had one. So a failure ends the call everywhere, and leaves nothing behind for the next call to read.
"""

import contextlib
import datetime
import functools
import queue
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
import torch
import torch.distributed as dist

from mlsys_kit.controlflow import raw
from mlsys_kit.controlflow.tokens import DEAD, Tag

FRAME_BYTES = 4096  # a batch's first message, which says how much more there is
INLINE_BYTES = 16384  # copying a smaller tensor into its batch is cheaper than a message of its own
PATIENCE = datetime.timedelta(days=1)  # for a rank that is alive but silent; a dead one is seen at once
_SHARED_ERRORS = {kind.__name__: kind for kind in (IndexError, ValueError, MemoryError, KeyboardInterrupt)}


class Arrival(NamedTuple):
    tensor: torch.Tensor  # in host memory


class _Greeting(msgspec.Struct, tag=0, array_like=True):
    fingerprint: str


class _Token(msgspec.Struct, tag=1, array_like=True):
    device: str
    recv: int
    iteration: Tag
    dead: bool = False
    number: bool | int | float | None = None
    form: tuple[tuple[int, ...], tuple[int, ...], str] | None = None
    content: bytes | None = None  # None if it follows the batch


class _Farewell(msgspec.Struct, tag=2, array_like=True):
    error: tuple[str, str] | None


Message = _Greeting | _Token | _Farewell
_decode = msgspec.msgpack.Decoder(list[Message]).decode


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def rank_count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


@functools.lru_cache(maxsize=1)
def _group(_world: object) -> Any:
    """Gloo whatever the user's backend: NCCL cannot wait for a message while it sends others."""
    return dist.new_group(backend="gloo", timeout=PATIENCE)


class Peers:
    """The other ranks, for one call. What they send goes into the inboxes, and so do their errors."""

    def __init__(self, highest: int, fingerprint: str, inboxes: Mapping[str, queue.SimpleQueue[Any]]) -> None:
        if highest >= rank_count():
            raise RuntimeError(
                f"The function uses rank:{highest}, but there are {rank_count()} rank(s). Start it with "
                "torchrun and call torch.distributed.init_process_group(), or start it with cf.run_ranks."
            )
        self.group, self.fingerprint, self.inboxes = _group(dist.group.WORLD), fingerprint, inboxes
        self.failures: list[BaseException] = []
        self._outboxes: dict[int, queue.SimpleQueue[tuple[Message, torch.Tensor | None]]] = {
            rank: queue.SimpleQueue() for rank in range(rank_count()) if rank != own_rank()
        }
        self._threads = [
            threading.Thread(target=job, args=(rank,), daemon=True)
            for rank in self._outboxes
            for job in (self._talk, self._listen)
        ]

    def __enter__(self) -> None:
        for outbox in self._outboxes.values():
            outbox.put((_Greeting(self.fingerprint), None))
        for thread in self._threads:
            thread.start()

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        own = None
        if error is not None and error not in self.failures:
            own = type(error).__name__, "\n".join([str(error), *getattr(error, "__notes__", ())])
        for outbox in self._outboxes.values():
            outbox.put((_Farewell(own), None))
        for thread in self._threads:
            thread.join()
        if self.failures and error is None:
            raise self.failures[0]

    def send(self, rank: int, device: str, recv: int, tag: Tag, token: Any) -> None:
        message, follows = _Token(device, recv, tag, token is DEAD), None
        if isinstance(token, torch.Tensor):
            tensor = raw.dense(token.cpu())
            message.form = tuple(tensor.shape), tensor.stride(), str(tensor.dtype).removeprefix("torch.")
            if tensor.nbytes > INLINE_BYTES:
                follows = raw.memory(tensor)
            else:
                message.content = raw.memory(tensor).numpy().tobytes()
        elif token is not DEAD:
            message.number = token
        self._outboxes[rank].put((message, follows))

    def _talk(self, rank: int) -> None:
        """A message costs far more than a token, so all that gathered during one send goes in the next."""
        outbox, batch = self._outboxes[rank], []  # type: ignore[var-annotated]
        with contextlib.suppress(RuntimeError):  # the rank has gone, which its listener reports
            while not (batch and isinstance(batch[-1][0], _Farewell)):
                batch = [outbox.get()]
                batch += [outbox.get() for _ in range(outbox.qsize())]
                body = msgspec.msgpack.encode([message for message, _ in batch])
                data = _as_tensor(bytearray((len(body).to_bytes(8) + body).ljust(FRAME_BYTES)))
                parts = [data[:FRAME_BYTES], data[FRAME_BYTES:], *(follows for _, follows in batch)]
                for work in [self.group.send([p], rank, 0) for p in parts if p is not None and len(p)]:
                    work.wait()

    def _listen(self, rank: int) -> None:
        agreed = True
        try:
            for message in self._messages(rank):
                if isinstance(message, _Token):
                    token = self._token(rank, message)
                    if agreed:
                        self.inboxes[message.device].put((message.recv, message.iteration, token))
                elif isinstance(message, _Greeting):
                    if not (agreed := message.fingerprint == self.fingerprint):
                        self._fail(RuntimeError(f"Rank {rank} runs another graph, or on other shapes."))
                else:
                    if message.error:
                        kind, text = message.error
                        self._fail(
                            _SHARED_ERRORS.get(kind, RuntimeError)(f"Rank {rank} raised {kind}: {text}")
                        )
                    return
        except RuntimeError as error:
            self._fail(RuntimeError(f"Rank {rank} has gone: {error}"))

    def _messages(self, rank: int) -> Iterator[Message]:
        while True:
            first = bytearray(FRAME_BYTES)
            self._read(rank, _as_tensor(first))
            end = 8 + int.from_bytes(first[:8])
            if rest := bytearray(max(end - FRAME_BYTES, 0)):
                self._read(rank, _as_tensor(rest))
            yield from _decode((first + rest)[8:end])

    def _token(self, rank: int, message: _Token) -> Any:
        if message.form is None:
            return DEAD if message.dead else message.number
        shape, strides, dtype = message.form
        tensor = raw.Form(shape, strides, getattr(torch, dtype)).empty(device="cpu")
        if message.content is None:
            self._read(rank, raw.memory(tensor))
        else:
            raw.memory(tensor).numpy().data[:] = message.content
        return Arrival(tensor)

    def _read(self, rank: int, into: torch.Tensor) -> None:
        self.group.recv([into], rank, 0).wait()

    def _fail(self, error: BaseException) -> None:
        self.failures.append(error)
        for inbox in self.inboxes.values():
            inbox.put(error)


def _as_tensor(data: bytearray) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)
