"""Labs 1 and 1b."""
