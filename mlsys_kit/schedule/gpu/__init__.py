"""The GPU target: its schedules, what they ask of a multiprocessor, and Triton code for them."""
