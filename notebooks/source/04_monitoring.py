# %% [markdown]
# # Lab 4: Who is waiting for whom?
#
# A job on a GPU cluster has three kinds of worker: hosts, GPUs and the network. When it is slow, one of them
# is usually waiting for another. A tracing profiler can show that, but its memory grows with every event, so
# it runs for a few steps and is then switched off. **Can a monitor that is always on, and keeps only a table
# of fixed size, still say where the time goes and what a fix would save?**
#
# This lab follows *Comprehensive performance monitoring for GPU cluster systems* (Fuerlinger, Wright and
# Skinner, 2011), which added CUDA to the IPM monitor. You will build the monitor's five main ideas, diagnose
# planted faults, and unbalance a real two-rank simulation.
#
# Every picture says where its numbers come from. The GPU parts are **measured** if you have a GPU. Otherwise
# they are **recorded** runs or, where the kit has no recording, **simulated** by a small model of a host and
# its streams. The parts on ranks, accuracy and overhead are always measured.

# %%
import time

import torch

from mlsys_kit import monitor
from mlsys_kit.experiments import monitor as experiments
from mlsys_kit.lab import QUICK
from mlsys_kit.lab.course.recorded import OnAGpu
from mlsys_kit.lab.monitor import exercises, explorers
from mlsys_kit.views import monitor as views

# %% [markdown]
# ## Predict
#
# A program copies 8 MiB to the GPU, launches one kernel that runs for 40 ms, and copies the result back. Each
# copy moves its bytes in about 1 ms. You put a stopwatch around each of the three calls.
#
# **Which call takes longest, and how long does it take?** Decide before you go on.
#
# ## A tiny case by hand
#
# A launch only puts the kernel in a queue, the *stream*, and returns within microseconds. The copy back joins
# the same queue, and its call does not return until the bytes have arrived.
#
# | time (ms) | host | stream |
# |---|---|---|
# | 0 to 1 | in the first copy call | copies up |
# | 1 | launches the kernel, and calls the second copy | |
# | 1 to 41 | still in that call, doing nothing | runs the kernel |
# | 41 to 42 | still in that call | copies back |
#
# So the stopwatch blames the copy for 41 ms, and the kernel for nothing. The paper calls those 40 ms **host
# idle**: time in which the CPU could have worked alongside the GPU.

# %%
views.timeline(experiments.gpu_run("round trip"))

# %% [markdown]
# ## Exercises
#
# ### 1. The table
#
# IPM keeps no events. It keeps one row for each *signature* of event, so a week's run needs no more memory
# than a minute's. Ours is the call, its region, line, thread, stream, partner and size bucket; yours is just
# the name. Given `(name, time)` pairs, return `{name: (count, total, min, max)}`.


# %%
def table(calls):
    # BEGIN SOLUTION
    rows = {}
    for name, took in calls:
        count, total, low, high = rows.get(name, (0, 0, took, took))
        rows[name] = (count + 1, total + took, min(low, took), max(high, took))
    return rows
    # END SOLUTION


exercises.table.check(table)

# %% [markdown]
# ### 2. GPU utilisation
#
# Utilisation is busy time over wall time. Given the `(start, end)` of kernels on several streams, in any
# order, return the time during which at least one was running.


# %%
def busy_time(kernels):
    # BEGIN SOLUTION
    busy = reach = 0
    for start, end in sorted(kernels):
        busy += max(end - max(start, reach), 0)
        reach = max(reach, end)
    return busy
    # END SOLUTION


exercises.busy_time.check(busy_time)

# %% [markdown]
# The same function gives overlaps: compute and communication overlap for
# `busy_time(compute) + busy_time(comm) - busy_time(compute + comm)`.
#
# ### 3. Host idle
#
# `call` is the `(start, end)` of a copy call on the host, and `copy` that of the transfer on the GPU. Return
# the host's idle time. Some of the calls are asynchronous.


# %%
def host_idle(call, copy):
    # BEGIN SOLUTION
    return min(copy[0], call[1]) - call[0]
    # END SOLUTION


exercises.host_idle.check(host_idle)

# %% [markdown]
# ### 4. What would a fix save?
#
# Waiting is not always waste: if the GPU never runs dry, the host has nothing better to do. Each step here is
# `(wait, gap)`. The host waits for the GPU for `wait`; then the GPU is idle for `gap`, until the host has
# more work ready. Without the waits, the host would run ahead and have that work ready sooner. Return the
# total by which the gaps would shrink. For `[(9, 2), (0, 3), (0, 7)]` it is 2 + 3 + 4.


# %%
def missed_overlap(steps):
    # BEGIN SOLUTION
    lead = saved = 0
    for wait, gap in steps:
        used = min(lead + wait, gap)
        lead, saved = lead + wait - used, saved + used
    return saved
    # END SOLUTION


exercises.missed_overlap.check(missed_overlap)

# %% [markdown]
# ### 5. The straggler
#
# The ranks of a job move in step, and `waits[r]` is rank r's total time in communication calls. Return
# `(rank, saving)`: the rank that holds up the others (the first, if several tie), and the time that spreading
# the work evenly would save.


