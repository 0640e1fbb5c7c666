"""Reads AnnData objects by scanpy's conventions, without importing anndata or scanpy."""
