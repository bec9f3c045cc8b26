"""The Python values that a trace has built in, such as a dropout rate or an entry of a config."""

import operator
import types
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from mlsys_kit.hardware.reach import CONTAINERS, Check, Place, Reach, constant_key, outline

_PLAIN = (int, float, str, tuple, types.FunctionType, type(None))
_kind_of_tensor = operator.attrgetter("requires_grad", "dtype")


@dataclass(frozen=True)
class _Identity:
    address: int
    thing: Any = field(compare=False)  # kept alive, so that nothing else takes its address


class Settings(Reach):
    """A model's settings at one moment. Moments with equal `key`s can share a trace."""

    def __init__(self, model: nn.Module, earlier: "Settings | None" = None) -> None:
        super().__init__([model], earlier.names if earlier else ())
        self._modules = set(map(id, model.modules()))
        self.key = frozenset(enumerate(map(self._describe, self.places)))  # unlike a tuple, hashed only once
        self.tensors = [place.value for place in self.places if isinstance(place.value, Tensor)]
        self._check, self._kinds = Check(self.places, self.containers), [*map(_kind_of_tensor, self.tensors)]

    def still_hold(self) -> bool:
        return self._check.holds() and [*map(_kind_of_tensor, self.tensors)] == self._kinds

    def unnamed(self, thing: Any, attributes: Mapping[str, Any]) -> Iterable[str]:
        yield from super().unnamed(thing, attributes)
        if isinstance(thing, nn.Module):
            yield from (name for name, value in attributes.items() if isinstance(value, _PLAIN))

    def _describe(self, place: Place) -> tuple[Any, ...]:
        """What a trace may assume of a place. Constants and containers count by value, others by id."""
        thing = place.value
        if constant := constant_key(thing):
            return place.owner, place.key, constant
        if isinstance(thing, tuple):
            contents: Any = len(thing)
        elif isinstance(thing, CONTAINERS):
            contents = outline(thing)
        elif isinstance(thing, Tensor):
            # A trace reads a module's own tensor afresh on each call, so another of its kind will do.
            is_own = id(self.places[place.owner].value) in self._modules
            contents = signature(thing), is_own or _Identity(id(thing), thing)
        else:
            contents = _Identity(id(thing), thing)
        return place.owner, place.key, type(thing), contents, self.first.get(id(thing))  # the last shows ties


def signature(value: Any) -> tuple[Any, ...]:
    """All that a trace assumes of an argument."""
    if isinstance(value, Tensor):
        return value.shape, value.layout is torch.strided and value.stride(), value.dtype, value.requires_grad
    return type(value), value
