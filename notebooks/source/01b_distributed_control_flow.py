# %% [markdown]
# # Lab 1b: one loop on many devices
#
# The second half of Yu et al., *Dynamic Control Flow in Large-Scale Machine Learning*, EuroSys 2018. It
# follows lab 1.
#
# A loop's body may be too large for one device, and its stacks too large for one memory.
#
# **If only one device knows whether the loop goes on, how can the others run it without all waiting for
# each other at every iteration?**
#
# The devices here are groups of this machine's cores, and real processes. Larger machines are simulated, and
# each figure says which it shows.

# %%
import torch

from mlsys_kit import controlflow as cf
from mlsys_kit import placement
from mlsys_kit.experiments import controlflow as experiments
from mlsys_kit.lab import QUICK
from mlsys_kit.lab.controlflow import exercises, explorers
from mlsys_kit.lab.course.recorded import OnAGpu
from mlsys_kit.views import controlflow as views

# %% [markdown]
# ## Predict
#
# 1. A body has two equal stages, on two devices. How much faster is the loop with 32 iterations in flight
#    than with 1? With 2?
# 2. One branch of a conditional is on another device, and is not taken. What does that device hear?
# 3. The stacks are moved out of memory and back. How much slower is training?
#
# ## A tiny case by hand
#
# `cf.device` puts ops, and their gradients, on a device. Each edge between devices is cut, and gets a
# **Send** and a **Recv** that meet by tag. Each device also gets a small **control loop**, which follows the
# predicate and starts that device's iterations.
#
# Before you look at the graph, list what crosses between the devices in each iteration, and what only once.


# %%
@cf.function
def grow(v, a):
    def step(v):
        with cf.device("cpu:1"):
            return (v * a,)

    return cf.while_loop(lambda v: v < 100, step, (v,))[0]


grow.graph(torch.tensor(20.0), torch.tensor(3.0))

# %% [markdown]
# `v` lives where it is updated, on `cpu:1`. In each iteration it goes to `cpu:0` for the test, and the
# predicate comes back. The constant `a` crosses once, before the loop.
#
# ### Exercise 1: count the Sends
#
# `edges` lists pairs `(source, reader)`, and `device[name]` is an op's device. Each op has one output. How
# many pairs of Send and Recv does the graph need?


# %%
def count_sends(edges, device):
    # BEGIN SOLUTION
    cut = [(source, reader) for source, reader in edges if device[source] != device[reader]]
    return len({(source, device[reader]) for source, reader in cut})
    # END SOLUTION


exercises.sends.check(count_sends)

# %% [markdown]
# ### Exercise 2: death travels too
#
# A loop makes `trips` trips. Its body has a conditional whose true branch sends `x` to another device, and
# `taken` of the trips take that branch. Return how many live tokens, and how many dead ones, reach the Recv
# for `x`. The checker counts them on the real executor.


# %%
def arrivals(trips, taken):
    # BEGIN SOLUTION
    return taken, trips + 1 - taken
    # END SOLUTION


exercises.arrivals.check(arrivals)

# %% [markdown]
# ## Parallel iterations make a pipeline
#
# Each of two devices does one matrix product in each trip. The second needs the first's result. This runs
# now, on your cores. Set the limit to 1 and then to 2, and watch the colours slide past each other.

# %%
explorers.pipeline()

# %% [markdown]
# ### Exercise 3: time a pipeline
#
# Stage `k` takes `stages[k]` ticks on a device of its own, and does its trips in order. A trip may start only
# when the trip `limit` before it has left the last stage. Return when the last trip ends.


# %%
def pipeline_time(stages, trips, limit):
    # BEGIN SOLUTION
    end, last = {}, len(stages) - 1
    for i in range(trips):
        for k, ticks in enumerate(stages):
            waits = [(i, k - 1), (i - 1, k), (i - limit, last)]
            end[i, k] = max(end.get(cell, 0) for cell in waits) + ticks
    return end[trips - 1, last]
    # END SOLUTION


exercises.pipeline_time.check(pipeline_time)

# %% [markdown]
# ## The paper's experiments
#
# We have the paper's numbers only for the LSTM experiments. The next two figures are reconstructions of its
# method, with no published curve beside them.
#
# **Throughput against the limit.**

# %%
views.parallel_iterations(experiments.parallel_iterations(QUICK))

