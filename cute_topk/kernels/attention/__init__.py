"""Attention over selected rows of a paged cache, in three families of kernels: `decode`, `wide` and `general`.

`config.py` chooses between them. docs/attention-kernels.md compares them, and has a glossary.
"""
