"""Runs the user's code on tensors without data, and writes down each op.

Each branch and loop body gets a scope. A tensor from outside is *borrowed*: the scope sees a stand-in with
no history, so that autograd can differentiate the scope by itself.
"""

import contextlib
import contextvars
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from mlsys_kit.controlflow import indexing, ops, python_numbers
from mlsys_kit.controlflow import torch_internals as internals
from mlsys_kit.controlflow.devices import Site, Sites
from mlsys_kit.controlflow.errors import TraceError, Untraceable, user_line
from mlsys_kit.controlflow.graph import Node, Op, Region, Value
from mlsys_kit.controlflow.ops import aten
from mlsys_kit.controlflow.torch_internals import FakeTensor, FunctionalTensor, pytree
from mlsys_kit.hardware.reach import is_library

active: contextvars.ContextVar["Tracer | None"] = contextvars.ContextVar("tracer", default=None)

_COPIES = {aten.alias.default, aten.detach.default, aten.clone.default}
_COPIES |= {aten.lift_fresh.default, aten.lift_fresh_copy.default}
_RENAMED = {
    # Values never change, so it does not matter whether these copy, and reshape takes any strides.
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    # These return views without declaring it.
    aten.unsafe_split.Tensor: aten.split.Tensor,
    aten.unsafe_split_with_sizes.default: aten.split_with_sizes.default,
}
_READS_DATA = {"__bool__", "__int__", "__float__", "__complex__", "__index__", "__array__"}
_READS_DATA |= {"item", "tolist", "numpy"}
_TOUCHES_AUTOGRAD = {"backward", "grad", "register_hook", "retain_grad"}


@dataclass
class StandIn:
    """What a scope sees of a loop variable or of a tensor from outside."""

    value: Value
    tensor: torch.Tensor  # user code gets this, and may write to it
    leaf: torch.Tensor  # gradients are taken with respect to this
    outer: Any = None


@dataclass(eq=False)
class Scope:
    parent: "Scope | None"
    path: str = ""  # what the names of its calls start with
    counts: Counter[str] = field(default_factory=Counter)
    nodes: list[Node] = field(default_factory=list)
    borrowed: dict[int, StandIn] = field(default_factory=dict)  # by the id of the outer tensor
    mark: object = field(default_factory=object)  # on each tensor that the scope makes

    def new_name(self, stem: str) -> str:
        """The same in every trace of the same code, so that a device map can use it."""
        self.counts[stem] += 1
        return f"{self.path}{stem}{self.counts[stem] if self.counts[stem] > 1 else ''}"


