# %% [markdown]
# # Lab 5: binary optimisation at run time
#
# *Li, Liu and Feng, "Accelerating GPU computing at runtime with binary optimization", CGO 2019.*
#
# A framework compiles each kernel once, for every size that anyone might pass. Your program then passes the
# same sizes a million times, and each thread works out the same things from them again.
#
# **Can a kernel be made faster while the program runs, without waiting for a compiler?**
#
# The paper watches for arguments that have become *determined*, writes their values into a *template* binary
# on an idle CPU core, and swaps the result in. Here you build each stage in miniature and then run the real
# thing. With a GPU, it patches cubins. Without one, the same PTX runs on your CPU.

# %%
import math

import pandas as pd
import torch
from IPython.display import display

from mlsys_kit import binopt
from mlsys_kit.experiments import binopt as experiments
from mlsys_kit.hardware import cuda, devices
from mlsys_kit.lab import QUICK
from mlsys_kit.lab.binopt import exercises, explorers
from mlsys_kit.lab.course.recorded import OnAGpu
from mlsys_kit.views import binopt as views
from mlsys_kit.workloads import convolutions

device = devices.default_device()
print("Kernels run on:", devices.describe(device))

# %% [markdown]
# ## Predict
#
# `im2col` copies each window of an image into a column. It takes 13 integers, which never change for a layer.
# Write down your guesses:
#
# 1. Which gains more: putting those integers into the instructions, or what can be *worked out* from them?
# 2. How much sooner is a patched kernel ready than a recompiled one: 3, 30 or 300 times?
# 3. Can a patch make a kernel *slower*? Which of im2col, depthwise convolution and max pooling, if any?
#
# ## A tiny case by hand
#
# PTX is the assembly language that CUDA C compiles to. In this kernel, thread `i` stores
# `i / width + width * height`. Suppose that `width` and `height` are determined. Which instructions could the
# host run once, instead of every thread? What is left of the division?

# %%
tiny = binopt.Kernel(
    """
.version 7.0
.target sm_75
.address_size 64
.visible .entry tiny(.param .u64 out, .param .u32 width, .param .u32 height) {
  .reg .b32 %w, %h, %area, %i, %row;
  .reg .b64 %at;
  ld.param.u32 %w, [width];
  ld.param.u32 %h, [height];
  mul.lo.s32 %area, %w, %h;
  mov.u32 %i, %tid.x;
  div.s32 %row, %i, %w;
  add.s32 %row, %row, %area;
  ld.param.u64 %at, [out];
  mad.wide.u32 %at, %i, 4, %at;
  st.global.u32 [%at], %row;
}""",
    "tiny",
)
out = torch.zeros(12, dtype=torch.int32, device=device)
tiny.specialize({"width": 5, "height": 20})[1, 12](out, 5, 20)
print(out.tolist())
views.rewritten(tiny, {"width": 5, "height": 20}, "patch")

# %% [markdown]
# The multiplication has gone to the host. The division has become a multiplication and shifts. That is more
# lines of PTX, but a GPU has no divider: `div` alone expands to about 20 machine instructions.
#
# Neither 5 nor 20 appears. The yellow lines are **holes**, and the template serves every width and height. A
# hole is the address of a symbol, because a compiler cannot fold an address and must record where it is used.
#
# ## Exercises
#
# ### 1. Find the determined values
#
# Given the arguments of some launches, return those that were the same in all of them.


# %%
def determined(launches):
    """[{"pad": 1, "seed": 7}, {"pad": 1, "seed": 8}] -> {"pad": 1}"""
    # BEGIN SOLUTION
    first = launches[0]
    return {name: first[name] for name in first if all(run[name] == first[name] for run in launches)}
    # END SOLUTION


exercises.determined.check(determined)

# %% [markdown]
# ### 2. Follow them through the code
#
# Whatever is computed only from determined values is determined too. `code` is a list of
# `(register, sources)`. Return the set of names that are determined after the last instruction. As in PTX, a
# register may be written more than once.


