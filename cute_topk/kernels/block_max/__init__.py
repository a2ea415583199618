"""The maximum of each block of a row's scores, the first level of a two-level selection."""
