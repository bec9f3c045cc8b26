# %% [markdown]
# # Lab 2: learning where ops should run
#
# *Liu et al., "An effective method for operations placement in TensorFlow", HP3C 2019.*
#
# A model is a graph of ops, and a machine has several devices. Spreading the ops lets them run at the same
# time, but every tensor that crosses between devices has to be waited for. People usually split by layer.
#
# **Can a program learn a better split than an expert's, from nothing but the time that a step takes?**
#
# The paper trains two networks by policy gradient: a *grouper* sorts ops into groups, and a *placer* gives
# each group a device. You will build the pieces in miniature, train the real thing on simulated GPUs, and
# then let it learn from real runs on this machine.

# %%
import torch
from torch import nn

from mlsys_kit import placement
from mlsys_kit.experiments import papers
from mlsys_kit.experiments import placement as experiments
from mlsys_kit.hardware.workers import devices_here
from mlsys_kit.lab import QUICK
from mlsys_kit.lab.course.recorded import OnAGpu
from mlsys_kit.lab.placement import exercises, explorers
from mlsys_kit.views import placement as views
from mlsys_kit.workloads import step_graphs

print("This machine's devices:", ", ".join(devices_here()))

# %% [markdown]
# ## Predict
#
# Write down your guesses:
#
# 1. ResNet-50 gets four GPUs instead of one. How much faster is one training step, with the best placement?
# 2. And a translation model (NMT) of stacked LSTMs, unrolled over a sentence?
# 3. METIS, a graph partitioner, balances the work and cuts as few bytes as it can. Does it beat the expert?
#
# ## A tiny case by hand
#
# Four ops and two devices. A tensor takes 1 ms to cross, and neither device is held up while it travels.
# One device takes 9 ms. Find the best placement on paper, then try it. (The first run compiles the simulator,
# which takes some seconds.)

# %%
diamond = step_graphs.diamond()
views.graph(diamond)

# %%
explorers.by_hand(diamond)

# %% [markdown]
# The red line is the **critical path**: the chain of waits that ends last. Only a change on it can help.
#
# <details><summary>Show the best placement</summary>
#
# 7 ms. Moving `right` alone gets there: it ends at 5 ms, and its result is back at 6. Moving `left` alone
# takes 8 ms, since both crossings then lengthen the longer branch.
#
# </details>
#
# ## Exercises
#
# In the first four, `ops` maps a name to `(milliseconds, names of its inputs)`, with producers first.
#
# ### 1. The longest chain
#
# How long does a step take with unlimited devices and free transfers? No placement can do better.


# %%
def critical_path(ops):
    """{"a": (1, []), "b": (4, ["a"]), "c": (3, ["a"])} -> 5"""
    # BEGIN SOLUTION
    end = {}
    for name, (time_ms, inputs) in ops.items():
        end[name] = max((end[source] for source in inputs), default=0) + time_ms
    return max(end.values())
    # END SOLUTION


exercises.critical_path.check(critical_path)

# %% [markdown]
# ### 2. Simulate a step
#
# `device[name]` is 0 or 1. Each device runs its ops one at a time, in the order listed. An input from the
# other device arrives `transfer_ms` after it was computed. Return the time at which the last op ends.


# %%
def step_time(ops, device, transfer_ms):
    # BEGIN SOLUTION
    end, free = {}, [0, 0]
    for name, (time_ms, inputs) in ops.items():
        here = device[name]
        arrivals = [end[source] + transfer_ms * (device[source] != here) for source in inputs]
        end[name] = free[here] = max([free[here], *arrivals]) + time_ms
    return max(free)
    # END SOLUTION


exercises.step_time.check(step_time)

# %% [markdown]
# ### 3. A greedy placer
#
# Take the ops in order, and put each on the device where it would finish first (device 0 in a tie). This is
# the heart of HEFT, the classic list scheduler. Return `{name: device}`.


