"""The devices that are here: their links, measured, and a stopwatch for whole placements."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from mlsys_kit.hardware.timing import compare
from mlsys_kit.hardware.workers import Worker, release_cores, run_together, workers
from mlsys_kit.placement.clusters import Cluster, Device, Link
from mlsys_kit.placement.costs import time_ms
from mlsys_kit.placement.graph import Graph
from mlsys_kit.placement.mail import Mail, Port
from mlsys_kit.placement.placed import Run
from mlsys_kit.placement.private import tensors
from mlsys_kit.placement.problem import Placement

LARGE_BYTES = 16 * 2**20
TRIPS = 10
USABLE = 0.9  # of a GPU's free memory: the rest is for libraries' workspaces and for fragmentation


def measured_cluster(names: Sequence[str], training: bool) -> Cluster:
    team = workers(names)
    if not names or len(set(team.values())) < len(names):
        raise ValueError(f"The devices must be one or more, and distinct, not {list(names)}.")
    models: dict[str, str] = {}
    devices = []
    for name, worker in team.items():
        if worker.memory.type == "cpu":
            devices.append(Device(name, "cpu"))
        else:
            model = torch.cuda.get_device_name(worker.memory)
            streams = sum(other.memory == worker.memory for other in team.values())
            usable = torch.cuda.mem_get_info(worker.memory)[0] * USABLE + torch.cuda.memory_reserved(
                worker.memory
            )
            devices.append(
                Device(name, models.setdefault(model, model if models else "gpu"), usable / streams)
            )
    known: dict[frozenset[torch.device], Link] = {}
    links: dict[str, dict[str, Link]] = {name: {} for name in names}
    for (a, first), (b, second) in itertools.permutations(team.items(), 2):
        if (pair := frozenset([first.memory, second.memory])) not in known:
            known[pair] = _measured_link(first, second, training, is_one_gpu(team))
        links[a][b] = known[pair]
    return Cluster(tuple(devices), links=links)


def is_one_gpu(team: Mapping[str, Worker]) -> bool:
    first, *others = {worker.memory for worker in team.values()}
    return first.type == "cuda" and not others


def _measured_link(first: Worker, second: Worker, training: bool, graphed: bool) -> Link:
    """Bounce a tensor to and fro, through the very mail that placed models use."""

    def one_way_ms(size_bytes: int) -> float:
        ball = torch.zeros(size_bytes // 4, device=first.memory, requires_grad=training)

        def play(mail: Mail, side: int, other: torch.device) -> None:
            port, value = Port(mail), ball
            for box in range(2 * TRIPS):
                if box % 2 == side:
                    port.send(box, value, other)
                else:
                    value = port.receive(box, other)

        def rally() -> None:
            mail = Mail(2 * TRIPS)
            tasks = {first: lambda: play(mail, 0, second.memory), second: lambda: play(mail, 1, first.memory)}
            run_together(tasks, mail.cancel)

        return time_ms(rally, first.memory, graphed) / (2 * TRIPS)

    port, small = Port(Mail(1)), torch.zeros(1, requires_grad=training)

    def both_ends() -> None:
        port.send(0, small, small.device)
        port.receive(0, small.device)

    both_ends_ms = time_ms(both_ends, small.device, graphed=False)
    overhead_ms, small_ms = 0.0 if graphed else both_ends_ms / 2, one_way_ms(4)
    shared = first.memory == second.memory
    gb_per_s = None if shared else LARGE_BYTES / 1e6 / max(one_way_ms(LARGE_BYTES) - small_ms, 1e-6)
    return Link(gb_per_s, max(small_ms - 2 * overhead_ms, 0.0), overhead_ms)


class Stopwatch:
    """Really runs placements of a captured model, on stand-ins for whatever a step would change."""

    def __init__(self, graph: Graph, leaves: Sequence[Tensor], names: Sequence[str], training: bool) -> None:
        self.graph, self.names = graph, tuple(names)
        self.leaves = [x.detach().requires_grad_(training and x.requires_grad) for x in leaves]

    def times_ms(self, placements: Sequence[Placement], repeats: int = 5) -> list[float]:
        """The median time of a step with each. Rivals take turns, unless each needs the GPUs' memory."""
        gpus = [*{worker.memory for worker in workers(self.names).values() if worker.memory.type == "cuda"}]
        times_ms: list[float] = []
        with torch.random.fork_rng(gpus), torch.enable_grad():
            for rivals in [[placement] for placement in placements] if gpus else [placements]:
                try:
                    steps = {index: self._step(rival, gpus) for index, rival in enumerate(rivals)}
                    times_ms += [1e3 * timing.median_s for timing in compare(steps, repeats=repeats).values()]
                except torch.OutOfMemoryError:
                    times_ms += [float("inf")] * len(rivals)
                steps = {}
        release_cores()
        return times_ms

    def _step(self, placement: Placement, gpus: list[torch.device]) -> Callable[[], None]:
        run = Run(self.graph, placement.devices, workers(placement.among or self.names))
        leaves = [
            (x.detach().clone() if leaf in self.graph.written else x.detach()).requires_grad_(x.requires_grad)
            for leaf, x in zip(self.graph.leaves, self.leaves, strict=True)
        ]
        given = [x for leaf, x in zip(self.graph.leaves, leaves, strict=True) if leaf in self.graph.arguments]
        home, tracked = (
            given[0].device if given else torch.device("cpu"),
            [x for x in leaves if x.requires_grad],
        )
        ones = functools.cache(lambda shape, dtype: torch.ones(shape, dtype=dtype, device=home))

        def step() -> None:
            fresh = [x.clone() if index in run.executor.rewritten else x for index, x in enumerate(leaves)]
            if outputs := [x for x in tensors(run(fresh, home)) if x.requires_grad]:
                torch.autograd.grad(
                    outputs, tracked, [ones(x.shape, x.dtype) for x in outputs], allow_unused=True
                )
            for gpu in gpus:
                torch.cuda.synchronize(gpu)

        return step
