# %% [markdown]
# # Capstone: one program, five techniques
#
# Each lab showed a technique on a problem that suits it. Real programs are less obliging. **How much faster
# does one ordinary program get when all five are tried on it, and which of them earn their keep?**
#
# The program finds depth from two cameras. A near thing lies further apart in the two images than a far one,
# so for each pixel it looks for the *shift* at which the images agree.
#
# | stage | does | written as |
# |---|---|---|
# | read | decodes two PNG files | a `DataLoader` |
# | rank | replaces each pixel by the number of darker ones near it, which cancels exposure | a CUDA kernel |
# | match | costs each of 32 shifts at each pixel, over a small window | torch ops |
# | sweep | finds cheap paths down and across the image, with a penalty for each change of shift | a loop |
# | choose | takes each pixel's cheapest shift | torch ops |
#
# Nothing in it was slowed down for the lab. The window sum is done one axis at a time, the loop works on
# whole rows and runs both directions at once, and the stage that torch does badly already has its own kernel.
# Without a GPU, that kernel's PTX runs on your CPU, as in lab 5.

# %%
import inspect
import textwrap
from dataclasses import replace

import torch

from mlsys_kit import controlflow as cf
from mlsys_kit import placement, schedule
from mlsys_kit.experiments import capstone as experiments
from mlsys_kit.hardware.devices import default_device
from mlsys_kit.hardware.workers import release_cores
from mlsys_kit.lab import QUICK
from mlsys_kit.lab.course import exercises, explorers
from mlsys_kit.lab.course.recorded import OnAGpu
from mlsys_kit.views import capstone as views
from mlsys_kit.views import placement as placement_views
from mlsys_kit.workloads import stereo

first = experiments.first_program(QUICK, default_device())
for function in (stereo.Stereo.forward, stereo.match, stereo.sweep, stereo.relax):
    print(textwrap.dedent(inspect.getsource(function)))

# %% [markdown]
# Here is what it computes. Set the jump penalty to 0, which turns the sweep off, to see why the loop is worth
# having. The ragged right edges are parts of the floor that the left camera cannot see.

# %%
explorers.smoothing(first)

# %% [markdown]
# ## Predict
#
# **Which stage takes longest? And if the match took no time at all, how much faster would the program be?**
#
# ## A tiny case by hand
#
# Say that a frame takes 60 ms: 45 in the sweep, 3 in the match, and 12 in the rest. A match that is a hundred
# times faster leaves 57.03 ms, a gain of 5%. A sweep that is only three times faster leaves 30 ms, and
# doubles the speed. That is Amdahl's law, and it is why the first step is to measure.
#
# ### Exercise 1. What would it buy?
#
# `times` has each stage's time, and `gains` says how many times faster some of them get. Return how many
# times faster the whole program gets.


# %%
def overall_speedup(times, gains):
    # BEGIN SOLUTION
    return sum(times.values()) / sum(time / gains.get(stage, 1) for stage, time in times.items())
    # END SOLUTION


exercises.overall_speedup.check(overall_speedup)

# %% [markdown]
# ## Step 1: the monitor finds the stall

# %%
profile = experiments.watch(first)
print(profile.banner())

# %% [markdown]
# The banner gives advice only where a fix could save 5% of the run and a millisecond. On a short clip or busy
# cores the wait for input falls below that, and it says "No fault found".
#
# Before you change anything, try some gains on those measured times. The sliders start at the prediction's
# question.

# %%
before = experiments.stages(profile)
explorers.what_if(before)

# %% [markdown]
# Most of the time is work, but the wait for input is a stall: while a frame is decoded, nothing else happens.
#
# ### Exercise 2. Reading ahead
#
# A frame takes `read` to decode and `work` to compute. A second thread decodes each frame while the one
# before it is computed. Return the time for a clip of `frames` frames.


# %%
def clip_time(read, work, frames):
    # BEGIN SOLUTION
    return read + (frames - 1) * max(read, work) + work
    # END SOLUTION


