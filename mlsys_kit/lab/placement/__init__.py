"""The exercises and explorers of lab 2."""
