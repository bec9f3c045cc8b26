# %% [markdown]
# # Start here
#
# mlsys_kit is five papers on machine-learning systems. Each is a tool for your own PyTorch code, and each has
# a lab. This page says what your machine can run, and shows one result from each. Choose **Run > Run All
# Cells**, and read on while it runs.
#
# ## This machine
#
# Every lab runs without a GPU, so a "no" below costs you none of them. Its number points to the list at the
# end, which says what is missing. `mlsys-kit doctor` prints the same.

# %%
import torch
from torch import nn
from torch.utils.data import DataLoader

from mlsys_kit import binopt, monitor, placement, schedule
from mlsys_kit import controlflow as cf
from mlsys_kit.hardware import doctor, timing
from mlsys_kit.hardware.devices import default_device
from mlsys_kit.lab import QUICK

device = default_device()
print(doctor.report())

# %% [markdown]
# Every chart says where its numbers come from:
#
# | label | means |
# |---|---|
# | **measured** | timed here, just now |
# | **recorded** | timed earlier, on the hardware and date named |
# | **simulated** | computed by the model named |
# | **paper** | published by the authors |
#
# Measuring needs idle cores, so run one lab at a time and close other busy programs. If fast and slow kernels
# all take the same few milliseconds, something else has a core: run the cell again later.
#
# ## 1. Loops inside the graph
#
# This loop runs until its data says stop. In Python, every op of every trip is a separate call. `cf.function`
# puts the loop into a graph and compiles all of it, and gradients still work. The blue nodes of the picture
# are the paper's five primitives, which steer values round the loop.

# %%
torch.manual_seed(0)
weights, start = torch.randn(32, 32, device=device) / 16, torch.randn(32, device=device)


def settle(x):
    def step(h, change):
        new = 0.9 * h + 0.1 * torch.tanh(weights @ h + x)
        return new, (new - h).abs().max()

    return cf.while_loop(lambda h, change: change > 1e-5, step, (x, x.new_ones(())))[0]


in_graph = cf.function(settle)
torch.testing.assert_close(in_graph(start), settle(start), atol=1e-4, rtol=0)
ways = {"in Python": lambda: settle(start), "in a graph": lambda: in_graph(start)}
for name, took in timing.compare(ways, device).items():
    print(f"{name}: {took.median_s * 1e6:,.0f} us")
in_graph.graph(start)

# %% [markdown]
# ## 2. Which device runs which op?
#
# A translation model's training step, on four simulated GPUs. An expert gives each layer a GPU of its own. A
# search tries thousands of placements in a simulator, and the picture is one step under the best of them.

# %%
from mlsys_kit.views import placement as placement_views
from mlsys_kit.workloads import step_graphs

problem = step_graphs.described("short NMT-2" if QUICK else "NMT-2")
for method in ("single", "expert", "auto"):
    best = placement.search(problem, method, evaluations=500 if QUICK else 20_000, progress=False)
    print(f"{method}: {best.cost_ms:.1f} ms, simulated")
placement_views.timeline(problem, best.devices)

# %% [markdown]
# ## 3. A kernel from a formula
#
# Torch has no min-plus product, the step of a shortest-path search, so it has to build a large temporary.
# Write the formula instead. A model of the hardware ranks the ways to run it, and only the best few are
# timed.

# %%
a, b = torch.rand(2, 256, 256, device=device)


def in_torch(a, b):
    return (a[:, :, None] + b).amin(1)


min_plus = schedule.define("C[m, n] = min(A[m, k] + B[k, n])")
kernel = schedule.tune(min_plus, a, b, against=in_torch)
assert torch.equal(kernel(a, b), in_torch(a, b))
kernel

# %% [markdown]
# ## 4. Who is waiting for whom?
#
# The monitor is cheap enough to leave on. It names a stall, and says what a fix would save. This loop's data
# takes a while to make.

# %%
model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 1)).to(device)
batches = DataLoader(range(8192), 512, collate_fn=lambda ids: torch.randn(len(ids), 4, 256))


def train():
    for batch in batches:
        with monitor.region("step"):
            model(batch.mean(1).to(device)).square().mean().backward()


train()  # a first run pays for things that happen once
with monitor.Monitor(program="train") as run:
    train()
print(run.profile.banner(rows=4))

# %% [markdown]
# ## 5. Kernels that get faster as they run
#
# This convolution launches an ordinary CUDA kernel, which runs on your CPU if there is no GPU. Its sizes
# never change, so they are written into its code in the background: first by a patch, and then by
# recompiling. A variant takes over only if it is faster, and the original stays ready for other sizes.

# %%
layer = binopt.Conv2d(16, 16, 3, padding=1, device=device)
images = torch.randn(8, 16, 56, 56, device=device)
im2col = layer.kernels["im2col"]
for _ in range(80):
    layer(images)
    im2col.wait()  # only so that this short loop sees every variant
im2col.report()[["method", "state", "launches", "ready_ms", "speedup", "note"]].round(2)

# %% [markdown]
# ## The labs
#
# Labs 1 to 5 stand alone, and each runs from top to bottom before you have written anything.
#
# | lab | asks | after |
# |---|---|---|
# | [1. Control flow](01_control_flow.ipynb) | How can a graph hold a loop? | Yu et al., 2018 |
# | [1b. Across devices](01b_distributed_control_flow.ipynb) | How can a loop span machines? | the same |
# | [2. Placement](02_placement.ipynb) | Can a policy learn to beat an expert? | Liu et al., 2019 |
# | [3. Schedules](03_schedule_search.ipynb) | Can a model replace a search? | Zhang and Zhang, 2019 |
# | [4. Monitoring](04_monitoring.ipynb) | Who is waiting for whom? | Fuerlinger et al., 2011 |
# | [5. Binaries](05_binary_optimization.ipynb) | Can a running kernel be improved? | Li et al., 2019 |
# | [6. Capstone](06_capstone.ipynb) | What do all five buy on one program? | |
#
# In a terminal, `mlsys-kit figures` redraws the papers' figures, each with a CSV of its numbers.
