"""Quantises new rows and writes them to a paged cache."""
