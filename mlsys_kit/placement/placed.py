"""`apply`: a model that runs where a placement says."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, fx, nn

from mlsys_kit.hardware.workers import Worker, workers
from mlsys_kit.placement import private
from mlsys_kit.placement.executor import Executor, autocasts
from mlsys_kit.placement.exporting import refuse_lazy
from mlsys_kit.placement.graph import Graph, trace
from mlsys_kit.placement.problem import Placement
from mlsys_kit.placement.replay import Recorder, Replay, record_cuda_graph
from mlsys_kit.placement.settings import Settings, signature

MAX_TRACES = 64


def apply(model: nn.Module, placement: Placement | Mapping[str, str]) -> "Placed":
    """A module with the model's results, whose devices work at the same time, forward and backward.

    Like `Module.to`, this moves the model's own parameters and buffers in place, and tied weights stay tied.
    """
    if not isinstance(placement, Placement | Mapping):
        raise TypeError(
            f"apply takes the result of search, or {{op: device}}, not a {type(placement).__name__}."
        )
    if not isinstance(placement, Placement):
        placement = Placement(dict(placement), float("nan"))
    return Placed(model.unplaced if isinstance(model, Placed) else model, placement)


class Placed(nn.Module):
    """Has the model's own members under their own names, so optimizers and checkpoints serve both."""

    unplaced: Any  # the model
    placement: Placement
    _runs: dict[Any, tuple["Run", Callable[[list[Any]], list[Tensor]]]]
    _recent: tuple[Settings, ...] = ()  # two, since a script may switch between two modes at every step

    def __init__(self, model: nn.Module, placement: Placement) -> None:
        super().__init__()
        private.share_members(self, model)
        # The model is not a child, or its name would enter every key of the state dict.
        vars(self).update(unplaced=model, training=model.training, placement=placement, _runs={})
        team = self._team()
        state = [
            *model.named_parameters(remove_duplicate=False),
            *model.named_buffers(remove_duplicate=False),
        ]
        for name, tensor in state:
            if name in placement.devices:
                _move(tensor, team[placement.devices[name]].memory)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        flat, structure = private.tree_flatten((args, kwargs))
        call = structure, *map(signature, flat), autocasts()
        key = call, self._settings().key
        if (known := self._runs.pop(key, None)) is None:
            graph = trace(self.unplaced, args, kwargs)
            known = Run(graph, self.placement.devices, self._team()), graph.leaf_reader(self.unplaced)
            key = call, self._settings().key  # the trace ran Python, which may have filled a cache
            if len(self._runs) >= MAX_TRACES:
                del self._runs[next(iter(self._runs))]
        run, read_leaves = self._runs[key] = known  # last, as the most recently used
        home = next((value.device for value in flat if isinstance(value, Tensor)), torch.device("cpu"))
        return run(read_leaves(flat), home)

    def explain(self) -> str:
        """How the latest call ran, and each device's program."""
        return next(reversed(self._runs.values()))[0].explain() if self._runs else "Not called yet."

    def train(self, mode: bool = True) -> Self:
        self.unplaced.train(mode)
        self.training = mode
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.unplaced.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.unplaced.load_state_dict(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_runs": {}, "_recent": ()}  # threads cannot be copied

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "unplaced" not in vars(self):
            raise AttributeError(name)
        return getattr(self.unplaced, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(self.unplaced, name, value)

    # A placed Sequential, ModuleList or ModuleDict is still a container.

    def __getitem__(self, index: Any) -> Any:
        return self.unplaced[index]

    def __setitem__(self, index: Any, module: nn.Module) -> None:
        self.unplaced[index] = module

    def __iter__(self) -> Iterator[Any]:
        return iter(self.unplaced)

    def __len__(self) -> int:
        return len(self.unplaced)

    def __bool__(self) -> bool:
        return bool(self.unplaced)

    def _settings(self) -> Settings:
        for settings in self._recent:
            if settings.still_hold():
                return settings
        refuse_lazy(self.unplaced)
        latest = self._recent[:1]
        self._recent = Settings(self.unplaced, *latest), *latest
        return self._recent[0]

    def _team(self) -> dict[str, Worker]:
        return workers(dict.fromkeys([*self.placement.among, *self.placement.devices.values()]))


class Run:
    """One trace of a model, on its devices, joined to the caller's autograd graph."""

    def __init__(self, graph: Graph, devices: Mapping[str, str], team: Mapping[str, Worker]) -> None:
        self.graph, self.team = graph, team
        self.executor = Executor(
            graph, {op: team[device] for op, device in _complete(graph, devices).items()}
        )
        memories = {part.worker.memory for part in self.executor.parts}
        on_one_gpu = len(memories) == 1 and memories.pop().type == "cuda"
        self.record: Recorder | None = record_cuda_graph if on_one_gpu and graph.leaves else None
        self.note = (
            "Runs inside a CUDA graph." if self.record else "Each device runs its program on its own thread."
        )
        self.replays: dict[tuple[bool, ...], Replay] = {}

    def __call__(self, given: Sequence[Tensor], home: torch.device) -> Any:
        leaves = list(given)
        for index, memory in enumerate(self.executor.memories):
            if leaves[index].device != memory:
                if self.graph.leaves[index] in self.graph.state:
                    _move(leaves[index], memory)
                leaves[index] = leaves[index].to(memory)
        tracked = tuple(leaf.requires_grad and torch.is_grad_enabled() for leaf in leaves)
        engine = self._engine(leaves, tracked)
        if any(tracked):
            results = _Step.apply(engine, tracked, *leaves)
        else:
            with torch.no_grad():
                results, _ = engine.forward(leaves, tracked)
        fresh = (value.to(home) if isinstance(value, Tensor) else value for value in results)
        outputs = [next(fresh) if isinstance(value, fx.Node) else value for value in self.graph.outputs]
        for index, changed in zip(self.executor.rewritten, fresh, strict=True):
            given[index].copy_(changed)
        return private.tree_unflatten(outputs, self.graph.output_structure)

    def _engine(self, leaves: list[Tensor], tracked: tuple[bool, ...]) -> Executor | Replay:
        if self.record is None:
            return self.executor
        if tracked not in self.replays or not self.replays[tracked].serves(leaves):
            try:
                with torch.inference_mode(False), torch.no_grad():
                    self.replays[tracked] = Replay(self.executor, leaves, tracked, self.record)
            except RuntimeError as error:  # such as an op that waits for the host
                self.record, self.note = None, f"Runs on plain streams, since a CUDA graph failed: {error}"
                return self.executor
        return self.replays[tracked]

    def explain(self) -> str:
        names = {worker: name for name, worker in self.team.items()}
        programs = (f"# {names[part.worker]}\n{part.program.code.strip()}" for part in self.executor.parts)
        return "\n\n".join([self.note, *programs])


class _Step(torch.autograd.Function):
    """To the caller's autograd, all devices together are one op."""

    @staticmethod
    def forward(
        ctx: Any, engine: Executor | Replay, tracked: tuple[bool, ...], *leaves: Tensor
    ) -> tuple[Any, ...]:
        inner, ctx.tapes = engine.forward(leaves, tracked)
        ctx.engine = engine
        results = [value.detach() if isinstance(value, Tensor) else value for value in inner]
        pairs = zip(results, inner, strict=True)
        ctx.mark_non_differentiable(
            *(r for r, value in pairs if isinstance(r, Tensor) and not value.requires_grad)
        )
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("A placed model has no second derivative: create_graph=True is not supported.")
        tapes, keep = ctx.tapes, private.keeps_graph()
        if tapes is None:
            raise RuntimeError("To go backward through a placed model twice, pass retain_graph=True.")
        ctx.tapes = tapes if keep else None
        return None, None, *ctx.engine.backward(tapes, gradients, keep)


def _complete(graph: Graph, devices: Mapping[str, str]) -> dict[str, str]:
    """A device for every op of this trace, which may be of another mode or shape than the placement's.

    A new op follows its first input. Ops that must share a device follow their weight or buffer, if any.
    """
    if not any(name in devices for name in graph.ops):
        raise ValueError(
            f"The placement is of another model: it names no op such as {next(iter(graph.ops))!r}. "
            "To place whole modules, use problem.by_module."
        )
    leaders = {
        graph.colocate[n]: devices[n] for n in graph.colocate if graph.ops[n] in graph.state and n in devices
    }
    found: dict[str, str] = {}
    latest = next(iter(devices.values()))
    for name, node in graph.ops.items():
        latest = devices.get(name) or next(
            (found[graph.owner[value]] for value in graph.inputs(node)), latest
        )
        found[name] = leaders.setdefault(graph.colocate[name], latest) if name in graph.colocate else latest
    return found


def _move(tensor: Tensor, memory: torch.device) -> None:
    with torch.inference_mode(False):
        for held in (tensor, tensor.grad) if tensor.is_leaf else (tensor,):
            if held is not None and held.device != memory:
                held.data = held.data.to(memory)
