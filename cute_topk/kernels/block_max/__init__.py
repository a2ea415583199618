"""This kernel finds the maximum of each block of a row's scores, which is the first level of a two-level selection."""