exercises.clip_time.check(clip_time)

# %% [markdown]
# Now make the change. `race` checks that every version gives the first one's answer **at every pixel of every
# frame**, and then times them all in turns. A step stays in the waterfall whether it gains or not.

# %%
programs = {"as first written": first}


def add(name, program, repeats=5):
    programs[name] = program
    steps = dict(list(programs.items())[: list(programs).index(name) + 1])  # a cell may be run again
    release_cores()  # an earlier placed run leaves idle threads
    return views.waterfall(experiments.race(steps, 1 if QUICK else repeats))


reading = replace(first, frames=stereo.ReadAhead(first.clip))
add("monitor: read ahead", reading)

# %% [markdown]
# Compare the gain with the banner's wait for input. Your formula assumes a spare core. On two cores the
# reader takes one from torch, and may gain nothing. The usual fix is a process: see whether it does better,
# with `frames=torch.utils.data.DataLoader(first.clip, None, num_workers=1, persistent_workers=True)`.
#
# ## Step 2: the loop moves into a graph
#
# The sweep makes hundreds of trips for each frame, and each trip calls a dozen small torch ops. In a graph,
# the loop becomes one native function on a CPU, or one CUDA graph on a GPU.
#
# ### Exercise 3. A body that a graph can hold
#
# Write a simpler form of the sweep's body, with tensor ops alone. `paths[line, d]` is the cost of the
# cheapest path that ends at shift `d`. A path keeps its shift for nothing, or changes to any other for
# `jump`, and then pays `row[line, d]`. Return the new `paths`. The check runs your function in `cf.scan`.


# %%
def next_paths(paths, row, jump):
    # BEGIN SOLUTION
    return row + torch.minimum(paths, paths.amin(-1, keepdim=True) + jump)
    # END SOLUTION


exercises.next_paths.check(next_paths)

# %%
print(inspect.getsource(stereo.sweep_by_scan))
sweep = cf.function(stereo.sweep_by_scan)
looped = reading.with_stage(sweep=sweep)
add("controlflow: loops in a graph", looped)

# %%
sweep.explain()

# %% [markdown]
# The trick of running both directions at once has gone, and so have the copies that it needed. It was there
# only to halve Python's calls.
#
# ## Step 3: the scheduler replaces an operator
#
# Torch has no op for a windowed sum of differences, so `match` writes out every difference and reads it back.
# A generated kernel keeps them in registers.
#
# ### Exercise 4. Say it with indices
#
# Return the index expression for one row: `Costs[x, d]` is the sum of absolute differences between the window
# of `Right` that starts at `x` and the window of `Left` that starts `d` further along. Call the position in
# the window `r`.


# %%
def row_costs():
    # BEGIN SOLUTION
    return "Costs[x, d] = sum(abs(Right[x + r] - Left[x + r + d]))"
    # END SOLUTION


exercises.row_costs.check(row_costs)

# %% [markdown]
# The real one sums down the columns first, and then along the row.

# %%
op = schedule.define(stereo.MATCH, ranges={"r": stereo.WINDOW, "s": stereo.WINDOW})
match = schedule.tune(op, *stereo.padded(*first.example), against=stereo.match)
match

# %%
matched = looped.with_stage(match=match)
add("schedule: generated match", matched)

# %% [markdown]
# The kernel is faster than the ops that it replaced, yet the program hardly moves. Amdahl's law said so.
#
# ## Step 4: binopt specialises the custom kernel

# %%
print(stereo.KERNEL.read_text())

# %% [markdown]
# `height`, `width` and `radius` never change during a clip. Once they are known, the division goes and the
# loops have fixed bounds.
#
# ### Exercise 5. A second opinion
#
# Before anything rewrites a kernel, have a plain version to hold it to. Write this one in torch, however
# slowly: return `ranks`, in the shape of `image`. The check compares yours with the kernel itself.


