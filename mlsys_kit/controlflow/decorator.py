"""`cf.function`: trace on the first call, and run the graph for as long as the trace still holds."""

import contextlib
import copy
import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

import torch

from mlsys_kit.controlflow import torch_internals as internals
from mlsys_kit.controlflow.devices import canonical, current_device
from mlsys_kit.controlflow.errors import TraceError, Untraceable
from mlsys_kit.controlflow.executors import Options
from mlsys_kit.controlflow.inspection import Explanation, FunctionGraph
from mlsys_kit.controlflow.program import Program
from mlsys_kit.controlflow.swap import DEFAULT_BUDGET_BYTES
from mlsys_kit.controlflow.torch_internals import pytree
from mlsys_kit.controlflow.trace import trace
from mlsys_kit.controlflow.trace_control import Blank
from mlsys_kit.controlflow.tracer import active
from mlsys_kit.controlflow.watch import Snapshot, Watch, signature
from mlsys_kit.hardware.reach import constant_key

EXECUTORS = ("auto", "compiled", "dataflow")
MAX_SIGNATURES = 128
MAX_TRACES_PER_SIGNATURE = 8
_LEAVES = (torch.Tensor, int, float, torch.nn.Module)

Path = Program | str  # a string says why the function runs as plain Python


class _Cache:
    """The traces for each signature. An object in a signature is known by its id."""

    def __init__(self) -> None:
        self.traces: dict[Any, list[tuple[Watch, Path]]] = {}
        self.latest: Path | None = None
        self._references: dict[Any, list[Any]] = {}

    def add(self, key: Any, watch: Watch, path: Path, leaves: Sequence[Any]) -> None:
        if key not in self.traces and len(self.traces) >= MAX_SIGNATURES:
            self._forget(next(iter(self.traces)))
        self.traces[key] = [(watch, path), *self.traces.get(key, [])][:MAX_TRACES_PER_SIGNATURE]
        objects = [leaf for leaf in leaves if not isinstance(leaf, torch.Tensor)]
        self._references[key] = [self._reference(key, each) for each in objects]

    def _reference(self, key: Any, thing: Any) -> Any:
        """Traces go when their object does, which frees a deleted model, and its id for another."""
        try:
            owner = thing.__self__ if isinstance(thing, types.MethodType) else thing
            return weakref.ref(owner, lambda _: self._forget(key))
        except TypeError:
            return thing

    def __reduce__(self) -> tuple[Any, ...]:
        """A saved model traces again."""
        return _Cache, ()

    def _forget(self, key: Any) -> None:
        self.traces.pop(key, None)
        self._references.pop(key, None)


