"""Tokens between the ranks of torch.distributed, over a gloo group of their own.

In each call, each rank sends each other rank a greeting, its tokens, and a farewell that names its error if
it had one. So a failure ends the call everywhere, and leaves nothing behind for the next call to read.
"""

import contextlib
import datetime
import functools
import queue
import threading
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
import torch
import torch.distributed as dist

from mlsys_kit.controlflow import raw
from mlsys_kit.controlflow.tokens import DEAD, Tag

FRAME_BYTES = 1024  # a message's first part; a small tensor fits in it and so costs no second message
MAX_SENDS_IN_FLIGHT = 256
PATIENCE = datetime.timedelta(days=1)  # for a rank that is alive but silent; a dead one is seen at once
_SHARED_ERRORS = {kind.__name__: kind for kind in (IndexError, ValueError, MemoryError, KeyboardInterrupt)}


class Arrival(NamedTuple):
    tensor: torch.Tensor  # in host memory


class _Greeting(msgspec.Struct, tag=0, array_like=True):
    fingerprint: str


class _Token(msgspec.Struct, tag=1, array_like=True):
    device: str
    number: int
    iteration: Tag
    dead: bool = False
    number_value: bool | int | float | None = None
    form: tuple[tuple[int, ...], tuple[int, ...], str] | None = None
    content: bytes | None = None  # None if it follows as a message of its own


class _Farewell(msgspec.Struct, tag=2, array_like=True):
    error: tuple[str, str] | None


_decode = msgspec.msgpack.Decoder(_Greeting | _Token | _Farewell).decode


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def rank_count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


@functools.lru_cache(maxsize=1)
def _group(_world: object) -> Any:
    """Gloo whatever the user's backend: NCCL cannot wait for a message while its thread sends others."""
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
        self.others = [rank for rank in range(rank_count()) if rank != own_rank()]
        self.failures: list[BaseException] = []
        self._sends: deque[Any] = deque()
        self._lock = threading.Lock()
        self._listeners = [threading.Thread(target=self._listen, args=(r,), daemon=True) for r in self.others]

    def __enter__(self) -> None:
        for rank, listener in zip(self.others, self._listeners, strict=True):
            listener.start()
            self._write(rank, _Greeting(self.fingerprint))

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        own = None
        if error is not None and error not in self.failures:
            own = type(error).__name__, "\n".join([str(error), *getattr(error, "__notes__", ())])
        for rank in self.others:
            self._write(rank, _Farewell(own))
        for listener in self._listeners:
            listener.join()
        self._await_sends(0)
        if self.failures and error is None:
            raise self.failures[0]

    def send(self, rank: int, device: str, number: int, tag: Tag, token: Any) -> None:
        if not isinstance(token, torch.Tensor):
            dead = token is DEAD
            return self._write(rank, _Token(device, number, tag, dead, None if dead else token))
        tensor = raw.dense(token.cpu())
        form = tuple(tensor.shape), tensor.stride(), str(tensor.dtype).removeprefix("torch.")
        content = raw.memory(tensor)
        if len(content) <= FRAME_BYTES // 2:
            return self._write(
                rank, _Token(device, number, tag, form=form, content=content.numpy().tobytes())
            )
        return self._write(rank, _Token(device, number, tag, form=form), content)

    def _write(self, rank: int, message: msgspec.Struct, *more: torch.Tensor) -> None:
        body = msgspec.msgpack.encode(message)
        data = bytearray((len(body).to_bytes(4) + body).ljust(FRAME_BYTES))
        whole = torch.frombuffer(data, dtype=torch.uint8)
        parts = [whole] if len(data) == FRAME_BYTES else [whole[:FRAME_BYTES], whole[FRAME_BYTES:]]
        # If the rank has gone, its listener says so.
        with self._lock, contextlib.suppress(RuntimeError):
            for part in (*parts, *more):
                self._sends.append(self.group.send([part], rank, 0))
            self._await_sends(MAX_SENDS_IN_FLIGHT)

    def _await_sends(self, allowed: int) -> None:
        while len(self._sends) > allowed:
            with contextlib.suppress(RuntimeError):
                self._sends.popleft().wait()

    def _read(self, rank: int, data: bytearray) -> bytearray:
        self.group.recv([torch.frombuffer(data, dtype=torch.uint8)], rank, 0).wait()
        return data

    def _listen(self, rank: int) -> None:
        agreed = True
        try:
            while True:
                data = self._read(rank, bytearray(FRAME_BYTES))
                end = 4 + int.from_bytes(data[:4])
                if end > FRAME_BYTES:
                    data = data + self._read(rank, bytearray(end - FRAME_BYTES))
                message = _decode(data[4:end])
                if isinstance(message, _Token):
                    token = self._token(rank, message)
                    if agreed:
                        self.inboxes[message.device].put((message.number, message.iteration, token))
                elif isinstance(message, _Farewell):
                    break
                elif not (agreed := message.fingerprint == self.fingerprint):
                    self._fail(
                        RuntimeError(f"Rank {rank} runs another graph. Every rank must make the same calls.")
                    )
        except RuntimeError as error:
            return self._fail(RuntimeError(f"Rank {rank} has gone: {error}"))
        if message.error:
            kind, text = message.error
            self._fail(_SHARED_ERRORS.get(kind, RuntimeError)(f"Rank {rank} raised {kind}: {text}"))

    def _token(self, rank: int, message: _Token) -> Any:
        if message.form is None:
            return DEAD if message.dead else message.number_value
        shape, strides, dtype = message.form
        tensor = raw.Form(shape, strides, getattr(torch, dtype)).empty(device="cpu")
        if message.content is None:
            self.group.recv([raw.memory(tensor)], rank, 0).wait()
        else:
            raw.memory(tensor).numpy().data[:] = message.content
        return Arrival(tensor)

    def _fail(self, error: BaseException) -> None:
        self.failures.append(error)
        for inbox in self.inboxes.values():
            inbox.put(error)
