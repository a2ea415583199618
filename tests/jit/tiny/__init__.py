"""A kernel family that compiles in a moment, for testing what is around the kernels."""
