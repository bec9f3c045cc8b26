"""Programs whose control flow depends on their data. Each runs as it is, or under `cf.function`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mlsys_kit import controlflow as cf
from mlsys_kit.hardware.seeding import seeded


class VariableLengthLSTM(nn.Module):
    """The final state of each sequence in a padded batch. It stops at the end of the longest."""

    def __init__(self, features: int, hidden: int) -> None:
        super().__init__()
        self.cell = nn.LSTMCell(features, hidden)

    def forward(self, xs: Tensor, lengths: Tensor) -> Tensor:  # [time, batch, features], [batch]
        def step(t: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, ...]:
            new_h, c = self.cell(xs[t], (h, c))
            return t + 1, torch.where(running[t], new_h, h), c

        longest = lengths.max()
        running = (torch.arange(len(xs), device=xs.device)[:, None] < lengths)[..., None]  # [time, batch, 1]
        zeros = xs.new_zeros(xs.shape[1], self.cell.hidden_size)
        return cf.while_loop(lambda t, h, c: t < longest, step, (0, zeros, zeros))[1]


class GreedyDecoder(nn.Module):
    """Feeds back its likeliest token until every sequence has given the end token."""

    END, START = 0, 1

    def __init__(self, vocabulary: int, hidden: int, max_length: int) -> None:
        super().__init__()
        self.max_length = max_length
        self.embedding = nn.Embedding(vocabulary, hidden)
        self.cell = nn.GRUCell(hidden, hidden)
        self.head = nn.Linear(hidden, vocabulary)

    def forward(self, h: Tensor) -> tuple[Tensor, Tensor]:
        """From states [batch, hidden] to log-probabilities [batch] and tokens [max_length, batch]."""

        def step(
            t: Tensor, token: Tensor, h: Tensor, score: Tensor, tokens: cf.TensorArray
        ) -> tuple[Any, ...]:
            h = self.cell(self.embedding(token), h)
            best, choice = self.head(h).log_softmax(-1).max(-1)
            running = token != self.END
            token = choice * running
            return t + 1, token, h, score + best * running, tokens.write(t, token)

        start = torch.full((len(h),), self.START, device=h.device)
        *_, score, tokens = cf.while_loop(
            lambda t, token, *_: (t < self.max_length) & (token != self.END).any(),
            step,
            (0, start, h, h.new_zeros(len(h)), cf.TensorArray(self.max_length)),
        )
        return score, tokens.stack()


def conjugate_gradient(a: Tensor, b: Tensor, tolerance: float = 1e-5) -> Tensor:
    """Solves `a @ x = b`, for a positive definite `a`, until the residual is `tolerance` times `b`'s norm."""

    def step(x: Tensor, residual: Tensor, direction: Tensor, error: Tensor) -> tuple[Tensor, ...]:
        pushed = a @ direction
        length = error / (direction @ pushed)
        residual = residual - length * pushed
        new_error = residual @ residual
        return x + length * direction, residual, residual + new_error / error * direction, new_error

    enough = tolerance**2 * (b @ b)
    return cf.while_loop(lambda *state: state[3] > enough, step, (torch.zeros_like(b), b, b, b @ b))[0]


def adaptive_ode(field: Callable[[Tensor], Tensor], y: Tensor, end: float, tolerance: float = 1e-4) -> Tensor:
    """Integrates `dy/dt = field(y)` from 0 to `end` by Bogacki and Shampine's method, redoing rough steps."""

    def attempt(t: Tensor, dt: Tensor, y: Tensor, k1: Tensor) -> tuple[Tensor, ...]:
        dt = torch.minimum(dt, end - t)
        k2 = field(y + dt * 0.5 * k1)
        k3 = field(y + dt * 0.75 * k2)
        new_y = y + dt * (2 / 9 * k1 + 1 / 3 * k2 + 4 / 9 * k3)
        k4 = field(new_y)
        with torch.no_grad():  # the step size is a choice, not part of the solution
            error = dt * (-5 / 72 * k1 + 1 / 12 * k2 + 1 / 9 * k3 - 1 / 8 * k4).abs().max() / tolerance
            next_dt = dt * (0.9 * error ** (-1 / 3)).clamp(0.2, 5.0)
        t, y, k1 = cf.cond(error <= 1, lambda: (t + dt, new_y, k4), lambda: (t, y, k1))
        return t, next_dt, y, k1

    return cf.while_loop(
        lambda t, *_: t < end, attempt, (y.new_zeros(()), y.new_full((), 0.01), y, field(y))
    )[2]


class GatedExperts(nn.Module):
    """Sends each group of tokens to the one expert that its gate picks. The other experts do not run."""

    def __init__(self, width: int, experts: int) -> None:
        super().__init__()
        self.gate = nn.Linear(width, experts)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))
            for _ in range(experts)
        )

    def forward(self, groups: Tensor) -> Tensor:  # [groups, tokens, width]
        def route(x: Tensor) -> Tensor:
            weight, choice = self.gate(x.mean(0)).softmax(-1).max(-1)
            y = x
            for number, expert in enumerate(self.experts):
                y = cf.cond(choice == number, expert, lambda y: y, (y,))
            return x + weight * y

        return cf.map_fn(route, groups)


@dataclass(frozen=True)
class Workload:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    parameters: list[Tensor]  # what training differentiates


WORKLOADS = ("lstm", "decoder", "conjugate gradient", "ode", "experts")


def workload(name: str, width: int = 32, length: int = 50, device: str = "cpu", seed: int = 0) -> Workload:
    """One of `WORKLOADS` with seeded data. `length` sets, roughly, how many trips its loop makes."""
    with seeded(seed):
        model: nn.Module
        if name == "lstm":
            model = VariableLengthLSTM(width, width)
            data = [torch.randn(length + 10, 8, width), torch.randint(length // 2, length + 1, (8,))]
        elif name == "decoder":
            model, data = GreedyDecoder(4 * width, width, length), [torch.randn(8, width)]
        elif name == "experts":
            model, data = GatedExperts(width, 4), [torch.randn(length, 4, width)]
        elif name == "ode":
            model = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width)).to(device)
            arguments = (model, torch.randn(8, width).to(device), length / 2)
            return Workload(adaptive_ode, arguments, list(model.parameters()))
        elif name == "conjugate gradient":
            basis = torch.linalg.qr(torch.randn(4 * width, 4 * width)).Q
            a = (basis * torch.linspace(1, (length / 5) ** 2, 4 * width)) @ basis.T  # trips grow as its root
            b = torch.randn(4 * width).to(device).requires_grad_()
            return Workload(conjugate_gradient, (a.to(device), b), [b])
        else:
            raise ValueError(f"no workload is called {name!r}; there are {WORKLOADS}")
    return Workload(model.to(device), tuple(tensor.to(device) for tensor in data), list(model.parameters()))
