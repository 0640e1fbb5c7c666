"""The mathematics of a single array, independent of pytrees."""
