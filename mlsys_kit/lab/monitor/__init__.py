"""Lab 4: exercises and explorers."""
