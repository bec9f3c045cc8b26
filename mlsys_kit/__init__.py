"""ML-systems papers as working PyTorch tools. Import the technique you need; this module loads none."""
