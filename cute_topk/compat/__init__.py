"""Other projects' functions on these kernels, one module per project: a call site changes its import and nothing else."""
