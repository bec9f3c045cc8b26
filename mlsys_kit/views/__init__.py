"""Graphs and DataFrames as pictures and HTML. No widgets."""
