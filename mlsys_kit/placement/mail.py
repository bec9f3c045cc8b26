"""Send and receive between devices, with gradients flowing back through the same boxes.

Each device builds an autograd graph of its own. A token threads through its sends and receives, so its
backward pass meets them in exactly the reverse order, and two devices can never wait for each other.
"""

from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

from mlsys_kit.hardware.copies import ship


class Mail:
    """The boxes of one call: one for each value and each other device that reads it."""

    def __init__(self, boxes: int) -> None:
        self.boxes: list[SimpleQueue[Any]] = [SimpleQueue() for _ in range(boxes)]

    def put(self, box: int, value: Any, memory: torch.device) -> None:
        tracked = isinstance(value, Tensor) and value.requires_grad
        self.boxes[box].put((ship(value.detach() if tracked else value, memory), tracked))

    def get(self, box: int) -> tuple[Any, bool]:
        """The value, and whether its sender expects a gradient."""
        if (letter := self.boxes[box].get()) is None:
            raise RuntimeError("Another device failed, or the call was interrupted.")
        return letter[0].open(), letter[1]

    def cancel(self) -> None:
        for box in self.boxes:
            box.put(None)


class Port:
    """One device's end of the mail. Its program calls `send` and `receive`."""

    def __init__(self, mail: Mail) -> None:
        self.mail = mail
        self.first_token = self.token = torch.empty(0, requires_grad=True)

    def send(self, box: int, value: Any, target: torch.device) -> None:
        self.mail.put(box, value, target)
        if torch.is_grad_enabled() and isinstance(value, Tensor) and value.requires_grad:
            self.token = _Send.apply(self.token, value, self.mail, box)

    def receive(self, box: int, source: torch.device) -> Any:
        value, tracked = self.mail.get(box)
        if tracked and torch.is_grad_enabled():
            self.token, value = _Receive.apply(self.token, (value, self.mail, box, source))
        return value


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token: Tensor, _value: Tensor, mail: Mail, box: int) -> Tensor:
        ctx.mail, ctx.box = mail, box
        ctx.set_materialize_grads(False)
        return token.detach()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> tuple[Any, ...]:
        gradient, _ = ctx.mail.get(ctx.box)
        return None, gradient, None, None


class _Receive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token: Tensor, letter: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
        value, ctx.mail, ctx.box, ctx.source = letter
        ctx.set_materialize_grads(False)
        return token.detach(), value

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[None, None]:
        ctx.mail.put(ctx.box, gradients[1], ctx.source)
        return None, None
