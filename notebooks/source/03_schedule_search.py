# %% [markdown]
# # Lab 3: from an index expression to a fast kernel
#
# *Zhang and Zhang, "Fast schedule tensor computation on GPU with high data reuse and device utilization",
# ISPA 2019.*
#
# A library has fast kernels for the operators that its authors thought of. For any other, a compiler must
# choose a *schedule*: how to cut the loops into blocks, in what order, and on which cores. There are
# billions, and the usual way to choose is to build and time thousands of them.
#
# **Can a little arithmetic about the device replace nearly all of that timing?**
#
# The paper scores a schedule by its *locality*, *load balance* and *parallelism*, and times only the top few.
# Here you work out each term, then race the method against a genetic search. With a GPU the kernels are
# Triton. Without one they are LLVM code for your CPU, chosen by the same three terms.

# %%
import math

import torch

from mlsys_kit import schedule
from mlsys_kit.experiments import schedule as experiments
from mlsys_kit.hardware import devices
from mlsys_kit.lab import QUICK
from mlsys_kit.lab.course.recorded import OnAGpu
from mlsys_kit.lab.schedule import exercises, explorers
from mlsys_kit.views import schedule as views

device = devices.default_device()
print("Kernels run on:", devices.describe(device))

# %% [markdown]
# ## Predict
#
# 1. A card has 108 multiprocessors. How much longer do 109 blocks take than 108?
# 2. You may time 8 schedules out of several hundred. How close to the best do 8 random ones come?
# 3. Where does a generated kernel gain more on torch: a large matrix product, or a grouped convolution?
#
# ## A tiny case by hand
#
# An operator is an equation over indices. Those that are not on the left are reduced. With `min` for the sum
# and `+` for the product, a matrix product gives the shortest trips of at most two legs. Work out the
# distance from town 0 to town 2 before you run this.

# %%
roads = torch.tensor([[0, 1, 9], [1, 0, 2], [9, 2, 0.0]], device=device)
min_plus = schedule.define("C[m, n] = min(A[m, k] + B[k, n])")
schedule.tune(min_plus, roads, roads, top_k=1)(roads, roads)

# %% [markdown]
# Now count loads. One element of `C` reads a row of `A` and a column of `B`: 2 loads for each term. A block
# of 3 x 3 elements that takes each step of `k` together loads 3 + 3 values for 9 terms. In general, a load
# feeds `rows * columns / (rows + columns)` terms. That is **data reuse**, and it asks for large blocks. But
# large blocks are few, and leave cores idle. A schedule is a compromise between the two.
#
# ## Exercises
#
# ### 1. Say what to compute
#
# Write a one-dimensional convolution with stride 2 and dilation 3, followed by `relu`. The input `I` is
# channels x time, the weights `W` are filters x channels x taps, and the output is filters x time. A
# subscript may be a sum such as `4*i + j`. How far each index runs is inferred.


# %%
def convolution():
    """Returns the text of the operator."""
    # BEGIN SOLUTION
    return "O[f, t] = relu(sum(I[c, 2*t + 3*r] * W[f, c, r]))"
    # END SOLUTION


exercises.convolution.check(convolution)

# %% [markdown]
# ### 2. Locality
#
# A block of `O[f, t] = sum(I[c, t + r] * W[f, c, r])` covers some filters and times, and all the channels and
# taps. It loads each element of `I` and `W` that it needs once. Return its multiply-adds for each load.


# %%
def reuse(filters, times, channels, taps):
    # BEGIN SOLUTION
    loads = channels * (times + taps - 1) + filters * channels * taps
    return filters * times * channels * taps / loads
    # END SOLUTION


exercises.reuse.check(reuse)

# %% [markdown]
# ### 3. Load balance
#
# An `m` x `n` output is cut into blocks of `rows` x `columns`. The device's `units` take one block each, in
# *waves*. Every block takes the same time, even one that hangs over the edge. Return the share of the
# device's time that goes into wanted outputs.


# %%
def balance(m, n, rows, columns, units):
    # BEGIN SOLUTION
    blocks = math.ceil(m / rows) * math.ceil(n / columns)
    waves = math.ceil(blocks / units)
    return m * n / (waves * units * rows * columns)
    # END SOLUTION


exercises.balance.check(balance)

# %% [markdown]
# ### 4. Parallelism
#
# While one block waits for memory, a multiprocessor works on the others that are *resident* on it. An A100's
# has room for 64 warps of 32 threads, 65,536 registers and 163 KiB of shared memory. A block needs a register
# for each of its outputs and 24 more for each thread. In shared memory it keeps two steps of float32
# operands, each `(rows + columns) * depth` values. Return how many blocks fit.