# %%
def propagate(code, given):
    """[("r1", ["pad"]), ("r2", ["r1", "tid"])], {"pad"} -> {"pad", "r1"}"""
    # BEGIN SOLUTION
    known = set(given)
    for register, sources in code:
        if known.issuperset(sources):
            known.add(register)
        else:
            known.discard(register)
    return known
    # END SOLUTION


exercises.propagate.check(propagate)

# %% [markdown]
# ### 3. Divide without dividing
#
# Return `(multiplier, shift)` such that `x * multiplier >> shift` equals `x // d` for every `x` with
# $0 \le x < 2^{31}$. The multiplier may have at most 33 bits.


# %%
def magic(d):
    # BEGIN SOLUTION
    shift = 31 + (d - 1).bit_length()
    return 2**shift // d + 1, shift
    # END SOLUTION


exercises.magic.check(magic)

# %% [markdown]
# ### 4. Patch a binary
#
# `sites` lists `(hole, offset)`, as a cubin's relocations do. Return a copy of `image` with each hole's value
# at its offset, as a little-endian 32-bit integer. Values may be negative.


# %%
def patch(image, sites, values):
    # BEGIN SOLUTION
    patched = bytearray(image)
    for hole, offset in sites:
        patched[offset : offset + 4] = values[hole].to_bytes(4, "little", signed=True)
    return bytes(patched)
    # END SOLUTION


exercises.patch.check(patch)

# %% [markdown]
# ### 5. When does it pay?
#
# A variant takes `ready_us` to make. Return the smallest number of launches after which it has saved at
# least that much, or `math.inf` if it never does.


# %%
def break_even(ready_us, original_us, variant_us):
    # BEGIN SOLUTION
    saved_us = original_us - variant_us
    return math.ceil(ready_us / saved_us) if saved_us > 0 else math.inf
    # END SOLUTION


exercises.break_even.check(break_even)

# %% [markdown]
# ## Explore
#
# ### What follows from which values
#
# These are real kernels, written as a framework writes them, at the sizes of a 3 x 3 ResNet layer. Untick
# everything, then tick one box at a time. Which removes the divisions? Which removes the loops? The original
# is long because NVIDIA's compiler, not knowing the trip count, unrolled the inner loop by four and added
# code for the remainder.
#
# Then choose `patch`. A template fixes only the values that shape loops, so it is longer than the recompiled
# kernel, but it serves any image. In `max_pool`, each thread clips its window to the image's edge. Which
# boxes must be ticked before `recompile` unrolls those loops, and why can a template never do it?

# %%
explorers.determined()

# %% [markdown]
# ### The bytes that change
#
# This is the template's machine code for an H100. The slider patches it for another image size: a few
# four-byte writes, and no compiler. Find the multipliers of exercise 3.

# %%
explorers.patched_bytes()

# %% [markdown]
# ### The swap
#
# A program launches one kernel in a loop and never waits. After three equal launches, an idle core makes a
# patched variant. Launches then alternate between the two, and the faster stays. After 32 launches the kernel
# counts as hot, so it is also recompiled with every value fixed, and there is a second trial. Try `max_pool`,
# where a variant can lose.

# %%
explorers.swap(device)

# %% [markdown]
# ## The paper's experiment
#
# The abstract reports a gain of 20% on average over five convolution layers, and does not name them. This
# reconstruction takes two layers of LeNet and three of ResNet. Every variant is checked against the original,
# bit for bit, before it is timed.
#
# *As arguments* is the template with its holes passed as extra kernel arguments, so its distance from
# *patched* is what patching itself adds. *Settled* is what a plain `Kernel` ends up running.

# %%
times = experiments.five_layers(QUICK, device)
views.speedups(times.query("kernel == 'im2col'"), "layer", "im2col, layer by layer")

# %%
means = times.query("layer == 'mean' and kernel != 'whole layer'")
views.speedups(means, "kernel", "Mean over the layers")

