"""The benchmark's loops for `torch.compile`, with `torch.while_loop` and `torch.cond`.

Its gradients are wrong unless every state starts with `requires_grad`, so each start is tied to a parameter.
"""

import torch


def counter(like):
    return torch.zeros((), dtype=torch.int64, device=like.device)


def tied(x, parameter):
    return x + 0 * parameter.flatten()[0]


def row(xs, i):
    return xs.index_select(0, i[None])[0]


def tanh(_work, h, w, trips):
    state = counter(h), tied(h, w)
    return torch.while_loop(lambda i, h: i < trips, lambda i, h: (i + 1, torch.tanh(h @ w)), state)[1]


def rnn(_work, xs, w):
    def step(i, h, ys):
        h = torch.tanh(w @ h + row(xs, i))
        return i + 1, h, ys.index_copy(0, i[None], h[None])

    state = counter(xs), tied(torch.zeros_like(xs[0]), w), tied(torch.zeros_like(xs), w)
    return torch.while_loop(lambda i, *_: i < len(xs), step, state)[2]


def sinkhorn(_work, kernel, most):
    def step(i, u, _):
        new = 1 / (kernel @ (1 / (u @ kernel)))
        return i + 1, new, (new / u - 1).abs().max().detach()

    state = counter(kernel), tied(torch.ones_like(kernel[0]), kernel), kernel.new_ones(())
    return torch.while_loop(lambda i, u, change: (i < most) & (change > 1e-4), step, state)[1]


def lstm(model, xs, lengths):
    def step(t, h, c):
        new_h, c = model.cell(row(xs, t), (h, c))
        return t + 1, torch.where((t < lengths)[:, None], new_h, h), c

    longest, zeros = lengths.max(), xs.new_zeros(xs.shape[1], model.cell.hidden_size)
    state = counter(xs), tied(zeros, model.cell.bias_hh), tied(zeros, model.cell.bias_ih)
    return torch.while_loop(lambda t, h, c: t < longest, step, state)[1]


def decoder(model, h):
    def step(t, token, h, score, tokens):
        h = model.cell(model.embedding(token), h)
        best, choice = model.head(h).log_softmax(-1).max(-1)
        running = token != model.END
        token = choice * running
        return t + 1, token, h, score + best * running, tokens.index_copy(0, t[None], token[None])

    start, bias = torch.full((len(h),), model.START, device=h.device), model.head.bias
    state = (
        counter(h),
        start,
        tied(h, bias),
        tied(h.new_zeros(len(h)), bias),
        start.new_zeros(model.max_length, len(h)),
    )
    return torch.while_loop(
        lambda t, token, *_: (t < model.max_length) & (token != model.END).any(), step, state
    )[3:]


def conjugate_gradient(_work, a, b):
    def step(x, residual, direction, error):
        pushed = a @ direction
        length = error / (direction @ pushed)
        residual = residual - length * pushed
        new_error = residual @ residual
        return x + length * direction, residual, residual + new_error / error * direction, new_error

    enough = (1e-10 * (b @ b)).detach()
    return torch.while_loop(lambda *state: state[3] > enough, step, (0 * b, b.clone(), b.clone(), b @ b))[0]


def ode(_work, field, y, end):
    def attempt(t, dt, y, k1):
        dt = torch.minimum(dt, end - t).detach()
        k2 = field(y + dt * 0.5 * k1)
        k3 = field(y + dt * 0.75 * k2)
        new_y = y + dt * (2 / 9 * k1 + 1 / 3 * k2 + 4 / 9 * k3)
        k4 = field(new_y)
        error = (dt * (-5 / 72 * k1 + k2 / 12 + k3 / 9 - k4 / 8).abs().max() / 1e-4).detach()
        t, y, k1 = (torch.where(error <= 1, new, old) for new, old in ((t + dt, t), (new_y, y), (k4, k1)))
        return t, dt * (0.9 * error ** (-1 / 3)).clamp(0.2, 5.0), y, k1

    state = y.new_zeros(()), y.new_full((), 0.01), tied(y, field[0].bias), field(y)
    return torch.while_loop(lambda t, *_: t < end, attempt, state)[2]


def experts(model, groups):
    def route(i, ys):
        x = y = row(groups, i)
        weight, choice = model.gate(x.mean(0)).softmax(-1).max(-1)
        for number, expert in enumerate(model.experts):
            y = torch.cond(choice == number, lambda y, expert=expert: expert(y), torch.clone, (y,))
        return i + 1, ys.index_copy(0, i[None], (x + weight * y)[None])

    state = counter(groups), tied(torch.zeros_like(groups), model.gate.bias)
    return torch.while_loop(lambda i, _: i < len(groups), route, state)[1]


def compiled(name, work):
    function = torch.compile(globals()[name.replace(" ", "_")], fullgraph=True, dynamic=False)
    return lambda *arguments: function(work.function, *arguments)