# %%
def resident(rows, columns, depth, warps):
    # BEGIN SOLUTION
    registers = rows * columns + 24 * 32 * warps
    shared_bytes = 2 * (rows + columns) * depth * 4
    return min(64 // warps, 65536 // registers, 163 * 1024 // shared_bytes)
    # END SOLUTION


exercises.resident.check(resident)

# %% [markdown]
# ### 5. The search
#
# `predict(schedule)` is cheap and roughly right. `measure(schedule)` is right and slow. Both give a time.
# Return the best schedule that you can find with `top_k` calls of `measure`.


# %%
def search(schedules, predict, measure, top_k):
    # BEGIN SOLUTION
    return min(sorted(schedules, key=predict)[:top_k], key=measure)
    # END SOLUTION


exercises.search.check(search)

# %% [markdown]
# ## Explore
#
# ### Blocks, waves and the three terms
#
# This is a 1000 x 900 matrix product of depth 512. The orange block of `C` reads the pale strips of `A` and
# `B`, one red step at a time. The two blues are alternate waves. Units that idle in a last wave count
# against balance, and those that never get a block count against parallelism.
#
# The A100 starts with 120 blocks, so its second wave is nearly empty. Find a block that fills the waves
# better. What does that cost in locality? Then choose this machine: why does balance hardly matter with few
# cores?

# %%
sliders = explorers.tiles(device)
sliders

# %% [markdown]
# ### Build it and time it
#
# These are the same sliders. Each click generates a kernel for this machine, checks it, and times it in turns
# with your earlier attempts. On a CPU there is a second level of blocking, the rows that are held in
# registers. Too few leave the multipliers waiting, and too many spill to memory. Can you match the model's
# first pick?

# %%
explorers.build(sliders, device)

# %% [markdown]
# ### Another card
#
# The model needs only a description of the device, so a laptop can rank schedules for a card and write the
# Triton kernel. See how the block changes with the card and the type. Why are the long dot products *split*?

# %%
explorers.presets()

# %% [markdown]
# ## The paper's experiments
#
# ### A space small enough to score
#
# With a free choice of tiles and loop order, the space grows faster than exponentially with the number of
# indices. Rules of thumb cut it to a size that can be listed and scored in a fraction of a second. The last
# three lines lie on top of each other.

# %%
views.space_growth(experiments.space_growth(QUICK, device))

# %% [markdown]
# ### Predicted against measured
#
# To judge the model we do what it is meant to spare us: build and time *every* schedule that is left. This
# takes about half a minute.

# %%
predicted = experiments.predictions(QUICK, device)
views.predictions(predicted)

# %% [markdown]
# The model need not be on the line. It only has to put a fast schedule among its first few. Here are their
# speeds, as shares of the best of all:

# %%
experiments.picks(predicted).drop(columns="origin").round(2)

# %% [markdown]
# ### The race
#
# The paper's rival, Tensor Comprehensions, no longer builds. Its stand-in here is a genetic search with its
# default settings, 25 generations of 100, over our own space. Each search is replayed on the timings above,
# and pays for building and timing a schedule only the first time that it meets it. The model starts later,
# since it first scores the whole space.

# %%
views.progress(experiments.progress(QUICK, device))

# %% [markdown]
# The abstract makes two claims: the search is 5 to 45 times faster, and the kernel that it finds is 1.5 to 10
# times faster. *To finish* compares timing 8 picks with running all the generations, and *to reach 95%* stops
# each search at the dotted line above. *At equal time* stops the genetic search when the model has finished,
# and *at the end* lets it run on.

# %%
views.claims(experiments.claims(QUICK, device))

# %% [markdown]
# The first claim holds up. The second shows only weakly, and only at equal time. The stand-in searches a
# space that the constraints have already cleared of bad schedules, with the same code generator, so even its
# random first generation holds fast kernels, and in the end it finds about the best there is. The paper's
# rival had a space and a generator of its own. So most of a kernel's speed comes from the constraints, and
# the model saves the time.
#
# ### A roofline
#
# No kernel beats the device's peak arithmetic (the flat roof), or its memory bandwidth times the operator's
# reuse (the slope). Both are measured here. A point can be above the slope if part of its tensors stays in
# the cache.

# %%
views.roofline(experiments.roofline(QUICK, device))

# %% [markdown]
# On a large product torch is near the roof already, and there is little to gain. The gain is where a library
# has no kernel of the right shape, and copies the operands into one that it has.
#
# The same experiments as recorded on a GPU, if this copy has recordings:

# %%
OnAGpu("schedule")

# %% [markdown]
# ## Your own operator
#
# Change the text, the inputs and torch's way of writing it. This one finds the squared distance from each
# point to the nearest centre, as k-means does. The result says so when torch is faster.

# %%
op = schedule.define("""
    D[p, c] = sum((X[p, k] - C[c, k]) ** 2)
    Nearest[p] = min(D[p, c])
""")
points, centres = torch.randn(20_000, 16, device=device), torch.randn(64, 16, device=device)


def in_torch(points, centres):
    return torch.cdist(points, centres).amin(1).square()


top_k = 2 if QUICK else 8
kernel = schedule.tune(op, points, centres, top_k=top_k, against=in_torch, use_cache=False)
torch.testing.assert_close(kernel(points, centres), op.reference(points, centres))
kernel

# %% [markdown]
# These are the schedules that were timed. `kernel.source` is the code of the winners, and
# `kernel.as_torch_op()` goes inside a model, also under `torch.compile`.

# %%
table = kernel.candidates[["output", "schedule", "predicted_s", "measured_s", "chosen"]]
wide = table.style.set_properties(["schedule"], **{"max-width": "480px", "text-align": "left"})
wide.format("{:.6f}", ["predicted_s", "measured_s"]).hide()

# %% [markdown]
# ## Limits
#
# - Only the paper's abstract was available, so the constraints and the terms' formulas are a reconstruction.
# - Without a GPU, every time here is a CPU's. The numbers for cards are the model's predictions.
# - The model's constants were fitted on one x86 processor. Elsewhere its first pick may be worse, which is
#   why the top few are timed.
# - Each statement is a kernel of its own, so `D` above goes through memory.
# - Only sums of products have gradients. The search does not change the algorithm: no Winograd, no FFT.
