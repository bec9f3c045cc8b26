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

from mlsys_kit.hardware.reach import Place, Reach
from mlsys_kit.placement import private
from mlsys_kit.placement.held import EVERY_MODULE_HAS, Held
from mlsys_kit.placement.private import tensors
from mlsys_kit.placement.settings import Settings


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

        plain = [x for module in model.modules() for x in vars(module).values() if isinstance(x, Tensor)]
        model = _copy(model, {id(tensor): stand_in(tensor) for tensor in (*state, *plain)})
        args, kwargs = private.tree_map_only(Tensor, stand_in, (args, kwargs))
    names = Reach([model]).names
    program, assigned, carried = _export_once(model, names, args, kwargs)
    before = Held(model, names).attributes()
    if not all(path in before and isinstance(before[path].value, Tensor) for path in assigned):
        # Only the next call shows whether these are caches, notes for the user, or state.
        with _lent(model, names):
            for route in assigned.values():
                for place in route:
                    place.write(private.tree_map_only(Tensor, _blank, place.value))
            _, _, carried = _export_once(model, names, args, kwargs)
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
    model: nn.Module, names: set[str], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[ExportedProgram, dict[str, list[Place]], list[str]]:
    """The program, the attributes that the forward pass put tensors in, and those that it also read.

    Each assigned one comes with those that lead to it, since the pass may have made their objects too.
    """
    before: dict[str, list[Tensor]] = {}
    assigned: dict[str, list[Place]] = {}

    def note_tensors(traced: nn.Module, _args: Any) -> None:
        before.update(Held(traced, names).tensors())

    def note_assignments(traced: nn.Module, _args: Any, _output: Any) -> None:
        weights = set(map(id, traced.parameters()))  # which nn.LSTM also lists in an attribute
        after = Held(traced, names)
        for path, place in after.attributes().items():
            if set(map(id, tensors(place.value))).difference(weights, map(id, before.get(path, ()))):
                steps = filter(after.is_attribute, after.route(place))
                assigned[path] = [step._replace(value=_copy_containers(step.value)) for step in steps]

    held = Held(model, names)
    given = held.tensors()
    with (
        _lent(model, names),
        model.register_forward_pre_hook(note_tensors, prepend=True),
        model.register_forward_hook(note_assignments),
        model.register_forward_hook(_refuse_custom_backward),
        model.register_forward_hook(functools.partial(_refuse_counters, held.numbers(), names)),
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
    return program, assigned, [path for path in assigned if read & set(map(id, given.get(path, ())))]


@contextlib.contextmanager
def _lent(model: nn.Module, names: set[str]) -> Iterator[None]:
    """Leaves the model, and the objects that it holds, as they were.

    Export puts copies in place of a module's lists and dicts, and the forward pass may store fake tensors.
    """
    originals = [(module, dict(vars(module))) for module in model.modules()]
    undo = Held(model, names).undoing()
    try:
        for module, attributes in originals:
            own = {name: value for name, value in attributes.items() if name not in EVERY_MODULE_HAS}
            vars(module).update(_copy_containers(own))
            if _averages_all_batches(module):
                vars(module)["forward"] = functools.partial(_cumulative_batch_norm, module)
        yield
    finally:
        undo()
        for module, attributes in originals:  # export also copies those that no code names
            vars(module).update(attributes)


def _copy_containers(value: Any) -> Any:
    return private.tree_map(lambda x: x, value, is_leaf=lambda x: type(x) is torch.Size)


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


def _refuse_counters(
    before: dict[str, Any], names: set[str], model: nn.Module, _args: Any, _output: Any
) -> None:
    """A trace runs no Python, so `self.calls += 1` would silently stop counting."""
    for path, value in Held(model, names).numbers().items():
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
