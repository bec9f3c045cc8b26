"""The ground that every technique stands on: devices, timing, CUDA, LLVM, files and the disk cache."""
