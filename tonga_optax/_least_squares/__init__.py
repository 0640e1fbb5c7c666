"""Damped Gauss-Newton steps for `scale_by_batch_tonga`, on flat real vectors."""
