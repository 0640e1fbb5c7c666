"""Benchmarks against other optimizers and other t-SNE packages."""