# %%
def darker_pixels(image, radius):
    # BEGIN SOLUTION
    side = 2 * radius + 1
    around = torch.nn.functional.pad(image[None], [radius] * 4, "replicate")[0]
    return (around.unfold(0, side, 1).unfold(1, side, 1) < image[..., None, None]).sum((2, 3))
    # END SOLUTION


exercises.darker_pixels.check(darker_pixels)

# %% [markdown]
# The source stays as it is. A long clip would settle on the best variant by itself; ours is short, so we
# launch the kernel until it has.

# %%
rank, image = stereo.Rank(adaptive=True), first.example[0]
for _ in range(80):
    rank(image)
    rank.kernel.wait()
rank.kernel.report()[["method", "state", "launches", "ready_ms", "speedup"]].round(2)

# %%
ranked = matched.with_stage(rank=rank)
add("binopt: specialised rank", ranked)

# %% [markdown]
# ## Step 5: placement spreads what is left
#
# The profile is out of date, so measure again. The reader now runs beside the other stages, and on a small
# machine its time shows up in theirs.

# %%
views.before_and_after(before, experiments.stages(experiments.watch(ranked)))

# %% [markdown]
# The two rank transforms do not depend on each other, and nor do the two sweeps. Placement works on torch
# ops, so `sealed` registers each stage as one, with `torch.library.custom_op`. Otherwise the tracer would
# unroll the loops again.

# %%
model = ranked.model.sealed()
problem = placement.capture(model, first.example, training=False)
best = placement.search(problem, "anneal", evaluations=2000, progress=False)
placement_views.timeline(problem, best.devices)

# %%
placed = replace(ranked, model=placement.apply(model, best))
add("placement: stages spread", placed, repeats=9)

# %% [markdown]
# On two cores, expect little from this step, or a loss. The other stages already used both, the reader needs
# some of one, and a stage that gets one core runs at half its speed. Only the sweeps left a core idle. A
# difference that is no larger than the whiskers is no difference.
#
# ## Does the order matter?
#
# Each step's gain depends on those before it. Here is placement alone, on the program as first written. Its
# two sweeps are then Python loops, which take turns at the interpreter's lock. Try binopt alone, too: it
# saves about the same milliseconds as above, but a far smaller share.

# %%
explorers.any_steps(first)

# %% [markdown]
# The whole waterfall as recorded on a GPU, if this copy has a recording:

# %%
OnAGpu("capstone")

# %% [markdown]
# ## Your own code
#
# The method carries over, whatever the program:
#
# 1. Keep the first version and its answer, and compare after every change. Floats summed in another order
#    differ a little, so use `torch.testing.assert_close`; our costs are whole numbers.
# 2. Mark the stages with `monitor.region`, and work out what a gain in each would buy.
# 3. Choose the tool by what you see.
# 4. Time the whole program, old and new in turns, with `mlsys_kit.hardware.timing.compare`. Then profile
#    again.
#
# | you see | try | lab |
# |---|---|---|
# | waiting: for input, for a copy, for another rank | `profile.advice()` | 4 |
# | a Python loop of small ops | `cf.function` | 1 |
# | several ops with a large temporary between them | `schedule.tune` | 3 |
# | your own CUDA kernel, with sizes that stay the same | `binopt.Kernel` | 5 |
# | independent branches, and an idle device | `placement.search` | 2 |
#
# ## Limits
#
# - The bars leave out tracing, tuning and compiling, which take a few seconds in all. A clip of a few frames
#   never earns them back.
# - Every bar of a waterfall is measured anew, so an early step's time moves a little from picture to picture.
# - On four cores or more, a placed program's idle threads slow the others that take turns with it. If the
#   earlier bars grow once placement is added, trust the picture before.
# - The gains belong to this program on this machine. With a GPU, or many cores, other steps will lead.
# - No step changes the algorithm. Fewer shifts, or a coarser first pass, could save more than all five, and
#   would change the answer.
