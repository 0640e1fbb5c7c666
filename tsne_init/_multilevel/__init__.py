"""Graph coarsening, and the embedding of the coarsest level."""
