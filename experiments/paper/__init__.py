"""The experiments of Le Roux, Manzagol and Bengio (2007)."""
