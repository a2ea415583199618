"""Joins attention outputs that were computed over disjoint sets of rows."""
