"""The benchmark's loops in JAX.

`lax.while_loop` has no reverse gradient, so training uses a scan. That needs a bound, and gets the best
there is: the very number of trips that the loop takes, which a user would not know.
"""

import jax
import jax.numpy as jnp
import torch
from jax import lax

jax.config.update("jax_cpu_enable_async_dispatch", False)  # which is quicker for calls this short
jax.config.update("jax_default_matmul_precision", "highest")  # or a GPU would use TF32, unlike torch


def linear(x, weight, bias):
    return x @ weight.T + bias


def tanh(loop, parameters, h, _w, trips):
    return loop(lambda i, h: i < trips, lambda i, h: (i + 1, jnp.tanh(h @ parameters[0])), (0, h))[1]


def rnn(_loop, parameters, xs, _w):
    def step(h, x):
        h = jnp.tanh(parameters[0] @ h + x)
        return h, h

    return lax.scan(step, jnp.zeros_like(xs[0]), xs)[1]


def sinkhorn(loop, parameters, _kernel, most):
    (kernel,) = parameters

    def step(i, u, _):
        new = 1 / (kernel @ (1 / (u @ kernel)))
        return i + 1, new, lax.stop_gradient(jnp.abs(new / u - 1).max())

    return loop(lambda i, u, change: (i < most) & (change > 1e-4), step, (0, jnp.ones(len(kernel)), 1.0))[1]


def lstm(loop, parameters, xs, lengths):
    w_ih, w_hh, b_ih, b_hh = parameters

    def step(t, h, c):
        i, f, g, o = jnp.split(linear(xs[t], w_ih, b_ih) + linear(h, w_hh, b_hh), 4, axis=1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        return t + 1, jnp.where((t < lengths)[:, None], jax.nn.sigmoid(o) * jnp.tanh(c), h), c

    longest, zeros = lengths.max(), jnp.zeros((xs.shape[1], w_hh.shape[1]))
    return loop(lambda t, h, c: t < longest, step, (0, zeros, zeros))[1]


def decoder(loop, parameters, h, max_length):
    table, w_ih, w_hh, b_ih, b_hh, *head = parameters

    def step(t, token, h, score, tokens):
        x_r, x_z, x_n = jnp.split(linear(table[token], w_ih, b_ih), 3, axis=1)
        h_r, h_z, h_n = jnp.split(linear(h, w_hh, b_hh), 3, axis=1)
        new = jnp.tanh(x_n + jax.nn.sigmoid(x_r + h_r) * h_n)
        h = new + jax.nn.sigmoid(x_z + h_z) * (h - new)
        scores, running = jax.nn.log_softmax(linear(h, *head)), token != 0
        token = scores.argmax(-1) * running
        return t + 1, token, h, score + scores.max(-1) * running, tokens.at[t].set(token)

    start = 0, jnp.ones(len(h), int), h, jnp.zeros(len(h)), jnp.zeros((max_length, len(h)), int)
    return loop(lambda t, token, *_: (t < max_length) & (token != 0).any(), step, start)[3]


def conjugate_gradient(loop, parameters, a, _b):
    (b,) = parameters

    def step(x, residual, direction, error):
        pushed = a @ direction
        length = error / (direction @ pushed)
        residual = residual - length * pushed
        new_error = residual @ residual
        return x + length * direction, residual, residual + new_error / error * direction, new_error

    enough = 1e-10 * (b @ b)
    return loop(lambda *state: state[3] > enough, step, (jnp.zeros_like(b), b, b, b @ b))[0]


def ode(loop, parameters, y, end):
    def field(y):
        return linear(jnp.tanh(linear(y, *parameters[:2])), *parameters[2:])

    def attempt(t, dt, y, k1):
        dt = jnp.minimum(dt, end - t)
        k2 = field(y + dt * 0.5 * k1)
        k3 = field(y + dt * 0.75 * k2)
        new_y = y + dt * (2 / 9 * k1 + 1 / 3 * k2 + 4 / 9 * k3)
        k4 = field(new_y)
        error = lax.stop_gradient(dt * jnp.abs(-5 / 72 * k1 + k2 / 12 + k3 / 9 - k4 / 8).max() / 1e-4)
        t, y, k1 = (jnp.where(error <= 1, new, old) for new, old in ((t + dt, t), (new_y, y), (k4, k1)))
        return t, dt * jnp.clip(0.9 * error ** (-1 / 3), 0.2, 5.0), y, k1

    return loop(lambda t, *_: t < end, attempt, (0.0, 0.01, y, field(y)))[2]


def experts(_loop, parameters, groups):
    def expert(at):
        return lambda x: linear(
            jax.nn.relu(linear(x, *parameters[at : at + 2])), *parameters[at + 2 : at + 4]
        )

    def route(x):
        weights = jax.nn.softmax(linear(x.mean(0), *parameters[:2]))
        branches = [expert(at) for at in range(2, len(parameters), 4)]
        return x + weights.max() * lax.switch(weights.argmax(), branches, x)

    return lax.map(route, groups)


def while_loop(test, body, state):
    return lax.while_loop(lambda state: test(*state), lambda state: body(*state), state)


def step_of(name, work, seed, device):
    """As in `benchmarks.controlflow`. Python numbers among the arguments are constants."""
    function, target = globals()[name.replace(" ", "_")], jax.devices("cpu" if device == "cpu" else "gpu")[0]

    def converted(tensors):
        return [jax.device_put(x.detach().cpu().numpy(), target) for x in tensors if torch.is_tensor(x)]

    parameters, arrays, trips = converted(work.parameters), converted(work.arguments), []
    numbers = [x for x in work.arguments if isinstance(x, int | float)]
    numbers += [work.function.max_length] if name == "decoder" else []

    def counting(test, body, state):
        count, *state = while_loop(lambda _, *s: test(*s), lambda n, *s: (n + 1, *body(*s)), (0, *state))
        trips.append(int(count))
        return state

    def scan(_test, body, state):
        return lax.scan(lambda state, _: (body(*state), None), state, length=trips[0])[0]

    def forward(parameters, arrays):
        return [function(while_loop, parameters, *arrays, *numbers)]

    def train(parameters, arrays, seed):
        result, pull_back = jax.vjp(
            lambda parameters: function(scan, parameters, *arrays, *numbers), parameters
        )
        return [result, *pull_back(seed)[0]]

    if seed is not None:
        function(counting, parameters, *arrays, *numbers)
    jitted, seeds = jax.jit(forward if seed is None else train), converted([seed])
    return lambda: jax.block_until_ready(jitted(parameters, arrays, *seeds))
