# %% [markdown]
# # Lab 1: loops and branches inside a dataflow graph
#
# After Yu et al., *Dynamic Control Flow in Large-Scale Machine Learning*, EuroSys 2018.
#
# A dataflow graph runs each op as soon as its inputs exist. It has no program counter. Yet a decoder runs
# until it says "end", and a solver until its error is small.
#
# **How can a graph hold a loop whose length depends on the data, and still give its gradient?**
#
# Run the cells in order. Each of the five exercises has a checker with hints.

# %%
import torch

from mlsys_kit import controlflow as cf
from mlsys_kit.controlflow.tokens import DEAD
from mlsys_kit.experiments import controlflow as experiments
from mlsys_kit.lab import QUICK
from mlsys_kit.lab.controlflow import exercises, explorers
from mlsys_kit.lab.course.recorded import OnAGpu
from mlsys_kit.views import controlflow as views

# %% [markdown]
# ## Predict
#
# `grow` multiplies `v` by `a` until it reaches 100. Write down, before you run it:
#
# 1. the result for `v = 2` and `a = 3`, and its derivative with respect to `a`;
# 2. how many multiplications the graph holds;
# 3. whether one iteration of a loop can start before the one before it has ended.


# %%
@cf.function
def grow(v, a):
    (v,) = cf.while_loop(lambda v: v < 100, lambda v: (v * a,), (v,))
    return v


v, a = torch.tensor(2.0), torch.tensor(3.0, requires_grad=True)
result = grow(v, a)
result.backward()
print(f"result {result.item():g}, d/da {a.grad.item():g}")

# %% [markdown]
# Four trips give $2 a^4 = 162$, and $8 a^3 = 216$. The graph holds one multiplication, whatever the inputs.
#
# ## A tiny case by hand
#
# Values travel along edges as **tokens**. A token is live or **dead**, and has a **tag** that says which
# iteration it belongs to. A node fires once for each tag. Five kinds of node do all the steering:
#
# | node | does |
# |---|---|
# | Switch | sends its data to the true or the false output, and a dead token to the other |
# | Merge | passes on its live input |
# | Enter | takes a token into a loop, at iteration 0 |
# | NextIteration | takes a token to the next iteration |
# | Exit | takes a token out of the loop |
#
# Here is `grow`. Follow `v = 20` with a pencil: how often does `lt` fire, and how often does `mul` compute?
# Then move the slider to check. A green node has live inputs; a red one only passes on death.
# Purple edges carry the predicate, and the blue edge leads to the next iteration.

# %%
explorers.step_through(grow.graph(torch.tensor(20.0), torch.tensor(3.0)), tick=5)

# %% [markdown]
# `lt` fires three times and `mul` computes twice. In the last iteration a dead token goes through the body,
# and NextIteration swallows it: that is how a loop stops.
#
# ### Exercise 1: Switch
#
# Return the pair `(false output, true output)`. Either input may be `DEAD`.


# %%
def switch(data, predicate):
    # BEGIN SOLUTION
    if data is DEAD or predicate is DEAD:
        return DEAD, DEAD
    return (DEAD, data) if predicate else (data, DEAD)
    # END SOLUTION


exercises.switch.check(switch)

# %% [markdown]
# A conditional is a Switch for each value that a branch reads, and a Merge for each result. Both branches
# get tokens, but only one gets live ones.


# %%
@cf.function
def magnitude(x):
    return cf.cond(x < 0, lambda: -x, lambda: x * 1)


explorers.step_through(magnitude.graph(torch.tensor(-4.0)), tick=3)

# %% [markdown]
# ### Exercise 2: ops and Merge
#
# `kind` is `"add"` or `"Merge"`. Return the output token for the input tokens `a` and `b`, each a number
# or `DEAD`.


# %%
def fire(kind, a, b):
    # BEGIN SOLUTION
    if kind == "Merge":
        return b if a is DEAD else a
    return DEAD if a is DEAD or b is DEAD else a + b
    # END SOLUTION


exercises.fire.check(fire)

# %% [markdown]
# ### Exercise 3: tags
#
# Write a tag as a tuple of iteration numbers, outermost loop first: `(2, 0)` is the first trip of an inner
# loop, in the third trip of the outer. `kind` names one of the five nodes, such as `"Enter"`. Return the tag
# of the token that leaves it.


# %%
def retag(kind, tag):
    # BEGIN SOLUTION
    if kind == "Enter":
        return (*tag, 0)
    if kind == "NextIteration":
        return (*tag[:-1], tag[-1] + 1)
    return tag[:-1] if kind == "Exit" else tag
    # END SOLUTION


exercises.retag.check(retag)

