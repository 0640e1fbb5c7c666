"""Runs t-SNE from validated options: affinities, initialization and descent."""
