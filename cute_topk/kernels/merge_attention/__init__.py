"""This kernel merges attention outputs that were computed over disjoint sets of keys."""
