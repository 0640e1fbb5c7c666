"""Compares the default t-SNE embedding with two baselines on generated data."""