# %%
def earliest_finish(ops, transfer_ms):
    # BEGIN SOLUTION
    device, end, free = {}, {}, [0, 0]
    for name, (time_ms, inputs) in ops.items():
        starts = []
        for here in (0, 1):
            arrivals = [end[source] + transfer_ms * (device[source] != here) for source in inputs]
            starts.append(max([free[here], *arrivals]))
        device[name] = starts.index(min(starts))
        end[name] = free[device[name]] = min(starts) + time_ms
    return device
    # END SOLUTION


exercises.earliest_finish.check(earliest_finish)

# %% [markdown]
# ### 4. Does it fit?
#
# Here each op's number is the size of its output, and one device runs them all. An output exists from the
# start of its op to the end of its last reader; one that nothing reads is a result, and stays. Return the
# most memory in use at once.


# %%
def peak_memory(ops):
    """{"a": (10, []), "b": (20, ["a"]), "c": (5, ["b"])} -> 30"""
    # BEGIN SOLUTION
    last_reader = {source: name for name, (_, inputs) in ops.items() for source in inputs}
    held = peak = 0
    for name, (size, inputs) in ops.items():
        held += size
        peak = max(peak, held)
        held -= sum(ops[source][0] for source in inputs if last_reader[source] == name)
    return peak
    # END SOLUTION


exercises.peak_memory.check(peak_memory)

# %% [markdown]
# ### 5. The policy gradient
#
# Step time has no derivative, but the *probability* of a placement has. So draw some placements, time them,
# and make the faster ones likelier. With $T_i$ the time of draw $i$ and $\bar T$ their mean, the loss is
#
# $$\frac{1}{n}\sum_i (T_i - \bar T)\,\log p(\text{placement}_i).$$
#
# `logits` is `[group, device]`, `drawn` is `[sample, group]` and holds devices, and `step_ms` is `[sample]`.
# Groups are drawn independently. The check compares your loss's gradient.


# %%
def policy_loss(logits, drawn, step_ms):
    # BEGIN SOLUTION
    log_p = logits.log_softmax(1)[range(len(logits)), drawn].sum(1)
    return ((step_ms - step_ms.mean()) * log_p).mean()
    # END SOLUTION


exercises.policy_loss.check(policy_loss)

# %% [markdown]
# ## Be the expert
#
# This is a real model, captured by `torch.export`: a two-layer LSTM translator with attention, 1,024 wide,
# with 32,000 words. A batch is 512 sentences of only 6 words, so that it can be drawn. The four GPUs are
# simulated V100s.
#
# Place its five groups. Then look at the gaps: which device do the others wait for?

# %%
nmt = step_graphs.described("short NMT-2")
explorers.by_hand(nmt, explorers.NMT_GROUPS)

# %% [markdown]
# The expert gives each layer a device, so that layer 0 works on the next word while layer 1 works on this
# one. Attention and the softmax get the other two.

# %%
views.timeline(nmt, nmt.expert)

# %% [markdown]
# ## Train the policy
#
# Each circle is an op, sized by its time and coloured by its device in the best placement so far.
#
# - **plain** is REINFORCE as in exercise 5, with a moving baseline, from a policy that knows nothing.
# - **tuned** has the same two networks. It starts from groups that keep large tensors inside, ranks each
#   batch of 64 draws, and regroups when it has settled. Each regrouping shows as a jump in the median.
# - **no learning** draws from the tuned recipe's starting point, and never updates.

# %%
explorers.training(nmt)

# %% [markdown]
# What did it find that the expert did not? Here is a batch of 64 sentences of 40 words, with each module's
# ops in order.

# %%
full = nmt if QUICK else step_graphs.described("NMT-2")
learned = placement.search(full, "rl", evaluations=500 if QUICK else 20_000, progress=False)
print(f"expert: {placement.evaluate(full, full.expert):.1f} ms, learned: {learned.cost_ms:.1f} ms")
views.modules(full, learned.devices)

# %% [markdown]
# The softmax is the most work, and the expert leaves it all to one GPU. The policy shares out its *time
# steps*, although that means copying a 131 MB weight to other GPUs, and its gradient back. No split by module
# can say this.
#
# Is it the learning that helps, or only trying many placements?

