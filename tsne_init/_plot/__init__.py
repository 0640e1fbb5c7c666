"""Scatter plots, colors, annotations and animations."""