class Tracer(torch.overrides.TorchFunctionMode):
    def __init__(self, device_map: Mapping[str, str]) -> None:
        super().__init__()
        self.sites = Sites(device_map)
        self.first_read_at: dict[Value, Site] = {}
        self.root = self.scope = Scope(None)
        self.recorder = internals.Recorder(self._record)
        self.indices = indexing.Indices()
        self.line = ""  # set while gradients are traced, when no user code is running
        self.control_nodes: list[Any] = []  # for `gradients.py`
        self._in_user_code = False

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        token = active.set(self)
        try:
            with self.recorder.recording(), self:
                yield
        finally:
            active.reset(token)
            self.recorder.on_op = None  # fake tensors hold the recorder from C++, unseen by the collector

    @contextlib.contextmanager
    def within(self, scope: Scope) -> Iterator[Scope]:
        previous, self.scope = self.scope, scope
        try:
            yield scope
        finally:
            self.scope = previous

    def nested(self, name: str = "") -> contextlib.AbstractContextManager[Scope]:
        return self.within(Scope(self.scope, f"{name}."))

    @contextlib.contextmanager
    def user_code(self, running: bool = True) -> Iterator[None]:
        previous, self._in_user_code = self._in_user_code, running
        try:
            yield
        finally:
            self._in_user_code = previous

    # Tensors and values.

    def tensor(self, value: Value) -> torch.Tensor:
        fake = self.recorder.empty(value.shape, value.strides, dtype=value.dtype, device=value.device)
        return internals.wrap(self._tag(fake, value))

    def value(self, tensor: torch.Tensor) -> Value:
        return internals.unwrap(tensor, catch_up=True).traced_value

    def region(self, results: Sequence[torch.Tensor]) -> Region:
        """The current scope so far. Results are contiguous, since other scopes must know their strides."""
        values = tuple(self.value(result.contiguous()) for result in results)
        return Region(tuple(self.scope.nodes), values)

    def stand_in(self, value: Value, requires_grad: bool, outer: Any = None) -> StandIn:
        leaf = self.tensor(value).requires_grad_(requires_grad)
        with torch.enable_grad():  # a leaf cannot be written to, but its clone can
            return StandIn(value, leaf.clone() if requires_grad else leaf, leaf, outer)

    def local(self, tensor: torch.Tensor, name: str = "") -> torch.Tensor:
        """The tensor as the current scope sees it."""
        scope, traced = self.scope, isinstance(tensor, FunctionalTensor)
        if traced and internals.unwrap(tensor, catch_up=False).traced_scope is scope.mark:
            return tensor
        if scope.parent is not None:
            with self.within(scope.parent):
                tensor = self.local(tensor)
                value = self.value(tensor)
        elif traced:
            raise Untraceable("a branch or a loop body stores a tensor outside itself; return it instead")
        elif type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            raise Untraceable("it uses a sparse tensor or a tensor subclass")
        else:
            value = Value.of(tensor, name)
        if id(tensor) not in scope.borrowed:
            scope.borrowed[id(tensor)] = self.stand_in(value, tensor.requires_grad, tensor)
            python_numbers.marked(scope.borrowed[id(tensor)].tensor, python_numbers.is_number(tensor))
        return scope.borrowed[id(tensor)].tensor

    def written(self) -> list[StandIn]:
        """The borrowed tensors that the current scope wrote to in place."""
        borrowed = [each for each in self.scope.borrowed.values() if each.tensor is not each.outer]
        written = [each for each in borrowed if self.value(each.tensor) is not each.value]
        storages = [internals.storage_id(each.outer) for each in borrowed] if written else []
        for each in written:
            if storages.count(internals.storage_id(each.outer)) > 1:
                raise Untraceable("it writes in place to one of two outer tensors that share memory")
            if each.tensor.shape != each.outer.shape:
                raise Untraceable("it reshapes an outer tensor in place")
            if each.leaf.requires_grad and each.tensor.grad_fn.name() == "CloneBackward0":  # type: ignore[union-attr]
                raise Untraceable("it updates a parameter in place")
        return written

    def emit(self, target: Callable[..., None], *args: Any) -> None:
        """Record a call of one of our own ops that returns nothing."""
        with self.user_code(False):
            values = pytree.tree_map_only(torch.Tensor, lambda t: self.value(self.local(t)), args)
        self.scope.nodes.append(Op(target, values, (), {}, False, user_line(), *self.sites.current()))

    def _tag(self, fake: Any, value: Value) -> Any:
        fake.traced_value, fake.traced_scope = value, self.scope.mark
        return fake

    # Above autograd: the calls that the user wrote.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._in_user_code:
            return func(*args, **kwargs or {})
        name = func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__
        if name in _READS_DATA and (asked := _asked_by_user(name, sys._getframe(1))):
            raise TraceError(
                f"{asked.strip('_')}() needs a tensor's value, which is not known while tracing. "
                "Use cf.cond for `if`, cf.while_loop for `while`, and & | ~ for `and`, `or` and `not`. "
                "Keep other values as tensors."
            )
        if func.__name__ == "__set__" or (name in _TOUCHES_AUTOGRAD and func is not torch.autograd.grad):
            raise Untraceable(f"it uses .{name}")
        if internals.under_torch_func():
            raise Untraceable("it calls torch.func; torch.autograd.grad can be traced")
        if name == "_is_all_true":  # how torch.distributions checks its arguments
            with self.user_code(False):
                check(self.local(args[0]).all(), "a distribution was given an invalid value")
            return True
        with self.user_code(False), self._calling(func, name):
            args, kwargs = pytree.tree_map_only(torch.Tensor, self.local, (args, kwargs or {}))
            if name in ("__getitem__", "__setitem__"):
                args = (*self.indices.select(args[0], args[1], self.value), *args[2:])
            if name in python_numbers.OPERATORS and not kwargs and python_numbers.among(args):
                return python_numbers.operate(func, name, args)
            if func is torch.gru_cell and args[0].is_cuda:
                func = _gru_cell
            return func(*args, **kwargs)

    def _calling(self, func: Any, name: str) -> contextlib.AbstractContextManager[None]:
        if func is torch.autograd.grad:  # its ops go where their forward ops went
            return contextlib.nullcontext()
        return self.sites.calling(self.scope.new_name(name.strip("_").replace(".", "_")))

    # Below autograd: ATen ops, forward and backward.

    def _record(self, target: Any, args: Any, kwargs: Any, run: Callable[..., Any]) -> Any:
        line = self.line or user_line()
        if "as_strided" in target.__name__:
            raise Untraceable("as_strided depends on where a tensor lies in memory")
        try:
            result = run(*self.indices.any_valid(target, args))
        except internals.DEPENDS_ON_DATA:
            raise Untraceable("a shape or a Python value depends on a tensor's data") from None
        unpack = isinstance(result, tuple | list)
        fakes = list(result) if unpack else [] if result is None else [result]
        if all(fake is not None and not isinstance(fake, torch.Tensor) for fake in fakes) and fakes:
            return result  # a question about shapes, or about a constant
        fakes = [fake if isinstance(fake, torch.Tensor) else None for fake in fakes]  # attention adds sizes
        outputs = tuple(Value() if fake is None else Value.of(fake) for fake in fakes)
        args, kwargs = pytree.tree_map_only(torch.Tensor, self._operand, (tuple(args), kwargs))
        source = args[0] if target in _COPIES else args[1] if target is aten.copy.default else None
        if isinstance(source, Value) and source.layout == outputs[0].layout:
            outputs = (source,)
        else:
            site = self.sites.current()
            op = Op(_RENAMED.get(target, target), args, outputs, kwargs, unpack, line, *site)
            for value in op.inputs:
                self.first_read_at.setdefault(value, site)
            self.scope.nodes += self.indices.resolve(op)
        for fake, value in zip(fakes, outputs, strict=True):
            if fake is not None:
                self._tag(fake, value)
        return result

    def _operand(self, tensor: Any) -> Value:
        if isinstance(tensor, FakeTensor):
            return tensor.traced_value  # type: ignore[attr-defined]
        # Real data, such as the list in `torch.tensor([1, 2])`, becomes an input of the graph.
        constant = StandIn(Value.of(tensor), tensor, tensor, tensor)
        return self.root.borrowed.setdefault(id(tensor), constant).value


