"""`torch.export`, with a refusal for each thing that it would silently leave out."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from mlsys_kit.placement import private
from mlsys_kit.placement.private import tensors
from mlsys_kit.placement.settings import Settings

_EVERY_MODULE_HAS = vars(nn.Module()).keys()


def export(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ExportedProgram:
    refuse_lazy(model)
    state = [*model.parameters(), *model.buffers()]
    places = {tensor.device for tensor in (*state, *tensors((args, kwargs)))}
    # Export follows tensors by identity, so one tensor passed twice would become one input.
    args, kwargs = private.tree_map_only(
        Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), (args, kwargs)
    )
    if len(places) > 1 or torch.device("meta") in places:
        # Export wants one device. It never reads values, and untouched memory costs nothing.
        def stand_in(x: Tensor) -> Tensor:
            blank = torch.empty_like(x, device="cpu", requires_grad=x.requires_grad)
            return nn.Parameter(blank, x.requires_grad) if isinstance(x, nn.Parameter) else blank

        plain = [value for _, value in _attributes(model) if isinstance(value, Tensor)]
        model = _copy(model, {id(tensor): stand_in(tensor) for tensor in (*state, *plain)})
        args, kwargs = private.tree_map_only(Tensor, stand_in, (args, kwargs))
    program, assigned, carried = _export_once(model, args, kwargs)
    before = dict(_attributes(model))
    if not all(isinstance(before.get(path), Tensor) for path in assigned):
        # Only the next call shows whether these are caches, notes for the user, or state.
        later = _copy(model, {})
        for path, value in assigned.items():
            module, _, name = path.rpartition(".")
            setattr(later.get_submodule(module), name, private.tree_map_only(Tensor, _blank, value))
        _, _, carried = _export_once(later, args, kwargs)
    if carried:
        raise ValueError(
            f"The forward pass carries {carried[0]} from call to call, which a trace cannot. "
            "Make it a buffer, or pass it in and return it."
        )
    return program


def _copy(model: nn.Module, replaced: dict[int, Tensor]) -> nn.Module:
    """It shares the model's tensors, but for those that are `replaced`, by id."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in Settings(model).tensors} | replaced)


def refuse_lazy(model: nn.Module) -> None:
    for path, module in model.named_modules():
        if private.is_lazy(module):
            raise ValueError(
                f"{path or 'The model'} is a {type(module).__name__}, which has no shape until it is called. "
                "Call the model once before you place it."
            )


def _export_once(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[ExportedProgram, dict[str, Any], list[str]]:
    """The program, the plain attributes that the forward pass put tensors in, and those that it also read."""
    before: dict[str, list[Tensor]] = {}
    assigned: dict[str, Any] = {}

    def note_tensors(traced: nn.Module, _args: Any) -> None:
        before.update((path, tensors(value)) for path, value in _attributes(traced))

    def note_assignments(traced: nn.Module, _args: Any, _output: Any) -> None:
        weights = set(map(id, traced.parameters()))  # which nn.LSTM also lists in an attribute
        for path, value in _attributes(traced):
            if set(map(id, tensors(value))).difference(weights, map(id, before.get(path, ()))):
                assigned[path] = value

    held = {path: set(map(id, tensors(value))) for path, value in _attributes(model)}
    with (
        _lent(model),
        model.register_forward_pre_hook(note_tensors, prepend=True),
        model.register_forward_hook(note_assignments),
        model.register_forward_hook(_refuse_custom_backward),
        model.register_forward_hook(functools.partial(_refuse_counters, Settings(model).numbers)),
        torch.inference_mode(False),
        torch.enable_grad(),  # or the model's own no_grad regions would leave no mark
        _RefuseUntraced(),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "The tensor attribute.*_flat_weights")  # nn.LSTM's own doing
        program = torch.export.export(model, args, kwargs, strict=False)
    leaves = program.graph.find_nodes(op="placeholder")
    specs = zip(leaves, program.graph_signature.input_specs, strict=True)
    read = {id(program.constants.get(spec.target or "")) for leaf, spec in specs if leaf.users}
    return program, assigned, [path for path in assigned if not read.isdisjoint(held.get(path, ()))]


@contextlib.contextmanager
def _lent(model: nn.Module) -> Iterator[None]:
    """Export leaves copies in place of a module's lists and dicts, which would part them from the user's."""
    originals = [(module, dict(vars(module))) for module in model.modules()]
    try:
        for module, attributes in originals:
            own = {name: value for name, value in attributes.items() if name not in _EVERY_MODULE_HAS}
            vars(module).update(private.tree_map(lambda x: x, own, is_leaf=lambda x: type(x) is torch.Size))
            if _averages_all_batches(module):
                vars(module)["forward"] = functools.partial(_cumulative_batch_norm, module)
        yield
    finally:
        for module, attributes in originals:
            vars(module).clear()
            vars(module).update(attributes)


def _averages_all_batches(module: Any) -> bool:
    is_batch_norm = type(module).forward is private.BatchNorm.forward
    return is_batch_norm and module.momentum is None and module.training and module.track_running_stats


def _cumulative_batch_norm(norm: Any, x: Tensor) -> Tensor:
    """Batch norm with `momentum=None`. Torch's own reads the count of batches, which a trace cannot."""
    mean, variance = torch.zeros_like(norm.running_mean), torch.ones_like(norm.running_var)
    y = nn.functional.batch_norm(x, mean, variance, norm.weight, norm.bias, True, 1.0, norm.eps)
    share = 1 / norm.num_batches_tracked.add_(1).to(mean.dtype)
    norm.running_mean.lerp_(mean, share)
    norm.running_var.lerp_(variance, share)
    return y


def _blank(like: Tensor) -> Tensor:
    return torch.empty([*map(private.upper_bound, like.shape)], dtype=like.dtype, device=like.device)


class _RefuseUntraced(TorchFunctionMode):
    """Calls that leave no op in the graph, though they change results."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.register_hook:
            raise ValueError(
                "torch.export drops a hook that forward registers on a tensor. "
                "Give that gradient to a torch.library.custom_op."
            )
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            raise ValueError("torch.export drops `x.data = y`. Write x.copy_(y) under torch.no_grad().")
        return func(*args, **(kwargs or {}))


def _attributes(model: nn.Module) -> Iterator[tuple[str, Any]]:
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if name not in _EVERY_MODULE_HAS:
                yield f"{path}.{name}".lstrip("."), value


def _refuse_counters(before: dict[str, Any], model: nn.Module, _args: Any, _output: Any) -> None:
    """A trace runs no Python, so `self.calls += 1` would silently stop counting."""
    for path, value in Settings(model).numbers.items():
        if before.get(path, value) != value:
            raise ValueError(
                f"The forward pass changes {path}, which a trace cannot. Make it a buffer or, if only the "
                "first call changes it, call the model once beforehand."
            )


def _refuse_custom_backward(_model: nn.Module, _args: Any, output: Any) -> None:
    """Export keeps only the forward of an `autograd.Function`, so its gradients would be silently wrong."""
    steps, seen = [tensor.grad_fn for tensor in tensors(output)], set()
    while steps:
        if (step := steps.pop()) is not None and step not in seen:
            seen.add(step)
            steps += [earlier for earlier, _ in step.next_functions]
            if name := private.custom_backward(step):
                raise ValueError(
                    f"torch.export drops the backward of {name}. Register it with torch.library.custom_op, "
                    "or, for inference, call model.requires_grad_(False)."
                )