class Function:
    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__, self.options = function, options
        self._cache = _Cache()
        self._bound: tuple[Any, ...] = ()

    def __get__(self, instance: Any, owner: Any = None) -> "Function":
        if instance is None:
            return self
        method = object.__new__(Function)
        method.__dict__ = {**self.__dict__, "_bound": (instance,)}
        return method

    def __deepcopy__(self, memo: dict[int, Any]) -> "Function":
        twin = Function(copy.deepcopy(self.__wrapped__, memo), self.options)
        twin._bound = copy.deepcopy(self._bound, memo)
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A decorated function has taken its original's name, so pickle can find only this one."""
        name, home = getattr(self, "__qualname__", ""), sys.modules.get(self.__module__)
        importable = self.__module__ != "__main__" and getattr(home, name, None) is self
        return name if importable else super().__reduce_ex__(protocol)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args = (*self._bound, *args)
        if internals.is_transformed() or active.get():  # also inside another trace, which takes in our ops
            self._cache.latest = "it was called under another trace or transform"
            return self.__wrapped__(*args, **kwargs)
        path, inputs = self._prepare(args, kwargs)
        if isinstance(path, Program) and path.writes_to_shared_memory(inputs):
            path = "it writes in place to one of two tensors that share memory"
        self._cache.latest = path
        return self.__wrapped__(*args, **kwargs) if isinstance(path, str) else path(inputs)

    def graph(self, *args: Any, **kwargs: Any) -> FunctionGraph:
        """The graph that a call with these arguments runs."""
        program, inputs = self._prepare((*self._bound, *args), kwargs)
        if isinstance(program, str):
            raise ValueError(f"this call has no graph, and runs as plain Python: {program}")
        return FunctionGraph.of(program, inputs)

    def explain(self) -> Explanation:
        """Which path the latest call took, and why."""
        path = self._cache.latest
        if path is None:
            raise RuntimeError("there is no call to explain; call the function first")
        if isinstance(path, str):
            return Explanation.of("python", "plain Python", 1, [f"A graph cannot hold it: {path}."])
        executor, transfers = path.executor, path.swap.transfers if path.swap else None
        return Explanation.of(executor.name, executor.path, executor.in_flight(), executor.notes(), transfers)

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Path, list[torch.Tensor]]:
        flat = not kwargs and all(isinstance(arg, _LEAVES) for arg in args)
        leaves, structure = (args, None) if flat else pytree.tree_flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        key = (_modes(), structure, *map(_leaf_key, leaves))
        traces = self._cache.traces.get(key, [])
        for watch, path in traces:
            if (captured := watch.captured()) is not None:
                return path, tensors + captured
        watch, path, captured = self._trace(leaves, structure, [path for _, path in traces])
        self._cache.add(key, watch, path, leaves)
        return path, tensors + captured

    def _trace(
        self, leaves: Sequence[Any], structure: Any, earlier: list[Path]
    ) -> tuple[Watch, Path, list[torch.Tensor]]:
        def flat_function(*given: Any) -> Any:
            args, kwargs = pytree.tree_unflatten(given, structure) if structure else (given, {})
            return self.__wrapped__(*args, **kwargs)

        roots = [self.__wrapped__, *leaves]
        before = Snapshot([])
        try:
            before = Snapshot(roots)
            if "manual_seed" in before.names:
                raise Untraceable("it seeds a random generator", "")
            names = self._names(len(leaves)) if structure is None else [""] * len(leaves)
            traced = trace(flat_function, leaves, names, self.options.devices)
            if before.drawn_from():
                raise Untraceable("it draws Python's or NumPy's random numbers; use torch.rand", "")
            after = Snapshot(roots)
            if after.holds_traced_tensor():
                raise Untraceable("it stores a tensor outside itself, where a graph could only return it", "")
        except BaseException as error:
            before.restore()
            if isinstance(error, TraceError) or not isinstance(error, Exception):
                raise
            # If the fault is the user's, plain Python will meet it too, and give the usual traceback.
            reason = str(error) if isinstance(error, Untraceable) else f"tracing raised {error!r}"
            # Plain Python is always right. Try again after a change, unless that has not helped before.
            return Watch(Snapshot([]) if reason in earlier else before, []), reason, []
        return (
            Watch(after, traced.captured),
            Program(traced, self.options),
            traced.captured,
        )

    def _names(self, count: int) -> list[str]:
        names: list[str] = []
        with contextlib.suppress(TypeError, ValueError):  # not everything callable has a signature
            names = list(inspect.signature(self.__wrapped__).parameters)
        return (names + [""] * count)[:count]


@overload
def function(function: Callable[..., Any], /, **options: Any) -> Function: ...
@overload
def function(**options: Any) -> Callable[[Callable[..., Any]], Function]: ...
def function(  # type: ignore[misc]
    function: Callable[..., Any] | None = None,
    /,
    *,
    executor: str = "auto",
    parallel_iterations: int = 32,
    swap_memory: bool | int = False,
    devices: Mapping[str, str] | None = None,
) -> Any:
    """Run a function or an nn.Module as a graph, with its `cond` and `while_loop` calls inside that graph.

    `executor` is "compiled" (native code, or a CUDA graph), "dataflow" (the token executor) or "auto", which
    is "compiled" unless the graph spans devices.
    `parallel_iterations` limits how many iterations of a loop the token executor has in flight.
    `swap_memory` is how many bytes of saved values a call may keep on each device; True means 256 MiB.
    `devices` gives a device to calls that `graph(...).loop_body()` names, in place of `with cf.device`.
    """
    if executor not in EXECUTORS:
        raise ValueError(f"executor must be one of {EXECUTORS}, not {executor!r}")
    if not isinstance(parallel_iterations, int) or parallel_iterations < 1:
        raise ValueError(f"parallel_iterations must be an int, 1 or more, not {parallel_iterations!r}")
    if not isinstance(swap_memory, int) or swap_memory < 0:
        raise ValueError(f"swap_memory must be True, False or an int number of bytes, not {swap_memory!r}")
    swap_bytes = (
        None if swap_memory is False else DEFAULT_BUDGET_BYTES if swap_memory is True else swap_memory
    )
    device_map = {call: canonical(name) for call, name in (devices or {}).items()}
    options = Options(executor, parallel_iterations, swap_bytes, device_map)
    if function is None:
        return lambda function: Function(function, options)
    if not callable(function):
        raise TypeError(f"cf.function takes a function, and its options by name, not {function!r}")
    return Function(function, options)


def _modes() -> tuple[Any, ...]:
    """The global settings that change what a function traces to."""
    casts = internals.autocast_is_on() and [
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")
    ]
    defaults = torch.get_default_dtype(), internals.function_mode_count() and torch.get_default_device()
    return torch.is_grad_enabled(), defaults, casts and tuple(casts), current_device.get()


def _leaf_key(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return signature(leaf)
    if isinstance(leaf, types.MethodType):  # made anew at each mention
        return id(leaf.__self__), leaf.__func__
    return constant_key(leaf) or (Blank if isinstance(leaf, Blank) else id(leaf))
