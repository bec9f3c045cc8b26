"""Every private name of torch that this package needs."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

__all__ = ["BatchNorm", "tree_flatten", "tree_leaves", "tree_map", "tree_map_only", "tree_unflatten"]

ASSERT_METADATA = torch.ops.aten._assert_tensor_metadata.default


def tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def storage_id(tensor: Tensor) -> int:
    """Equal for a tensor and its views, also when they are fake and have no address."""
    return tensor.untyped_storage()._cdata


def arguments(node: torch.fx.Node) -> Iterator[tuple[str, Any, bool]]:
    """Each argument of an ATen op: its name, its value, and whether the op declares that it writes to it."""
    schema = getattr(node.target, "_schema", None)
    for index, argument in enumerate(schema.arguments if schema else ()):
        value = (
            node.args[index]
            if index < len(node.args)
            else node.kwargs.get(argument.name, argument.default_value)
        )
        yield argument.name, value, bool(argument.alias_info and argument.alias_info.is_write)


def custom_backward(step: torch.autograd.graph.Node) -> str | None:
    """What made this step of a backward pass, if that was the user's Python, which export leaves out."""
    function = getattr(step, "_forward_cls", None)
    if function is None or "torch._higher_order_ops" in function.__module__:
        return None
    if function.__name__.startswith("GeneratedBackwardFor"):  # a registered op brings its backward along
        return None
    return "a module's backward hook" if function.__name__ == "BackwardHookFunction" else function.__name__


def keeps_graph() -> bool:
    """Whether the running backward pass has `retain_graph=True`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def share_members(wrapper: nn.Module, model: nn.Module) -> None:
    """Give `wrapper` the very parameters, buffers and children of `model`, under the same names."""
    for table in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"):
        vars(wrapper)[table] = vars(model)[table]


def table_of(module: nn.Module, name: str) -> Mapping[str, Any]:
    """The dict that holds a module's tensor. Reading it is many times faster than `getattr`."""
    return next(table for table in (module._parameters, module._buffers, vars(module)) if name in table)


def is_lazy(module: nn.Module) -> bool:
    """Whether it has yet to be called, even if a checkpoint has given it weights."""
    return "_initialize_hook" in vars(module)


def upper_bound(size: int | torch.SymInt) -> int:
    """The most that a size that depends on the data can be, or 1 if export knows no bound."""
    if isinstance(size, int):
        return size
    node: Any = size.node
    bound = node.shape_env.bound_sympy(node.expr).upper
    return int(bound) if 0 <= bound < 2**40 else 1
