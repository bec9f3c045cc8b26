"""Runs each partition on its own device, and lets a Send meet its Recv by tag.

Nothing waits at the end of an iteration. To bound memory, the device with the predicate keeps an iteration
open until the others have reported theirs done, so `parallel_iterations` limits the loop as a whole.
"""

import contextlib
import functools
import hashlib
import queue
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from mlsys_kit.controlflow import wire
from mlsys_kit.controlflow.devices import memory_of, rank_of
from mlsys_kit.controlflow.partition import Partitions
from mlsys_kit.controlflow.tokens import DEAD, Iteration, Log, LoopRun, Run, Tag, TokenExecutor, Wired
from mlsys_kit.controlflow.torch_internals import below_autograd
from mlsys_kit.hardware.copies import Parcel, ship
from mlsys_kit.hardware.workers import run_together, workers

DONE = -1  # in place of a Recv's number: a follower has finished the iteration
WAKE_S = 0.1  # a thread that waits for ever does not see every kind of interrupt


class _Cancelled(Exception):
    """Another device failed, and has the cause."""


class PartitionedExecutor:
    def __init__(self, partitions: Partitions, parallel_iterations: int, home: str) -> None:
        self.loops, self.devices, self.home = partitions.loops, partitions.devices, home
        self.spans_ranks = any(map(rank_of, self.devices))
        self.rank = wire.own_rank() if self.spans_ranks else 0
        self.local = {
            name: TokenExecutor([v for v in partitions.vertices if v.device == name], parallel_iterations)
            for name in self.devices
            if rank_of(name) == self.rank
        }
        for frame, loop in self.loops.items():
            if loop.leader in self.local:
                self.local[loop.leader].layouts[frame].work += len(loop.followers)
        self.receivers = [vertex for vertex in partitions.vertices if vertex.kind == "Recv"]
        self.numbers = {recv.inputs[0].node: number for number, recv in enumerate(self.receivers)}
        self.result_count = len({v.position for v in partitions.vertices if v.kind == "Output"})
        outline = [(v.name, v.device, v.value and v.value.shape) for v in partitions.vertices]
        self.fingerprint = hashlib.sha256(repr(outline).encode()).hexdigest()

    @property
    def most_in_flight(self) -> int:
        return max((executor.most_in_flight for executor in self.local.values()), default=0)

    def __call__(self, *arguments: Any, log: Log | None = None) -> list[Any]:
        """A saved value that stays on another rank is None here."""
        post = _Post(self)
        runs = {name: _DeviceRun(self, name, post, log) for name in self.local}
        with post.peers or contextlib.nullcontext():
            if self.spans_ranks and len(runs) <= 1:
                found = [run.finish(arguments) for run in runs.values()]
            else:
                threads = workers(name or self.home for name in runs)
                tasks = {
                    threads[name or self.home]: functools.partial(run.finish, arguments)
                    for name, run in runs.items()
                }
                found = run_together(tasks, post.cancel)
        results = {position: token for each in found for position, token in each.items()}
        return [results.get(position) for position in range(self.result_count)]


class _Post:
    """The inboxes of this process's devices, and the way to the other ranks', for one call."""

    def __init__(self, plan: PartitionedExecutor) -> None:
        self.inboxes: dict[str, queue.SimpleQueue[Any]] = {name: queue.SimpleQueue() for name in plan.local}
        self.peers = None
        if plan.spans_ranks:
            highest = max(map(rank_of, plan.devices))
            self.peers = wire.Peers(highest, plan.fingerprint, self.inboxes)

    def deliver(self, device: str, number: int, tag: Tag, token: Any, memory: torch.device | None) -> None:
        if device in self.inboxes:
            self.inboxes[device].put((number, tag, ship(token, memory) if memory else token))
        else:
            assert self.peers
            self.peers.send(rank_of(device), device, number, tag, token)

    def cancel(self) -> None:
        for inbox in self.inboxes.values():
            inbox.put(_Cancelled())


class _DeviceRun(Run):
    def __init__(self, plan: PartitionedExecutor, device: str, office: _Post, log: Log | None) -> None:
        super().__init__(plan.local[device], log)
        self.plan, self.device, self.office, self.inbox = plan, device, office, office.inboxes[device]
        self.open: dict[Tag, Iteration] = {}
        self.early: dict[Tag, list[tuple[int, Any]]] = defaultdict(list)  # for iterations not yet started

    def finish(self, arguments: Sequence[Any]) -> dict[int, Any]:
        try:
            with below_autograd():  # which is set for each thread
                return super().finish(arguments)
        finally:
            self.open.clear()

    def post(self, node: Wired, iteration: Iteration, token: Any) -> None:
        number, value = self.plan.numbers[node.vertex], node.vertex.value
        target = self.plan.receivers[number].device
        if value is None and token is not DEAD:  # a control edge carries only life or death
            token = None
        memory = (memory_of(target) or value.device) if value and isinstance(token, torch.Tensor) else None
        self.office.deliver(target, number, iteration.tag, token, memory)

    def next_wave(self) -> int:
        while not self.inbox.empty() or (self.open and not self.ready):
            try:
                message = self.inbox.get(timeout=WAKE_S)
            except queue.Empty:
                continue
            if isinstance(message, BaseException):
                raise message
            self._receive(*message)
        return len(self.ready)

    def _receive(self, number: int, tag: Tag, token: Any) -> None:
        iteration = self.open.get(tag)
        if iteration is None:
            self.early[tag].append((number, token))
        elif number == DONE:
            self.settle(iteration)
        else:
            recv = self.plan.receivers[number]
            if isinstance(token, wire.Arrival):
                token = token.tensor.to(memory_of(self.device) or recv.inputs[0].node.value.device)  # type: ignore[union-attr]
            node = self.executor.nodes[recv]
            iteration.tokens[node.slots.start] = token.open() if isinstance(token, Parcel) else token
            self.ready.append((node, iteration))

    def start(self, frame: LoopRun) -> Iteration:
        iteration = super().start(frame)
        tag = iteration.tag
        self.open[tag] = iteration
        for number, token in self.early.pop(tag, ()):
            self._receive(number, tag, token)
        return iteration

    def retire(self, iteration: Iteration) -> None:
        tag = iteration.tag
        del self.open[tag]
        loop = self.plan.loops.get(tuple(name for name, _ in tag))
        if loop and loop.leader != self.device:
            self.office.deliver(loop.leader, DONE, tag, None, None)
        super().retire(iteration)
