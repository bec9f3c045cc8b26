"""The CPU target: its schedules, what they ask of a core, and LLVM IR for them."""
