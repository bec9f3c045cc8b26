"""Running CUDA kernels get faster by themselves (Li, Liu and Feng, CGO 2019).

PTX          source, ptx
analyse      flow, analysis
template     specialize, with arithmetic, ranges, division and holes
patch        variants; targets, with cubin for a GPU and lower and grid for the CPU
swap         profiler, dispatch, worker
"""

from mlsys_kit.binopt.kernel import Kernel, SpecializedKernel
from mlsys_kit.binopt.layers import Conv2d
from mlsys_kit.binopt.ptx import KernelError

__all__ = ["Conv2d", "Kernel", "KernelError", "SpecializedKernel"]
