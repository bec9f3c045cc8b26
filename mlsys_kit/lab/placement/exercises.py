"""Each exercise is one stage of the placer in miniature. Where it can, the real package is the judge."""

import random
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from mlsys_kit import placement
from mlsys_kit.lab.exercise import Exercise
from mlsys_kit.placement import Cluster, Device, Edge, Link, Op, Problem

Ops = dict[str, tuple[int, list[str]]]  # name: (milliseconds, the ops that it reads), producers first
Devices = dict[str, int]
DEVICES = 2


def _ops(rng: random.Random) -> Ops:
    ops: Ops = {}
    for name in "abcdef":
        ops[name] = rng.randint(1, 9), sorted(rng.sample(list(ops), min(len(ops), rng.randint(0, 2))))
    return ops


def _placed(rng: random.Random) -> tuple[Ops, Devices, int]:
    ops = _ops(rng)
    return ops, {name: rng.randrange(DEVICES) for name in ops}, rng.randint(1, 4)


def _problem(ops: Ops, transfer_ms: int = 0) -> Problem:
    nodes = tuple(Op(name, time_ms) for name, (time_ms, _) in ops.items())
    edges = tuple(Edge(source, name) for name, (_, inputs) in ops.items() for source in inputs)
    devices = tuple(Device(str(number)) for number in range(DEVICES))
    return Problem(nodes, edges, Cluster(devices, Link(latency_ms=transfer_ms)))


def _step_ms(ops: Ops, device: Devices, transfer_ms: int) -> float:
    return placement.evaluate(_problem(ops, transfer_ms), {name: str(device[name]) for name in ops})


def _finish_times(ops: Ops, join: Callable[[Iterable[int]], int] = max) -> list[int]:
    end: dict[str, int] = {}
    for name, (time_ms, inputs) in ops.items():
        end[name] = time_ms + join([0, *(end[source] for source in inputs)])
    return list(end.values())


critical_path = Exercise(
    lambda rng: (_ops(rng),),
    lambda ops: placement.lower_bounds(_problem(ops)).critical_path_ms,
    [
        "With a device for every op and free transfers, an op starts when its last input ends.",
        "Keep a dict of end times. `max(..., default=0)` serves an op with no inputs.",
    ],
    {
        "The op listed last need not be the one that ends last.": lambda ops: _finish_times(ops)[-1],
        "Inputs are computed at the same time: wait for the latest, not for their sum.": lambda ops: max(
            _finish_times(ops, sum)
        ),
    },
)


def _careless_step_ms(ops: Ops, device: Devices, transfer_ms: int, *, queue: bool, always: bool) -> int:
    end: dict[str, int] = {}
    for name, (time_ms, inputs) in ops.items():
        waits = [end[other] + transfer_ms * (always or device[other] != device[name]) for other in inputs]
        waits += [end[other] for other in end if queue and device[other] == device[name]]
        end[name] = max(waits, default=0) + time_ms
    return max(end.values())


step_time = Exercise(
    _placed,
    _step_ms,
    [
        "Keep each op's end time, and the time at which each device is next free.",
        "An op starts at the latest of: its device being free, and each input arriving.",
    ],
    {
        "A device runs one op at a time.": lambda *case: _careless_step_ms(*case, queue=False, always=False),
        "A tensor that stays on its device arrives at once.": lambda *case: _careless_step_ms(
            *case, queue=True, always=True
        ),
    },
)


def _greedy(ops: Ops, transfer_ms: int) -> Devices:
    device: Devices = {}
    for name in ops:
        so_far = _problem({other: ops[other] for other in (*device, name)}, transfer_ms)
        ends_ms = [
            placement.simulate(so_far, {op: str(d) for op, d in (device | {name: number}).items()})
            .query("activity == 'forward'")["end_ms"]
            .iloc[-1]
            for number in range(DEVICES)
        ]
        device[name] = ends_ms.index(min(ends_ms))
    return device


earliest_finish = Exercise(
    lambda rng: (_ops(rng), rng.randint(1, 4)),
    _greedy,
    [
        "This is your simulator with one change: work out the op's start on both devices.",
        "`min(range(2), key=...)` picks the earlier, and device 0 in a tie.",
    ],
    {"The device that is free first may have to wait for a transfer.": lambda ops, _: _greedy(ops, 0)},
    trials=8,
)


def _memory(rng: random.Random) -> tuple[Ops]:
    return ({name: (10 * size, inputs) for name, (size, inputs) in _ops(rng).items()},)


def _peak(tensors: Ops) -> float:
    ops = tuple(Op(name, 1, output_bytes=size) for name, (size, _) in tensors.items())
    problem = Problem(ops, _problem(tensors).edges, placement.gpus(1))
    return placement.peak_memory(problem, dict.fromkeys(tensors, "gpu:0"))["gpu:0"]


peak_memory = Exercise(
    _memory,
    _peak,
    [
        "First find each tensor's last reader.",
        "For each op: add its output, note the peak, and only then free the inputs that it was last to read.",
    ],
    {"A tensor is freed once its last reader has run.": lambda ops: sum(size for size, _ in ops.values())},
)


def _batch(rng: random.Random) -> tuple[Tensor, Tensor, Tensor]:
    generator = torch.Generator().manual_seed(rng.randrange(2**31))
    logits, drawn = torch.randn(3, 2, generator=generator), torch.randint(2, (5, 3), generator=generator)
    return logits, drawn, 10 + 10 * torch.rand(5, generator=generator)


def _loss(logits: Tensor, drawn: Tensor, weights: Tensor) -> Tensor:
    return (weights * torch.distributions.Categorical(logits=logits).log_prob(drawn).sum(1)).mean()


def _gradient(loss: Callable[..., Tensor], logits: Tensor, *batch: Tensor) -> Tensor:
    value = loss(logits.requires_grad_(), *batch)
    if not (isinstance(value, Tensor) and value.requires_grad and value.numel() == 1):
        raise ValueError("The loss must be one number, computed from `logits` by torch ops.")
    return torch.autograd.grad(value, logits)[0]


policy_loss = Exercise(
    _batch,
    lambda *batch: _gradient(lambda logits, drawn, ms: _loss(logits, drawn, ms - ms.mean()), *batch),
    [
        "`logits.log_softmax(1)[range(groups), drawn]` is [sample, group]. Sum each row.",
        "Multiply by `step_ms - step_ms.mean()`, and take the mean over the samples.",
    ],
    {
        "Subtract the baseline. Without it, every draw is discouraged, the good ones only less.": _loss,
        "The sign is wrong: lowering this loss makes slow placements likelier.": lambda logits, drawn, ms: (
            _loss(logits, drawn, ms.mean() - ms)
        ),
    },
    run=_gradient,
)
