"""Named, typed wrappers of the PTX that kernels share."""
