"""`torch.export`, with a refusal for each thing that it would silently leave out."""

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


def export(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ExportedProgram:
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

        model = copy.deepcopy(model, {id(tensor): stand_in(tensor) for tensor in _all_tensors(model)})
        args, kwargs = private.tree_map_only(Tensor, stand_in, (args, kwargs))
    program, assigned = _export_once(model, args, kwargs)
    before = dict(_attributes(model))
    if new := {path: value for path, value in assigned.items() if not isinstance(before.get(path), Tensor)}:
        # Only the next call shows whether these are caches, notes for the user, or state.
        later = copy.deepcopy(model, {id(tensor): tensor for tensor in _all_tensors(model)})
        for path, value in new.items():
            module, _, name = path.rpartition(".")
            blank = torch.empty(
                [*map(private.upper_bound, value.shape)], dtype=value.dtype, device=value.device
            )
            setattr(later.get_submodule(module), name, blank)
        _export_once(later, args, kwargs)
    return program


def _export_once(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[ExportedProgram, dict[str, Tensor]]:
    """The program, and the tensors that the forward pass assigned to plain attributes."""
    before: dict[str, Any] = {}
    assigned: dict[str, Tensor] = {}

    def note_assignments(traced: nn.Module, _args: Any, _output: Any) -> None:
        assigned.update(
            (path, x)
            for path, x in _attributes(traced)
            if isinstance(x, Tensor) and x is not before.get(path)
        )

    with (
        model.register_forward_pre_hook(lambda traced, _: before.update(_attributes(traced)), prepend=True),
        model.register_forward_hook(note_assignments),
        model.register_forward_hook(_refuse_custom_backward),
        model.register_forward_hook(functools.partial(_refuse_counters, _numbers(model))),
        torch.inference_mode(False),
        torch.enable_grad(),  # or the model's own no_grad regions would leave no mark
        _RefuseUntraced(),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "The tensor attribute.*_flat_weights")  # nn.LSTM's own doing
        program = torch.export.export(model, args, kwargs, strict=False)
    leaves = program.graph.find_nodes(op="placeholder")
    for leaf, spec in zip(leaves, program.graph_signature.input_specs, strict=True):
        if leaf.users and spec.target in assigned:
            raise ValueError(
                f"The forward pass carries {spec.target} from call to call, which a trace cannot. "
                "Make it a buffer, or pass it in and return it."
            )
    return program, assigned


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
            yield f"{path}.{name}".lstrip("."), value


def _all_tensors(model: nn.Module) -> list[Tensor]:
    plain = [value for _, value in _attributes(model) if isinstance(value, Tensor)]
    return [*model.parameters(), *model.buffers(), *plain]


def _numbers(model: nn.Module) -> dict[str, str]:
    return {path: repr(value) for path, value in _attributes(model) if type(value) in (int, float, bool)}


def _refuse_counters(before: dict[str, str], model: nn.Module, _args: Any, _output: Any) -> None:
    """A trace runs no Python, so `self.calls += 1` would silently stop counting."""
    for path, value in _numbers(model).items():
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
