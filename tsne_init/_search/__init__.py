"""Metric spaces, and exact and approximate nearest-neighbor search."""
