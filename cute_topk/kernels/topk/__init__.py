"""Exact row-wise top-k in one launch."""