# %% [markdown]
# ## Iterations overlap
#
# Tags keep iterations apart, so nothing makes one wait for the last, except its data. Both loops below do the
# same ops. In the first, each trip reads its own row. In the second, it needs the last trip's result.
#
# Predict what raising the limit does to each, then try it. A grey bar is an iteration in flight, and a blue
# mark is one of its ops. The last bar is the iteration that fails the test: its body is dead.


# %%
def chain(x):
    for _ in range(12):
        x = torch.tanh(x)
    return x


rows = torch.ones(8, 4)
independent = cf.function(lambda xs: cf.map_fn(chain, xs)).graph(rows)
recurrent = cf.function(lambda xs: cf.foldl(lambda h, x: chain(h + x), xs[0], xs)).graph(rows)
explorers.overlap({"independent trips": independent, "each trip needs the last": recurrent})

# %% [markdown]
# With independent trips, the counter races ahead and the bodies run side by side. With a recurrence, more
# iterations are open but they only wait, and hold memory. That is why there is a limit. One core cannot cash
# in the overlap; in lab 1b, several devices do.
#
# ### Exercise 4: write a loop
#
# Count the steps that take `n` to 1, where a step halves an even number and turns an odd one into `3n + 1`.
# `n` is a tensor, and the checker runs your function as a graph. Python's `if` and `while` would need its
# value while tracing, so use `cf.cond` and `cf.while_loop`.


# %%
def collatz(n):
    # BEGIN SOLUTION
    def step(n, count):
        return cf.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

    return cf.while_loop(lambda n, count: n > 1, step, (n, 0))[1]
    # END SOLUTION


exercises.collatz.check(collatz)

# %% [markdown]
# ## The gradient of a loop is a loop
#
# The backward pass must make as many trips as the forward pass did, and needs each trip's values, last first.
# So the forward loop gains a counter, and pushes those values on a **stack**. The backward loop counts down
# and pops. The gradient of a conditional is a conditional on the same predicate.
#
# Find `push` in the forward graph of `grow`, and `pop` in the backward. "As code" prints the same graph.

# %%
negative = torch.tensor(-4.0, requires_grad=True)
explorers.passes({"grow": grow.graph(v, a), "magnitude": magnitude.graph(negative)})

# %% [markdown]
# ### Exercise 5: the backward loop
#
# `stack` lists the `v` that each trip of `grow` started with, in order. Return `(dv, da)`, the derivatives of
# the result with respect to the first `v` and to `a`, with a loop that pops.


# %%
def grow_backward(stack, a):
    # BEGIN SOLUTION
    dv, da = 1.0, 0.0
    while stack:
        da += dv * stack.pop()
        dv *= a
    return dv, da
    # END SOLUTION


exercises.backward.check(grow_backward)

# %% [markdown]
# ## What it costs, and what it buys
#
# The paper compares an LSTM as a loop in the graph with the same LSTM unrolled, one copy for each step.

# %%
views.dynamic_overhead(experiments.dynamic_overhead(QUICK))

# %% [markdown]
# The paper's loop pays for tokens and tags at every op, and that shrinks as the batch grows. Our default
# executor compiles the loop, so only the stack is left to pay for, which a busy machine's noise can hide.
#
# The gain is elsewhere. Once the whole loop is a graph, Python need not run it. Here are five programs with
# data-dependent control flow, as a Python loop, on the token executor, and compiled.

# %%
views.executors(experiments.executors(QUICK))

# %% [markdown]
# The token executor is written in Python to be read, and pays for each token. The compiled executor turns
# the same graph into one native function on a CPU, or one CUDA graph on a GPU.
#
# The same experiments as recorded on a GPU, if this copy has recordings:

# %%
OnAGpu("controlflow.dynamic_overhead", "controlflow.executors")

# %% [markdown]
# ## Your own code
#
# Replace `while` with `cf.while_loop`, `if` with `cf.cond`, and `for` with `cf.scan`. Without the decorator
# these run as plain Python, so you can always compare. This layer repeats until its output settles.


# %%
class Equilibrium(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = torch.nn.Linear(width, width)

    def forward(self, x):
        def step(h, change):
            new = torch.tanh(self.layer(h) + x)
            return new, (new - h).abs().max()

        return cf.while_loop(lambda h, change: change > 1e-4, step, (x, x.new_ones(())))[0]


torch.manual_seed(0)
model, x = Equilibrium(32), torch.randn(8, 32)
fast = cf.function(model)
gradients = [torch.autograd.grad(f(x).sum(), model.layer.weight)[0] for f in (model, fast)]
torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)
fast.explain()

# %% [markdown]
# ## Limits
#
# - A value keeps its shape and dtype from trip to trip. If not, the function runs as plain Python, and
#   `explain()` says why. Fill a `cf.TensorArray` instead of growing a tensor.
# - Python's side effects, such as `print`, happen while tracing and not at each call.
# - There is no second derivative through a `cf.function`.
# - The stacks grow with the trips taken. Lab 1b swaps them out, and spreads a loop over devices.
