"""The models, loops and applications that labs and benchmarks share."""