# %%
views.learning(experiments.learning(QUICK))

# %% [markdown]
# Plain REINFORCE soon settles for the time of one device, and is stopped early. The tuned recipe, "RL", beats
# both random search and its own warm start. But look at the ablation: regrouping around the best draw, with
# *no gradient*, does about as well, and on some seeds better. Annealing has no network either, and its tries
# are far cheaper, so it wins for the same seconds. That is why `method="auto"` anneals. Always give a learned
# method a strong simple rival.
#
# ## Change the machine
#
# Slow the link until one device wins. Then shrink the memory until one device is no longer allowed.
#
# | method | places ops by |
# |---|---|
# | single | using one device |
# | fill, equal, contiguous | cutting the model into stages: by memory, by work, or at the best places |
# | metis | sharing out the work with a small cut |
# | heft, etf | taking the earliest finish, as in exercise 3, or the earliest start |
# | anneal | trying random changes to the best of the others |

# %%
explorers.what_if(nmt)

# %% [markdown]
# ## The paper's comparison
#
# The abstract reports beating experts on vision and translation models, by up to 28.41% on NMT. Only the
# abstract was available to us, so this is a reconstruction, with our own models, expert and simulated GPUs.

# %%
views.comparison(experiments.comparison(QUICK), papers.published("nmt_placement"))

# %% [markdown]
# For the vision models the expert uses one GPU. ResNet is nearly a chain: its lower bound says that no method
# could gain even 10%. Inception has branches, and NMT has the most to run at once. METIS loses to the expert
# everywhere, since equal shares of work are no use unless they run *at the same time*.
#
# Our gain and the paper's are not the same measurement: the expert, the sizes and the hardware all differ.
#
# ## Learn from the clock
#
# The paper's reward is the time of really running each placement. Here a small NMT is placed on this
# machine's own devices; without a GPU, those are groups of cores. A real step costs as much as thousands of
# simulated ones, so the policy rehearses in the simulator and then goes on learning from real runs.

# %%
views.measured_reward(experiments.measured_reward(QUICK))

# %% [markdown]
# "Torch, unplaced" has all the cores too, but shares them out *inside* each op, which gains little when ops
# are small. "One device" is a single group of cores. Compare the two bars of each placement: the simulator
# does not know that cores share caches, memory and Python's lock. A measured reward sees all that, but also
# the noise.
#
# The same experiment as recorded on a GPU, if this copy has recordings:

# %%
OnAGpu("placement")

# %% [markdown]
# ## Your own model
#
# Replace `Towers` with any model that `torch.export` accepts. `capture` times each op on each device,
# `search` times its finalists for real, and `apply` returns a module that you train as usual.


# %%
class Towers(nn.Module):
    def __init__(self, width=256, depth=2 if QUICK else 8):
        super().__init__()
        self.left, self.right = (
            nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(depth)))
            for _ in range(2)
        )

    def forward(self, x):
        return (self.left(x) * self.right(x)).sum(1)


model, x = Towers(), torch.randn(128, 256)
expected = model(x)

problem = placement.capture(model, (x,))
best = placement.search(problem, seconds=0.3 if QUICK else 2, progress=False)
placed = placement.apply(model, best)

placed(x).sum().backward()
torch.testing.assert_close(placed(x), expected, rtol=1e-3, atol=1e-4)
print(best)
views.timeline(problem, best.devices)

# %% [markdown]
# If the winner is "all cores", no split beat torch's own way of running the model, and that is what you get.
# The picture then shows every op on one group of cores. To ask about a machine that you do not have, pass
# `devices=placement.gpus(8)`.
#
# ## Limits
#
# - The simulated GPUs follow a datasheet. Real kernels fall short of it, small ones most of all.
# - A placement serves one step of one batch. Data parallelism, and splitting a single op, are other
#   techniques, and often better ones. `objective="pipeline"` scores the busiest device instead, for a stream
#   of batches.
# - An op's backward half runs where its forward half ran, and each device keeps the model's order of ops.
# - The policy is trained anew for each graph, as in the paper.
