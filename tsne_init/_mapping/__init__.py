"""Maps new samples into an existing embedding."""