# %%
def straggler(waits):
    # BEGIN SOLUTION
    least = min(waits)
    return waits.index(least), sum(waits) / len(waits) - least
    # END SOLUTION


exercises.straggler.check(straggler)

# %% [markdown]
# ## Explore
#
# ### Five mysteries
#
# One training loop ran five times. One run is clean, and each of the others has one fault: **missed
# overlap**, **pageable copies**, **tiny kernels** or **slow input**. Name each from its timeline and banner.
# Start with the stream: when it is not computing, what is the host doing? Zoom in on a bar that has no name,
# since it may be many. Then show the advice, apply the fix, and compare the change in wall clock with what
# the advice promised.
#
# The clean run spends most of its time in a sync. Why is that no fault?

# %%
explorers.mysteries()

# %% [markdown]
# Here are all four promises beside what the fixes gave. On the simulated GPU this tests the advice's
# arithmetic only, since the model has no noise, no launch queue limit and no contention.

# %%
views.predictions(experiments.predictions())

# %% [markdown]
# ### Two real ranks
#
# This is molecular dynamics: a box of Lennard-Jones atoms, cut into two slabs. Two processes each move the
# atoms of one slab, and swap those near the borders at every step. The slider moves a border.
#
# If rank 0 gets 40% more than its even share, what part of the run could balancing save? Which rank will
# show more time in communication?

# %%
explorers.imbalance()

# %% [markdown]
# The rank with *less* work shows the communication time, because it arrives first and waits. A faster network
# would not help it. Shares of 1.4 and 0.6 take 1.4, where even ones take 1, so the saving should be near
# 0.4 / 1.4 = 29%. Other programs on your machine can move it.
#
# ## The paper's experiments
#
# These are reconstructions. Only the paper's abstract and IPM's source were at hand, so there are no
# published numbers to draw beside ours.
#
# ### Host timing, kernel timing, host idle
#
# The program from the prediction, three times. Host timing alone blames the copy. Kernel timing finds the
# kernel, but now the same 40 ms stand twice. Host idle takes them out of the copy, which proves cheap.

# %%
views.three_views(experiments.three_views())

# %% [markdown]
# ### Accuracy
#
# A monitor should agree with the established profiler. On a GPU this compares kernel times, which both tools
# get from CUPTI; IPM had to put CUDA events around each launch. On a CPU it compares the times of ops, in
# separate runs, so some of the difference is the machine's noise.

# %%
views.accuracy(experiments.accuracy(QUICK))

# %% [markdown]
# ### Overhead
#
# To stay on all the time, a monitor must cost less than the variation between runs. If it does, these two
# histograms mostly overlap. The cost is the difference between their medians.

# %%
views.overhead(experiments.overhead(QUICK))

# %% [markdown]
# ### An application, by kernel and rank
#
# The paper ends with a full scientific application on a GPU cluster. Ours is the liquid again, with even
# slabs. With a GPU for each rank the rows are kernels; on a CPU they are regions. Forces take longest.

# %%
even = experiments.dynamics(QUICK)
views.application(experiments.by_kernel_and_rank(even))

# %% [markdown]
# Who sent how many bytes to whom, from row to column:

# %%
even.matrix

# %% [markdown]
# The same experiments as recorded on a GPU, if this copy has recordings:

# %%
OnAGpu("monitor")

# %% [markdown]
# ## Your own code
#
# Put your loop in place of this one, whose data is slow on purpose. Regions are optional. `ops=True` also
# times each torch op, and lets the advice name the line that launched GPU work.

# %%
model = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 1))


def read(rows):
    time.sleep(0.005)
    return torch.randn(len(rows), 256)


def train():
    for batch in torch.utils.data.DataLoader(range(8192), batch_size=1024, collate_fn=read):
        with monitor.region("step"):
            model(batch).square().mean().backward()


train()  # a first run pays for things that happen once
with monitor.Monitor(ops=True, timeline=True, program="train") as run:
    train()
print(run.profile.banner(rows=6))

# %%
explorers.timeline(run.profile)

# %% [markdown]
# There are three more ways in:
#
# | for | use |
# |---|---|
# | a cell | `%%monitor` as its first line; the result is in `profile` |
# | a script, unmodified | `mlsys-kit monitor train.py`, also under `torchrun` or `mpiexec` |
# | PyTorch profiler traces, from any machine | `monitor.load("traces/")`, a file or a folder of ranks |
#
# Any profile has `ranks`, `calls` and `advice()` as DataFrames, and one that kept a timeline works in
# `explorers.timeline`. `profile.save("report.html")` writes a page to share, and
# `monitor.compare(before, after)` shows what a change did.
#
# ## Limits
#
# - A table forgets order. A straggler that is a different rank at each step averages out, and only a timeline
#   shows it.
# - Each saving assumes that nothing else changes. Workers that compete for cores, or a value that the program
#   really needs at once, make the fix give less. Savings of different faults do not add.
# - "Busy" means that some kernel was running, not that it used the GPU well.
# - The simulated GPU has round, guessed constants. It shows how the faults look, not how fast any card is.
