"""This kernel quantises new rows of K and V, and writes them to a paged cache."""