# %% [markdown]
# The gain stops a little after the limit reaches the number of stages: the extra iterations hide the time
# that messages take.
#
# **An empty loop against the number of ranks**, which shows the cost of control alone. With a barrier, each
# iteration needs a number from every rank. The left panel starts real processes.

# %%
views.rank_scaling(experiments.rank_scaling(QUICK))

# %% [markdown]
# With a barrier each iteration costs a round trip. Without one, the predicates of many iterations are under
# way at once. Our ranks are Python processes that share this machine's cores, so they are slower than the
# simulated machines, whose message costs are assumed.
#
# **An LSTM with its layers on different devices.** Layer 2 works on step 1 while layer 1 works on step 2.
# Nobody wrote that schedule: it falls out of the tags.

# %%
views.layer_per_device(experiments.layer_per_device(QUICK))

# %% [markdown]
# Filling and draining the pipeline keeps even the simulation below the ideal. It leaves out the executor's
# own costs and the ops around each product, which the paper's GPUs and our cores both pay. The measured line
# stops at this machine's core count, and falls below 1 if the cores are busy or the layers tiny.
#
# ## Swapping
#
# A stack entry is pushed long before it is popped, and the order of the pops is known. So the oldest entries
# can leave, and return just in time: from a GPU to host memory, or from host memory to a file. They move in
# *pages* of several entries. This trains a small loop now; find the length at which each budget runs out.

# %%
explorers.swap_budget()

# %% [markdown]
# ### Exercise 4: when is swapping free?
#
# Each trip computes for `compute_ms` and pushes `entry_mb`. The device keeps `budget_mb`, and a separate
# stream copies the rest out at `mb_per_ms`. Return the shortest time that the forward pass can take.


# %%
def forward_ms(trips, compute_ms, entry_mb, budget_mb, mb_per_ms):
    # BEGIN SOLUTION
    return max(trips * compute_ms, (trips * entry_mb - budget_mb) / mb_per_ms)
    # END SOLUTION


exercises.swap_time.check(forward_ms)

# %% [markdown]
# **An LSTM's training time against its length**, when its stacks have a budget.

# %%
views.swapping(experiments.swapping(QUICK))

# %% [markdown]
# In both panels, swapping goes on where memory would have ended. The paper's time stays flat because a GPU
# has copy engines that take nothing from its kernels. Here, writing a file takes a core, so it is free only
# when one is idle. That the two panels show similar milliseconds is chance: the models and machines differ.
#
# **One training step with swapping.** Pages leave during the forward pass, and return during the backward.

# %%
views.swap_timeline(experiments.swap_timeline(QUICK))

# %% [markdown]
# The same experiments as recorded on a GPU, if this copy has recordings:

# %%
OnAGpu("controlflow.parallel_iterations", "controlflow.layer_per_device", "controlflow.swapping")

# %% [markdown]
# ## Your own code
#
# Put `with cf.device(...)` where you like, or let `placement` choose. A loop's body exports as plain data,
# with measured times, and the answer goes back in as a device map.

# %%
torch.manual_seed(0)
cells = torch.nn.ModuleList(torch.nn.GRUCell(256, 256) for _ in range(4))


def encode(xs):
    def step(states, x):
        return [x := cell(x, h) for cell, h in zip(cells, states, strict=True)]

    return cf.foldl(step, [torch.zeros_like(xs[0]) for _ in cells], xs)[-1]


xs = torch.randn(8 if QUICK else 40, 32, 256)
body = cf.function(encode).graph(xs).loop_body()
problem = placement.Problem(
    tuple(placement.Op(**op) for op in body.ops),
    tuple(placement.Edge(**edge) for edge in body.edges),
    placement.Cluster((placement.Device("cpu:0", "cpu"), placement.Device("cpu:1", "cpu"))),
    objective="pipeline",
)
best = placement.search(problem, "contiguous", progress=False)
spread = cf.function(encode, devices=best.devices)
torch.testing.assert_close(spread(xs), encode(xs))
print(spread.explain())
best.devices

# %% [markdown]
# ## Limits
#
# - Core groups are Python threads. They gain only when ops take about 100 us or more.
# - Across ranks, every rank makes the same call. Rank 0's tensors are the inputs, and they are sent again at
#   each call, so a call should be long.
# - The swap budget covers the stacks, not the inputs, the results or the ops' own temporaries.
