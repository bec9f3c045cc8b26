"""What a model holds, by path, so that state which its forward pass changes can be refused by name."""

from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from mlsys_kit.hardware.reach import Place, Reach, constant_key
from mlsys_kit.placement import private

EVERY_MODULE_HAS = vars(nn.Module()).keys()
_NUMBERS = (int, float, bool)


class Held(Reach):
    """The model's own places, without those that only its code reaches: globals, closures and classes."""

    def __init__(self, model: nn.Module, names: Iterable[str]) -> None:
        """`names` come from a walk that did follow the code."""
        super().__init__([model], names)

    def visit(self, at: int, thing: Any) -> None:
        if not isinstance(thing, FunctionType | type):
            super().visit(at, thing)

    def unnamed(self, thing: Any, attributes: Mapping[str, Any]) -> Iterable[str]:
        yield from super().unnamed(thing, attributes)
        if isinstance(thing, nn.Module):  # code may make up a name, as in setattr(self, f"_h{k}", h)
            own = ((name, value) for name, value in attributes.items() if name not in EVERY_MODULE_HAS)
            yield from (name for name, value in own if type(value) in _NUMBERS or private.tensors(value))

    def route(self, place: Place) -> list[Place]:
        """The places that lead from the model to this one, which is the last."""
        route = []
        while place.owner >= 0:
            route.append(place)
            place = self.places[place.owner]
        return route[::-1]

    def path(self, place: Place) -> str:
        steps = (f"[{step.key!r}]" if step.is_item else f".{step.key}" for step in self.route(place))
        return "".join(steps).removeprefix(".")

    def is_attribute(self, place: Place) -> bool:
        """Whether it is a plain attribute, of a module or another object: not an item, weight or buffer."""
        owner = self.places[place.owner].value
        if isinstance(owner, nn.Module):
            return place.holder is vars(owner) and place.key not in EVERY_MODULE_HAS
        return place.read is not None and not place.is_item

    def attributes(self) -> dict[str, Place]:
        return {self.path(place): place for place in self.places if self.is_attribute(place)}

    def tensors(self) -> dict[str, list[Tensor]]:
        """Those in each attribute."""
        return {path: private.tensors(place.value) for path, place in self.attributes().items()}

    def numbers(self) -> dict[str, Any]:
        """The counters and flags."""
        return {self.path(p): constant_key(p.value) for p in self.places if type(p.value) in _NUMBERS}
