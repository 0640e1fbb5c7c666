"""The affinity matrix P: its storage, perplexity calibration and pruning."""
