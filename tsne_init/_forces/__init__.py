"""The KL divergence and its gradient, for an embedding y of shape (n_components, n_samples).

Samples lie along the last axis, where XLA vectorizes.
"""
