"""Attention over selected rows of a paged cache."""
