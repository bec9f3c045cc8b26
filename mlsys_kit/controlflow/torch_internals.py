"""Every private name of torch that this package uses."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["FakeTensor", "FunctionalTensor", "pytree"]

DEPENDS_ON_DATA = (DataDependentOutputException, DynamicOutputShapeException)

real_tensors = _disable_current_modes
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView  # ops skip all bookkeeping for gradients
without_autocast = torch._C._DisableAutocast
under_torch_func = torch._C._are_functorch_transforms_active
function_mode_count = torch._C._len_torch_function_stack  # a default device is such a mode
autocast_is_on = torch._C._is_any_autocast_enabled
backward_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
next_autograd_number = torch._C._autograd._get_sequence_nr  # autograd numbers its nodes as it makes them


def running_autograd_number() -> int:
    """The number of the node whose backward is running, or -1."""
    node = torch._C._current_autograd_node()
    return -1 if node is None else node._sequence_nr()


def is_transformed() -> bool:
    """Whether something else wants to see each op: torch.func, forward AD, a dispatch mode or Dynamo."""
    return (
        torch.compiler.is_compiling()
        or under_torch_func()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack() > 0
    )


_one_trace_at_a_time = threading.RLock()  # each sets and restores flags that all threads share


class _Functionalize(FunctionalTensorMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._linalg_check_errors.default:  # our graphs keep checks with no token
            return func(unwrap(args[0], catch_up=True), *args[1:], **kwargs or {})
        return super().__torch_dispatch__(func, types, args, kwargs)


class Recorder(FakeTensorMode):
    """Runs ops on tensors that have shapes but no data, and shows each op to `on_op`.

    It sits below autograd and functionalization, so it sees backward ops too, and never a write in place.
    """

    def __init__(self, on_op: Callable[..., Any]) -> None:
        super().__init__(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self.on_op: Callable[..., Any] | None = on_op

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = super().__torch_dispatch__
        on_op = self.on_op
        if on_op is None or func.namespace in ("prim", "profiler"):
            return run(func, types, args, kwargs or {})
        with self.paused():  # working out shapes runs further ops
            return on_op(func, args, kwargs or {}, lambda *given: run(func, types, given, kwargs or {}))

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        on_op, self.on_op = self.on_op, None
        try:
            yield
        finally:
            self.on_op = on_op

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        grad_mode = torch.is_grad_enabled()
        with (
            _one_trace_at_a_time,
            _shared_flags(),
            torch.inference_mode(False),
            torch.set_grad_enabled(grad_mode),
            torch.autograd.set_multithreading_enabled(False),
            torch.autograd._force_original_view_tracking(True),  # or writes to views need as_strided
            self,
            _Functionalize(),
        ):
            yield

    def empty(self, shape: tuple[int, ...], strides: tuple[int, ...] | None, **options: Any) -> Any:
        """A fake tensor, made without recording an op."""
        with self.paused(), real_tensors(), self:
            if strides is None:
                return torch.empty(shape, **options)
            return torch.empty_strided(shape, strides, **options)


@contextlib.contextmanager
def _shared_flags() -> Iterator[None]:
    log = logging.getLogger("torch._subclasses.fake_tensor")  # it prints each exception that it raises
    was_disabled, log.disabled = log.disabled, True
    # oneDNN's LSTM op saves what its backward needs only in grad mode, which is off when a graph runs.
    enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(enabled)
        log.disabled = was_disabled


def wrap(fake: Any) -> torch.Tensor:
    """The tensor that user code sees. A write to it replaces the fake tensor inside."""
    return FunctionalTensor.to_functional(fake)


def unwrap(tensor: Any, *, catch_up: bool) -> Any:
    """The fake tensor inside. To catch up with writes to its aliases may record ops."""
    return tensor.from_functional() if catch_up else torch._from_functional_tensor(tensor.elem)


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


class _Dispatched(Exception):
    pass


class _StopAtFirstOp(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _Dispatched(func, args, kwargs)


def fastest_binding(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`torch.add` is a microsecond quicker than `aten.add.Tensor`. Use it if it makes the very same call."""
    name = op.overloadpacket.__name__

    def dispatched(function: Any) -> Any:
        try:
            with _one_trace_at_a_time, below_autograd(), _StopAtFirstOp():
                function(*args, **kwargs)
        except _Dispatched as call:
            return pytree.tree_map_only(torch.Tensor, id, call.args)
        except (TypeError, RuntimeError):
            return None

    wanted = dispatched(op)
    for home in (torch._C.TensorBase, torch._C._VariableFunctions, torch._C._nn):
        if wanted and callable(getattr(home, name, None)) and dispatched(getattr(home, name)) == wanted:
            return getattr(home, name)
    return op._op


def in_place_variant(op: Any) -> Any:
    packet = getattr(torch.ops.aten, f"{op.overloadpacket.__name__}_", None)
    variant = getattr(packet, op._overloadname, None)
    alike = variant and [a.name for a in variant._schema.arguments] == [a.name for a in op._schema.arguments]
    return variant if alike else None


def fuse(function: Callable[..., Any], buffers: list[torch.Tensor]) -> Callable[..., Any]:
    """Compile a function that works in place on these buffers with Inductor."""
    from torch._inductor import compile as compile_module
    from torch.fx.experimental.proxy_tensor import make_fx

    with _one_trace_at_a_time:
        module = make_fx(lambda *tensors: [function(*tensors)][:0], tracing_mode="fake")(*buffers)
        return compile_module(module, list(buffers))