def _gru_cell(x: Any, h: Any, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None) -> torch.Tensor:
    """A GPU's own op for this has no shape rule, so it cannot run on tensors without data."""
    x_reset, x_update, x_new = torch.nn.functional.linear(x, w_ih, b_ih).chunk(3, 1)
    h_reset, h_update, h_new = torch.nn.functional.linear(h, w_hh, b_hh).chunk(3, 1)
    new = torch.tanh(x_new + torch.sigmoid(x_reset + h_reset) * h_new)
    return new + torch.sigmoid(x_update + h_update) * (h.to(new.dtype) - new)  # the cast is for autocast


def _asked_by_user(name: str, caller: Any) -> str | None:
    """What the user's code called, if it called. A traced tensor's `__bool__` is Python that calls `item`."""
    if caller.f_code.co_qualname.startswith("FunctionalTensor."):
        name, caller = caller.f_code.co_name, caller.f_back
    return None if is_library(caller.f_code.co_filename) else name


def check(holds: Any, message: str) -> None:
    """Raise RuntimeError unless `holds`: now, or when the graph being traced runs."""
    tracer = active.get()
    if tracer and isinstance(holds, torch.Tensor):
        tracer.emit(ops.check, holds, f"{user_line()}: {message}")
    else:
        ops.check(holds, message)