# %% [markdown]
# *Patched* and *as arguments* are level. Moving a number into an instruction gains next to nothing; the gain
# is in hoisting, division and unrolling. A patch can lose: pooling's template keeps its loops, and a recent
# CPU's divider is hard to beat. The trial catches that.
#
# Recompiling gains more, because every index then has known bounds. They remove checks and unroll clipped
# windows. On a CPU they also show that a row of threads touches neighbouring addresses, so that several
# threads share each vector instruction. That is most of the gap, and **a GPU has no such gain to make**: its
# threads already run in step. It fails where a stride scatters the reads, as in `resnet-conv1`.
#
# Now beside the paper, with the whole layer and its matrix product.

# %%
views.five_layers(times)

# %%
explorers.layers(times)

# %% [markdown]
# The paper's figure is for patching, on a GPU of its day, in layers that it does not name, so compare it with
# *patched*. Ours depend on how much of the time is index arithmetic: much of im2col, less of direct
# convolution, and none of the matrix product. Choose `whole layer` in the table: torch's own convolutions are
# often still faster. The technique speeds up the kernel that you have; it does not find a better algorithm.
#
# ### Break-even
#
# A patch is ready about a hundred times sooner than a recompiled kernel, or more, so it pays after a few
# launches. Recompiling catches up only if the shape stays. That is why `Kernel` does both, in that order.

# %%
names = ["im2col"] if QUICK else ["im2col", "max_pool"]
layers = ["lenet-conv2", "resnet-conv4"]
ready = pd.concat(experiments.readiness(name, layers, device, repeats=3) for name in names)
explorers.break_even(experiments.break_even(times, ready))

# %% [markdown]
# The same experiments as recorded on a GPU, if this copy has recordings:

# %%
OnAGpu("binopt")

# %% [markdown]
# ## Your own kernel
#
# Replace this with any CUDA C. It needs NVRTC, which comes with torch's CUDA build, even on a machine with no
# GPU; without it, pass PTX. Nothing stops a kernel from writing outside its tensors, so save your notebook.

# %%
source = """
__global__ void blur(const float* x, float* y, int height, int width, int radius) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= height * width) return;
  int row = i / width, column = i % width;
  float sum = 0.0f;
  for (int d = -radius; d <= radius; ++d)
    sum += x[row * width + (column + d + width) % width];
  y[i] = sum / (2 * radius + 1);
}
"""
report = "NVRTC is not installed."
if cuda.nvrtc_version():
    blur = binopt.Kernel(source, "blur")
    x = torch.randn(300, 500, device=device)
    y = torch.empty_like(x)
    for _ in range(60):
        blur[math.ceil(x.numel() / 256), 256](x, y, 300, 500, 3)
        blur.wait()  # only so that this short loop sees every variant
    display(views.annotated(source, blur.opportunities()))
    report = blur.report().drop(columns="values").round(2)
report

# %% [markdown]
# `binopt.Conv2d` puts the built-in kernels into a network. Its layers share one `Kernel`, and each gets its
# own variant.

# %%
torch.manual_seed(0)
network = convolutions.lenet(binopt.Conv2d).to(device)
optimizer = torch.optim.SGD(network.parameters(), lr=0.05)
images, labels = torch.randn(8, 1, 28, 28, device=device), torch.arange(8, device=device)
col2im = network[0].kernels["col2im"]  # it runs in the backward pass
for _ in range(60):
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(network(images), labels)
    loss.backward()
    optimizer.step()
    col2im.wait()
print(f"loss {loss.item():.3f}")
col2im.report().drop(columns="values").round(2)

# %% [markdown]
# ## Limits
#
# - Only the paper's abstract was available, so the method and the layers are a reconstruction.
# - A CPU is not a GPU. It has a fast divider and must be shown how to use its vectors, so the same rewrite
#   gains differently.
# - The CPU runs a block's threads one after another. It refuses shared memory, barriers and warp operations,
#   which a GPU runs and specialises.
# - Only scalar arguments and launch dimensions become determined, never the contents of a tensor.
# - A kernel that waits on memory gains little from cheaper arithmetic.
